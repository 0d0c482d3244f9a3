#![allow(clippy::unwrap_used)]

use super::*;

#[test]
fn a_tree_arrives_with_its_links_and_modes_but_no_set_id_bit() {
    let root = tempfile::tempdir().unwrap();
    let (source, copy) = (root.path().join("source"), root.path().join("copy"));
    fs::create_dir_all(source.join("bin")).unwrap();
    fs::write(source.join("bin/tool"), "text").unwrap();
    fs::set_permissions(source.join("bin/tool"), Permissions::from_mode(0o4700)).unwrap();
    symlink("/nowhere", source.join("link")).unwrap();

    let mut wire = Vec::new();
    send(&source, &mut wire).unwrap();
    receive(&mut wire.as_slice(), &copy, &|_| Ok(())).unwrap();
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
fn no_stream_writes_outside_its_tree() {
    let file = || Node::File {
        mode: 0o644,
        length: 0,
    };
    let directory = || Node::Directory { mode: 0o755 };
    let link = |target: &str| Node::Link {
        target: target.into(),
    };
    for entries in [
        vec![("../escaped", file())],
        vec![("..", directory()), ("escaped", file())],
        vec![("up", link("..")), ("up/escaped", file())],
        vec![("up", link("..")), ("up", directory()), ("escaped", file())],
        vec![("out", link("../escaped")), ("out", file())],
    ] {
        let root = tempfile::tempdir().unwrap();
        let mut wire = frame::encode(&directory()).unwrap();
        for (name, node) in &entries {
            put(&mut wire, &Some(OsString::from(name)))
                .and_then(|()| put(&mut wire, node))
                .unwrap();
        }
        assert!(receive(&mut wire.as_slice(), &root.path().join("copy"), &|_| Ok(())).is_err());
        assert!(!root.path().join("escaped").exists());
    }
}

#[test]
fn endless_nesting_is_refused() {
    let level = [
        frame::encode(&Node::Directory { mode: 0 }).unwrap(),
        frame::encode(&Some(OsString::from("d"))).unwrap(),
    ];
    let root = tempfile::tempdir().unwrap();
    let error = receive(
        &mut level.concat().repeat(1000).as_slice(),
        &root.path().join("d"),
        &|_| Ok(()),
    )
    .unwrap_err();
    assert!(error.to_string().contains("256 deep"), "{error}");
}
