//! Runs a device on a thread of its own, from when a transport starts it until it stops it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags};
use virtio_queue::QueueState;

use super::poller::Poller;
use super::{Description, Device, Fault, Ring};
use crate::fatal;
use crate::notifier::Notifier;

/// A device, which is running or stopped.
pub struct Runner {
    description: Description,
    /// The worker holds the lock for as long as it runs.
    device: Arc<Mutex<Box<dyn Device>>>,
    worker: Option<Worker>,
}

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

    /// Serves `rings`, whenever the guest signals one of `kicks`.
    pub fn start(&mut self, mut rings: Vec<Ring>, kicks: Vec<Notifier>) -> io::Result<()> {
        self.stop()?;
        let stop = Notifier::new()?;
        let (device, stopped) = (self.device.clone(), stop.clone());
        let thread = fatal::spawn(self.description.name, move || {
            serve(lock(&device).as_mut(), &mut rings, &kicks, &stopped)?;
            Ok::<_, Fault>(rings.iter().map(Ring::state).collect())
        })?;
        self.worker = Some(Worker { stop, thread });
        Ok(())
    }

    /// Waits until the device has let go of guest memory, and returns where its rings stand.
    pub fn stop(&mut self) -> io::Result<Vec<QueueState>> {
        let Some(Worker { stop, thread }) = self.worker.take() else {
            return Ok(Vec::new());
        };
        stop.notify()?;
        thread
            .join()
            .map_err(|_| io::Error::other("a device's thread panicked"))
    }

    /// Stops the device and returns it to its first state.
    pub fn reset(&mut self) -> io::Result<()> {
        self.stop()?;
        lock(&self.device).reset();
        Ok(())
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // Nobody is left to tell, and the thread has reported its own failure.
        let _ = self.stop();
    }
}

fn lock(device: &Mutex<Box<dyn Device>>) -> MutexGuard<'_, Box<dyn Device>> {
    device.lock().unwrap_or_else(PoisonError::into_inner)
}

fn serve(
    device: &mut dyn Device,
    rings: &mut [Ring],
    kicks: &[Notifier],
    stop: &Notifier,
) -> Result<(), Fault> {
    let wakeup: Option<OwnedFd> = device
        .wakeup()
        .map(|fd| fd.try_clone_to_owned())
        .transpose()?;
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
        if signalled.next() == Some(true) {
            device.drain(rings)?;
            return rings.iter_mut().try_for_each(Ring::notify_guest);
        }
        for (kick, _) in kicks.iter().zip(signalled).filter(|(_, kicked)| *kicked) {
            kick.clear()?;
        }
    }
}
