//! A process's standard streams: pipes or a terminal, each joined to a stream of its own.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use belljar_protocol::{Exec, Id, Open, WindowSize};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::host;
use crate::users::User;

/// More than a pipe or a terminal can hold, so all that a process wrote before it ended.
const LEFTOVER_LIMIT: usize = 2 << 20;

/// How long in all to wait for children that pass the output on, as `exec > >(tee log)` makes one.
const LEFTOVER_WAIT: Duration = Duration::from_secs(1);

/// The agent's ends of a process's streams.
pub struct Ends {
    stdin: (Id, OwnedFd),
    outputs: Vec<(Id, OwnedFd)>,
    terminal: Option<Arc<OwnedFd>>,
}

/// Makes the process's three descriptors, and the agent's ends of them.
pub fn open(exec: &Exec, user: &User) -> io::Result<([OwnedFd; 3], Ends)> {
    let ((stdin, input), (output, stdout), terminal) = match exec.terminal {
        Some(size) => {
            let (master, slave) = open_terminal(size)?;
            (
                (slave.try_clone()?, master.try_clone()?),
                (master.try_clone()?, slave),
                Some(Arc::new(master)),
            )
        }
        None => (pipe()?, pipe()?, None),
    };
    let mut outputs = vec![(exec.stdout, output)];
    let stderr = match exec.stderr {
        Some(stream) => {
            let (errors, stderr) = pipe()?;
            outputs.push((stream, errors));
            stderr
        }
        None => stdout.try_clone()?,
    };
    let theirs = [stdin, stdout, stderr];
    for end in &theirs {
        // Or the user could not open `/dev/stdout` by name.
        fchown(end, Some(user.uid), None)?;
    }
    Ok((
        theirs,
        Ends {
            stdin: (exec.stdin, input),
            outputs,
            terminal,
        },
    ))
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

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

/// Sets a terminal's size, which also signals its foreground job.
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

impl Ends {
    /// The terminal's master side, if there is one.
    pub fn terminal(&self) -> Option<Arc<OwnedFd>> {
        self.terminal.clone()
    }

    /// Opens the streams and keeps them moving. `ended` closes when the process has ended.
    ///
    /// When the host drops a stream the agent's end is closed, so the process sees the end of its
    /// input or gets `SIGPIPE`, as it would on the host.
    pub fn connect(self, ended: PipeReader) -> io::Result<()> {
        let (id, input) = self.stdin;
        let stream = host::open(&Open::Stream(id))?;
        crate::spawn(move || drop(host::receive(&stream, File::from(input))))?;
        let ended = Arc::new(ended);
        for (id, source) in self.outputs {
            let stream = host::open(&Open::Stream(id))?;
            let output = Output {
                source,
                ended: Arc::clone(&ended),
                leftover: None,
                patience: LEFTOVER_WAIT,
            };
            crate::spawn(move || drop(host::send(output, &stream)))?;
        }
        Ok(())
    }
}

/// Output that ends with its process, even if that left children behind that hold it open.
struct Output {
    source: OwnedFd,
    ended: Arc<PipeReader>,
    /// How much more may be read, once the process has ended.
    leftover: Option<usize>,
    patience: Duration,
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut watched = [
            PollFd::new(&self.source, PollFlags::IN),
            PollFd::new(&*self.ended, PollFlags::IN),
        ];
        if self.leftover.is_none() {
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            self.leftover = (!watched[1].revents().is_empty()).then_some(LEFTOVER_LIMIT);
        }
        if let Some(leftover) = self.leftover {
            let (since, patience) = (
                Instant::now(),
                Timespec::try_from(self.patience).map_err(io::Error::other)?,
            );
            if leftover == 0 || poll(&mut watched[..1], Some(&patience))? == 0 {
                return Ok(0);
            }
            self.patience = self.patience.saturating_sub(since.elapsed());
        }
        let length = match rustix::io::read(&self.source, buffer) {
            // A terminal's way to say that its last user has gone.
            Err(Errno::IO) => 0,
            result => result?,
        };
        self.leftover = self
            .leftover
            .map(|leftover| leftover.saturating_sub(length));
        Ok(length)
    }
}
