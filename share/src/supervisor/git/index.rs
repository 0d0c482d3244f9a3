//! Reads the file names in a git index (gitformat-index(5)). Running `git ls-files` instead would
//! also run the repository's `core.fsmonitor`.

use std::io;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::common::disk::{MAX_PATH_BYTES, RootDir, is_errno, parent};
use crate::common::git::{Config, GitEnvironment, path_from_bytes, pointer_target};

const MAX_INDEX_BYTES: u64 = 512 << 20;
/// The size of the times, device, inode, mode, owner and file size at the start of each entry.
const STAT_BYTES: usize = 40;
/// The bit in an entry's flags which says that two more bytes of flags follow.
const EXTENDED_FLAG: u16 = 0x4000;

/// Calls `visit` with each path that the workspace's repository tracks. Reads the paths from the
/// index, and may report one twice. Does nothing if there is no repository or no index. Fails if
/// the index is damaged or too large.
pub(crate) fn for_each_tracked_path(
    git_env: &GitEnvironment,
    mut visit: impl FnMut(&Path),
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
    let extensions = read_entries(&index, id_bytes, &mut visit).ok_or_else(damaged)?;
    if let Some(id) = shared_index(extensions, id_bytes) {
        let name = dir.join(format!("sharedindex.{id}"));
        let shared = root.read(&name, MAX_INDEX_BYTES)?;
        read_entries(&shared, id_bytes, &mut visit).ok_or_else(damaged)?;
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

/// Consumes a big-endian 32-bit number.
fn take_u32(input: &mut &[u8]) -> Option<usize> {
    let bytes = input.split_off(..4)?.try_into().ok()?;
    u32::from_be_bytes(bytes).try_into().ok()
}

/// Calls `visit` with the name of each entry, and returns the extensions that follow the entries.
/// Returns `None` if the index is malformed. `id_bytes` is the size of an object id.
pub(crate) fn read_entries<'a>(
    index: &'a [u8],
    id_bytes: usize,
    visit: &mut impl FnMut(&Path),
) -> Option<&'a [u8]> {
    let mut input = index.strip_prefix(b"DIRC")?;
    let version = take_u32(&mut input).filter(|version| (2..=4).contains(version))?;
    let mut name = Vec::new();
    for _ in 0..take_u32(&mut input)? {
        let before = input.len();
        input.split_off(..STAT_BYTES + id_bytes)?;
        let flags = u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?);
        if flags & EXTENDED_FLAG != 0 {
            input.split_off(..2)?;
        }

        // In version 4, an entry gives the number of bytes to drop from the previous name, and a
        // suffix to add.
        let dropped = if version == 4 {
            take_varint(&mut input)?
        } else {
            name.len()
        };
        name.truncate(name.len().checked_sub(dropped)?);
        let length = input
            .iter()
            .take(MAX_PATH_BYTES + 1)
            .position(|&b| b == 0)?;
        name.extend(input.split_off(..length)?);

        // A name ends with a NUL. Before version 4, more NULs pad the entry to a multiple of 8
        // bytes.
        let used = before - input.len();
        input.split_off(..if version == 4 { 1 } else { 8 - used % 8 })?;
        if name.len() > MAX_PATH_BYTES {
            return None;
        }
        if !name.is_empty() {
            visit(path_from_bytes(&name));
        }
    }
    Some(input)
}

/// Consumes a number in git's variable-length encoding.
fn take_varint(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *input.split_off_first()?;
        value = value.checked_add((byte & 0x7f).into())?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

/// Returns the id of the shared index that holds most of a split index's entries, or `None` if the
/// index is not split.
pub(crate) fn shared_index(mut extensions: &[u8], id_bytes: usize) -> Option<String> {
    loop {
        let signature = extensions.split_off(..4)?;
        let length = take_u32(&mut extensions)?;
        let body = extensions.split_off(..length)?;
        if signature == b"link" {
            let id = body
                .get(..id_bytes)
                .filter(|id| id.iter().any(|&b| b != 0))?;
            return Some(hex::encode(id));
        }
    }
}
