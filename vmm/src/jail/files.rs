//! The Landlock part of a jail: which files a process can open.
//!
//! Each version of Landlock's ABI can restrict more kinds of access. A ruleset denies every kind
//! that it "handles", except beneath the files and directories that its rules name.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, LandlockStatus,
    PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus,
    Scope,
};
use rustix::fs::{FileType, fstat};
use tracing::{debug, warn};

use crate::error::{Context, Error};

/// The oldest usable version. Before it, a jailed process cannot move a file to another directory.
const MIN_ABI: ABI = ABI::V2;
/// The newest version whose restrictions are used, if the kernel has them.
const MAX_ABI: ABI = ABI::V9;
/// From this version on, Landlock decides which Unix sockets can be reached by path.
pub const SOCKET_RULES_ABI: i32 = ABI::V9 as i32;

/// What a [`Grant`] allows.
#[derive(Clone, Copy, Debug)]
pub enum Right {
    Read,
    Write,
    Run,
    /// Using a device node that exists.
    Device,
    /// Creating Unix sockets, and connecting to them.
    Sockets,
}

/// Access to a file, or to a directory and everything beneath it.
pub enum Grant<'a> {
    /// A file or directory that is already open.
    Open(BorrowedFd<'a>, Right),
    /// A path. If it cannot be opened, it grants nothing.
    Path(PathBuf, Right),
}

impl Right {
    /// Returns the Landlock rights that this stands for. `Write` and `Run` include reading. `Write`
    /// excludes creating device nodes, device ioctls, and connecting to Unix sockets.
    fn access(self) -> BitFlags<AccessFs> {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let devices = AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
        match self {
            Self::Read => read,
            Self::Write => {
                read | (AccessFs::from_write(MAX_ABI) & !devices & !AccessFs::ResolveUnix)
            }
            Self::Run => read | AccessFs::Execute,
            Self::Device => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
            Self::Sockets => AccessFs::MakeSock | AccessFs::ResolveUnix,
        }
    }
}

/// Permanently restricts this thread to `grants`, and returns the kernel's Landlock ABI version.
/// Newer kernels also deny TCP, and signals and abstract sockets that lead outside the jail. Fails
/// if the kernel lacks [`MIN_ABI`].
pub fn restrict(grants: &[Grant<'_>]) -> Result<i32, Error> {
    let unavailable = || {
        let reason = "this kernel lacks Landlock or has it switched off \
                      (it needs Linux 5.19 or later, with `landlock` in its `lsm=` list)";
        Error::JailUnavailable(reason.to_owned())
    };
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(MIN_ABI))
        .map_err(|error| {
            warn!(%error, min_abi = %MIN_ABI, "the kernel lacks the required Landlock ABI");
            unavailable()
        })?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(MAX_ABI))
        .and_then(|ruleset| ruleset.handle_access(AccessNet::from_all(MAX_ABI)))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(MAX_ABI)))
        .and_then(Ruleset::create)
        .context("create the jail's Landlock rules")?;

    for grant in grants {
        ruleset = match grant {
            Grant::Open(fd, right) => {
                debug!(fd = fd.as_raw_fd(), ?right, "granting an open file");
                allow(ruleset, *fd, *right)
            }
            Grant::Path(path, right) => match PathFd::new(path) {
                Ok(fd) => {
                    debug!(?path, ?right, "granting a path");
                    allow(ruleset, fd.as_fd(), *right)
                }
                Err(error) => {
                    debug!(%error, "skipping a grant");
                    Ok(ruleset)
                }
            },
        }
        .context("add a Landlock rule to the jail")?;
    }

    let status = ruleset.restrict_self().context("enter the jail")?;
    match status.landlock {
        LandlockStatus::Available {
            effective_abi,
            kernel_abi,
        } if status.ruleset != RulesetStatus::NotEnforced => {
            Ok(kernel_abi.unwrap_or(effective_abi as i32))
        }
        _ => {
            warn!(?status, "the kernel does not enforce the Landlock rules");
            Err(unavailable())
        }
    }
}

/// Adds a rule for `fd`. For a file, it leaves out the rights that apply only to directories.
fn allow(ruleset: RulesetCreated, fd: BorrowedFd<'_>, right: Right) -> io::Result<RulesetCreated> {
    let mut access = right.access();
    if FileType::from_raw_mode(fstat(fd)?.st_mode) != FileType::Directory {
        access &= AccessFs::from_file(MAX_ABI);
    }
    let rule = PathBeneath::new(fd, access);
    ruleset.add_rule(rule).map_err(io::Error::other)
}
