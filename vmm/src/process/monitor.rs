//! The supervisor's thread that starts a machine's processes, keeps what they print, and ends
//! them all as soon as one ends.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::tail::Tail;
use super::{CHILD_NAME, ChildConfig, ChildRole, READY, child};
use crate::descriptors;
use crate::error::{Context, Error};
use crate::exit::Exit;
use crate::notifier::Notifier;

const CONSOLE_BYTES: usize = 64 << 10;
const LAST_WORDS_BYTES: usize = 2 << 10;

/// The last that Linux prints when it halts, or is to power off a machine that cannot, as
/// Firecracker's cannot. The machine would then stand still for ever.
const HALTED: [&str; 2] = [
    "reboot: System halted\r\n",
    "reboot: Power off not available: System halted instead\r\n",
];

/// A machine's processes. Dropping it kills and reaps them.
pub struct Monitor {
    shared: Arc<Shared>,
    pids: Vec<u32>,
}

struct Shared {
    kill: Notifier,
    console: Mutex<Tail>,
    exit: OnceLock<Exit>,
}

impl Monitor {
    /// Starts a process for each role, and returns once all of them are set up.
    pub fn start(roles: Vec<impl ChildRole>, jail: bool) -> Result<Self, Error> {
        child::check_initialised()?;
        let shared = Arc::new(Shared {
            kill: Notifier::new().context("create an event")?,
            console: Mutex::new(Tail::new(CONSOLE_BYTES)),
            exit: OnceLock::new(),
        });
        let (report, started) = mpsc::channel();
        let watcher = shared.clone();
        // The children die with the thread that starts them, so that must be this one.
        let watch = move || match Family::start(roles, jail) {
            Ok(family) => {
                let _ = report.send(Ok(family.pids()));
                watcher.exit.get_or_init(|| family.watch(&watcher));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        thread::Builder::new()
            .name("machine-monitor".to_owned())
            .spawn(watch)
            .context("start the machine's monitor")?;
        let pids = started.recv().map_err(io::Error::other);
        let pids = pids.context("hear from the machine's monitor")??;
        Ok(Self { shared, pids })
    }

    pub fn wait(&self) -> Exit {
        self.shared.exit.wait().clone()
    }

    pub fn kill(&self) {
        // Writing to our own eventfd cannot fail.
        let _ = self.shared.kill.notify();
    }

    pub fn console(&self) -> String {
        self.shared.console().text()
    }

    pub fn pids(&self) -> &[u32] {
        &self.pids
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.kill();
        self.shared.exit.wait();
    }
}

impl Shared {
    fn console(&self) -> MutexGuard<'_, Tail> {
        self.console.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Why a machine's processes are ended.
#[derive(PartialEq)]
enum Cause {
    /// The member with this index has ended.
    Member(usize),
    Halted,
    Killed,
}

struct Family {
    members: Vec<Member>,
    /// The standard output of every member.
    console: PipeReader,
    /// Keeps `console` from ever reading as ended.
    _console_writer: PipeWriter,
}

impl Family {
    fn start(roles: Vec<impl ChildRole>, jail: bool) -> Result<Self, Error> {
        let (console, console_writer) = quiet_pipe().context("create the console's pipe")?;
        let mut members = roles
            .iter()
            .map(|role| Member::spawn(role, &console_writer))
            .collect::<io::Result<Vec<_>>>()
            .context("start the machine's process")?;
        let supervisor = std::process::id();
        for (member, role) in members.iter_mut().zip(roles) {
            let order = ChildConfig {
                supervisor,
                jail,
                role,
            };
            let sent = descriptors::send_message(&member.link, &order);
            sent.map_err(|error| member.start_failure(error))?;
        }
        for member in &mut members {
            let answered = member.link.read_exact(&mut READY.clone());
            answered.map_err(|error| member.start_failure(error))?;
        }
        Ok(Self {
            members,
            console,
            _console_writer: console_writer,
        })
    }

    fn pids(&self) -> Vec<u32> {
        self.members
            .iter()
            .map(|member| member.child.id())
            .collect()
    }

    fn watch(mut self, shared: &Shared) -> Exit {
        let first = self.wait_for_end(shared);
        let mut failure = None;
        for (index, member) in self.members.iter_mut().enumerate() {
            let is_first = first.as_ref().ok() == Some(&Cause::Member(index));
            // One failure can bring on another, so the machine, which is listed first, is heard first.
            failure = failure.or(member.end(is_first));
        }
        while keep(&self.console, &mut shared.console()) {}
        match (first, failure) {
            (Ok(Cause::Killed), _) => Exit::Killed,
            (_, Some(failure)) => failure,
            (Ok(_), None) => Exit::Stopped,
            (Err(error), None) => Exit::Failed {
                process: "the machine's monitor",
                status: None,
                stderr_tail: error.to_string(),
            },
        }
    }

    /// Collects output until there is cause to end the machine.
    fn wait_for_end(&mut self, shared: &Shared) -> io::Result<Cause> {
        loop {
            let ends = self.members.iter().map(|member| member.pidfd.as_fd());
            let words = self.members.iter().map(|member| member.stderr.as_fd());
            let mut watched: Vec<_> = ends
                .chain([shared.kill.as_fd(), self.console.as_fd()])
                .chain(words)
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            retry_on_intr(|| poll(&mut watched, None))?;
            match watched.iter().position(|fd| !fd.revents().is_empty()) {
                Some(index) if index < self.members.len() => return Ok(Cause::Member(index)),
                Some(index) if index == self.members.len() => return Ok(Cause::Killed),
                _ => {}
            }
            keep(&self.console, &mut shared.console());
            if HALTED.iter().any(|line| shared.console().ends_with(line)) {
                return Ok(Cause::Halted);
            }
            for member in &mut self.members {
                keep(&member.stderr, &mut member.stderr_tail);
            }
        }
    }
}

struct Member {
    name: &'static str,
    child: Child,
    pidfd: OwnedFd,
    link: UnixStream,
    stderr: PipeReader,
    _stderr_writer: PipeWriter,
    stderr_tail: Tail,
    leftovers: Option<PathBuf>,
}

impl Member {
    fn spawn(role: &impl ChildRole, console: &PipeWriter) -> io::Result<Self> {
        let (link, stdin) = UnixStream::pair()?;
        let (stderr, stderr_writer) = quiet_pipe()?;
        // This path is the running program, even after an upgrade has replaced its file.
        let mut child = Command::new("/proc/self/exe")
            .arg0(CHILD_NAME)
            .env_clear()
            .current_dir("/")
            // The terminal signals its foreground group, and Ctrl-C is for the guest's command.
            .process_group(0)
            .stdin(OwnedFd::from(stdin))
            .stdout(console.try_clone()?)
            .stderr(stderr_writer.try_clone()?)
            .spawn()?;
        let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
            .inspect_err(|_| drop(kill_and_reap(&mut child)))?;
        Ok(Self {
            name: role.name(),
            child,
            pidfd,
            link,
            stderr,
            _stderr_writer: stderr_writer,
            stderr_tail: Tail::new(LAST_WORDS_BYTES),
            leftovers: role.cleanup_dir(),
        })
    }

    /// Ends the process, and says how it failed, unless it ended well or by our hand.
    fn end(&mut self, ended_by_itself: bool) -> Option<Exit> {
        let status = kill_and_reap(&mut self.child).ok();
        while keep(&self.stderr, &mut self.stderr_tail) {}
        let killed = !ended_by_itself && status.and_then(|s| s.signal()) == Some(libc::SIGKILL);
        let succeeded = status.is_some_and(|status| status.success());
        (!killed && !succeeded).then(|| Exit::Failed {
            process: self.name,
            status,
            stderr_tail: self.stderr_tail.text().trim().to_owned(),
        })
    }

    /// The link broke with `error`. What the process said before it ended explains more.
    fn start_failure(&mut self, error: io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let exit = self.end(matches!(
            error.kind(),
            BrokenPipe | ConnectionReset | UnexpectedEof
        ));
        match (self.stderr_tail.text().trim(), exit) {
            ("", Some(exit)) => Error::Start(exit.to_string()),
            ("", None) => Error::Io {
                action: "talk to the machine's process",
                source: error,
            },
            (words, _) => Error::Start(words.to_owned()),
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = kill_and_reap(&mut self.child);
        // Usually it was never made.
        let _ = self.leftovers.as_ref().map(std::fs::remove_dir_all);
    }
}

fn kill_and_reap(child: &mut Child) -> io::Result<ExitStatus> {
    child.kill()?;
    child.wait()
}

/// A pipe whose reading end does not block.
fn quiet_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&reader, true)?;
    Ok((reader, writer))
}

/// Moves some of what is in `pipe` to `tail`, and says whether there was any.
fn keep(mut pipe: &PipeReader, tail: &mut Tail) -> bool {
    let mut chunk = [0; 8192];
    let len = pipe.read(&mut chunk).unwrap_or(0);
    tail.push(&chunk[..len]);
    len > 0
}
