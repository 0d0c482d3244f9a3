//! The store through its public methods, with every kind of local image.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{Files, Layer, TestImage, blob_name, describe, gzip, index};
use crate::host::Tool;
use crate::rootfs::rootfs_test::{contents, describe_tree};
use crate::{Error, Image, ImageConfig, Progress, Silent, Store};

struct Scene {
    dir: TempDir,
    store: Store,
}

impl Scene {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self {
            store: Store::open(&dir.path().join("cache")).unwrap(),
            dir,
        }
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.dir.path().join(name);
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    fn layout(&self, files: &Files) -> String {
        files.write(&self.dir.path().join("layout"))
    }

    fn image(&self, reference: &str) -> Image {
        self.store.image(reference, &Silent).unwrap()
    }

    fn import(&self, image: &TestImage, tag: &str) -> Image {
        let path = self.file("import.tar", image.layout().tar());
        self.store
            .import(Path::new(&path), Some(tag), &Silent)
            .unwrap()
            .1
    }

    fn names(&self) -> Vec<Vec<String>> {
        self.store
            .list()
            .unwrap()
            .into_iter()
            .map(|listing| listing.names)
            .collect()
    }

    #[track_caller]
    fn check_refused(&self, reference: &str, expected: &str) {
        let Err(Error::Image { source, .. }) = self.store.image(reference, &Silent) else {
            panic!("{reference} was accepted");
        };
        assert!(source.to_string().contains(expected), "{source}");
        assert_eq!(describe_tree(&self.dir.path().join("cache")), ["tmp/"]);
    }
}

#[derive(Default)]
struct Steps(Mutex<Vec<String>>);

impl Progress for Steps {
    fn begin(&self, what: &str, _: Option<u64>) {
        self.0.lock().unwrap().push(what.into());
    }
    fn advance(&self, _: u64) {}
    fn end(&self) {}
}

fn lower() -> Layer {
    Layer::default().file("etc/a", "1").file("etc/b", "1")
}

fn sample(text: &str) -> TestImage {
    let upper = Layer::default().file("etc/.wh.a", "").file("etc/c", text);
    let settings = json!({ "Env": ["A=1"], "User": "7:8", "Entrypoint": ["e"], "Cmd": ["c"], "Volumes": null });
    TestImage::new([lower(), upper], settings)
}

const SAMPLE: [&str; 3] = ["etc/", "etc/b=1", "etc/c=2"];

