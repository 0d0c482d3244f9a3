//! The mounts of a build step, which a Dockerfile asks for with `RUN --mount`.
//!
//! A mount's files are outside the overlay root, so they never reach the step's layer. Nor do the
//! mount points, which are removed before the layer is made.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use belljar_protocol::{Id, MOUNT_ENTRY, MountContent, Open, StepMount};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use tracing::debug;

use crate::{host, mounts};

/// Has a directory for each mount. It is beneath `/dev`, which is no part of the layer.
const STAGING: &str = "/dev/.mounts";

/// The mounts that are in place.
#[derive(Default)]
pub struct StepMounts {
    /// Each target, and the paths that were created for it, innermost first.
    mounted: Vec<(PathBuf, Vec<PathBuf>)>,
}

impl StepMounts {
    /// Receives the files of `requested`, and mounts them in order. `disk` is the top directory of
    /// the sandbox's disk.
    pub fn mount(&mut self, requested: &[StepMount], disk: &File) -> Result<()> {
        let on_disk = PathBuf::from(format!("/proc/self/fd/{}/mounts", disk.as_raw_fd()));
        DirBuilder::new().mode(0o700).create(&on_disk)?;
        fs::create_dir(STAGING)?;
        mounts::bind(&on_disk, STAGING.as_ref())?;

        for (index, mount) in requested.iter().enumerate() {
            let target = Path::new(&mount.target);
            let directory = format!("{STAGING}/{index}");
            let source = Path::new(&directory).join(MOUNT_ENTRY);
            fill(&directory, &mount.content)
                .and_then(|()| Ok(self.bind(&source, target)?))
                .with_context(|| format!("cannot mount {}", target.display()))?;
        }
        // This comes last, so that a mount point can be made inside a read-only mount.
        for mount in requested.iter().filter(|mount| mount.readonly) {
            mount_remount(&mount.target, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }

    /// Mounts `source` on `target`, which is created if it is missing.
    fn bind(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        let missing = target.ancestors().take_while(|path| !path.exists());
        let created: Vec<PathBuf> = missing.map(PathBuf::from).collect();
        if source.is_dir() {
            fs::create_dir_all(target)?;
        } else if !created.is_empty() {
            fs::create_dir_all(target.parent().unwrap_or(target))?;
            File::create(target)?;
        }
        mounts::bind(source, target)?;
        self.mounted.push((target.into(), created));
        Ok(())
    }

    /// Unmounts everything, and removes the mount points that were created.
    pub fn unmount(&mut self) {
        while let Some((target, created)) = self.mounted.pop() {
            // The step may have moved the target. The layer is read without its mounts anyway.
            if let Err(error) = unmount(&target, UnmountFlags::DETACH) {
                debug!(%error, "cannot unmount a step's mount");
                continue;
            }
            for path in created {
                // A directory stays if the step has put files in it, or if it is read-only.
                _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
            }
        }
    }
}

/// Creates `directory`, and in it the entry that is to be mounted.
fn fill(directory: &str, content: &MountContent) -> Result<()> {
    let mount_tmpfs = |options: String| {
        let options = CString::new(options)?;
        mounts::mount("tmpfs", directory, "tmpfs", MountFlags::empty(), &options)
    };
    fs::create_dir(directory)?;
    match *content {
        MountContent::Tmpfs { max_bytes } => {
            mount_tmpfs(max_bytes.map_or(String::new(), |bytes| format!("size={bytes}")))?;
            let entry = Path::new(directory).join(MOUNT_ENTRY);
            fs::create_dir(&entry)?;
            Ok(fs::set_permissions(
                entry,
                fs::Permissions::from_mode(0o1777),
            )?)
        }
        MountContent::InMemory(stream) => {
            mount_tmpfs(String::new())?;
            unpack(stream, directory)
        }
        MountContent::OnDisk(stream) => unpack(stream, directory),
    }
}

fn unpack(stream: Id, directory: &str) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    host::receive_in_background(stream, writer)?;
    let mut tar = tar::Archive::new(BufReader::with_capacity(host::MAX_FRAME_BYTES, reader));
    tar.set_preserve_permissions(true);
    tar.set_preserve_ownerships(true);
    tar.unpack(directory)?;
    // The host would take a stream that is closed before its end for a failure.
    io::copy(&mut tar.into_inner(), &mut io::sink())?;
    Ok(())
}

/// Sends the files of the mount at `index` as a tar. Sockets, pipes and devices are left out.
pub fn export(index: usize, stream: Id) -> Result<()> {
    let stream = host::open(&Open::Stream(stream))?;
    let frames = BufWriter::with_capacity(host::MAX_FRAME_BYTES, host::FrameWriter(&stream));
    let mut tar = tar::Builder::new(frames);
    tar.follow_symlinks(false);
    let directory = Path::new(STAGING).join(index.to_string());
    let mut pending = vec![PathBuf::from(MOUNT_ENTRY)];
    while let Some(name) = pending.pop() {
        let path = directory.join(&name);
        let kind = fs::symlink_metadata(&path)?.file_type();
        if kind.is_socket() || kind.is_fifo() || kind.is_char_device() || kind.is_block_device() {
            continue;
        }
        tar.append_path_with_name(&path, &name)?;
        if kind.is_dir() {
            for entry in fs::read_dir(path)? {
                pending.push(name.join(entry?.file_name()));
            }
        }
    }
    tar.into_inner()?.flush()?;
    // Sending nothing writes only the frame that ends the stream.
    Ok(host::send(io::empty(), &stream)?)
}
