//! Docker in the guest.

mod slow;

use belljar_tests::Scratch;
use serde_json::json;

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

#[test]
fn a_project_gets_docker_only_once_it_is_trusted() {
    let scratch = Scratch::new();
    let has_docker = |flags: &[&str]| {
        let shown = scratch.belljar(["policy", "show"]).args(flags).output();
        shown
            .success()
            .lines()
            .any(|line| line.starts_with("docker = true"))
    };
    scratch.write("belljar.toml", "docker = true");
    assert!(!has_docker(&[]));
    assert!(has_docker(&["--docker"]));
    scratch.belljar(["trust"]).output().success();
    assert!(has_docker(&[]));
}

#[test]
fn an_image_that_cannot_get_docker_says_what_it_lacks() {
    let user = User::new();
    user.import("small", &TestImage::new([shell_layer()], json!({})));
    let ran = user.run_in("small").arg("--docker").sh("true").output();
    ran.refused(&["cannot install docker", "neither dockerd nor apt"]);
}
