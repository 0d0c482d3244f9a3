//! Enforces the scratch disk's quota on Firecracker, which writes that disk itself.
//!
//! A thread of the supervisor measures the disk, more often the less is left, and stops the
//! Firecracker process with `SIGSTOP` while the quota is used up. The guest can overshoot by what
//! it writes between two measurements.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tracing::{Span, warn};

use crate::disk_quota::DiskQuota;
use crate::event::{Event, EventSender};

/// The rate of writes that the measurements keep up with: 4 GiB a second.
const MAX_BYTES_PER_MILLISECOND: u64 = 4 << 20;
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
const PAUSED_INTERVAL: Duration = Duration::from_millis(250);

/// Starts the thread, which ends with the process `pid`. `events` is told when that process is
/// paused and resumed. If the disk cannot be measured, the process is killed.
pub(crate) fn spawn(pid: u32, disk: File, quota: DiskQuota, events: EventSender) -> io::Result<()> {
    let pid = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    let process = match pidfd_open(pid, PidfdFlags::empty()) {
        // The process has failed at once, and the machine's exit says why.
        Err(Errno::SRCH) => return Ok(()),
        opened => opened?,
    };
    let run = move || {
        if let Err(error) = watch(&process, &disk, quota, &events) {
            warn!(%error, "cannot watch the scratch disk, so the guest is killed");
            // This fails only if the process has ended already.
            let _ = pidfd_send_signal(&process, Signal::KILL);
        }
    };
    let span = Span::current();
    let thread = std::thread::Builder::new().name("disk-watch".into());
    thread.spawn(move || span.in_scope(run)).map(drop)
}

fn watch(
    process: &OwnedFd,
    disk: &File,
    mut quota: DiskQuota,
    events: &EventSender,
) -> io::Result<()> {
    let mut is_paused = false;
    loop {
        let remaining = quota.remaining(disk)?;
        if is_paused != (remaining == 0) {
            is_paused = !is_paused;
            let (signal, event) = if is_paused {
                (Signal::STOP, Event::DiskFull)
            } else {
                (Signal::CONT, Event::DiskFreed)
            };
            pidfd_send_signal(process, signal)?;
            events.send(&event)?;
        }

        let interval = if is_paused {
            PAUSED_INTERVAL
        } else {
            Duration::from_millis(remaining / MAX_BYTES_PER_MILLISECOND)
                .clamp(MIN_INTERVAL, MAX_INTERVAL)
        };
        let timeout = Timespec::try_from(interval).map_err(io::Error::other)?;
        let mut ended = [PollFd::new(process, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut ended, Some(&timeout)))? > 0 {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use rustix::process::{WaitOptions, waitpid};

    use super::*;

    /// A process stands in for Firecracker. It is stopped while the quota is used up, and the
    /// thread ends with it.
    #[test]
    fn pauses_and_resumes_the_process() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pid = Some(Pid::from_child(&child));
        let (supervisor, sender) = UnixStream::pair().unwrap();
        supervisor
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let disk = tempfile::tempfile().unwrap();
        std::io::Write::write_all(&mut &disk, &[1; 1 << 20]).unwrap();
        disk.sync_all().unwrap();
        let events = EventSender::blocking(sender);
        spawn(
            child.id(),
            disk.try_clone().unwrap(),
            DiskQuota::with_ceiling(512),
            events,
        )
        .unwrap();

        assert!(matches!(
            Event::receive(&supervisor),
            Ok(Some(Event::DiskFull))
        ));
        assert!(
            waitpid(pid, WaitOptions::UNTRACED)
                .unwrap()
                .unwrap()
                .1
                .stopped()
        );
        disk.set_len(0).unwrap();
        assert!(matches!(
            Event::receive(&supervisor),
            Ok(Some(Event::DiskFreed))
        ));
        assert!(
            waitpid(pid, WaitOptions::CONTINUED)
                .unwrap()
                .unwrap()
                .1
                .continued()
        );

        child.kill().unwrap();
        child.wait().unwrap();
        assert!(matches!(Event::receive(&supervisor), Ok(None)));
    }
}
