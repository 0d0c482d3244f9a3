//! Looks at one directory of a view, for the things that change the rules there: names that may be
//! guarded, markers of environments, and a file system that ignores case.
//!
//! An *environment* is a directory of installed programs that can have any name, such as a Python
//! virtual environment. It is recognised by a *marker* in it, and is `local`: the guest's writes
//! never reach the host. The markers are always `local`, so a marker on the host is the host's own.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use belljar_policy::paths::{Followed, PathRules, guarded_names, may_be_guarded};
use rustix::fs::{Dir, OFlags};
use tracing::{debug, info};

use super::disk::{RootDir, Store};

/// The most names that are read from a directory. In a larger one, each relevant name is looked up.
const MAX_LISTED: usize = 1000;

const PYTHON_MARKER: &str = "pyvenv.cfg";
const CONDA_MARKER: &str = "conda-meta";
const MARKERS: [&str; 2] = [PYTHON_MARKER, CONDA_MARKER];

/// What venv, virtualenv, uv and pip put at the top of a Python environment.
const PYTHON_TOP_NAMES: [&str; 15] = [
    ".gitignore",
    ".lock",
    "CACHEDIR.TAG",
    "Include",
    "Lib",
    "Scripts",
    "bin",
    "etc",
    "include",
    "lib",
    "lib64",
    "local",
    "man",
    "pyvenv.cfg",
    "share",
];

/// Returns whether `name` marks its directory as an environment.
pub(crate) fn is_marker(name: &OsStr) -> bool {
    MARKERS.iter().any(|marker| name == *marker)
}

/// Returns whether an entry with this name can change the rules for other paths.
pub(crate) fn is_relevant_name(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case("HEAD") || is_marker(name) || may_be_guarded(name)
}

/// The first names in a directory.
pub(crate) struct Listing {
    names: Vec<OsString>,
    is_complete: bool,
}

impl Listing {
    /// Reads up to [`MAX_LISTED`] names. A directory that cannot be listed may still be searchable,
    /// so it gives an incomplete listing.
    pub(crate) fn of(root: &RootDir, dir: &Path) -> Self {
        let mut names = Vec::new();
        let mut read = || {
            for entry in Dir::new(root.open(dir, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if names.len() == MAX_LISTED {
                    return Ok(false);
                }
                if name != "." && name != ".." {
                    names.push(name.to_owned());
                }
            }
            io::Result::Ok(true)
        };
        let is_complete = read().unwrap_or_else(|error| error.kind() == io::ErrorKind::NotFound);
        Self { names, is_complete }
    }

    /// Returns the names that may be in the directory and for which [`is_relevant_name`] is true.
    pub(crate) fn relevant_names(&self) -> Vec<OsString> {
        let listed = self.names.iter().filter(|name| is_relevant_name(name));
        let mut names: Vec<_> = listed.cloned().collect();
        if !self.is_complete {
            names.extend(guarded_names().map(OsString::from));
            names.extend(MARKERS.map(OsString::from));
        }
        names
    }

    /// Returns whether the directory finds a name under another case. Returns `None` if it has no
    /// name to try.
    pub(crate) fn ignores_case(&self, root: &RootDir, dir: &Path) -> Option<bool> {
        let name = self
            .names
            .iter()
            .find(|name| with_other_case(name) != **name)?;
        let other = with_other_case(name);
        let is_found = || matches!(root.stat(&dir.join(&other)), Ok(Some(_)));
        Some(!self.names.contains(&other) && is_found())
    }
}

/// Swaps the case of the ASCII letters in `name`.
pub(crate) fn with_other_case(name: &OsStr) -> OsString {
    let swap = |byte: &u8| match byte {
        b'a'..=b'z' => byte.to_ascii_uppercase(),
        _ => byte.to_ascii_lowercase(),
    };
    OsString::from_vec(name.as_bytes().iter().map(swap).collect())
}

/// Lists `dir`, and returns its relevant names. If it ignores case, `rules` do so from now on. That
/// catches a directory with ext4's `casefold` flag, or another file system that is mounted inside.
pub(crate) fn list(rules: &mut PathRules, host: &RootDir, dir: &Path) -> io::Result<Vec<OsString>> {
    let listing = Listing::of(host, dir);
    if !rules.ignores_case() && listing.ignores_case(host, dir) == Some(true) {
        info!(?dir, "this directory ignores case, so the rules do too");
        rules.ignore_case().map_err(io::Error::other)?;
    }
    Ok(listing.relevant_names())
}

fn has_marker(root: &RootDir, dir: &Path) -> bool {
    let exists = |marker: &&str| matches!(root.stat(&dir.join(marker)), Ok(Some(_)));
    MARKERS.iter().any(exists)
}

/// Returns whether the host's directory `dir` is an environment and nothing else. That is not so
/// after `python -m venv .` in a project, whose own files must still reach the host.
fn is_host_environment(host: &RootDir, dir: &Path) -> bool {
    if dir.as_os_str().is_empty() || !has_marker(host, dir) {
        return false;
    }
    let listing = Listing::of(host, dir);
    let has = |name: &str| listing.names.iter().any(|it| it == name);
    let is_usual = |name: &OsString| PYTHON_TOP_NAMES.iter().any(|usual| name == usual);
    listing.is_complete
        && ((has(CONDA_MARKER) && !has(".git")) || listing.names.iter().all(is_usual))
}

/// Returns whether `dir` is an environment that a guest made, which is only in the local store.
fn is_guest_environment(host: &RootDir, local: Option<&Store>, dir: &Path) -> bool {
    local.is_some_and(|store| has_marker(&store.tree, dir)) && matches!(host.stat(dir), Ok(None))
}

/// Returns whether `dir` is an environment, of the host or of a guest.
pub(crate) fn is_environment(host: &RootDir, local: Option<&Store>, dir: &Path) -> bool {
    is_host_environment(host, dir) || is_guest_environment(host, local, dir)
}

/// Makes `dir` local if it is the host's environment, and likewise the environments that guests
/// made directly in it. `names` are its relevant names.
pub(crate) fn find_environments(
    rules: &mut PathRules,
    host: &RootDir,
    local: Option<&Store>,
    dir: &Path,
    names: &[OsString],
) {
    if names.iter().any(|name| is_marker(name)) && has_marker(host, dir) {
        if is_host_environment(host, dir) {
            rules.set_environment(dir, true);
            return;
        }
        // The packages are local by name. The programs may be the project's too, so they are held.
        rules.follow(&dir.join("bin"), Followed::Target);
    }

    let Some(store) = local else {
        return;
    };
    let listed = store.tree.for_each_name(dir, |name, may_be_dir| {
        let child = dir.join(name);
        if may_be_dir && is_guest_environment(host, local, &child) {
            rules.set_environment(&child, true);
        }
    });
    if let Err(error) = listed {
        debug!(%error, ?dir, "cannot search the local files for environments");
    }
}
