//! Builds the [`Command`] for an exec request, with its environment, session and user.

use std::ffi::OsString;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use belljar_protocol::Exec;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Gid, Uid};

use super::leader;
use crate::users::User;

/// The `PATH` for an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns the command for `exec`, without starting it. It will run as `user` in a new session,
/// with its terminal, if any, as the controlling terminal.
///
/// Its environment is a few defaults such as `PATH` and `HOME`, overridden by the sandbox's `env`
/// and then by `exec.env`. `stdio` is the process's stdin, stdout and stderr. With `leader_report`,
/// the spawned child is only the session's [`leader`], and that pipe gets the command's id.
#[expect(
    unsafe_code,
    reason = "sessions and groups can only be set between fork and exec"
)]
pub fn command(
    exec: &Exec,
    user: &User,
    env: &[(OsString, OsString)],
    stdio: [OwnedFd; 3],
    leader_report: Option<PipeWriter>,
) -> Result<Command> {
    let (program, arguments) = exec.argv.split_first().context("the command is empty")?;
    let [stdin, stdout, stderr] = stdio;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .current_dir(&exec.dir)
        .env_clear()
        .envs([
            ("PATH", DEFAULT_PATH),
            ("HOME", &user.home),
            ("USER", &user.name),
            ("LOGNAME", &user.name),
        ])
        .env("PWD", &exec.dir)
        .envs(env.iter().chain(&exec.env).cloned())
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr);

    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    let has_terminal = exec.terminal.is_some();
    let set_up_child = move || -> io::Result<()> {
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if let Some(report) = &leader_report {
            leader::stay_behind(report.as_fd())?;
        }
        // The child must not inherit the guest agent's protection from the OOM killer.
        rustix::io::write(
            rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())?,
            b"0",
        )?;
        // The child has one thread, so these per-thread calls apply to the whole process.
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(gid)?;
        Ok(rustix::thread::set_thread_uid(uid)?)
    };
    // SAFETY: `set_up_child` makes only system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(set_up_child) };
    Ok(command)
}
