//! First runs that are killed, or that meet one another.

use std::sync::atomic::{AtomicBool, Ordering};

use belljar_tests::{eventually, patience};
use rustix::process::Signal;
use serde_json::json;

use super::fixtures::{TestImage, digest};
use super::mock_registry::{Fault, Mock, Reply};
use super::{User, shell_layer};

#[test]
fn after_a_first_run_is_killed_two_that_waited_share_one_download_and_leave_no_litter() {
    let image = TestImage::new([shell_layer()], json!({}));
    let layer = digest(&image.layers[0]);
    let registry = Mock::start({
        let (layer, is_first) = (layer.clone(), AtomicBool::new(true));
        move |request| {
            let stalls =
                request.target.ends_with(&layer) && is_first.swap(false, Ordering::Relaxed);
            Reply {
                fault: stalls.then_some(Fault::Stall),
                ..Reply::of(&image, request)
            }
        }
    });
    let user = User::new();
    let start = || user.run_in(&registry.reference()).sh("echo ran").start();

    let doomed = start();
    eventually("the download starts", patience(60), || {
        !registry.requests(&layer).is_empty()
    });
    let mut others = [start(), start()];
    others
        .iter_mut()
        .for_each(|other| other.expect_error("Waiting for another belljar"));
    doomed.signal(Signal::KILL);

    assert_eq!(others.map(|other| other.finish().success()), ["ran\n"; 2]);
    assert_eq!(registry.requests(&layer).len(), 2);
    assert_eq!([user.entries("images"), user.entries("tmp")], [1, 0]);
}
