//! Pulls from a mock registry, which can be made to misbehave.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use belljar_tests::TestCommand;
use serde_json::{Value, json};

use super::fixtures::digest;
use super::mock_registry::{Fault, Mock, Reply};
use super::{User, inert_image};

/// The `Authorization` header for `me:made-up`.
pub const BASIC: &str = "Basic bWU6bWFkZS11cA==";

impl User {
    /// Returns `belljar image pull`, with the credential helpers in `~/bin` on its `PATH`.
    pub(super) fn pull(&self, reference: &str) -> TestCommand {
        self.image(["pull", reference])
            .env("PATH", format!("{}/bin:/usr/bin:/bin", self.home.display()))
    }

    /// Replaces the user's `~/.docker/config.json` with `config`.
    pub(super) fn configure_docker(&self, config: Value) {
        self.write(self.home.join(".docker/config.json"), config.to_string());
    }

    /// Installs `script` as the credential helper for every registry. This replaces the user's
    /// Docker configuration. In the script, `$server` is the registry.
    pub(super) fn install_helper(&self, script: &str) {
        let helper = self.write(
            self.home.join("bin/docker-credential-test"),
            format!("#!/bin/sh\nserver=$(cat)\n{script}\n"),
        );
        fs::set_permissions(helper, Permissions::from_mode(0o755)).unwrap();
        self.configure_docker(json!({ "credsStore": "test" }));
    }
}

/// Returns a credential helper script that knows one login, for `server`.
pub fn helper_for(server: &str, user: &str, secret: &str) -> String {
    format!(
        "test \"$server\" = {server} && echo '{}'",
        json!({ "Username": user, "Secret": secret })
    )
}

/// Starts a registry that requires a bearer token, which its `/token` endpoint gives to anyone.
fn token_registry() -> Mock {
    Mock::start(|request| match request.authorization.as_deref() {
        _ if request.target.starts_with("/token") => Reply::ok(r#"{"access_token":"granted"}"#),
        Some("Bearer granted") => Reply::of(&inert_image("x"), request),
        _ => Reply::with_header(
            401,
            format!(
                r#"WWW-Authenticate: Bearer realm="http://{}/token",service="a,b""#,
                request.host
            ),
        ),
    })
}

/// A pull by tag or by digest fetches only the layers that are not stored.
#[test]
fn pull_skips_stored_layers() {
    let user = User::new();
    let [first, second] =
        ["1", "2"].map(|text| Mock::start(move |request| Reply::of(&inert_image(text), request)));
    assert_eq!(
        user.pull(&first.reference()).output().success().trim(),
        inert_image("1").id()
    );
    let pinned = format!(
        "{}/team/app@{}",
        second.address,
        digest(&inert_image("2").manifest())
    );
    assert_eq!(
        user.pull(&pinned).output().success().trim(),
        inert_image("2").id()
    );
    assert_eq!(
        inert_image("2")
            .layers
            .iter()
            .map(|layer| second.requests(&digest(layer)).len())
            .collect::<Vec<_>>(),
        [0, 1]
    );
}

/// A token is fetched anonymously, with a password, or with an identity token.
#[test]
fn token_authentication() {
    let user = User::new();
    let registry = token_registry();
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

/// The error names a credential helper that fails.
#[test]
fn broken_credential_helper() {
    let user = User::new();
    user.install_helper("echo the keyring is locked >&2; exit 1");
    user.pull(&token_registry().reference())
        .output()
        .assert_refused(&["docker-credential-test", "the keyring is locked"]);
}

/// A login is not sent after a redirect, even if the new server asks for one.
#[test]
fn no_login_after_redirect() {
    for storage_asks in [false, true] {
        let storage = Mock::start(move |request| {
            if storage_asks {
                Reply::with_header(
                    401,
                    format!(
                        r#"WWW-Authenticate: Bearer realm="http://{}/token""#,
                        request.host
                    ),
                )
            } else {
                Reply::of(&inert_image("x"), request)
            }
        });
        let location = format!("Location: http://{}", storage.address);
        let registry = Mock::start(move |request| match request.authorization.as_deref() {
            Some(BASIC) if request.target.contains("/blobs/") => {
                Reply::with_header(307, format!("{location}{}", request.target))
            }
            Some(BASIC) => Reply::of(&inert_image("x"), request),
            _ => Reply::with_header(401, r#"WWW-Authenticate: Basic realm="test""#.into()),
        });
        let user = User::new();
        user.pull(&registry.reference())
            .output()
            .assert_refused(&["401", "docker login 127.0.0.1:"]);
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

/// A login is not sent to a token service that does not use TLS.
#[test]
fn no_login_without_tls() {
    // belljar does not recognise `127.1` as loopback, so here it plays another host.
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
        .assert_refused(&["does not use HTTPS"]);
    assert!(registry.requests("/token").is_empty());
}

/// A broken transfer is retried twice, and no more.
#[test]
fn transfer_retries_are_limited() {
    for (breaks, code) in [(2, 0), (3, 125)] {
        let layer = digest(&inert_image("x").layers[1]);
        let attempts = AtomicUsize::new(0);
        let registry = Mock::start(move |request| {
            let is_broken = request.target.ends_with(&layer)
                && attempts.fetch_add(1, Ordering::Relaxed) < breaks;
            Reply {
                fault: is_broken.then_some(Fault::HangUp),
                ..Reply::of(&inert_image("x"), request)
            }
        });
        User::new()
            .pull(&registry.reference())
            .output()
            .exited(code);
    }
}
