//! The trust store of Java runtimes, which read neither PEM bundles nor the usual variables.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::Engine;

const JKS_MAGIC: u32 = 0xfeed_feed;
const JKS_VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// What the format hashes between the password and the contents.
const JKS_SALT: &[u8] = b"Mighty Aphrodite";
const PASSWORD: &str = "changeit";

/// Where each runtime in the image would look for `jssecacerts`, which it prefers to `cacerts`.
pub fn trust_stores(java_home: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let installed = ["/usr/lib/jvm", "/opt/java"]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    installed
        .map(|entry| entry.path())
        .chain(java_home.map(Path::to_path_buf))
        .flat_map(|home| [home.join("lib/security"), home.join("jre/lib/security")])
        .filter(|directory| directory.is_dir())
        .map(|directory| directory.join("jssecacerts"))
}

/// The certificates of a PEM bundle as a JKS file, which every Java version reads.
pub fn key_store(bundle: &str) -> Result<Vec<u8>> {
    let blocks = bundle.split("-----BEGIN CERTIFICATE-----").skip(1);
    let blocks: Vec<&str> = blocks.filter_map(|block| block.split('-').next()).collect();
    let mut store = [JKS_MAGIC, JKS_VERSION, u32::try_from(blocks.len())?]
        .map(u32::to_be_bytes)
        .concat();
    for (index, block) in blocks.iter().enumerate() {
        let der = base64::engine::general_purpose::STANDARD
            .decode(block.split_whitespace().collect::<String>())?;
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("root-{index}"))?;
        let created_at = 0_u64;
        store.extend(created_at.to_be_bytes());
        push_text(&mut store, "X.509")?;
        store.extend(u32::try_from(der.len())?.to_be_bytes());
        store.extend(der);
    }
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    store.extend(
        sha1_smol::Sha1::from([&password, JKS_SALT, &store].concat())
            .digest()
            .bytes(),
    );
    Ok(store)
}

fn push_text(store: &mut Vec<u8>, text: &str) -> Result<()> {
    store.extend(u16::try_from(text.len())?.to_be_bytes());
    store.extend(text.as_bytes());
    Ok(())
}
