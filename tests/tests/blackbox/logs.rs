//! Debug logs: what a failed start leaves, and what a log must never hold.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;

use belljar_tests::mocks::{Mock, reply};
use belljar_tests::{Finished, Scratch, TestCommand};

use crate::start::kernel_that_hangs;

const SECRET: &str = "tok_madeUpForTheLogTest0123456789";

/// Asserts that the start failed with exit code 125, and returns the text of the log that its
/// message names.
#[track_caller]
fn named_log(ran: &Finished) -> String {
    ran.exited(125);
    let mut lines = ran.stderr.lines();
    let path = lines.find_map(|line| line.strip_prefix("The log of this start is "));
    fs::read_to_string(path.unwrap_or_else(|| panic!("no log is named: {}", ran.stderr))).unwrap()
}

#[track_caller]
fn assert_logged(log: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(log.contains(phrase), "no {phrase:?} in:\n{log}");
    }
}

/// Returns the output of `belljar logs --debug` for the sandbox `name`.
fn debug_log(scratch: &Scratch, name: &str) -> String {
    scratch
        .belljar(["logs", "--debug", name])
        .output()
        .success()
}

/// Makes the host look like one without Landlock, with a seccomp filter that belljar inherits. The
/// filter fails `landlock_create_ruleset` with `ENOSYS`, and allows every other call.
#[expect(unsafe_code, reason = "the filter is installed between fork and exec")]
fn without_landlock(mut run: TestCommand) -> TestCommand {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, skip_if_false: u8, k: u32| libc::sock_filter {
        code: code.try_into().unwrap(),
        jt: 0,
        jf: skip_if_false,
        k,
    };
    let landlock = libc::SYS_landlock_create_ruleset.try_into().unwrap();
    let not_implemented = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, 1, landlock),
        instruction(BPF_RET, 0, not_implemented),
        instruction(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog {
            len: 4,
            filter: filter.as_mut_ptr(),
        };
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: `program` points at four instructions, which outlive the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure only makes system calls, and allocates nothing.
    unsafe { run.command.pre_exec(install) };
    run
}

#[test]
fn kernel_failure_is_in_the_log() {
    let scratch = Scratch::new();
    let run_with = |name: &str, kernel: Vec<u8>| {
        let path = scratch.write(scratch.outside(name), kernel);
        let run = scratch.run().arg("--kernel").arg(path);
        named_log(&run.env("BELLJAR_BOOT_TIMEOUT", "3s").sh("true").output())
    };
    assert_logged(
        &run_with("text", b"not a kernel".into()),
        &["kernel_file_invalid", "text cannot be booted"],
    );
    assert_logged(
        &run_with("hangs", kernel_that_hangs()),
        &[
            "kernel=",
            "step=MachineLaunched",
            "did not become ready within 3 s",
        ],
    );
}

#[test]
fn jail_failure_is_in_the_log() {
    let scratch = Scratch::new();
    let ran = without_landlock(scratch.run()).sh("true").output();
    ran.assert_refused(&["--no-jail"]);
    assert_logged(&named_log(&ran), &["jail_unavailable", "Landlock"]);
}

#[test]
fn mount_failure_is_in_the_log() {
    let scratch = Scratch::new();
    scratch.write(scratch.outside("data/file"), "");
    let run = scratch.run().args(["-v", "../data:/etc/passwd"]);
    let log = named_log(&run.sh("true").output());
    assert_logged(&log, &["step=GuestReady", "/etc/passwd"]);
    let from_guest = log
        .lines()
        .filter(|line| line.contains("[console] belljar_guest_agent"));
    let from_guest: String = from_guest.collect();
    assert_logged(&from_guest, &["/etc/passwd", "File exists"]);
}

/// The failure of a detached start is reported by another process.
#[test]
fn detached_failure_names_its_log() {
    let scratch = Scratch::new();
    let run = scratch.run().args(["-d", "--user", "nobody-here"]);
    assert_logged(
        &named_log(&run.sh("true").output()),
        &["the sandbox is planned", "no user `nobody-here`"],
    );
}

/// The log has each step with its time, and the guest's console, escaped and rate limited.
#[test]
fn debug_log_shows_steps_and_console() {
    let scratch = Scratch::new();
    let script = r"printf 'hello \033]52;c;x\007 console\n' >/dev/console
        yes flood flood flood flood flood flood flood flood | head -n 9000 >/dev/console";
    let run = scratch.run().args(["-q", "--name=box", "--user=root"]);
    let ran = run.sh(script).output();
    ran.success();
    assert_eq!(ran.stderr, "");

    let log = debug_log(&scratch, "box");
    assert_logged(
        &log,
        &[
            "step=GuestReady elapsed=",
            "step=MachineExited elapsed=",
            "[machine]",
            r"[console] hello \u{1b}]52;c;x\u{7} console",
            "suppressed",
        ],
    );
    assert!(!log.contains(|c: char| c.is_control() && c != '\n'));
    let floods = log.matches("[console] flood").count();
    assert!((1..9000).contains(&floods), "{floods}");
}

/// No log holds a secret, even at the level `trace`. The secret is swapped into a request, echoed
/// back and passed as a variable, and its placeholder is leaked to another host.
#[test]
fn most_verbose_log_holds_no_secret() {
    let scratch = Scratch::new();
    let mock = Mock::start(|request| {
        let seen = request.header("authorization");
        reply(200, &[("x-seen", seen)], seen)
    });
    let script = r#"
        curl -fsS -H "Authorization: Bearer $TOKEN" "https://api.test/a?key=$TOKEN"
        curl -fsS --http1.1 -u "x:$TOKEN" https://api.test/b
        curl -s -H "Authorization: Bearer $TOKEN" "https://other.test/$TOKEN""#;
    let ran = mock
        .route(&["api.test", "other.test"], scratch.run())
        .args([
            "--verbose",
            "--name=box",
            "--secret=TOKEN@api.test",
            "--allow=other.test",
        ])
        .args(["-e", "TOKEN", "-e", &format!("PLAIN={SECRET}")])
        .env("TOKEN", SECRET)
        .env("BELLJAR_LOG", "trace")
        .sh(script)
        .output();
    ran.success();
    assert_eq!(
        mock.request("/a").header("authorization"),
        format!("Bearer {SECRET}")
    );

    let basic = mock.request("/b");
    let encoded = basic.header("authorization").trim_start_matches("Basic ");
    for log in [&ran.stderr, &debug_log(&scratch, "box")] {
        assert_logged(
            log,
            &["TRACE", "belljar_proxy", "api.test", "belljar_guest_agent"],
        );
        assert!(!log.contains(&SECRET[4..]) && !log.contains(encoded));
    }
}

/// A failing secret command may print the secret. The user sees that line, but the log does not.
#[test]
fn failed_secret_command_is_not_logged() {
    let scratch = Scratch::new();
    let policy = format!(
        "[secrets.TOKEN]\nhosts = ['api.test']\ncommand = ['sh', '-c', 'echo {SECRET} >&2; false']"
    );
    let policy = scratch.write(scratch.outside("policy.toml"), policy);
    let run = scratch.run().arg("--policy").arg(policy);
    let log = named_log(&run.env("BELLJAR_LOG", "trace").sh("true").output());
    assert_logged(&log, &["secret_unavailable", "TOKEN"]);
    assert!(!log.contains(SECRET), "{log}");
}

#[test]
fn bad_log_filter_is_refused() {
    let scratch = Scratch::new();
    let ran = scratch.belljar(["ls"]).env("BELLJAR_LOG", "degub").output();
    ran.assert_refused(&["`degub`", "BELLJAR_LOG"]);
}
