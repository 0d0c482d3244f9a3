//! A guest that sends without end.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use belljar_tests::usage::Peak;
use belljar_tests::{eventually, patience, usage};

use super::{NAME, Trial, assert_within_limits};
use crate::network::audit;

/// Reaches the supervisor without the agent, as any root in the guest can.
const DIAL: &str = r#"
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

fn python(trial: &Trial, options: &[&str], program: &str) -> belljar_tests::Belljar {
    trial.scratch.write("guest.py", [DIAL, program].concat());
    trial
        .run()
        .args(options)
        .args(["--", "python3", "-Su", "guest.py"])
}

#[test]
fn ten_thousand_connections_meet_the_limit_and_the_network_works_again_after_them() {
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
    let mut trial = Trial::new();
    let run = python(&trial, &["--allow=api.test"], program);
    let ran = trial.endure(run, |trial, running| {
        running.expect("holding");
        trial.check_the_bystander();
        running.write("\n");
    });
    assert!(ran.success().ends_with("served"), "{}", ran.text());
    ran.said(&["768 connections"]);
}

#[test]
fn a_flood_of_refused_requests_is_all_in_the_audit_log_and_not_on_the_terminal() {
    let program = r#"
for number in range(3000):
    name = b"host%d.test" % number
    with dial() as host:
        host.sendall(egress(name) + frame(b"GET / HTTP/1.1\r\nHost: " + name + b"\r\n\r\n"))
        assert b" 403 " in host.recv(20, socket.MSG_WAITALL)
"#;
    let mut trial = Trial::new();
    let ran = trial.endure(python(&trial, &[], program), |_, _| {});
    ran.success();
    ran.said(&[
        "blocked host0.test:80 (no rule allows it)",
        "further refusals are only in the audit log",
        "3000 refused",
    ]);
    assert!(ran.stderr.lines().count() < 40, "{}", ran.stderr);
    assert_eq!(audit(&trial.scratch, NAME).len(), 3000);
}

#[test]
fn malformed_connections_are_closed_and_a_malformed_answer_ends_the_guest() {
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
    let mut trial = Trial::new();
    let run = python(&trial, &["--allow=api.test"], program);
    let ran = trial.endure(run, |_, running| {
        running.expect("served");
        running.write("\n");
    });
    ran.exited(125);
    ran.said(&["agent broke off", "4294967295 bytes is over the limit"]);
    assert!(!ran.stderr.contains('\x1b'));
}

#[test]
fn endless_output_that_nobody_reads_and_an_endless_console_wait_in_the_guest() {
    let mut trial = Trial::new();
    let (mut unread, stdout) = std::io::pipe().unwrap();
    let mut run = trial.run().arg("--timeout=15s").sh("yes >/dev/ttyS0 & yes");
    run.command.stdout(Stdio::from(stdout));
    let ran = trial.endure(run, |trial, running| {
        unread.read_exact(&mut [0; 2]).unwrap();
        trial.check_the_bystander();
        running.expect_error("the time limit is reached");
    });
    ran.exited(124);
}

#[test]
fn endless_output_of_a_detached_guest_keeps_its_log_to_the_limit() {
    let mut trial = Trial::new();
    let script = "until [ -e go ]; do sleep 0.2; done; yes $(seq 100) | head -c 100M; echo; echo last; touch done; sleep 1000";
    trial.run().arg("-d").sh(script).output().success();
    let state = format!("XDG_STATE_HOME={}\0", trial.scratch.state.display());
    let is_it = |process: &_| {
        usage::read(*process, "environ").contains(&state) && *process != trial.bystander.pid()
    };
    let supervisor = usage::processes().find(is_it).unwrap();
    assert_eq!(usage::read(supervisor, "comm"), "belljar\n");
    let peak = Peak::watch(supervisor);
    trial.scratch.write("go", "");
    trial.check_the_bystander();
    eventually("all is written", patience(240), || {
        trial.scratch.workspace.join("done").exists()
    });
    trial.scratch.belljar(["stop", NAME]).output().success();
    assert_within_limits(peak.finish());

    let size = |log| {
        fs::metadata(trial.scratch.sandbox_dir(NAME).join(log))
            .unwrap()
            .len()
    };
    assert!(size("output.log") + size("output.log.1") < 33 << 20);
    let logs = trial.scratch.belljar(["logs", NAME]).output();
    assert!(logs.success().ends_with("last\n"));
}
