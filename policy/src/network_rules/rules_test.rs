use super::*;
use crate::testing::{check, document, resolve, verdict};
use crate::{Layer, Policy};

fn policy(text: &str) -> Policy {
    resolve(document(text))
}

fn terms(policy: &Policy, question: &str) -> Allowed {
    match verdict(policy, question) {
        Verdict::Allow(terms) => terms,
        other => panic!("{question}: {other:?}"),
    }
}

#[test]
fn an_empty_policy_allows_nothing() {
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

#[test]
fn an_allow_without_a_port_is_for_the_web_and_a_deny_for_every_port() {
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
fn methods_and_paths_narrow_allows_and_denies() {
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
    assert!(terms(&policy, "a.test").narrowed && terms(&policy, "b.test").narrowed);
}

#[test]
fn a_secret_allows_its_hosts_unless_a_rule_narrows_them() {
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
    assert!(terms(&policy, "a.test:8443").narrowed);
}

#[test]
fn only_an_exact_name_opens_private_addresses() {
    let policy = policy(
        "network.allow = ['*.test', 'a.test', { host = 'b.test', private = false }, '10.0.0.0/8']",
    );
    let exact = ["a.test", "b.test", "c.test", "10.0.0.1"].map(|host| terms(&policy, host).exact);
    assert_eq!(exact, [true, false, false, false]);
}

#[test]
fn a_tunnel_allows_nothing_and_gives_way_to_inspection() {
    let policy = policy(
        "network.allow = ['a.test', { host = 'b.test', methods = ['GET'] }]
         network.tunnel = ['*.test']
         secrets.T.hosts = ['c.test']",
    );
    assert_eq!(
        ["a.test", "b.test", "c.test"].map(|host| terms(&policy, host).tunnel),
        [true, false, false]
    );
    check(&policy, &["none d.test"]);
}

#[test]
fn a_git_rule_covers_only_its_repositories_and_refs() {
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
    let limits = |repo| terms(&policy, &format!("POST git.test/{repo}/git-receive-pack")).git;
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
fn a_rule_added_later_does_not_pass_a_deny() {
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
fn a_verdict_names_the_most_specific_rule_and_its_line() {
    let policy = policy("[network]\nallow = [\n  '*.test',\n  'a.test',\n]");
    assert_eq!(
        terms(&policy, "a.test").rule.to_string(),
        "allow a.test (--policy: test.toml:4)"
    );
}
