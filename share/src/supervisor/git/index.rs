//! Reads the file names in a git index (gitformat-index(5)). Running `git ls-files` instead would
//! also run the repository's `core.fsmonitor`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use sha2::{Digest, Sha256};

use crate::common::disk::{RootDir, is_errno, parent};
use crate::common::git::{
    Config, GitEnvironment, IndexEntry, parse_index, pointer_target, take_u32,
};

const MAX_INDEX_BYTES: u64 = 512 << 20;

/// Calls `visit` with each path that the workspace's repository tracks. Reads the paths from the
/// index, and may report one twice. Does nothing if there is no repository or no index. Fails if
/// the index is damaged or too large.
pub(crate) fn for_each_tracked_path(
    git_env: &GitEnvironment,
    mut visit: impl FnMut(&Path),
) -> io::Result<()> {
    for_each_index_entry(git_env, |entry| {
        if !entry.path.as_os_str().is_empty() {
            visit(entry.path);
        }
    })
}

/// Like [`for_each_tracked_path`], with each whole entry.
pub(crate) fn for_each_index_entry(
    git_env: &GitEnvironment,
    mut visit: impl FnMut(IndexEntry<'_>),
) -> io::Result<()> {
    let (root, dir) = match &git_env.outer {
        Some(outer) => (RootDir::new(&outer.path)?, outer.head_dir.clone()),
        None => {
            let root = RootDir::new(&git_env.workspace)?;
            let Some(dir) = workspace_git_dir(&root, &git_env.workspace) else {
                return Ok(());
            };
            (root, dir)
        }
    };
    let index = match root.read(&dir.join("index"), MAX_INDEX_BYTES) {
        Err(error) if is_errno(&error, Errno::NOENT) || is_errno(&error, Errno::LOOP) => {
            return Ok(());
        }
        other => other?,
    };

    let linked = parent(&dir).ends_with("worktrees");
    let common = if linked { parent(parent(&dir)) } else { &dir };
    let id_bytes = if uses_sha256(&root, common) { 32 } else { 20 };

    let damaged = || io::Error::new(io::ErrorKind::InvalidData, "the index is damaged");
    let extensions = parse_index(&index, id_bytes, &mut visit).ok_or_else(damaged)?;
    if let Some(id) = shared_index(extensions, id_bytes) {
        let name = dir.join(format!("sharedindex.{id}"));
        let shared = root.read(&name, MAX_INDEX_BYTES)?;
        parse_index(&shared, id_bytes, &mut visit).ok_or_else(damaged)?;
    }
    Ok(())
}

/// Returns the git directory of the workspace `root`, relative to it. Returns `None` unless that
/// directory is inside the workspace and accessible.
pub(crate) fn workspace_git_dir(root: &RootDir, workspace: &Path) -> Option<PathBuf> {
    let Some(text) = root.read_small_file(Path::new(".git")) else {
        let is_dir = root.has_dir(Path::new(".git")).ok()?;
        return is_dir.then(|| ".git".into());
    };
    let target = workspace.join(pointer_target(&text)?);
    let dir: PathBuf = target.strip_prefix(workspace).ok()?.components().collect();
    root.has_dir(&dir).ok()?.then_some(dir)
}

/// Returns whether the workspace's repository stores its refs as a reftable, which this crate
/// cannot read.
pub(crate) fn uses_reftable(git_env: &GitEnvironment) -> bool {
    let git_dir = match &git_env.outer {
        Some(outer) => outer.path.clone(),
        None => git_env.workspace.join(".git"),
    };
    git_dir.join("reftable/tables.list").exists()
}

/// Returns whether the repository's object ids are SHA-256 rather than SHA-1.
pub(super) fn uses_sha256(root: &RootDir, git_dir: &Path) -> bool {
    let config = root.read_small_file(&git_dir.join("config"));
    let config = config.and_then(|text| Config::parse(&text));
    config.is_some_and(|config| config.last("extensions", "objectformat") == Some(b"sha256"))
}

/// Calls `visit` with the name of each entry, and returns the extensions that follow the entries.
/// Returns `None` if the index is malformed. `id_bytes` is the size of an object id.
pub(crate) fn read_entries<'a>(
    index: &'a [u8],
    id_bytes: usize,
    visit: &mut impl FnMut(&Path),
) -> Option<&'a [u8]> {
    parse_index(index, id_bytes, &mut |entry| {
        if !entry.path.as_os_str().is_empty() {
            visit(entry.path);
        }
    })
}

/// Returns the id of the shared index that holds most of a split index's entries, or `None` if the
/// index is not split.
pub(crate) fn shared_index(mut extensions: &[u8], id_bytes: usize) -> Option<String> {
    loop {
        let signature = extensions.split_off(..4)?;
        let length = take_u32(&mut extensions)? as usize;
        let body = extensions.split_off(..length)?;
        if signature == b"link" {
            let id = body
                .get(..id_bytes)
                .filter(|id| id.iter().any(|&b| b != 0))?;
            return Some(hex::encode(id));
        }
    }
}

/// Returns the id that git gives a file of `size` bytes, in a repository whose ids have `id_bytes`.
pub(crate) fn blob_id(id_bytes: usize, size: u64, content: impl Read) -> Option<String> {
    fn hash<Hash: Digest + io::Write>(size: u64, content: impl Read) -> Option<String> {
        let mut hasher = Hash::new_with_prefix(format!("blob {size}\0"));
        io::copy(&mut content.take(size), &mut hasher).ok()?;
        Some(hex::encode(hasher.finalize()))
    }
    if id_bytes == Sha256::output_size() {
        hash::<Sha256>(size, content)
    } else {
        hash::<sha1::Sha1>(size, content)
    }
}
