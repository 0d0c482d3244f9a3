//! Makes the guest's programs trust the proxy's root certificate.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE};

use crate::{files, java};

/// The system bundles of Debian and Alpine, of Fedora, and of SUSE.
const BUNDLES: [&str; 3] = [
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
