//! Tests that environments, caches, and the scripts that guarded files run, stay off the host.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use belljar_policy::paths::Disposition::Share;
use rustix::io::Errno;

use crate::testing::{Fixture, Guest};

const HOST_ENVIRONMENT: [(&str, &str); 2] = [
    ("api/env/pyvenv.cfg", "home = /usr/bin"),
    ("api/env/bin/activate", "host"),
];

/// Makes an environment in the order in which `python -m venv` does.
fn make_environment(guest: &Guest, dir: &str) {
    guest.put(format!("{dir}/.gitignore"), "*");
    for name in ["include", "bin", "lib", "lib/site-packages"] {
        guest.mkdir(format!("{dir}/{name}")).unwrap();
    }
    guest.symlink(format!("{dir}/lib64"), "lib").unwrap();
    guest.put(format!("{dir}/pyvenv.cfg"), "");
    guest.put(format!("{dir}/bin/pip"), "guest");
}

/// The host's environment is local under any name, also after its parent has moved.
#[test]
fn host_environment_is_local() {
    let fixture = Fixture::new(&HOST_ENVIRONMENT);
    let guest = fixture.start();
    guest.put("api/env/bin/activate", "guest");
    guest.rename("api", "web").unwrap();
    guest.put("web/env/bin/pip", "guest");
    assert_eq!(guest.read("web/env/bin/activate").unwrap(), "guest");
    assert_eq!(fixture.read("web/env/bin/activate").unwrap(), "host");
    assert_eq!(fixture.read("web/env/bin/pip"), None);
    assert_eq!(fixture.changes(), [""; 0]);

    guest.put("api/env/work", "guest");
    assert_eq!(fixture.read("api/env/work").unwrap(), "guest");
}

#[test]
fn share_rule_lifts_an_environment() {
    let fixture = Fixture::new(&HOST_ENVIRONMENT).rule(Share, "env/");
    let guest = fixture.start();
    guest.put("api/env/bin/activate", "guest");
    make_environment(&guest, "env");
    assert_eq!(fixture.read("api/env/bin/activate").unwrap(), "guest");
    assert_eq!(fixture.read("env/bin/pip").unwrap(), "guest");
}

/// A guest's environment leaves nothing on the host, and lasts until a guest removes it.
#[test]
fn guest_environment_is_local() {
    let mut fixture = Fixture::new(&[]);
    make_environment(&fixture.start(), "env");
    assert!(fixture.snapshot().is_empty());

    fixture.next_sandbox();
    let guest = fixture.start();
    assert_eq!(guest.read("env/.gitignore").unwrap(), "*");
    guest.rename("env", "old").unwrap();
    assert_eq!(guest.read("old/bin/pip").unwrap(), "guest");
    assert!(fixture.snapshot().is_empty());
    guest.remove_all("old");
    for path in ["env/work", "old/work"] {
        guest.put(path, "guest");
        assert_eq!(fixture.read(path).unwrap(), "guest");
    }
}

/// A marker among a project's own files, the host's or the guest's, keeps no work from the host.
#[test]
fn marker_in_a_project() {
    let fixture = Fixture::new(&[
        ("a/pyvenv.cfg", ""),
        ("a/main.py", "host"),
        ("a/bin/activate", "host"),
        ("b/main.py", "host"),
    ]);
    let guest = fixture.start();
    for path in ["pyvenv.cfg", "b/pyvenv.cfg"] {
        guest.put(path, "");
        assert_eq!(fixture.read(path), None);
    }
    for path in ["main.py", "a/main.py", "b/main.py"] {
        guest.put(path, "guest");
        assert_eq!(fixture.read(path).unwrap(), "guest");
    }
    guest.put("a/bin/activate", "guest");
    assert_eq!(fixture.changes(), ["modified a/bin/activate"]);
}

/// The host's caches cannot be written, but do not keep their directory from going or moving.
#[test]
fn caches_go_with_their_directory() {
    let fixture = Fixture::new(&[
        ("a/__pycache__/m.pyc", "host"),
        ("b/__pycache__/m.pyc", "host"),
        ("c/node_modules/m.js", "host"),
        ("target/debug/deps/m.so", "host"),
    ]);
    let guest = fixture.start();
    guest.put("b/__pycache__/m.pyc", "guest");
    for dir in ["a", "c", "target"] {
        guest.remove_all(dir);
    }
    guest.rename("b", "a").unwrap();
    assert_eq!(guest.read("a/__pycache__/m.pyc").unwrap(), "guest");
    assert_eq!(fixture.read("a/__pycache__/m.pyc").unwrap(), "host");
    assert_eq!(fixture.read("c/node_modules/m.js").unwrap(), "host");

    // This is how Cargo makes its directory again.
    guest.put("targetAbc/CACHEDIR.TAG", "");
    guest.rename("targetAbc", "target").unwrap();
    assert_eq!(guest.read("target/debug/deps/m.so"), Err(Errno::NOENT));
    assert_eq!(fixture.changes(), [""; 0]);
}

/// A script is held if a guarded file runs it, and not if that file merely mentions it.
#[test]
fn scripts_of_guarded_files_are_held() {
    let settings = r#"{
        "permissions": { "allow": ["Bash(python s/allowed.py:*)", "Read(s/read.py)"] },
        "hooks": [{ "command": "\"$CLAUDE_PROJECT_DIR\"/s/executable" }]
    }"#;
    let fixture = Fixture::new(&[
        (
            ".envrc",
            "source_env s/sourced\n# source s/comment\n. s/z.sh; npm run build",
        ),
        (".claude/settings.json", settings),
        (".mcp.json", r#"{"command": "node", "args": ["s/mcp.js"]}"#),
        (".git/hooks/pre-push", "sh \"$(dirname $0)/../../s/hook\""),
        (".vscode/launch.json", r#"{"command": "python s/main.py"}"#),
        (".github@", "github"),
        ("github/hooks/h.json", ""),
    ]);
    let held = "github/hooks/h.json s/executable s/hook s/mcp.js s/nested s/sourced s/z.sh";
    let shared = "github/CODEOWNERS s/allowed.py s/comment s/main.py s/read.py";
    let all = || held.split(' ').chain(shared.split(' '));
    all().for_each(|path| fixture.put(path, ""));
    fixture.put("s/sourced", ". ${HERE}/nested");
    let executable = fs::Permissions::from_mode(0o755);
    fs::set_permissions(fixture.path("s/executable"), executable).unwrap();
    fs::remove_file(fixture.path("s/z.sh")).unwrap();

    let guest = fixture.start();
    all().for_each(|path| guest.put(path, "guest"));
    guest.put("build/a", "guest");
    let changes = fixture.held().pending().unwrap().changes;
    let paths: Vec<_> = changes.iter().map(|it| it.path.to_str().unwrap()).collect();
    assert_eq!(paths.join(" "), held);
}

/// A directory that is too large to list at each write has its guarded symlinks followed too.
#[test]
fn large_directory_is_followed() {
    let fixture = Fixture::new(&[("mise.local.toml@", "s/mise"), ("s/", "")]);
    for number in 0..1500 {
        fixture.put(&number.to_string(), "");
    }
    fixture.start().put("s/mise", "guest");
    assert_eq!(fixture.read("s/mise"), None);
}
