//! The seccomp part of a jail: which system calls a process can make. Any other call fails with
//! `EPERM`.
//!
//! No allowlist has a call that opens a network socket, starts a process or acts on another
//! process, except for two signals that Firecracker may send. Only Firecracker may connect Unix
//! sockets.
//!
//! No allowlist has a call that changes a file's mode, times or attributes, even through a
//! descriptor. Landlock does not restrict those calls. It also lets a process open any file if the
//! process asks for neither read nor write access, so such a call could change any of the user's
//! files.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::error::Error;

/// Memory, threads, time, and I/O on descriptors that are already open. This covers logging, which
/// needs only memory, `futex`, `clock_gettime` and `write`.
const COMMON: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_getres,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_eventfd2,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fallocate,
    libc::SYS_fstat,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_gettimeofday,
    libc::SYS_lseek,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_set_robust_list,
    libc::SYS_shutdown,
    libc::SYS_sigaltstack,
    libc::SYS_write,
    libc::SYS_writev,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
];

/// The calls that the devices and the relay need. The file server has its own list.
const MACHINE: &[c_long] = &[
    libc::SYS_fdatasync,
    libc::SYS_fstatfs,
    libc::SYS_preadv2,
    libc::SYS_pwrite64,
    libc::SYS_pwritev2,
    libc::SYS_statx,
    libc::SYS_timerfd_settime,
];

/// The calls that load and run another program. Landlock decides which files it can open or run.
const PROGRAM: &[c_long] = &[
    libc::SYS_dup3,
    libc::SYS_execve,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_fstatfs,
    libc::SYS_ftruncate,
    libc::SYS_getcwd,
    libc::SYS_getdents64,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getgid,
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_getuid,
    libc::SYS_membarrier,
    libc::SYS_memfd_create,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_newfstatat,
    libc::SYS_pipe2,
    libc::SYS_readlinkat,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_set_tid_address,
    libc::SYS_signalfd4,
    libc::SYS_statx,
    libc::SYS_sysinfo,
    libc::SYS_uname,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_access,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_arch_prctl,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_dup2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
];

/// The further calls that Firecracker needs, whether it is built with musl or with glibc.
const FIRECRACKER: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_dup,
    libc::SYS_fdatasync,
    libc::SYS_fsync,
    libc::SYS_listen,
    libc::SYS_mincore,
    libc::SYS_msync,
    libc::SYS_seccomp,
    libc::SYS_timerfd_create,
    libc::SYS_timerfd_settime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_stat,
];

/// The byte of an `ioctl` request that names its driver, and KVM's value there.
const IOCTL_TYPE: i32 = 0xff00;
const IOCTL_TYPE_KVM: i32 = 0xae00;
/// musl's value of `SIGRTMIN`, with which Firecracker interrupts a vCPU.
const MUSL_SIGRTMIN: i32 = 35;

/// The `fcntl` command that chooses a lease's signal. The `libc` crate lacks it.
const F_SETSIG: i32 = 10;

/// The allowed `fcntl` commands. `F_SETOWN` and similar ones are left out, because they can direct
/// a signal at any process. A lease signals only the process that took it.
const FCNTL_COMMANDS: [i32; 12] = [
    libc::F_ADD_SEALS,
    libc::F_DUPFD_CLOEXEC,
    libc::F_GETFD,
    libc::F_GETFL,
    libc::F_GET_SEALS,
    libc::F_OFD_GETLK,
    libc::F_OFD_SETLK,
    libc::F_OFD_SETLKW,
    libc::F_SETFD,
    libc::F_SETFL,
    libc::F_SETLEASE,
    F_SETSIG,
];

/// A condition on a system call: argument number `index`, ANDed with `mask`, must equal `value`.
#[derive(Clone, Copy)]
struct Condition {
    index: u8,
    mask: u64,
    value: u64,
}

