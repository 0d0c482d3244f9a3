//! Writes a layer, which is a tar of changes to an image. The layer respects the directories,
//! symlinks and users of the image beneath it.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use belljar_images::{FileInfo, FileKind, Files, LayerWriter};
use tracing::debug;

use super::Error as BuildError;
use crate::{Error, Result};

/// The most that is read of `/etc/passwd` or `/etc/group`.
const MAX_ACCOUNT_FILE_BYTES: u64 = 16 << 20;

/// A layer that is being written, and the image beneath it.
pub(super) struct Overlay<'a> {
    image: &'a dyn Files,
    writer: LayerWriter,
    /// The user and group ids that `--chown` asks for.
    pub owner: Option<(u32, u32)>,
    /// The directories that this layer adds to the image.
    new_directories: HashSet<PathBuf>,
    /// The first path written for each source inode. Later paths become hard links to it.
    first_paths: HashMap<usize, PathBuf>,
}

impl<'a> Overlay<'a> {
    /// Starts a layer in the file `layer`. `chown` is the `USER[:GROUP]` that owns what is added.
    /// Fails if `chown` has a name that the image does not know.
    pub fn new(image: &'a dyn Files, chown: Option<&str>, layer: File) -> Result<Self> {
        Ok(Self {
            image,
            writer: LayerWriter::new(layer),
            owner: chown.map(|spec| resolve_owner(image, spec)).transpose()?,
            new_directories: HashSet::new(),
            first_paths: HashMap::new(),
        })
    }

    /// Returns whether `path` is a directory, or `None` if it does not exist.
    pub fn is_directory(&self, path: &Path) -> io::Result<Option<bool>> {
        if let Some(info) = self.image.info(path)? {
            return Ok(Some(info.kind == FileKind::Directory));
        }
        Ok(self.new_directories.contains(path).then_some(true))
    }

    /// Adds `path` and each of its parents that the image lacks.
    pub fn make_directories(&mut self, path: &Path) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let mut info = FileInfo::new(FileKind::Directory, 0o755, now.cast_signed());
        info.owner = self.owner.unwrap_or_default();
        let mut prefix = PathBuf::new();
        for name in path {
            prefix.push(name);
            if self.is_directory(&prefix)? != Some(true) {
                self.add(&prefix, info.clone(), &mut io::empty())?;
            }
        }
        Ok(())
    }

    /// Adds one entry. Fails if that would replace a directory with a file, or the reverse.
    ///
    /// A directory is merged into the image's, even through a symlink such as `/lib`. A file whose
    /// source inode was added before becomes a hard link.
    pub fn add(
        &mut self,
        path: &Path,
        mut info: FileInfo,
        content: &mut dyn Read,
    ) -> io::Result<()> {
        let is_directory = info.kind == FileKind::Directory;
        let real = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !is_directory => self.image.resolve(parent)?.join(name),
            _ => self.image.resolve(path)?,
        };
        match self.is_directory(&real)? {
            Some(found) if found != is_directory => {
                let there = if found { "a directory" } else { "a file" };
                return Err(io::Error::other(format!(
                    "the image has {there} at {:?}",
                    Path::new("/").join(real)
                )));
            }
            Some(true) if real != path => return Ok(()),
            None if is_directory => {
                self.new_directories.insert(real.clone());
            }
            _ => {}
        }

        if let Some(inode) = info.inode.filter(|_| !is_directory) {
            let first = self
                .first_paths
                .entry(inode)
                .or_insert_with(|| real.clone());
            if *first != real {
                info.kind = FileKind::HardLink(first.clone());
            }
        }
        self.writer.add(&real, &info, content)
    }

    /// Writes the end of the layer's tar.
    pub fn finish(self) -> Result<()> {
        self.writer.finish().map_err(Error::io("write the layer"))
    }
}

/// Returns the user and group ids for `USER[:GROUP]`. Each is a number or a name in the image.
fn resolve_owner(image: &dyn Files, spec: &str) -> Result<(u32, u32)> {
    let Some((user, group)) = spec.split_once(':') else {
        return look_up_ids(image, "/etc/passwd", spec);
    };
    let (uid, _) = look_up_ids(image, "/etc/passwd", user)?;
    let (gid, _) = look_up_ids(image, "/etc/group", group)?;
    Ok((uid, gid))
}

/// Returns the id of `name` in the account file `file`, and its group id, which defaults to the id.
/// A number is taken as both ids, and `root` is 0 even if the file lacks it. Any other unknown name
/// is an error.
fn look_up_ids(image: &dyn Files, file: &'static str, name: &str) -> Result<(u32, u32)> {
    if let Ok(id) = name.parse() {
        return Ok((id, id));
    }

    let text = read_account_file(image, file);
    match text.lines().find_map(|line| parse_account(line, name)) {
        Some(ids) => Ok(ids),
        None if name == "root" => Ok((0, 0)),
        None => Err(BuildError::UnknownOwner {
            name: name.into(),
            file,
        }
        .into()),
    }
}

/// Returns the text of an account file, which is empty if the image lacks it.
fn read_account_file(image: &dyn Files, file: &str) -> String {
    let mut bytes = Vec::new();
    let read = image
        .resolve(file.as_ref())
        .and_then(|path| image.open(&path))
        .and_then(|reader| reader.take(MAX_ACCOUNT_FILE_BYTES).read_to_end(&mut bytes));
    if let Err(error) = read {
        debug!(%error, file, "cannot read the image's account file, so it defines no names");
    }

    String::from_utf8_lossy(&bytes).into_owned()
}

/// A user of an image.
pub(super) struct Account {
    /// The user id and the group id.
    pub ids: (u32, u32),
    pub home: String,
}

/// Returns the account of an image's default `USER[:GROUP]`, if its `/etc/passwd` has one.
pub(super) fn account_of(image: &dyn Files, spec: &str) -> Option<Account> {
    let user = spec
        .split(':')
        .next()
        .filter(|it| !it.is_empty())
        .unwrap_or("root");
    read_account_file(image, "/etc/passwd")
        .lines()
        .find_map(|line| match Vec::from_iter(line.split(':'))[..] {
            [name, _, uid, gid, _, home, ..] if name == user || uid == user => Some(Account {
                ids: (uid.parse().ok()?, gid.parse().ok()?),
                home: home.into(),
            }),
            _ => None,
        })
}

/// Returns the ids in a line of the form `name:password:id:gid:…`, if the line is for `name`.
fn parse_account(line: &str, name: &str) -> Option<(u32, u32)> {
    let rest = line.strip_prefix(name)?.strip_prefix(':')?;
    let mut fields = rest.split(':').skip(1);
    let id = fields.next()?.parse().ok()?;
    let gid = fields.next().and_then(|gid| gid.parse().ok());
    Some((id, gid.unwrap_or(id)))
}

/// Writes a layer that creates the directory `path` and its missing parents, owned by `user`. The
/// layer is empty if `image` has the directory already.
pub(super) fn make_directory(
    image: &dyn Files,
    path: &Path,
    user: &str,
    layer: File,
) -> Result<()> {
    let mut output = Overlay::new(image, None, layer)?;
    // A stage may name its user before it creates the account. Root then owns the directory.
    output.owner = resolve_owner(image, user).ok();
    let made = image
        .resolve(path)
        .and_then(|real| output.make_directories(&real));
    made.map_err(Error::file("make", path))?;
    output.finish()
}
