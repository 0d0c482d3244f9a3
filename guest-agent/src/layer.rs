//! What a build step changed, as the tar of an OCI layer.
//!
//! The overlay's upper directory tells which names changed. Their content is read through the
//! overlay itself, which hides its own attributes and knows where a renamed directory's files are.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar_protocol::{Id, Open};
use rustix::mount::{self, MountFlags, UnmountFlags};
use tar::{EntryType, Header};

use crate::disks::Disks;
use crate::{host, trust};

const OURS: &str = "/run/belljar";
/// The root again, without what is mounted beneath it.
const MERGED: &str = "/run/belljar/root";
const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
const XATTR_BYTES: usize = 64 << 10;
const LARGEST_BUNDLE: u64 = 4 << 20;

/// Lets a step write to the image's own `/run`, as it could in a container.
pub fn uncover_run() -> Result<()> {
    mount::unmount("/run", UnmountFlags::DETACH).context("unmount /run")?;
    fs::create_dir_all(OURS)?;
    mount::mount("tmpfs", OURS, "tmpfs", MountFlags::empty(), c"mode=755")
        .with_context(|| format!("mount tmpfs on {OURS}"))
}

/// What the set-up wrote to the root. It belongs to the sandbox, and so stays out of the layer.
pub struct Baseline {
    disks: Disks,
    placed: HashMap<PathBuf, Metadata>,
    bundles: Vec<(PathBuf, Vec<u8>)>,
    ca_pem: String,
}

impl Baseline {
    /// Looks at a guest that has just been set up.
    pub fn take(disks: Disks, ca_pem: String) -> Result<Self> {
        let (mut placed, mut directories) = (HashMap::new(), vec![PathBuf::new()]);
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(disks.upper().join(&directory))? {
                let entry = entry?;
                let (path, metadata) = (directory.join(entry.file_name()), entry.metadata()?);
                directories.extend(metadata.is_dir().then(|| path.clone()));
                placed.insert(path, metadata);
            }
        }
        let bundles = trust::BUNDLES
            .iter()
            .filter_map(|path| Some((fs::canonicalize(path).ok()?, fs::read(path).ok()?)));
        Ok(Self {
            disks,
            placed,
            bundles: bundles.collect(),
            ca_pem,
        })
    }

    /// Sends all that has changed since. No other process may be running.
    pub fn export(&self, stream: Id) -> Result<()> {
        let mut placed = self.placed.clone();
        // A bundle that the step rebuilt is the step's, but for our certificate.
        for (path, content) in &self.bundles {
            if fs::read(path).ok().as_ref() != Some(content) {
                placed.remove(path.strip_prefix("/")?);
            }
        }
        trust::withdraw(&self.ca_pem).context("take the sandbox's certificate out")?;
        fs::create_dir_all(MERGED)?;
        mount::mount_bind("/", MERGED).context("mount the root again")?;

        let stream = host::open(&Open::Stream(stream))?;
        let mut frames = BufWriter::with_capacity(host::PIECE, host::Frames(&stream));
        let mut walk = Walk {
            baseline: self,
            placed,
            tar: tar::Builder::new(&mut frames),
            withheld: Vec::new(),
            first_names: HashMap::new(),
            buffer: vec![0; XATTR_BYTES],
        };
        let mut ahead = self.children(Path::new(""), false)?;
        while let Some((path, is_whole)) = ahead.pop() {
            let children = walk.visit(&path, is_whole);
            ahead
                .extend(children.with_context(|| format!("put /{} in the layer", path.display()))?);
        }
        walk.tar.finish()?;
        drop(walk);
        frames.flush()?;
        Ok(host::send(io::empty(), &stream)?)
    }

    /// Last name first. In a directory that `is_whole`, every name counts as changed.
    fn children(&self, path: &Path, is_whole: bool) -> Result<Vec<(PathBuf, bool)>> {
        let root = if is_whole {
            MERGED.into()
        } else {
            self.disks.upper()
        };
        let mut children = fs::read_dir(root.join(path))?
            .map(|entry| Ok((path.join(entry?.file_name()), is_whole)))
            .collect::<Result<Vec<_>>>()?;
        children.sort_by(|a, b| b.cmp(a));
        Ok(children)
    }
}

