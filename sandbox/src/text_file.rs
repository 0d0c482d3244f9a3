//! Reads a text file of a project, which a guest or a stranger may have written.

use std::io;
use std::path::{Path, PathBuf};

use belljar_supervisor::real_path;

use crate::{Error, Result};

/// The size of the largest Dockerfile, `.dockerignore`, `devcontainer.json` or Compose file.
pub(crate) const MAX_FILE_BYTES: usize = 1 << 20;

/// Reads the file at `path`. Fails unless it is a regular file within the size limit.
///
/// Also fails if the file is a symlink from one of `project_dirs` to outside them, because error
/// messages quote the file.
pub(crate) fn read_bytes(path: &Path, project_dirs: &[PathBuf]) -> Result<Vec<u8>> {
    let is_in_project = |path: &Path| {
        let real = real_path(path);
        project_dirs.iter().any(|dir| real.starts_with(dir))
    };
    let read = || {
        let absolute = std::path::absolute(path)?;
        if absolute.parent().is_some_and(is_in_project) && !is_in_project(path) {
            return Err(io::Error::other(
                "it is a link that leads out of the project. If you mean that file, name it",
            ));
        }
        let file = crate::files::open_regular(path)?;
        crate::files::read_with_limit(file, MAX_FILE_BYTES as u64)
    };
    read().map_err(Error::file("read", path))
}

/// Like [`read_bytes`], and also fails unless the file is UTF-8 text.
pub(crate) fn read_text(path: &Path, project_dirs: &[PathBuf]) -> Result<String> {
    let bytes = read_bytes(path, project_dirs)?;
    let cause = if bytes.contains(&b'\r') && !bytes.contains(&b'\n') {
        "its lines end in CR alone. Save it with LF or CRLF"
    } else {
        match String::from_utf8(bytes) {
            Ok(text) if !text.contains('\0') => return Ok(text),
            _ => "it is not UTF-8 text. Save it as UTF-8",
        }
    };
    Err(Error::file("read", path)(io::Error::other(cause)))
}
