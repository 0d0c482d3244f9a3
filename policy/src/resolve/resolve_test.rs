use super::*;
use crate::testing::{check, document, verdict};
use crate::{Forbidden, Mode, Verdict, presets};

/// Parses the text of each layer. `machine` is the system policy.
fn layers(machine: &str, user: &str, project: &str, flags: &str) -> Layers {
    Layers {
        machine: Some(document(machine)),
        user: Some(document(user)),
        project: Some(document(project)),
        flags: document(flags),
        ..Layers::default()
    }
}

/// Returns the merged policy, and the text of its notices of one kind.
fn resolve_with_notices(layers: &Layers, kind: NoticeKind) -> (Policy, Vec<String>) {
    let (policy, notices) = Policy::resolve(layers).unwrap();
    (
        policy,
        notices
            .into_iter()
            .filter(|notice| notice.kind == kind)
            .map(|notice| notice.text)
            .collect(),
    )
}

fn resolve_error(layers: &Layers) -> String {
    Policy::resolve(layers).unwrap_err().to_string()
}

const PROJECT: &str = "
    image = 'theirs'
    setup = ['make']
    resources = { cpus = 1, memory = '64G', timeout = '1h' }
    files = { hide = ['a', '!.env'], local = ['target/'], share = ['.vscode/'] }
    network = { mode = 'permissive', presets = ['claude'], allow = ['b.test'], deny = ['x.a.test'], tunnel = ['*.a.test'] }
    secrets.T = { hosts = ['b.test'], command = ['cat', 'key'] }
    decoys.files = ['~/.netrc']";

/// Returns layers that have a user's policy and the untrusted [`PROJECT`].
fn with_project() -> Layers {
    let user =
        "files.hide = ['.env']\nnetwork.allow = ['*.a.test']\nsecrets.T.hosts = ['api.test']";
    let defaults = Resources {
        cpus: Some(2),
        memory: "2G".parse().ok(),
        ..Resources::default()
    };
    Layers {
        defaults,
        ..layers("", user, PROJECT, "")
    }
}

/// An untrusted project can only make the policy stricter. Each ignored setting gets a notice.
#[test]
fn untrusted_project() {
    let layers = with_project();
    let (policy, ignored) = resolve_with_notices(&layers, NoticeKind::Untrusted);
    check(
        &policy,
        &[
            "deny x.a.test",
            "none b.test",
            "none api.anthropic.com",
            "hide ./a",
            "hide ./.env",
            "local ./target/",
            "hold ./.vscode/",
        ],
    );
    assert_eq!(
        policy.resources,
        Resources {
            cpus: Some(1),
            timeout: "1h".parse().ok(),
            ..Resources::default()
        }
    );
    assert_eq!(policy.secrets["T"].origin.layer, Layer::User);
    assert_eq!((policy.image, policy.network.mode), (None, Mode::Enforce));
    assert!(
        policy.setup.is_empty() && policy.decoys.is_empty() && policy.network.tunnel.is_empty()
    );
    assert!(layers.preset_names().is_empty());
    assert_eq!(
        ignored,
        [
            "image theirs",
            "setup \"make\"",
            "memory 64G",
            "share .vscode/",
            "mode permissive",
            "preset claude",
            "allow b.test",
            "tunnel *.a.test",
            "secret T for b.test, from the output of [\"cat\", \"key\"], run outside the sandbox",
            "decoy ~/.netrc",
        ]
    );
}

#[test]
fn trusted_project() {
    let (policy, ignored) = resolve_with_notices(
        &Layers {
            project_trusted: true,
            ..with_project()
        },
        NoticeKind::Untrusted,
    );
    check(
        &policy,
        &[
            "deny x.a.test",
            "allow b.test",
            "allow api.anthropic.com",
            "share ./.vscode/",
        ],
    );
    assert_eq!(
        (policy.image.as_deref(), policy.network.mode),
        (Some("theirs"), Mode::Permissive)
    );
    assert_eq!(ignored, [""; 0]);
}

