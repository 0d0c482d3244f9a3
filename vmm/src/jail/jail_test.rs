//! A jail holds the thread that enters it, so each test puts a thread of its own inside.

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

/// A workspace, a read-only share, a kernel, and beside them a canary.
struct Scene {
    root: TempDir,
    workspace: File,
    readonly: File,
    kernel: File,
}

impl Scene {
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
        Jail::with_shares(shares.into_iter(), &[])
    }

    fn qemu(&self) -> Jail<'_> {
        Jail::for_qemu(Path::new("/usr/bin/qemu"), &[self.kernel.as_fd()])
    }

    /// Opens with the call that the file server uses, so that it is Landlock that decides.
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

fn inside<T: Send>(jail: &Jail<'_>, attempt: impl FnOnce() -> T + Send) -> T {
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

fn raw(result: libc::c_long) -> io::Result<()> {
    (result >= 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

/// A process of the same user, which ends when its input closes.
fn bystander() -> Child {
    Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
}

#[test]
fn the_machine_opens_its_shares_and_no_canary() {
    let scene = Scene::new();
    inside(&scene.machine(), || {
        scene.open("workspace/file", OFlags::RDWR).unwrap();
        scene.open("readonly/file", OFlags::RDONLY).unwrap();
        assert_denied(scene.open("readonly/file", OFlags::WRONLY));
        for name in ["canary", "workspace/link", "workspace/../canary", "."] {
            assert_denied(scene.open(name, OFlags::RDONLY));
        }
        assert_denied(scene.open("canary", OFlags::WRONLY));
        assert_denied(File::create(scene.path("new")));
        assert_denied(rustix::fs::unlinkat(
            CWD,
            scene.path("canary"),
            AtFlags::empty(),
        ));
    });
}

#[test]
fn qemu_reads_its_kernel_and_neither_the_workspace_nor_a_canary() {
    let scene = Scene::new();
    inside(&scene.qemu(), || {
        assert_eq!(fs::read(scene.path("kernel")).unwrap(), b"made up");
        assert_denied(File::create(scene.path("kernel")));
        assert_denied(File::open(scene.path("canary")));
        assert_denied(File::open(scene.path("workspace/file")));
        assert_denied(File::open(format!(
            "/proc/self/fd/{}",
            scene.workspace.as_raw_fd()
        )));
    });
}

#[test]
fn neither_jail_changes_the_mode_times_or_attributes_of_a_canary() {
    let scene = Scene::new();
    let (canary, name) = (scene.path("canary"), "user.made-up");
    let epoch = Timestamps {
        last_access: Default::default(),
        last_modification: Default::default(),
    };
    let file = File::open(&canary).unwrap();
    for jail in [scene.machine(), scene.qemu()] {
        inside(&jail, || {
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

#[test]
fn neither_jail_makes_a_socket_or_connects_one() {
    let scene = Scene::new();
    let _listener = UnixListener::bind(scene.path("socket")).unwrap();
    let address = rustix::net::SocketAddrUnix::new(scene.path("socket")).unwrap();
    let unconnected = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    for jail in [scene.machine(), scene.qemu()] {
        inside(&jail, || {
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
    inside(&scene.machine(), UnixStream::pair).unwrap();
    assert_denied(inside(&scene.qemu(), UnixStream::pair));
}

#[test]
fn neither_jail_signals_traces_or_limits_another_process() {
    let scene = Scene::new();
    let mut other = bystander();
    let pid = Pid::from_child(&other);
    let id = libc::c_long::from(pid.as_raw_pid());
    let pipe = libc::c_long::from(other.stdin.as_ref().unwrap().as_raw_fd());
    for jail in [scene.machine(), scene.qemu()] {
        inside(&jail, || {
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
                assert_denied(raw(unsafe { libc::syscall(call, a, b, c, 0, 0, 0) }));
            }
        });
    }
    drop(other.stdin.take());
    assert!(other.wait().unwrap().success());
}

#[test]
fn both_jails_start_threads_but_no_process_and_stay_tied_to_the_supervisor() {
    let scene = Scene::new();
    for jail in [scene.machine(), scene.qemu()] {
        inside(&jail, || {
            let canary = scene.path("canary");
            assert_denied(std::thread::spawn(|| File::open(canary)).join().unwrap());
            assert_denied(Command::new("true").status());
            assert_denied(rustix::process::set_parent_process_death_signal(None));
        });
    }
}

#[test]
fn the_machine_cannot_map_code() {
    let (protection, flags) = (ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE);
    inside(&Scene::new().machine(), || {
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        assert_denied(unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), 1, protection, flags)
        });
    });
}

#[test]
fn no_capability_is_left_even_to_root() {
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

#[test]
fn a_kernel_without_landlock_or_seccomp_has_no_jail_and_says_so() {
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
            message.contains(cause) && message.contains("--no-jail"),
            "{message}"
        );
    }
}
