//! Every made-up secret here has `hunter` in it, which the guest must never read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;

use belljar_mask::MaskedValues;
use belljar_policy::paths::Disposition;
use rustix::fs::OFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::jailed::fuse::wire::op;
use crate::testing::{Fixture, Guest, Item};
use crate::{ApplyOptions, Conflict, Error, MaskConflict, UndoOptions, Volume};

const ENV: &str = "# keys\nAPI_KEY=hunter22hunter22\nPORT=3000\n";
const LOG: &str = "0 1 A <a@b> 1 +0\tclone: from https://me:hunter33@h.example/a\n";

fn project() -> Fixture {
    Fixture::new(&[(".env", ENV)])
}

/// Checks that nothing that the guest can list and read has a secret in it.
#[track_caller]
fn assert_no_secret(guest: &Guest) {
    for (path, item) in guest.snapshot() {
        if let Item::File(content, _) = item {
            let text = String::from_utf8_lossy(&content);
            assert!(!text.contains("hunter"), "{path:?}: {text}");
        }
    }
}

fn force(fixture: &Fixture) -> crate::Result<crate::Applied> {
    let mut options = ApplyOptions::new("box");
    options.force = true;
    fixture.held().apply(&options)
}

/// Returns the conflict that stops an `apply`.
#[track_caller]
fn conflict(result: crate::Result<crate::Applied>) -> MaskConflict {
    match result {
        Err(Error::Conflicts { mut conflicts }) => match conflicts.remove(0).1 {
            Conflict::Masked(conflict) => conflict,
            other => panic!("{other}"),
        },
        other => panic!("{other:?}"),
    }
}

fn edit(guest: &Guest, path: &str, change: impl Fn(String) -> String) {
    guest
        .write(path, change(guest.read(path).unwrap()))
        .unwrap();
}

#[test]
fn reads_give_placeholders() {
    for fixture in [
        project(),
        project().review(),
        project().rule(Disposition::Share, "*"),
        project().rule(Disposition::Local, "*"),
        project().rule(Disposition::Readonly, "*"),
    ] {
        fixture.put("a/b/.envrc", "export TOKEN=hunter44\n");
        fixture.put("node_modules/a/.npmrc", "_authToken=hunter55\n");
        let guest = fixture.start();
        let text = guest.read(".env").unwrap();
        assert!(text.starts_with("# keys\nAPI_KEY=") && text.ends_with("\nPORT=3000\n"));
        assert_eq!(text.len(), ENV.len());
        assert_no_secret(&guest);
        drop(guest);
        assert_eq!(fixture.start().read(".env").unwrap(), text, "stable");
    }
}

#[test]
fn mask_and_unmask_rules() {
    let fixture = project().rule(Disposition::Unmask, ".env");
    let fixture = fixture.rule(Disposition::Mask, "/conf/app.yml");
    fixture.put("conf/app.yml", "password: hunter44\n");
    let guest = fixture.start();
    assert_eq!(guest.read(".env").unwrap(), ENV);
    assert!(!guest.read("conf/app.yml").unwrap().contains("hunter"));
    guest.rename("conf", "other").unwrap();
    assert!(!guest.read("other/app.yml").unwrap().contains("hunter"));
    assert!(fixture.read("conf/app.yml").unwrap().contains("hunter"));
}

