//! The jails round the machine process and round QEMU: Landlock for files, seccomp for the rest.
//! Neither needs a privilege or a namespace.

mod files;
#[cfg(test)]
mod jail_test;
mod syscalls;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use belljar_share::Server;
use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};

use self::files::{Grant, Right};
use self::syscalls::Allowed;
#[cfg(test)]
pub use self::syscalls::refuse;
use crate::error::{Context, Error};

/// Where a dynamically linked QEMU finds its libraries, its modules and its firmware.
const SYSTEM_LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib"];
const QEMU_LIBRARIES: [&str; 2] = ["lib", "lib64"];
const QEMU_DATA: [&str; 2] = ["share/qemu", "share/seabios"];

/// All that a process may still do once it has entered.
pub struct Jail<'a> {
    grants: Vec<Grant<'a>>,
    syscalls: Allowed,
}

impl<'a> Jail<'a> {
    /// For the process with the devices: the shares, and a back end's `ioctls`.
    pub fn for_machine(server: &'a Server, ioctls: &[u64]) -> Self {
        let shares = server.grants().into_iter();
        Self::with_shares(shares.map(|share| (share.fd, share.writable)), ioctls)
    }

    fn with_shares(shares: impl Iterator<Item = (BorrowedFd<'a>, bool)>, ioctls: &[u64]) -> Self {
        let grant =
            |(fd, writable)| Grant::Open(fd, if writable { Right::Write } else { Right::Read });
        Self {
            grants: shares.map(grant).collect(),
            syscalls: Allowed::for_machine(ioctls),
        }
    }

    /// For QEMU: its own installation and what it boots, to read. It can write no file.
    pub fn for_qemu(program: &Path, boot_files: &[BorrowedFd<'a>]) -> Self {
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
        let mut grants = vec![
            Grant::Path(program.to_owned(), Right::Run),
            Grant::Path("/etc/ld.so.cache".into(), Right::Read),
        ];
        grants.extend(SYSTEM_LIBRARIES.map(|path| Grant::Path(path.into(), Right::Run)));
        grants.extend(QEMU_LIBRARIES.map(|path| Grant::Path(prefix.join(path), Right::Run)));
        grants.extend(QEMU_DATA.map(|path| Grant::Path(prefix.join(path), Right::Read)));
        grants.extend(boot_files.iter().map(|fd| Grant::Open(*fd, Right::Read)));
        Self {
            grants,
            syscalls: Allowed::for_qemu(),
        }
    }

    /// Confines this thread, and those that it starts, for good. Returns Landlock's ABI version.
    pub fn enter(&self) -> Result<i32, Error> {
        // rustix reads the auxiliary vector on first use, which it could not do from inside.
        rustix::param::page_size();
        let abi = files::restrict(&self.grants)?;
        self.syscalls.enforce().map_err(|error| {
            Error::JailUnavailable(format!("the kernel refused a seccomp filter ({error})"))
        })?;
        Ok(abi)
    }
}

/// Gives up every capability, even as root, and any way of getting one back.
pub fn drop_privileges() -> io::Result<()> {
    for capability in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << capability))
        {
            Ok(()) => {}
            // Past the last one, or not privileged, in which case `no_new_privs` does the job.
            Err(Errno::INVAL | Errno::PERM) => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    let none = CapabilitySets {
        effective: CapabilitySet::empty(),
        permitted: CapabilitySet::empty(),
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, none)?;
    Ok(set_no_new_privs(true)?)
}

/// Finds out whether this host has the jail, by putting a thread in one, and describes it.
pub fn probe_jail() -> Result<String, Error> {
    let trial = std::thread::Builder::new()
        .spawn(|| Jail::with_shares(std::iter::empty(), &[]).enter())
        .context("start a thread")?;
    let abi = trial
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(format!("Landlock (ABI {abi}) and seccomp"))
}