#[test]
fn system_allow_list_is_the_ceiling() {
    let machine = "network.allow = ['a.test', { host = 'b.test', methods = ['GET'] }]";
    let flags = "network = { mode = 'permissive', allow = ['b.test', 'c.test'], tunnel = ['a.test'] }\nsecrets.T.hosts = ['d.test']";
    let (policy, notices) =
        resolve_with_notices(&layers(machine, "", "", flags), NoticeKind::Ceiling);
    check(
        &policy,
        &[
            "allow a.test",
            "allow GET b.test/",
            "deny POST b.test/",
            "deny c.test",
            "deny d.test",
            "deny e.test",
        ],
    );
    assert!(policy.network.tunnel.is_empty());
    assert_eq!(notices.len(), 3, "{notices:?}");

    check(
        &resolve_with_notices(
            &layers("network.allow = []", "", "", flags),
            NoticeKind::Ceiling,
        )
        .0,
        &["deny c.test"],
    );
    check(
        &resolve_with_notices(
            &layers("network.deny = ['b.test']", "", "", flags),
            NoticeKind::Ceiling,
        )
        .0,
        &["deny b.test", "allow c.test"],
    );
}

/// `ceiling.allow` allows nothing by itself, and its `push` limits apply to other layers' rules.
#[test]
fn explicit_ceiling() {
    let machine = "ceiling.allow = ['*.a.test', { host = 'git.test', push = ['agent/*'] }]";
    let (policy, _) = resolve_with_notices(
        &layers(machine, "", "", "network.allow = ['x.a.test', 'git.test']"),
        NoticeKind::Ceiling,
    );
    check(&policy, &["allow x.a.test", "none y.a.test", "deny b.test"]);
    let Verdict::Allow(allowed) = verdict(&policy, "POST git.test/r/git-receive-pack") else {
        panic!()
    };
    assert!(allowed.narrowed && !allowed.git.unwrap().allows_push("refs/heads/main"));
}

#[test]
fn system_resources_are_maximums() {
    let layers = layers(
        "resources = { cpus = 4, memory = '8G' }",
        "",
        "",
        "resources = { cpus = 16, memory = '1G' }",
    );
    let (policy, notices) = resolve_with_notices(&layers, NoticeKind::Ceiling);
    assert_eq!(
        (policy.resources.cpus, policy.resources.memory),
        (Some(4), "1G".parse().ok())
    );
    assert_eq!(
        notices,
        ["cpus 16 is reduced to 4, the maximum in the system policy"]
    );
}

#[test]
fn system_policy_violations() {
    let forbid = "ceiling.forbid = ['permissive', 'no-jail']";
    let permissive = "network.mode = 'permissive'";
    assert!(
        resolve_error(&layers(forbid, permissive, "", ""))
            .contains("forbidden by the system policy")
    );
    assert!(
        resolve_error(&layers("network.mode = 'enforce'", "", "", permissive))
            .contains("forbidden by the system policy")
    );
    assert!(
        resolve_error(&layers(
            "secrets.T.hosts = ['a.test']",
            "",
            "",
            "secrets.T.hosts = ['b.test']"
        ))
        .contains("cannot be changed")
    );
    assert!(
        resolve_error(&layers("", "[ceiling]", "", "")).contains("belongs in the system policy")
    );
    assert!(
        resolve_error(&layers("network.presets = ['packages']", "", "", "")).contains("fixed list")
    );

    let (policy, _) =
        Policy::resolve(&layers(forbid, permissive, "", "network.mode = 'learn'")).unwrap();
    assert!(
        policy.forbids(Forbidden::NoJail).is_some() && policy.forbids(Forbidden::Volumes).is_none()
    );
}

/// Presets are expanded into rules, and a user's preset cannot replace a built-in one.
#[test]
fn preset_expansion() {
    let mine = presets::parse("mine.toml", "network.allow = ['mine.test']").unwrap();
    let with = |names: &str| Layers {
        presets: [
            ("mine".into(), mine.clone()),
            ("claude".into(), mine.clone()),
        ]
        .into(),
        ..layers("", "", "", &format!("network.presets = [{names}]"))
    };
    check(
        &resolve_with_notices(&with("'mine'"), NoticeKind::Warning).0,
        &["allow mine.test"],
    );
    check(
        &resolve_with_notices(&with("'claude'"), NoticeKind::Warning).0,
        &["none mine.test"],
    );
    assert!(resolve_error(&with("'gihtub'")).contains("did you mean `github`?"));
    for (name, _) in presets::BUILT_IN {
        assert!(
            !resolve_with_notices(&with(&format!("'{name}'")), NoticeKind::Warning)
                .0
                .network
                .allow
                .is_empty()
        );
    }
    assert!(presets::parse("p.toml", "network.mode = 'permissive'").is_err());
    assert!(presets::parse("p.toml", "setup = ['x']").is_err());
}

