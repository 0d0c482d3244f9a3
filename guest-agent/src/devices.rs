//! The device files that udev would create, or open to every user, on a desktop.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use tracing::warn;

const MISC_MAJOR: u32 = 10;
/// Each device's path, minor number and mode.
const DEVICES: [(&str, u32, u32); 3] = [
    ("/dev/fuse", 229, 0o666),
    ("/dev/loop-control", 237, 0o660),
    ("/dev/net/tun", 200, 0o666),
];

/// Creates the missing files, and sets the modes. If a driver is a module, the kernel loads it when
/// its file is first opened. A failure is only logged, since few programs need these devices.
pub fn create() {
    for (path, minor, mode) in DEVICES {
        if let Err(error) = create_one(path.as_ref(), minor, mode) {
            warn!(%error, path, "cannot create a device file");
        }
    }
}

fn create_one(path: &Path, minor: u32, mode: u32) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let device = makedev(MISC_MAJOR, minor);
    match mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device) {
        Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, fs::Permissions::from_mode(mode)),
        Err(error) => Err(error.into()),
    }
}