#[test]
fn no_other_way_to_the_content() {
    for fixture in [project(), project().review()] {
        for path in ["a/.env", "b/.env", "c/.env", "d/.env", "e/.env", "f/.env"] {
            fixture.put(path, ENV);
        }
        fixture.put(".docker/config.json", r#"{"auth": "hunter44"}"#);
        let guest = fixture.start();
        guest.rename("a/.env", "renamed").unwrap();
        // Under `--review` this links a copy.
        assert!(matches!(
            guest.link("b/.env", "linked"),
            Ok(()) | Err(Errno::XDEV)
        ));
        guest.put("swapped", "");
        guest.rename_with("c/.env", "swapped", 2).unwrap();
        guest.rename(".docker", "dir").unwrap();

        // Overwriting the key's name would make the value look harmless.
        let file = guest.open("d/.env", OFlags::RDWR).unwrap();
        guest.write_at(file, 7, "APP_DIR").unwrap();
        let unlinked = guest.open("e/.env", OFlags::RDONLY).unwrap();
        guest.unlink("e/.env").unwrap();
        assert!(guest.write_at(unlinked, 7, "APP_DIR").is_err());
        let text = String::from_utf8(guest.read_all(unlinked).unwrap()).unwrap();
        assert!(!text.contains("hunter"), "{text}");

        let copy = guest.create("copied", OFlags::empty(), 0o644).unwrap();
        let request = [0, 0, copy.node, 1, 0, 4096, 0];
        let source = guest.node("f/.env").unwrap();
        // The guest's kernel then copies by reading.
        let copied = guest.call(op::COPY_FILE_RANGE, source, &[request.as_bytes()]);
        assert!(matches!(copied, Ok(_) | Err(Errno::XDEV)));

        assert_no_secret(&guest);
        for path in ["a/.env", "b/.env", "c/.env", "d/.env", "e/.env"] {
            assert_eq!(fixture.read(path).unwrap(), ENV);
        }
    }
}

/// The guest prepares each way before the host writes its secret.
#[test]
fn later_host_writes_are_masked() {
    let fixture = Fixture::new(&[(".env.example", "A=1\n"), ("open/.env", "A=1\n")]);
    let guest = fixture.start();
    guest.put("a/kept", "A=1\n");
    assert_eq!(guest.link("a/kept", "a/.env"), Err(Errno::XDEV));
    guest.link("a/kept", "a/moved").unwrap();
    guest.rename("a/moved", "a/.env").unwrap();
    guest.put("b/.env", "A=1\n");
    assert_eq!(guest.link("b/.env", "b/kept"), Err(Errno::XDEV));
    guest.put("c/kept", "");
    guest.symlink("c/.env", "kept").unwrap();
    guest.symlink(".docker", "c").unwrap();
    assert_eq!(guest.link(".env.example", "kept"), Err(Errno::XDEV));
    assert_eq!(guest.link("c/kept", "c/.env.sample"), Err(Errno::XDEV));
    guest.link("c/kept", "c/moved").unwrap();
    guest.rename("c/moved", "c/.env.sample").unwrap();
    fs::rename(fixture.path("c/.env.sample"), fixture.path("c/.env")).unwrap();
    guest.symlink("b/.env.sample", "../c/kept").unwrap();
    assert_eq!(fixture.read("b/.env.sample"), None);
    let open = guest.open("open/.env", OFlags::RDONLY).unwrap();
    assert_eq!(guest.read_all(open).unwrap(), b"A=1\n");
    let example = guest.open(".env.example", OFlags::RDONLY).unwrap();
    assert_eq!(guest.read_all(example).unwrap(), b"A=1\n");

    // Let the clock tick, as it would.
    std::thread::sleep(std::time::Duration::from_millis(20));
    fs::rename(fixture.path(".env.example"), fixture.path(".env")).unwrap();
    for path in [
        ".env",
        "a/.env",
        "b/.env",
        "c/.env",
        "new/.env",
        "open/.env",
    ] {
        fixture.put(path, ENV);
    }
    fixture.put(".docker/config.json", r#"{"auth": "hunter44"}"#);
    let text = String::from_utf8(guest.read_all(open).unwrap()).unwrap();
    assert!(text.contains("PORT") && !text.contains("hunter"), "{text}");
    assert_eq!(guest.read_all(example), Err(Errno::STALE));
    assert_no_secret(&guest);
}

#[test]
fn targets_of_the_hosts_links() {
    let fixture = Fixture::new(&[
        (".env@", "current"),
        ("current@", "conf/prod"),
        ("conf/prod", ENV),
        ("a/.env@", "values"),
        ("a/values", ENV),
    ]);
    let guest = fixture.start();
    assert!(!guest.read("conf/prod").unwrap().contains("hunter"));
    guest
        .call(op::READLINK, guest.node("a/.env").unwrap(), &[])
        .unwrap();
    assert_no_secret(&guest);

    edit(&guest, "a/values", |text| text + "NEW=1\n");
    fixture.apply(&[]).unwrap();
    assert_eq!(fixture.read("a/values").unwrap(), format!("{ENV}NEW=1\n"));

    guest.unlink("current").unwrap();
    drop(guest);
    assert!(
        !fixture
            .start()
            .read("conf/prod")
            .unwrap()
            .contains("hunter")
    );
}

#[test]
fn the_guests_own_files_land_and_stay_readable() {
    let mut fixture = Fixture::new(&[("old/.npmrc", "fund=false\n")]);
    let guest = fixture.start();
    let own = "SECRET_KEY=made-up-by-the-guest\n";
    guest.put("app/.env", own);
    guest.put("app/store.p12", "\0binary");
    guest.put("saved.tmp", own);
    guest.rename("saved.tmp", ".env").unwrap();
    guest.chmod(guest.node(".env").unwrap(), 0o600).unwrap();
    guest.unlink("old/.npmrc").unwrap();
    guest.rename("app", "web").unwrap();
    assert_eq!(fixture.changes(), [""; 0]);
    assert_eq!(fixture.snapshot(), guest.snapshot());
    assert_eq!(fixture.read("web/.env").unwrap(), own);
    assert_eq!(
        fixture.path(".env").metadata().unwrap().mode() & 0o777,
        0o600
    );

    drop(guest);
    fixture.next_sandbox();
    fixture.put("web/.env", &format!("{own}{ENV}"));
    let guest = fixture.start();
    assert!(guest.read("web/.env").unwrap().starts_with(own));
    assert_no_secret(&guest);
}

#[test]
fn a_directory_moves_with_its_real_values() {
    let fixture = Fixture::new(&[("app/.env", ENV)]);
    let guest = fixture.start();
    guest.rename("app", "web").unwrap();
    assert_eq!(fixture.read("web/.env").unwrap(), ENV);
    assert_no_secret(&guest);
}

#[test]
fn only_committed_values_are_left_alone() {
    let committed = "DEV_TOKEN=committed-anyway\n";
    let files = [
        (".env", committed),
        ("tests/a.key", "committed-anyway"),
        ("b.p12", "\0"),
    ];
    let fixture = Fixture::new(&files).committed();
    fixture.put(".env", &format!("{committed}{ENV}"));
    fixture.put(".env.local", ENV);
    fixture.git(".", "add -N -f .env.local");
    let guest = fixture.start();
    assert_eq!(guest.read("tests/a.key").unwrap(), "committed-anyway");
    assert_eq!(guest.read("b.p12").unwrap(), "\0");
    assert!(guest.read(".env").unwrap().starts_with(committed));
    assert_no_secret(&guest);
    drop(guest);

    let guest = fixture.rule(Disposition::Hide, ".git");
    assert_ne!(
        guest.start().read("tests/a.key").unwrap(),
        "committed-anyway"
    );
}

#[test]
fn unparsable_files_are_hidden_and_named() {
    let fixture = project();
    fixture.put(".env.local", "TOKEN=\"hunter22\n");
    let guest = fixture.start();
    let (sender, notices) = mpsc::channel();
    guest.host.masked_files().on_masked(move |files| {
        let described = files
            .iter()
            .map(|it| format!("{:?} {:?}", it.path, it.problem));
        sender.send(Vec::from_iter(described).join(", ")).unwrap();
    });
    let at_start = r#"".env" None, ".env.local" Some("line 1 is malformed")"#;
    assert_eq!(notices.try_recv().unwrap(), at_start);
    assert_eq!(guest.read(".env.local"), Err(Errno::NOENT));
    assert_eq!(guest.write(".env.local", "A=1\n"), Err(Errno::ACCESS));

    fixture.put("later/.env", ENV);
    assert_no_secret(&guest);
    assert_eq!(Vec::from_iter(notices.try_iter()), [r#""later/.env" None"#]);
}

#[test]
fn apply_merges_by_key() {
    for fixture in [project(), project().review()] {
        let guest = fixture.start();
        let seen = guest.read(".env").unwrap();
        let on_host = ENV.replace("hunter22hunter22", "hunter-rotated") + "HOSTS=1\n";
        fixture.put(".env", &on_host);
        let added = "NEW_TOKEN=the-guests-own\n";
        guest
            .write(".env", seen.replace("3000", "4000") + added)
            .unwrap();
        assert_eq!(fixture.read(".env").unwrap(), on_host);

        let mut held = fixture.held();
        let changes = held.show(&[]).unwrap().changes;
        let patch = format!("{:?}", held.patch(&changes[0]).unwrap());
        assert!(
            patch.contains("+NEW_TOKEN") && !patch.contains("hunter"),
            "{patch}"
        );
        fixture.apply(&[]).unwrap();
        assert_eq!(
            fixture.read(".env").unwrap(),
            on_host.replace("3000", "4000") + added
        );
        assert!(guest.read(".env").unwrap().ends_with(added));
        assert_no_secret(&guest);
    }
}

#[test]
fn losing_values_needs_force() {
    let fixture = project();
    let guest = fixture.start();
    let seen = guest.read(".env").unwrap();
    guest.write(".env", &seen).unwrap();
    assert_eq!(fixture.changes(), [""; 0], "the same text is no change");

    guest.put(".env.local", &seen);
    assert_eq!(conflict(fixture.apply(&[])), MaskConflict::HasPlaceholders);
    guest.unlink(".env.local").unwrap();

    guest
        .write(".env", seen.replace("API_KEY", "APP_DIR"))
        .unwrap();
    assert_eq!(
        conflict(force(&fixture)),
        MaskConflict::Exposes("API_KEY".into())
    );
    guest.write(".env", "PORT=1\n").unwrap();
    assert_eq!(
        conflict(fixture.apply(&[])),
        MaskConflict::DropsValue("API_KEY".into())
    );
    guest.unlink(".env").unwrap();
    assert_eq!(conflict(fixture.apply(&[])), MaskConflict::DropsFile);
    assert_eq!(fixture.read(".env").unwrap(), ENV);
    force(&fixture).unwrap();
    assert_eq!(fixture.read(".env"), None);
}

/// `undo` puts real values back under names that the running guest has moved, opened and written.
#[test]
fn restored_files_are_masked() {
    let fixture = project();
    fixture.put("app/.env", ENV);
    let guest = fixture.start();
    guest.rename("app", "web").unwrap();
    guest.put("app/.env", "A=1\n");
    guest.write(".env", "A=1\n").unwrap();
    force(&fixture).unwrap();
    let open = [".env", "app/.env"].map(|path| guest.open(path, OFlags::RDONLY).unwrap());

    let options = UndoOptions {
        to: Some("start".into()),
        force: true,
        ..UndoOptions::default()
    };
    fixture.journal().undo(&options, &mut |_, _| {}).unwrap();
    for (path, file) in [".env", "app/.env"].into_iter().zip(open) {
        assert_eq!(fixture.read(path).unwrap(), ENV);
        assert!(guest.read(path).unwrap().contains("PORT"));
        let text = guest.read_all(file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&text).contains("hunter"));
    }
    assert_no_secret(&guest);
}

#[test]
fn tokens_in_gits_config() {
    let fixture = Fixture::new(&[]).committed();
    fixture.git(".", "remote add origin https://me:hunter44@h.example/a");
    let guest = fixture.start();
    assert_no_secret(&guest);

    let config = guest.read(".git/config").unwrap();
    guest.put_locked(".git/config", &format!("{config}[user]\n\tname = A\n"));
    assert_eq!(fixture.changes(), [""; 0]);
    assert_eq!(fixture.git(".", "config --local user.name"), "A");

    let config = guest.read(".git/config").unwrap();
    let added = "[alias]\n\ts = status\n[pull]\n\tff = only\n";
    guest.put_locked(".git/config", &format!("{config}{added}"));
    fixture.git(".", "config core.editor vi");
    assert_eq!(fixture.changes(), ["modified .git/config"]);
    fixture.apply(&[]).unwrap();
    let list = fixture.git(".", "config --local --list");
    for kept in [
        ":hunter44@",
        "alias.s=status",
        "pull.ff=only",
        "core.editor=vi",
    ] {
        assert!(list.contains(kept), "{list}");
    }
    assert_no_secret(&guest);
}

#[test]
fn tokens_in_gits_logs() {
    let fixture = Fixture::new(&[]).committed();
    for path in [
        ".git/logs/HEAD",
        ".git/logs/refs/heads/a",
        ".git/FETCH_HEAD",
    ] {
        fixture.put(path, LOG);
    }
    let guest = fixture.start();
    let appending = OFlags::WRONLY | OFlags::APPEND;
    let log = guest.open(".git/logs/HEAD", appending).unwrap();
    guest.write_at(log, 0, "next\n").unwrap();
    assert_eq!(
        fixture.read(".git/logs/HEAD").unwrap(),
        format!("{LOG}next\n")
    );
    assert_eq!(guest.link(".git/logs/HEAD", "linked"), Err(Errno::XDEV));
    fixture.put("b/.git/logs/HEAD", LOG);
    guest.rename("b/.git/logs", "b/.git/other").unwrap();

    // Without its scheme, the URL would not be recognised.
    let scheme = LOG.find("://").unwrap() as u64;
    let file = guest.open(".git/FETCH_HEAD", OFlags::RDWR).unwrap();
    guest.write_at(file, scheme, "   ").unwrap();
    guest.close(file);
    guest.rename(".git/logs/refs/heads/a", "moved").unwrap();
    guest.put(".git/logs/refs/heads/b", "new\n");
    assert_eq!(fixture.read(".git/logs/refs/heads/b").unwrap(), "new\n");
    assert_eq!(fixture.changes(), [""; 0]);
    assert_no_secret(&guest);

    guest.unlink(".git/logs/HEAD").unwrap();
    assert_eq!(guest.write_at(log, scheme, "   "), Err(Errno::STALE));
    let text = String::from_utf8(guest.read_all(log).unwrap()).unwrap();
    assert!(!text.contains("hunter"), "{text}");
}

#[test]
fn volumes() {
    let mut fixture = Fixture::new(&[
        ("../a/.env", ENV),
        ("../b/.env", ENV),
        ("../.docker/config.json", r#"{"auth": "hunter44"}"#),
        ("../outside/.env", ENV),
    ]);
    let sources = [
        ("a", false),
        ("b", true),
        (".docker", true),
        ("outside/.env", false),
    ];
    for (source, readonly) in sources {
        let source = fixture.path(&format!("../{source}"));
        let target = source.clone();
        fixture.spec.volumes.push(Volume {
            source,
            target,
            readonly,
        });
    }
    let mut guest = fixture.start();
    for share in ["volume0", "volume1", "volume2"] {
        guest.switch_to(share);
        assert_eq!(guest.snapshot().len(), 1);
        assert_no_secret(&guest);
    }
    guest.switch_to("volume3");
    let text = guest.read("").unwrap();
    assert!(text.contains("PORT") && !text.contains("hunter"), "{text}");
    assert_eq!(guest.open("", OFlags::RDWR).err(), Some(Errno::ROFS));
}

#[test]
fn values_follow_the_host() {
    let fixture = Fixture::new(&[("a/b/c/d/e/f/.env", ENV)]);
    let guest = fixture.start();
    let files = guest.host.masked_files();
    let first = files.search("API_KEY").remove(0);
    assert_eq!(first.value, "hunter22hunter22");
    assert!(
        guest
            .read("a/b/c/d/e/f/.env")
            .unwrap()
            .contains(&first.placeholder)
    );

    fixture.put("a/b/c/d/e/f/.env", "API_KEY=hunter-rotated\n");
    assert_eq!(files.current("API_KEY").len(), 2);
    let header = format!("Bearer {}", first.placeholder);
    assert_eq!(files.in_text(&header)[0].value, "hunter-rotated");
}
