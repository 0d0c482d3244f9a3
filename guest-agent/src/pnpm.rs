//! Tells pnpm where its store of packages is.
//!
//! By itself pnpm puts the store on the project's file system, which here means in the checkout. It
//! also refuses to change a `node_modules` that was installed from a store at another path, as the
//! host's was. So the store is in the user's home, and also appears at the path that the project's
//! `node_modules` names.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::debug;

use crate::mounts::is_outside_shares;
use crate::users::User;

/// pnpm reads this variable from version 11 on. The settings make earlier versions read it too.
const VARIABLE: &str = "pnpm_config_store_dir";
/// pnpm's record of an installation.
const RECORD: &str = "node_modules/.modules.yaml";
const MAX_RECORD_BYTES: u64 = 16 << 20;

/// Prepares pnpm for a command that `user` starts in `dir`, with the variables `env`. Returns another
/// variable for that command, if it needs one.
pub fn prepare(
    user: &User,
    dir: &Path,
    env: &[(OsString, OsString)],
) -> Option<(OsString, OsString)> {
    let named_by = |variable: &str| {
        let (_, value) = env.iter().rfind(|(name, _)| name == variable)?;
        Some(PathBuf::from(value)).filter(|path| path.is_absolute())
    };
    let home = Path::new(&user.home);
    let data = named_by("XDG_DATA_HOME").unwrap_or(home.join(".local/share"));
    let own_store = named_by("PNPM_HOME").unwrap_or(data.join("pnpm"));
    let own_store = own_store.join("store");
    let settings = named_by("XDG_CONFIG_HOME").unwrap_or(home.join(".config"));
    if let Err(error) = write_settings(user, &settings.join("pnpm"), &own_store) {
        debug!(%error, "cannot write pnpm's settings");
    }
    let store = dir.ancestors().find_map(recorded_store)?;
    if let Err(error) = link_store(&store, &own_store, user) {
        debug!(%error, "cannot give pnpm the store that the project names");
    }
    Some((VARIABLE.into(), store.into()))
}

/// Writes the user's settings for pnpm up to version 10, and for later ones, unless `dir` exists.
fn write_settings(user: &User, dir: &Path, store: &Path) -> Result<()> {
    if !Path::new(&user.home).is_dir() || !can_create(dir) {
        return Ok(());
    }
    create_dir_for(user, dir)?;
    let store = store.display();
    // The guest's `node_modules` is its own copy, so pnpm need not ask before it replaces that.
    for (name, contents) in [
        (
            "rc",
            format!("store-dir=${{{VARIABLE}:-{store}}}\nconfirm-modules-purge=false\n"),
        ),
        ("config.yaml", format!("storeDir: {store}\n")),
    ] {
        fs::write(dir.join(name), contents)?;
        chown(dir.join(name), Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

/// Returns the store from which the packages in `project` were installed.
fn recorded_store(project: &Path) -> Option<PathBuf> {
    let mut options = File::options();
    options.read(true).custom_flags(libc::O_NONBLOCK);
    let record = options.open(project.join(RECORD)).ok()?;
    let mut text = String::new();
    let read = record.take(MAX_RECORD_BYTES).read_to_string(&mut text);
    read.ok().and_then(|_| parse_store(&text))
}

/// Finds the store in a record, which is YAML or JSON with a line for each key. Drops the last
/// component, which is the version of the store's layout.
fn parse_store(record: &str) -> Option<PathBuf> {
    let unquote = |text| str::trim_matches(text, [' ', '"', '\'', ',']);
    let mut pairs = record.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = pairs.find(|(key, _)| unquote(key) == "storeDir")?;
    let store = Path::new(unquote(value)).parent()?;
    // Root makes a link at this path, so it must not be that of some other program's settings.
    let name = store.file_name()?.to_str()?;
    let is_store = name.contains("store") || name.contains("pnpm");
    (store.is_absolute() && is_store).then(|| store.into())
}

/// Makes `store` lead to `own_store`, unless it exists or is in a share.
fn link_store(store: &Path, own_store: &Path, user: &User) -> Result<()> {
    if store == own_store || !can_create(store) {
        return Ok(());
    }
    if can_create(own_store) {
        create_dir_for(user, own_store)?;
    }
    fs::create_dir_all(store.parent().unwrap_or(store))?;
    symlink(own_store, store)?;
    // Without this, only root could reach a store under `/root`.
    for dir in store.ancestors().skip(1).filter(|it| is_outside_shares(it)) {
        let mode = fs::metadata(dir)?.mode();
        fs::set_permissions(dir, fs::Permissions::from_mode(mode | 0o011))?;
    }
    Ok(())
}

fn is_missing(path: &&Path) -> bool {
    path.symlink_metadata().is_err()
}

/// Returns whether `path` is missing, and would not be created in a share.
fn can_create(path: &Path) -> bool {
    let existing = path.ancestors().find(|it| !is_missing(it));
    is_missing(&path) && existing.is_some_and(is_outside_shares)
}

/// Creates `dir` and its missing parents, with `user` as their owner.
fn create_dir_for(user: &User, dir: &Path) -> Result<()> {
    let missing = Vec::from_iter(dir.ancestors().take_while(is_missing));
    for dir in missing.into_iter().rev() {
        fs::create_dir(dir)?;
        chown(dir, Some(user.uid), Some(user.gid))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_store() {
        for (record, store) in [
            ("skipped: []\nstoreDir: /a b/store/v3\n", Some("/a b/store")),
            (
                "{\n  \"storeDir\": \"/.pnpm-store/v10\",\n}",
                Some("/.pnpm-store"),
            ),
            ("virtualStoreDir: /a/store/v3\n", None),
            ("storeDir: store/v3\n", None),
            ("storeDir: /etc/sudoers.d/v3\n", None),
        ] {
            assert_eq!(parse_store(record).as_deref(), store.map(Path::new));
        }
    }
}
