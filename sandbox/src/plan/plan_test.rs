//! Table tests of `plan()`. They use a made-up host, and start no VM.

use std::fs;
use std::os::unix::fs::symlink;

use belljar_policy::paths::Disposition;
use belljar_policy::{Document, Layers, NetworkRules, NoticeKind, Verdict};
use belljar_supervisor::MachineError;
use belljar_supervisor::spec::LateValue;
use tempfile::TempDir;

use super::*;
use crate::request::PolicyFiles;

const SECRET: &str = "sk-ant-api03-madeUpMadeUp0123456789";
const GIB: u64 = 1 << 30;

/// A user with an empty home, and a project beside it.
struct Fixture {
    host: HostInfo,
    workspace: PathBuf,
    _root: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let host = HostInfo::for_test(root.path());
        let workspace = host.dirs.home.with_file_name("project");
        fs::create_dir(&host.dirs.home).unwrap();
        fs::create_dir(&workspace).unwrap();
        Self {
            host,
            workspace,
            _root: root,
        }
    }

    fn with_env(mut self, name: &str, value: &str) -> Self {
        self.host.env.insert(name.into(), value.into());
        self
    }

    fn without_kvm(mut self) -> Self {
        self.host.probe_kvm = || Err(MachineError::KvmUnusable("made up".into()));
        self
    }

    /// Returns a request whose flags are the policy `flags`.
    fn request(&self, flags: &str) -> Request {
        let layers = PolicyFiles {
            flags: Document::parse("flags", flags).unwrap(),
            ..PolicyFiles::default()
        };
        Request {
            workspace: self.workspace.clone(),
            policy: PolicySource::Files(Box::new(layers)),
            ..Request::default()
        }
    }

    /// Returns a request whose policy comes from the system policy `text` alone.
    fn request_under(&self, text: &str) -> Request {
        let layers = Layers {
            machine: Some(Document::parse("system", text).unwrap()),
            ..Layers::default()
        };
        Request {
            policy: PolicySource::Given(Box::new(Policy::resolve(&layers).unwrap().0)),
            ..self.request("")
        }
    }

    fn request_for_claude(&self) -> Request {
        let recipe = Recipe::load_from(&self.host.dirs, "claude").unwrap();
        Request {
            recipe: Some(RecipeSource::New(recipe)),
            ..self.request("")
        }
    }

    #[track_caller]
    fn plan(&self, request: Request) -> Plan {
        plan(request, &self.host).unwrap()
    }

    /// Returns the code of the error or of the first blocker, or `ok`.
    fn verdict(&self, request: Request) -> String {
        match plan(request, &self.host) {
            Err(error) => format!("error {}", error.code()),
            Ok(plan) => match plan.blockers.first() {
                Some(blocker) => format!("blocked {}", blocker.code()),
                None => "ok".into(),
            },
        }
    }
}

/// An edit that a table's row makes to its request.
type Change = fn(&mut Request);

fn variable(name: &str, value: &str) -> (OsText, OsText) {
    (OsText::from(&name), OsText::from(&value))
}

/// Returns the value that the guest gets for `name`.
fn guest_variable(spec: &Spec, name: &str) -> Option<OsString> {
    let mut env = spec.guest.env.iter();
    let (_, value) = env.rfind(|(known, _)| *known == OsText::from(&name))?;
    Some(value.clone().into())
}

fn is_allowed(policy: &Policy, host: &str, port: u16) -> bool {
    let verdict = NetworkRules::new(policy).connect(&host.parse().unwrap(), port);
    matches!(verdict, Verdict::Allow(_))
}

fn volume(source: &str) -> Volume {
    Volume {
        source: source.into(),
        target: "/mnt".into(),
        readonly: false,
    }
}

