use super::*;
use crate::testing::{check, import_from, resolve, verdict};
use crate::{Mode, Policy, SecretSource, Verdict};

fn import(text: &str) -> Import {
    import_from("/etc", text).unwrap_or_else(|error| panic!("{error}"))
}

fn policy(text: &str) -> Policy {
    resolve(import(text).document)
}

fn report(text: &str) -> Vec<String> {
    import(text)
        .report
        .iter()
        .map(ToString::to_string)
        .collect()
}

#[track_caller]
fn assert_reports(text: &str, expected: &[&str]) {
    let report = report(text).join("\n");
    for part in expected {
        assert!(report.contains(part), "no `{part}` in\n{report}");
    }
}

/// Imports a sandbox-runtime file whose `filesystem` table has the given keys.
fn srt_files(lists: &str) -> Policy {
    policy(&format!(r#"{{"filesystem": {{{lists}}}}}"#))
}

#[test]
fn format_detection() {
    for (text, format) in [
        ("", Format::Belljar),
        ("[network]", Format::Belljar),
        (
            "\u{feff}// mine\r\n{\"sandbox\": {}, /* more */ }",
            Format::ClaudeCode,
        ),
        (r#"{"permissions": {}}"#, Format::ClaudeCode),
        (
            r#"{"network": {"allowedDomains": []}}"#,
            Format::SandboxRuntime,
        ),
        (
            r#"{"version": "1.0.0", "process": {"commandLine": "x"}}"#,
            Format::Mxc,
        ),
        ("model = 'x'", Format::Codex),
    ] {
        assert_eq!(import(text).format, format, "{text}");
        check(&policy(text), &["none a.test"]);
    }
}

/// If a stray key of Codex's made this a Codex file, `docker` would be silently dropped.
#[test]
fn docker_key_marks_own_format() {
    let result = import_from("/etc", "docker = true\nmodel = 'x'");
    let error = result.err().unwrap().to_string();
    assert!(error.contains("`model`"), "{error}");
}

/// Covers invalid files, and restrictions that belljar cannot enforce.
#[test]
fn errors_have_location_and_cause() {
    for (text, location, cause) in [
        ("{}", "1:1", "not a known policy format"),
        ("{\"sandbox\": {\n\"network\" {}}}", "2:11", "invalid JSON"),
        (
            r#"{"sandbox": {"network": {"deniedDomain": []}}}"#,
            "1:26",
            "did you mean `deniedDomains`?",
        ),
        (
            r#"{"permissions": {}, "sandbx": {}}"#,
            "1:21",
            "did you mean `sandbox`?",
        ),
        (r#"{"sandbox": {}, "sandbox": {}}"#, "1:17", "appears twice"),
        (
            r#"{"sandbox": {"network": {"deniedDomains": "a.test"}}}"#,
            "1:26",
            "expected a list",
        ),
        (
            r#"{"sandbox": {"network": {"httpProxyPort": 8080}}}"#,
            "1:26",
            "cannot enforce",
        ),
        (
            r#"{"permissions": {"deny": ["WebFetch(domain:a.*)"]}}"#,
            "1:27",
            "cannot enforce",
        ),
        (
            r#"{"version": "1.0.0", "phase": "exec"}"#,
            "1:22",
            "not a policy",
        ),
        (
            r#"{"version": "1.0.0", "colour": 1}"#,
            "1:22",
            "unknown key `colour`",
        ),
        (
            r#"{"version": "1.0.0", "runtimeConfig": {"networkProxy": "http://p.test"}}"#,
            "1:40",
            "cannot enforce",
        ),
        (
            r#"{"network": {"egress": {}, "blockedHosts": []}}"#,
            "1:28",
            "cannot be mixed",
        ),
        (
            r#"{"network": {"egress": {"allow": [{"to": []}]}}}"#,
            "1:36",
            "cannot be empty",
        ),
        (
            "sandbox_mode = 'workspace_write'",
            "1:16",
            "did you mean `workspace-write`?",
        ),
        (
            "default_permissions = 'a'\n[permissions.a]\nextends = 'a'",
            "3:1",
            "extends itself",
        ),
        (
            "[features.network_proxy.domains]\n'a?.test' = 'deny'",
            "2:1",
            "cannot enforce",
        ),
        (
            "default_permissions = 'a'\n[permissions.a.network.mitm]\nhooks.h.host = 'a.test'",
            "3:1",
            "cannot enforce",
        ),
    ] {
        let message = import_from("/etc", text).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("theirs:{location}: ")) && message.contains(cause),
            "{text}\n{message}"
        );
    }
    assert!(import_from("/etc", &"{\"a\":".repeat(100_000)).is_err());
}

#[test]
fn claude_reports_every_key() {
    let settings = r#"{"model": "x", "sandbox": {"enabled": true, "allowUnsandboxedCommands": false,
        "excludedCommands": ["docker *"], "brandNew": 1,
        "network": {"allowedDomains": ["a.test", "b.test:8443"]},
        "credentials": {"files": [{"path": "~/.ssh", "mode": "deny"}]}}}"#;
    assert_eq!(
        report(settings),
        [
            "line 1: model: dropped: it is not about the sandbox",
            "line 1: sandbox.enabled: already true: the VM is always on",
            "line 1: sandbox.allowUnsandboxedCommands: already true: it is off here too",
            "warning: line 2: sandbox.excludedCommands: dropped: no command runs outside the VM",
            "warning: line 2: sandbox.brandNew: dropped: belljar does not know this key; if it restricts something, that is not enforced",
            "line 3: sandbox.network.allowedDomains \"a.test\": carried over: allow a.test:*",
            "line 3: sandbox.network.allowedDomains \"b.test:8443\": carried over: allow b.test:8443",
            "line 4: sandbox.credentials.files \"~/.ssh\": already true: this path is outside the VM anyway",
        ]
    );
    check(
        &policy(settings),
        &[
            "allow a.test:22",
            "none b.test",
            "none c.test",
            "share ./src/a",
        ],
    );
}

