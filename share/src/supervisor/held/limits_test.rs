//! What costs a guest nothing must not cost the host much.

use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::testing::{Guest, Site};

fn hollow(guest: &Guest, path: &str, bytes: u64) {
    let file = guest.create(path, OFlags::EXCL, 0o644).unwrap();
    guest.write_at(file, bytes - 3, "end").unwrap();
    guest.close(file);
}

#[test]
fn too_much_to_compare_is_refused_and_can_be_discarded_by_path() {
    let site = Site::new(&[]);
    let guest = site.start();
    guest.put(".envrc", "work");
    guest.put("Makefile", "shared");
    guest.mkdir(".zed").unwrap();
    (0..257).for_each(|number| hollow(&guest, &format!(".zed/{number}"), 256 << 20));
    let summary = site.held().summary().unwrap();
    assert_eq!(
        summary.would_run,
        ["Makefile"].map(std::path::PathBuf::from)
    );
    let error = format!("{:?}", summary.unlisted);
    assert!(error.contains("64 GiB"), "{error}");
    assert_eq!(site.held().discard(&[".zed".into()]).unwrap(), None);
    assert_eq!(site.changes(), ["added .envrc"]);
}

#[test]
fn a_sparse_file_stays_sparse_on_its_way_into_the_hold_and_out() {
    let site = Site::new(&[]).rule(belljar_policy::paths::Disposition::Hold, "held");
    let guest = site.start();
    hollow(&guest, "shared", 1 << 30);
    guest.rename("shared", "held").unwrap();
    site.apply(&[]).unwrap();
    let landed = site.path("held").metadata().unwrap();
    assert_eq!(landed.len(), 1 << 30);
    assert!((1..2048).contains(&landed.blocks()), "{}", landed.blocks());
}

#[test]
fn directories_nest_to_the_limit_and_no_rename_goes_past_it() {
    let site = Site::new(&[]).review();
    let guest = site.start();
    let nested = |depth| vec!["d"; depth].join("/");
    (1..=128).for_each(|depth| guest.mkdir(nested(depth)).unwrap());
    assert_eq!(guest.mkdir(nested(129)), Err(Errno::NAMETOOLONG));
    guest.mkdir("top").unwrap();
    assert_eq!(guest.rename("d", "top/d"), Err(Errno::NAMETOOLONG));
}

#[test]
fn a_file_gets_no_more_links_than_the_limit() {
    let site = Site::new(&[("file", "")]);
    (2..4096).for_each(|number| {
        std::fs::hard_link(site.path("file"), site.path(&number.to_string())).unwrap()
    });
    let guest = site.start();
    (2..4096).for_each(|number| _ = guest.node(number.to_string()).unwrap());
    guest.link("file", "last").unwrap();
    assert_eq!(guest.link("file", "too-many"), Err(Errno::MLINK));
}

#[test]
fn too_many_moved_refs_are_refused_and_can_be_discarded() {
    let site = Site::new(&[]).committed().review();
    let line = |number| format!("{} refs/tags/{number}\n", "1".repeat(40));
    site.start().put(
        ".git/packed-refs",
        String::from_iter((0..=10_000).map(line)),
    );
    let error = format!("{:?}", site.held().pending().unwrap_err());
    assert!(error.contains("10000 refs"), "{error}");
    site.held().discard(&[]).unwrap();
    assert!(site.held().pending().unwrap().is_empty());
}