#[test]
fn machine_defaults_and_sizes() {
    use Backend::{Kvm, Qemu};
    let sized = "resources = { cpus = 6, memory = '1G', disk = '3G' }";
    for (has_kvm, vmm, flags, expected) in [
        (true, Vmm::Auto, "", (Kvm, 4, 2 * GIB, 20 * GIB)),
        (false, Vmm::Auto, "", (Qemu, 1, 2 * GIB, 20 * GIB)),
        (true, Vmm::Only(Qemu), "", (Qemu, 1, 2 * GIB, 20 * GIB)),
        (false, Vmm::Auto, sized, (Qemu, 6, GIB, 3 * GIB)),
    ] {
        let mut fixture = Fixture::new();
        if !has_kvm {
            fixture = fixture.without_kvm();
        }
        let mut request = fixture.request(flags);
        request.machine.vmm = vmm;
        let plan = fixture.plan(request);
        let machine = &plan.spec.machine;
        let found = (
            machine.backend,
            machine.cpus,
            machine.memory_bytes,
            machine.disk_bytes,
        );
        assert_eq!(found, expected, "{has_kvm} {vmm:?} {flags}");
        assert_eq!(plan.falls_back_to_emulation(), !has_kvm);
    }
}

#[test]
fn errors_and_blockers() {
    let fixture = Fixture::new().without_kvm();
    let absolute = format!("files.hide = ['{}/.env']", fixture.workspace.display());
    let secret_in_project = format!(
        "secrets.KEY = {{ command = ['{}/key.sh'], hosts = ['a.test'] }}",
        fixture.workspace.display()
    );
    let unchanged: Change = |_| {};
    let rows: [(&str, Change, &str); 9] = [
        ("", unchanged, "ok"),
        (
            "resources.memory = '16M'",
            unchanged,
            "error resource_too_small",
        ),
        (
            "resources.disk = '1M'",
            unchanged,
            "error resource_too_small",
        ),
        (&absolute, unchanged, "error file_pattern_invalid"),
        (
            "network.presets = ['none']",
            unchanged,
            "error policy_preset_not_found",
        ),
        (
            &secret_in_project,
            unchanged,
            "blocked secret_source_shared",
        ),
        (
            "",
            |it| it.workspace.set_file_name("home"),
            "blocked directory_not_shareable",
        ),
        (
            "",
            |it| it.volumes.push(volume("../home")),
            "blocked directory_not_shareable",
        ),
        (
            "",
            |it| it.machine.vmm = Vmm::Only(Backend::Kvm),
            "blocked kvm_unusable",
        ),
    ];
    for (row, (flags, change, expected)) in rows.into_iter().enumerate() {
        let mut request = fixture.request(flags);
        change(&mut request);
        assert_eq!(fixture.verdict(request), expected, "row {row}: {flags}");
    }
}

#[test]
fn system_policy_forbids_options() {
    const REFUSED: &str = "error forbidden_by_system_policy";
    let fixture = Fixture::new();
    let rows: [(&str, Change, &str); 5] = [
        ("no-jail", |it| it.machine.no_jail = true, REFUSED),
        ("volumes", |it| it.volumes.push(volume(".")), REFUSED),
        ("host-ports", |it| it.network.host_ports.push(80), REFUSED),
        (
            "add-host",
            |it| {
                it.network
                    .add_hosts
                    .push("a.test:127.0.0.1".parse().unwrap())
            },
            REFUSED,
        ),
        (
            "emulation",
            |it| it.machine.vmm = Vmm::Only(Backend::Qemu),
            "blocked forbidden_by_system_policy",
        ),
    ];
    for (option, change, expected) in rows {
        let mut forbidden = fixture.request_under(&format!("ceiling.forbid = ['{option}']"));
        assert_eq!(fixture.verdict(forbidden.clone()), "ok", "{option} unused");
        change(&mut forbidden);
        assert_eq!(fixture.verdict(forbidden), expected, "{option}");
        let mut permitted = fixture.request("");
        change(&mut permitted);
        assert_eq!(fixture.verdict(permitted), "ok", "{option} permitted");
    }
    let plan = fixture.plan(fixture.request_under("ceiling.forbid = ['templates']"));
    assert!(plan.spec.machine.options.no_template);
}

