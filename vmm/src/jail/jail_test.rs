//! A jail applies to the thread that enters it, so each test jails a new thread.

#![expect(unsafe_code, reason = "makes system calls that have no safe wrapper")]

use std::fs::{self, File, Permissions};
use std::io::ErrorKind::PermissionDenied;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Timestamps, XattrFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Pid, Resource};
use tempfile::TempDir;

use super::*;

/// A workspace, a read-only share, a kernel, and a canary file that no jail allows.
struct Fixture {
    root: TempDir,
    workspace: File,
    readonly: File,
    kernel: File,
}

impl Fixture {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        for name in ["workspace/file", "readonly/file", "kernel", "canary"] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "made up").unwrap();
        }
        symlink("../canary", root.path().join("workspace/link")).unwrap();
        let open = |name| File::open(root.path().join(name)).unwrap();
        Self {
            workspace: open("workspace"),
            readonly: open("readonly"),
            kernel: open("kernel"),
            root,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn machine(&self) -> Jail<'_> {
        let shares = [
            (self.workspace.as_fd(), true),
            (self.readonly.as_fd(), false),
        ];
        let grants = shares.map(|(fd, writable)| DirectoryGrant { fd, writable });
        Jail::for_devices(&grants, belljar_share::SYSCALLS, &[])
    }

    fn qemu(&self) -> Jail<'_> {
        Jail::for_qemu(Path::new("/usr/bin/qemu"), &[self.kernel.as_fd()])
    }

    /// Opens a file with `openat2`, which seccomp allows for the file server, so that Landlock
    /// decides.
    fn open(&self, name: &str, flags: OFlags) -> rustix::io::Result<File> {
        rustix::fs::openat2(
            CWD,
            self.path(name),
            flags,
            Mode::empty(),
            ResolveFlags::empty(),
        )
        .map(File::from)
    }
}

/// Runs `attempt` on a new thread in `jail`.
fn in_jail<T: Send>(jail: &Jail<'_>, attempt: impl FnOnce() -> T + Send) -> T {
    let jailed = || {
        drop_privileges().unwrap();
        jail.enter().unwrap();
        attempt()
    };
    std::thread::scope(|scope| scope.spawn(jailed).join().unwrap())
}

#[track_caller]
fn assert_denied<T>(result: Result<T, impl Into<io::Error>>) {
    assert_eq!(
        result.err().map(|error| error.into().kind()),
        Some(PermissionDenied)
    );
}

fn syscall_result(result: libc::c_long) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Starts a process of the same user, which exits when its stdin closes.
fn bystander() -> Child {
    Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
}

/// The machine process can open its shares, and cannot open or remove the canary.
#[test]
fn machine_opens_only_its_shares() {
    let fixture = Fixture::new();
    in_jail(&fixture.machine(), || {
        fixture.open("workspace/file", OFlags::RDWR).unwrap();
        fixture.open("readonly/file", OFlags::RDONLY).unwrap();
        assert_denied(fixture.open("readonly/file", OFlags::WRONLY));
        for name in ["canary", "workspace/link", "workspace/../canary", "."] {
            assert_denied(fixture.open(name, OFlags::RDONLY));
        }
        assert_denied(fixture.open("canary", OFlags::WRONLY));
        assert_denied(File::create(fixture.path("new")));
        assert_denied(rustix::fs::unlinkat(
            CWD,
            fixture.path("canary"),
            AtFlags::empty(),
        ));
    });
}

/// QEMU can read its kernel, but neither the workspace nor the canary.
#[test]
fn qemu_reads_only_its_kernel() {
    let fixture = Fixture::new();
    in_jail(&fixture.qemu(), || {
        assert_eq!(fs::read(fixture.path("kernel")).unwrap(), b"made up");
        assert_denied(File::create(fixture.path("kernel")));
        assert_denied(File::open(fixture.path("canary")));
        assert_denied(File::open(fixture.path("workspace/file")));
        assert_denied(File::open(format!(
            "/proc/self/fd/{}",
            fixture.workspace.as_raw_fd()
        )));
    });
}

/// Neither jail can change the mode, times or attributes of the canary.
#[test]
fn metadata_changes_are_denied() {
    let fixture = Fixture::new();
    let canary = fixture.path("canary");
    let name = "user.made-up";
    let epoch = Timestamps {
        last_access: Default::default(),
        last_modification: Default::default(),
    };
    let file = File::open(&canary).unwrap();
    for jail in [fixture.machine(), fixture.qemu()] {
        in_jail(&jail, || {
            assert_denied(rustix::fs::fchmod(&file, Mode::RWXU));
            assert_denied(rustix::fs::futimens(&file, &epoch));
            assert_denied(rustix::fs::fsetxattr(&file, name, b"", XattrFlags::empty()));
            assert_denied(fs::set_permissions(&canary, Permissions::from_mode(0o777)));
            assert_denied(rustix::fs::chmodat(
                CWD,
                &canary,
                Mode::RWXU,
                AtFlags::empty(),
            ));
            assert_denied(rustix::fs::utimensat(
                CWD,
                &canary,
                &epoch,
                AtFlags::empty(),
            ));
            assert_denied(rustix::fs::setxattr(
                &canary,
                name,
                b"",
                XattrFlags::empty(),
            ));
        });
    }
}

