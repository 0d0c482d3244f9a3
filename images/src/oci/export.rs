//! Writes a stored image as one tar, which is both an OCI archive and a `docker load` archive.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::manifest::{self, Layout};
use crate::digest::Digest;
use crate::error::IoContext;
use crate::{Image, Result, cache};

/// Writes `image` to `out`. `name` is the `NAME:TAG` that a tool should give the image on import.
pub(crate) fn export(image: &Image, name: Option<&str>, out: impl Write) -> Result<()> {
    let layout = Layout(image.layout());
    let (config, layers) = layout.read()?;

    let mut index: Value = manifest::parse(&layout.read_index()?, "the index")?;
    if let Some(name) = name
        && let Some(entry) = index.pointer_mut("/manifests/0")
    {
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
    }

    let blob_name = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
    let docker_manifest = json!([{
        "Config": blob_name(&Digest::of(config)),
        "RepoTags": name.as_slice(),
        "Layers": layers.iter().map(|layer| blob_name(&layer.digest)).collect::<Vec<_>>(),
    }]);

    let documents = [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", index),
        ("manifest.json", docker_manifest),
    ];
    let blobs = cache::list_dir(&layout.0.join("blobs/sha256"))?;
    write_archive(out, &documents, layout.0, &blobs).context("write out", layout.0)
}

/// Writes a tar of the JSON `documents` and the `blobs`, which are named relative to `layout_dir`.
fn write_archive(
    out: impl Write,
    documents: &[(&str, Value)],
    layout_dir: &Path,
    blobs: &[PathBuf],
) -> io::Result<()> {
    let mut tar = tar::Builder::new(out);
    let mut add_file = |name: &str, size: u64, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        tar.append_data(&mut header, name, content)
    };

    for (name, document) in documents {
        let text = document.to_string();
        add_file(name, text.len() as u64, &mut text.as_bytes())?;
    }
    for path in blobs {
        let mut blob = File::open(path)?;
        let name = path.strip_prefix(layout_dir).map_err(io::Error::other)?;
        add_file(&name.to_string_lossy(), blob.metadata()?.len(), &mut blob)?;
    }
    tar.into_inner()?.flush()
}