#[test]
fn claude_permission_rules() {
    let settings = r#"{"permissions": {
        "allow": ["WebFetch(domain:A.test.)", "WebFetch(domain:*.b.test)", "WebFetch(domain:c-*.test)", "WebFetch", "Edit(./docs/**)"],
        "deny": ["WebFetch(domain:x.b.test)", "Read(.env)", "Read(./key)", "Read(/secrets/**)", "Read(//etc/passwd)",
                 "Read(//**/*.pem)", "Edit(~/app/docs)", "Bash(rm *)"]}}"#;
    check(
        &policy(settings),
        &[
            "allow a.test",
            "allow y.b.test",
            "deny x.b.test",
            "none c-1.test",
            "hide ./.env",
            "hide ./sub/.env",
            "hide ./key",
            "share ./sub/key",
            "hide ./secrets/a",
            "share ./etc/passwd",
            "hide ./a/b.pem",
            "readonly ./docs/a",
            "share ./src/a",
        ],
    );
}

/// The base of a relative path depends on the settings file's directory, as in Claude Code.
#[test]
fn claude_relative_paths() {
    let settings = r#"{"sandbox": {"filesystem": {"denyRead": ["./key"]}}}"#;
    for (directory, expected) in [
        ("/home/me/app/.claude", "hide ./key"),
        ("/home/me/app/sub/.claude", "hide ./sub/key"),
        ("/home/me/.claude", "share ./key"),
    ] {
        check(
            &resolve(import_from(directory, settings).unwrap().document),
            &[expected],
        );
    }
}

/// A masked credential is bound only to the hosts that the source would send it to.
#[test]
fn masked_credential_hosts() {
    let settings = r#"{"sandbox": {"network": {"allowedDomains": ["*.a.test:8443", "b.test"]}, "credentials": {
        "envVars": [{"name": "T", "mode": "mask", "injectHosts": ["api.a.test", "c.test"]}, {"name": "ALL", "mode": "mask"},
                    {"name": "D", "mode": "mask"}, {"name": "D", "mode": "deny"}, {"name": "X", "mode": "mask", "extract": "(.)"}],
        "files": [{"path": "~/.token", "mode": "mask", "injectHosts": ["b.test"]}, {"path": "./.token", "mode": "mask"}]}}}"#;
    let policy = policy(settings);
    let bound: Vec<String> = policy
        .secrets
        .iter()
        .flat_map(|(name, secret)| {
            secret
                .hosts
                .iter()
                .map(move |host| format!("{name}@{host}"))
        })
        .collect();
    assert_eq!(
        bound,
        [
            "ALL@b.test:*",
            "ALL@*.a.test:8443",
            "FILE_TOKEN@b.test:*",
            "T@api.a.test:8443"
        ]
    );
    assert_eq!(
        policy.secrets["FILE_TOKEN"].source,
        SecretSource::File("/home/me/.token".into())
    );
    check(
        &policy,
        &["none api.a.test:443", "none c.test", "hide ./.token"],
    );
    assert!(
        import_from("/home/me/app/.claude", settings)
            .unwrap()
            .document
            .secrets
            .is_empty()
    );
}