#[test]
fn warnings_for_misleading_rules() {
    for (text, expected) in [
        (
            "network.allow = ['storage.googleapis.com']",
            Some("anyone can receive data"),
        ),
        (
            "network.allow = ['*.googleapis.com']",
            Some("anyone can receive data"),
        ),
        ("network.allow = ['*']", Some("anyone can receive data")),
        ("network.allow = ['*.org']", Some("anyone can receive data")),
        (
            "network.allow = [{ host = '*.workers.dev', methods = ['GET'] }]",
            Some("anyone can receive data"),
        ),
        (
            "network.allow = ['a.test', { host = 'a.test', methods = ['GET'] }]",
            Some("have no effect"),
        ),
        (
            "network.tunnel = ['a.test']",
            Some("allows nothing by itself"),
        ),
        (
            "network.tunnel = ['a.test']\nsecrets.T.hosts = ['a.test']",
            Some("is not used"),
        ),
        ("network.allow = ['mine.workers.dev', '*.test']", None),
        (
            "network.allow = [{ host = 'storage.googleapis.com', methods = ['GET'] }]",
            None,
        ),
        (
            "network.allow = [{ host = 'github.com', repos = ['me/app'] }]",
            None,
        ),
        (
            "network.allow = ['github.com']\nsecrets.T.hosts = ['github.com']",
            None,
        ),
    ] {
        let (_, warnings) = resolve_with_notices(&layers("", "", "", text), NoticeKind::Warning);
        assert_eq!(
            warnings.len(),
            usize::from(expected.is_some()),
            "{text}: {warnings:?}"
        );
        assert!(
            warnings
                .iter()
                .zip(expected)
                .all(|(warning, expected)| warning.contains(expected)),
            "{warnings:?}"
        );
    }
}

#[test]
fn json_round_trip() {
    let layers = Layers {
        machine: Some(document("network.allow = [{ host = 'a.test', push = [] }]")),
        project_trusted: true,
        ..with_project()
    };
    let (policy, _) = Policy::resolve(&layers).unwrap();
    assert_eq!(
        serde_json::from_str::<Policy>(&serde_json::to_string(&policy).unwrap()).unwrap(),
        policy
    );
}

/// Text in a printed policy cannot send commands to a terminal or inject a rule.
#[test]
fn to_toml_escapes_text() {
    let command = "a\"\n]\n[network]\nallow = ['*'] \u{1b}\u{9b}\u{202e}";
    let mut flags = Document::parse("name\nimage = 'x'", "setup = ['x']").unwrap();
    flags.setup[0].value = command.to_owned();
    let shown = Policy::resolve(&Layers {
        flags,
        ..Layers::default()
    })
    .unwrap()
    .0
    .to_toml();
    assert!(
        shown.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
        "{shown:?}"
    );
    let read_back = document(&shown);
    assert_eq!(
        (
            read_back.setup[0].value.as_str(),
            read_back.network.allow,
            read_back.image
        ),
        (command, None, None)
    );
}

