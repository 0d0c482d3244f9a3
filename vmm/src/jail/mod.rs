//! The jails round the machine process, QEMU and Firecracker: Landlock for files, seccomp for the
//! rest. None needs a privilege, and only Firecracker's uses namespaces.

mod files;
#[cfg(test)]
mod firecracker_test;
#[cfg(test)]
mod jail_test;
mod root;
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
pub use self::root::Root;
use self::syscalls::Allowlist;
#[cfg(test)]
pub use self::syscalls::fail_syscall;
use crate::error::{Context, Error};

const KVM: &str = "/dev/kvm";
const LIBRARY_CACHE: &str = "/etc/ld.so.cache";
const SYSTEM_LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib"];
/// Where QEMU keeps its modules and its firmware, beneath its prefix.
const QEMU_LIBRARIES: [&str; 2] = ["lib", "lib64"];
const QEMU_DATA: [&str; 2] = ["share/qemu", "share/seabios"];

/// All that a process may still do once it has entered.
pub struct Jail<'a> {
    grants: Vec<Grant<'a>>,
    syscalls: Allowlist,
    /// Set if the process may connect to sockets, and has no root of its own to hide the others.
    needs_socket_rules: Option<&'a io::Error>,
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
            syscalls: Allowlist::for_machine(ioctls),
            needs_socket_rules: None,
        }
    }

    /// For the machine that makes a template: no file but those that it has open, and all of KVM.
    pub fn for_template() -> Self {
        let mut jail = Self::with_shares(std::iter::empty(), &[]);
        jail.syscalls.all_of_kvm();
        jail
    }

    /// Also lets the process accept connections, on the listeners that it is given.
    pub fn accepting(mut self) -> Self {
        self.syscalls.any(&[libc::SYS_accept4]);
        self
    }

    /// For QEMU: its own installation and what it boots, to read. It can write no file.
    pub fn for_qemu(program: &Path, boot_files: &[BorrowedFd<'a>]) -> Self {
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
        let mut grants = to_run(program);
        grants.extend(QEMU_LIBRARIES.map(|path| Grant::Path(prefix.join(path), Right::Run)));
        grants.extend(QEMU_DATA.map(|path| Grant::Path(prefix.join(path), Right::Read)));
        grants.extend(boot_files.iter().map(|fd| Grant::Open(*fd, Right::Read)));
        Self {
            grants,
            syscalls: Allowlist::for_qemu(),
            needs_socket_rules: None,
        }
    }

    /// For Firecracker in `root`: enough to start, and no more. It adds seccomp filters of its own.
    pub fn for_firecracker(program: &Path, root: &'a Root) -> Self {
        Self {
            grants: to_run(program),
            syscalls: Allowlist::for_firecracker(),
            needs_socket_rules: match root {
                Root::Refused(error) => Some(error),
                Root::Host | Root::Own => None,
            },
        }
    }

    /// Also lets Firecracker run a VM, from these files and with sockets in its working directory.
    pub fn with_vm(mut self, to_read: &[BorrowedFd<'a>], disk: BorrowedFd<'a>) -> Self {
        let to_read = to_read.iter().map(|fd| Grant::Open(*fd, Right::Read));
        self.grants.extend(to_read.chain([
            Grant::Open(disk, Right::Write),
            Grant::Path(KVM.into(), Right::Device),
            Grant::Path(".".into(), Right::Sockets),
        ]));
        self
    }

    /// Confines this thread, and those that it starts, for good. Returns Landlock's ABI version.
    pub fn enter(&self) -> Result<i32, Error> {
        // rustix reads the auxiliary vector on first use, which it could not do from inside.
        rustix::param::page_size();
        let abi = files::restrict(&self.grants)?;
        if let Some(error) = self.needs_socket_rules
            && abi < files::COVERS_SOCKETS
        {
            return Err(Error::JailUnavailable(format!(
                "nothing here can keep Firecracker from other programs' sockets: this host \
                 refuses it a mount namespace ({error}), and its Landlock (ABI {abi}) does not \
                 cover sockets. Allow unprivileged user namespaces, or use a kernel with ABI {}",
                files::COVERS_SOCKETS
            )));
        }
        self.syscalls.enforce().map_err(|error| {
            Error::JailUnavailable(format!("the kernel refused a seccomp filter ({error})"))
        })?;
        Ok(abi)
    }
}

/// What it takes to run a program, which may be linked dynamically.
fn to_run(program: &Path) -> Vec<Grant<'static>> {
    let mut grants = vec![
        Grant::Path(program.to_owned(), Right::Run),
        Grant::Path(LIBRARY_CACHE.into(), Right::Read),
    ];
    grants.extend(SYSTEM_LIBRARIES.map(|path| Grant::Path(path.into(), Right::Run)));
    grants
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