/// An allow entry that never matched in the source is dropped, but such a deny entry applies.
#[test]
fn srt_non_canonical_hosts() {
    let settings = r#"{"network": {"allowedDomains": ["https://a.test/", "bücher.test", "*", "localhost", "*.B.test"],
        "deniedDomains": ["X.b.test."], "deniedResolvedAddresses": ["10.0.0.0/8"]}}"#;
    check(
        &policy(settings),
        &[
            "none a.test",
            "none xn--bcher-kva.test",
            "none localhost",
            "allow y.b.test",
            "deny x.b.test",
            "deny 10.1.1.1",
        ],
    );
    assert_reports(
        settings,
        &[
            "write `a.test`",
            "write `xn--bcher-kva.test`",
            "--host-port",
        ],
    );
}

#[test]
fn srt_write_rules() {
    check(
        &srt_files(r#""allowWrite": []"#),
        &["readonly ./a", "readonly ./d/e"],
    );
    check(
        &srt_files(r#""allowWrite": ["."], "denyWrite": ["a b[1", "[id]"]"#),
        &[
            "share ./a",
            "readonly ./a b[1",
            "readonly ./[id]/x",
            "readonly ./i",
            "hold ./.gitmodules",
        ],
    );
    check(
        &srt_files(r#""allowWrite": ["~"], "denyWrite": ["/link/vendor"]"#),
        &["share ./a", "readonly ./vendor/a"],
    );
    check(
        &srt_files(
            r#""allowWrite": ["a/b", "c/d", "*.txt", "/link"], "denyWrite": ["a/b/no", "c"]"#,
        ),
        &[
            "share ./a/b/x",
            "readonly ./a/x",
            "readonly ./a/b/no",
            "readonly ./c/d/x",
            "readonly ./x.txt",
        ],
    );
}

/// An allowed subdirectory overrides its denied parent, but not a denied wildcard.
#[test]
fn srt_read_rules() {
    let with = |lists: &str| srt_files(&format!(r#""allowWrite": ["."], {lists}"#));
    check(&with(r#""denyRead": ["~"]"#), &["hide ./a"]);
    check(
        &with(r#""denyRead": ["~", "data", "~/**/*.key"], "allowRead": [".", "data/public"]"#),
        &[
            "share ./a",
            "hide ./data/a",
            "share ./data/public/a",
            "hide ./data/public/a.key",
        ],
    );
    check(
        &with(
            r#""denyRead": ["/home/*/app/one", "/home/*/other/two", "**.p12", "{a,b}", "../app/up"]"#,
        ),
        &[
            "hide ./one",
            "share ./two",
            "hide ./x.p12",
            "hide ./d/e/x.p12",
            "hide ./{a,b}",
            "share ./a",
            "hide ./up",
        ],
    );
}

#[test]
fn codex_sandbox_modes() {
    check(
        &policy("sandbox_mode = 'read-only'\nsandbox_workspace_write.network_access = true"),
        &["readonly ./a", "none a.test"],
    );
    check(
        &policy("sandbox_mode = 'workspace-write'"),
        &["share ./a", "readonly ./.git/index", "none a.test"],
    );
    check(
        &policy("sandbox_mode = 'danger-full-access'"),
        &["share ./.git/index", "allow a.test:22"],
    );
    check(
        &policy(
            "sandbox_mode = 'danger-full-access'\nprofile = 'p'\nprofiles.p.sandbox_mode = 'read-only'",
        ),
        &["readonly ./a", "none a.test"],
    );
    check(
        &policy("sandbox_mode = 'read-only'\ndefault_permissions = ':danger-full-access'"),
        &["readonly ./a", "none a.test"],
    );
}

#[test]
fn codex_domains_need_network_on() {
    let with = |rest: &str| format!("sandbox_mode = 'workspace-write'\n{rest}");
    let on = "sandbox_workspace_write.network_access = true\n";
    let legacy_proxy = "[permissions.network]\nenabled = true\nallowed_domains = ['a.test']";
    check(&policy(&with(legacy_proxy)), &["none a.test"]);
    check(
        &policy(&with(&format!("{on}{legacy_proxy}"))),
        &["allow a.test", "none b.test"],
    );
    check(
        &policy(&with(&format!("{on}features.network_proxy = true"))),
        &["none a.test"],
    );
    let proxy_off = with(&format!(
        "{on}[network_proxy.policy]\nallowed_domains = ['a.test']"
    ));
    check(&policy(&proxy_off), &["allow a.test", "none b.test"]);
    assert_reports(&proxy_off, &["Codex ignores them"]);
}

#[test]
fn codex_profile_overrides_parent() {
    let policy = policy(
        "default_permissions = 'child'
         features.network_proxy = true
         [permissions.parent]
         extends = ':workspace'
         filesystem = { ':workspace_roots' = { docs = 'read', 'docs/new' = 'write', old = 'deny', '**/*.env' = 'deny' } }
         network = { enabled = true, mode = 'limited', domains = { '**.a.test' = 'allow', 'b.test' = 'deny', 'c.test' = 'allow' } }
         [permissions.child]
         extends = 'parent'
         filesystem = { ':workspace_roots' = { old = 'write', '.git' = 'write' }, '~/app/private' = 'deny' }
         network.domains = { 'B.test.:443' = 'allow', 'c.test' = 'deny' }
         [permissions.unused.network.domains]
         'd.test' = 'allow'",
    );
    check(
        &policy,
        &[
            "share ./a",
            "readonly ./docs/a",
            "share ./docs/new/a",
            "share ./old",
            "hide ./docs/new/x.env",
            "hide ./private/a",
            "share ./.git/index",
            "readonly ./.agents/a",
            "allow GET a.test/",
            "allow OPTIONS x.a.test:8080/",
            "none POST a.test/",
            "allow b.test:22",
            "deny c.test",
            "none d.test",
        ],
    );
    assert!(
        matches!(verdict(&policy, "a.test"), Verdict::Allow(allowed) if !allowed.exact),
        "Codex refuses private addresses"
    );
}

/// A profile that extends nothing makes only the paths that it lists visible.
#[test]
fn codex_profile_without_parent() {
    let policy = policy(
        "default_permissions = 'p'\n[permissions.p.filesystem]\n':minimal' = 'read'\n':workspace_roots'.src = 'read'",
    );
    check(&policy, &["readonly ./src/a", "hide ./a"]);
}

#[test]
fn mxc_ranges_ports_and_paths() {
    let request = r#"{"version": "1.0.0", "process": {"commandLine": "x", "timeout": 90000},
        "processContainer": {"captureDenials": {"mode": "allow"}}, "wslc": {"cpuCount": 3, "memoryMb": 1024},
        "filesystem": {"readwritePaths": ["/home/me/app", "C:\\work"], "readonlyPaths": ["/home/me/app/vendor"], "deniedPaths": ["~/app/[id]"]},
        "network": {"egress": {"default": "deny",
          "allow": [{"to": [{"cidr": "192.0.2.0/24", "except": ["192.0.2.64/26"]}], "ports": [{"port": 8000, "endPort": 8010}, {"protocol": "udp", "port": 53}]},
                    {"ports": [{"protocol": "tcp", "port": 443}]}],
          "deny": [{"to": [{"cidr": "198.51.100.7/32"}]}]}}}"#;
    let policy = policy(request);
    check(
        &policy,
        &[
            "allow 192.0.2.1:8005",
            "allow 192.0.2.200:8010",
            "none 192.0.2.65:8005",
            "none 192.0.2.1:53",
            "allow a.test:443",
            "none a.test:80",
            "deny 198.51.100.7",
            "share ./a",
            "readonly ./vendor/a",
            "hide ./[id]/a",
            "share ./i",
        ],
    );
    assert_eq!(
        (
            policy.resources.timeout,
            policy.resources.memory,
            policy.network.mode
        ),
        ("90s".parse().ok(), "1G".parse().ok(), Mode::Learn)
    );
    assert_reports(
        request,
        &["only TCP leaves", "outside the VM: share it with -v"],
    );
}

/// The host lists are imported, and paths that the file does not list are hidden.
#[test]
fn mxc_older_format() {
    let with = |network: &str| {
        policy(&format!(
            r#"{{"version": "0.7.0-alpha", "network": {{{network}}}}}"#
        ))
    };
    check(
        &with(r#""allowedHosts": ["a.test", "b.test", "*.c.test"], "blockedHosts": ["b.test"]"#),
        &[
            "allow a.test:22",
            "deny b.test",
            "none x.c.test",
            "hide ./a",
        ],
    );
    check(
        &with(r#""defaultPolicy": "allow", "blockedHosts": ["b.test"]"#),
        &["allow a.test", "deny b.test"],
    );
    check(
        &with(r#""allowOutbound": true, "allowedHosts": ["a.test"]"#),
        &["allow a.test", "none b.test"],
    );
    check(
        &with(r#""allowOutbound": false, "allowedHosts": ["a.test"]"#),
        &["none a.test"],
    );
}