struct Walk<'a, W: Write> {
    baseline: &'a Baseline,
    placed: HashMap<PathBuf, Metadata>,
    tar: tar::Builder<W>,
    /// Directories of the set-up's, which are written only if something in them is.
    withheld: Vec<PathBuf>,
    /// For files with hard links, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Walk<'_, W> {
    /// Writes one entry, and returns those to visit beneath it.
    fn visit(&mut self, path: &Path, is_whole: bool) -> Result<Vec<(PathBuf, bool)>> {
        let disks = &self.baseline.disks;
        self.withheld.retain(|parent| path.starts_with(parent));
        let placed = self.placed.get(path).cloned();
        if placed.as_ref().is_some_and(|placed| !placed.is_dir()) {
            return Ok(Vec::new());
        }
        let name = path.file_name().unwrap_or_default().as_bytes();
        ensure!(
            !name.starts_with(WHITEOUT.as_bytes()),
            "there a name that begins with `{WHITEOUT}` would delete a file"
        );
        let metadata = match fs::symlink_metadata(Path::new(MERGED).join(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let marker = [WHITEOUT.as_bytes(), name].concat();
                self.mark(&path.with_file_name(std::ffi::OsString::from_vec(marker)))?;
                return Ok(Vec::new());
            }
            metadata => metadata?,
        };
        let look = |metadata: &Metadata| (metadata.mode(), metadata.uid(), metadata.gid());
        if placed.is_some_and(|placed| look(&placed) == look(&metadata)) {
            self.withheld.push(path.into());
        } else {
            self.write_parents()?;
            self.write(path, &metadata)?;
        }
        if !metadata.is_dir() {
            return Ok(Vec::new());
        }
        if is_whole {
            return self.baseline.children(path, true);
        }
        let has =
            |name: &str| rustix::fs::lgetxattr(disks.upper().join(path), name, &mut [0; 0]).is_ok();
        let is_replaced = has("trusted.overlay.opaque") || has("trusted.overlay.redirect");
        let was_directory =
            fs::symlink_metadata(disks.image().join(path)).is_ok_and(|old| old.is_dir());
        if is_replaced && was_directory {
            self.mark(&path.join(OPAQUE))?;
        }
        self.baseline.children(path, is_replaced || !was_directory)
    }

    fn write_parents(&mut self) -> Result<()> {
        for parent in std::mem::take(&mut self.withheld) {
            self.write(
                &parent,
                &fs::symlink_metadata(Path::new(MERGED).join(&parent))?,
            )?;
        }
        Ok(())
    }

    fn mark(&mut self, marker: &Path) -> Result<()> {
        self.write_parents()?;
        let mut header = Header::new_gnu();
        header.set_mode(0);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        Ok(self.tar.append_data(&mut header, marker, io::empty())?)
    }

    fn write(&mut self, path: &Path, metadata: &Metadata) -> Result<()> {
        let (source, kind) = (Path::new(MERGED).join(path), metadata.file_type());
        if kind.is_socket() {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_size(0);
        let mut records = self.xattrs(&source)?;
        let mut content: Box<dyn Read> = Box::new(io::empty());

        let first_name = (!kind.is_dir() && metadata.nlink() > 1).then(|| {
            let entry = self.first_names.entry((metadata.dev(), metadata.ino()));
            entry.or_insert_with(|| path.into()).clone()
        });
        let mut target = first_name.filter(|first| first != path);
        if target.is_some() {
            header.set_entry_type(EntryType::Link);
        } else if kind.is_symlink() {
            target = Some(fs::read_link(&source)?);
        } else if kind.is_char_device() || kind.is_block_device() {
            header.set_device_major(rustix::fs::major(metadata.rdev()))?;
            header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        } else if kind.is_file() && may_be_bundle(path, metadata) {
            let bundle = trust::without(&fs::read(&source)?, &self.baseline.ca_pem);
            header.set_size(bundle.len() as u64);
            content = Box::new(io::Cursor::new(bundle));
        } else if kind.is_file() {
            header.set_size(metadata.len());
            content = Box::new(File::open(&source)?);
        }
        if let Some(target) = target.map(|target| target.into_os_string().into_vec())
            && header.set_link_name_literal(&target).is_err()
        {
            records.push(("linkpath".into(), target));
        }
        if !records.is_empty() {
            let records = records.iter().map(|(key, value)| (&key[..], &value[..]));
            self.tar.append_pax_extensions(records)?;
        }
        Ok(self.tar.append_data(&mut header, path, content)?)
    }

    /// As PAX records.
    fn xattrs(&mut self, path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
        let length = rustix::fs::llistxattr(path, &mut self.buffer[..])?;
        let names = String::from_utf8(self.buffer[..length].to_vec())?;
        let records = names.split_terminator('\0').map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut self.buffer[..])?;
            Ok((
                format!("SCHILY.xattr.{name}"),
                self.buffer[..length].to_vec(),
            ))
        });
        records.collect()
    }
}

/// Steps copy the system's bundle about, and add it to others.
fn may_be_bundle(path: &Path, metadata: &Metadata) -> bool {
    let is_named = path
        .extension()
        .is_some_and(|end| end == "pem" || end == "crt");
    is_named && metadata.len() <= LARGEST_BUNDLE
}
