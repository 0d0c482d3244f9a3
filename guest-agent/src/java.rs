//! Trust stores for Java, which reads neither PEM bundles nor variables such as `SSL_CERT_FILE`.
//!
//! A store is a JKS file: a header (magic number, version, number of entries), the entries, and a
//! SHA-1 digest of the password and all that precedes the digest. Numbers are big-endian.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::Engine;

const JKS_MAGIC: u32 = 0xfeed_feed;
const JKS_VERSION: u32 = 2;
/// The tag that begins an entry for a private key.
const PRIVATE_KEY: u32 = 1;
/// The tag that begins an entry for a trusted certificate.
const TRUSTED_CERTIFICATE: u32 = 2;
/// The fixed text that the digest includes between the password and the contents.
const JKS_SALT: &[u8] = b"Mighty Aphrodite";
/// Java's default password for trust stores.
const PASSWORD: &str = "changeit";
/// The start of the name of each entry that [`key_store`] makes. Their time of creation is 0.
const OWN_ALIAS: &str = "root-";
const HEADER_BYTES: usize = 12;
const DIGEST_BYTES: usize = 20;

/// The name of the store that Java prefers to its runtime's `cacerts`.
pub const STORE_NAME: &str = "jssecacerts";
/// The store that Debian's `update-ca-certificates` maintains.
pub const SYSTEM_STORE: &str = "/etc/ssl/certs/java/cacerts";
/// The name that `update-ca-certificates` gives our certificate in [`SYSTEM_STORE`].
const SYSTEM_ALIAS: &str = "debian:belljar.pem";

/// Returns the path of `jssecacerts` for each Java runtime in `/usr/lib/jvm`, `/opt/java` or
/// `java_home`. The file need not exist.
///
/// Java prefers that file to `cacerts`, so the runtime's own store can stay unchanged.
pub fn trust_stores(java_home: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let mut homes = Vec::new();
    for parent in ["/usr/lib/jvm", "/opt/java"] {
        // Most images have neither directory.
        if let Ok(entries) = fs::read_dir(parent) {
            homes.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    if let Some(home) = java_home {
        homes.push(home.to_path_buf());
    }

    homes
        .into_iter()
        .flat_map(|home| security_directories(&home))
        .filter(|directory| directory.is_dir())
        .map(|directory| directory.join(STORE_NAME))
}

/// Returns the directories in which the runtime at `home` may keep its stores.
pub fn security_directories(home: &Path) -> [PathBuf; 2] {
    [home.join("lib/security"), home.join("jre/lib/security")]
}

/// Returns the certificates of a PEM bundle as a JKS file, which every Java version reads. If
/// `earlier` is a JKS file, the entries that others added to it stay.
pub fn key_store(bundle: &[u8], earlier: &[u8]) -> Result<Vec<u8>> {
    merged_store(bundle, &[], earlier)
}

/// Like [`key_store`], but also has the certificates of a runtime's own store, `cacerts`.
pub fn merged_store(bundle: &[u8], cacerts: &[u8], earlier: &[u8]) -> Result<Vec<u8>> {
    // Only the comments between the certificates can be other than ASCII.
    let bundle = String::from_utf8_lossy(bundle);
    let blocks = bundle.split("-----BEGIN CERTIFICATE-----").skip(1);
    let blocks = blocks.filter_map(|block| block.split('-').next());
    let mut certificates = blocks.map(decode_base64).collect::<Result<Vec<_>>>()?;
    for der in trusted_certificates(cacerts) {
        if !certificates.iter().any(|other| other == der) {
            certificates.push(der.into());
        }
    }
    let kept = foreign_entries(earlier).unwrap_or_default();
    let mut store = header(u32::try_from(certificates.len() + kept.len())?);

    for (index, der) in certificates.into_iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("{OWN_ALIAS}{index}"))?;
        let created_at = 0_u64;
        store.extend(created_at.to_be_bytes());
        push_text(&mut store, "X.509")?;
        store.extend(u32::try_from(der.len())?.to_be_bytes());
        store.extend(der);
    }
    store.extend(kept.concat());
    Ok(append_digest(store))
}

