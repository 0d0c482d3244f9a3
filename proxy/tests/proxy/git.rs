//! Limits on pushes, and the guest's git configuration.

use std::process::Command;

use crate::mock::{Mock, full};
use crate::protocols::echo;
use crate::rig::{Reply, Rig, Wire, request};

const POLICY: &str = r#"network.allow = [
    { host = "git.test", repos = ["me/app"], push = ["agent/*"] },
    { host = "git.test", repos = ["me/lib"], push = [] },
]"#;

/// Returns the body of a push that creates `refs`.
fn push_body(refs: &[&str]) -> String {
    let line = |name| {
        let line = format!(
            "{} {} {name}\0 report-status",
            "0".repeat(40),
            "1".repeat(40)
        );
        format!("{:04x}{line}", line.len() + 4)
    };
    refs.iter()
        .map(line)
        .chain(["0000PACK and so on".to_owned()])
        .collect()
}

async fn post(rig: &Rig, path: &str, headers: &[(&str, &str)], body: String) -> Reply {
    rig.fetch(
        "git.test",
        request("POST", path, headers).map(|_| full(body)),
    )
    .await
}

#[tokio::test]
async fn allowed_push_is_unchanged() {
    let mock = Mock::http(echo);
    let rig = Rig::new(POLICY, mock.port).await;
    // Before a large push, git probes with a lone flush.
    for body in [
        push_body(&["refs/heads/agent/a", "refs/heads/agent/b"]),
        "0000".to_owned(),
    ] {
        assert_eq!(
            post(&rig, "/me/app.git/git-receive-pack", &[], body.clone())
                .await
                .text(),
            body
        );
    }
}

#[tokio::test]
async fn refused_push_reaches_no_server() {
    let mock = Mock::ok();
    let rig = Rig::new(POLICY, mock.port).await;
    let push = "/me/app.git/git-receive-pack";
    let allowed = push_body(&["refs/heads/agent/a"]);
    post(
        &rig,
        push,
        &[],
        push_body(&["refs/heads/agent/a", "refs/heads/main"]),
    )
    .await
    .expect(200, "ng refs/heads/main belljar:");
    post(&rig, push, &[], push_body(&["refs/tags/agent/a"]))
        .await
        .expect(200, "ng refs/tags/agent/a");
    post(&rig, push, &[("content-encoding", "gzip")], allowed.clone())
        .await
        .expect(403, "compressed");
    post(&rig, push, &[], allowed[..50].to_owned())
        .await
        .expect(403, "does not follow");
    post(&rig, push, &[], push_body(&["refs/heads/agent/a"; 20_000]))
        .await
        .expect(413, "over the limit");
    post(&rig, "/me/lib.git/git-receive-pack", &[], allowed.clone())
        .await
        .expect(403, "only fetches");
    post(&rig, "/you/app.git/git-receive-pack", &[], allowed)
        .await
        .expect(403, "no rule");
    rig.get(
        Wire::Http1,
        "git.test",
        "/me/lib.git/info/refs?service=git-receive-pack",
    )
    .await
    .expect(403, "only fetches");
    assert_eq!(mock.connections(), 0);
    rig.get(
        Wire::Http1,
        "git.test",
        "/me/lib.git/info/refs?service=git-upload-pack",
    )
    .await
    .expect(200, "ok");
}

/// A host whose SSH port is allowed keeps its remotes.
#[tokio::test]
async fn ssh_remotes_are_rewritten() {
    let rig = Rig::new(
        "network.allow = ['git.test', 'other.test', 'other.test:22']",
        1,
    )
    .await;
    let config = rig.dir.path().join("gitconfig");
    std::fs::write(&config, rig.file(&rig.env("GIT_CONFIG_VALUE_0"))).unwrap();
    for (remote, used) in [
        ("git@git.test:me/app.git", "https://git.test/me/app.git"),
        ("ssh://git@git.test/me/app", "https://git.test/me/app"),
        ("git@other.test:me/app.git", "git@other.test:me/app.git"),
    ] {
        let mut git = Command::new("git");
        let output = git
            .env("GIT_CONFIG_GLOBAL", &config)
            .args(["ls-remote", "--get-url", remote])
            .output();
        assert_eq!(
            String::from_utf8(output.unwrap().stdout).unwrap().trim(),
            used
        );
    }
}
