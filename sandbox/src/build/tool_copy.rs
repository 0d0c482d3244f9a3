//! Writes the layers of tools that need no guest: a copy of the host's installation, and the
//! profile that puts the tools on a login shell's `PATH`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belljar_images::{FileInfo, FileKind, Files, LayerWriter};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::overlay::account_of;
use crate::tools::contents::{self, Contents, Entry};
use crate::tools::scripts::TOOLS_DIR;
use crate::tools::{HostCopy, Obstacle, libraries};
use crate::{Error, Result, files};

const PROFILE: &str = "/etc/profile.d/belljar-tools.sh";
const SEARCHABLE_BY_ALL: u32 = 0o011;

/// Returns the guest's directory of links to the copied tools' programs.
pub(super) fn links_dir() -> PathBuf {
    Path::new(TOOLS_DIR).join("bin")
}

/// Writes the layer with the host's installation, at the same path. `user` is the image's. If the
/// installation cannot run in `image`, returns why and writes nothing.
pub(super) fn write_copy(
    copy: &HostCopy,
    image: &dyn Files,
    user: &str,
    layer: File,
) -> Result<Option<Obstacle>> {
    let prefix = &copy.installation.prefix;
    let layout = copy.installation.layout.clone().unwrap_or_default();
    let mut output = Additions::new(image, layer);
    let programs = contents::programs(prefix, &layout);
    for program in &programs {
        if output
            .exists(program)
            .map_err(Error::file("find", program))?
        {
            return Ok(Some(Obstacle::Occupied(program.clone())));
        }
    }

    let mut contents: Contents = contents::list(prefix, &layout)?;
    if let Err(obstacle) = libraries::add_missing(&mut contents, image) {
        return Ok(Some(obstacle));
    }
    for alias in &copy.installation.aliases {
        contents.insert(alias.clone(), Entry::Symlink(prefix.clone()));
    }
    for program in &programs {
        let is_script =
            (program.extension()).is_some_and(|it| it.as_encoded_bytes().ends_with(b"js"));
        let name = if is_script {
            program.file_stem()
        } else {
            program.file_name()
        };
        let link = links_dir().join(name.unwrap_or_default());
        contents.insert(link, Entry::Symlink(program.clone()));
    }

    // As on the host, the user can install into a toolchain in the home directory.
    output.owned = copy
        .home
        .clone()
        .zip(account_of(image, user).map(|it| it.ids));
    for (path, entry) in &contents {
        let added = output.add(path, entry, programs.contains(path));
        added.map_err(Error::file("copy", path))?;
    }
    output.finish().map(|()| None)
}

/// Writes the layer that makes a login shell, which resets `PATH`, put `directories` first.
pub(super) fn write_profile(directories: &[String], image: &dyn Files, layer: File) -> Result<()> {
    let mut text = String::new();
    for directory in directories.iter().rev() {
        // Only a NUL cannot be quoted, and no path has one.
        let word = shlex::try_quote(directory).unwrap_or_default();
        text += &format!("case :$PATH: in *:{word}:*) ;; *) PATH={word}:$PATH ;; esac\n");
    }
    let mut output = Additions::new(image, layer);
    let info = FileInfo::new(FileKind::File(text.len() as u64), 0o644, 0);
    let written = output.write(Path::new(PROFILE), info, text.as_bytes());
    written.map_err(Error::file("write", Path::new(PROFILE)))?;
    output.finish()
}

/// A layer that only adds to an image. Every user can read what it adds.
struct Additions<'a> {
    image: &'a dyn Files,
    writer: LayerWriter,
    /// A directory, and the user and group of what is added in it. Root owns the rest.
    owned: Option<(PathBuf, (u32, u32))>,
    /// The paths that need no further entry.
    done: HashSet<PathBuf>,
}

impl<'a> Additions<'a> {
    fn new(image: &'a dyn Files, layer: File) -> Self {
        Self {
            image,
            writer: LayerWriter::new(layer),
            owned: None,
            done: HashSet::from(["/".into()]),
        }
    }

    /// Returns `path` as the image has it, without following a symlink at its end.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let parent = self.image.resolve(path.parent().unwrap_or(path))?;
        Ok(parent.join(path.file_name().unwrap_or_default()))
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.image.info(&self.resolve(path)?)?.is_some())
    }

    /// Adds an entry, unless the image has something at `path`.
    fn add(&mut self, path: &Path, entry: &Entry, is_program: bool) -> io::Result<()> {
        match entry {
            Entry::Directory => self.make_reachable(path),
            _ if self.exists(path)? => Ok(()),
            Entry::Symlink(target) => {
                let info = FileInfo::new(FileKind::Symlink(target.clone()), 0o777, 0);
                self.write(path, info, io::empty())
            }
            Entry::File(source) => {
                // The path was real when it was listed, and must not lead elsewhere now.
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = openat2(CWD, source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
                let file = files::require_regular(file.into())?;
                let metadata = file.metadata()?;
                let is_executable = is_program || metadata.mode() & 0o111 != 0;
                let mode = if is_executable { 0o755 } else { 0o644 };
                // Python uses a compiled module only if its source still has the same time.
                let info = FileInfo::new(FileKind::File(metadata.len()), mode, metadata.mtime());
                self.write(path, info, file)
            }
        }
    }

    /// Creates the directory `path` and its parents. One that the image has, such as `/root`, is
    /// made searchable by every user.
    fn make_reachable(&mut self, path: &Path) -> io::Result<()> {
        if self.done.contains(path) {
            return Ok(());
        }
        self.make_reachable(path.parent().unwrap_or(Path::new("/")))?;
        self.done.insert(path.into());
        let real = self.image.resolve(path)?;
        let mut info = match self.image.info(&real)? {
            None => self.with_owner(path, FileInfo::new(FileKind::Directory, 0o755, 0)),
            Some(info) if info.kind != FileKind::Directory => {
                return Err(io::Error::other(format!(
                    "the image has a file at {path:?}"
                )));
            }
            Some(info) if info.mode & SEARCHABLE_BY_ALL == SEARCHABLE_BY_ALL => return Ok(()),
            Some(info) => info,
        };
        info.mode |= SEARCHABLE_BY_ALL;
        self.writer.add(&real, &info, io::empty())
    }

    fn write(&mut self, path: &Path, info: FileInfo, content: impl Read) -> io::Result<()> {
        self.make_reachable(path.parent().unwrap_or(path))?;
        self.done.insert(path.into());
        let info = self.with_owner(path, info);
        self.writer.add(&self.resolve(path)?, &info, content)
    }

    fn with_owner(&self, path: &Path, mut info: FileInfo) -> FileInfo {
        if let Some((directory, owner)) = &self.owned
            && path.starts_with(directory)
        {
            info.owner = *owner;
        }
        info
    }

    fn finish(self) -> Result<()> {
        self.writer.finish().map_err(Error::io("write the layer"))
    }
}
