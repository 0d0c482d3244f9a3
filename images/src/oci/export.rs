//! Writes a stored image as one tar, which is both an OCI archive and what `docker load` reads.

use std::fs::File;
use std::io::{self, Read, Write};

use serde_json::{Value, json};

use super::manifest::{self, Layout};
use crate::digest::Digest;
use crate::error::At;
use crate::{Image, Result, cache};

/// `name` is `NAME:TAG`, for readers that keep one.
pub(crate) fn export(image: &Image, name: Option<&str>, out: impl Write) -> Result<()> {
    let layout = Layout(image.layout());
    let (config, layers) = layout.read()?;
    let mut index: Value = manifest::parse(&layout.index()?, "the index")?;
    if let (Some(name), Some(entry)) = (name, index.pointer_mut("/manifests/0")) {
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
    }
    let place = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
    let for_docker = json!([{
        "Config": place(&Digest::of(config)),
        "RepoTags": Vec::from_iter(name),
        "Layers": layers.iter().map(|layer| place(&layer.digest)).collect::<Vec<_>>(),
    }]);
    let blobs = cache::list(&layout.0.join("blobs/sha256"))?;

    let write = || {
        let mut tar = tar::Builder::new(out);
        let mut add = |name: &str, size: u64, content: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(size);
            tar.append_data(&mut header, name, content)
        };
        for (name, document) in [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", index),
            ("manifest.json", for_docker),
        ] {
            let text = document.to_string();
            add(name, text.len() as u64, &mut text.as_bytes())?;
        }
        for path in blobs {
            let mut blob = File::open(&path)?;
            let name = path.strip_prefix(layout.0).map_err(io::Error::other)?;
            add(&name.to_string_lossy(), blob.metadata()?.len(), &mut blob)?;
        }
        tar.into_inner()?.flush()
    };
    write().at("write out", layout.0)
}
