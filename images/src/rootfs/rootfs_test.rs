//! Layers go in, and what `erofs-utils` reads back from the image is compared.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::EntryType;
use tempfile::TempDir;

use super::Builder;
use crate::fixtures::Layer;
use crate::host::Tool;
use crate::{Result, cache};

fn layer() -> Layer {
    Layer::default()
}

/// Every file under `root`, as `path=content`, `path/` or `path->target`.
pub(crate) fn describe_tree(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    let mut pending = cache::list(root).unwrap();
    while let Some(path) = pending.pop() {
        let name = path
            .strip_prefix(root)
            .unwrap()
            .as_os_str()
            .as_bytes()
            .escape_ascii();
        lines.push(if let Ok(target) = path.read_link() {
            format!("{name}->{}", target.display())
        } else if path.is_dir() {
            pending.extend(cache::list(&path).unwrap());
            format!("{name}/")
        } else {
            format!("{name}={}", fs::read(&path).unwrap().escape_ascii())
        });
    }
    lines.sort();
    lines
}

/// Checks an image with `fsck.erofs`, and describes what that finds in it.
pub(crate) fn contents(erofs: &Path) -> Vec<String> {
    let dir = TempDir::new().unwrap();
    let root = dir.path().join("root");
    Tool::new("fsck.erofs")
        .arg(format!("--extract={}", root.display()))
        .arg(erofs)
        .run()
        .unwrap();
    describe_tree(&root)
}

#[derive(Debug)]
struct Built(TempDir);

impl Built {
    fn from_tars(tars: impl IntoIterator<Item = Vec<u8>>) -> Result<Self> {
        let built = Self(TempDir::new().unwrap());
        let mut builder = Builder::create(&built.path())?;
        tars.into_iter()
            .try_for_each(|tar| builder.add_layer(tar.as_slice(), "the layer"))?;
        builder.finish().map(|()| built)
    }

    fn new(layers: impl IntoIterator<Item = Layer>) -> Self {
        Self::from_tars(layers.into_iter().map(Layer::tar)).unwrap()
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("image")
    }

