//! Held, hidden and local files, review, and the commands that apply or discard held changes.
//!
//! A guest's write to a held file reaches the host only through `belljar apply`, and its write to a
//! local file never does. A hidden file is invisible to the guest.

mod conformance;
mod databases;
mod edits;
mod exposure;
mod file_volumes;
mod git;
mod holds;
mod local;
pub mod masked;
mod naming;
mod other_checkouts;
mod owners;
mod planting;
mod recovery;
mod review;
mod slow;

use belljar_tests::Scratch;

/// Returns a scratch whose workspace is a git repository, with `files` committed and an author
/// configured.
pub fn repository(files: &[(&str, &str)]) -> Scratch {
    let scratch = Scratch::new();
    for (path, content) in files {
        scratch.write(path, content);
    }
    scratch.host(
        "git init -q -b main && git config user.name T && git config user.email t@example.com
         git add -A && git commit -q --allow-empty -m first",
    );
    scratch
}

/// Returns the changes that the sandbox `name` holds, each as `ACTION PATH`.
pub fn held(scratch: &Scratch, name: &str) -> Vec<String> {
    let json = scratch.belljar(["diff", "--json", name]).output().success();
    let diff: serde_json::Value = serde_json::from_str(&json).unwrap();
    let changes = diff["changes"].as_array().unwrap().iter();
    changes
        .map(|change| {
            ["action", "path"]
                .map(|key| change[key].as_str().unwrap())
                .join(" ")
        })
        .collect()
}

/// Returns whether `path` exists in the host's workspace. A dangling link counts.
fn exists(scratch: &Scratch, path: &str) -> bool {
    scratch.workspace.join(path).symlink_metadata().is_ok()
}
