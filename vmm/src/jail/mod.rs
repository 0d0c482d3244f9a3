//! The jails around the child processes that run a VM: the machine process (belljar's own devices
//! and file server), QEMU and Firecracker.
//!
//! A guest that exploits a bug in a device gains control of the process that runs the device. The
//! jail limits what that process can then do. A child opens all that it needs first, and restricts
//! itself before the guest runs. No step can be undone, and none needs root:
//!
//! 1. Firecracker only: it moves to new namespaces, with an almost empty root directory ([`root`]).
//! 2. It drops every capability, and sets `no_new_privs` so that `exec` cannot regain any
//!    ([`drop_privileges`]).
//! 3. Landlock, a Linux security module, limits the files that it can open to a list of grants
//!    ([`files`]).
//! 4. A seccomp filter limits its system calls to an allowlist ([`syscalls`]).
//!
//! Descriptors that are already open keep working. Landlock and seccomp apply to the calling thread
//! and to the threads that it starts later, and they stay in force across `exec`.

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

use rustix::io::Errno;
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities,
    set_no_new_privs,
};
use tracing::{Span, debug, info};

use self::files::{Grant, Right};
pub use self::root::Root;
use self::syscalls::Allowlist;
#[cfg(test)]
pub use self::syscalls::fail_syscall;
use crate::error::{Context, Error};
use crate::file_server::{DirectoryGrant, FileServer};

const KVM: &str = "/dev/kvm";
const LIBRARY_CACHE: &str = "/etc/ld.so.cache";
const SYSTEM_LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib"];
/// Where QEMU keeps its modules and its firmware, relative to its installation prefix.
const QEMU_LIBRARIES: [&str; 2] = ["lib", "lib64"];
const QEMU_DATA: [&str; 2] = ["share/qemu", "share/seabios"];

/// The files and system calls that a jailed process may use.
pub struct Jail<'a> {
    grants: Vec<Grant<'a>>,
    syscalls: Allowlist,
    /// Set if the process may connect to Unix sockets, but could not get a private root that hides
    /// other programs' sockets. Landlock must then restrict sockets.
    namespace_error: Option<&'a io::Error>,
}

impl<'a> Jail<'a> {
    /// Returns the jail for the machine process. It allows what `server` asks for, and the back
    /// end's `ioctls`.
    pub fn for_machine(server: &'a dyn FileServer, ioctls: &[u64]) -> Self {
        Self::for_devices(&server.grants(), server.syscalls(), ioctls)
    }