#[test]
fn network_rules_from_every_source() {
    let fixture = Fixture::new().with_env("ANTHROPIC_API_KEY", SECRET);
    let project = "network = { allow = ['project.test'], deny = ['denied.test'] }";
    fs::write(fixture.workspace.join("belljar.toml"), project).unwrap();
    let mut request = Request {
        recipe: fixture.request_for_claude().recipe,
        ..fixture.request("network.allow = ['flag.test', 'denied.test']")
    };
    request.network.ssh_hosts.push("git.test".parse().unwrap());
    let plan = fixture.plan(request);
    for (host, port, expected) in [
        ("flag.test", 443, true),
        ("git.test", 22, true),
        ("git.test", 443, false),
        ("api.anthropic.com", 443, true),
        ("denied.test", 443, false),
        ("project.test", 443, false),
    ] {
        let allowed = is_allowed(&plan.spec.policy, host, port);
        assert_eq!(allowed, expected, "{host}:{port}");
    }
    assert!(
        plan.notices
            .iter()
            .any(|it| it.kind == NoticeKind::Untrusted)
    );
}

#[test]
fn file_rules_from_every_source() {
    let fixture = Fixture::new();
    let layers = PolicyFiles {
        flags: Document::parse("flags", "files.hide = ['.env']").unwrap(),
        held: vec![fixture.workspace.join("vars")],
        ..PolicyFiles::default()
    };
    let plan = fixture.plan(Request {
        policy: PolicySource::Files(Box::new(layers)),
        ..fixture.request("")
    });
    let rules = plan.path_rules().unwrap();
    for (path, expected) in [
        (".env", Disposition::Hide),
        ("vars", Disposition::Hold),
        ("belljar.toml", Disposition::Hold),
        ("notes", Disposition::Share),
    ] {
        assert_eq!(
            rules.decide(Path::new(path), false).disposition,
            expected,
            "{path}"
        );
    }
}

#[test]
fn guest_environment() {
    let fixture = Fixture::new()
        .with_env("LANG", "de_DE.UTF-8")
        .with_env("TERM", "host")
        .with_env("PRIVATE", "host")
        .with_env("TOKEN", SECRET);
    let mut request = fixture.request("secrets.TOKEN.hosts = ['a.test']");
    request.env = vec![variable("TERM", "flag"), variable("TOKEN", SECRET)];
    request.workdir = Some(OsText::from(&"src"));
    let spec = fixture.plan(request).spec;
    for (name, expected) in [
        ("LANG", Some("de_DE.UTF-8")),
        ("TERM", Some("flag")),
        ("SSL_CERT_FILE", Some(belljar_protocol::CA_BUNDLE)),
        ("PRIVATE", None),
        ("TOKEN", None),
    ] {
        assert_eq!(
            guest_variable(&spec, name),
            expected.map(OsString::from),
            "{name}"
        );
    }
    assert_eq!(spec.guest.workdir, fixture.workspace.join("src"));
    assert_eq!(spec.proxy_env.0["TOKEN"], SECRET);
    assert!(!format!("{spec:?}").contains(SECRET));
}

#[test]
fn secret_commands_ignore_the_workspace() {
    let fixture = Fixture::new();
    let path = format!("{}/.venv/bin:/usr/bin", fixture.workspace.display());
    let fixture = fixture.with_env("PATH", &path);
    let flags = "secrets.KEY = { command = ['pass'], hosts = ['a.test'] }";
    let spec = fixture.plan(fixture.request(flags)).spec;
    assert_eq!(spec.proxy_env.0["PATH"], "/usr/bin");
}

