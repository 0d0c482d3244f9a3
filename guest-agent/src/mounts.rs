//! The guest's file systems: the kernel's own, the overlay root, and the shares.

mod relay;

use std::ffi::CStr;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, chroot, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use belljar_protocol::{Mount, SHARES_TAG};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountFlags, UnmountFlags};

pub use self::relay::settle;
use crate::users::User;

const NEW_ROOT: &str = "/root.new";
const SHARES: &str = "/run/belljar/shares";
/// The virtio device type of virtio-fs, as sysfs shows it.
const VIRTIO_FS: &str = "0x001a";
const DATA_ONLY: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Without `redirect_dir`, package managers fail to rename the image's directories.
const OVERLAY: &CStr = c"lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";

fn attach(
    source: impl AsRef<Path>,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("create {target}"))?;
    mount::mount(source.as_ref(), target, kind, flags, options)
        .with_context(|| format!("mount {kind} on {target}"))
}

/// Mounts `/dev`, `/proc` and `/sys`, and what belongs beneath them.
pub fn kernel_filesystems() -> Result<()> {
    for (kind, target, flags, options) in [
        ("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755"),
        (
            "devpts",
            "/dev/pts",
            MountFlags::NOSUID,
            c"gid=5,mode=620,ptmxmode=666",
        ),
        ("tmpfs", "/dev/shm", DATA_ONLY, c"mode=1777"),
        ("mqueue", "/dev/mqueue", DATA_ONLY, c""),
        ("proc", "/proc", DATA_ONLY, c""),
        ("sysfs", "/sys", DATA_ONLY, c""),
        ("cgroup2", "/sys/fs/cgroup", DATA_ONLY, c""),
    ] {
        attach(kind, target, kind, flags, options)?;
    }
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))
            .context("link the standard streams")?;
    }
    Ok(())
}

/// Lays the sandbox's disk over the image, and makes that the root.
pub fn switch_root() -> Result<()> {
    attach(disk(true)?, "/image", "erofs", MountFlags::RDONLY, c"")?;
    // `discard` gives the blocks of deleted files back to the host.
    attach(
        disk(false)?,
        "/disk",
        "ext4",
        MountFlags::NOATIME,
        c"discard",
    )?;
    for directory in ["/disk/upper", "/disk/work"] {
        fs::create_dir_all(directory).with_context(|| format!("create {directory}"))?;
    }
    attach("overlay", NEW_ROOT, "overlay", MountFlags::NOATIME, OVERLAY)?;
    for directory in ["/dev", "/proc", "/sys"] {
        let target = format!("{NEW_ROOT}{directory}");
        fs::create_dir_all(&target).with_context(|| format!("create {directory}"))?;
        mount::mount_move(directory, &target).with_context(|| format!("move {directory}"))?;
    }
    // The kernel refuses user namespaces under a root that is not the mount namespace's own.
    std::env::set_current_dir(NEW_ROOT).context("enter the new root")?;
    mount::mount_move(".", "/").context("move the new root")?;
    chroot(".").context("change the root")?;

    attach("tmpfs", "/run", "tmpfs", DATA_ONLY, c"mode=755")?;
    for directory in ["/tmp", "/run/lock"] {
        if fs::create_dir(directory).is_ok() {
            fs::set_permissions(directory, fs::Permissions::from_mode(0o1777))?;
        }
    }
    Ok(())
}

/// The read-only disk or the other one. Back ends differ in their disks' order and serial numbers.
fn disk(read_only: bool) -> Result<PathBuf> {
    for name in ["vda", "vdb"] {
        if fs::read_to_string(format!("/sys/block/{name}/ro"))
            .is_ok_and(|flag| (flag.trim() == "1") == read_only)
        {
            // A template's disks are empty, until the kernel has heard of this sandbox's.
            while fs::read_to_string(format!("/sys/block/{name}/size"))?.trim() == "0" {
                std::thread::sleep(Duration::from_micros(200));
            }
            return Ok(Path::new("/dev").join(name));
        }
    }
    bail!("the machine needs one read-only disk and one writable one")
}

fn has_virtio_fs() -> Result<bool> {
    let devices = fs::read_dir("/sys/bus/virtio/devices").context("list the devices")?;
    Ok(devices.flatten().any(|device| {
        fs::read_to_string(device.path().join("device")).is_ok_and(|kind| kind.trim() == VIRTIO_FS)
    }))
}

/// Puts each share in its place, owned by `user`. Returns the root that they all have, which no
/// path leads to any more.
pub fn shares(mounts: &[Mount], user: &User) -> Result<OwnedFd> {
    if has_virtio_fs()? {
        attach(SHARES_TAG, SHARES, "virtiofs", DATA_ONLY, c"")?;
    } else {
        relay::mount(SHARES)?;
    }
    // The file server shows every file with the owner of its root.
    chown(SHARES, Some(user.uid), Some(user.gid)).context("name the owner of the shares")?;
    read_further_ahead().context("set how far the shares are read ahead")?;
    for share in mounts {
        let target = &place_of(share, user)?;
        bind(&Path::new(SHARES).join(&share.name), target, share.readonly)
            .with_context(|| format!("mount a share on {}", target.display()))?;
    }
    let root = rustix::fs::open(SHARES, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    mount::unmount(SHARES, UnmountFlags::DETACH).context("detach the root of the shares")?;
    Ok(root)
}

/// Makes it the most that one request carries. The default is an eighth of that.
fn read_further_ahead() -> std::io::Result<()> {
    let device = fs::metadata(SHARES)?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    fs::write(
        format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb"),
        "1024",
    )
}

/// Where a share goes. The directories that lead to one in the home become the user's.
fn place_of(share: &Mount, user: &User) -> Result<PathBuf> {
    let Ok(in_home) = Path::new(&share.target).strip_prefix("~") else {
        return Ok(share.target.clone().into());
    };
    let target = Path::new(&user.home).join(in_home);
    let missing: Vec<&Path> = target
        .ancestors()
        .take_while(|path| !path.exists())
        .collect();
    for directory in missing.into_iter().rev() {
        fs::create_dir_all(directory)
            .and_then(|()| chown(directory, Some(user.uid), Some(user.gid)))
            .with_context(|| format!("create {}", directory.display()))?;
    }
    Ok(target)
}

fn bind(source: &Path, target: &Path, readonly: bool) -> Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else if !target.exists() {
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        fs::File::create(target)?;
    }
    // A workspace under `/root` has to be reachable for every user.
    for ancestor in target
        .ancestors()
        .skip(1)
        .filter(|path| is_guests_own(path))
    {
        let mode = fs::metadata(ancestor)?.mode();
        if mode & 0o011 != 0o011 {
            fs::set_permissions(ancestor, fs::Permissions::from_mode(mode | 0o011))?;
        }
    }
    mount::mount_bind(source, target)?;
    if readonly {
        mount::mount_remount(
            target,
            MountFlags::BIND | MountFlags::RDONLY | DATA_ONLY,
            "",
        )?;
    }
    Ok(())
}

/// Whether `path` exists outside every share, where the agent may write without touching the host.
pub fn is_guests_own(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type != libc::FUSE_SUPER_MAGIC)
}

/// Writes all that is cached to the sandbox's disk.
pub fn flush_root() -> Result<()> {
    rustix::fs::syncfs(fs::File::open("/")?).context("flush the disk")
}
