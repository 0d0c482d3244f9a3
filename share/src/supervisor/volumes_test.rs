//! Tests of the rules in volumes: the directories that are shared besides the workspace.

use belljar_policy::paths::Disposition::{Hide, Readonly, Share};
use rustix::io::Errno;

use crate::Volume;
use crate::testing::{Fixture, Guest};

/// Adds a volume for each source. One that ends in `:ro` is read-only.
fn with_volumes(mut fixture: Fixture, sources: &[&str]) -> Fixture {
    for (number, source) in sources.iter().enumerate() {
        fixture.spec.volumes.push(Volume {
            source: fixture.path(source.trim_end_matches(":ro")),
            target: format!("/mnt/{number}").into(),
            readonly: source.ends_with(":ro"),
        });
    }
    fixture
}

fn start_in(fixture: &Fixture, share: &str) -> Guest {
    let mut guest = fixture.start();
    guest.switch_to(share);
    guest
}

fn added(fixture: &Fixture, path: &str) -> String {
    format!("added {}", fixture.path(path).display())
}

/// Each volume has its own held and local files, and `apply` lands each change in its own volume.
#[test]
fn default_rules_apply() {
    let fixture = Fixture::new(&[("../a/.git/hooks/", ""), ("../b/", "")]);
    let mut fixture = with_volumes(fixture, &["../a", "../b"]);
    let mut guest = start_in(&fixture, "volume0");
    for path in [".git/hooks/pre-commit", ".envrc", "node_modules/i.js", "f"] {
        guest.put(path, "a");
    }
    guest.switch_to("volume1");
    assert_eq!(guest.read("node_modules/i.js"), Err(Errno::NOENT));
    guest.put(".envrc", "b");

    let held = ["../a/.envrc", "../a/.git/hooks/pre-commit", "../b/.envrc"];
    assert_eq!(fixture.changes(), held.map(|path| added(&fixture, path)));
    assert_eq!(held.map(|path| fixture.read(path)), [None, None, None]);
    assert_eq!(fixture.read("../a/f").unwrap(), "a");
    fixture.apply(&[]).unwrap();
    assert_eq!(
        held.map(|path| fixture.read(path).unwrap()),
        ["a", "a", "b"]
    );

    fixture.next_sandbox();
    let later = start_in(&fixture, "volume0");
    assert_eq!(later.read("node_modules/i.js").unwrap(), "a");
    assert_eq!(fixture.read("../a/node_modules/i.js"), None);
}

#[test]
fn plain_volume_has_no_rules() {
    let mut fixture = with_volumes(Fixture::new(&[]), &["../outside"]);
    fixture.spec.plain_volumes = std::mem::take(&mut fixture.spec.volumes);
    start_in(&fixture, "volume0").put(".envrc", "x");
    assert_eq!(fixture.read("../outside/.envrc").unwrap(), "x");
}

/// A volume cannot bypass the rules by starting inside a guarded directory, or inside another
/// volume.
#[test]
fn guarded_source_is_held() {
    for (sources, path, lands_at) in [
        (&["../a/.git"][..], "hooks/x", "../a/.git/hooks/x"),
        (&["../a/.git/hooks"], "x", "../a/.git/hooks/x"),
        (&["../a/.vscode"], "x", "../a/.vscode/x"),
        (&["../a/tools", "../a"], "envrc", "../a/tools/envrc"),
        (&["../a/.vscode", "../a:ro"], "x", "../a/.vscode/x"),
        (&["../hooks"], "x", "../hooks/x"),
    ] {
        let fixture = Fixture::new(&[
            ("../a/.git/hooks/", ""),
            ("../a/.vscode/", ""),
            ("../a/tools/", ""),
            ("../a/.envrc@", "tools/envrc"),
            ("../hooks/", ""),
            (".git/config", "[core]\nhooksPath = ../hooks\n"),
        ]);
        let fixture = with_volumes(fixture, sources);
        start_in(&fixture, "volume0").put(path, "x");
        assert_eq!(fixture.read(lands_at), None, "{sources:?}");
        assert_eq!(fixture.changes(), [added(&fixture, lands_at)]);
    }
}

/// A pattern that matches at any depth applies in volumes too. One for a place in the workspace, or
/// for all of it, does not.
#[test]
fn unanchored_rules_apply() {
    let files = [("../outside/a.pem", ""), ("../outside/top", "x")];
    let fixture = Fixture::new(&files)
        .rule(Hide, "*.pem")
        .rule(Hide, "/top")
        .rule(Share, ".vscode/");
    let mut fixture = with_volumes(fixture, &["../outside"]);
    let guest = start_in(&fixture, "volume0");
    assert_eq!(guest.read("a.pem"), Err(Errno::NOENT));
    assert_eq!(guest.read("top").unwrap(), "x");
    guest.put(".vscode/x", "x");
    assert_eq!(fixture.read("../outside/.vscode/x").unwrap(), "x");

    fixture = fixture.rule(Readonly, "*");
    start_in(&fixture, "volume0").put("out", "x");
}

/// The next run takes over what is held for a volume, even if that run does not share the volume.
#[test]
fn held_changes_are_transferred() {
    let mut fixture = with_volumes(Fixture::new(&[]), &["../outside"]);
    start_in(&fixture, "volume0").put(".envrc", "x");
    let earlier = fixture.held();
    fixture.next_sandbox();
    fixture.spec.volumes.clear();
    let transfer = earlier.transfer_to(&fixture.spec.held_dir).unwrap();
    transfer.unwrap().confirm().unwrap();
    fixture.start();
    assert_eq!(fixture.changes(), [added(&fixture, "../outside/.envrc")]);
}

#[test]
fn symlink_out_of_a_volume_is_refused() {
    let fixture = Fixture::new(&[("../a/planted@", "../outside")]);
    let fixture = with_volumes(fixture, &["../a/planted", "../a"]);
    let refusal = crate::prepare(fixture.spec.clone()).unwrap_err();
    assert!(refusal.to_string().contains("redirects it to"), "{refusal}");
}