    /// Returns a jail that allows what the devices need, and also the given directories, system
    /// calls and ioctls.
    fn for_devices(
        directories: &[DirectoryGrant<'a>],
        extra_syscalls: &[libc::c_long],
        ioctls: &[u64],
    ) -> Self {
        let mut grants = Vec::new();
        for directory in directories {
            let right = if directory.writable {
                Right::Write
            } else {
                Right::Read
            };
            grants.push(Grant::Open(directory.fd, right));
        }
        let mut syscalls = Allowlist::for_machine(ioctls);
        syscalls.allow(extra_syscalls);
        Self {
            grants,
            syscalls,
            namespace_error: None,
        }
    }

    /// Returns the jail for the process that creates a template (a snapshot of a booted guest).
    /// That process can open no file, and may use every KVM ioctl.
    pub fn for_template() -> Self {
        // Saving the RAM sets the length of its file.
        let mut jail = Self::for_devices(&[], &[libc::SYS_ftruncate], &[]);
        jail.syscalls.allow_kvm_ioctls();
        jail
    }

    /// Also lets the process accept connections, on listeners that it receives.
    pub fn allow_accept(mut self) -> Self {
        self.syscalls.allow(&[libc::SYS_accept4]);
        self
    }

    /// Returns the jail for QEMU, which can read the system's libraries, its own installation and
    /// `boot_files`, and can write no file.
    pub fn for_qemu(program: &Path, boot_files: &[BorrowedFd<'a>]) -> Self {
        // The program is `PREFIX/bin/qemu-system-x86_64`.
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
        let mut grants = grants_to_run(program);
        grants.extend(QEMU_LIBRARIES.map(|path| Grant::Path(prefix.join(path), Right::Run)));
        grants.extend(QEMU_DATA.map(|path| Grant::Path(prefix.join(path), Right::Read)));
        grants.extend(boot_files.iter().map(|fd| Grant::Open(*fd, Right::Read)));
        Self {
            grants,
            syscalls: Allowlist::for_qemu(),
            namespace_error: None,
        }
    }

    /// Returns the jail for Firecracker in `root`, which allows only starting the program.
    /// Firecracker adds its own seccomp filters.
    pub fn for_firecracker(program: &Path, root: &'a Root) -> Self {
        Self {
            grants: grants_to_run(program),
            syscalls: Allowlist::for_firecracker(),
            namespace_error: match root {
                Root::Unavailable(error) => Some(error),
                Root::Host | Root::Private => None,
            },
        }
    }

    /// Also lets Firecracker run a VM: read `to_read`, write `disk`, use KVM, and use sockets in
    /// its working directory.
    pub fn with_vm(mut self, to_read: &[BorrowedFd<'a>], disk: BorrowedFd<'a>) -> Self {
        let to_read = to_read.iter().map(|fd| Grant::Open(*fd, Right::Read));
        self.grants.extend(to_read.chain([
            Grant::Open(disk, Right::Write),
            Grant::Path(KVM.into(), Right::Device),
            Grant::Path(".".into(), Right::Sockets),
        ]));
        self
    }

    /// Permanently restricts this thread, and the threads that it starts later, with Landlock and
    /// then seccomp. Fails if the kernel lacks either, or if Firecracker could reach other
    /// programs' sockets.
    pub fn enter(&self) -> Result<(), Error> {
        // rustix reads the auxiliary vector on first use, which the jail would forbid.
        rustix::param::page_size();

        debug!(
            grants = self.grants.len(),
            "applying the jail's Landlock rules"
        );
        let abi = files::restrict(&self.grants)?;
        if let Some(error) = self.namespace_error
            && abi < files::SOCKET_RULES_ABI
        {
            return Err(Error::JailUnavailable(format!(
                "Firecracker could reach other programs' sockets: this host does not allow a \
                 mount namespace ({error}), and its Landlock (ABI {abi}) cannot restrict \
                 sockets. Allow unprivileged user namespaces, or use a kernel with ABI {}",
                files::SOCKET_RULES_ABI
            )));
        }

        debug!(landlock_abi = abi, "installing the jail's seccomp filter");
        self.syscalls.install()?;
        info!("entered the jail");
        Ok(())
    }
}

/// Returns the grants that are needed to run `program`, which may be linked dynamically.
fn grants_to_run(program: &Path) -> Vec<Grant<'static>> {
    let mut grants = vec![
        Grant::Path(program.to_owned(), Right::Run),
        Grant::Path(LIBRARY_CACHE.into(), Right::Read),
    ];
    grants.extend(SYSTEM_LIBRARIES.map(|path| Grant::Path(path.into(), Right::Run)));
    grants
}

/// Drops every capability, even as root, and prevents the process from regaining any.
pub fn drop_privileges() -> io::Result<()> {
    for capability in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << capability))
        {
            Ok(()) => {}
            // `EINVAL`: there are no more capabilities. `EPERM`: the process is unprivileged, so
            // `no_new_privs` is enough.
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

/// Checks that this host supports the jail, by jailing a temporary thread. Returns a description of
/// the jail.
pub fn probe_jail() -> Result<String, Error> {
    let span = Span::current();
    // This avoids `Jail::enter`, which logs from inside the jail. That is safe in a child, but this
    // process's log subscriber may need to open files.
    let jail_this_thread = move || -> Result<i32, Error> {
        rustix::param::page_size();
        let abi = span.in_scope(|| files::restrict(&[]))?;
        Allowlist::for_machine(&[]).install()?;
        Ok(abi)
    };
    let thread = std::thread::Builder::new()
        .spawn(jail_this_thread)
        .context("start a thread")?;
    let abi = thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(format!("Landlock (ABI {abi}) and seccomp"))
}
