//! Pulls from a mock registry, which can misbehave as a real one will not.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use belljar_tests::Belljar;
use serde_json::{Value, json};

use super::fixtures::digest;
use super::mock_registry::{Fault, Mock, Reply};
use super::{User, inert};

/// `me:made-up`.
pub const BASIC: &str = "Basic bWU6bWFkZS11cA==";

impl User {
    /// `belljar image pull`, with credential helpers from the home's `bin`.
    pub(super) fn pull(&self, reference: &str) -> Belljar {
        self.image(["pull", reference])
            .env("PATH", format!("{}/bin:/usr/bin:/bin", self.home.display()))
    }

    pub(super) fn configure_docker(&self, config: Value) {
        self.write(self.home.join(".docker/config.json"), config.to_string());
    }

    /// Makes `script` the credential helper for every registry. `$server` is the one asked about.
    pub(super) fn install_helper(&self, script: &str) {
        let helper = self.write(
            self.home.join("bin/docker-credential-test"),
            format!("#!/bin/sh\nserver=$(cat)\n{script}\n"),
        );
        fs::set_permissions(helper, Permissions::from_mode(0o755)).unwrap();
        self.configure_docker(json!({ "credsStore": "test" }));
    }
}

pub fn helper_for(server: &str, user: &str, secret: &str) -> String {
    format!(
        "test \"$server\" = {server} && echo '{}'",
        json!({ "Username": user, "Secret": secret })
    )
}

/// A registry that wants a token, which its service at `/token` gives to anyone.
fn token_registry() -> Mock {
    Mock::start(|request| match request.authorization.as_deref() {
        _ if request.target.starts_with("/token") => Reply::ok(r#"{"access_token":"granted"}"#),
        Some("Bearer granted") => Reply::of(&inert("x"), request),
        _ => Reply::with_header(
            401,
            format!(
                r#"WWW-Authenticate: Bearer realm="http://{}/token",service="a,b""#,
                request.host
            ),
        ),
    })
}

#[test]
fn a_pull_by_tag_or_digest_fetches_only_what_is_not_stored() {
    let user = User::new();
    let [first, second] =
        ["1", "2"].map(|text| Mock::start(move |request| Reply::of(&inert(text), request)));
    assert_eq!(
        user.pull(&first.reference()).output().success().trim(),
        inert("1").id()
    );
    let pinned = format!(
        "{}/team/app@{}",
        second.address,
        digest(&inert("2").manifest())
    );
    assert_eq!(
        user.pull(&pinned).output().success().trim(),
        inert("2").id()
    );
    assert_eq!(
        inert("2")
            .layers
            .iter()
            .map(|layer| second.requests(&digest(layer)).len())
            .collect::<Vec<_>>(),
        [0, 1]
    );
}

#[test]
fn a_token_is_fetched_without_a_login_with_a_password_or_with_an_identity_token() {
    let (user, registry) = (User::new(), token_registry());
    let token_request = || {
        user.pull(&registry.reference()).output().success();
        registry.requests("/token").pop().unwrap()
    };
    user.install_helper("echo 'credentials not found in native keychain'; exit 1");
    let anonymous = token_request();
    assert_eq!(
        anonymous.target,
        "/token?scope=repository%3Ateam%2Fapp%3Apull&service=a%2Cb"
    );
    assert_eq!(anonymous.authorization, None);

    user.install_helper(&helper_for(&registry.address, "me", "made-up"));
    assert_eq!(token_request().authorization.as_deref(), Some(BASIC));
    user.install_helper(&helper_for(&registry.address, "<token>", "made-up"));
    assert!(token_request().body.contains("refresh_token=made-up"));
}

#[test]
fn a_broken_credential_helper_is_named() {
    let user = User::new();
    user.install_helper("echo the keyring is locked >&2; exit 1");
    user.pull(&token_registry().reference())
        .output()
        .refused(&["docker-credential-test", "the keyring is locked"]);
}

#[test]
fn a_login_is_not_sent_after_a_redirect_or_to_whoever_is_redirected_to() {
    for storage_asks in [false, true] {
        let storage = Mock::start(move |request| match storage_asks {
            true => Reply::with_header(
                401,
                format!(
                    r#"WWW-Authenticate: Bearer realm="http://{}/token""#,
                    request.host
                ),
            ),
            false => Reply::of(&inert("x"), request),
        });
        let location = format!("Location: http://{}", storage.address);
        let registry = Mock::start(move |request| match request.authorization.as_deref() {
            Some(BASIC) if request.target.contains("/blobs/") => {
                Reply::with_header(307, format!("{location}{}", request.target))
            }
            Some(BASIC) => Reply::of(&inert("x"), request),
            _ => Reply::with_header(401, r#"WWW-Authenticate: Basic realm="test""#.into()),
        });
        let user = User::new();
        user.pull(&registry.reference())
            .output()
            .refused(&["401", "docker login 127.0.0.1:"]);
        user.configure_docker(json!({ "auths": { &registry.address: { "auth": &BASIC[6..] } } }));
        user.pull(&registry.reference())
            .output()
            .exited(if storage_asks { 125 } else { 0 });
        let seen = storage.requests("/");
        assert!(
            !seen.is_empty() && seen.iter().all(|request| request.authorization.is_none()),
            "{seen:?}"
        );
    }
}

#[test]
fn a_login_is_not_sent_to_a_token_service_without_tls() {
    // This spelling of loopback is not one that belljar knows, so it stands for another host.
    let registry = Mock::start(|request| {
        let elsewhere = request.host.replace("127.0.0.1", "127.1");
        Reply::with_header(
            401,
            format!(r#"WWW-Authenticate: Bearer realm="http://{elsewhere}/token""#),
        )
    });
    let user = User::new();
    user.install_helper(&helper_for(&registry.address, "me", "made-up"));
    user.pull(&registry.reference())
        .output()
        .refused(&["does not use HTTPS"]);
    assert!(registry.requests("/token").is_empty());
}

#[test]
fn a_broken_transfer_is_tried_again_but_not_for_ever() {
    for (breaks, code) in [(2, 0), (3, 125)] {
        let (layer, attempts) = (digest(&inert("x").layers[1]), AtomicUsize::new(0));
        let registry = Mock::start(move |request| {
            let is_broken = request.target.ends_with(&layer)
                && attempts.fetch_add(1, Ordering::Relaxed) < breaks;
            Reply {
                fault: is_broken.then_some(Fault::HangUp),
                ..Reply::of(&inert("x"), request)
            }
        });
        User::new()
            .pull(&registry.reference())
            .output()
            .exited(code);
    }
}

#[test]
fn what_a_registry_gets_wrong_is_refused_and_leaves_nothing() {
    let user = User::new();
    let refused = |reference: &str, phrases: &[&str]| {
        user.run_in(reference).sh("true").output().refused(phrases);
        user.assert_nothing_is_left();
    };
    let layer = digest(&inert("x").layers[1]);
    let swapped = Mock::start(move |request| match &request.target {
        target if target.ends_with(&layer) => Reply::ok(vec![0; inert("x").layers[1].len()]),
        target if target.contains("/manifests/sha256:") => Reply::ok(inert("x").manifest()),
        _ => Reply::of(&inert("x"), request),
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

    // It accepts and hangs up, which unlike a closed port cannot become someone else's meanwhile.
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
