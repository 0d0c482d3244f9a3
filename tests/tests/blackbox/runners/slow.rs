//! A real workflow under `act`, and GitLab's `image:` and `services:` on a real Docker engine.

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Scratch, tools};
use serde_json::json;

use super::gitlab::{BUILD_FAILURE, Job};
use crate::images::fixtures::{TestImage, digest};
use crate::images::shell_layer;

const WORKFLOW: &str = r#"
on: push
jobs:
  build:
    runs-on: self-hosted
    outputs:
      boot: ${{ steps.boot.outputs.id }}
    steps:
      - id: boot
        run: echo "id=$(cat /proc/sys/kernel/random/boot_id)" >> "$GITHUB_OUTPUT"
      - run: echo "FETCHED=$(curl -fsS https://files.test)" >> "$GITHUB_ENV"
      - run: echo "got $FETCHED on $GITHUB_REF_NAME"; ! curl -fs https://other.test
  report:
    needs: build
    runs-on: self-hosted
    steps:
      - run: echo "booted as ${{ needs.build.outputs.boot }}."
"#;

#[test]
fn act_workflow_obeys_policy() {
    let scratch = Scratch::new();
    let mock = Mock::text("a file");
    scratch.write(".github/workflows/ci.yml", WORKFLOW);
    scratch.host("git init -q -b main; git add .; git -c user.name=S -c user.email=s@example.com commit -qm Start");
    let act = tools::conda("act", "0.2.87").join("act");
    let run = scratch
        .run()
        .args([
            "--name=act",
            "--allow=files.test",
            "-e",
            "ACT_DISABLE_VERSION_CHECK=1",
        ])
        .arg(format!("-v{}:/usr/local/bin/act:ro", act.display()));
    let run = mock.route(&["files.test", "other.test"], run).timeout(900);
    let act = [
        "--",
        "act",
        "-P",
        "self-hosted=-self-hosted",
        "--no-cache-server",
    ];
    let log = run.args(act).output().success();
    assert!(
        log.contains("| got a file on main\n") && log.contains("| booted as "),
        "{log}"
    );
    assert!(
        !log.contains("as .")
            && !log.contains(scratch.read("/proc/sys/kernel/random/boot_id").trim())
    );
    let audit = crate::network::audit(&scratch, "act");
    assert!(
        audit
            .iter()
            .all(|record| record["host"] == "files.test" || record["host"] == "other.test")
    );
}

/// Starts a registry with the image `registry.test/app:v1`, which has only a shell.
fn registry() -> Mock {
    let blobs = TestImage::new([shell_layer()], json!({})).blobs();
    Mock::start(move |seen| {
        let wanted = seen.path.rsplit('/').next().unwrap();
        let found = blobs.iter().find(|blob| digest(blob) == wanted);
        let kind = ("content-type", "application/vnd.oci.image.manifest.v1+json");
        // The first blob is the manifest.
        let found = if wanted == "v1" { blobs.first() } else { found };
        match found {
            Some(blob) => reply(
                200,
                &[kind, ("docker-content-digest", &digest(blob))],
                blob.clone(),
            ),
            None => reply(if wanted.is_empty() { 200 } else { 404 }, &[], "{}"),
        }
    })
}

/// A GitLab job runs in its own image, next to its services.
#[test]
fn gitlab_image_and_services() {
    let scratch = Scratch::new();
    let registry = registry();
    let mut job = Job::new(&scratch, &registry, 1, false);
    let serve = "echo $PUBLIC $OWN ${PRIVATE:-unset} >/index.html; httpd -f -p 8000";
    let services = json!([{
        "name": "registry.test/app:v1",
        "alias": "web",
        "entrypoint": ["sh", "-c"],
        "command": [serve],
        "variables": { "OWN": "own" },
    }]);
    job.variables.extend([
        ("TAG", "v1".into()),
        ("CI_JOB_IMAGE", "registry.test/app:$TAG".into()),
        ("CI_JOB_SERVICES", services.to_string()),
    ]);
    scratch.write(
        "runner.toml",
        scratch.read("runner.toml") + "\nenv.OURS = 'ours'",
    );
    job.stage("prepare").timeout(3600).output().success();
    job.run(
        "get_sources",
        "mkdir /builds/app; git --version >/builds/app/source",
    )
    .success();
    let script = "test ! -e /usr/bin/git; cut -c1-3 /builds/app/source; echo kept >/mark
        until wget -qO- http://web:8000; do sleep 1; done; exit 3";
    let built = job.run("build_script", script);
    assert_eq!(built.exited(BUILD_FAILURE), "git\npublic own unset\n");
    assert_eq!(scratch.read("code"), "3");
    let mut cancelled = job
        .script(
            "build_script",
            "trap 'exit 1' TERM; (echo began; sleep 9999)",
        )
        .start();
    cancelled.expect("began");
    cancelled.signal(rustix::process::Signal::TERM);
    assert_ne!(cancelled.finish().code, 0);
    assert_eq!(
        job.run("after_script", "cat /mark; echo $OURS").success(),
        "kept\nours\n"
    );

    job.variables
        .extend([("CI_JOB_SERVICES", String::new()), ("TAG", "absent".into())]);
    let prepared = job.stage("prepare").timeout(900).output();
    prepared.exited(BUILD_FAILURE);
    prepared.assert_stderr(&["cannot use the image registry.test/app:absent"]);
}