/// Returns the JKS file `store` without the entries that [`key_store`] made, or `None` if it is not
/// a JKS file.
pub fn without_own_entries(store: &[u8]) -> Option<Vec<u8>> {
    let kept = foreign_entries(store)?;
    let header = header(u32::try_from(kept.len()).ok()?);
    Some(append_digest([header, kept.concat()].concat()))
}

pub fn is_jks(store: &[u8]) -> bool {
    store.starts_with(&JKS_MAGIC.to_be_bytes())
}

/// Returns whether `store` is a JKS file with no entry but those that [`key_store`] made.
pub fn has_only_own_entries(store: &[u8]) -> bool {
    foreign_entries(store).is_some_and(|entries| entries.is_empty())
}

/// Returns the certificates in a runtime's `cacerts`, as DER. Up to Java 17 that is a JKS file, and
/// since then a PKCS #12 file without encryption.
fn trusted_certificates(cacerts: &[u8]) -> Vec<&[u8]> {
    /// The object identifier that precedes each certificate in PKCS #12 (RFC 7292, section 4.2.3).
    const X509_CERTIFICATE: &[u8] = b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01";

    if let Some(entries) = foreign_entries(cacerts) {
        let certificate = |entry| {
            let mut reader = Reader(entry);
            let tag = reader.number()?;
            let _alias = reader.text()?;
            let _created_at = reader.take(size_of::<u64>())?;
            let _kind = reader.text()?;
            reader.blob().filter(|_| tag == TRUSTED_CERTIFICATE)
        };
        return entries.into_iter().filter_map(certificate).collect();
    }
    let certificate_at = |offset: usize| {
        // An explicit tag and an octet string follow, each with a length of two bytes.
        match cacerts[offset..].strip_prefix(X509_CERTIFICATE)? {
            [0xa0, 0x82, _, _, 0x04, 0x82, rest @ ..] => Reader(rest).text(),
            _ => None,
        }
    };
    (0..cacerts.len()).filter_map(certificate_at).collect()
}

fn header(entry_count: u32) -> Vec<u8> {
    let words = [JKS_MAGIC, JKS_VERSION, entry_count];
    words.map(u32::to_be_bytes).concat()
}

/// Returns the bytes of each entry of `store` that [`key_store`] did not make, or `None` if it is
/// not a JKS file.
fn foreign_entries(store: &[u8]) -> Option<Vec<&[u8]>> {
    let mut reader = Reader(store);
    if [reader.number()?, reader.number()?] != [JKS_MAGIC, JKS_VERSION] {
        return None;
    }
    let mut entries = Vec::new();
    for _ in 0..reader.number()? {
        let start = reader.0;
        let tag = reader.number()?;
        let alias = reader.text()?;
        let created_at = reader.take(size_of::<u64>())?;
        let certificate_count = match tag {
            TRUSTED_CERTIFICATE => 1,
            PRIVATE_KEY => reader.blob().and_then(|_key| reader.number())?,
            _ => return None,
        };
        for _ in 0..certificate_count {
            let _kind = reader.text()?;
            reader.blob()?;
        }
        if !alias.starts_with(OWN_ALIAS.as_bytes()) || created_at != 0_u64.to_be_bytes() {
            entries.push(&start[..start.len() - reader.0.len()]);
        }
    }
    Some(entries)
}

/// The unread part of a JKS file. Each method returns `None` if too little is left.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn number(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?))
    }

    /// Reads bytes that follow their 16-bit length.
    fn text(&mut self) -> Option<&'a [u8]> {
        let length = u16::from_be_bytes(self.take(2)?.try_into().ok()?);
        self.take(length.into())
    }

    /// Reads bytes that follow their 32-bit length.
    fn blob(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.take(length.try_into().ok()?)
    }
}