#[test]
fn recipe_with_and_without_login() {
    let fixture = Fixture::new();
    assert_eq!(
        fixture.verdict(fixture.request_for_claude()),
        "blocked no_login"
    );

    let fixture = fixture.with_env("ANTHROPIC_API_KEY", SECRET);
    let mut request = fixture.request_for_claude();
    request
        .env
        .push(variable("CLAUDE_CODE_OAUTH_TOKEN", "another key"));
    let plan = fixture.plan(request);
    let spec = &plan.spec;
    assert!(plan.blockers.is_empty());
    assert_eq!(
        spec.guest.command[0],
        OsText::from(&"/usr/local/bin/claude")
    );
    assert!(spec.policy.secrets.contains_key("ANTHROPIC_API_KEY"));
    assert_eq!(guest_variable(spec, "CLAUDE_CODE_OAUTH_TOKEN"), None);
    assert_eq!(spec.shares.as_ref().unwrap().state_volumes.len(), 3);
    let mut templates = spec.guest.templates.iter();
    let guide = templates
        .find(|it| it.path == "~/.claude/CLAUDE.md")
        .unwrap();
    assert_eq!(guide.values, [LateValue::SandboxName]);
    assert!(matches!(
        plan.events[..],
        [Event::KeyNotPassed { .. }, Event::LoginChosen { .. }]
    ));
}

/// The supervisor records a share only after planning, but its symlinks are distrusted already.
#[test]
fn recipe_skips_links_in_shares() {
    let fixture = Fixture::new().with_env("ANTHROPIC_API_KEY", SECRET);
    let home = &fixture.host.dirs.home;
    let extra = fixture.workspace.with_file_name("extra");
    fs::create_dir(&extra).unwrap();
    fs::create_dir(home.join(".claude")).unwrap();
    fs::write(home.join("private"), "canary").unwrap();
    for (share, name) in [(&fixture.workspace, "skills"), (&extra, "rules")] {
        symlink(home.join("private"), share.join("link")).unwrap();
        symlink(share, home.join(".claude").join(name)).unwrap();
    }

    let mut request = fixture.request_for_claude();
    request.volumes.push(volume("../extra"));
    let plan = fixture.plan(request);
    let templates = &plan.spec.guest.templates;
    assert!(templates.iter().all(|file| !file.text.contains("canary")));
    let last_event = plan.events.last();
    assert!(
        matches!(last_event, Some(Event::FilesNotCopied(files)) if files.len() == 2),
        "{last_event:?}"
    );
}

#[test]
fn kept_sandbox_gets_the_same_spec_again() {
    let fixture = Fixture::new().with_env("ANTHROPIC_API_KEY", SECRET);
    let mut request = fixture.request_for_claude();
    request.lifetime = Lifetime::Kept(None);
    request.env = vec![variable("A", "b"), variable("ANTHROPIC_API_KEY", SECRET)];
    request.machine.no_template = true;
    request.review = true;
    request.volumes.push(volume("."));
    request.network.ssh_hosts.push("git.test".parse().unwrap());
    let mut first = fixture.plan(request).spec;
    let Storage::Kept { request, .. } = &first.storage else {
        panic!("{:?}", first.storage);
    };
    assert!(!request.to_string().contains(SECRET));

    let stored: StoredRequest = serde_json::from_value(request.clone()).unwrap();
    let second = fixture
        .plan(stored.into_request("box".parse().unwrap()))
        .spec;
    first.storage = Storage::Existing("box".parse().unwrap());
    assert_eq!(format!("{first:#?}"), format!("{second:#?}"));
}

#[test]
fn build_step_has_nothing_of_the_host() {
    let fixture = Fixture::new().with_env("LANG", "de_DE.UTF-8");
    let mut request = fixture.request("network.allow = ['a.test']");
    request.env.push(variable("A", "b"));
    request.machine.no_template = true;
    request
        .network
        .add_hosts
        .push("a.test:127.0.0.1".parse().unwrap());
    request.network.host_ports.push(80);
    request.network.ssh_hosts.push("git.test".parse().unwrap());
    let plan = fixture.plan(request);
    let step = plan.steps.plan(plan.steps.policy.clone(), None).unwrap();

    assert_eq!(step.shares, None);
    assert_eq!(step.machine, plan.spec.machine);
    assert_eq!(step.network.add_hosts, plan.spec.network.add_hosts);
    assert!(step.network.host_ports.is_empty() && step.network.ssh_hosts.is_empty());
    assert!(is_allowed(&step.policy, "a.test", 443));
    assert!(!is_allowed(&step.policy, "git.test", 22));
    assert_eq!(guest_variable(&step, "LANG"), None);
    assert_eq!(guest_variable(&step, "A"), None);
}

