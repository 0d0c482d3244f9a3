//! Tests the store through its public methods, with every kind of local image.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{Files, Layer, TestImage, blob_name, describe, gzip, index};
use crate::host::HostCommand;
use crate::oci::PendingImage;
use crate::rootfs::rootfs_test::{contents, describe_tree};
use crate::{Error, Image, ImageConfig, NoProgress, PREVIOUS_BASE, Progress, Store, base, limits};

/// An empty store, with a temporary directory for input files.
struct Fixture {
    dir: TempDir,
    store: Store,
}

impl Fixture {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            store: Store::open(&dir.path().join("cache")).unwrap(),
            dir,
        }
    }

    /// Writes an input file, and returns its path.
    fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    /// Writes an OCI layout, and returns its reference.
    fn write_layout(&self, files: &Files) -> String {
        files.write(&self.dir.path().join("layout"))
    }

    fn image(&self, reference: &str) -> Image {
        self.store.image(reference, &NoProgress).unwrap()
    }

    fn import(&self, image: &TestImage, tag: &str) -> Image {
        let path = self.write_file("import.tar", image.layout().tar());
        self.store
            .import(Path::new(&path), Some(tag), &NoProgress)
            .unwrap()
            .1
    }

    /// Returns the names of each stored image.
    fn names(&self) -> Vec<Vec<String>> {
        self.store
            .list()
            .unwrap()
            .into_iter()
            .map(|listing| listing.names)
            .collect()
    }

    /// Asserts that `reference` is refused with `expected` in the message, and that the cache stays
    /// empty.
    #[track_caller]
    fn check_refused(&self, reference: &str, expected: &str) {
        let Err(Error::Image { source, .. }) = self.store.image(reference, &NoProgress) else {
            panic!("{reference} was accepted");
        };
        assert!(source.to_string().contains(expected), "{source}");
        assert_eq!(describe_tree(&self.dir.path().join("cache")), ["tmp/"]);
    }
}

/// Records the label of each progress step.
#[derive(Default)]
struct RecordedSteps(Mutex<Vec<String>>);

