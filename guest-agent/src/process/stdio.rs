//! A process's standard streams: pipes or a terminal, each relayed to the host as its own stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belljar_protocol::{Exec, Id, Open, WindowSize};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use socket2::Socket;

use crate::users::User;
use crate::{host, threads};

/// How much output is still read after a process has ended. This is more than a pipe or a terminal
/// can buffer, so it covers everything that the process itself wrote.
const MAX_DRAIN_BYTES: usize = 2 << 20;

/// The total time to wait for more output after a process has ended. A child may still be passing
/// the output on, as `tee` does after `exec > >(tee log)`.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The guest agent's ends of a process's standard streams, each with the id of its host stream.
pub struct AgentEnds {
    stdin: (Id, OwnedFd),
    outputs: Vec<(Id, OwnedFd)>,
    /// The listener for each of `outputs` once the process has ended.
    late_output: Option<[Id; 2]>,
    terminal: Option<Arc<OwnedFd>>,
}

/// Creates a process's standard streams, as pipes or a terminal that `user` owns. Returns the
/// child's stdin, stdout and stderr, and the guest agent's ends of them.
pub fn open(exec: &Exec, user: &User) -> io::Result<([OwnedFd; 3], AgentEnds)> {
    let (child_stdin, agent_stdin, child_stdout, agent_stdout, terminal);
    if let Some(size) = exec.terminal {
        let (master, slave) = open_terminal(size)?;
        child_stdin = slave.try_clone()?;
        agent_stdin = master.try_clone()?;
        child_stdout = slave;
        agent_stdout = master.try_clone()?;
        terminal = Some(Arc::new(master));
    } else {
        (child_stdin, agent_stdin) = pipe()?;
        (agent_stdout, child_stdout) = pipe()?;
        terminal = None;
    }

    let mut outputs = vec![(exec.stdout, agent_stdout)];
    let child_stderr = match exec.stderr {
        Some(stream) => {
            let (agent_stderr, child_stderr) = pipe()?;
            outputs.push((stream, agent_stderr));
            child_stderr
        }
        None => child_stdout.try_clone()?,
    };

    let child_ends = [child_stdin, child_stdout, child_stderr];
    for end in &child_ends {
        // Without this, the user could not open `/dev/stdout` by name.
        fchown(end, Some(user.uid), None)?;
    }
    let agent_ends = AgentEnds {
        stdin: (exec.stdin, agent_stdin),
        outputs,
        late_output: exec.late_output,
        terminal,
    };
    Ok((child_ends, agent_ends))
}

/// Returns the read end and the write end of a new pipe.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// Opens a pseudo-terminal, and returns its master and slave sides.
fn open_terminal(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok((master, slave))
}

/// Sets a terminal's size, which also sends `SIGWINCH` to its foreground process group.
pub fn resize(terminal: &OwnedFd, size: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?)
}

impl AgentEnds {
    /// Returns the terminal's master side, if there is one.
    pub fn terminal(&self) -> Option<Arc<OwnedFd>> {
        self.terminal.clone()
    }

    /// Opens the streams to the host, and starts a thread to relay each. `ended` is a pipe that
    /// closes when the process has ended.
    ///
    /// When the host closes a stream, the guest agent closes its own end. The process then sees the
    /// end of its input or gets `SIGPIPE`, as it would on the host.
    pub fn connect(self, ended: PipeReader) -> io::Result<()> {
        let (id, input) = self.stdin;
        host::receive_in_background(id, File::from(input))?;

        let ended = Arc::new(ended);
        for (index, (id, source)) in self.outputs.into_iter().enumerate() {
            let output = Output {
                source,
                ended: Arc::clone(&ended),
                drain: None,
            };
            let listener = self.late_output.map(|listeners| listeners[index]);
            let stream = host::open(&Open::Stream(id))?;
            threads::spawn(move || output.send(stream, listener))?;
        }
        Ok(())
    }
}

/// A reader of a process's output. It reports the end of the stream soon after the process has
/// ended, even if children of the process still hold the output open.
struct Output {
    source: OwnedFd,
    ended: Arc<PipeReader>,
    /// This is `None` while the process is running.
    drain: Option<DrainBudget>,
}

/// How much more output is read, and for how long, after the process has ended.
struct DrainBudget {
    bytes: usize,
    time: Duration,
}

impl Output {
    /// Sends the process's output on `stream`, and what its children write later to `listener`.
    fn send(mut self, stream: Socket, listener: Option<Id>) {
        if let Err(error) = host::send(&mut self, stream) {
            host::log_stream_error(&error);
        }
        if let Some(listener) = listener
            && self.drain.is_some()
            && let Err(error) = self.send_late_output(listener)
        {
            host::log_stream_error(&error);
        }
    }

    /// Waits until a child writes, and only then connects to `listener`. Returns when the last
    /// child has closed the output.
    fn send_late_output(self, listener: Id) -> io::Result<()> {
        let mut source = BufReader::new(File::from(self.source));
        if source.fill_buf()?.is_empty() {
            return Ok(());
        }
        let log = host::open(&Open::Accepted(listener));
        let sent = log.and_then(|log| host::send(&mut source, log));
        // Even if the host takes no more, a server must not die of its next write.
        io::copy(&mut source, &mut io::sink())?;
        sent
    }
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut watched = [
            PollFd::new(&self.source, PollFlags::IN),
            PollFd::new(&*self.ended, PollFlags::IN),
        ];
        if self.drain.is_none() {
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let has_ended = !watched[1].revents().is_empty();
            if has_ended {
                self.drain = Some(DrainBudget {
                    bytes: MAX_DRAIN_BYTES,
                    time: DRAIN_TIMEOUT,
                });
            }
        }

        if let Some(budget) = &mut self.drain {
            let started = Instant::now();
            let timeout = Timespec::try_from(budget.time).map_err(io::Error::other)?;
            if budget.bytes == 0 || poll(&mut watched[..1], Some(&timeout))? == 0 {
                return Ok(0);
            }
            budget.time = budget.time.saturating_sub(started.elapsed());
        }

        let length = match rustix::io::read(&self.source, buffer) {
            // A terminal's master side returns `EIO` once no process has the slave side open.
            Err(Errno::IO) => 0,
            result => result?,
        };
        if let Some(budget) = &mut self.drain {
            budget.bytes = budget.bytes.saturating_sub(length);
        }
        Ok(length)
    }
}