#[test]
fn policy_options_reach_the_spec() {
    let fixture = Fixture::new().with_env("MINE", "from the host");
    fs::create_dir(fixture.host.dirs.home.join("notes")).unwrap();
    let user = "volumes = ['~/notes:~/notes:ro', 'gone:/mnt']
        env = { A = 'text', B = { variable = 'MINE' }, C = { variable = 'UNSET' }, D = 'file' }
        files.review = true
        network = { publish = [3000, 80], host_ports = [5432, 6379] }";
    fs::create_dir_all(&fixture.host.dirs.config).unwrap();
    fs::write(fixture.host.dirs.config.join("policy.toml"), user).unwrap();
    let mut request = fixture.request("");
    request.lifetime = Lifetime::Kept(None);
    request.volumes.push(volume("."));
    request.env.push(variable("D", "flag"));
    request.network.published.push("8080:80".parse().unwrap());
    request.network.host_ports.push(5432);

    let first = fixture.plan(request);
    let Storage::Kept { request, .. } = &first.spec.storage else {
        panic!("the sandbox is not kept");
    };
    assert!(!request.to_string().contains("from the host"));
    let stored: StoredRequest = serde_json::from_value(request.clone()).unwrap();
    let again = fixture.plan(stored.into_request("kept".parse().unwrap()));

    for Plan { spec, blockers, .. } in [first, again] {
        assert!(blockers.is_empty(), "{blockers:?}");
        let values = ["A", "B", "C", "D"].map(|name| guest_variable(&spec, name));
        let expected = [Some("text"), Some("from the host"), None, Some("flag")];
        assert_eq!(values, expected.map(|it| it.map(OsString::from)));
        let shares = spec.shares.unwrap();
        assert!(shares.review);
        let notes = Volume {
            source: fixture.host.dirs.home.join("notes"),
            target: "/~/notes".into(),
            readonly: true,
        };
        assert_eq!(shares.volumes[1..], [notes]);
        assert_eq!(spec.network.published, ["8080:80".parse().unwrap()]);
        assert_eq!(spec.network.published_if_free, ["3000".parse().unwrap()]);
        assert_eq!(spec.network.host_ports, [5432, 6379]);
        assert_eq!(spec.policy.volumes.len(), 2, "the flag is shown too");
    }
}

#[test]
fn policy_options_are_limited() {
    let fixture = Fixture::new();
    let forbid = "ceiling.forbid = ['volumes', 'host-ports']";
    for setting in ["volumes = ['.:/mnt']", "network.host_ports = [22]"] {
        let request = fixture.request_under(&format!("{setting}\n{forbid}"));
        assert_eq!(fixture.verdict(request), "error forbidden_by_system_policy");
    }
    let keys = fixture.host.dirs.home.join(".ssh");
    fs::create_dir(&keys).unwrap();
    let request = fixture.request(&format!("volumes = ['{}:/mnt:ro']", keys.display()));
    assert!(fixture.verdict(request).starts_with("blocked"));
}

/// `[env]` cannot pass the real value of a secret or of a coding agent's key, under any name.
#[test]
fn policy_variables_hold_no_secret() {
    let fixture = Fixture::new()
        .with_env("ANTHROPIC_API_KEY", SECRET)
        .with_env("TOKEN", SECRET);
    let flags = "secrets.TOKEN.hosts = ['a.test']
        env = { A.variable = 'TOKEN', B.variable = 'ANTHROPIC_API_KEY', TOKEN.variable = 'TOKEN' }";
    let request = Request {
        policy: fixture.request(flags).policy,
        ..fixture.request_for_claude()
    };
    let env = fixture.plan(request).spec.guest.env;
    assert!(env.iter().all(|(_, value)| *value != OsText::from(&SECRET)));
}
