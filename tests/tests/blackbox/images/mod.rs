//! Images and set-up: what a guest sees of an image, the `image` commands, pulls, and first runs.

mod commands;
mod first_run;
#[path = "../../../../images/src/fixtures.rs"]
pub mod fixtures;
mod guest;
pub mod mock_registry;
mod pulls;
pub mod slow;

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand, tools};
use serde_json::{Value, json};

use self::fixtures::{Layer, TestImage};

/// A test user with a private cache. Only the kernels come from the real user's cache.
pub struct User(Scratch);

impl Deref for User {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl User {
    pub fn new() -> Self {
        let user = Self(Scratch::new());
        fs::create_dir_all(user.cache()).unwrap();
        symlink(
            tools::cache_home().join("belljar/kernels"),
            user.cache().join("kernels"),
        )
        .unwrap();
        user
    }

    /// Returns belljar's directory in the private cache.
    pub fn cache(&self) -> PathBuf {
        self.outside("cache/belljar")
    }

    /// Makes `command` use the private cache.
    pub fn own(&self, command: TestCommand) -> TestCommand {
        command.env("XDG_CACHE_HOME", self.outside("cache"))
    }

    /// Returns `belljar image ARGUMENTS`.
    pub fn image<const N: usize>(&self, arguments: [&str; N]) -> TestCommand {
        self.own(self.belljar(["image"])).args(arguments)
    }

    /// Returns `belljar run --image REFERENCE`.
    pub fn run_in(&self, reference: &str) -> TestCommand {
        self.own(self.run()).args(["--image", reference])
    }

    /// Returns the output of `belljar image ls --json`.
    pub fn images(&self) -> Vec<Value> {
        serde_json::from_str(&self.image(["ls", "--json"]).output().success()).unwrap()
    }

    /// Stores `image` under `name`.
    pub fn import(&self, name: &str, image: &TestImage) {
        let layout = image.layout().write(&self.outside(name));
        self.image(["import", &layout, "--tag", name])
            .output()
            .success();
    }

    /// Counts the entries in `folder` of the cache. This reads the directory itself, because a
    /// belljar command would first remove the leftovers that tests look for.
    pub fn entries(&self, folder: &str) -> usize {
        fs::read_dir(self.cache().join(folder)).map_or(0, Iterator::count)
    }

    /// Asserts that there is no image, name, temporary file or sandbox.
    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(
            ["tmp", "images", "names"].map(|folder| self.entries(folder)),
            [0; 3]
        );
        assert_eq!(self.sandboxes(), [] as [Value; 0]);
    }
}

/// Returns the contents of the host's static BusyBox binary.
pub fn busybox() -> Vec<u8> {
    fs::read("/bin/busybox").expect("the package busybox-static")
}

/// Returns the smallest layer that can run a script: a static BusyBox, with every command built in.
pub fn shell_layer() -> Layer {
    Layer::default()
        .with(0o755, 0, 0)
        .file("bin/busybox", busybox())
        .symlink("bin/sh", "busybox")
}

/// A `vfs_cap_data` (revision 2, effective) with `CAP_DAC_OVERRIDE` and `CAP_FOWNER`. Those two
/// bits form a newline byte, at which a careless PAX parser would split the record. A process that
/// has both shows `CapEff` as `a`.
pub const CAPABILITIES: [u8; 20] = [
    1, 0, 0, 2, 0x0a, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
];

/// Returns an image that cannot run anything, for tests that boot no guest. Its second layer holds
/// `text`.
fn inert_image(text: &str) -> TestImage {
    TestImage::new(
        [
            Layer::default().file("etc/shared", "1"),
            Layer::default().file("etc/own", text),
        ],
        json!({}),
    )
}