/// Compares an `int` argument. The kernel ignores the upper 32 bits of the register, so this does
/// too.
fn int_equals(index: u8, value: i32) -> Condition {
    masked_equals(index, -1, value)
}

/// Requires the bits in `mask` of the `int` argument number `index` to equal `value`.
fn masked_equals(index: u8, mask: i32, value: i32) -> Condition {
    Condition {
        index,
        mask: mask.cast_unsigned().into(),
        value: value.cast_unsigned().into(),
    }
}

/// Requires argument number `index` to be a null pointer.
fn is_null(index: u8) -> Condition {
    Condition {
        index,
        mask: u64::MAX,
        value: 0,
    }
}

/// Returns the conditions that limit `socket` or `socketpair` to Unix stream sockets.
fn unix_stream() -> [Condition; 2] {
    let kind = !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    [
        int_equals(0, libc::AF_UNIX),
        masked_equals(1, kind, libc::SOCK_STREAM),
    ]
}

/// The allowed system calls. Each has alternative lists of conditions, and one list must hold in
/// full. A call with no lists is allowed with any arguments.
#[derive(Default)]
pub struct Allowlist(BTreeMap<c_long, Vec<Vec<Condition>>>);

impl Allowlist {
    /// Returns the calls for belljar's own devices, with `FIONBIO` and the requests in `ioctls`. No
    /// new memory can be made executable.
    pub fn for_machine(ioctls: &[u64]) -> Self {
        let mut allowed = Self::common();
        allowed.allow(MACHINE);
        for call in [libc::SYS_mmap, libc::SYS_mprotect] {
            allowed.allow_if(call, &[masked_equals(2, libc::PROT_EXEC, 0)]);
        }
        // A datagram pair could send to any socket that has a path.
        allowed.allow_if(libc::SYS_socketpair, &unix_stream());
        for &value in ioctls.iter().chain(&[libc::FIONBIO]) {
            allowed.allow_if(
                libc::SYS_ioctl,
                &[Condition {
                    value,
                    ..int_equals(1, 0)
                }],
            );
        }
        allowed
    }

    /// Returns the calls that start and run QEMU. Files can be opened only for reading.
    pub fn for_qemu() -> Self {
        let mut allowed = Self::common();
        allowed.allow(PROGRAM);
        // Older versions of Landlock let `O_TRUNC` empty a file that is opened only for reading.
        let read_only = masked_equals(2, libc::O_ACCMODE | libc::O_TRUNC, libc::O_RDONLY);
        allowed.allow_if(libc::SYS_openat, &[read_only]);
        allowed.allow_if(libc::SYS_prctl, &[int_equals(0, libc::PR_SET_TIMERSLACK)]);
        allowed
    }

    /// Returns the calls that start and run Firecracker, which include KVM's ioctls and Unix stream
    /// sockets. No file can be opened with `O_TRUNC`.
    pub fn for_firecracker() -> Self {
        let mut allowed = Self::common();
        allowed.allow(PROGRAM);
        allowed.allow(FIRECRACKER);
        allowed.allow_if(libc::SYS_openat, &[masked_equals(2, libc::O_TRUNC, 0)]);
        #[cfg(target_arch = "x86_64")]
        allowed.allow_if(libc::SYS_open, &[masked_equals(1, libc::O_TRUNC, 0)]);
        allowed.allow_if(libc::SYS_socket, &unix_stream());
        allowed.allow_kvm_ioctls();
        let value = libc::FIONBIO;
        allowed.allow_if(
            libc::SYS_ioctl,
            &[Condition {
                value,
                ..int_equals(1, 0)
            }],
        );
        allowed.allow_if(libc::SYS_prctl, &[int_equals(0, libc::PR_SET_NO_NEW_PRIVS)]);
        // musl signals a thread by its id alone, so seccomp cannot limit the target to this
        // process. From Linux 6.12 on, Landlock stops signals from leaving the jail.
        for signal in [libc::SIGABRT, MUSL_SIGRTMIN] {
            allowed.allow_if(libc::SYS_tkill, &[int_equals(1, signal)]);
        }
        allowed
    }

