//! Reads one policy or environment file.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{self, Path};

use belljar_policy::import::{self, Context, Import};
use belljar_policy::{Document, MAX_FILE_BYTES};
use belljar_supervisor::real_path;
use tracing::debug;

use super::Error;
use crate::Dirs;

/// Reads a file of `NAME=VALUE` lines. A name without a value stands for the host's variable.
pub fn env_file(path: &Path) -> Result<Vec<(String, Option<String>)>, Error> {
    Ok(belljar_policy::env_file::parse(
        &path.to_string_lossy(),
        &read(path)?,
    )?)
}

/// Reads a policy file in belljar's format or another tool's, and converts it for a sandbox in
/// `workspace`. Its host paths are made absolute.
pub fn import(dirs: &Dirs, workspace: &Path, path: &Path) -> Result<Import, Error> {
    let directory = directory_of(path);
    let directory =
        super::guard::resolve_parent(&directory).unwrap_or_else(|| real_path(&directory));
    let context = Context {
        workspace: &real_path(workspace),
        home: &real_path(&dirs.home),
        directory: &directory,
        resolve_links: &real_path,
    };
    let mut import = import::read(&path.to_string_lossy(), &read(path)?, context)?;
    debug!(?path, format = ?import.format, "read a policy file");
    make_paths_absolute(&mut import.document, &directory, &dirs.home);
    Ok(import)
}

/// Reads a policy file in belljar's own format, if it exists.
pub(super) fn read_layer(path: &Path, home: &Path) -> Result<Option<Document>, Error> {
    let Some(text) = read_if_present(path)? else {
        return Ok(None);
    };
    debug!(?path, "read a policy file");
    parse(path, &text, home).map(Some)
}

/// Parses `text`, which was read from the policy file `path`, and makes its host paths absolute.
pub(super) fn parse(path: &Path, text: &str, home: &Path) -> Result<Document, Error> {
    let mut document = Document::parse(&path.to_string_lossy(), text)?;
    make_paths_absolute(&mut document, &directory_of(path), home);
    Ok(document)
}

/// Returns the absolute path of the directory that contains `file`.
pub(super) fn directory_of(file: &Path) -> path::PathBuf {
    // This fails only if `file` is empty or the current directory has been removed.
    let mut directory = path::absolute(file).unwrap_or_else(|_| file.to_owned());
    directory.pop();
    directory
}

/// Makes the host paths in `document` absolute, so that they mean the same wherever belljar is run.
/// These are the secrets' files, the paths in their commands, the volumes and a local image. `~`
/// stands for `home`, and other relative paths start at `directory`.
pub(super) fn make_paths_absolute(document: &mut Document, directory: &Path, home: &Path) {
    let absolute = |path: &Path| -> path::PathBuf {
        path.strip_prefix("~")
            .map_or_else(|_| directory.join(path), |rest| home.join(rest))
            .components()
            .collect()
    };
    let absolute_text = |text: &str| absolute(Path::new(text)).to_string_lossy().into_owned();

    for secret in document
        .secrets
        .values_mut()
        .map(|secret| &mut secret.value)
    {
        secret.file = secret.file.as_deref().map(absolute);
        for (position, word) in secret.command.iter_mut().flatten().enumerate() {
            let is_program = position == 0 && word.contains('/');
            if is_program
                || ["./", "../", "~/"]
                    .iter()
                    .any(|start| word.starts_with(start))
            {
                *word = absolute_text(word);
            }
        }
    }

    for volume in &mut document.volumes {
        volume.value.source = absolute_text(&volume.value.source);
    }

    if let Some(image) = document.image.as_mut().map(|image| &mut image.value) {
        if let Some(layout) = image.strip_prefix("oci:") {
            *image = format!("oci:{}", absolute_text(layout));
        } else if image.starts_with("~/") || belljar_images::local_path(image).is_some() {
            *image = absolute_text(image);
        }
    }
}

/// Reads a file that the user named, which may be a pipe.
pub(super) fn read(path: &Path) -> Result<String, Error> {
    File::open(path)
        .and_then(read_text)
        .map_err(|error| Error::Read(path.into(), error))
}

/// Reads a file that belljar looks for by itself, and returns `None` if it does not exist.
///
/// A broken symlink or an unreadable file is an error, because it may have held deny rules.
pub(crate) fn read_if_present(path: &Path) -> Result<Option<String>, Error> {
    if is_absent(path) {
        return Ok(None);
    }
    crate::files::open_regular(path)
        .and_then(read_text)
        .map(Some)
        .map_err(|error| Error::Read(path.into(), error))
}

/// Whether nothing is at `path`, not even a broken symlink.
pub(super) fn is_absent(path: &Path) -> bool {
    path.symlink_metadata()
        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// Reads a file of limited size as UTF-8.
fn read_text(file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over the limit of 4 MB"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = before.split(|&byte| byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8. Save the file as UTF-8"))
    })
}
