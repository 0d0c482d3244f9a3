//! First runs of an image that are killed, run concurrently, or meet a faulty registry.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};

use belljar_tests::{eventually, scaled_timeout};
use rustix::process::Signal;
use serde_json::json;

use super::fixtures::{TestImage, digest};
use super::mock_registry::{Fault, Mock, Reply};
use super::{User, inert_image, shell_layer};

/// After a first run is killed, two runs that waited for it share one download and leave no
/// temporary files.
#[test]
fn waiting_runs_share_one_download() {
    let image = TestImage::new([shell_layer()], json!({}));
    let layer = digest(&image.layers[0]);
    let registry = Mock::start({
        let layer = layer.clone();
        let is_first = AtomicBool::new(true);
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

    let killed = start();
    eventually("the download starts", scaled_timeout(60), || {
        !registry.requests(&layer).is_empty()
    });
    let mut others = [start(), start()];
    for other in &mut others {
        other.expect_stderr("Waiting for another belljar");
    }
    killed.signal(Signal::KILL);

    assert_eq!(others.map(|other| other.finish().success()), ["ran\n"; 2]);
    assert_eq!(registry.requests(&layer).len(), 2);
    assert_eq!([user.entries("images"), user.entries("tmp")], [1, 0]);
}

/// A wrong response from a registry stops the start, and leaves nothing in the cache.
#[test]
fn bad_registry_responses() {
    let user = User::new();
    let refused = |reference: &str, phrases: &[&str]| {
        user.run_in(reference)
            .sh("true")
            .output()
            .assert_refused(phrases);
        user.assert_nothing_is_left();
    };
    let layer = digest(&inert_image("x").layers[1]);
    let swapped = Mock::start(move |request| match &request.target {
        target if target.ends_with(&layer) => Reply::ok(vec![0; inert_image("x").layers[1].len()]),
        target if target.contains("/manifests/sha256:") => Reply::ok(inert_image("x").manifest()),
        _ => Reply::of(&inert_image("x"), request),
    });
    refused(&swapped.reference(), &["layer", "should have the digest"]);
    refused(
        &format!("{}/app@{}", swapped.address, digest(b"other")),
        &["the manifest should have the digest"],
    );
    refused(
        &format!("{}/app:v2", swapped.address),
        &["404", "manifest unknown", "Check the name and the tag"],
    );
    refused(
        &Mock::start(|_| Reply::failure(429, "slow\x1b[2J down")).reference(),
        &["429", r"slow\u{1b}[2J down"],
    );
    refused(
        &Mock::start(|_| Reply::ok(vec![b' '; 5 << 20])).reference(),
        &["exceeds the limit"],
    );

    // This server accepts and hangs up. A closed port would not do, because another process could
    // take it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    refused(
        &format!("{address}/app"),
        &[
            "the transfer from 127.0.0.1:",
            "Check the name, the network",
        ],
    );
}
