//! Debian's Docker, with images from a loopback registry. The first test installs it in the cache.

use std::fs;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, TestCommand};
use serde_json::json;

use crate::images::fixtures::{TestImage, digest};
use crate::images::shell_layer;

/// Returns an image with a shell, the host's curl, and a CA bundle that has no certificate.
fn image(scratch: &Scratch) -> TestImage {
    let files = scratch.host(r"echo /usr/bin/curl; ldd /usr/bin/curl | grep -o '/[^ ]*'");
    let root = files.lines().fold(shell_layer(), |layer, path| {
        layer
            .with(0o755, 0, 0)
            .file(&path[1..], fs::read(path).unwrap())
    });
    let root = root.file("etc/ssl/certs/ca-certificates.crt", "# own\n");
    TestImage::new([root], json!({}))
}

/// Starts a mock that serves the image `registry.test/app:v1`, and a line of text for any other
/// path.
fn registry_and_web_server(scratch: &Scratch) -> Mock {
    let image = image(scratch);
    let blobs: Vec<_> = image
        .blobs()
        .into_iter()
        .map(|blob| (digest(&blob), blob))
        .collect();
    Mock::start(move |seen| {
        let wanted = seen.path.rsplit('/').next().unwrap();
        let found = blobs.iter().find(|(digest, _)| digest == wanted);
        // The first blob is the manifest.
        let found = if wanted == "v1" { blobs.first() } else { found };
        match found {
            Some((digest, blob)) => {
                let kind = ("content-type", "application/vnd.oci.image.manifest.v1+json");
                reply(
                    200,
                    &[kind, ("docker-content-digest", digest)],
                    blob.clone(),
                )
            }
            None => reply(200, &[], format!("outside {}\n", seen.path)),
        }
    })
}

/// Returns `belljar run --docker`, with `registry.test` and `files.test` allowed. They go to
/// `mock`, as does `other.test`, which is not allowed.
fn run(scratch: &Scratch, mock: &Mock) -> TestCommand {
    let run = scratch
        .run()
        .args(["--docker", "--allow=registry.test", "--allow=files.test"]);
    let run = mock.route(&["registry.test", "files.test", "other.test"], run);
    run.timeout(3600)
}

/// The rules apply to containers and builds. Both trust the sandbox's CA, and no image keeps it.
#[test]
fn containers_obey_policy() {
    let scratch = Scratch::new();
    let mock = registry_and_web_server(&scratch);
    scratch.write(
        "Dockerfile",
        "FROM registry.test/app:v1\nRUN env -i /usr/bin/curl -fsS https://files.test/build >/fetched\n",
    );
    let script = r#"
        for kit in 0 1; do DOCKER_BUILDKIT=$kit docker build -q --no-cache -t built$kit . >&2; done
        for image in built0 built1; do docker run --rm $image busybox cat /fetched; done
        for image in built0 built1; do docker save $image | grep -ac -F "$(sed -n 2p $NODE_EXTRA_CA_CERTS)" || true; done
        docker run --rm -u 1000 --read-only -v "$PWD:/w" built0 sh -ec '
            curl -fsS https://files.test/run >/w/written; curl -fsS https://other.test/other || echo refused'
        docker run -d --name host --network host built0 busybox sleep 1000 >&2
        docker exec host sh -ec 'curl -fsS https://files.test/exec; echo $REQUESTS_CA_BUNDLE'
        docker info -f '{{.Driver}} {{index .DriverStatus 0}}'"#;
    let ran = run(&scratch, &mock).sh(script).output();
    assert_eq!(
        ran.success(),
        "outside /build\noutside /build\n0\n0\nrefused\noutside /exec\n\
         /etc/ssl/certs/ca-certificates.crt\noverlay2 [Backing Filesystem extfs]\n"
    );
    ran.assert_stderr(&["blocked other.test:443"]);
    assert_eq!(scratch.read("written"), "outside /run\n");
    assert!(mock.seen().iter().all(|seen| seen.path != "/other"));
}

/// Containers reach each other, and a published port does not capture outbound connections.
#[test]
fn container_networking() {
    let scratch = Scratch::new();
    let mock = registry_and_web_server(&scratch);
    let script = r#"
        get='curl -fsS --retry 100 --retry-delay 1 --retry-all-errors'
        docker network create ours >&2
        docker run -d --name web --network ours -p 80:80 registry.test/app:v1 \
            sh -c 'echo inside >/index.html; httpd -f' >&2
        mkdir ~/site; echo guest >~/site/index.html; python3 -m http.server -d ~/site 8000 >&2 &
        $get localhost; $get http://files.test/guest
        docker run --rm --network ours registry.test/app:v1 sh -ec "$get web; $get http://files.test/own"
        docker run --rm --add-host up:host-gateway registry.test/app:v1 sh -ec "$get up; $get up:8000""#;
    assert_eq!(
        run(&scratch, &mock).sh(script).output().success(),
        "inside\noutside /guest\ninside\noutside /own\ninside\nguest\n"
    );
}

/// An engine that cannot start says why, and starts once the cause is fixed.
#[test]
fn engine_start_failure() {
    let scratch = Scratch::new();
    let script = "sudo mkdir -p /etc/docker; echo broken | sudo tee /etc/docker/daemon.json >&2
        if docker ps; then exit 1; fi; sudo rm /etc/docker/daemon.json; docker ps -q";
    let ran = run(&scratch, &Mock::text("")).sh(script).output();
    assert_eq!(ran.success(), "");
    ran.assert_stderr(&["the guest's Docker engine ended", "daemon.json"]);
}
