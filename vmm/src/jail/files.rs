//! The Landlock half of a jail: which files a process can open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, LandlockStatus,
    PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus,
    Scope,
};
use rustix::fs::{FileType, fstat};

use crate::error::{Context, Error};

/// Before this version, a confined process can move no file to another directory.
const REQUIRED: ABI = ABI::V2;
/// What later versions add up to this one is used wherever the kernel has it.
const WANTED: ABI = ABI::V9;
/// From this version on, Landlock decides which Unix sockets can be reached by path.
pub const COVERS_SOCKETS: i32 = ABI::V9 as i32;

#[derive(Clone, Copy)]
pub enum Right {
    Read,
    Write,
    Run,
    /// Using a device node that exists.
    Device,
    /// Making Unix sockets, and connecting to them.
    Sockets,
}

/// A file, or a directory with all that is beneath it.
pub enum Grant<'a> {
    Open(BorrowedFd<'a>, Right),
    /// Grants nothing if there is nothing at the path.
    Path(PathBuf, Right),
}

impl Right {
    fn access(self) -> BitFlags<AccessFs> {
        let read = AccessFs::ReadFile | AccessFs::ReadDir;
        let devices = AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
        match self {
            Self::Read => read,
            Self::Write => {
                read | (AccessFs::from_write(WANTED) & !devices & !AccessFs::ResolveUnix)
            }
            Self::Run => read | AccessFs::Execute,
            Self::Device => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
            Self::Sockets => AccessFs::MakeSock | AccessFs::ResolveUnix,
        }
    }
}

/// Confines this thread to `grants`, and returns the kernel's Landlock version.
pub fn restrict(grants: &[Grant<'_>]) -> Result<i32, Error> {
    let unavailable = || {
        let reason = "this kernel lacks Landlock or has it switched off \
                      (it needs Linux 5.19 or later, with `landlock` in its `lsm=` list)";
        Error::JailUnavailable(reason.to_owned())
    };
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(REQUIRED))
        .map_err(|_| unavailable())?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(WANTED))
        .and_then(|ruleset| ruleset.handle_access(AccessNet::from_all(WANTED)))
        .and_then(|ruleset| ruleset.scope(Scope::from_all(WANTED)))
        .and_then(Ruleset::create)
        .context("create the jail's Landlock rules")?;
    for grant in grants {
        ruleset = match grant {
            Grant::Open(fd, right) => allow(ruleset, *fd, *right),
            Grant::Path(path, right) => match PathFd::new(path) {
                Ok(fd) => allow(ruleset, fd.as_fd(), *right),
                Err(_) => Ok(ruleset),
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
        _ => Err(unavailable()),
    }
}

fn allow(ruleset: RulesetCreated, fd: BorrowedFd<'_>, right: Right) -> io::Result<RulesetCreated> {
    let mut access = right.access();
    if FileType::from_raw_mode(fstat(fd)?.st_mode) != FileType::Directory {
        access &= AccessFs::from_file(WANTED);
    }
    let rule = PathBeneath::new(fd, access);
    ruleset.add_rule(rule).map_err(io::Error::other)
}