    /// Returns what every jail allows.
    fn common() -> Self {
        let mut allowed = Self::default();
        allowed.allow(COMMON);
        // A separate filter makes this call fail with `ENOSYS`. See `try_install`.
        allowed.allow(&[libc::SYS_clone3]);
        let thread = masked_equals(0, libc::CLONE_THREAD, libc::CLONE_THREAD);
        allowed.allow_if(libc::SYS_clone, &[thread]);
        let own_process = int_equals(0, std::process::id().cast_signed());
        allowed.allow_if(libc::SYS_tgkill, &[own_process]);
        // The process may read its own limits, but not set them.
        allowed.allow_if(libc::SYS_prlimit64, &[int_equals(0, 0), is_null(2)]);
        allowed.allow_if(libc::SYS_prctl, &[int_equals(0, libc::PR_SET_NAME)]);
        for command in FCNTL_COMMANDS {
            allowed.allow_if(libc::SYS_fcntl, &[int_equals(1, command)]);
        }
        allowed
    }

    /// Allows `calls`. A call that gets conditions from `allow_if`, earlier or later, keeps them.
    pub fn allow(&mut self, calls: &[c_long]) {
        for call in calls {
            self.0.entry(*call).or_default();
        }
    }

    pub fn allow_kvm_ioctls(&mut self) {
        self.allow_if(
            libc::SYS_ioctl,
            &[masked_equals(1, IOCTL_TYPE, IOCTL_TYPE_KVM)],
        );
    }

    /// Allows `call` when all of `conditions` hold.
    fn allow_if(&mut self, call: c_long, conditions: &[Condition]) {
        self.0.entry(call).or_default().push(conditions.to_vec());
    }

    /// Permanently restricts this thread to the allowed calls.
    pub fn install(&self) -> Result<(), Error> {
        self.try_install().map_err(|error| {
            Error::JailUnavailable(format!("the kernel refused a seccomp filter ({error})"))
        })
    }

    /// Installs two filters: one that fails `clone3` with `ENOSYS`, and one that fails every call
    /// outside the allowlist with `EPERM`.
    fn try_install(&self) -> Result<(), seccompiler::Error> {
        // A filter cannot see the flags of `clone3`. This error makes libc use `clone` instead.
        fail_syscall(libc::SYS_clone3, libc::ENOSYS)?;
        let mut rules = BTreeMap::new();
        for (call, alternatives) in &self.0 {
            let alternatives = alternatives.iter().map(|conditions| rule(conditions));
            rules.insert(*call, alternatives.collect::<Result<_, _>>()?);
        }
        install_filter(rules, errno(libc::EPERM), SeccompAction::Allow)
    }
}

/// Installs a permanent filter that makes `call` fail with the errno `error`, on this thread and on
/// the threads that it starts later.
pub fn fail_syscall(call: c_long, error: i32) -> Result<(), seccompiler::Error> {
    let rules = BTreeMap::from([(call, Vec::new())]);
    install_filter(rules, SeccompAction::Allow, errno(error))
}

fn errno(error: i32) -> SeccompAction {
    SeccompAction::Errno(error.cast_unsigned())
}

/// Converts `conditions` to a seccompiler rule that matches when all of them hold.
fn rule(conditions: &[Condition]) -> Result<SeccompRule, seccompiler::BackendError> {
    let conditions = conditions.iter().map(|condition| {
        let test = SeccompCmpOp::MaskedEq(condition.mask);
        SeccompCondition::new(
            condition.index,
            SeccompCmpArgLen::Qword,
            test,
            condition.value,
        )
    });
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}

/// Compiles a filter and installs it on this thread.
fn install_filter(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    otherwise: SeccompAction,
    on_match: SeccompAction,
) -> Result<(), seccompiler::Error> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, otherwise, on_match, architecture)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
