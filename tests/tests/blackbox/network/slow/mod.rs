//! Tests that need large clients, or take minutes.

mod addresses;
mod clients;
mod cloud;
mod java;
mod ssh;

use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, TestCommand, tools};

/// Downloads Debian packages from the host's own sources, and unpacks them into `root` in `dir`.
/// Nothing is installed, so this needs no root. `status` is the path of a dpkg status file, and
/// dependencies that it lists are left out. With `/dev/null`, all are included.
fn unpack(dir: &Path, status: &str, packages: &str) {
    let script = format!(
        "mkdir -p debs/partial root
         apt-get install -qy --download-only --reinstall --no-install-recommends -o Debug::NoLocking=1 \
             -o Dir::State::status={status} -o Dir::Cache=\"$PWD\" -o Dir::Cache::archives=debs {packages}
         for deb in debs/*.deb; do dpkg-deb --fsys-tarfile \"$deb\" | tar -xC root --keep-directory-symlink; done
         rm -r debs"
    );
    tools::install(dir, &script);
}

/// Returns `belljar run` in an image that has Node.js, gh, a JVM, OpenSSL, requests, boto3 and
/// google-auth. The first use builds the image in the tests' cache.
fn with_clients(scratch: &Scratch) -> TestCommand {
    let dir: PathBuf = tools::cached("network-clients-1", |dir| {
        let packages = "base-files dash coreutils openssl nodejs gh default-jre-headless \
                        python3-requests python3-boto3 python3-google-auth";
        unpack(dir, "/dev/null", packages);
        // Compiling these on every import would take minutes under emulation.
        let finish = "python3 -m compileall -q --invalidation-mode unchecked-hash root/usr/lib/python3* || true
                      rm -rf root/usr/share/doc root/usr/share/man root/usr/share/locale
                      echo root:x:0:0::/root:/bin/sh > root/etc/passwd
                      tar -cf image.tar -C root --owner=0 --group=0 . && rm -r root";
        tools::install(dir, finish);
    });
    scratch
        .run()
        .arg("--image")
        .arg(dir.join("image.tar"))
        .timeout(1200)
}

/// An event arrives without delay, and its stream stays open through 200 seconds of silence.
#[test]
fn idle_event_stream_stays_open() {
    let (first_arrived, wait) = std::sync::mpsc::channel();
    let wait = std::sync::Mutex::new(Some(wait));
    let mock = Mock::start(move |_| {
        let wait = wait.lock().unwrap().take().unwrap();
        let second = std::iter::once_with(move || {
            wait.recv().unwrap_or(());
            std::thread::sleep(Duration::from_secs(200));
            "data: two\n\n".into()
        });
        let mut events = reply(200, &[("content-type", "text/event-stream")], "");
        events.headers_mut().remove("content-length");
        events.map(|_| Box::new(std::iter::once("data: one\n\n".into()).chain(second)) as _)
    });
    let scratch = Scratch::new();
    let run = mock
        .route(&["api.test"], scratch.run())
        .arg("--secret=T@api.test")
        .env("T", super::TOKEN);
    let mut running = run
        .timeout(600)
        .sh("curl -fsSN https://api.test/events")
        .start();
    running.expect("data: one\n\n");
    first_arrived.send(()).unwrap();
    assert_eq!(running.finish().success(), "data: one\n\ndata: two\n\n");
}
