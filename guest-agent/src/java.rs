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
const HEADER_BYTES: usize = 12;
const DIGEST_BYTES: usize = 20;

/// The store that Debian's `update-ca-certificates` keeps, and its name there for our certificate.
pub const SYSTEM_STORE: &str = "/etc/ssl/certs/java/cacerts";
const SYSTEM_ALIAS: &str = "debian:belljar.pem";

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
        let der = decode(block)?;
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("root-{index}"))?;
        let created_at = 0_u64;
        store.extend(created_at.to_be_bytes());
        push_text(&mut store, "X.509")?;
        store.extend(u32::try_from(der.len())?.to_be_bytes());
        store.extend(der);
    }
    Ok(sealed(store))
}

/// The system's store without the certificate `pem`, if it has that.
pub fn without(store: &[u8], pem: &str) -> Option<Vec<u8>> {
    let body = store.get(..store.len().checked_sub(DIGEST_BYTES)?)?;
    let mut opening = TRUSTED_CERTIFICATE.to_be_bytes().to_vec();
    push_text(&mut opening, SYSTEM_ALIAS).ok()?;
    let der = decode(pem.split("-----").nth(2)?).ok()?;
    let find = |part: &[u8]| body.windows(part.len()).position(|window| window == part);
    let (start, end) = (find(&opening)?, find(&der)? + der.len());
    let count = u32::from_be_bytes(*body.get(..HEADER_BYTES)?.last_chunk()?);
    let header = [JKS_MAGIC, JKS_VERSION, count.checked_sub(1)?].map(u32::to_be_bytes);
    let parts = [
        header.as_flattened(),
        body.get(HEADER_BYTES..start)?,
        body.get(end..)?,
    ];
    Some(sealed(parts.concat()))
}

fn decode(block: &str) -> Result<Vec<u8>> {
    let text: String = block.split_whitespace().collect();
    Ok(base64::engine::general_purpose::STANDARD.decode(text)?)
}

fn sealed(mut store: Vec<u8>) -> Vec<u8> {
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    store.extend(
        sha1_smol::Sha1::from([&password, JKS_SALT, &store].concat())
            .digest()
            .bytes(),
    );
    store
}

fn push_text(store: &mut Vec<u8>, text: &str) -> Result<()> {
    store.extend(u16::try_from(text.len())?.to_be_bytes());
    store.extend(text.as_bytes());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_without_our_certificate_is_one_that_never_had_it() {
        let pem =
            |text| format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n");
        let (theirs, ours) = (pem("dGhlaXJz"), pem("b3Vycw=="));
        let both = key_store(&format!("{theirs}{ours}")).unwrap();
        assert_eq!(without(&both, &ours), None);

        let alias = both.windows(6).position(|name| name == b"root-1").unwrap();
        let mut named = both[..alias - 2].to_vec();
        push_text(&mut named, SYSTEM_ALIAS).unwrap();
        named.extend(&both[alias + 6..]);
        assert_eq!(without(&named, &ours), key_store(&theirs).ok());
    }
}
