//! Exports the changes of a build step as an OCI image layer. A build step is one command of an
//! image build, which runs in a sandbox of its own.
//!
//! A layer is a tar file of every added or changed entry. An empty file `.wh.NAME` (a whiteout)
//! marks `NAME` as deleted, and `.wh..wh..opq` marks a directory whose earlier contents are all
//! deleted.
//!
//! The root is an overlay, whose upper directory shows which entries changed. Their contents are
//! read through the overlay itself, which hides overlayfs's own extended attributes and finds a
//! renamed directory's files.
//!
//! The sandbox's set-up also writes files, such as `/etc/hosts`, and adds the sandbox's root
//! certificate to the CA bundles (files of trusted certificates). Neither belongs in the layer,
//! but what the step itself adds to `/etc/hosts` or to a trust store does.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar_protocol::{Id, Open};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use tar::{EntryType, Header};

use crate::disks::Disks;
use crate::{files, host, java, mounts, trust};

const RUN_DIRECTORY: &str = "/run/belljar";
/// A bind mount of the overlay root, which shows it without the file systems mounted beneath it.
const MERGED: &str = "/run/belljar/root";
const WHITEOUT_PREFIX: &str = ".wh.";
const OPAQUE_MARKER: &str = ".wh..wh..opq";
/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
const MAX_XATTR_BYTES: usize = 64 << 10;
/// A larger file is not searched for the sandbox's certificate.
const MAX_BUNDLE_BYTES: u64 = 4 << 20;

/// Unmounts the tmpfs on `/run`, so that a step can write to the image's own `/run` as it could in
/// a container. Mounts a new tmpfs on [`RUN_DIRECTORY`] for the guest agent's files.
pub fn expose_image_run_directory() -> Result<()> {
    unmount("/run", UnmountFlags::DETACH).context("unmount /run")?;
    mounts::mount(
        "tmpfs",
        RUN_DIRECTORY,
        "tmpfs",
        MountFlags::empty(),
        c"mode=755",
    )
}

/// A record of what the set-up wrote to the root. Those files are specific to this sandbox, and so
/// are left out of the layer.
pub struct Baseline {
    disks: Disks,
    /// Every entry that the set-up left in the upper directory, by its path relative to the root.
    setup_entries: HashMap<PathBuf, Metadata>,
    /// The real path and the contents of each file of the set-up that a step may add to: the CA
    /// bundles, Java's trust stores and `/etc/hosts`.
    editable: Vec<(PathBuf, Vec<u8>)>,
    ca_pem: String,
    hostname: String,
}

/// An entry that the export has yet to visit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PendingEntry {
    /// The path relative to the root.
    path: PathBuf,
    /// Whether the entry is inside a new or replaced directory, where every entry counts as
    /// changed.
    in_new_directory: bool,
}

impl Baseline {
    /// Lists the upper directory and reads the editable files. Call this when the set-up has
    /// finished, before the step runs.
    pub fn record(disks: Disks, ca_pem: String, hostname: String) -> Result<Self> {
        let mut setup_entries = HashMap::new();
        let mut directories = vec![PathBuf::new()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(disks.upper().join(&directory))? {
                let entry = entry?;
                let path = directory.join(entry.file_name());
                let metadata = entry.metadata()?;
                if metadata.is_dir() {
                    directories.push(path.clone());
                }
                setup_entries.insert(path, metadata);
            }
        }

        let java_stores = setup_entries
            .keys()
            .filter(|path| path.ends_with(java::STORE_NAME))
            .map(|path| Path::new("/").join(path));
        let paths = trust::BUNDLES.into_iter().chain([files::HOSTS]);
        // An image has only some of the bundles.
        let editable = paths
            .map(PathBuf::from)
            .chain(java_stores)
            .filter_map(|path| Some((fs::canonicalize(&path).ok()?, fs::read(path).ok()?)))
            .collect();
        Ok(Self {
            disks,
            setup_entries,
            editable,
            ca_pem,
            hostname,
        })
    }

    /// Sends a layer of the changes since the set-up on `stream`. A file that the set-up wrote is
    /// left out even if the step changed it, unless it is one of the editable files.
    ///
    /// This first removes the sandbox's certificate from the guest's trust stores, and mounts
    /// [`MERGED`]. No other process may be running.
    pub fn export_changes(&self, stream: Id) -> Result<()> {
        let mut setup_entries = self.setup_entries.clone();
        for (path, original) in &self.editable {
            let is_unchanged = fs::read(path).is_ok_and(|current| current == *original);
            if !is_unchanged {
                setup_entries.remove(path.strip_prefix("/")?);
                self.remove_own_entries(path)
                    .with_context(|| format!("write {}", path.display()))?;
            }
        }
        trust::remove_certificate(&self.ca_pem).context("remove the sandbox's certificate")?;
        fs::create_dir_all(MERGED)?;
        mounts::bind("/".as_ref(), MERGED.as_ref()).context("bind-mount the root")?;

        let stream = host::open(&Open::Stream(stream))?;
        let mut frames =
            BufWriter::with_capacity(host::MAX_FRAME_BYTES, host::FrameWriter(&stream));
        let mut writer = LayerWriter {
            baseline: self,
            setup_entries,
            tar: tar::Builder::new(&mut frames),
            deferred_directories: Vec::new(),
            hard_link_targets: HashMap::new(),
            xattr_buffer: vec![0; MAX_XATTR_BYTES],
        };
        let mut stack = self.changed_children(Path::new(""), false)?;
        while let Some(entry) = stack.pop() {
            let children = writer
                .visit(&entry)
                .with_context(|| format!("put /{} in the layer", entry.path.display()))?;
            stack.extend(children);
        }
        writer.tar.finish()?;
        drop(writer);

        frames.flush()?;
        // Sending nothing writes only the frame that ends the stream.
        Ok(host::send(io::empty(), &stream)?)
    }

