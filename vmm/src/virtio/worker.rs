//! Runs a virtio device on its own thread. The transport (MMIO or vhost-user) starts and stops that
//! thread.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags};
use tracing::{debug, warn};
use virtio_queue::QueueState;

use super::poller::Poller;
use super::{Description, Device, Fault, Ring};
use crate::fatal;
use crate::notifier::Notifier;

/// A device, which is running or stopped.
pub struct Runner {
    description: Description,
    /// The worker thread holds this lock for as long as it runs.
    device: Arc<Mutex<Box<dyn Device>>>,
    worker: Option<Worker>,
}

/// The thread of a running device. It returns the final state of each ring.
struct Worker {
    stop: Notifier,
    thread: JoinHandle<Vec<QueueState>>,
}

impl Runner {
    pub fn new(device: Box<dyn Device>) -> Self {
        Self {
            description: device.describe(),
            device: Arc::new(Mutex::new(device)),
            worker: None,
        }
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Stops any earlier thread, and starts one that processes `rings`: at once, and then whenever
    /// the guest signals one of `kicks` or the device has work from the host. A fault on that
    /// thread exits the process.
    pub fn start(&mut self, mut rings: Vec<Ring>, kicks: Vec<Notifier>) -> io::Result<()> {
        self.stop()?;
        debug!(
            device = self.description.name,
            queues = rings.len(),
            "starting a device"
        );

        let stop = Notifier::new()?;
        let device = self.device.clone();
        let stopped = stop.clone();
        let thread = fatal::spawn(self.description.name, move || {
            serve(lock(&device).as_mut(), &mut rings, &kicks, &stopped)?;
            Ok::<_, Fault>(rings.iter().map(Ring::state).collect())
        })?;
        self.worker = Some(Worker { stop, thread });
        Ok(())
    }

    /// Stops the thread, and waits until it has completed the requests that it took. The device
    /// then no longer touches guest memory. Returns the state of each ring, or an empty list if the
    /// device was not running.
    pub fn stop(&mut self) -> io::Result<Vec<QueueState>> {
        let Some(Worker { stop, thread }) = self.worker.take() else {
            return Ok(Vec::new());
        };
        stop.notify()?;
        thread
            .join()
            .map_err(|_| io::Error::other("a device's thread panicked"))
    }

    /// Stops the device and returns it to its initial state.
    pub fn reset(&mut self) -> io::Result<()> {
        self.stop()?;
        lock(&self.device).reset();
        Ok(())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            warn!(%error, device = self.description.name, "cannot stop a device");
        }
    }
}

fn lock(device: &Mutex<Box<dyn Device>>) -> MutexGuard<'_, Box<dyn Device>> {
    device.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The loop of a device's thread: processes the rings and waits for more work. When `stop` is
/// signalled, completes the requests in progress and returns.
fn serve(
    device: &mut dyn Device,
    rings: &mut [Ring],
    kicks: &[Notifier],
    stop: &Notifier,
) -> Result<(), Fault> {
    let wakeup: Option<OwnedFd> = device
        .wakeup_fd()
        .map(|fd| fd.try_clone_to_owned())
        .transpose()?;
    // The order is `stop`, each of `kicks`, then the device's own descriptor.
    let mut watched: Vec<_> = std::iter::once(stop)
        .chain(kicks)
        .map(AsFd::as_fd)
        .chain(wakeup.as_ref().map(AsFd::as_fd))
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();

    let mut poller = Poller::new(device.busy_poll_time());
    loop {
        device.process(rings)?;
        rings.iter_mut().try_for_each(Ring::notify_guest)?;

        poller.wait(&mut watched)?;
        let mut signalled = watched.iter().map(|fd| !fd.revents().is_empty());
        let must_stop = signalled.next() == Some(true);
        if must_stop {
            device.drain(rings)?;
            return rings.iter_mut().try_for_each(Ring::notify_guest);
        }
        for (kick, is_signalled) in kicks.iter().zip(signalled) {
            if is_signalled {
                kick.clear()?;
            }
        }
    }
}
