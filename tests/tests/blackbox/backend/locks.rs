//! File locks, within the guest and across its boundary, on the back end under test.

use std::fs::File;

use belljar_tests::{Running, Scratch, TestCommand, eventually, scaled_timeout};
use rustix::process::Signal;

use super::run_relayed;

/// A Python program that runs each line of its input, which is a label and a statement. It prints
/// the label with the statement's `result`, or with the name of its exception.
const INTERPRETER: &str = r#"
import fcntl, mmap, os, struct, sys
from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock, lockf
def ofd(fd, _): fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
for line in sys.stdin:
    label, statement = line.split(" ", 1)
    result = "ok"
    try: exec(statement)
    except OSError as error: result = type(error).__name__
    print(f"<{label}> {result}.", flush=True)
"#;
const BUSY: &str = "BlockingIOError";

/// A running [`INTERPRETER`].
struct Side {
    running: Running,
    steps: usize,
}

impl Side {
    fn start(command: TestCommand) -> Self {
        let running = command.args(["python3", "-c", INTERPRETER]).start();
        Self { running, steps: 0 }
    }

    fn send(&mut self, statement: &str) {
        self.steps += 1;
        self.running.write(&format!("{} {statement}\n", self.steps));
    }

    /// Waits for the result of the last statement.
    fn result(&mut self) -> String {
        let label = format!("<{}> ", self.steps);
        let find = |running: &Running| {
            let stdout = running.stdout();
            Some(stdout.split_once(&label)?.1.split_once(".\n")?.0.to_owned())
        };
        self.running
            .until(&label, |running| find(running).is_some());
        find(&self.running).unwrap()
    }

    #[track_caller]
    fn expect(&mut self, statement: &str, result: &str) {
        self.send(statement);
        assert_eq!(self.result(), result, "{statement}");
    }
}

/// Asserts that `first` and `second` exclude each other, and see each other's writes under a lock.
/// `name` is a file that neither has used.
fn assert_exclusion(first: &mut Side, second: &mut Side, name: &str) {
    let open = format!("fd = os.open('{name}', os.O_RDWR | os.O_CREAT)");
    for lock in ["flock", "lockf", "ofd"] {
        let try_lock = format!("{lock}(fd, LOCK_EX | LOCK_NB)");
        first.expect(&format!("{open}; {try_lock}"), "ok");
        second.expect(&format!("{open}; {try_lock}"), BUSY);
        first.expect("os.close(fd)", "ok");
        eventually("the close releases the lock", scaled_timeout(60), || {
            second.send(&try_lock);
            second.result() == "ok"
        });
        second.expect("os.close(fd)", "ok");
        first.expect(
            &format!("{open}; flock(fd, LOCK_EX); lockf(fd, LOCK_EX); os.close(fd)"),
            "ok",
        );
    }

    // Only the first write to a mapped page changes the file's times.
    let map = format!("{open}; os.ftruncate(fd, 4); pages = mmap.mmap(fd, 4)");
    first.expect(&map, "ok");
    second.expect(&map, "ok");
    for text in ["'1111'", "'2222'"] {
        second.expect("pages[:]", "ok");
        first.expect(&format!("flock(fd, LOCK_EX); pages[:] = b{text}"), "ok");
        second.send("flock(fd, LOCK_EX); result = pages[:]; flock(fd, LOCK_UN)");
        first.expect("flock(fd, LOCK_UN)", "ok");
        assert_eq!(second.result(), format!("b{text}"));
    }

    // The holder of a lock file makes a result, and deletes the lock file before it lets go.
    let open = format!("name = '{name}.lock'; fd = os.open(name, os.O_RDWR | os.O_CREAT)");
    let look = "[os.path.exists(name), os.path.exists(name + '.done')]";
    first.expect(&format!("{open}; flock(fd, LOCK_EX)"), "ok");
    second.expect(&format!("{open}; flock(fd, LOCK_EX | LOCK_NB)"), BUSY);
    second.expect(&format!("result = {look}"), "[True, False]");
    second.send(&format!("flock(fd, LOCK_EX); result = {look}"));
    first.expect(
        "os.mkdir(name + '.done'); os.unlink(name); flock(fd, LOCK_UN)",
        "ok",
    );
    assert_eq!(second.result(), "[False, True]");
}

/// One guest uses the back end's own transport, and the other the relay.
#[test]
fn locks_cross_the_boundary() {
    let scratch = Scratch::new();
    let mut host = Side::start(scratch.command("env").into());
    let mut direct = Side::start(scratch.run().arg("--"));
    let mut relayed = Side::start(run_relayed(&scratch).arg("--"));
    assert_exclusion(&mut host, &mut direct, "a");
    assert_exclusion(&mut direct, &mut relayed, "b");
    assert_exclusion(&mut relayed, &mut host, "c");

    // A guest that waits for a lock can still be stopped.
    let file = File::create(scratch.workspace.join("l")).unwrap();
    direct.expect("fd = os.open('l', os.O_RDONLY); flock(fd, LOCK_EX)", "ok");
    relayed.expect(
        "fd = os.open('l', os.O_RDONLY); flock(fd, LOCK_EX | LOCK_NB)",
        BUSY,
    );
    relayed.send("flock(fd, LOCK_EX)");
    assert!(file.try_lock().is_err());
    relayed.running.signal(Signal::TERM);
    relayed.running.finish().exited(143);

    direct.running.signal(Signal::KILL);
    eventually(
        "the killed guest's lock is free",
        scaled_timeout(60),
        || file.try_lock().is_ok(),
    );
}

/// Waiting, signals, closes, inheritance and deadlocks work as on the host. So does the `flock`
/// command, when the host has the lock.
#[test]
fn locks_behave_as_on_the_host() {
    let on_host = Scratch::new();
    on_host.write("l", "");
    on_host.write("locks.py", include_str!("locks.py"));
    let expected = on_host.host("python3 locks.py");
    assert!(
        expected.contains("posix-O_WRONLY EAGAIN ETIME -9 0 0\n"),
        "{expected}"
    );

    for run in [Scratch::run, run_relayed] {
        let scratch = Scratch::new();
        scratch.write("locks.py", include_str!("locks.py"));
        let held = File::open(scratch.write("l", "")).unwrap();
        held.lock().unwrap();
        let script = "python3 locks.py
            flock -n l echo got || flock -w 0.2 l echo got || timeout 0.2 flock l echo got || echo $?";
        let output = run(&scratch).sh(script).output();
        assert_eq!(output.success(), format!("{expected}124\n"));
    }
}
