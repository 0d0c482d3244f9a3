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

fn srt_files(lists: &str) -> Policy {
    policy(&format!(r#"{{"filesystem": {{{lists}}}}}"#))
}

#[test]
fn the_format_is_recognised_from_the_content() {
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

#[test]
fn a_mistake_or_a_restriction_that_cannot_be_enforced_is_an_error_with_its_place() {
    for (text, place, cause) in [
        ("{}", "1:1", "no policy that belljar reads"),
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
            message.starts_with(&format!("theirs:{place}: ")) && message.contains(cause),
            "{text}\n{message}"
        );
    }
    assert!(import_from("/etc", &"{\"a\":".repeat(100_000)).is_err());
}

#[test]
fn every_key_of_claude_codes_settings_is_reported() {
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
fn claude_codes_permission_rules_feed_the_policy() {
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

#[test]
fn a_relative_path_starts_where_claude_code_starts_it() {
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

#[test]
fn a_masked_credential_is_bound_only_where_the_source_would_send_it() {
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

#[test]
fn a_grant_that_the_source_never_matched_is_dropped_but_such_a_deny_holds() {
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
fn only_what_sandbox_runtime_lets_be_written_is_writable() {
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

#[test]
fn a_narrower_grant_reopens_reading_but_not_past_a_wildcard() {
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
fn codexs_modes_keep_their_limits() {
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
fn codexs_domains_count_only_with_its_network_on() {
    let with = |rest: &str| format!("sandbox_mode = 'workspace-write'\n{rest}");
    let on = "sandbox_workspace_write.network_access = true\n";
    let early = "[permissions.network]\nenabled = true\nallowed_domains = ['a.test']";
    check(&policy(&with(early)), &["none a.test"]);
    check(
        &policy(&with(&format!("{on}{early}"))),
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
fn a_codex_profile_overrides_the_one_it_extends() {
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
        matches!(verdict(&policy, "a.test"), Verdict::Allow(terms) if !terms.exact),
        "Codex refuses private addresses"
    );
}

#[test]
fn a_codex_profile_that_extends_nothing_shows_only_what_it_lists() {
    let policy = policy(
        "default_permissions = 'p'\n[permissions.p.filesystem]\n':minimal' = 'read'\n':workspace_roots'.src = 'read'",
    );
    check(&policy, &["readonly ./src/a", "hide ./a"]);
}

#[test]
fn an_mxc_request_keeps_its_ranges_ports_and_paths() {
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

#[test]
fn mxcs_older_shape_keeps_its_host_lists_and_hides_what_is_not_listed() {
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
