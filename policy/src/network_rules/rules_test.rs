use super::*;
use crate::testing::{check, document, resolve, verdict};
use crate::{Layer, Policy};

fn policy(text: &str) -> Policy {
    resolve(document(text))
}

/// Returns the conditions for `query`. Panics if the policy does not allow it.
fn allowed(policy: &Policy, query: &str) -> Allowed {
    match verdict(policy, query) {
        Verdict::Allow(allowed) => allowed,
        other => panic!("{query}: {other:?}"),
    }
}

#[test]
fn empty_policy_allows_nothing() {
    for policy in [
        Policy::default(),
        policy(""),
        policy("[network]\nallow = []"),
    ] {
        check(
            &policy,
            &[
                "none a.test",
                "none a.test:80",
                "none 192.0.2.1",
                "none GET a.test/",
            ],
        );
    }
}

/// Without a port, an allow rule applies to 80 and 443, and a deny rule to every port.
#[test]
fn host_and_port_matching() {
    let policy = policy(
        "network.allow = ['a.test', 'db.test:5432', '*.b.test:*', 'c.test:8000-8009', '192.0.2.0/24']
         network.deny = ['x.b.test', 'y.b.test:22', '192.0.2.128/25']",
    );
    check(
        &policy,
        &[
            "allow a.test:80",
            "allow a.test:443",
            "none a.test:22",
            "none sub.a.test",
            "allow db.test:5432",
            "none db.test:443",
            "allow d.c.b.test:22",
            "none b.test",
            "deny x.b.test:9",
            "deny y.b.test:22",
            "allow y.b.test:23",
            "none c.test:7999",
            "allow c.test:8000",
            "allow c.test:8009",
            "none c.test:8010",
            "allow 192.0.2.1",
            "deny 192.0.2.200",
            "deny [::ffff:192.0.2.200]:443",
            "none 192.0.3.1",
        ],
    );
    let rules = NetworkRules::new(&policy);
    assert!(rules.denies_address([192, 0, 2, 200].into(), 443).is_some());
    assert!(rules.denies_address([192, 0, 2, 1].into(), 443).is_none());
}

#[test]
fn method_and_path_limits() {
    let policy = policy(
        "network.allow = [{ host = 'a.test', methods = ['get'], paths = ['/v1/**'] }, { host = 'a.test', paths = ['/up'] }, 'b.test']
         network.deny = [{ host = 'b.test', methods = ['DELETE'] }, { host = 'b.test', paths = ['/admin/**'] }]",
    );
    check(
        &policy,
        &[
            "allow a.test",
            "allow GET a.test/v1/x",
            "none POST a.test/v1/x",
            "none get a.test/v1/x",
            "none GET a.test/v2",
            "allow PUT a.test/up",
            "allow b.test",
            "allow GET b.test/x",
            "deny DELETE b.test/x",
            "deny delete b.test/x",
            "deny GET b.test//Admin%2Fx",
        ],
    );
    assert!(allowed(&policy, "a.test").narrowed && allowed(&policy, "b.test").narrowed);
}

/// A secret allows its hosts, unless a narrowed rule or a deny rule applies to them.
#[test]
fn secret_allows_its_hosts() {
    let policy = policy(
        "network.allow = [{ host = 'b.test', methods = ['GET'] }, 'a.test:8443']
         network.deny = ['c.test']
         secrets.T.hosts = ['a.test', 'b.test', 'c.test']",
    );
    check(
        &policy,
        &[
            "allow POST a.test/",
            "none a.test:22",
            "allow GET b.test/",
            "none POST b.test/",
            "deny c.test",
        ],
    );
    assert!(allowed(&policy, "a.test:8443").narrowed);
}

#[test]
fn private_needs_exact_name() {
    let policy = policy(
        "network.allow = ['*.test', 'a.test', { host = 'b.test', private = false }, '10.0.0.0/8']",
    );
    let exact = ["a.test", "b.test", "c.test", "10.0.0.1"].map(|host| allowed(&policy, host).exact);
    assert_eq!(exact, [true, false, false, false]);
}

/// A tunnel allows nothing by itself, and is not used where requests must be inspected.
#[test]
fn tunnel_precedence() {
    let policy = policy(
        "network.allow = ['a.test', { host = 'b.test', methods = ['GET'] }]
         network.tunnel = ['*.test']
         secrets.T.hosts = ['c.test']",
    );
    assert_eq!(
        ["a.test", "b.test", "c.test"].map(|host| allowed(&policy, host).tunnel),
        [true, false, false]
    );
    check(&policy, &["none d.test"]);
}

#[test]
fn git_repo_and_ref_limits() {
    let policy = policy(
        "network.allow = [
           { host = 'git.test', repos = ['me/app.git'], push = ['agent/*', 'refs/tags/v*'] },
           { host = 'git.test', repos = ['them/*'], push = [] },
           { host = 'git.test', repos = ['me/free'] },
         ]",
    );
    check(
        &policy,
        &[
            "allow GET git.test/me/app/info/refs",
            "allow POST git.test/me/app.git/git-upload-pack",
            "allow POST git.test/me/app.git/info/lfs/objects/batch",
            "none POST git.test/them/x.git/info/lfs/objects/batch",
            "none GET git.test/me/app/settings",
            "none GET git.test/me/app2/info/refs",
            "none GET git.test/them/x%2Fy/info/refs",
        ],
    );
    let limits = |repo| allowed(&policy, &format!("POST git.test/{repo}/git-receive-pack")).git;
    let app = limits("me/app").unwrap();
    let refs = [
        "refs/heads/agent/x",
        "refs/tags/v1",
        "refs/heads/main",
        "refs/tags/agent/x",
        "refs/heads/agent/..",
    ];
    assert_eq!(
        refs.map(|name| app.allows_push(name)),
        [true, true, false, false, false]
    );
    assert!(!app.fetch_only() && limits("them/x").unwrap().fetch_only());
    assert_eq!(limits("me/free"), None);
}

#[test]
fn deny_overrides_added_allow() {
    let mut rules = NetworkRules::new(&policy("network.deny = ['b.test']"));
    rules.add_allow("*.test".parse().unwrap(), Layer::Flags.into());
    assert!(matches!(
        rules.connect(&"a.test".parse().unwrap(), 443),
        Verdict::Allow(_)
    ));
    assert!(matches!(
        rules.connect(&"b.test".parse().unwrap(), 443),
        Verdict::Deny(_)
    ));
}

#[test]
fn verdict_names_most_specific_rule() {
    let policy = policy("[network]\nallow = [\n  '*.test',\n  'a.test',\n]");
    assert_eq!(
        allowed(&policy, "a.test").rule.to_string(),
        "allow a.test (--policy: test.toml:4)"
    );
}
