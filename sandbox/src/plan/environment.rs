//! The guest's environment. By default it inherits only the host's terminal, locale and time zone.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use belljar_policy::Policy;
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE, GuestFile};
use belljar_supervisor::text::OsText;
use tracing::debug;

use crate::host_info::HostInfo;

const INHERITED: [&str; 20] = [
    "TERM",
    "COLORTERM",
    "NO_COLOR",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
    "TERM_PROGRAM",
];

/// Where the guest finds the description of the host's terminal.
const TERMINFO: &str = "/run/belljar/terminfo";
/// The largest terminfo entry that ncurses reads.
const MAX_TERMINFO_BYTES: u64 = 32 << 10;

/// The variables of programs that ship their own root certificates. Each variable replaces those,
/// so it names the whole bundle and not only the proxy's certificate.
const BUNDLE_VARIABLES: [&str; 11] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// Returns the host's terminal, locale and time zone variables, and a `TERMINFO_DIRS` that leads to
/// the guest's copy of the terminal's description.
pub(super) fn inherited(host: &HostInfo) -> Vec<(OsText, OsText)> {
    let mut env = Vec::new();
    for name in INHERITED {
        if let Some(value) = host.var_os(name) {
            env.push(variable(name, value));
        }
    }
    // The empty entry stands for the image's own directories, so those are searched first.
    env.push(variable("TERMINFO_DIRS", format!(":{TERMINFO}")));
    env
}

/// Returns the variables that make programs trust the proxy's certificate, and use the policy's
/// package mirrors.
pub(super) fn for_policy(policy: &Policy) -> Vec<(OsText, OsText)> {
    let mut env = Vec::from(BUNDLE_VARIABLES.map(|name| variable(name, CA_BUNDLE)));
    env.push(variable("NODE_EXTRA_CA_CERTS", CA_CERTIFICATE));
    for (name, value) in &policy.mirrors.env {
        env.push(variable(name, value));
    }
    env
}

fn variable(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> (OsText, OsText) {
    (OsText::from(&name), OsText::from(&value))
}

/// Reads the host's time zone file and terminal description, for the guest. One that cannot be
/// found is left out.
pub(super) fn host_files(workspace: &Path, host: &HostInfo) -> Vec<GuestFile> {
    let files = [time_zone(), terminfo(workspace, host)];
    files.into_iter().flatten().collect()
}

/// Returns the host's time zone file, if it has one.
fn time_zone() -> Option<GuestFile> {
    let path = "/etc/localtime";
    let contents = fs::read(path)
        .inspect_err(|error| debug!(%error, "the guest does not get the host's time zone"))
        .ok()?;
    Some(GuestFile {
        path: path.into(),
        contents,
    })
}

/// Returns the compiled terminfo entry of the host's terminal, since images lack the newer ones.
fn terminfo(workspace: &Path, host: &HostInfo) -> Option<GuestFile> {
    /// term(5): the two formats begin with 0432 and 01036.
    const MAGIC: [[u8; 2]; 2] = [[0x1a, 0x01], [0x1e, 0x02]];
    let name = host.var("TERM").filter(|name| !name.contains('/'))?;
    let initial = name.chars().next().filter(char::is_ascii_alphanumeric)?;
    let entry = format!("{initial}/{name}");

    // This is the order in which ncurses searches.
    let mut directories = Vec::new();
    directories.extend(host.var_os("TERMINFO").map(PathBuf::from));
    directories.push(host.dirs.home.join(".terminfo"));
    directories.extend(env::split_paths(
        host.var_os("TERMINFO_DIRS").unwrap_or_default(),
    ));
    directories
        .extend(["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"].map(PathBuf::from));

    for directory in directories {
        // A guest could have put a symlink to any file in the workspace.
        if !directory.is_absolute() || directory.starts_with(workspace) {
            continue;
        }
        let path = directory.join(&entry);
        let is_small_file = fs::metadata(&path)
            .is_ok_and(|file| file.is_file() && file.len() <= MAX_TERMINFO_BYTES);
        if is_small_file
            && let Ok(contents) = fs::read(&path)
            && MAGIC.iter().any(|magic| contents.starts_with(magic))
        {
            return Some(GuestFile {
                path: format!("{TERMINFO}/{entry}"),
                contents,
            });
        }
    }
    debug!("the host has no readable terminfo entry for its terminal");
    None
}
