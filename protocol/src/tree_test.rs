use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::*;

const FILE: Node = Node::File {
    mode: 0o644,
    length: 0,
};
const DIRECTORY: Node = Node::Directory { mode: 0o755 };

fn receive_in(root: &Path, mut wire: impl Read) -> io::Result<()> {
    receive(
        &mut wire,
        File::open(root).unwrap().as_fd(),
        "copy".as_ref(),
        None,
    )
}

fn entry(name: &str, node: &Node) -> Vec<u8> {
    frame::encode(&Some(OsString::from(name)))
        .into_iter()
        .chain(frame::encode(node))
        .flatten()
        .collect()
}

#[test]
fn a_tree_arrives_with_its_links_and_modes_but_no_set_id_bit() {
    let root = tempfile::tempdir().unwrap();
    let (source, copy) = (root.path().join("source"), root.path().join("copy"));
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

#[test]
fn no_stream_writes_outside_its_tree_and_a_bad_one_leaves_nothing() {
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

#[test]
fn a_directory_that_is_swapped_for_a_link_meanwhile_is_not_followed() {
    /// Stands between two parts of the stream, as a guest that pauses there would.
    struct Swap<'a>(&'a Path, &'a Path);
    impl Read for Swap<'_> {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            let staged = fs::read_dir(self.0)?.next().unwrap()?.path();
            fs::rename(&staged, self.0.join("moved"))
                .and_then(|()| symlink(self.1, staged))
                .map(|()| 0)
        }
    }
    let (share, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (start, rest) = (frame::encode(&DIRECTORY).unwrap(), entry("planted", &FILE));
    let wire = start
        .as_slice()
        .chain(Swap(share.path(), outside.path()))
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

#[test]
fn a_tree_past_the_limits_is_refused_before_its_data_is_read() {
    let (root, length) = (tempfile::tempdir().unwrap(), MOST.bytes + 1);
    let wire = frame::encode(&Node::File {
        mode: 0o644,
        length,
    })
    .unwrap();
    let error = receive_in(root.path(), wire.as_slice()).unwrap_err();
    assert!(error.to_string().contains("128 GiB"), "{error}");
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);

    let mut room = Room { entries: 1, ..MOST };
    assert!(room.take(&DIRECTORY).is_ok() && room.take(&FILE).is_err());
}
