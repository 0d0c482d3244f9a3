//! Images and set-up: what a guest sees of an image, the `image` commands, pulls, and first runs.

mod commands;
mod first_run;
#[path = "../../../../images/src/fixtures.rs"]
mod fixtures;
mod guest;
mod mock_registry;
mod pulls;
mod slow;

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use belljar_tests::{Belljar, Scratch, tools};
use serde_json::{Value, json};

use self::fixtures::{Layer, TestImage};

/// A made-up user with a cache of their own, which borrows only the kernels of the real one.
struct User(Scratch);

impl Deref for User {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl User {
    fn new() -> Self {
        let user = Self(Scratch::new());
        fs::create_dir_all(user.cache()).unwrap();
        symlink(
            tools::cache_home().join("belljar/kernels"),
            user.cache().join("kernels"),
        )
        .unwrap();
        user
    }

    fn cache(&self) -> PathBuf {
        self.outside("cache/belljar")
    }

    fn own(&self, command: Belljar) -> Belljar {
        command.env("XDG_CACHE_HOME", self.outside("cache"))
    }

    /// `belljar image ARGUMENTS`.
    fn image<const N: usize>(&self, arguments: [&str; N]) -> Belljar {
        self.own(self.belljar(["image"])).args(arguments)
    }

    /// `belljar run --image REFERENCE`.
    fn run_in(&self, reference: &str) -> Belljar {
        self.own(self.run()).args(["--image", reference])
    }

    fn images(&self) -> Vec<Value> {
        serde_json::from_str(&self.image(["ls", "--json"]).output().success()).unwrap()
    }

    /// Looks without running belljar, which would sweep up first.
    fn entries(&self, folder: &str) -> usize {
        fs::read_dir(self.cache().join(folder)).map_or(0, Iterator::count)
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        assert_eq!(
            ["tmp", "images", "names"].map(|folder| self.entries(folder)),
            [0; 3]
        );
        assert_eq!(self.sandboxes(), [] as [Value; 0]);
    }
}

fn busybox() -> Vec<u8> {
    fs::read("/bin/busybox").expect("the package busybox-static")
}

/// The least that can run a script: a static shell that has every other command built in.
fn shell_layer() -> Layer {
    Layer::default()
        .with(0o755, 0, 0)
        .file("bin/busybox", busybox())
        .symlink("bin/sh", "busybox")
}

/// An image that cannot run anything, for tests that boot no guest.
fn inert(text: &str) -> TestImage {
    TestImage::new(
        [
            Layer::default().file("etc/shared", "1"),
            Layer::default().file("etc/own", text),
        ],
        json!({}),
    )
}
