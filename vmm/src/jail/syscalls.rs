//! The seccomp half of a jail: which system calls a process can make. Any other gives `EPERM`.
//!
//! No list has a call that opens a network socket, starts a process, or acts on another one, but
//! for the two signals of Firecracker's. Only that one has Unix sockets that can be connected.
//! None changes a file's mode, times or attributes either, not even through a descriptor: Landlock
//! does not cover those, and lets any file be opened for neither reading nor writing.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Memory, threads, time, and I/O on descriptors that are already open.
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

/// What the devices need. The file server brings its own list.
const MACHINE: &[c_long] = &[
    libc::SYS_fdatasync,
    libc::SYS_preadv2,
    libc::SYS_pwritev2,
    libc::SYS_timerfd_settime,
];

/// What it takes to load and run another program. Landlock decides what it can open or run.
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

/// What Firecracker needs besides, whether it is built with musl or with glibc.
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
/// `SIGRTMIN` as musl has it, with which Firecracker interrupts a vCPU.
const MUSL_SIGRTMIN: i32 = 35;

/// Not `F_SETOWN` and its kin, which aim a signal at any process.
const FCNTL_COMMANDS: [i32; 10] = [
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
];

/// A test of one argument: its position, and what its bits under `mask` must be.
#[derive(Clone, Copy)]
struct Argument {
    index: u8,
    mask: u64,
    value: u64,
}

/// The kernel ignores the upper half of an `int`, so the test does too.
fn int(index: u8, value: i32) -> Argument {
    bits(index, -1, value)
}

fn bits(index: u8, mask: i32, value: i32) -> Argument {
    Argument {
        index,
        mask: mask.cast_unsigned().into(),
        value: value.cast_unsigned().into(),
    }
}

fn null(index: u8) -> Argument {
    Argument {
        index,
        mask: u64::MAX,
        value: 0,
    }
}

/// The first two arguments of `socket` or `socketpair`.
fn unix_stream() -> [Argument; 2] {
    let kind = !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    [int(0, libc::AF_UNIX), bits(1, kind, libc::SOCK_STREAM)]
}

/// For each allowed call, the forms that it may take. No forms means any.
#[derive(Default)]
pub struct Allowlist(BTreeMap<c_long, Vec<Vec<Argument>>>);

impl Allowlist {
    pub fn for_machine(ioctls: &[u64]) -> Self {
        let mut allowed = Self::common();
        allowed.any(MACHINE);
        allowed.any(belljar_share::SYSCALLS);
        for call in [libc::SYS_mmap, libc::SYS_mprotect] {
            allowed.only(call, &[bits(2, libc::PROT_EXEC, 0)]);
        }
        // A datagram pair could send to any socket that has a path.
        allowed.only(libc::SYS_socketpair, &unix_stream());
        for &value in ioctls.iter().chain(&[libc::FIONBIO]) {
            allowed.only(libc::SYS_ioctl, &[Argument { value, ..int(1, 0) }]);
        }
        allowed
    }

    pub fn for_qemu() -> Self {
        let mut allowed = Self::common();
        allowed.any(PROGRAM);
        // Older Landlock lets `O_TRUNC` through.
        let read_only = bits(2, libc::O_ACCMODE | libc::O_TRUNC, libc::O_RDONLY);
        allowed.only(libc::SYS_openat, &[read_only]);
        allowed.only(libc::SYS_prctl, &[int(0, libc::PR_SET_TIMERSLACK)]);
        allowed
    }

    pub fn for_firecracker() -> Self {
        let mut allowed = Self::common();
        allowed.any(PROGRAM);
        allowed.any(FIRECRACKER);
        allowed.only(libc::SYS_openat, &[bits(2, libc::O_TRUNC, 0)]);
        #[cfg(target_arch = "x86_64")]
        allowed.only(libc::SYS_open, &[bits(1, libc::O_TRUNC, 0)]);
        allowed.only(libc::SYS_socket, &unix_stream());
        allowed.all_of_kvm();
        let value = libc::FIONBIO;
        allowed.only(libc::SYS_ioctl, &[Argument { value, ..int(1, 0) }]);
        allowed.only(libc::SYS_prctl, &[int(0, libc::PR_SET_NO_NEW_PRIVS)]);
        // musl signals a thread by its id alone. Landlock keeps that inside from Linux 6.12 on.
        for signal in [libc::SIGABRT, MUSL_SIGRTMIN] {
            allowed.only(libc::SYS_tkill, &[int(1, signal)]);
        }
        allowed
    }

    fn common() -> Self {
        let mut allowed = Self::default();
        allowed.any(COMMON);
        // `enforce` refuses this one in another way.
        allowed.any(&[libc::SYS_clone3]);
        let thread = bits(0, libc::CLONE_THREAD, libc::CLONE_THREAD);
        allowed.only(libc::SYS_clone, &[thread]);
        let own_process = int(0, std::process::id().cast_signed());
        allowed.only(libc::SYS_tgkill, &[own_process]);
        allowed.only(libc::SYS_prlimit64, &[int(0, 0), null(2)]);
        allowed.only(libc::SYS_prctl, &[int(0, libc::PR_SET_NAME)]);
        for command in FCNTL_COMMANDS {
            allowed.only(libc::SYS_fcntl, &[int(1, command)]);
        }
        allowed
    }

    /// Allows `calls`. One that is limited to some forms, before or after, stays limited.
    pub fn any(&mut self, calls: &[c_long]) {
        for call in calls {
            self.0.entry(*call).or_default();
        }
    }

    pub fn all_of_kvm(&mut self) {
        self.only(libc::SYS_ioctl, &[bits(1, IOCTL_TYPE, IOCTL_TYPE_KVM)]);
    }

    /// Adds a form that `call` may take.
    fn only(&mut self, call: c_long, arguments: &[Argument]) {
        self.0.entry(call).or_default().push(arguments.to_vec());
    }

    /// Confines this thread.
    pub fn enforce(&self) -> Result<(), seccompiler::Error> {
        // A filter cannot see the flags of `clone3`. This error makes libc use `clone` instead.
        fail_syscall(libc::SYS_clone3, libc::ENOSYS)?;
        let mut rules = BTreeMap::new();
        for (call, forms) in &self.0 {
            let forms = forms.iter().map(|form| rule(form));
            rules.insert(*call, forms.collect::<Result<_, _>>()?);
        }
        install(rules, errno(libc::EPERM), SeccompAction::Allow)
    }
}

/// Makes `call` fail with `error` on this thread.
pub fn fail_syscall(call: c_long, error: i32) -> Result<(), seccompiler::Error> {
    let rules = BTreeMap::from([(call, Vec::new())]);
    install(rules, SeccompAction::Allow, errno(error))
}

fn errno(error: i32) -> SeccompAction {
    SeccompAction::Errno(error.cast_unsigned())
}

fn rule(arguments: &[Argument]) -> Result<SeccompRule, seccompiler::BackendError> {
    let conditions = arguments.iter().map(|argument| {
        let test = SeccompCmpOp::MaskedEq(argument.mask);
        SeccompCondition::new(
            argument.index,
            SeccompCmpArgLen::Qword,
            test,
            argument.value,
        )
    });
    SeccompRule::new(conditions.collect::<Result<_, _>>()?)
}

fn install(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    otherwise: SeccompAction,
    on_match: SeccompAction,
) -> Result<(), seccompiler::Error> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, otherwise, on_match, architecture)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