    /// Removes what is specific to this sandbox from `/etc/hosts` or from a Java trust store. Leaves
    /// any other file alone.
    fn remove_own_entries(&self, path: &Path) -> io::Result<()> {
        // The step may have deleted the file, or put a link in its place.
        if !fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file()) {
            return Ok(());
        }
        let contents = fs::read(path)?;
        if path == Path::new(files::HOSTS) {
            let own_line = files::own_hosts_line(&self.hostname);
            fs::write(path, files::without_lines(&contents, &[&own_line]))?;
        } else if let Some(store) = java::without_own_entries(&contents) {
            fs::write(path, store)?;
        }
        Ok(())
    }

    /// Removes this sandbox's entries from a Java trust store, which a runtime may have got during
    /// the step. Returns whether the store belongs in the layer.
    fn clean_java_store(&self, path: &Path) -> io::Result<bool> {
        let store = Path::new(MERGED).join(path);
        let is_only_ours = fs::read(&store).is_ok_and(|store| java::has_only_own_entries(&store));
        if is_only_ours && !self.disks.image().join(path).exists() {
            return Ok(false);
        }
        self.remove_own_entries(&store).map(|()| true)
    }

    /// Returns the changed entries of the directory `path`, in reverse order so that a stack yields
    /// them sorted. If the directory `is_new`, all of its entries count as changed.
    fn changed_children(&self, path: &Path, is_new: bool) -> Result<Vec<PendingEntry>> {
        let root = if is_new {
            MERGED.into()
        } else {
            self.disks.upper()
        };
        let mut children = Vec::new();
        for entry in fs::read_dir(root.join(path))? {
            children.push(PendingEntry {
                path: path.join(entry?.file_name()),
                in_new_directory: is_new,
            });
        }
        children.sort_by(|a, b| b.cmp(a));
        Ok(children)
    }
}

/// Writes the entries of one layer.
struct LayerWriter<'a, W: Write> {
    baseline: &'a Baseline,
    /// The baseline's entries, without the editable files that the step changed.
    setup_entries: HashMap<PathBuf, Metadata>,
    tar: tar::Builder<W>,
    /// Ancestors of the current entry that only the set-up changed. They are written only if
    /// something inside them is.
    deferred_directories: Vec<PathBuf>,
    /// The first path that was written for each file with hard links, by device and inode.
    hard_link_targets: HashMap<(u64, u64), PathBuf>,
    xattr_buffer: Vec<u8>,
}

