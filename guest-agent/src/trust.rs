//! Makes programs in the guest and in its containers trust the root certificate of the host's
//! proxy, which intercepts the sandbox's HTTPS connections.
//!
//! Each start of a sandbox has a new certificate. The certificate is added to the system's CA
//! bundles (files of concatenated PEM certificates) and to Java's trust stores.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE};

use crate::{files, java};

/// The paths of the system's CA bundle on Debian and Alpine, on Fedora, and on SUSE.
pub const BUNDLES: [&str; 3] = [
    CA_BUNDLE,
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// Adds `pem` to every trust store in the guest, and removes the certificate of an earlier start.
///
/// The other certificates come from the first of [`BUNDLES`] that exists. They overwrite the other
/// bundles, and join the image's own entries in each Java runtime's `jssecacerts`. `env` is
/// read only for `JAVA_HOME`.
pub fn install(pem: &str, env: &[(OsString, OsString)]) -> Result<()> {
    let earlier = files::read_optional(CA_CERTIFICATE);
    // `update-ca-certificates` reads this file, so a rebuilt bundle still has the certificate.
    files::replace(CA_CERTIFICATE, pem)?;

    let mut roots = BUNDLES
        .iter()
        .find_map(|path| files::read_optional(path))
        .unwrap_or_default();
    if let Some(earlier) = earlier
        && !earlier.is_empty()
    {
        roots = without_certificate(&roots, &String::from_utf8_lossy(&earlier));
    }
    if !roots.is_empty() && !roots.ends_with(b"\n") {
        roots.push(b'\n');
    }
    roots.extend_from_slice(pem.as_bytes());

    for bundle in BUNDLES {
        if bundle == CA_BUNDLE || Path::new(bundle).exists() {
            files::replace(bundle, &roots)?;
        }
    }

    let java_home = env
        .iter()
        .rfind(|(name, _)| name == "JAVA_HOME")
        .map(|(_, value)| Path::new(value));
    for store in java::trust_stores(java_home) {
        // Most runtimes have no such file.
        let earlier = fs::read(&store).unwrap_or_default();
        let contents =
            java::key_store(&roots, &earlier).context("read the system's certificates")?;
        files::replace(store, contents)?;
    }
    Ok(())
}

/// Adds `pem` to the trust stores of a container, whose root must be this process's root. Removes
/// the certificate of an earlier start, and leaves an existing `jssecacerts` of Java unchanged.
///
/// Returns the files and directories that were created. [`remove_certificate`] and
/// [`remove_created_paths`] undo the changes.
pub fn add_to_container(pem: &str, java_home: Option<&Path>) -> Result<Vec<PathBuf>> {
    // A container that was running when the guest ended still has that start's certificate.
    if let Ok(earlier) = fs::read_to_string(CA_CERTIFICATE) {
        remove_certificate(&earlier)?;
    }

    let stores: Vec<PathBuf> = java::trust_stores(java_home)
        .filter(|store| is_absent(store))
        .collect();
    let mut created = stores.clone();
    for path in [CA_BUNDLE, CA_CERTIFICATE].map(Path::new) {
        created.extend(
            path.ancestors()
                .take_while(|ancestor| is_absent(ancestor))
                .map(PathBuf::from),
        );
        fs::create_dir_all(path.with_file_name(""))?;
    }

    fs::write(CA_CERTIFICATE, pem)?;
    if is_absent(Path::new(CA_BUNDLE)) {
        match BUNDLES.iter().find(|other| Path::new(other).exists()) {
            Some(other) => symlink(other, CA_BUNDLE)?,
            None => fs::write(CA_BUNDLE, "")?,
        }
    }

    // The certificate goes first, so that no line break has to be added for it. It is removed
    // before it is added, because two of these paths may be links to one file.
    for bundle in BUNDLES {
        if let Ok(roots) = fs::read(bundle) {
            fs::write(
                bundle,
                [pem.as_bytes(), &without_certificate(&roots, pem)].concat(),
            )?;
        }
    }
    for store in stores {
        fs::write(store, java::key_store(&fs::read(CA_BUNDLE)?, &[])?)?;
    }
    Ok(created)
}

/// Deletes [`CA_CERTIFICATE`], and removes `pem` from the CA bundles. Also removes the links and
/// the entry in Java's system store that `update-ca-certificates` may have made for it.
pub fn remove_certificate(pem: &str) -> Result<()> {
    // An image may lack any of these files, and a missing file has nothing to remove.
    if let Ok(certificate) = fs::canonicalize(CA_CERTIFICATE) {
        // One link may lead through another, so all are found before any is removed.
        for link in links_to(&certificate) {
            fs::remove_file(link)?;
        }
        fs::remove_file(certificate)?;
    }

    for bundle in BUNDLES {
        let roots = fs::read(bundle).unwrap_or_default();
        let rest = without_certificate(&roots, pem);
        if rest != roots {
            fs::write(bundle, rest)?;
        }
    }

    let store = fs::read(java::SYSTEM_STORE).unwrap_or_default();
    if let Some(rest) = java::without_certificate(&store, pem) {
        fs::write(java::SYSTEM_STORE, rest)?;
    }
    Ok(())
}

/// Returns the symlinks in the system's certificate directory that resolve to `certificate`.
fn links_to(certificate: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(Path::new(CA_BUNDLE).with_file_name("")) else {
        return Vec::new();
    };
    entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|link| link.canonicalize().is_ok_and(|real| real == certificate))
        .collect()
}

/// Removes the paths that [`add_to_container`] created, except for a bundle or a directory that the
/// container has filled since.
pub fn remove_created_paths(created: &[PathBuf]) {
    for path in created {
        let is_filled = path == Path::new(CA_BUNDLE)
            && fs::symlink_metadata(path).is_ok_and(|bundle| bundle.is_file() && bundle.len() > 0);
        if !is_filled {
            // This fails if the path is already gone, or is a directory that is not empty.
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

/// Returns `bundle` with every copy of `pem` removed. The bundle need not be valid UTF-8.
pub fn without_certificate(bundle: &[u8], pem: &str) -> Vec<u8> {
    let mut rest = Vec::with_capacity(bundle.len());
    for chunk in bundle.utf8_chunks() {
        rest.extend_from_slice(chunk.valid().replace(pem, "").as_bytes());
        rest.extend_from_slice(chunk.invalid());
    }
    rest
}

/// Returns whether nothing is at `path`, not even a dangling symlink.
fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err()
}
