//! Builds images from layers, and checks what `erofs-utils` reads back from them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::EntryType;
use tempfile::TempDir;

use super::RootfsBuilder;
use crate::fixtures::Layer;
use crate::host::HostCommand;
use crate::{Result, cache};

fn layer() -> Layer {
    Layer::default()
}

/// Returns a sorted line for each file under `root`: `path=content`, `path/` or `path->target`.
pub(crate) fn describe_tree(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    let mut pending = cache::list_dir(root).unwrap();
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
            pending.extend(cache::list_dir(&path).unwrap());
            format!("{name}/")
        } else {
            format!("{name}={}", fs::read(&path).unwrap().escape_ascii())
        });
    }
    lines.sort();
    lines
}

/// Checks and extracts an image with `fsck.erofs`, and returns [`describe_tree`] of the result.
pub(crate) fn contents(erofs: &Path) -> Vec<String> {
    let dir = TempDir::new().unwrap();
    let root = dir.path().join("root");
    HostCommand::new("fsck.erofs")
        .arg(format!("--extract={}", root.display()))
        .arg(erofs)
        .run()
        .unwrap();
    describe_tree(&root)
}

/// An EROFS image in a temporary directory.
#[derive(Debug)]
struct BuiltImage(TempDir);

impl BuiltImage {
    fn from_tars(tars: impl IntoIterator<Item = Vec<u8>>) -> Result<Self> {
        let built = Self(TempDir::new().unwrap());
        let mut builder = RootfsBuilder::create(&built.path())?;
        for tar in tars {
            builder.add_layer(tar.as_slice(), "the layer")?;
        }
        builder.finish()?;
        Ok(built)
    }

    fn new(layers: impl IntoIterator<Item = Layer>) -> Self {
        Self::from_tars(layers.into_iter().map(Layer::tar)).unwrap()
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("image")
    }

