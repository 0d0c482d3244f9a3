//! git against `git http-backend`.

use belljar_tests::Scratch;
use belljar_tests::mocks::{Mock, git_backend, reply};

use super::{TOKEN, forge, policy_flag};

/// The `Authorization` header for `x-access-token:TOKEN`.
const LOGIN: &str = "Basic eC1hY2Nlc3MtdG9rZW46dG9rX21hZGVVcE1hZGVVcE1hZGVVcDAxMjM0NTY3ODk=";

/// An SSH remote works over HTTPS with a secret token, and pushes are limited to the allowed refs.
#[test]
fn ssh_remote_and_push_limits() {
    let scratch = Scratch::new();
    let root = forge(&scratch);
    let mock = Mock::start(move |request| match request.header("authorization") {
        LOGIN => git_backend(&root, request),
        _ => reply(401, &[("www-authenticate", "Basic realm=git")], ""),
    });
    let rules = r#"
        secrets.T.hosts = ["git.test"]
        network.allow = [
            { host = "git.test", repos = ["me/app"], push = ["agent/*"] },
            { host = "git.test", repos = ["me/lib"], push = [] },
        ]"#;
    let ran = mock
        .route(&["git.test"], scratch.run())
        .arg(policy_flag(&scratch, rules))
        .env("T", TOKEN)
        .timeout(600)
        // The file is large enough for git to probe first, and then stream its pack.
        .sh(
            "git clone -q git@git.test:me/app.git /tmp/app && cd /tmp/app
             head -c 1200000 /dev/urandom > large && git add .
             git -c user.name=Agent -c user.email=agent@example.com commit -qm Work
             git push origin HEAD:agent/both HEAD:main || echo refused
             git push -q origin HEAD:agent/work
             git fetch -q git@git.test:me/lib.git
             git push git@git.test:me/lib.git HEAD:agent/work || echo refused",
        )
        .output();
    assert_eq!(ran.success(), "refused\nrefused\n");
    ran.assert_stderr(&[
        "HEAD -> main (belljar: the policy does not allow a push to this ref)",
        "remote: belljar: blocked git.test:443 (the policy allows only fetches",
    ]);
    let branches = |name| {
        scratch.host(&format!(
            "git -C ../forge/me/{name}.git branch --format '%(refname:short) %(subject)'"
        ))
    };
    assert_eq!(branches("app"), "agent/work Work\nmain Start\n");
    assert_eq!(branches("lib"), "main Start\n");
}
