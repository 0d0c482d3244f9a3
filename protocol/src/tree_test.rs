use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::*;

const FILE: Node = Node::File {
    mode: 0o644,
    length: 0,
};
const DIRECTORY: Node = Node::Directory { mode: 0o755 };

/// Receives the stream `wire` as `copy` in the directory `root`.
fn receive_in(root: &Path, mut wire: impl Read) -> io::Result<()> {
    receive(
        &mut wire,
        File::open(root).unwrap().as_fd(),
        "copy".as_ref(),
        None,
    )
}

/// Returns the encoding of one directory entry.
fn entry(name: &str, node: &Node) -> Vec<u8> {
    let name = frame::encode(&Some(OsString::from(name))).unwrap();
    [name, frame::encode(node).unwrap()].concat()
}

/// Symlinks and modes are copied, but not the set-id bits.
#[test]
fn tree_round_trip() {
    let root = tempfile::tempdir().unwrap();
    let source = root.path().join("source");
    let copy = root.path().join("copy");
    fs::create_dir_all(source.join("bin")).unwrap();
    fs::write(source.join("bin/tool"), "text").unwrap();
    fs::set_permissions(source.join("bin/tool"), Permissions::from_mode(0o4700)).unwrap();
    symlink("/nowhere", source.join("link")).unwrap();

    let mut wire = Vec::new();
    send(
        File::open(&root).unwrap().as_fd(),
        "source".as_ref(),
        &mut wire,
    )
    .unwrap();
    receive_in(root.path(), wire.as_slice()).unwrap();
    assert_eq!(fs::read(copy.join("bin/tool")).unwrap(), b"text");
    assert_eq!(
        fs::metadata(copy.join("bin/tool")).unwrap().mode() & 0o7777,
        0o700
    );
    assert_eq!(
        fs::read_link(copy.join("link")).unwrap(),
        Path::new("/nowhere")
    );
}

/// A stream that tries to write outside its tree fails, and leaves nothing behind.
#[test]
fn path_traversal_is_refused() {
    let link = |target: &str| Node::Link {
        target: target.into(),
    };
    for entries in [
        vec![entry("../escaped", &FILE)],
        vec![entry("..", &DIRECTORY), entry("escaped", &FILE)],
        vec![entry("up", &link("..")), entry("up/escaped", &FILE)],
        vec![
            entry("up", &link("..")),
            entry("up", &DIRECTORY),
            entry("escaped", &FILE),
        ],
        vec![entry("out", &link("../escaped")), entry("out", &FILE)],
    ] {
        let root = tempfile::tempdir().unwrap();
        let wire = [frame::encode(&DIRECTORY).unwrap(), entries.concat()].concat();
        assert!(receive_in(root.path(), wire.as_slice()).is_err());
        assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
    }
}

/// The guest replaces the new directory with a symlink while the copy is in progress.
#[test]
fn swapped_symlink_is_not_followed() {
    /// An empty reader. When read, it replaces the entry in `share` with a symlink to `outside`.
    struct Swap<'a> {
        share: &'a Path,
        outside: &'a Path,
    }
    impl Read for Swap<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            let temporary = fs::read_dir(self.share)?.next().unwrap()?.path();
            fs::rename(&temporary, self.share.join("moved"))?;
            symlink(self.outside, temporary)?;
            Ok(0)
        }
    }

    let share = tempfile::tempdir().unwrap();
    let outside = tempfile::tempdir().unwrap();
    let start = frame::encode(&DIRECTORY).unwrap();
    let rest = entry("planted", &FILE);
    let wire = start
        .as_slice()
        .chain(Swap {
            share: share.path(),
            outside: outside.path(),
        })
        .chain(rest.as_slice());
    assert!(receive_in(share.path(), wire).is_err());
    assert!(share.path().join("moved/planted").exists());
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
}

#[test]
fn endless_nesting_is_refused() {
    let wire = [
        frame::encode(&DIRECTORY).unwrap(),
        entry("d", &DIRECTORY).repeat(1000),
    ]
    .concat();
    let error = receive_in(tempfile::tempdir().unwrap().path(), wire.as_slice()).unwrap_err();
    assert!(error.to_string().contains("128 deep"), "{error}");
}

/// The size in the node is enough to refuse the tree, before any data is read.
#[test]
fn oversized_tree_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let length = MAX_TREE.bytes + 1;
    let wire = frame::encode(&Node::File {
        mode: 0o644,
        length,
    })
    .unwrap();
    let error = receive_in(root.path(), wire.as_slice()).unwrap_err();
    assert!(error.to_string().contains("128 GiB"), "{error}");
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);

    let mut quota = Quota {
        entries: 1,
        ..MAX_TREE
    };
    assert!(quota.charge(&DIRECTORY).is_ok());
    assert!(quota.charge(&FILE).is_err());
}