    /// The words that `dump.erofs` has for an inode.
    fn inode(&self, path: &str) -> String {
        let text = Tool::new("dump.erofs")
            .arg(format!("--path={path}"))
            .arg(self.path())
            .run()
            .unwrap();
        text.lines()
            .skip(1)
            .flat_map(str::split_whitespace)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

#[track_caller]
fn check<const N: usize>(layers: [Layer; N], expected: &[&str]) {
    assert_eq!(contents(&Built::new(layers).path()), expected);
}

#[track_caller]
fn check_refused(tar: Vec<u8>, expected: &str) {
    let error = Built::from_tars([tar]).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn later_layers_replace_files_and_merge_directories() {
    let lower = layer()
        .dir("./")
        .file("./d/a", "1")
        .file("/d/b", "1")
        .file("f", "1")
        .file("g/x", "1");
    let upper = layer()
        .dir("d/")
        .file("d//a", "2")
        .file("f/y", "2")
        .file("g", "2");
    check(
        [lower, upper],
        &["d/", "d/a=2", "d/b=1", "f/", "f/y=2", "g=2"],
    );
}

#[test]
fn whiteouts_remove_files_and_trees() {
    let lower = layer().file("a", "1").file("b", "1").file("d/e/f", "1");
    let upper = layer()
        .file(".wh.a", "")
        .file(".wh.d", "")
        .file("gone/.wh.x", "")
        .file(".wh..wh.plnk/1.2", "x");
    check([lower, upper, layer().dir("d")], &["b=1", "d/"]);
}

#[test]
fn an_opaque_directory_hides_only_earlier_layers_wherever_its_marker_stands() {
    let lower = || {
        layer()
            .file("d/old", "1")
            .file("d/sub/old", "1")
            .file("other", "1")
    };
    let expected = ["d/", "d/new=2", "d/sub/", "d/sub/new=2", "other=1"];
    let new = |layer: Layer| layer.file("d/new", "2").file("d/sub/new", "2");
    check(
        [lower(), new(layer().file("d/.wh..wh..opq", ""))],
        &expected,
    );
    check(
        [lower(), new(layer()).file("d/.wh..wh..opq", "")],
        &expected,
    );
}

#[test]
fn a_whiteout_spares_its_own_layer() {
    let lower = layer().file("a", "1").file("d/old", "1");
    let upper = layer()
        .file("a", "2")
        .file(".wh.a", "")
        .file("d/new", "2")
        .file(".wh.d", "");
    check([lower, upper], &["a=2", "d/", "d/new=2"]);
}

#[test]
fn entries_beneath_a_symlink_land_at_its_target() {
    let lower = layer()
        .file("usr/lib/old", "1")
        .symlink("lib", "usr/lib")
        .symlink("usr/up", "../lib");
    let upper = layer()
        .file("lib/a", "2")
        .file("usr/up/b", "2")
        .file("lib/.wh.old", "");
    check(
        [lower, upper],
        &[
            "lib->usr/lib",
            "usr/",
            "usr/lib/",
            "usr/lib/a=2",
            "usr/lib/b=2",
            "usr/up->../lib",
        ],
    );
}

#[test]
fn a_symlink_to_a_host_path_stays_inside_the_image() {
    let outside = TempDir::new().unwrap();
    let path = outside.path().to_str().unwrap();
    let links = layer()
        .symlink("absolute", path)
        .symlink("relative", &format!("../../../../..{path}"));
    let found =
        contents(&Built::new([links.file("absolute/a", "x").file("relative/b", "x")]).path());
    assert!(describe_tree(outside.path()).is_empty());
    assert!(
        ["a", "b"]
            .iter()
            .all(|name| found.contains(&format!("{}/{name}=x", &path[1..]))),
        "{found:?}"
    );
}

#[test]
fn a_file_replaces_a_symlink_and_does_not_follow_it() {
    check(
        [
            layer().file("t", "1").symlink("l", "t"),
            layer().file("l", "2"),
        ],
        &["l=2", "t=1"],
    );
}

#[test]
fn hard_links_share_an_inode_and_outlive_their_first_name() {
    let lower = layer()
        .file("a", "1")
        .hard_link("d/b", "./a")
        .hard_link("gone", "a");
    let built = Built::new([
        lower,
        layer()
            .hard_link("c", "d/b")
            .file("a", "2")
            .file(".wh.gone", ""),
    ]);
    assert_eq!(contents(&built.path()), ["a=2", "c=1", "d/", "d/b=1"]);
    assert_eq!(built.inode("/c"), built.inode("/d/b"));
    assert!(
        built.inode("/c").contains("Links: 2 "),
        "{}",
        built.inode("/c")
    );
    assert!(
        built.inode("/").contains("Links: 3 "),
        "{}",
        built.inode("/")
    );
}

#[test]
fn owners_modes_and_devices_are_kept() {
    let large = layer()
        .pax(&[("uid", b"4000000000")])
        .with(0o640, 0, 70_000)
        .file("large", "");
    let built = Built::new([large.with(0o6755, 12, 34).file("set-id", "x").entry(
        EntryType::Char,
        "tty",
        "",
        b"",
    )]);
    Tool::new("fsck.erofs").arg(built.path()).run().unwrap();
    for (path, expected) in [
        ("/large", "Uid: 4000000000 Gid: 70000"),
        ("/set-id", "Uid: 12 Gid: 34"),
        ("/tty", "char dev"),
    ] {
        assert!(
            built.inode(path).contains(expected),
            "{}",
            built.inode(path)
        );
    }
}

#[test]
fn attributes_with_any_bytes_are_kept_and_the_overlay_s_are_dropped() {
    let records: [(&str, &[u8]); 3] = [
        ("SCHILY.xattr.user.k", b"a\n\0=b"),
        ("SCHILY.xattr.trusted.overlay.redirect", b"/etc"),
        ("SCHILY.xattr.com.apple.provenance", b"x"),
    ];
    let built = Built::new([layer().pax(&records).file("f", "1")]);
    // The header, one entry, and its name and value padded to eight bytes.
    assert!(
        built.inode("/f").contains("Xattr size: 24 "),
        "{}",
        built.inode("/f")
    );
    assert!(
        fs::read(built.path())
            .unwrap()
            .windows(6)
            .any(|bytes| bytes == b"ka\n\0=b")
    );
}

#[test]
fn deleted_content_is_not_left_in_the_image() {
    let built = Built::new([
        layer().file("key", "canary".repeat(2000)),
        layer().file(".wh.key", ""),
    ]);
    assert!(
        !fs::read(built.path())
            .unwrap()
            .windows(6)
            .any(|bytes| bytes == b"canary")
    );
}

/// Sizes straddle every boundary: of a block, of a directory block, and of room behind an inode.
#[test]
fn a_random_tree_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut expected = BTreeMap::new();
    let mut tar = layer();
    for dir in 0..40 {
        expected.insert(format!("{dir}"), "/".to_owned());
        tar = tar
            .pax(&[("SCHILY.xattr.user.pad", &vec![1; rng.usize(..5000)])])
            .dir(&dir.to_string());
        for number in 0..rng.usize(..90) {
            let name = format!(
                "{dir}/{}{number}{}",
                rng.choice(["!", "-", ".", "a", "~"]).unwrap(),
                "n".repeat(rng.usize(..250))
            );
            let length = rng.usize(..3) * 4096 + rng.choice([0, 1, 100, 4095]).unwrap();
            let text: String = (0..length).map(|_| rng.alphanumeric()).collect();
            if rng.u8(..4) == 0 {
                let target = "t".repeat(rng.usize(1..4096));
                tar = tar.symlink(&name, &target);
                expected.insert(name, format!("->{target}"));
            } else {
                tar = tar.file(&name, &text);
                expected.insert(name, format!("={text}"));
            }
        }
    }
    let mut expected: Vec<_> = expected
        .iter()
        .map(|(name, rest)| format!("{name}{rest}"))
        .collect();
    expected.sort();
    assert!(contents(&Built::new([tar]).path()) == expected);
}

#[test]
fn every_format_of_gnu_tar_gives_the_same_tree() {
    let source = TempDir::new().unwrap();
    let deep = source.path().join("d".repeat(120));
    fs::create_dir(&deep).unwrap();
    fs::write(
        deep.join(std::ffi::OsStr::from_bytes(b"new\nline \xff")),
        "x",
    )
    .unwrap();
    std::os::unix::fs::symlink("t".repeat(150), source.path().join("link")).unwrap();
    let sparse = File::create(source.path().join("sparse")).unwrap();
    (1..40).for_each(|island| sparse.write_all_at(b"data", island * 20_000).unwrap());
    sparse.set_len(900_000).unwrap();

    let out = TempDir::new().unwrap();
    for format in ["--format=gnu", "--format=oldgnu", "--format=posix"] {
        let tar = out.path().join("tar");
        Tool::new("tar")
            .args([format, "--sparse", "-cf"])
            .arg(&tar)
            .arg(".")
            .in_dir(source.path())
            .run()
            .unwrap();
        let built = Built::from_tars([fs::read(tar).unwrap()]).unwrap();
        assert!(
            contents(&built.path()) == describe_tree(source.path()),
            "{format}"
        );
    }
}

#[test]
fn zeros_take_no_space() {
    let built = Built::new([layer().file("zeros", vec![0; 8 << 20])]);
    assert!(built.path().metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn a_tar_without_its_end_marker_or_last_padding_is_whole() {
    let mut tar = layer().file("a", "123").tar();
    tar.truncate(515);
    assert_eq!(
        contents(&Built::from_tars([tar]).unwrap().path()),
        ["a=123"]
    );
}

#[test]
fn senseless_entries_are_refused_by_name() {
    check_refused(
        layer().file("a/../../x", "").tar(),
        "\"a/../../x\" is damaged: it leads out of the image",
    );
    check_refused(
        layer().hard_link("l", "../etc/passwd").tar(),
        "leads out of the image",
    );
    check_refused(
        layer().hard_link("\x1b[2J", "none").tar(),
        "\"\\x1b[2J\" is damaged: it is a hard link",
    );
    check_refused(
        layer().dir("d").hard_link("d/l", "d").tar(),
        "not a file in the image",
    );
    check_refused(
        layer().file("f", "").file("f/x", "").tar(),
        "its parent is not a directory",
    );
    check_refused(layer().symlink(".", "x").tar(), "it is not a directory");
    check_refused(layer().symlink("l", "").tar(), "its target is not a path");
    check_refused(
        layer().pax(&[("path", b"a\0b")]).file("x", "").tar(),
        "holds a NUL",
    );
    check_refused(
        layer().entry(EntryType::new(b'M'), "x", "", b"").tar(),
        "unknown type 'M'",
    );
}

#[test]
fn damaged_tars_are_refused() {
    let good = layer().file("a", [1; 2000]).file("b", "2").tar();
    check_refused(good[..1000].to_vec(), "ends in the middle");
    check_refused(good[..2600].to_vec(), "ends in the middle");
    check_refused(b"<html>Not found</html>".to_vec(), "not a tar file");
    let mut flipped = good;
    flipped[2560] ^= 1;
    check_refused(flipped, "a tar header is corrupt");
    check_refused(
        layer()
            .entry(EntryType::XHeader, "x", "", b"99 a=b\n")
            .file("f", "")
            .tar(),
        "PAX record is corrupt",
    );
    let map = [b"1\n90\n20\n".as_slice(), &[0; 504], &[1; 20]].concat();
    check_refused(
        layer()
            .pax(&[("GNU.sparse.realsize", b"100")])
            .file("f", map)
            .tar(),
        "map does not fit",
    );
}

#[test]
fn what_exceeds_a_limit_is_refused() {
    check_refused(
        layer().file(&("a/".repeat(2048) + "f"), "").tar(),
        "4095 bytes in a path",
    );
    check_refused(
        layer().file(&"n".repeat(256), "").tar(),
        "255 bytes in a file name",
    );
    check_refused(
        layer()
            .symlink("a", "b")
            .symlink("b", "a")
            .file("a/x", "")
            .tar(),
        "40 symbolic links",
    );
    check_refused(
        layer()
            .pax(&[("comment", &vec![b'x'; 1 << 20])])
            .file("f", "")
            .tar(),
        "headers for one entry",
    );
    check_refused(
        layer()
            .pax(&[("SCHILY.xattr.user.a", &[0; 70_000])])
            .file("f", "")
            .tar(),
        "extended attributes",
    );
    check_refused(
        layer()
            .pax(&[("size", b"999999999999999")])
            .file("f", "")
            .tar(),
        "bytes of files",
    );
}

#[test]
fn a_small_layer_cannot_imply_directories_without_bound() {
    let deep = (0..600).fold(layer(), |layer, top| {
        layer.file(&format!("{top}/{}f", "a/".repeat(2000)), "")
    });
    check_refused(deep.tar(), "memory for its directory tree");
}

#[test]
fn a_mutated_layer_gives_an_error_or_a_sound_image() {
    let mut rng = fastrand::Rng::with_seed(11);
    let seed = layer()
        .dir("d")
        .symlink("l", "d")
        .pax(&[("SCHILY.xattr.user.a", b"b"), ("mtime", b"-1.5")]);
    let seed = seed
        .file("l/f", "x")
        .hard_link("h", "d/f")
        .file("d/.wh..wh..opq", "")
        .tar();
    let mut sound = 0;
    for _ in 0..300 {
        let mut tar = seed.clone();
        let start = rng.usize(..8) * 512;
        let mut block = tar::Header::from_byte_slice(&tar[start..][..512]).clone();
        let field = rng
            .choice([0, 1, 2, 100, 108, 124, 134, 136, 156, 157, 257, 329])
            .unwrap();
        block.as_mut_bytes()[field] = *rng.choice(b"\0\x80\xff./0127SLKx").unwrap();
        if block.cksum().is_ok() {
            block.set_cksum();
        }
        tar[start..][..512].copy_from_slice(block.as_bytes());
        if let Ok(built) = Built::from_tars([tar]) {
            Tool::new("fsck.erofs").arg(built.path()).run().unwrap();
            sound += 1;
        }
    }
    assert!((30..270).contains(&sound), "{sound}");
}
