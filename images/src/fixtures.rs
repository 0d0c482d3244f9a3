//! Builds layers and images for tests. This file imports nothing from the crate, so that the
//! black-box tests can include it too.

use std::fs;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use tar::{EntryType, Header};

/// Builds a tar entry by entry. Names are stored as given, even unsafe ones.
#[derive(Default)]
pub struct Layer {
    bytes: Vec<u8>,
    /// `mode` and `owner` apply only to the next entry.
    mode: Option<u32>,
    owner: (u64, u64),
}

impl Layer {
    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, "", content.as_ref())
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, "", b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, target, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, target, b"")
    }

    /// Sets the next entry's mode and owner.
    pub fn with(self, mode: u32, uid: u64, gid: u64) -> Self {
        Self {
            mode: Some(mode),
            owner: (uid, gid),
            ..self
        }
    }

    /// Gives the next entry PAX records, such as `SCHILY.xattr.NAME`.
    pub fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        let mut builder = tar::Builder::new(Vec::new());
        builder
            .append_pax_extensions(records.iter().copied())
            .unwrap();
        self.bytes.extend(builder.get_ref());
        self
    }

    /// Adds an entry of any type. Devices get the number 259:300, which uses every bit field of
    /// the device number encoding.
    pub fn entry(mut self, kind: EntryType, path: &str, link: &str, content: &[u8]) -> Self {
        let mut header = Header::new_ustar();
        if path.len() > 100 || link.len() > 100 {
            self = self.pax(&[("path", path.as_bytes()), ("linkpath", link.as_bytes())]);
        } else {
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        }
        header.set_entry_type(kind);
        let default_mode = if kind.is_dir() { 0o755 } else { 0o644 };
        header.set_mode(self.mode.unwrap_or(default_mode));
        header.set_uid(self.owner.0);
        header.set_gid(self.owner.1);
        header.set_mtime(1_700_000_000);
        header.set_size(content.len() as u64);
        header.set_device_major(259).unwrap();
        header.set_device_minor(300).unwrap();
        header.set_cksum();

        self.bytes.extend(header.as_bytes());
        self.bytes.extend(content);
        self.bytes.resize(self.bytes.len().next_multiple_of(512), 0);
        Self {
            bytes: self.bytes,
            ..Self::default()
        }
    }

    /// Adds the end marker, and returns the bytes of the tar.
    pub fn tar(mut self) -> Vec<u8> {
        self.bytes.extend([0; 1024]);
        self.bytes
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns the digest of `bytes`, as `sha256:HEX`.
pub fn digest(bytes: &[u8]) -> String {
    let sum = ring::digest::digest(&ring::digest::SHA256, bytes);
    format!("sha256:{}", hex::encode(sum))
}

/// Returns the relative path that a blob with this content has in an OCI layout.
pub fn blob_name(bytes: &[u8]) -> String {
    format!("blobs/{}", digest(bytes).replace(':', "/"))
}

/// The parts of an image, which a test may corrupt before it writes them out.
#[derive(Clone)]
pub struct TestImage {
    pub config: Value,
    /// The layers, compressed with gzip.
    pub layers: Vec<Vec<u8>>,
}

impl TestImage {
    /// Builds a linux/amd64 image from `layers`. `settings` is the `config` object of the OCI
    /// configuration, with `Env`, `User` and the like.
    pub fn new(layers: impl IntoIterator<Item = Layer>, settings: Value) -> Self {
        let tars: Vec<_> = layers.into_iter().map(Layer::tar).collect();
        let diff_ids: Vec<_> = tars.iter().map(|tar| digest(tar)).collect();
        let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
        Self {
            config: json!({ "architecture": "amd64", "os": "linux", "config": settings, "rootfs": rootfs }),
            layers: tars.iter().map(|tar| gzip(tar)).collect(),
        }
    }

    /// Returns the image's id, which is the digest of its configuration.
    pub fn id(&self) -> String {
        digest(self.config.to_string().as_bytes())
    }

    /// Returns the JSON of a manifest for the current configuration and layers.
    pub fn manifest(&self) -> Vec<u8> {
        let layers: Vec<_> = self
            .layers
            .iter()
            .map(|layer| describe("layer.v1.tar+gzip", layer))
            .collect();
        let config = describe("config.v1+json", self.config.to_string().as_bytes());
        json!({ "schemaVersion": 2, "config": config, "layers": layers })
            .to_string()
            .into()
    }

    /// Returns the manifest, the configuration and the layers.
    pub fn blobs(&self) -> Vec<Vec<u8>> {
        [
            vec![self.manifest(), self.config.to_string().into()],
            self.layers.clone(),
        ]
        .concat()
    }

    /// Returns the files of an OCI layout that holds only this image.
    pub fn layout(&self) -> Files {
        Files::layout(
            &[describe("manifest.v1+json", &self.manifest())],
            self.blobs(),
        )
    }
}

/// Returns the OCI descriptor of `blob`. `kind` is the end of an OCI media type.
pub fn describe(kind: &str, blob: &[u8]) -> Value {
    json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest(blob), "size": blob.len() })
}

/// Returns an OCI index that lists these descriptors.
pub fn index(entries: &[Value]) -> Vec<u8> {
    json!({ "schemaVersion": 2, "manifests": entries })
        .to_string()
        .into()
}

/// The contents of files, by relative path.
pub struct Files(pub std::collections::BTreeMap<String, Vec<u8>>);

impl Files {
    /// Returns an OCI layout with these blobs, whose index lists `entries`.
    pub fn layout(entries: &[Value], blobs: Vec<Vec<u8>>) -> Self {
        let marker = (
            "oci-layout".into(),
            br#"{"imageLayoutVersion":"1.0.0"}"#.into(),
        );
        let blobs = blobs.into_iter().map(|blob| (blob_name(&blob), blob));
        Self(
            blobs
                .chain([("index.json".into(), index(entries)), marker])
                .collect(),
        )
    }

    /// Writes the files under `dir`, and returns the reference `oci:DIR`.
    pub fn write(&self, dir: &Path) -> String {
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        for (name, content) in &self.0 {
            fs::write(dir.join(name), content).unwrap();
        }
        format!("oci:{}", dir.display())
    }

    /// Returns a tar of the files.
    pub fn tar(&self) -> Vec<u8> {
        self.0
            .iter()
            .fold(Layer::default(), |tar, (name, content)| {
                tar.file(name, content)
            })
            .tar()
    }
}
