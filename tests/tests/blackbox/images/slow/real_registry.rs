//! Pulling from Debian's `docker-registry`, and importing archives that `skopeo` wrote.

use std::path::PathBuf;

use belljar_tests::{Running, TestCommand, tools};
use serde_json::{Value, json};

use crate::images::fixtures::{Layer, TestImage};
use crate::images::mock_registry::{Mock, Reply};
use crate::images::pulls::{BASIC, helper_for};
use crate::images::{User, shell_layer};

/// Unpacks Debian's `docker-registry` and `skopeo` in the cache, and returns the directory.
/// Installing them would start a registry service.
fn tools_dir() -> PathBuf {
    tools::cached("registry-1", |directory| {
        let script = "wanted='docker-registry skopeo'
            apt-get download $wanted $(apt-get install -s --no-install-recommends $wanted | awk '/^Inst/ { print $2 }')
            for deb in *.deb; do dpkg-deb -x $deb .; rm $deb; done";
        tools::install(directory, script);
    })
}

/// Returns a user who has an image in `oci:layout`, and a TLS key and certificate for 127.0.0.1.
fn publisher() -> User {
    let user = User::new();
    let upper = Layer::default()
        .file(".wh.old", "")
        .file("new", "from the registry\n");
    let settings = json!({ "Cmd": ["/bin/sh", "-c", "test ! -e /old && cat /new"] });
    TestImage::new([shell_layer().file("old", ""), upper], settings)
        .layout()
        .write(&user.workspace.join("layout"));
    user.host(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    );
    user
}

