//! Docker in the guest.

mod slow;

use belljar_tests::Scratch;
use serde_json::json;

use crate::images::fixtures::TestImage;
use crate::images::{User, shell_layer};

#[test]
fn project_needs_trust_for_docker() {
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

/// If Docker cannot be installed in an image, the error says what the image lacks.
#[test]
fn image_without_dockerd_or_apt() {
    let user = User::new();
    user.import("small", &TestImage::new([shell_layer()], json!({})));
    let ran = user.run_in("small").arg("--docker").sh("true").output();
    ran.assert_refused(&["cannot install docker", "neither dockerd nor apt"]);
}