fn entry(image: &TestImage, key: &str, value: Value) -> Value {
    let mut entry = describe("manifest.v1+json", &image.manifest());
    entry[key] = value;
    entry
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    liblzma::read::XzEncoder::new(bytes, 0)
        .read_to_end(&mut packed)
        .unwrap();
    packed
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[test]
fn a_layout_gives_its_files_and_settings() {
    let scene = Scene::new();
    let image = scene.image(&scene.layout(&sample("2").layout()));
    assert_eq!(contents(&image.erofs), SAMPLE);
    assert_eq!(image.id, sample("2").id());
    let (env, entrypoint, cmd) = (vec!["A=1".into()], vec!["e".into()], vec!["c".into()]);
    assert_eq!(
        image.config,
        ImageConfig {
            env,
            user: Some("7:8".into()),
            entrypoint,
            cmd
        }
    );
}

#[test]
fn archives_and_plain_tars_work_in_every_compression() {
    for compress in [<[u8]>::to_vec, gzip, zstd, xz] {
        let scene = Scene::new();
        let archive = scene.image(&scene.file("archive", compress(&sample("2").layout().tar())));
        assert_eq!(contents(&archive.erofs), SAMPLE);
        let plain = scene.image(&scene.file(
            "plain",
            compress(&lower().file("manifest.json", "[]").tar()),
        ));
        assert_eq!(
            contents(&plain.erofs),
            ["etc/", "etc/a=1", "etc/b=1", "manifest.json=[]"]
        );
        assert_eq!(plain.config, ImageConfig::default());
    }
}

#[test]
fn layers_may_be_zstd_or_several_gzip_members_whatever_their_media_type() {
    let tar = lower().tar();
    for packed in [
        zstd(&tar),
        [gzip(&tar[..700]), gzip(&tar[700..])].concat(),
        tar,
    ] {
        let scene = Scene::new();
        let mut image = sample("2");
        image.layers[0] = packed;
        assert_eq!(
            contents(&scene.image(&scene.layout(&image.layout())).erofs),
            SAMPLE
        );
    }
}

fn docker_archive(image: &TestImage, config_name: &str, tag: &str) -> Vec<u8> {
    let layers = ["1/layer.tar", "2/layer.tar"];
    let manifest = json!([{ "Config": config_name, "RepoTags": [tag], "Layers": layers }]);
    let tar = Layer::default()
        .file("0/layer.tar", lower().tar())
        .symlink(layers[0], "../0/layer.tar");
    let tar = tar
        .file(layers[1], &image.layers[1])
        .file(config_name, image.config.to_string());
    tar.file("./manifest.json", manifest.to_string()).tar()
}

#[test]
fn a_docker_archive_is_imported_under_the_name_that_it_carries() {
    let (scene, image) = (Scene::new(), sample("2"));
    let config_name = format!("{}.json", &image.id()[7..]);
    let path = scene.file(
        "saved.tar",
        docker_archive(&image, &config_name, "docker.io/library/app:latest"),
    );
    let (name, stored) = scene.store.import(Path::new(&path), None, &Silent).unwrap();
    assert_eq!((name.as_str(), &stored.id), ("app:latest", &image.id()));
    assert_eq!(contents(&stored.erofs), SAMPLE);
    for spelling in [
        "app",
        "app:latest",
        "library/app",
        "docker.io/app",
        &image.id(),
        &image.id()[7..19],
    ] {
        assert_eq!(scene.image(spelling), stored);
    }
}

#[test]
fn only_the_user_may_name_an_import_base() {
    let scene = Scene::new();
    let path = scene.file(
        "saved.tar",
        docker_archive(&sample("2"), "config.json", "base:latest"),
    );
    assert_eq!(
        scene
            .store
            .import(Path::new(&path), None, &Silent)
            .unwrap()
            .0,
        path
    );
    let imported = scene.import(&sample("3"), "base");
    assert_eq!(scene.image("base"), imported);
}

#[test]
fn this_host_s_image_is_found_in_a_nested_index() {
    let platform = |architecture, variant: Option<&str>| json!({ "os": "linux", "architecture": architecture, "variant": variant });
    let inner = index(&[
        entry(&sample("arm"), "platform", platform("arm64", None)),
        entry(&sample("v3"), "platform", platform("amd64", Some("v3"))),
        entry(&sample("2"), "platform", platform("amd64", None)),
        entry(
            &sample("attestation"),
            "platform",
            json!({ "os": "unknown", "architecture": "unknown" }),
        ),
    ]);
    let scene = Scene::new();
    let files = Files::layout(
        &[describe("index.v1+json", &inner)],
        [sample("2").blobs(), vec![inner]].concat(),
    );
    assert_eq!(contents(&scene.image(&scene.layout(&files)).erofs), SAMPLE);
}

#[test]
fn one_of_several_images_must_be_chosen_by_name() {
    let named = |text| {
        entry(
            &sample(text),
            "annotations",
            json!({ "org.opencontainers.image.ref.name": text }),
        )
    };
    let scene = Scene::new();
    let layout = scene.layout(&Files::layout(
        &[named("1"), named("2")],
        [sample("1").blobs(), sample("2").blobs()].concat(),
    ));
    scene.check_refused(
        &layout,
        r#"several images. Choose one as oci:PATH:NAME, from ["1", "2"]"#,
    );
    scene.check_refused(&format!("{layout}:3"), r#"no image "3""#);
    assert_eq!(scene.image(&format!("{layout}:2")).id, sample("2").id());
}

#[test]
fn any_changed_blob_is_refused_and_nothing_is_left() {
    let image = sample("2");
    for blob in image.blobs() {
        let (scene, mut files) = (Scene::new(), image.layout());
        files.0.get_mut(&blob_name(&blob)).unwrap()[4] ^= 1;
        scene.check_refused(&scene.layout(&files), "should have the digest");
    }
}

#[test]
fn an_image_cannot_take_another_s_id() {
    let scene = Scene::new();
    let forged = TestImage {
        layers: sample("evil").layers,
        ..sample("2")
    };
    scene.check_refused(&scene.layout(&forged.layout()), "the content of layer");
    let renamed = docker_archive(
        &sample("evil"),
        &format!("{}.json", &sample("2").id()[7..]),
        "app",
    );
    scene.check_refused(
        &scene.file("saved.tar", renamed),
        "the configuration should have the digest",
    );
}

#[test]
fn bad_images_are_refused_with_their_cause() {
    let scene = Scene::new();
    let archive = sample("2").layout().tar();
    let refuse_tar =
        |content: &[u8], expected| scene.check_refused(&scene.file("bad.tar", content), expected);
    refuse_tar(b"", "it is empty");
    refuse_tar(b"404 page not found\n", "not a tar file");
    refuse_tar(&archive[..600], "ends in the middle");
    refuse_tar(&gzip(&lower().tar())[..60], "is damaged");
    refuse_tar(
        &Layer::default().file("blobs/sha256/0", "").tar(),
        "no manifest at its top level",
    );
    scene.check_refused("./no/such.tar", "cannot open ./no/such.tar");
    scene.check_refused("/dev/zero", "cannot read /dev/zero");
    scene.check_refused("Upper Case", "is not an image name");
    scene.check_refused(&sample("2").id(), "belljar image ls");

    let spoiled = |spoil: fn(&mut TestImage), expected| {
        let mut image = sample("2");
        spoil(&mut image);
        refuse_tar(&image.layout().tar(), expected);
    };
    spoiled(
        |image| image.config["architecture"] = "arm64".into(),
        "built for linux/arm64. Use an image for linux/amd64",
    );
    spoiled(
        |image| image.layers.truncate(1),
        "it lists 2 layers, and the manifest 1",
    );
    spoiled(
        |image| image.layers = vec![Vec::new(); 257],
        "limit of 256 layers",
    );
    spoiled(
        |image| image.config["author"] = "x".repeat(5 << 20).into(),
        "bytes in a manifest or configuration",
    );
    spoiled(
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
    let boastful = Files::layout(&entries, [sample("2").blobs(), vec![manifest]].concat());
    refuse_tar(&boastful.tar(), "not the size that its manifest says");
}

#[test]
fn a_decompression_bomb_is_refused() {
    let header = &Layer::default()
        .pax(&[("size", b"4294967296")])
        .file("zeros", "")
        .tar();
    let bomb = [zstd(header), zstd(&vec![0; 16 << 20]).repeat(256)].concat();
    let scene = Scene::new();
    scene.check_refused(&scene.file("bomb.tar", &bomb), "may expand to");
    let image = TestImage {
        layers: vec![bomb],
        ..TestImage::new([lower()], json!({}))
    };
    scene.check_refused(&scene.layout(&image.layout()), "may expand to");
}

#[test]
fn a_path_is_read_again_only_when_it_has_changed() {
    let scene = Scene::new();
    let path = scene.file("root.tar", lower().tar());
    let first = scene.image(&path);
    let steps = Steps::default();
    assert_eq!(scene.store.image(&path, &steps).unwrap(), first);
    assert!(steps.0.lock().unwrap().is_empty());

    scene.file("root.tar", lower().file("etc/new", "").tar());
    assert_eq!(contents(&scene.image(&path).erofs).len(), 4);

    // A start may be about to open the old one, so that goes only with a later change.
    assert!(first.erofs.exists());
    fs::File::open(first.layout())
        .unwrap()
        .set_modified(std::time::UNIX_EPOCH)
        .unwrap();
    scene.import(&sample("2"), "other");
    assert!(!first.erofs.exists());
}

#[test]
fn an_image_goes_with_its_last_name_and_shared_layers_stay() {
    let scene = Scene::new();
    let one = scene.import(&sample("1"), "one");
    let two = scene.import(&sample("2"), "two");
    scene.import(&sample("2"), "example.test/again:v2");
    assert_eq!(
        scene.names(),
        [
            vec!["example.test/again:v2", "two:latest"],
            vec!["one:latest"]
        ]
    );
    let shared = two.layout().join(blob_name(&sample("2").layers[0]));
    assert_eq!(shared.metadata().unwrap().nlink(), 2);

    scene.store.remove("one").unwrap();
    scene.store.remove("two").unwrap();
    assert!(!one.layout().exists());
    assert_eq!(shared.metadata().unwrap().nlink(), 1);
    assert!(matches!(
        scene.store.remove("two"),
        Err(Error::NotStored(_))
    ));
    scene.store.remove(&two.id[7..19]).unwrap();
    assert_eq!(
        describe_tree(&scene.dir.path().join("cache")),
        ["images/", "names/", "tmp/"]
    );
}

#[test]
fn a_stored_image_is_itself_a_layout() {
    let (first, second) = (Scene::new(), Scene::new());
    let stored = first.image(&first.file("root.tar", gzip(&lower().tar())));
    let again = second.image(&format!("oci:{}", stored.layout().display()));
    assert_eq!(again.id, stored.id);
    assert!(fs::read(again.erofs).unwrap() == fs::read(stored.erofs).unwrap());
}

#[test]
fn a_root_filesystem_that_was_cut_short_is_made_again() {
    let scene = Scene::new();
    let layout = scene.layout(&sample("2").layout());
    fs::write(scene.image(&layout).erofs, "").unwrap();
    assert_eq!(contents(&scene.image(&layout).erofs), SAMPLE);
}

#[test]
fn first_uses_at_once_build_one_image() {
    let (scene, steps) = (Scene::new(), Steps::default());
    let layout = scene.layout(&sample("2").layout());
    let first_use = || {
        Store::open(&scene.dir.path().join("cache"))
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
    assert_eq!(contents(&images[0].erofs), SAMPLE);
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
    assert!(describe_tree(&scene.dir.path().join("cache/tmp")).is_empty());
}

#[test]
fn opening_deletes_abandoned_work_and_spares_work_in_progress() {
    let scene = Scene::new();
    let tmp = scene.dir.path().join("cache/tmp");
    let work = scene.store.cache.work("live", &Silent).unwrap();
    work.write("file", "x").unwrap();
    fs::create_dir_all(tmp.join("dead/image")).unwrap();
    Store::open(tmp.parent().unwrap()).unwrap();
    assert_eq!(describe_tree(&tmp), ["live/", "live/file=x"]);
}

#[test]
fn a_cache_with_a_space_in_its_path_builds_elsewhere_and_cleans_up_there() {
    let dir = TempDir::new().unwrap();
    let work = Store::open(&dir.path().join("my cache"))
        .unwrap()
        .cache
        .work("key", &Silent)
        .unwrap();
    let elsewhere = work.build_dir().unwrap();
    fs::write(elsewhere.join("file"), "").unwrap();
    assert!(!elsewhere.to_str().unwrap().contains(' '));
    drop(work);
    assert!(!elsewhere.exists());
}

#[test]
fn a_new_disk_is_clean_sparse_and_fully_initialised() {
    let scene = Scene::new();
    for (name, bytes) in [
        ("first", 20 << 30),
        ("cached", 20 << 30),
        ("small", (16 << 20) + 1000),
        ("large", 100 << 30),
    ] {
        let disk = scene.dir.path().join(name);
        scene.store.create_disk(&disk, bytes).unwrap();
        let meta = disk.metadata().unwrap();
        assert_eq!(
            (meta.len() / 4096, meta.mode() & 0o777),
            (bytes / 4096, 0o600)
        );
        assert!(meta.blocks() * 512 < 4 << 20);
        Tool::new("e2fsck").arg("-fn").arg(&disk).run().unwrap();
        let dump = Tool::new("dumpe2fs").arg(&disk).run().unwrap();
        let groups: Vec<_> = dump
            .lines()
            .filter(|line| line.contains(": (Blocks "))
            .collect();
        assert!(!groups.is_empty() && groups.iter().all(|group| group.contains("ITABLE_ZEROED")));
    }
}

#[test]
fn a_disk_never_overwrites_a_file_or_has_an_impossible_size() {
    let scene = Scene::new();
    let kept = scene.file("kept", "data");
    scene
        .store
        .create_disk(Path::new(&kept), 1 << 30)
        .unwrap_err();
    assert_eq!(fs::read(&kept).unwrap(), b"data");
    let error = scene
        .store
        .create_disk(&scene.dir.path().join("tiny"), 1000)
        .unwrap_err();
    assert!(error.to_string().contains("from 16M to 8T"));
}