impl Progress for RecordedSteps {
    fn begin(&self, what: &str, _: Option<u64>) {
        self.0.lock().unwrap().push(what.into());
    }
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

/// Returns the first layer of [`sample`].
fn lower_layer() -> Layer {
    Layer::default().file("etc/a", "1").file("etc/b", "1")
}

/// Returns an image of two layers, in which `etc/c` contains `text`.
fn sample(text: &str) -> TestImage {
    let upper = Layer::default().file("etc/.wh.a", "").file("etc/c", text);
    let settings = json!({ "Env": ["A=1"], "User": "7:8", "Entrypoint": ["e"], "Cmd": ["c"], "Volumes": null });
    TestImage::new([lower_layer(), upper], settings)
}

/// The tree of `sample("2")`.
const SAMPLE_TREE: [&str; 3] = ["etc/", "etc/b=1", "etc/c=2"];

/// Returns the descriptor of `image`'s manifest, with the extra field `key`.
fn index_entry(image: &TestImage, key: &str, value: Value) -> Value {
    let mut entry = describe("manifest.v1+json", &image.manifest());
    entry[key] = value;
    entry
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    liblzma::read::XzEncoder::new(bytes, 0)
        .read_to_end(&mut compressed)
        .unwrap();
    compressed
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[test]
fn layout_files_and_settings() {
    let fixture = Fixture::new();
    let image = fixture.image(&fixture.write_layout(&sample("2").layout()));
    assert_eq!(contents(&image.erofs), SAMPLE_TREE);
    assert_eq!(image.id, sample("2").id());
    assert_eq!(
        image.config,
        ImageConfig {
            env: vec!["A=1".into()],
            user: Some("7:8".into()),
            entrypoint: vec!["e".into()],
            cmd: vec!["c".into()],
        }
    );
}

/// Covers both image archives and plain tars of a root filesystem.
#[test]
fn tars_in_every_compression() {
    for compress in [<[u8]>::to_vec, gzip, zstd, xz] {
        let fixture = Fixture::new();
        let archive =
            fixture.image(&fixture.write_file("archive", compress(&sample("2").layout().tar())));
        assert_eq!(contents(&archive.erofs), SAMPLE_TREE);
        let plain = fixture.image(&fixture.write_file(
            "plain",
            compress(&lower_layer().file("manifest.json", "[]").tar()),
        ));
        assert_eq!(
            contents(&plain.erofs),
            ["etc/", "etc/a=1", "etc/b=1", "manifest.json=[]"]
        );
        assert_eq!(plain.config, ImageConfig::default());
    }
}

/// A layer may be zstd, several gzip members or uncompressed, whatever its media type says.
#[test]
fn layer_compression_is_detected() {
    let tar = lower_layer().tar();
    for compressed in [
        zstd(&tar),
        [gzip(&tar[..700]), gzip(&tar[700..])].concat(),
        tar,
    ] {
        let fixture = Fixture::new();
        let mut image = sample("2");
        image.layers[0] = compressed;
        assert_eq!(
            contents(&fixture.image(&fixture.write_layout(&image.layout())).erofs),
            SAMPLE_TREE
        );
    }
}

/// Returns `image` as `docker save` would write it, with its first layer behind a symlink.
fn docker_archive(image: &TestImage, config_name: &str, tag: &str) -> Vec<u8> {
    let layers = ["1/layer.tar", "2/layer.tar"];
    let manifest = json!([{ "Config": config_name, "RepoTags": [tag], "Layers": layers }]);
    let tar = Layer::default()
        .file("0/layer.tar", lower_layer().tar())
        .symlink(layers[0], "../0/layer.tar");
    let tar = tar
        .file(layers[1], &image.layers[1])
        .file(config_name, image.config.to_string());
    tar.file("./manifest.json", manifest.to_string()).tar()
}

#[test]
fn docker_archive_keeps_its_name() {
    let fixture = Fixture::new();
    let image = sample("2");
    let config_name = format!("{}.json", &image.id()[7..]);
    let path = fixture.write_file(
        "saved.tar",
        docker_archive(&image, &config_name, "docker.io/library/app:latest"),
    );
    let (name, stored) = fixture
        .store
        .import(Path::new(&path), None, &NoProgress)
        .unwrap();
    assert_eq!((name.as_str(), &stored.id), ("app:latest", &image.id()));
    assert_eq!(contents(&stored.erofs), SAMPLE_TREE);
    for spelling in [
        "app",
        "app:latest",
        "library/app",
        "docker.io/app",
        &image.id(),
        &image.id()[7..19],
    ] {
        assert_eq!(fixture.image(spelling), stored);
    }
}

/// Only a tag that the user gives may name an imported image `base`.
#[test]
fn archive_cannot_replace_base() {
    let fixture = Fixture::new();
    let path = fixture.write_file(
        "saved.tar",
        docker_archive(&sample("2"), "config.json", "base:latest"),
    );
    assert_eq!(
        fixture
            .store
            .import(Path::new(&path), None, &NoProgress)
            .unwrap()
            .0,
        path
    );
    let imported = fixture.import(&sample("3"), "base");
    assert_eq!(fixture.image("base"), imported);
}

#[test]
fn host_platform_in_nested_index() {
    let platform = |architecture, variant: Option<&str>| json!({ "os": "linux", "architecture": architecture, "variant": variant });
    let inner = index(&[
        index_entry(&sample("arm"), "platform", platform("arm64", None)),
        index_entry(&sample("v3"), "platform", platform("amd64", Some("v3"))),
        index_entry(&sample("2"), "platform", platform("amd64", None)),
        index_entry(
            &sample("attestation"),
            "platform",
            json!({ "os": "unknown", "architecture": "unknown" }),
        ),
    ]);
    let fixture = Fixture::new();
    let files = Files::layout(
        &[describe("index.v1+json", &inner)],
        [sample("2").blobs(), vec![inner]].concat(),
    );
    assert_eq!(
        contents(&fixture.image(&fixture.write_layout(&files)).erofs),
        SAMPLE_TREE
    );
}

#[test]
fn several_images_need_a_name() {
    let named = |text| {
        index_entry(
            &sample(text),
            "annotations",
            json!({ "org.opencontainers.image.ref.name": text }),
        )
    };
    let fixture = Fixture::new();
    let layout = fixture.write_layout(&Files::layout(
        &[named("1"), named("2")],
        [sample("1").blobs(), sample("2").blobs()].concat(),
    ));
    fixture.check_refused(
        &layout,
        r#"several images. Choose one as oci:PATH:NAME, from ["1", "2"]"#,
    );
    fixture.check_refused(&format!("{layout}:3"), r#"no image "3""#);
    assert_eq!(fixture.image(&format!("{layout}:2")).id, sample("2").id());
}

#[test]
fn changed_blobs_are_refused() {
    let image = sample("2");
    for blob in image.blobs() {
        let fixture = Fixture::new();
        let mut files = image.layout();
        files.0.get_mut(&blob_name(&blob)).unwrap()[4] ^= 1;
        fixture.check_refused(&fixture.write_layout(&files), "should have the digest");
    }
}

#[test]
fn image_id_cannot_be_forged() {
    let fixture = Fixture::new();
    let forged = TestImage {
        layers: sample("evil").layers,
        ..sample("2")
    };
    fixture.check_refused(
        &fixture.write_layout(&forged.layout()),
        "the content of layer",
    );
    let renamed = docker_archive(
        &sample("evil"),
        &format!("{}.json", &sample("2").id()[7..]),
        "app",
    );
    fixture.check_refused(
        &fixture.write_file("saved.tar", renamed),
        "the configuration should have the digest",
    );
}

/// Each error states the cause.
#[test]
fn bad_images_are_refused() {
    let fixture = Fixture::new();
    let archive = sample("2").layout().tar();
    let refuse_tar = |content: &[u8], expected| {
        fixture.check_refused(&fixture.write_file("bad.tar", content), expected)
    };
    refuse_tar(b"", "it is empty");
    refuse_tar(b"404 page not found\n", "not a tar file");
    refuse_tar(&archive[..600], "ends in the middle");
    refuse_tar(&gzip(&lower_layer().tar())[..60], "is damaged");
    refuse_tar(
        &Layer::default().file("blobs/sha256/0", "").tar(),
        "no manifest at its top level",
    );
    fixture.check_refused("./no/such.tar", "cannot open ./no/such.tar");
    fixture.check_refused("/dev/zero", "cannot read /dev/zero");
    fixture.check_refused("Upper Case", "is not an image name");
    fixture.check_refused(&sample("2").id(), "is stored");

    let refuse_corrupted = |corrupt: fn(&mut TestImage), expected| {
        let mut image = sample("2");
        corrupt(&mut image);
        refuse_tar(&image.layout().tar(), expected);
    };
    refuse_corrupted(
        |image| image.config["architecture"] = "arm64".into(),
        "built for linux/arm64. Use an image for linux/amd64",
    );
    refuse_corrupted(
        |image| image.layers.truncate(1),
        "it lists 2 layers, and the manifest 1",
    );
    refuse_corrupted(
        |image| image.layers = vec![Vec::new(); 257],
        "limit of 256 layers",
    );
    refuse_corrupted(
        |image| image.config["author"] = "x".repeat(5 << 20).into(),
        "bytes in a manifest or configuration",
    );
    refuse_corrupted(
        |image| image.config["rootfs"]["diff_ids"][0] = "sha256:../x".into(),
        "not a SHA-256 digest",
    );

    let mut files = sample("2").layout();
    files
        .0
        .get_mut(&blob_name(&sample("2").layers[0]))
        .unwrap()
        .push(0);
    refuse_tar(&files.tar(), "longer than its manifest says");
    files.0.remove(&blob_name(&sample("2").layers[0]));
    refuse_tar(&files.tar(), "it lacks blobs/sha256/");

    let mut manifest: Value = serde_json::from_slice(&sample("2").manifest()).unwrap();
    manifest["layers"][0]["size"] = (1 << 30).into();
    let manifest = manifest.to_string().into_bytes();
    let entries = [describe("manifest.v1+json", &manifest)];
    let wrong_size = Files::layout(&entries, [sample("2").blobs(), vec![manifest]].concat());
    refuse_tar(&wrong_size.tar(), "not the size that its manifest says");
}

#[test]
fn decompression_bomb_is_refused() {
    let header = &Layer::default()
        .pax(&[("size", b"4294967296")])
        .file("zeros", "")
        .tar();
    let bomb = [zstd(header), zstd(&vec![0; 16 << 20]).repeat(256)].concat();
    let fixture = Fixture::new();
    fixture.check_refused(&fixture.write_file("bomb.tar", &bomb), "may expand to");
    let image = TestImage {
        layers: vec![bomb],
        ..TestImage::new([lower_layer()], json!({}))
    };
    fixture.check_refused(&fixture.write_layout(&image.layout()), "may expand to");
}

#[test]
fn path_is_reread_only_if_changed() {
    let fixture = Fixture::new();
    let path = fixture.write_file("root.tar", lower_layer().tar());
    let first = fixture.image(&path);
    let steps = RecordedSteps::default();
    assert_eq!(fixture.store.image(&path, &steps).unwrap(), first);
    assert!(steps.0.lock().unwrap().is_empty());

    fixture.write_file("root.tar", lower_layer().file("etc/new", "").tar());
    assert_eq!(contents(&fixture.image(&path).erofs).len(), 4);

    // A starting sandbox may be about to open the old image, so it is removed only by a later
    // import, after its grace period.
    assert!(first.erofs.exists());
    fs::File::open(first.layout())
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    fixture.import(&sample("2"), "other");
    assert!(!first.erofs.exists());
}

/// Layers that another image shares are kept.
#[test]
fn last_name_removes_the_image() {
    let fixture = Fixture::new();
    let one = fixture.import(&sample("1"), "one");
    let two = fixture.import(&sample("2"), "two");
    fixture.import(&sample("2"), "example.test/again:v2");
    assert_eq!(
        fixture.names(),
        [
            vec!["example.test/again:v2", "two:latest"],
            vec!["one:latest"]
        ]
    );
    let shared = two.layout().join(blob_name(&sample("2").layers[0]));
    assert_eq!(shared.metadata().unwrap().nlink(), 2);

    fixture.store.remove("one").unwrap();
    fixture.store.remove("two").unwrap();
    assert!(!one.layout().exists());
    assert_eq!(shared.metadata().unwrap().nlink(), 1);
    assert!(matches!(
        fixture.store.remove("two"),
        Err(Error::NotStored(_))
    ));
    fixture.store.remove(&two.id[7..19]).unwrap();
    assert_eq!(
        describe_tree(&fixture.dir.path().join("cache")),
        ["images/", "names/", "tmp/"]
    );
}

#[test]
fn stored_image_is_an_oci_layout() {
    let first = Fixture::new();
    let second = Fixture::new();
    let stored = first.image(&first.write_file("root.tar", gzip(&lower_layer().tar())));
    let again = second.image(&format!("oci:{}", stored.layout().display()));
    assert_eq!(again.id, stored.id);
    assert!(fs::read(again.erofs).unwrap() == fs::read(stored.erofs).unwrap());
}

#[test]
fn truncated_rootfs_is_rebuilt() {
    let fixture = Fixture::new();
    let layout = fixture.write_layout(&sample("2").layout());
    fs::write(fixture.image(&layout).erofs, "").unwrap();
    assert_eq!(contents(&fixture.image(&layout).erofs), SAMPLE_TREE);
}

#[test]
fn concurrent_first_uses_build_once() {
    let fixture = Fixture::new();
    let steps = RecordedSteps::default();
    let layout = fixture.write_layout(&sample("2").layout());
    let first_use = || {
        Store::open(&fixture.dir.path().join("cache"))
            .unwrap()
            .image(&layout, &steps)
            .unwrap()
    };
    let images = thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(first_use))
            .map(|thread| thread.join().unwrap())
    });
    assert!(images.iter().all(|image| *image == images[0]));
    assert_eq!(contents(&images[0].erofs), SAMPLE_TREE);
    assert_eq!(
        steps
            .0
            .lock()
            .unwrap()
            .iter()
            .filter(|step| step.starts_with("Building"))
            .count(),
        1
    );
    assert!(describe_tree(&fixture.dir.path().join("cache/tmp")).is_empty());
}

