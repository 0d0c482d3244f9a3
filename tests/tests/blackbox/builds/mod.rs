//! The policy's `setup` commands, and `belljar image build`. Both run each command as a step in a
//! sandbox of its own, and cache the step's changes as an image layer.

mod add;
mod copy;
mod dev_container;
mod dockerfile;
mod mounts;
mod setup;
mod slow;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use belljar_tests::{TestCommand, tools};
use serde_json::{Value, json};

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

/// Returns a new user whose only image is `small`. That has a shell, the account `app` (500:600),
/// the group `staff` (50), `/lib` as a link to `usr/lib`, and `SIGINT` as its stop signal.
fn user() -> User {
    let user = User::new();
    let root = shell_layer()
        .file(
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\napp:x:500:600::/home/app:/bin/sh\n",
        )
        .file("etc/group", "root:x:0:\nstaff:x:50:\n")
        .dir("usr/lib")
        .symlink("lib", "usr/lib");
    let settings = json!({ "Cmd": ["/bin/sh"], "Labels": null, "StopSignal": "SIGINT" });
    user.import("small", &TestImage::new([root], settings));
    user
}

/// Writes `dockerfile` to the workspace, and returns `belljar image build`.
fn build(user: &User, dockerfile: &str) -> TestCommand {
    user.write("Dockerfile", dockerfile);
    user.image(["build", "--vmm", &tools::vmm()])
}

/// Builds `instructions` on top of the image `small`, and returns the result.
#[track_caller]
fn build_on_small(user: &User, instructions: &str) -> StoredImage {
    let id = build(user, &format!("FROM small\n{instructions}"))
        .output()
        .success();
    StoredImage::find(user, &id)
}

/// Writes a policy file with these `setup` commands followed by `rest`. Returns its `--policy`
/// flag.
fn setup(user: &User, commands: &[&str], rest: &str) -> String {
    let text = format!("setup = {}\n{rest}", json!(commands));
    let path = user.write(user.outside("policy.toml"), text);
    format!("--policy={}", path.display())
}

/// A stored image, read as any OCI tool would.
struct StoredImage {
    config: Value,
    layers: Vec<Vec<u8>>,
}

impl StoredImage {
    /// Reads the image whose name or id contains `part`.
    fn find(user: &User, part: &str) -> Self {
        let images = user.images();
        let has_part =
            |image: &&Value| format!("{} {}", image["id"], image["names"]).contains(part.trim());
        let image = images.iter().find(has_part).expect("the image");
        let layout = Path::new(image["layout"].as_str().unwrap());
        let blob = |descriptor: &Value| {
            let name = descriptor["digest"].as_str().unwrap().replace(':', "/");
            fs::read(layout.join("blobs").join(name)).unwrap()
        };
        let parse = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap();
        let index = parse(fs::read(layout.join("index.json")).unwrap());
        let manifest = parse(blob(&index["manifests"][0]));
        Self {
            config: parse(blob(&manifest["config"])),
            layers: manifest["layers"]
                .as_array()
                .unwrap()
                .iter()
                .map(blob)
                .collect(),
        }
    }

    /// Maps each path in the last layer to `MODE UID:GID`, followed by its content or link target.
    fn top_layer(&self) -> BTreeMap<String, String> {
        let mut tar = tar::Archive::new(self.layers.last().unwrap().as_slice());
        let entries = tar.entries().unwrap().map(|entry| {
            let mut entry = entry.unwrap();
            let header = entry.header();
            let mode = header.mode().unwrap();
            let uid = header.uid().unwrap();
            let gid = header.gid().unwrap();
            let mut rest = entry.link_name_bytes().unwrap_or_default().into_owned();
            entry.read_to_end(&mut rest).unwrap();
            let text = format!("{mode:o} {uid}:{gid} {}", String::from_utf8_lossy(&rest));
            (
                entry.path().unwrap().display().to_string(),
                text.trim().into(),
            )
        });
        entries.collect()
    }

    /// Returns the paths in the last layer, sorted and separated by spaces.
    fn top_layer_names(&self) -> String {
        Vec::from_iter(self.top_layer().into_keys()).join(" ")
    }
}