/// Neither jail can create or connect a socket, except for the machine process's stream pairs.
#[test]
fn sockets_are_denied() {
    let fixture = Fixture::new();
    let _listener = UnixListener::bind(fixture.path("socket")).unwrap();
    let address = rustix::net::SocketAddrUnix::new(fixture.path("socket")).unwrap();
    let unconnected = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    for jail in [fixture.machine(), fixture.qemu()] {
        in_jail(&jail, || {
            for family in [
                AddressFamily::INET,
                AddressFamily::INET6,
                AddressFamily::UNIX,
            ] {
                assert_denied(rustix::net::socket(family, SocketType::STREAM, None));
            }
            assert_denied(UnixDatagram::pair());
            assert_denied(rustix::net::connect(&unconnected, &address));
        });
    }
    in_jail(&fixture.machine(), UnixStream::pair).unwrap();
    assert_denied(in_jail(&fixture.qemu(), UnixStream::pair));
}

/// Neither jail can signal, trace or set the limits of another process.
#[test]
fn other_processes_are_unreachable() {
    let fixture = Fixture::new();
    let mut other = bystander();
    let pid = Pid::from_child(&other);
    let id = libc::c_long::from(pid.as_raw_pid());
    let pipe = libc::c_long::from(other.stdin.as_ref().unwrap().as_raw_fd());
    for jail in [fixture.machine(), fixture.qemu()] {
        in_jail(&jail, || {
            assert_denied(rustix::process::test_kill_process(pid));
            assert_denied(rustix::process::pidfd_open(
                pid,
                rustix::process::PidfdFlags::empty(),
            ));
            let limit = rustix::process::getrlimit(Resource::Core);
            assert_denied(rustix::process::prlimit(Some(pid), Resource::Core, limit));
            for (call, [a, b, c]) in [
                (libc::SYS_tgkill, [id, id, 0]),
                (libc::SYS_ptrace, [libc::PTRACE_SEIZE.into(), id, 0]),
                (libc::SYS_process_vm_readv, [id, 0, 0]),
                (libc::SYS_fcntl, [pipe, libc::F_SETOWN.into(), id]),
            ] {
                // SAFETY: no argument is a pointer to any memory.
                assert_denied(syscall_result(unsafe {
                    libc::syscall(call, a, b, c, 0, 0, 0)
                }));
            }
        });
    }
    drop(other.stdin.take());
    assert!(other.wait().unwrap().success());
}

/// Both jails can start threads, but cannot start a process or clear the parent death signal.
#[test]
fn threads_allowed_processes_denied() {
    let fixture = Fixture::new();
    for jail in [fixture.machine(), fixture.qemu()] {
        in_jail(&jail, || {
            let canary = fixture.path("canary");
            assert_denied(std::thread::spawn(|| File::open(canary)).join().unwrap());
            assert_denied(Command::new("true").status());
            assert_denied(rustix::process::set_parent_process_death_signal(None));
        });
    }
}

/// A child's log lines reach stderr from inside every seccomp filter. The subscriber is global, so
/// this test runs itself again in a new process.
#[test]
fn logging_works_in_every_jail() {
    const IS_CHILD: &str = "BELLJAR_TEST_LOGGING_CHILD";
    const JAILS: usize = 4;
    if std::env::var_os(IS_CHILD).is_some() {
        belljar_logging::init_child(tracing::level_filters::LevelFilter::DEBUG);
        let fixture = Fixture::new();
        let firecracker = Jail::for_firecracker(Path::new("/usr/bin/true"), &Root::Host);
        let jails: [_; JAILS] = [
            fixture.machine(),
            Jail::for_template(),
            fixture.qemu(),
            firecracker,
        ];
        for jail in jails {
            let error = io::Error::from_raw_os_error(libc::ENOENT);
            in_jail(&jail, || tracing::warn!(%error, "from the jail"));
        }
        return;
    }

    let output = Command::new("/proc/self/exe")
        .args(["--nocapture", "logging_works_in_every_jail"])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    for line in [
        "Landlock rules",
        "seccomp filter",
        "entered the jail",
        "from the jail error=No such file",
    ] {
        assert_eq!(stderr.matches(line).count(), JAILS, "{line}: {stderr}");
    }
}

#[test]
fn the_machine_cannot_map_code() {
    let protection = ProtFlags::READ | ProtFlags::EXEC;
    let flags = MapFlags::PRIVATE;
    in_jail(&Fixture::new().machine(), || {
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        assert_denied(unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), 1, protection, flags)
        });
    });
}

/// No capability is left, even for root.
#[test]
fn all_capabilities_are_dropped() {
    let dropped = || {
        drop_privileges().unwrap();
        (
            rustix::thread::capabilities(None),
            rustix::thread::no_new_privs(),
        )
    };
    let (capabilities, no_new_privileges) = std::thread::spawn(dropped).join().unwrap();
    assert_eq!(capabilities.unwrap().permitted, CapabilitySet::empty());
    assert!(no_new_privileges.unwrap());
}

/// Without Landlock or seccomp there is no jail, and the error says which one is missing.
#[test]
fn probe_names_the_missing_feature() {
    assert!(probe_jail().unwrap().contains("Landlock"));
    for (call, error, cause) in [
        (libc::SYS_landlock_create_ruleset, libc::ENOSYS, "Landlock"),
        (
            libc::SYS_landlock_create_ruleset,
            libc::EOPNOTSUPP,
            "Landlock",
        ),
        (libc::SYS_seccomp, libc::EINVAL, "seccomp"),
    ] {
        let probe = move || {
            fail_syscall(call, error).unwrap();
            probe_jail().unwrap_err().to_string()
        };
        let message = std::thread::spawn(probe).join().unwrap();
        assert!(
            message.contains(cause) && message.contains("jail is unavailable"),
            "{message}"
        );
    }
}