    /// Returns `dump.erofs`'s description of the inode at `path`, on one line and without the path.
    fn inode(&self, path: &str) -> String {
        let text = HostCommand::new("dump.erofs")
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

/// Asserts that `layers` merge into the `expected` tree.
#[track_caller]
fn check_merged<const N: usize>(layers: [Layer; N], expected: &[&str]) {
    assert_eq!(contents(&BuiltImage::new(layers).path()), expected);
}

/// Asserts that building from `tar` fails with a message that contains `expected`.
#[track_caller]
fn check_refused(tar: Vec<u8>, expected: &str) {
    let error = BuiltImage::from_tars([tar]).unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

/// Later layers replace files and merge directories.
#[test]
fn layers_replace_and_merge() {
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
    check_merged(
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
    check_merged([lower, upper, layer().dir("d")], &["b=1", "d/"]);
}

/// Only earlier layers are hidden, whether the marker comes before or after the new entries.
#[test]
fn opaque_directory() {
    let lower = || {
        layer()
            .file("d/old", "1")
            .file("d/sub/old", "1")
            .file("other", "1")
    };
    let expected = ["d/", "d/new=2", "d/sub/", "d/sub/new=2", "other=1"];
    let new = |layer: Layer| layer.file("d/new", "2").file("d/sub/new", "2");
    check_merged(
        [lower(), new(layer().file("d/.wh..wh..opq", ""))],
        &expected,
    );
    check_merged(
        [lower(), new(layer()).file("d/.wh..wh..opq", "")],
        &expected,
    );
}

#[test]
fn whiteout_keeps_its_own_layer() {
    let lower = layer().file("a", "1").file("d/old", "1");
    let upper = layer()
        .file("a", "2")
        .file(".wh.a", "")
        .file("d/new", "2")
        .file(".wh.d", "");
    check_merged([lower, upper], &["a=2", "d/", "d/new=2"]);
}

#[test]
fn parent_symlinks_are_followed() {
    let lower = layer()
        .file("usr/lib/old", "1")
        .symlink("lib", "usr/lib")
        .symlink("usr/up", "../lib");
    let upper = layer()
        .file("lib/a", "2")
        .file("usr/up/b", "2")
        .file("lib/.wh.old", "");
    check_merged(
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
fn symlinks_cannot_reach_the_host() {
    let outside = TempDir::new().unwrap();
    let path = outside.path().to_str().unwrap();
    let links = layer()
        .symlink("absolute", path)
        .symlink("relative", &format!("../../../../..{path}"));
    let found =
        contents(&BuiltImage::new([links.file("absolute/a", "x").file("relative/b", "x")]).path());
    assert!(describe_tree(outside.path()).is_empty());
    assert!(
        ["a", "b"]
            .iter()
            .all(|name| found.contains(&format!("{}/{name}=x", &path[1..]))),
        "{found:?}"
    );
}

/// The symlink itself is replaced, and its target is unchanged.
#[test]
fn file_replaces_symlink() {
    check_merged(
        [
            layer().file("t", "1").symlink("l", "t"),
            layer().file("l", "2"),
        ],
        &["l=2", "t=1"],
    );
}

/// The other links keep the content when the first name is replaced.
#[test]
fn hard_links_share_an_inode() {
    let lower = layer()
        .file("a", "1")
        .hard_link("d/b", "./a")
        .hard_link("gone", "a");
    let built = BuiltImage::new([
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
    let built = BuiltImage::new([large.with(0o6755, 12, 34).file("set-id", "x").entry(
        EntryType::Char,
        "tty",
        "",
        b"",
    )]);
    HostCommand::new("fsck.erofs")
        .arg(built.path())
        .run()
        .unwrap();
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

/// A value may hold any bytes. Attributes of overlayfs and of macOS are dropped.
#[test]
fn extended_attributes() {
    let records: [(&str, &[u8]); 3] = [
        ("SCHILY.xattr.user.k", b"a\n\0=b"),
        ("SCHILY.xattr.trusted.overlay.redirect", b"/etc"),
        ("SCHILY.xattr.com.apple.provenance", b"x"),
    ];
    let built = BuiltImage::new([layer().pax(&records).file("f", "1")]);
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
fn deleted_content_is_erased() {
    let built = BuiltImage::new([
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

/// The sizes fall on both sides of each limit: a block, a directory block, and the space for inline
/// data.
#[test]
fn random_tree_round_trips() {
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
    assert!(contents(&BuiltImage::new([tar]).path()) == expected);
}

/// Long names, long links and sparse files give the same tree in each format.
#[test]
fn all_gnu_tar_formats() {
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
    for extent in 1..40 {
        sparse.write_all_at(b"data", extent * 20_000).unwrap();
    }
    sparse.set_len(900_000).unwrap();

    let out = TempDir::new().unwrap();
    for format in ["--format=gnu", "--format=oldgnu", "--format=posix"] {
        let tar = out.path().join("tar");
        HostCommand::new("tar")
            .args([format, "--sparse", "-cf"])
            .arg(&tar)
            .arg(".")
            .current_dir(source.path())
            .run()
            .unwrap();
        let built = BuiltImage::from_tars([fs::read(tar).unwrap()]).unwrap();
        assert!(
            contents(&built.path()) == describe_tree(source.path()),
            "{format}"
        );
    }
}

#[test]
fn zeros_take_no_space() {
    let built = BuiltImage::new([layer().file("zeros", vec![0; 8 << 20])]);
    assert!(built.path().metadata().unwrap().blocks() * 512 < 1 << 20);
}

/// The padding of the last entry is optional too.
#[test]
fn tar_end_marker_is_optional() {
    let mut tar = layer().file("a", "123").tar();
    tar.truncate(515);
    assert_eq!(
        contents(&BuiltImage::from_tars([tar]).unwrap().path()),
        ["a=123"]
    );
}

/// The error names the entry.
#[test]
fn invalid_entries_are_refused() {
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
fn limits_are_enforced() {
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

/// A small layer with deep paths cannot use unbounded memory.
#[test]
fn implied_directories_are_limited() {
    let deep = (0..600).fold(layer(), |layer, top| {
        layer.file(&format!("{top}/{}f", "a/".repeat(2000)), "")
    });
    check_refused(deep.tar(), "memory for its directory tree");
}

/// A layer with one changed header byte gives either an error or an image that passes `fsck.erofs`.
#[test]
fn mutated_layers() {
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
    let mut accepted = 0;
    for _ in 0..300 {
        let mut tar = seed.clone();
        let start = rng.usize(..8) * 512;
        let mut block = tar::Header::from_byte_slice(&tar[start..][..512]).clone();
        // Offsets in the name, mode, uid, size, mtime, type, link name, magic and device fields.
        let offset = rng
            .choice([0, 1, 2, 100, 108, 124, 134, 136, 156, 157, 257, 329])
            .unwrap();
        block.as_mut_bytes()[offset] = *rng.choice(b"\0\x80\xff./0127SLKx").unwrap();
        if block.cksum().is_ok() {
            block.set_cksum();
        }
        tar[start..][..512].copy_from_slice(block.as_bytes());
        if let Ok(built) = BuiltImage::from_tars([tar]) {
            HostCommand::new("fsck.erofs")
                .arg(built.path())
                .run()
                .unwrap();
            accepted += 1;
        }
    }
    assert!((30..270).contains(&accepted), "{accepted}");
}
