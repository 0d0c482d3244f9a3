//! The guest's file systems: the kernel's own, the overlay root, and the shares.
//!
//! A share is a directory or file of the host that the guest sees, such as the project's directory.
//! A file server on the host serves all shares as one FUSE file system.

mod caller;
mod file_volumes;
mod intercept;
mod relay;
mod syscalls;

use std::ffi::{CStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use belljar_protocol::{Mount, SHARES_TAG};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use tracing::warn;

pub use self::relay::wait_for_pending_closes;
use self::syscalls::{NOSUID_NODEV, move_mount};
pub use self::syscalls::{bind, mount, remount_read_only};
use crate::users::User;

const NEW_ROOT: &str = "/root.new";
/// Where the file server's root is mounted during the set-up. Each share is an entry in it.
const SHARES_ROOT: &str = "/run/belljar/shares";
/// The virtio device type of virtio-fs, as sysfs shows it.
const VIRTIO_FS_DEVICE_TYPE: &str = "0x001a";
const DISK_POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Without `redirect_dir`, package managers fail to rename the image's directories. Without `xino`,
/// `stat` gives a directory another inode number than a listing does.
const OVERLAY_OPTIONS: &CStr =
    c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on";

/// Mounts `/dev`, `/proc` and `/sys`, and the file systems that belong beneath them. Also creates
/// the symlinks `/dev/fd`, `/dev/stdin`, `/dev/stdout` and `/dev/stderr`.
pub fn mount_kernel_filesystems() -> Result<()> {
    for (fs_type, target, flags, options) in [
        ("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755"),
        (
            "devpts",
            "/dev/pts",
            MountFlags::NOSUID,
            c"gid=5,mode=620,ptmxmode=666",
        ),
        ("tmpfs", "/dev/shm", NOSUID_NODEV, c"mode=1777"),
        ("mqueue", "/dev/mqueue", NOSUID_NODEV, c""),
        ("proc", "/proc", NOSUID_NODEV, c""),
        ("sysfs", "/sys", NOSUID_NODEV, c""),
        ("cgroup2", "/sys/fs/cgroup", NOSUID_NODEV, c""),
    ] {
        mount(fs_type, target, fs_type, flags, options)?;
    }

    for (link, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        symlink(target, link).context("link the standard streams")?;
    }
    Ok(())
}

/// Waits for the two disks, mounts an overlay of the writable disk on the read-only image, and
/// makes the overlay the root in place of the initramfs.
///
/// Also moves `/dev`, `/proc` and `/sys` into the new root, mounts a tmpfs on `/run`, and creates
/// `/tmp` and `/run/lock` if they are missing.
pub fn set_up_root() -> Result<()> {
    let image = wait_for_disk(Access::ReadOnly)?;
    mount(image, "/image", "erofs", MountFlags::RDONLY, c"")?;
    let disk = writable_disk()?;
    // `discard` returns the blocks of deleted files to the host.
    mount(disk, "/disk", "ext4", MountFlags::NOATIME, c"discard")?;
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir_all(directory).with_context(|| format!("create {directory}"))?;
    }
    mount(
        "overlay",
        NEW_ROOT,
        "overlay",
        MountFlags::NOATIME,
        OVERLAY_OPTIONS,
    )?;

    for directory in ["/dev", "/proc", "/sys"] {
        let target = format!("{NEW_ROOT}{directory}");
        fs::create_dir_all(&target).with_context(|| format!("create {directory}"))?;
        move_mount(directory, &target).with_context(|| format!("move {directory}"))?;
    }
    // A `chroot` alone is not enough. The kernel refuses to create user namespaces for a process
    // whose root is not the root of its mount namespace.
    std::env::set_current_dir(NEW_ROOT).context("enter the new root")?;
    move_mount(".", "/").context("move the new root")?;
    chroot(".").context("change the root")?;

    mount("tmpfs", "/run", "tmpfs", NOSUID_NODEV, c"mode=755")?;
    for directory in ["/tmp", "/run/lock"] {
        match fs::create_dir(directory) {
            Ok(()) => fs::set_permissions(directory, fs::Permissions::from_mode(0o1777))?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => warn!(%error, directory, "cannot create a directory"),
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    ReadOnly,
    Writable,
}

/// Returns the device path of the sandbox's own disk.
pub fn writable_disk() -> Result<PathBuf> {
    wait_for_disk(Access::Writable)
}

/// Finds the disk that has the `wanted` access, waits with no timeout until it has a size, and
/// returns its device path.
///
/// The order and the serial numbers of the disks depend on which VMM runs the guest (belljar's own,
/// QEMU or Firecracker), so neither is used.
fn wait_for_disk(wanted: Access) -> Result<PathBuf> {
    for name in ["vda", "vdb"] {
        let access = match fs::read_to_string(format!("/sys/block/{name}/ro")) {
            Ok(flag) if flag.trim() == "1" => Access::ReadOnly,
            Ok(_) => Access::Writable,
            Err(error) => {
                warn!(%error, name, "cannot inspect a disk");
                continue;
            }
        };
        if access != wanted {
            continue;
        }
        // The guest may have resumed from a snapshot (a "template") that was made with empty disks.
        // A disk then has size 0 until the kernel has noticed this sandbox's real disk.
        while fs::read_to_string(format!("/sys/block/{name}/size"))?.trim() == "0" {
            std::thread::sleep(DISK_POLL_INTERVAL);
        }
        return Ok(Path::new("/dev").join(name));
    }
    bail!("the VM needs one read-only disk and one writable one")
}

/// Returns whether the VM has a virtio-fs device. Under Firecracker it has none.
fn has_virtio_fs() -> Result<bool> {
    let devices = fs::read_dir("/sys/bus/virtio/devices").context("list the devices")?;
    Ok(devices.flatten().any(|device| {
        fs::read_to_string(device.path().join("device"))
            .is_ok_and(|device_type| device_type.trim() == VIRTIO_FS_DEVICE_TYPE)
    }))
}

/// Mounts each share at its target, with `user` as the owner of its files. Creates missing targets,
/// and lets every user search the directories above them. Without a virtio-fs device, this also
/// starts the threads that relay FUSE over vsock. With a writable single file, it starts
/// handling the renames of the processes that descend from this thread.
///
/// Returns the root of the file system that contains all shares. That root is unmounted again, so
/// no path leads to it.
pub fn mount_shares(shares: &[Mount], user: &User) -> Result<OwnedFd> {
    if has_virtio_fs()? {
        mount(SHARES_TAG, SHARES_ROOT, "virtiofs", NOSUID_NODEV, c"")?;
    } else {
        relay::mount_over_vsock(SHARES_ROOT)?;
    }
    // The file server reports the owner of its root as the owner of every file that has no other.
    chown(SHARES_ROOT, Some(user.uid), Some(user.gid)).context("set the owner of the shares")?;
    increase_read_ahead().context("set the read-ahead of the shares")?;

    let mut writable_files = Vec::new();
    for share in shares {
        let source = Path::new(SHARES_ROOT).join(&share.name);
        let is_dir = source.is_dir();
        let target = expand_target(share, is_dir, user)?;
        bind_share(&source, &target, share.readonly, user)
            .with_context(|| format!("mount a share on {}", target.display()))?;
        if !is_dir && !share.readonly {
            writable_files.extend(fs::canonicalize(&target)?.file_name().map(OsString::from));
        }
    }
    if !writable_files.is_empty() {
        file_volumes::handle_renames(writable_files, fs::metadata(SHARES_ROOT)?.dev())?;
    }

    let root = rustix::fs::open(SHARES_ROOT, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    unmount(SHARES_ROOT, UnmountFlags::DETACH).context("detach the root of the shares")?;
    Ok(root)
}

/// Sets the shares' read-ahead to 1 MiB, the most that one request carries. The default is 128 KiB.
fn increase_read_ahead() -> io::Result<()> {
    let device = fs::metadata(SHARES_ROOT)?.dev();
    let major = rustix::fs::major(device);
    let minor = rustix::fs::minor(device);
    fs::write(
        format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"),
        "1024",
    )
}

/// Returns the absolute mount point of `share`, with a leading `~` replaced by the home of `user`.
///
/// For such a target, this also creates each missing directory with `user` as the owner. It does
/// that for the directories above any single file too, since an editor saves through a temporary
/// file beside it.
fn expand_target(share: &Mount, is_dir: bool, user: &User) -> Result<PathBuf> {
    let target = match Path::new(&share.target).strip_prefix("~") {
        Ok(relative) => Path::new(&user.home).join(relative),
        Err(_) if is_dir => return Ok(share.target.clone().into()),
        Err(_) => share.target.clone().into(),
    };
    let missing: Vec<&Path> = target
        .ancestors()
        .skip(usize::from(!is_dir))
        .take_while(|path| !path.exists())
        .collect();
    for directory in missing.into_iter().rev() {
        fs::create_dir_all(directory)
            .and_then(|()| chown(directory, Some(user.uid), Some(user.gid)))
            .with_context(|| format!("create {}", directory.display()))?;
    }
    Ok(target)
}

/// Bind-mounts the file or directory `source` on `target`, which is created if it is missing.
/// What this creates in another share outlasts the run, so it belongs to `user` and not to root.
fn bind_share(source: &Path, target: &Path, readonly: bool, user: &User) -> io::Result<()> {
    let missing: Vec<&Path> = target
        .ancestors()
        .take_while(|path| !path.exists())
        .collect();
    prepare_mount_point(source, target)
        .inspect_err(|error| syscalls::log_failure(source, target, "bind", error))?;
    for created in missing.into_iter().filter(|path| !is_outside_shares(path)) {
        chown(created, Some(user.uid), Some(user.gid))?;
    }
    bind(source, target)?;
    if readonly {
        remount_read_only(target)?;
    }
    Ok(())
}

/// Creates `target`, if it is missing, as a file or a directory to match `source`. Gives every user
/// search permission on each ancestor of `target` that is not in a share.
fn prepare_mount_point(source: &Path, target: &Path) -> io::Result<()> {
    const SEARCHABLE_BY_ALL: u32 = 0o011;

    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        fs::File::create(target)?;
    }

    // Without this, only root could reach a workspace under `/root`.
    for ancestor in target.ancestors().skip(1) {
        if !is_outside_shares(ancestor) {
            continue;
        }
        let mode = fs::metadata(ancestor)?.mode();
        if mode & SEARCHABLE_BY_ALL != SEARCHABLE_BY_ALL {
            fs::set_permissions(
                ancestor,
                fs::Permissions::from_mode(mode | SEARCHABLE_BY_ALL),
            )?;
        }
    }
    Ok(())
}

/// Returns whether `path` exists and is not in a share, so that a write there stays in the guest.
/// Any FUSE file system counts as a share.
pub fn is_outside_shares(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type != libc::FUSE_SUPER_MAGIC)
}

/// Writes all cached data of the root file system to the sandbox's disk.
pub fn flush_root() -> Result<()> {
    rustix::fs::syncfs(fs::File::open("/")?).context("flush the disk")
}
