//! The manifests, against a real API server in a network namespace of its own.

use belljar_tests::{Scratch, TestCommand, tools};

/// The API server accepts the manifests under the `restricted` pod security profile.
#[test]
fn manifests_pass_restricted_profile() {
    let scratch = Scratch::new();
    let path = [
        tools::conda("etcd", "3.4.16"),
        tools::conda("kubernetes-server", "1.34.3"),
        tools::conda("kubernetes-client", "1.34.3"),
    ];
    let usual = std::env::var_os("PATH").unwrap();
    let path = path.into_iter().chain(std::env::split_paths(&usual));
    // The PID namespace makes the servers exit with the script.
    let ran = TestCommand::from(scratch.command("unshare"))
        .args([
            "--map-root-user",
            "--net",
            "--pid",
            "--kill-child",
            "sh",
            "-c",
        ])
        .args([include_str!("kubernetes.sh"), "sh"])
        .arg(tools::source("deploy/kubernetes"))
        .env("PATH", std::env::join_paths(path).unwrap())
        .timeout(900)
        .output();
    assert_eq!(
        ran.success(),
        "namespace/belljar created\n\
         configmap/belljar-job created\n\
         persistentvolumeclaim/belljar-results created\n\
         job.batch/belljar-job created\n\
         configmap/belljar-github created\n\
         deployment.apps/belljar-github created\n"
    );
    ran.assert_stderr(&["unknown field \"spec.replica\"", "violate PodSecurity"]);
}