/// A work directory that is still locked is kept.
#[test]
fn open_deletes_abandoned_work_dirs() {
    let fixture = Fixture::new();
    let tmp = fixture.dir.path().join("cache/tmp");
    let work = fixture
        .store
        .cache
        .lock_work_dir("live", &NoProgress)
        .unwrap();
    work.write("file", "x").unwrap();
    fs::create_dir_all(tmp.join("dead/image")).unwrap();
    Store::open(tmp.parent().unwrap()).unwrap();
    assert_eq!(describe_tree(&tmp), ["live/", "live/file=x"]);
}

/// The build directory is then outside the cache, and is deleted with the work directory.
#[test]
fn cache_path_with_a_space() {
    let dir = TempDir::new().unwrap();
    let work = Store::open(&dir.path().join("my cache"))
        .unwrap()
        .cache
        .lock_work_dir("key", &NoProgress)
        .unwrap();
    let elsewhere = work.build_dir().unwrap();
    fs::write(elsewhere.join("file"), "").unwrap();
    assert!(!elsewhere.to_str().unwrap().contains(' '));
    drop(work);
    assert!(!elsewhere.exists());
}

/// The inode tables are marked as zeroed, so the guest has nothing to initialise.
#[test]
fn new_disk_is_clean_and_sparse() {
    let fixture = Fixture::new();
    for (name, bytes) in [
        ("first", 20 << 30),
        ("cached", 20 << 30),
        ("small", (16 << 20) + 1000),
        ("large", 100 << 30),
    ] {
        let disk = fixture.dir.path().join(name);
        fixture.store.create_disk(&disk, bytes).unwrap();
        let meta = disk.metadata().unwrap();
        assert_eq!(
            (meta.len() / 4096, meta.mode() & 0o777),
            (bytes / 4096, 0o600)
        );
        assert!(meta.blocks() * 512 < 4 << 20);
        HostCommand::new("e2fsck")
            .arg("-fn")
            .arg(&disk)
            .run()
            .unwrap();
        let dump = HostCommand::new("dumpe2fs").arg(&disk).run().unwrap();
        let groups: Vec<_> = dump
            .lines()
            .filter(|line| line.contains(": (Blocks "))
            .collect();
        assert!(!groups.is_empty() && groups.iter().all(|group| group.contains("ITABLE_ZEROED")));
    }
}

