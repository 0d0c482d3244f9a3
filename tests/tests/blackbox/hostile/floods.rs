//! A guest that floods the host with connections, requests or output.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use belljar_tests::usage::Peak;
use belljar_tests::{eventually, scaled_timeout, usage};

use super::{HostileTest, NAME, assert_within_limits};
use crate::network::audit;

/// Python functions that connect straight to the supervisor (belljar's process on the host), as
/// root in the guest can. They bypass the guest agent, which is the guest's PID 1.
///
/// 1024 is the supervisor's vsock port. `frame` adds a message's length, and `egress` encodes
/// `Open::Egress` (variant 3) for a name and port 80.
const VSOCK_HELPERS: &str = r#"
import ctypes, os, random, resource, socket, struct, time
resource.setrlimit(resource.RLIMIT_NOFILE, (20000, 20000))

def dial():
    host = socket.socket(socket.AF_VSOCK)
    # Option 6 is the time to connect, which Python's own call cannot set.
    ctypes.CDLL(None).setsockopt(host.fileno(), socket.AF_VSOCK, 6, struct.pack("ll", 600, 0), 16)
    host.connect((socket.VMADDR_CID_HOST, 1024))
    return host

def frame(body): return struct.pack("I", len(body)) + body
def egress(name): return frame(bytes([3, len(name)]) + name + bytes([80]))
"#;

/// Writes a Python `program`, which can use [`VSOCK_HELPERS`], to the workspace. Returns the
/// `belljar run` command for it.
fn run_python(test: &HostileTest, options: &[&str], program: &str) -> belljar_tests::TestCommand {
    test.scratch
        .write("guest.py", [VSOCK_HELPERS, program].concat());
    test.run()
        .args(options)
        .args(["--", "python3", "-Su", "guest.py"])
}

/// 10,000 connections reach the limit, and the network works again after they close.
#[test]
fn connection_flood() {
    let program = r#"
held = []
for _ in range(10000):
    try:
        held.append(dial())
        held[-1].sendall(egress(b"api.test") + frame(b"GET / HTTP/1.1\r\nHost: api.test\r\n\r\nGET /" + b"a" * 30000))
    except OSError: pass
print("holding", len(held))
input()
for host in held: host.close()
os.system("curl -fsS --retry 20 --retry-all-errors --retry-delay 1 http://api.test/")
"#;
    let mut test = HostileTest::new();
    let run = run_python(&test, &["--allow=api.test"], program);
    let ran = test.run_and_check(run, |test, running| {
        running.expect("holding");
        test.check_bystander();
        running.write("\n");
    });
    assert!(ran.success().ends_with("served"), "{}", ran.text());
    ran.assert_stderr(&["768 connections"]);
}

/// Every refused request is in the audit log, but only a few are printed.
#[test]
fn refused_request_flood() {
    let program = r#"
for number in range(3000):
    name = b"host%d.test" % number
    with dial() as host:
        host.sendall(egress(name) + frame(b"GET / HTTP/1.1\r\nHost: " + name + b"\r\n\r\n"))
        assert b" 403 " in host.recv(20, socket.MSG_WAITALL)
"#;
    let mut test = HostileTest::new();
    let ran = test.run_and_check(run_python(&test, &[], program), |_, _| {});
    ran.success();
    ran.assert_stderr(&[
        "blocked host0.test:80 (no rule allows it)",
        "further refusals are only in the audit log",
        "3000 refused",
    ]);
    assert!(ran.stderr.lines().count() < 40, "{}", ran.stderr);
    assert_eq!(audit(&test.scratch, NAME).len(), 3000);
}

/// Malformed connections are closed, and a malformed message on the control connection ends the
/// guest.
#[test]
fn malformed_vsock_messages() {
    let program = r#"
random.seed(1)
openings = [b"\xff" * 4, frame(b""), frame(b"\0\2"), frame(b"\1\1"), egress(b"\x1b]52;c;\0"), egress(b"api.test") + b"\xff" * 9]
for opening in openings + [frame(random.randbytes(random.randrange(40))) for _ in range(500)]:
    with dial() as host:
        try: host.sendall(opening + random.randbytes(200))
        except OSError: pass
os.system("curl -fsS http://api.test/")
input()
PIDFD_GETFD, agent = 438, os.pidfd_open(1)
for name in os.listdir("/proc/1/fd"):
    try:
        theirs = socket.socket(fileno=ctypes.CDLL(None).syscall(PIDFD_GETFD, agent, int(name), 0))
        # The oldest is the control connection.
        if theirs.family == socket.AF_VSOCK: break
    except (OSError, ValueError): pass
theirs.sendall(b"\xff" * 4)
time.sleep(1000)
"#;
    let mut test = HostileTest::new();
    let run = run_python(&test, &["--allow=api.test"], program);
    let ran = test.run_and_check(run, |_, running| {
        running.expect("served");
        running.write("\n");
    });
    ran.exited(125);
    ran.assert_stderr(&["agent broke off", "4294967295 bytes is over the limit"]);
    assert!(!ran.stderr.contains('\x1b'));
}

/// Endless output that nobody reads, and endless console output, block in the guest and are not
/// buffered on the host.
#[test]
fn unread_output_flood() {
    let mut test = HostileTest::new();
    let (mut unread, stdout) = std::io::pipe().unwrap();
    let mut run = test.run().arg("--timeout=15s").sh("yes >/dev/ttyS0 & yes");
    run.command.stdout(Stdio::from(stdout));
    let ran = test.run_and_check(run, |test, running| {
        unread.read_exact(&mut [0; 2]).unwrap();
        test.check_bystander();
        running.expect_stderr("the time limit is reached");
    });
    ran.exited(124);
}

/// A detached guest's endless output does not grow its log past the limit.
#[test]
fn detached_log_stays_bounded() {
    let mut test = HostileTest::new();
    let script = "until [ -e go ]; do sleep 0.2; done; yes $(seq 100) | head -c 100M; echo; echo last; touch done; sleep 1000";
    test.run().arg("-d").sh(script).output().success();
    let state = format!("XDG_STATE_HOME={}\0", test.scratch.state.display());
    let is_supervisor = |process: &_| {
        usage::read(*process, "environ").contains(&state) && *process != test.bystander.pid()
    };
    let supervisor = usage::processes().find(is_supervisor).unwrap();
    assert_eq!(usage::read(supervisor, "comm"), "belljar\n");
    let peak = Peak::watch(supervisor);
    test.scratch.write("go", "");
    test.check_bystander();
    eventually("all is written", scaled_timeout(240), || {
        test.scratch.workspace.join("done").exists()
    });
    test.scratch.belljar(["stop", NAME]).output().success();
    assert_within_limits(peak.finish());

    let size = |log| {
        fs::metadata(test.scratch.sandbox_dir(NAME).join(log))
            .unwrap()
            .len()
    };
    // The log and its rotated copy hold about 16 MiB each.
    assert!(size("output.log") + size("output.log.1") < 33 << 20);
    let logs = test.scratch.belljar(["logs", NAME]).output();
    assert!(logs.success().ends_with("last\n"));
}
