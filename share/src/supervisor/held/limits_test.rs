//! Tests of the limits that keep cheap guest operations from being expensive for the host.

use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::testing::{Fixture, Guest};

/// Creates a sparse file with a length of `bytes`.
fn create_sparse(guest: &Guest, path: &str, bytes: u64) {
    let file = guest.create(path, OFlags::EXCL, 0o644).unwrap();
    guest.write_at(file, bytes - 3, "end").unwrap();
    guest.close(file);
}

/// Listing fails, but the changes can still be discarded by path.
#[test]
fn too_many_bytes_to_scan() {
    let fixture = Fixture::new(&[]);
    let guest = fixture.start();
    guest.put(".envrc", "work");
    guest.put("Makefile", "shared");
    guest.mkdir(".zed").unwrap();
    (0..257).for_each(|number| create_sparse(&guest, &format!(".zed/{number}"), 256 << 20));
    let summary = fixture.held().summary().unwrap();
    assert_eq!(
        summary.would_run,
        ["Makefile"].map(std::path::PathBuf::from)
    );
    let error = format!("{:?}", summary.unlisted);
    assert!(error.contains("64 GiB"), "{error}");
    assert_eq!(
        fixture.held().discard(&[".zed".into()]).unwrap().count,
        None
    );
    assert_eq!(fixture.changes(), ["added .envrc"]);
}

/// Holes survive both the copy into the store and `apply`.
#[test]
fn sparse_file_stays_sparse() {
    let fixture = Fixture::new(&[]).rule(belljar_policy::paths::Disposition::Hold, "held");
    let guest = fixture.start();
    create_sparse(&guest, "shared", 1 << 30);
    guest.rename("shared", "held").unwrap();
    fixture.apply(&[]).unwrap();
    let applied = fixture.path("held").metadata().unwrap();
    assert_eq!(applied.len(), 1 << 30);
    assert!(
        (1..2048).contains(&applied.blocks()),
        "{}",
        applied.blocks()
    );
}

/// A rename cannot exceed the limit either.
#[test]
fn path_depth_limit() {
    let fixture = Fixture::new(&[]).review();
    let guest = fixture.start();
    let nested = |depth| vec!["d"; depth].join("/");
    (1..=128).for_each(|depth| guest.mkdir(nested(depth)).unwrap());
    assert_eq!(guest.mkdir(nested(129)), Err(Errno::NAMETOOLONG));
    guest.mkdir("top").unwrap();
    assert_eq!(guest.rename("d", "top/d"), Err(Errno::NAMETOOLONG));
}

#[test]
fn hard_link_limit() {
    let fixture = Fixture::new(&[("file", "")]);
    (2..4096).for_each(|number| {
        std::fs::hard_link(fixture.path("file"), fixture.path(&number.to_string())).unwrap()
    });
    let guest = fixture.start();
    for number in 2..4096 {
        guest.node(number.to_string()).unwrap();
    }
    guest.link("file", "last").unwrap();
    assert_eq!(guest.link("file", "too-many"), Err(Errno::MLINK));
}

/// Listing fails, but the refs can still be discarded.
#[test]
fn moved_ref_limit() {
    let fixture = Fixture::new(&[]).committed().review();
    let line = |number| format!("{} refs/tags/{number}\n", "1".repeat(40));
    fixture.start().put(
        ".git/packed-refs",
        String::from_iter((0..=10_000).map(line)),
    );
    let error = format!("{:?}", fixture.held().pending().unwrap_err());
    assert!(error.contains("10000 refs"), "{error}");
    fixture.held().discard(&[]).unwrap();
    assert!(fixture.held().pending().unwrap().is_empty());
}
