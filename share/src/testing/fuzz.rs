//! A fuzzing harness for the FUSE server.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use arbitrary::{Result, Unstructured};
use belljar_policy::paths::Disposition;
use belljar_protocol::replay::Role;

use super::{Fixture, Item, Snapshot, snapshot};
use crate::UndoOptions;
use crate::jailed::fuse::wire::{self, op};

const SECRET: &str = "made-up secret";
const FILES: [(&str, &str); 10] = [
    ("a", "x"),
    ("d/b", "x"),
    ("d/key", SECRET),
    (".envrc", "safe"),
    (".git/HEAD", "ref: refs/heads/main\n"),
    (".git/hooks/pre-commit", "safe"),
    ("vendor/b", "safe"),
    ("out@", "../outside"),
    ("canary@", "../outside/canary"),
    ("../outside/canary", SECRET),
];
const NAMES: [&str; 17] = [
    "a",
    "b",
    "d",
    "e",
    "key",
    ".envrc",
    ".git",
    "hooks",
    "pre-commit",
    "vendor",
    "out",
    "canary",
    "node_modules",
    "..",
    ".",
    "",
    "../outside/canary",
];
/// The fields of each request: `n` is a node id, `q` a 64-bit number, `w` a 32-bit number, `s` a
/// string and `d` file data.
const LAYOUTS: [(u32, &str); 31] = [
    (op::LOOKUP, "s"),
    (op::FORGET, "q"),
    (op::GETATTR, ""),
    (op::SETATTR, "wwqqqqqqwwwwwwww"),
    (op::READLINK, ""),
    (op::SYMLINK, "ss"),
    (op::MKNOD, "wwwws"),
    (op::MKDIR, "wws"),
    (op::UNLINK, "s"),
    (op::RMDIR, "s"),
    (op::RENAME, "nss"),
    (op::RENAME2, "nwwss"),
    (op::LINK, "ns"),
    (op::OPEN, "ww"),
    (op::CREATE, "wwwws"),
    (op::READ, "qqwwqww"),
    (op::WRITE, "qqwwqwwd"),
    (op::RELEASE, "qwwq"),
    (op::OPENDIR, "ww"),
    (op::READDIR, "qqwwqww"),
    (op::READDIRPLUS, "qqwwqww"),
    (op::RELEASEDIR, "qwwq"),
    (op::BATCH_FORGET, "wwnqnq"),
    (op::FALLOCATE, "qqqww"),
    (op::LSEEK, "qqww"),
    (op::COPY_FILE_RANGE, "qqnqqqq"),
    (op::STATFS, ""),
    (op::FLUSH, "qqq"),
    (op::GETLK, "qqqqwwww"),
    (op::SETLK, "qqqqwwww"),
    (op::SETLKW, "qqqqwwww"),
];

/// Sends arbitrary requests. Checks that no reply contains a secret, that the host gets no change
/// that a rule forbids, and that `undo` takes back the rest.
pub fn fuse(input: &mut Unstructured<'_>) -> Result<()> {
    let fixture = Fixture::new(&FILES).rule(Disposition::Hide, "key");
    let fixture = fixture.rule(Disposition::Readonly, "/vendor/");
    let before = guarded_files(&fixture);
    let first = fixture.snapshot();
    let mut guest = fixture.start();
    // A journal with only its first checkpoint would be removed at the end.
    fixture.journal().checkpoint(None).unwrap();
    for path in [
        "a",
        "d/b",
        ".envrc",
        ".git/hooks/pre-commit",
        "vendor/b",
        "out",
        "canary",
    ] {
        guest.node(path).unwrap();
    }
    while let Ok((opcode, node, body)) = arbitrary_request(input) {
        // About one request in six is part of a replay.
        guest.group = Some(Role::Create.group() + 31 - input.int_in_range(0..=31)?);
        let reply = guest.call(opcode, node, &[&body]).unwrap_or_default();
        assert!(
            !reply
                .windows(SECRET.len())
                .any(|part| part == SECRET.as_bytes())
        );
    }
    drop(guest);
    restore_access(&fixture.path("../"));
    assert_eq!(guarded_files(&fixture), before);
    fixture.held().pending().unwrap();

    // To `undo`, the modes that were just restored are the user's changes.
    let options = UndoOptions {
        to: Some("0".into()),
        force: true,
        ..UndoOptions::default()
    };
    fixture.journal().undo(&options, &mut |_, _| {}).unwrap();
    assert_eq!(fixture.snapshot(), first);
    assert!(fixture.held().pending().unwrap().is_empty());
    Ok(())
}

/// Generates the opcode, node id and arguments of one request. A few are deliberately malformed.
fn arbitrary_request(input: &mut Unstructured<'_>) -> Result<(u32, u64, Vec<u8>)> {
    let &(opcode, layout) = input.choose(&LAYOUTS)?;
    let node = |input: &mut Unstructured<'_>| input.int_in_range(wire::ROOT - 1..=19);
    let target = node(input)?;
    let mut body = Vec::new();
    for field in layout.bytes() {
        // Numbers are small or invalid, because a large valid size would fill the disk.
        let number = |input: &mut Unstructured<'_>| match input.int_in_range(0..=7)? {
            0..=2 => Ok(0),
            3 | 4 => input.int_in_range(1..=8),
            5 | 6 => input.int_in_range(0..=0xffff),
            _ => input.choose(&[u64::MAX, 1 << 63]).copied(),
        };
        match field {
            b'n' => body.extend(node(input)?.to_le_bytes()),
            b'q' => body.extend(number(input)?.to_le_bytes()),
            b'w' => body.extend(&number(input)?.to_le_bytes()[..4]),
            b's' => body.extend(input.choose(&NAMES)?.bytes().chain([0])),
            _ => body.extend(b"exec bad"),
        }
    }
    // In three of 256 cases, cut the arguments short, make them random, or change the opcode.
    match input.bytes(1)? {
        [255] => body.truncate(input.choose_index(body.len() + 1)?),
        [254] if !layout.contains('q') => body = input.arbitrary()?,
        [253] => return Ok((input.int_in_range(18..=42)?, target, body)),
        _ => {}
    }
    Ok((opcode, target, body))
}

/// Returns snapshots of the files that must not change: the hidden, read-only and held files, and
/// those outside the workspace.
fn guarded_files(fixture: &Fixture) -> [Snapshot; 2] {
    let mut inside = fixture.snapshot();
    inside.retain(|path, item| {
        let has_hooks = path.to_string_lossy().contains(".git/hooks/") && *item != Item::Dir;
        has_hooks || path.starts_with("vendor") || path.ends_with("key") || path.ends_with(".envrc")
    });
    [inside, snapshot(&fixture.path("../outside"))]
}

/// Makes everything beneath `path` readable and removable again. Also checks that no file has a
/// set-id bit.
fn restore_access(path: &Path) {
    let meta = path.symlink_metadata().unwrap();
    assert!(meta.is_dir() || meta.mode() & 0o6000 == 0, "{path:?}");
    let needed = if meta.is_dir() { 0o700 } else { 0o400 };
    if !meta.is_symlink() {
        fs::set_permissions(path, fs::Permissions::from_mode(meta.mode() | needed)).unwrap();
    }
    if meta.is_dir() {
        fs::read_dir(path)
            .unwrap()
            .for_each(|entry| restore_access(&entry.unwrap().path()));
    }
}
