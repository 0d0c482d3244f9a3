//! Tests of Firecracker's jail. Only a process with one thread can enter it, so each test runs
//! itself again in a new process, and forks there.

#![expect(unsafe_code, reason = "forks")]

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::net::{AddressFamily, SocketType};

use super::*;

/// Holds the test's directory, and is set only in the process that enters the jail.
const TEST_DIR_VARIABLE: &str = "BELLJAR_TEST_JAIL_DIR";
const NOBODY: u32 = 65534;

/// Creates canary files and sockets, then runs `attempts` in a new process, as `user` if given.
/// `name` is the name of the calling test.
fn in_own_process(name: &str, user: Option<u32>, attempts: fn(&Path)) {
    if let Some(dir) = std::env::var_os(TEST_DIR_VARIABLE) {
        // SAFETY: the only other thread is the harness's, which waits and holds no lock.
        if unsafe { libc::fork() } == 0 {
            attempts(dir.as_ref());
            println!("every attempt was made");
        }
        // The parent test reads the output to its end, so it also waits for the forked child.
        std::process::exit(0);
    }
    let dir = tempfile::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    for directory in ["workspace", "other-sandbox", "own"] {
        fs::create_dir(path(directory)).unwrap();
    }
    for file in ["workspace/file", "kernel", "disk"] {
        fs::write(path(file), "made up").unwrap();
    }
    let _by_path = UnixListener::bind(path("other-sandbox/vsock_1024")).unwrap();
    let _by_name = UnixListener::bind_addr(&abstract_address(dir.path())).unwrap();
    // File permissions must not be what denies access.
    for name in "workspace/file kernel disk own other-sandbox/vsock_1024 .".split(' ') {
        chown(path(name), user, user).unwrap();
    }

    // Another user may not be able to reach this program by its real path.
    let mut command = Command::new("/proc/self/exe");
    command.args(["--nocapture", name]);
    command
        .current_dir(dir.path())
        .env(TEST_DIR_VARIABLE, dir.path());
    if let Some(user) = user {
        command.uid(user).gid(user);
    }
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(text.contains("every attempt was made"), "{text}");
}

fn abstract_address(dir: &Path) -> SocketAddr {
    SocketAddr::from_abstract_name(dir.as_os_str().as_encoded_bytes()).unwrap()
}

/// Enters the jail as the back end does, and checks what Firecracker must and must not be able to
/// do.
fn enter_and_try(dir: &Path, expect_own_root: bool) -> Result<(), Error> {
    let socket = dir.join("other-sandbox/vsock_1024");
    let file = dir.join("workspace/file");
    let reach_canaries = || {
        [
            UnixStream::connect(&socket).is_ok(),
            UnixStream::connect("../other-sandbox/vsock_1024").is_ok(),
            UnixStream::connect_addr(&abstract_address(dir)).is_ok(),
            File::open(&file).is_ok(),
            fs::read_dir(dir.join("workspace")).is_ok(),
            fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).is_ok(),
            rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).is_ok(),
            UnixDatagram::unbound().is_ok(),
        ]
    };
    std::env::set_current_dir(dir.join("own")).unwrap();
    assert_eq!(reach_canaries(), [true; 8]);

    let [kernel, disk] = ["kernel", "disk"].map(|name| File::open(dir.join(name)).unwrap());
    let program = Path::new("/usr/bin/true");
    let root = Root::for_firecracker(program).unwrap();
    assert_eq!(matches!(root, Root::Private), expect_own_root);
    drop_privileges().unwrap();
    let _ours = UnixListener::bind("vsock_1024").unwrap();
    let jail = Jail::for_firecracker(program, &root);
    jail.with_vm(&[kernel.as_fd()], disk.as_fd()).enter()?;

    assert_eq!(reach_canaries(), [false; 8]);
    // In a private root the socket does not exist, whichever Landlock version the kernel has.
    assert_eq!(socket.exists(), !expect_own_root);
    UnixListener::bind("vsock").unwrap();
    UnixStream::connect("vsock_1024").unwrap();
    let inherited = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let writable = |file| File::options().write(true).open(inherited(file)).is_ok();
    assert_eq!(fs::read(inherited(&kernel)).unwrap(), b"made up");
    assert_eq!((writable(&kernel), writable(&disk)), (false, true));
    assert!(File::create_new("file").is_err());
    assert!(Command::new(program).status().is_err());
    Ok(())
}

/// Firecracker can use its own files and sockets, and no canary.
#[test]
fn firecracker_reaches_only_its_files() {
    let name = "firecracker_reaches_only_its_files";
    let attempts = |dir: &Path| enter_and_try(dir, true).unwrap();
    in_own_process(name, None, attempts);
    // Root gets its namespaces in another way than other users do.
    if rustix::process::geteuid().is_root() {
        in_own_process(name, Some(NOBODY), attempts);
    }
}

/// Without namespaces, Landlock must restrict sockets. If it cannot, there is no jail.
#[test]
fn without_namespaces_needs_landlock() {
    in_own_process("without_namespaces_needs_landlock", None, |dir| {
        fail_syscall(libc::SYS_unshare, libc::EPERM).unwrap();
        let abi = std::thread::spawn(|| files::restrict(&[])).join().unwrap();
        let outcome = enter_and_try(dir, false);
        if abi.unwrap() >= files::SOCKET_RULES_ABI {
            return outcome.unwrap();
        }
        let message = outcome.unwrap_err().to_string();
        for words in ["mount namespace", "Landlock", "--no-jail"] {
            assert!(message.contains(words), "{message}");
        }
    });
}
