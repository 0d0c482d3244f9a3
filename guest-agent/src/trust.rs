//! Makes the guest's programs trust the proxy's root certificate.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE};

use crate::{files, java};

/// The system bundles of Debian and Alpine, of Fedora, and of SUSE.
pub const BUNDLES: [&str; 3] = [
    CA_BUNDLE,
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

/// Adds `pem` to every store that the image has, in place of an earlier start's certificate.
pub fn install(pem: &str, env: &[(OsString, OsString)]) -> Result<()> {
    let earlier = fs::read_to_string(CA_CERTIFICATE).ok();
    // `update-ca-certificates` reads this one, so the trust outlives a rebuilt bundle.
    files::replace(CA_CERTIFICATE, pem)?;

    let mut roots = BUNDLES
        .iter()
        .find_map(|path| fs::read_to_string(path).ok())
        .unwrap_or_default();
    if let Some(earlier) = earlier.filter(|earlier| !earlier.is_empty()) {
        roots = roots.replace(&earlier, "");
    }
    if !roots.is_empty() && !roots.ends_with('\n') {
        roots.push('\n');
    }
    roots.push_str(pem);
    for bundle in BUNDLES
        .into_iter()
        .filter(|path| *path == CA_BUNDLE || Path::new(path).exists())
    {
        files::replace(bundle, &roots)?;
    }

    let java_home = env
        .iter()
        .rfind(|(name, _)| name == "JAVA_HOME")
        .map(|(_, value)| Path::new(value));
    for store in java::trust_stores(java_home) {
        files::replace(
            store,
            java::key_store(&roots).context("read the system's certificates")?,
        )?;
    }
    Ok(())
}

/// Adds `pem` to a container's stores in a way that can be undone, and returns the paths that it made.
pub fn lend(pem: &str, java_home: Option<&Path>) -> Result<Vec<PathBuf>> {
    // A container that was running when the guest ended still has that start's certificate.
    if let Ok(earlier) = fs::read_to_string(CA_CERTIFICATE) {
        withdraw(&earlier)?;
    }
    let stores: Vec<PathBuf> = java::trust_stores(java_home)
        .filter(|store| is_absent(store))
        .collect();
    let mut created = stores.clone();
    for path in [CA_BUNDLE, CA_CERTIFICATE].map(Path::new) {
        created.extend(
            path.ancestors()
                .take_while(|step| is_absent(step))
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
    // In front, it needs no line break of its own. Two of these may be one file.
    for bundle in BUNDLES {
        if let Ok(roots) = fs::read(bundle) {
            fs::write(bundle, [pem.as_bytes(), &without(&roots, pem)].concat())?;
        }
    }
    for store in stores {
        fs::write(store, java::key_store(&fs::read_to_string(CA_BUNDLE)?)?)?;
    }
    Ok(created)
}

/// Takes `pem` out of the stores, and out of all that `update-ca-certificates` has made of it.
pub fn withdraw(pem: &str) -> Result<()> {
    if let Ok(certificate) = fs::canonicalize(CA_CERTIFICATE) {
        let entries = fs::read_dir(Path::new(CA_BUNDLE).with_file_name(""));
        let links = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        // One leads through another, so all are found before any is removed.
        let ours: Vec<PathBuf> = links
            .filter(|link| link.canonicalize().is_ok_and(|real| real == certificate))
            .collect();
        ours.iter()
            .chain([&certificate])
            .try_for_each(fs::remove_file)?;
    }
    for bundle in BUNDLES {
        let roots = fs::read(bundle).unwrap_or_default();
        let rest = without(&roots, pem);
        if rest != roots {
            fs::write(bundle, rest)?;
        }
    }
    let store = fs::read(java::SYSTEM_STORE).unwrap_or_default();
    if let Some(rest) = java::without(&store, pem) {
        fs::write(java::SYSTEM_STORE, rest)?;
    }
    Ok(())
}

/// Removes what [`lend`] made, but for what the container has filled since.
pub fn remove_unused(created: &[PathBuf]) {
    for path in created {
        let is_filled = path == Path::new(CA_BUNDLE)
            && fs::symlink_metadata(path).is_ok_and(|bundle| bundle.is_file() && bundle.len() > 0);
        if !is_filled {
            // That fails for what is gone, and for a directory that is in use.
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

/// `bundle` with no copy of `pem` in it.
pub fn without(bundle: &[u8], pem: &str) -> Vec<u8> {
    let mut rest = Vec::with_capacity(bundle.len());
    for chunk in bundle.utf8_chunks() {
        rest.extend_from_slice(chunk.valid().replace(pem, "").as_bytes());
        rest.extend_from_slice(chunk.invalid());
    }
    rest
}

fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err()
}