impl<W: Write> LayerWriter<'_, W> {
    /// Writes `entry` if it belongs in the layer, or a whiteout if it was deleted, and returns the
    /// entries to visit inside it. Fails if the entry's name looks like a whiteout.
    fn visit(&mut self, entry: &PendingEntry) -> Result<Vec<PendingEntry>> {
        let path = entry.path.as_path();
        self.deferred_directories
            .retain(|parent| path.starts_with(parent));
        let after_setup = self.setup_entries.get(path).cloned();
        if after_setup.as_ref().is_some_and(|old| !old.is_dir()) {
            return Ok(Vec::new());
        }

        if path.ends_with(java::STORE_NAME) && !self.baseline.clean_java_store(path)? {
            return Ok(Vec::new());
        }

        let name = path.file_name().unwrap_or_default().as_bytes();
        ensure!(
            !name.starts_with(WHITEOUT_PREFIX.as_bytes()),
            "in a layer, a name that begins with `{WHITEOUT_PREFIX}` would delete a file"
        );
        let metadata = match fs::symlink_metadata(Path::new(MERGED).join(path)) {
            // The entry is in the upper directory but not in the overlay, so it was deleted.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let whiteout = OsString::from_vec([WHITEOUT_PREFIX.as_bytes(), name].concat());
                self.write_marker(&path.with_file_name(whiteout))?;
                return Ok(Vec::new());
            }
            metadata => metadata?,
        };

        if after_setup.is_some_and(|old| same_mode_and_owner(&old, &metadata)) {
            self.deferred_directories.push(path.into());
        } else {
            self.write_deferred_directories()?;
            self.write_entry(path, &metadata)?;
        }
        if !metadata.is_dir() {
            return Ok(Vec::new());
        }
        if entry.in_new_directory {
            return self.baseline.changed_children(path, true);
        }

        // overlayfs marks a directory that was deleted and recreated as opaque, and one that was
        // renamed with a redirect.
        let disks = &self.baseline.disks;
        let has_xattr =
            |name: &str| rustix::fs::lgetxattr(disks.upper().join(path), name, &mut [0; 0]).is_ok();
        let is_replaced =
            has_xattr("trusted.overlay.opaque") || has_xattr("trusted.overlay.redirect");
        let was_directory =
            fs::symlink_metadata(disks.image().join(path)).is_ok_and(|old| old.is_dir());
        if is_replaced && was_directory {
            self.write_marker(&path.join(OPAQUE_MARKER))?;
        }
        self.baseline
            .changed_children(path, is_replaced || !was_directory)
    }

    /// Writes the ancestors that were held back, because an entry inside them is about to be
    /// written.
    fn write_deferred_directories(&mut self) -> Result<()> {
        for directory in std::mem::take(&mut self.deferred_directories) {
            let metadata = fs::symlink_metadata(Path::new(MERGED).join(&directory))?;
            self.write_entry(&directory, &metadata)?;
        }
        Ok(())
    }

    /// Writes any deferred directories, and then an empty file: a whiteout or an opaque marker.
    fn write_marker(&mut self, marker: &Path) -> Result<()> {
        self.write_deferred_directories()?;
        let mut header = Header::new_gnu();
        header.set_mode(0);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        Ok(self.tar.append_data(&mut header, marker, io::empty())?)
    }

    /// Writes the tar entry for `path`, with its contents and extended attributes. The sandbox's
    /// certificate is left out of a file that may be a CA bundle. Skips sockets, which tar cannot
    /// store.
    fn write_entry(&mut self, path: &Path, metadata: &Metadata) -> Result<()> {
        let source = Path::new(MERGED).join(path);
        let kind = metadata.file_type();
        if kind.is_socket() {
            return Ok(());
        }

        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
        header.set_size(0);
        let mut records = self.xattr_records(&source)?;
        let mut content: Box<dyn Read> = Box::new(io::empty());

        let mut link_target = self.earlier_hard_link(path, metadata);
        if link_target.is_some() {
            header.set_entry_type(EntryType::Link);
        } else if kind.is_symlink() {
            link_target = Some(fs::read_link(&source)?);
        } else if kind.is_char_device() || kind.is_block_device() {
            header.set_device_major(rustix::fs::major(metadata.rdev()))?;
            header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
        } else if kind.is_file() && may_be_bundle(path, metadata) {
            let bundle = trust::without_certificate(&fs::read(&source)?, &self.baseline.ca_pem);
            header.set_size(bundle.len() as u64);
            content = Box::new(io::Cursor::new(bundle));
        } else if kind.is_file() {
            header.set_size(metadata.len());
            content = Box::new(File::open(&source)?);
        }

        if let Some(target) = link_target {
            let target = target.into_os_string().into_vec();
            // A target that is too long for the header goes into a PAX record.
            if header.set_link_name_literal(&target).is_err() {
                records.push(("linkpath".into(), target));
            }
        }
        if !records.is_empty() {
            let records = records.iter().map(|(key, value)| (&key[..], &value[..]));
            self.tar.append_pax_extensions(records)?;
        }
        Ok(self.tar.append_data(&mut header, path, content)?)
    }

    /// Returns the path under which this file was already written, if `path` is another hard link
    /// to it. Otherwise remembers `path` for later links.
    fn earlier_hard_link(&mut self, path: &Path, metadata: &Metadata) -> Option<PathBuf> {
        if metadata.is_dir() || metadata.nlink() <= 1 {
            return None;
        }
        let inode = (metadata.dev(), metadata.ino());
        let first = self
            .hard_link_targets
            .entry(inode)
            .or_insert_with(|| path.into());
        (first != path).then(|| first.clone())
    }

    /// Returns the extended attributes of `path` as PAX records.
    fn xattr_records(&mut self, path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
        let buffer = &mut self.xattr_buffer;
        let length = rustix::fs::llistxattr(path, &mut buffer[..])?;
        let names = String::from_utf8(buffer[..length].to_vec())?;

        let mut records = Vec::new();
        for name in names.split_terminator('\0') {
            let length = rustix::fs::lgetxattr(path, name, &mut buffer[..])?;
            records.push((format!("SCHILY.xattr.{name}"), buffer[..length].to_vec()));
        }
        Ok(records)
    }
}

fn same_mode_and_owner(a: &Metadata, b: &Metadata) -> bool {
    a.mode() == b.mode() && a.uid() == b.uid() && a.gid() == b.gid()
}

/// Returns whether a file may contain the sandbox's certificate. Build steps often copy the
/// system's CA bundle, or append it to another.
fn may_be_bundle(path: &Path, metadata: &Metadata) -> bool {
    let has_bundle_extension = path
        .extension()
        .is_some_and(|extension| extension == "pem" || extension == "crt");
    has_bundle_extension && metadata.len() <= MAX_BUNDLE_BYTES
}
