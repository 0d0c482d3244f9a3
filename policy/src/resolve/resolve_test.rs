use super::*;
use crate::testing::{check, document, verdict};
use crate::{Forbidden, Mode, Verdict, presets};

fn layers(machine: &str, user: &str, project: &str, flags: &str) -> Layers {
    let [machine, user, project] = [machine, user, project].map(|text| Some(document(text)));
    Layers {
        machine,
        user,
        project,
        flags: document(flags),
        ..Layers::default()
    }
}

fn resolved(layers: &Layers, kind: NoticeKind) -> (Policy, Vec<String>) {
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

fn refusal(layers: &Layers) -> String {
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

#[test]
fn an_untrusted_project_only_tightens_and_the_rest_is_listed() {
    let layers = with_project();
    let (policy, ignored) = resolved(&layers, NoticeKind::Untrusted);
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
    assert!(layers.presets_named().is_empty());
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
fn a_trusted_project_counts_in_full() {
    let (policy, ignored) = resolved(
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
fn the_machines_hosts_are_the_most_that_any_layer_gets() {
    let machine = "network.allow = ['a.test', { host = 'b.test', methods = ['GET'] }]";
    let flags = "network = { mode = 'permissive', allow = ['b.test', 'c.test'], tunnel = ['a.test'] }\nsecrets.T.hosts = ['d.test']";
    let (policy, notices) = resolved(&layers(machine, "", "", flags), NoticeKind::Ceiling);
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
        &resolved(
            &layers("network.allow = []", "", "", flags),
            NoticeKind::Ceiling,
        )
        .0,
        &["deny c.test"],
    );
    check(
        &resolved(
            &layers("network.deny = ['b.test']", "", "", flags),
            NoticeKind::Ceiling,
        )
        .0,
        &["deny b.test", "allow c.test"],
    );
}

#[test]
fn a_ceiling_of_its_own_allows_nothing_and_limits_pushes() {
    let machine = "ceiling.allow = ['*.a.test', { host = 'git.test', push = ['agent/*'] }]";
    let (policy, _) = resolved(
        &layers(machine, "", "", "network.allow = ['x.a.test', 'git.test']"),
        NoticeKind::Ceiling,
    );
    check(&policy, &["allow x.a.test", "none y.a.test", "deny b.test"]);
    let Verdict::Allow(terms) = verdict(&policy, "POST git.test/r/git-receive-pack") else {
        panic!()
    };
    assert!(terms.narrowed && !terms.git.unwrap().allows_push("refs/heads/main"));
}

#[test]
fn the_machines_resources_are_maxima() {
    let layers = layers(
        "resources = { cpus = 4, memory = '8G' }",
        "",
        "",
        "resources = { cpus = 16, memory = '1G' }",
    );
    let (policy, notices) = resolved(&layers, NoticeKind::Ceiling);
    assert_eq!(
        (policy.resources.cpus, policy.resources.memory),
        (Some(4), "1G".parse().ok())
    );
    assert_eq!(
        notices,
        ["cpus 16 is cut to 4, the most that this machine allows"]
    );
}

#[test]
fn what_the_machine_forbids_or_fixes_is_refused() {
    let forbid = "ceiling.forbid = ['permissive', 'no-jail']";
    let permissive = "network.mode = 'permissive'";
    assert!(refusal(&layers(forbid, permissive, "", "")).contains("forbidden on this machine"));
    assert!(
        refusal(&layers("network.mode = 'enforce'", "", "", permissive))
            .contains("forbidden on this machine")
    );
    assert!(
        refusal(&layers(
            "secrets.T.hosts = ['a.test']",
            "",
            "",
            "secrets.T.hosts = ['b.test']"
        ))
        .contains("cannot be changed")
    );
    assert!(refusal(&layers("", "[ceiling]", "", "")).contains("belongs in the machine's file"));
    assert!(refusal(&layers("network.presets = ['packages']", "", "", "")).contains("fixed list"));

    let (policy, _) =
        Policy::resolve(&layers(forbid, permissive, "", "network.mode = 'learn'")).unwrap();
    assert!(
        policy.forbids(Forbidden::NoJail).is_some() && policy.forbids(Forbidden::Volumes).is_none()
    );
}

#[test]
fn presets_are_spelled_out_and_a_users_cannot_replace_a_built_in_one() {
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
        &resolved(&with("'mine'"), NoticeKind::Warning).0,
        &["allow mine.test"],
    );
    check(
        &resolved(&with("'claude'"), NoticeKind::Warning).0,
        &["none mine.test"],
    );
    assert!(refusal(&with("'gihtub'")).contains("did you mean `github`?"));
    for (name, _) in presets::BUILT_IN {
        assert!(
            !resolved(&with(&format!("'{name}'")), NoticeKind::Warning)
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
fn a_rule_that_is_wider_or_weaker_than_it_looks_gets_a_warning() {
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
        let (_, warnings) = resolved(&layers("", "", "", text), NoticeKind::Warning);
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
fn a_stored_policy_comes_back_the_same() {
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

#[test]
fn shown_text_cannot_act_on_a_terminal_or_add_a_rule() {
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

#[test]
fn a_policy_from_before_the_machines_file_is_cut_down_to_it() {
    let machine = "resources.cpus = 2\nfiles.hide = ['key']\nnetwork = { allow = ['*.a.test'], deny = ['x.a.test'], mode = 'enforce' }";
    let alone = Policy::resolve(&layers(machine, "", "", "")).unwrap().0;
    let earlier = |flags| Policy::resolve(&layers("", "", "", flags)).unwrap().0;

    let mut policy =
        earlier("resources.cpus = 8\nnetwork = { allow = ['*.test'], tunnel = ['*'] }");
    policy.confine(&alone).unwrap();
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
    assert!(earlier("network.mode = 'ask'").confine(&alone).is_err());

    let resolved = Policy::resolve(&layers(machine, "files.hide = ['a']", "", ""))
        .unwrap()
        .0;
    let mut again = resolved.clone();
    again.confine(&alone).unwrap();
    assert_eq!(again, resolved);
}
