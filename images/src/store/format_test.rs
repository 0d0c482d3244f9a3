//! Pins the cache's keys and file contents. If they change, users' stored images are rebuilt or no
//! longer open, so update `cache_format.txt` only together with a format version.

use std::fs;
use std::path::Path;

use serde_json::json;
use tar::EntryType;
use tempfile::TempDir;

use crate::fixtures::{Layer, TestImage, digest};
use crate::{FileInfo, FileKind, Image, Kernel, LayerWriter, NoProgress, Store, cache};

/// Returns layers with every file type, a whiteout, an attribute and a directory of several blocks.
fn layers() -> [Layer; 2] {
    let mut lower = Layer::default()
        .pax(&[("SCHILY.xattr.user.note", b"x")])
        .with(0o4755, 1, 2)
        .file("bin/tool", "x".repeat(5000))
        .file("deleted", "")
        .symlink("link", "bin/tool")
        .symlink("long-link", &"t".repeat(4090))
        .entry(EntryType::Char, "dev/char", "", b"")
        .entry(EntryType::Block, "dev/block", "", b"")
        .entry(EntryType::Fifo, "fifo", "", b"");
    for number in 0..400 {
        lower = lower.file(&format!("many/file-{number}"), "");
    }
    let upper = Layer::default()
        .file(".wh.deleted", "")
        .hard_link("bin/alias", "bin/tool");
    [lower, upper]
}

/// Builds two steps on top of `base`, one of them narrowed, and stores the result.
fn build_on(store: &Store, base: &Image) {
    let mut stage = store.new_stage(Some(base)).unwrap();
    for step in ["general", "narrow"] {
        let mut lock = stage
            .begin(step, "rules", true, &NoProgress)
            .unwrap()
            .unwrap();
        if step == "narrow" {
            lock.mark_rule_dependent();
        }
        let mut writer = LayerWriter::new(lock.file().unwrap());
        let info = FileInfo::new(FileKind::File(1), 0o644, 1);
        writer.add(Path::new(step), &info, &b"x"[..]).unwrap();
        writer.finish().unwrap();
        stage.commit(lock, &NoProgress).unwrap();
        stage.record(step);
    }
    store
        .store_layered(&mut stage, "built", "key", &NoProgress)
        .unwrap();
}

/// Adds a line for each file under `dir`, with its path and the start of its digest.
fn describe_files(root: &Path, dir: &Path, lines: &mut String) {
    for path in cache::list_dir(dir).unwrap() {
        let name = path.strip_prefix(root).unwrap();
        if path.is_dir() {
            describe_files(root, &path, lines);
        } else if name.starts_with("disks") {
            // `mke2fs` writes a random UUID, so only the key is stable.
            *lines += &format!("{}\n", name.display());
        } else {
            let digest = digest(&fs::read(&path).unwrap());
            *lines += &format!("{} {}\n", name.display(), &digest[7..23]);
        }
    }
}

#[test]
fn cache_format_is_stable() {
    let dir = TempDir::new().unwrap();
    let root = dir.path().join("cache");
    let store = Store::open(&root).unwrap();

    // The layers are uncompressed, because a compressor's output may change with its version.
    let image = TestImage {
        layers: layers().map(Layer::tar).into(),
        ..TestImage::new(layers(), json!({ "Env": ["A=1"], "User": "7" }))
    };
    let plain = Layer::default().file("etc/a", "1").tar();
    for (tag, tar) in [("archive", image.layout().tar()), ("plain", plain)] {
        let path = dir.path().join(tag);
        fs::write(&path, tar).unwrap();
        store.import(&path, Some(tag), &NoProgress).unwrap();
    }
    build_on(&store, &store.image("archive", &NoProgress).unwrap());

    let kernel = Kernel {
        vmlinux: "vmlinux".into(),
        modules: None,
    };
    store.initramfs(&kernel, b"agent", "id").unwrap();
    let disk = dir.path().join("disk");
    store.create_disk(&disk, 16 << 20).unwrap();

    let mut lines = String::new();
    describe_files(&root, &root, &mut lines);
    assert!(lines == include_str!("cache_format.txt"), "\n{lines}");
}