/// Returns a command for `skopeo` or `docker-registry`, with its stderr redirected to stdout. The
/// first use downloads both programs.
pub fn program(user: &User, name: &str) -> TestCommand {
    let libraries = format!(
        "{0}/usr/lib/x86_64-linux-gnu:{0}/lib/x86_64-linux-gnu",
        tools_dir().display()
    );
    let merged = TestCommand::from(user.command("sh")).args(["-c", r#"exec "$0" "$@" 2>&1"#]);
    merged
        .arg(tools_dir().join("usr/bin").join(name))
        .env("LD_LIBRARY_PATH", libraries)
}

/// Copies the image in `oci:layout` to `destination`.
fn skopeo_copy(user: &User, options: &[&str], destination: &str) {
    let skopeo_copy =
        program(user, "skopeo").args(["--insecure-policy", "copy", "--dest-tls-verify=false"]);
    skopeo_copy
        .args(options)
        .args(["oci:layout", destination])
        .output()
        .success();
}

/// Starts a registry with these `tls` and `auth` settings. Waits until it listens, and returns the
/// process and its address.
fn registry(user: &User, tls: Value, auth: Value) -> (Running, String) {
    let storage = json!({ "filesystem": { "rootdirectory": user.outside("registry") } });
    let mut config = json!({ "version": 0.1, "storage": storage, "http": { "addr": "127.0.0.1:0", "tls": tls } });
    if !auth.is_null() {
        config["auth"] = auth;
    }
    let config = user.write("registry.yml", config.to_string());
    let mut running = program(user, "docker-registry")
        .arg("serve")
        .arg(config)
        .timeout(900)
        .start();
    running.expect("listening on 127.0.0.1:");
    let log = running.stdout();
    let address = log
        .split("listening on ")
        .nth(1)
        .unwrap()
        .split([',', '"'])
        .next()
        .unwrap()
        .to_owned();
    (running, address)
}

/// An anonymously pulled image runs, in OCI, Docker and zstd formats.
#[test]
fn anonymous_pull_formats() {
    let user = publisher();
    let (_registry, address) = registry(&user, json!({}), Value::Null);
    let forms: [(_, &[_]); 3] = [
        ("zstd", &["--dest-compress-format=zstd"]),
        ("oci", &[]),
        ("docker", &["--format=v2s2"]),
    ];
    for (form, options) in forms {
        let reference = format!("{address}/{form}:v1");
        skopeo_copy(&user, options, &format!("docker://{reference}"));
        let puller = User::new();
        assert_eq!(
            puller.run_in(&reference).output().success(),
            "from the registry\n"
        );
        let layout = puller.images()[0]["layout"].as_str().unwrap().to_owned();
        assert_eq!(
            puller.host(&format!("grep -rl 'tar+zstd' {layout}/blobs | wc -l")) == "1\n",
            form == "zstd"
        );
    }
}

/// A password from a credential helper works on a TLS registry, if its certificate is trusted.
#[test]
fn password_login_over_tls() {
    let user = publisher();
    user.host(r#"perl -e 'print "me:", crypt("made-up", q($2b$04$abcdefghijklmnopqrstuu)), "\n"' >htpasswd"#);
    let tls = json!({ "certificate": "cert.pem", "key": "key.pem" });
    let (_registry, address) = registry(
        &user,
        tls,
        json!({ "htpasswd": { "realm": "test", "path": "htpasswd" } }),
    );
    let reference = format!("{address}/app:v1");
    skopeo_copy(
        &user,
        &["--dest-creds=me:made-up"],
        &format!("docker://{reference}"),
    );

    let trusting = || {
        user.pull(&reference)
            .env("SSL_CERT_FILE", user.workspace.join("cert.pem"))
            .output()
    };
    trusting().assert_refused(&["401", "docker login"]);
    user.install_helper(&helper_for(&address, "me", "wrong"));
    trusting().assert_refused(&["401"]);
    user.install_helper(&helper_for(&address, "me", "made-up"));
    user.pull(&reference)
        .output()
        .assert_refused(&["certificate"]);
    trusting().success();
}

/// A token from the service that the registry names gives access to the registry.
#[test]
fn token_login() {
    let user = publisher();
    let certificate = user.host("openssl x509 -in cert.pem -outform der | base64 -w0");
    user.write(
        "header",
        json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] }).to_string(),
    );
    let access = json!([{ "type": "repository", "name": "app", "actions": ["pull", "push"] }]);
    user.write(
        "claims",
        json!({ "iss": "test", "aud": "test", "exp": 1u64 << 33, "access": access }).to_string(),
    );
    let token = user.host(
        r#"encode() { basenc --base64url -w0 | tr -d =; }; body=$(encode <header).$(encode <claims)
           printf %s.%s "$body" "$(printf %s "$body" | openssl dgst -sha256 -sign key.pem | encode)""#,
    );
    let service = Mock::start(move |request| match request.authorization.as_deref() {
        Some(BASIC) => Reply::ok(json!({ "token": token }).to_string()),
        _ => Reply::failure(401, "who are you"),
    });
    let realm = format!("http://{}/token", service.address);
    let auth = json!({ "token": { "realm": realm, "service": "test", "issuer": "test", "rootcertbundle": "cert.pem" } });
    let (_registry, address) = registry(&user, json!({}), auth);
    let reference = format!("{address}/app:v1");
    skopeo_copy(
        &user,
        &["--dest-creds=me:made-up"],
        &format!("docker://{reference}"),
    );

    user.pull(&reference)
        .output()
        .assert_refused(&["who are you", "docker login"]);
    user.configure_docker(json!({ "auths": { &address: { "auth": &BASIC[6..] } } }));
    user.pull(&reference).output().success();
}

/// belljar reads skopeo's archives, and skopeo reads belljar's layouts.
#[test]
fn skopeo_round_trip() {
    let user = publisher();
    skopeo_copy(&user, &[], "docker-archive:saved.tar:example.test/saved:v1");
    skopeo_copy(&user, &[], "oci-archive:oci.tar:v1");
    user.image(["import", "saved.tar"])
        .output()
        .assert_stderr(&["stored as example.test/saved:v1"]);
    for reference in ["example.test/saved:v1", "oci.tar"] {
        let puller = if reference.ends_with(".tar") {
            &User::new()
        } else {
            &user
        };
        assert_eq!(
            puller
                .run_in(reference)
                .dir(&user.workspace)
                .output()
                .success(),
            "from the registry\n"
        );
    }
    let layout = format!("oci:{}", user.images()[0]["layout"].as_str().unwrap());
    program(&user, "skopeo")
        .args(["--insecure-policy", "copy", &layout, "dir:exported"])
        .output()
        .success();
}
