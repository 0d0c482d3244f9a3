//! Lists the files that git tracks in a shared directory, for the jailed file server. The server
//! cannot read an index itself, because the git directory may be outside the shares.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

use super::environment::outer_git_dir;
use super::for_each_tracked_path;
use crate::common::disk::{RootDir, fail};
use crate::common::git::GitEnvironment;
use crate::common::view::View;

/// An index that compresses its paths can list far more than its own size.
const MAX_LIST_BYTES: usize = 512 << 20;

/// Returns a file with the paths beneath `dir` that the nearest checkout at or above `dir` tracks.
/// `dir` and the paths are relative to `view`, and each path ends with a NUL.
pub(crate) fn list_tracked(view: &View, dir: &Path) -> io::Result<File> {
    let is_plain = |path: &Path| {
        path.components()
            .all(|it| matches!(it, Component::Normal(_)))
    };
    if !is_plain(dir) || !view.host.has_dir(dir)? {
        return fail(Errno::NOENT);
    }
    let absolute = view.config.path.join(dir);
    let mut list = Vec::new();
    if let Some(checkout) = absolute.ancestors().find(|it| it.join(".git").exists()) {
        let git_env = GitEnvironment {
            workspace: checkout.components().collect(),
            outer: outer_git_dir(&RootDir::new(Path::new("/"))?, checkout),
            ..GitEnvironment::default()
        };
        let prefix = absolute.strip_prefix(checkout).map_err(io::Error::other)?;
        for_each_tracked_path(&git_env, |path| {
            if let Ok(inside) = path.strip_prefix(prefix)
                && is_plain(inside)
                && list.len() <= MAX_LIST_BYTES
            {
                list.extend(dir.join(inside).as_os_str().as_bytes());
                list.push(0);
            }
        })?;
    }
    if list.len() > MAX_LIST_BYTES {
        return fail(Errno::FBIG);
    }
    let mut file = File::from(memfd_create("tracked", MemfdFlags::CLOEXEC)?);
    file.write_all(&list)?;
    file.rewind()?;
    Ok(file)
}
