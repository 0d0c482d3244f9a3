//! Interprets the values that both a job's file and a runner's file can have.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};

use belljar_sandbox::Dirs;
use belljar_sandbox::policy::{At, Document, Error};

/// Makes `path`, which was written in `file`, absolute.
///
/// A relative path starts at the directory of `file`, and `~` is the user's home directory.
pub(crate) fn resolve_path(dirs: &Dirs, file: &Path, path: &Path) -> PathBuf {
    // This fails only without a current directory, and then opening the path reports the problem.
    let mut directory = path::absolute(file).unwrap_or_else(|_| file.into());
    directory.pop();
    let resolved = match path.strip_prefix("~") {
        Ok(rest) => dirs.home.join(rest),
        Err(_) => directory.join(path),
    };
    resolved.components().collect()
}

/// Returns the variables of an `[env]` table. Fails if a name is empty or contains `=`, or if a
/// name or a value contains a NUL.
pub(crate) fn parse_env(
    document: &Document,
    table: BTreeMap<String, At<String>>,
) -> Result<Vec<(String, String)>, Error> {
    let mut variables = Vec::new();
    for (name, value) in table {
        if name.is_empty() || name.contains(['=', '\0']) || value.value.contains('\0') {
            let message = "a variable needs a name without `=`, and cannot hold a NUL";
            return Err(document.error_at(&value, message));
        }
        variables.push((name, value.value));
    }
    Ok(variables)
}