/// `apply_system_policy` applies a system policy that appeared after the sandbox's policy was
/// stored.
#[test]
fn confine_stored_policy() {
    let machine = "resources.cpus = 2\nfiles.hide = ['key']\nnetwork = { allow = ['*.a.test'], deny = ['x.a.test'], mode = 'enforce' }";
    let system_only = Policy::resolve(&layers(machine, "", "", "")).unwrap().0;
    let stored_policy = |flags| Policy::resolve(&layers("", "", "", flags)).unwrap().0;

    let mut policy =
        stored_policy("resources.cpus = 8\nnetwork = { allow = ['*.test'], tunnel = ['*'] }");
    policy.apply_system_policy(&system_only).unwrap();
    check(
        &policy,
        &[
            "allow y.a.test",
            "deny x.a.test",
            "deny b.test",
            "hide ./key",
        ],
    );
    assert_eq!(
        (policy.resources.cpus, policy.network.tunnel.len()),
        (Some(2), 0)
    );
    assert!(
        stored_policy("network.mode = 'ask'")
            .apply_system_policy(&system_only)
            .is_err()
    );

    let merged = Policy::resolve(&layers(machine, "files.hide = ['a']", "", ""))
        .unwrap()
        .0;
    let mut again = merged.clone();
    again.apply_system_policy(&system_only).unwrap();
    assert_eq!(again, merged);
}

const OPTIONS: &str = "
    tools = ['node@22', 'go']
    volumes = ['/a:b:/data', '/c:~/c:ro']
    env = { PORT = 80, CI = true, 'a.b' = 'x', KEY = { variable = 'MINE' } }
    files.review = false
    network = { publish = [3000, '0:80'], host_ports = ['5432'] }";

#[test]
fn options_need_trust() {
    let user = "tools = ['node']\nfiles.review = true\nenv.CI = 'mine'";
    let (policy, ignored) =
        resolve_with_notices(&layers("", user, OPTIONS, ""), NoticeKind::Untrusted);
    assert_eq!(
        policy,
        Policy::resolve(&layers("", user, "", "")).unwrap().0
    );
    let expected = [
        "tool node@22",
        "tool go",
        r#"env CI="true""#,
        "env KEY, from your variable MINE, which the guest can read",
        r#"env PORT="80""#,
        r#"env a.b="x""#,
        "volume /a:b, writable, at /data",
        "volume /c, read-only, at ~/c",
        "publish port 3000",
        "publish port 0:80",
        "reach port 5432 of your own localhost",
        "review off",
    ];
    assert_eq!(ignored, expected);

    let tightening = layers("", "", "files.review = true", "");
    assert!(Policy::resolve(&tightening).unwrap().0.review);
}

/// A later layer replaces a tool, a variable, a volume and a port. The result can be printed and
/// stored.
#[test]
fn options_are_replaced() {
    let flags = "tools = ['node@20']\nenv.CI = ''\nvolumes = ['/d:/data/:ro']\nnetwork.publish = ['1:3000']";
    let layers = layers("", OPTIONS, "files.review = true", flags);
    let (policy, _) = Policy::resolve(&layers).unwrap();
    let without_origins = |policy: &Policy| {
        let text = policy.to_toml();
        let lines = text.lines().filter_map(|line| line.split(" #").next());
        Vec::from_iter(lines.map(str::trim)).join(" ")
    };
    let expected = r#"tools = [ "go", "node@20", ] volumes = [ "/c:~/c:ro", "/d:/data/:ro", ]  [env] CI = "" KEY = { variable = "MINE" } PORT = "80" "a.b" = "x"  [files] review = true  [network] mode = "enforce" publish = [ "0:80", "1:3000", ] host_ports = [ 5432, ]"#;
    assert_eq!(without_origins(&policy), expected);
    assert_eq!(policy.origins["tools.0"].layer, Layer::User);
    assert_eq!(policy.origins["tools.1"].layer, Layer::Flags);

    let shown = crate::testing::resolve(document(&policy.to_toml()));
    assert_eq!(without_origins(&shown), expected);
    let stored = serde_json::to_string(&policy).unwrap();
    assert_eq!(serde_json::from_str::<Policy>(&stored).unwrap(), policy);
}

#[test]
fn system_review_stays_on() {
    let layers = layers("files.review = true", "", "", "files.review = false");
    let (policy, notices) = resolve_with_notices(&layers, NoticeKind::Ceiling);
    assert!(policy.review);
    assert_eq!(notices.len(), 1);
}

#[test]
fn presets_open_no_port() {
    for text in ["network.host_ports = [22]", "network.publish = [80]"] {
        assert!(presets::parse("preset", text).is_err(), "{text}");
    }
}