/// Returns the JKS file `store` without the entry that `update-ca-certificates` made for `pem`.
/// Returns `None` if the store has no such entry or cannot be parsed.
pub fn without_certificate(store: &[u8], pem: &str) -> Option<Vec<u8>> {
    let body = store.get(..store.len().checked_sub(DIGEST_BYTES)?)?;

    // The entry begins with its tag and its alias, and ends with the certificate.
    let mut tag_and_alias = TRUSTED_CERTIFICATE.to_be_bytes().to_vec();
    push_text(&mut tag_and_alias, SYSTEM_ALIAS).ok()?;
    let der = decode_base64(pem.split("-----").nth(2)?).ok()?;
    let find = |part: &[u8]| body.windows(part.len()).position(|window| window == part);
    let start = find(&tag_and_alias)?;
    let end = find(&der)? + der.len();

    let count = u32::from_be_bytes(*body.get(..HEADER_BYTES)?.last_chunk()?);
    let header = header(count.checked_sub(1)?);
    let parts = [
        header.as_slice(),
        body.get(HEADER_BYTES..start)?,
        body.get(end..)?,
    ];
    Some(append_digest(parts.concat()))
}

/// Decodes the body of a PEM block, which may contain line breaks.
fn decode_base64(block: &str) -> Result<Vec<u8>> {
    let text: String = block.split_whitespace().collect();
    Ok(base64::engine::general_purpose::STANDARD.decode(text)?)
}

/// Returns `store` followed by the digest that ends a JKS file.
fn append_digest(mut store: Vec<u8>) -> Vec<u8> {
    let password: Vec<u8> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let hash = sha1_smol::Sha1::from([&password, JKS_SALT, &store].concat());
    store.extend(hash.digest().bytes());
    store
}

/// Appends `text`, preceded by its 16-bit length.
fn push_text(store: &mut Vec<u8>, text: &str) -> Result<()> {
    store.extend(u16::try_from(text.len())?.to_be_bytes());
    store.extend(text.as_bytes());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A runtime's own certificates join the bundle's, once each, from either format.
    #[test]
    fn runtime_certificates_are_merged() {
        let pem =
            |text| format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n");
        let [one, two] = ["b25l", "dHdv"].map(pem);
        let both = key_store(format!("{one}{two}").as_bytes(), &[]).unwrap();
        let alias = both.windows(6).position(|name| name == b"root-1").unwrap();
        let mut jks = both.clone();
        jks[alias..alias + 4].copy_from_slice(b"corp");
        let pkcs12 =
            b"\x30\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01\xa0\x82\0\x07\x04\x82\0\x03two";
        for cacerts in [jks.as_slice(), pkcs12] {
            assert_eq!(merged_store(one.as_bytes(), cacerts, &[]).unwrap(), both);
            let bundle = format!("{one}{two}");
            assert_eq!(merged_store(bundle.as_bytes(), cacerts, &[]).unwrap(), both);
        }
    }

    /// Removing our certificate gives the same bytes as a store that never had it.
    #[test]
    fn removal_restores_the_store() {
        let pem =
            |text| format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n");
        let theirs = pem("dGhlaXJz");
        let ours = pem("b3Vycw==");
        let both = key_store(format!("{theirs}{ours}").as_bytes(), &[]).unwrap();
        assert_eq!(without_certificate(&both, &ours), None);

        // Rename our entry as `update-ca-certificates` would have named it.
        let alias = both.windows(6).position(|name| name == b"root-1").unwrap();
        let mut named = both[..alias - 2].to_vec();
        push_text(&mut named, SYSTEM_ALIAS).unwrap();
        named.extend(&both[alias + 6..]);
        assert_eq!(
            without_certificate(&named, &ours),
            key_store(theirs.as_bytes(), &[]).ok()
        );
    }
}
