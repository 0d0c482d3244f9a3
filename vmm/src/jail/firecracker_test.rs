//! Firecracker's jail. Only a process with one thread can enter it, so each test runs itself again,
//! away from the other tests' threads, and forks.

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

/// Tells a test that it is the one to enter the jail, and where its scene is.
const SCENE: &str = "BELLJAR_TEST_SCENE";
const NOBODY: u32 = 65534;

/// Runs `attempts` in a process of its own, as `user` if given, among canary files and sockets.
fn in_own_process(name: &str, user: Option<u32>, attempts: fn(&Path)) {
    if let Some(scene) = std::env::var_os(SCENE) {
        // SAFETY: the only other thread is the harness's, which waits and holds no lock.
        if unsafe { libc::fork() } == 0 {
            attempts(scene.as_ref());
            println!("every attempt was made");
        }
        // Whoever reads our output waits for the child too.
        std::process::exit(0);
    }
    let scene = tempfile::tempdir().unwrap();
    let path = |name| scene.path().join(name);
    for directory in ["workspace", "other-sandbox", "own"] {
        fs::create_dir(path(directory)).unwrap();
    }
    for file in ["workspace/file", "kernel", "disk"] {
        fs::write(path(file), "made up").unwrap();
    }
    let _by_path = UnixListener::bind(path("other-sandbox/vsock_1024")).unwrap();
    let _by_name = UnixListener::bind_addr(&abstract_address(scene.path())).unwrap();
    // Only the jail is to stand in the way.
    for name in "workspace/file kernel disk own other-sandbox/vsock_1024 .".split(' ') {
        chown(path(name), user, user).unwrap();
    }

    // Another user may have no path to this program.
    let mut again = Command::new("/proc/self/exe");
    again.args(["--nocapture", name]);
    again.current_dir(scene.path()).env(SCENE, scene.path());
    if let Some(user) = user {
        again.uid(user).gid(user);
    }
    let output = again.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("every attempt was made"), "{said}");
}

fn abstract_address(scene: &Path) -> SocketAddr {
    SocketAddr::from_abstract_name(scene.as_os_str().as_encoded_bytes()).unwrap()
}

/// Enters the jail as the back end does, and tries what Firecracker must and must not do.
fn enter_and_try(scene: &Path, expect_own_root: bool) -> Result<(), Error> {
    let (socket, file) = (
        scene.join("other-sandbox/vsock_1024"),
        scene.join("workspace/file"),
    );
    let reach_canaries = || {
        [
            UnixStream::connect(&socket).is_ok(),
            UnixStream::connect("../other-sandbox/vsock_1024").is_ok(),
            UnixStream::connect_addr(&abstract_address(scene)).is_ok(),
            File::open(&file).is_ok(),
            fs::read_dir(scene.join("workspace")).is_ok(),
            fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).is_ok(),
            rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).is_ok(),
            UnixDatagram::unbound().is_ok(),
        ]
    };
    std::env::set_current_dir(scene.join("own")).unwrap();
    assert_eq!(reach_canaries(), [true; 8]);

    let [kernel, disk] = ["kernel", "disk"].map(|name| File::open(scene.join(name)).unwrap());
    let program = Path::new("/usr/bin/true");
    let root = Root::for_firecracker(program).unwrap();
    assert_eq!(matches!(root, Root::Own), expect_own_root);
    drop_privileges().unwrap();
    let _ours = UnixListener::bind("vsock_1024").unwrap();
    let jail = Jail::for_firecracker(program, &root);
    jail.with_vm(&[kernel.as_fd()], disk.as_fd()).enter()?;

    assert_eq!(reach_canaries(), [false; 8]);
    // Whatever the kernel's Landlock covers, in a root of its own the socket is not even there.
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

#[test]
fn firecracker_reaches_its_own_files_and_sockets_and_no_canary() {
    let name = "firecracker_reaches_its_own_files";
    let attempts = |scene: &Path| enter_and_try(scene, true).unwrap();
    in_own_process(name, None, attempts);
    // Root gets its namespaces in another way than other users do.
    if rustix::process::geteuid().is_root() {
        in_own_process(name, Some(NOBODY), attempts);
    }
}

#[test]
fn without_namespaces_landlock_covers_the_sockets_or_there_is_no_jail() {
    in_own_process("without_namespaces_landlock", None, |scene| {
        fail_syscall(libc::SYS_unshare, libc::EPERM).unwrap();
        let abi = std::thread::spawn(|| files::restrict(&[])).join().unwrap();
        let outcome = enter_and_try(scene, false);
        if abi.unwrap() >= files::COVERS_SOCKETS {
            return outcome.unwrap();
        }
        let message = outcome.unwrap_err().to_string();
        for words in ["mount namespace", "Landlock", "--no-jail"] {
            assert!(message.contains(words), "{message}");
        }
    });
}