/// An existing file is never overwritten, and a size out of range is refused.
#[test]
fn disk_path_and_size_are_checked() {
    let fixture = Fixture::new();
    let existing = fixture.write_file("kept", "data");
    fixture
        .store
        .create_disk(Path::new(&existing), 1 << 30)
        .unwrap_err();
    assert_eq!(fs::read(&existing).unwrap(), b"data");
    let error = fixture
        .store
        .create_disk(&fixture.dir.path().join("tiny"), 1000)
        .unwrap_err();
    assert!(error.to_string().contains("from 16M to 8T"));
}

/// An upgrade keeps the old image, happens once, and leaves the user's own `base` alone.
#[test]
fn base_upgrade() {
    let fixture = Fixture::new();
    let first = base::config(1);
    let settings = json!({ "Env": first.env, "User": first.user, "Cmd": first.cmd });
    let layer = |name| Layer::default().file(name, "");
    let upgrade = || {
        fixture.store.upgrade_base_with(&NoProgress, |pending| {
            let tar = layer("new").tar();
            let blob = pending.add_blob(&*tar, limits::MAX_COMPRESSED_BYTES, "the root")?;
            pending.finish_from_root_tar(blob, &base::config(2))
        })
    };
    assert!(!upgrade().unwrap(), "nothing is stored");

    fixture.import(&TestImage::new([layer("own")], json!({})), "base");
    assert!(!upgrade().unwrap(), "the user's own image");
    let extended = TestImage::new([layer("old"), layer("own")], settings.clone());
    fixture.import(&extended, "base");
    assert!(!upgrade().unwrap(), "an image that was built on base");

    let old = fixture.import(&TestImage::new([layer("old")], settings), "base");
    let offline = |_: PendingImage| Err(Error::NotStored("anything".into()));
    assert!(
        fixture
            .store
            .upgrade_base_with(&NoProgress, offline)
            .is_err()
    );
    assert_eq!(fixture.image("base"), old);
    assert!(!upgrade().unwrap(), "too soon after a failure");

    fs::remove_file(old.layout().join("upgrade-failed")).unwrap();
    assert!(upgrade().unwrap());
    assert_eq!(fixture.image("base").config, base::config(2));
    assert_eq!(fixture.image(PREVIOUS_BASE), old);
    assert!(!upgrade().unwrap(), "already upgraded");
}
