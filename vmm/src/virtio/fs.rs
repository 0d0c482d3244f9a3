//! The file system device, virtio-fs (virtio 1.2, section 5.11): carries FUSE messages between the
//! guest and the file server.
//!
//! Most requests take microseconds and are handled on the device's own thread, which saves two
//! thread switches. Requests that may wait for a disk go to a pool of threads, so that they do not
//! delay the others.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::little_endian::U32;

use super::buffer::{Reader, Writer};
use super::ring::Chain;
use super::{Description, Device, Fault, Ring};
use crate::fatal;
use crate::file_server::{FuseReply, FuseRequest, MAX_FUSE_MESSAGE_BYTES};
use crate::notifier::Notifier;

/// The name by which the guest mounts the device.
pub const TAG: &str = "belljar";
const TAG_BYTES: usize = 36;
/// Linux limits a request to fewer pages than the queue has entries. A request of 1 MiB has 256
/// pages, so the queue needs the next power of two.
pub const QUEUE_SIZE: u16 = 512;

const REPLY_HEADER_BYTES: usize = 16;
/// A program that walks a directory tree sends its next request within this time, even on an
/// emulated CPU.
const BUSY_POLL_TIME: Duration = Duration::from_micros(500);
const POOL_THREADS: usize = 4;
/// A request that can transfer more than this is worth a thread switch.
const LARGE_REQUEST_BYTES: usize = 256 << 10;
/// `FSYNC`, `FSYNCDIR`, `FALLOCATE`, `COPY_FILE_RANGE` and `SYNCFS`.
const SLOW_OPCODES: [u32; 5] = [20, 30, 43, 47, 50];

/// Handles one FUSE request.
pub type Handler = dyn Fn(&mut Reader, &mut ReplyWriter) -> io::Result<()> + Send + Sync;

/// A request for the pool, with the index of its ring.
type Job = (usize, Chain);

/// The result of a [`Job`].
struct Completion {
    ring: usize,
    head: u16,
    written: Result<usize, Fault>,
}

/// The file system device.
pub struct Fs {
    handler: Arc<Handler>,
    /// `None` until the first slow request, because the device is created before the process may
    /// start threads.
    pool: Option<Pool>,
    /// Signalled when the pool has finished a job.
    completed: Notifier,
    /// The number of jobs that were sent to the pool and are not yet returned to the driver.
    in_pool: usize,
}

/// The threads that handle slow requests.
struct Pool {
    jobs: Sender<Job>,
    completions: Receiver<Completion>,
}

impl Fs {
    pub fn new(handler: Arc<Handler>) -> io::Result<Self> {
        Ok(Self {
            handler,
            pool: None,
            completed: Notifier::new()?,
            in_pool: 0,
        })
    }

    /// Queues a slow request, and starts the pool's threads if this is the first one. Fails if the
    /// pool already has as many requests as both queues can hold.
    fn send_to_pool(&mut self, job: Job) -> Result<(), Fault> {
        // Without this limit, a driver that reuses its descriptors could queue unlimited work.
        if self.in_pool == 2 * usize::from(QUEUE_SIZE) {
            return Err(Fault::Driver("more requests are open than the queues hold"));
        }
        let pool = match &mut self.pool {
            Some(pool) => pool,
            none => none.insert(Pool::start(&self.handler, &self.completed)?),
        };
        pool.jobs.send(job).map_err(|_| pool_ended())?;
        self.in_pool += 1;
        Ok(())
    }

    /// Returns the pool's finished requests to the driver. With `wait`, waits until the pool has
    /// finished all of them.
    fn complete_pool_jobs(&mut self, rings: &mut [Ring], wait: bool) -> Result<(), Fault> {
        let Some(pool) = &self.pool else {
            return Ok(());
        };
        self.completed.clear()?;
        while self.in_pool > 0 {
            let completion = match pool.completions.try_recv() {
                Ok(completion) => completion,
                Err(_) if wait => pool.completions.recv().map_err(|_| pool_ended())?,
                Err(_) => break,
            };
            self.in_pool -= 1;
            if let Some(ring) = rings.get_mut(completion.ring) {
                ring.complete(completion.head, completion.written?)?;
            }
        }
        Ok(())
    }
}

/// Returns what the driver sees of the device.
pub fn description() -> Description {
    let request_queues = 1u32;
    let mut config = TAG.as_bytes().to_vec();
    config.resize(TAG_BYTES, 0);
    config.extend(request_queues.to_le_bytes());
    Description {
        name: "files",
        id: VIRTIO_ID_FS,
        features: 0,
        // The high-priority queue, then the request queue.
        queue_sizes: &[QUEUE_SIZE, QUEUE_SIZE],
        config,
    }
}

impl Device for Fs {
    fn describe(&self) -> Description {
        description()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        // Take one request from each ring in turn, so that a busy ring cannot starve the other.
        let mut busy = true;
        while busy {
            busy = false;
            self.complete_pool_jobs(rings, false)?;
            for (index, ring) in rings.iter_mut().enumerate() {
                if let Some(chain) = ring.pop()? {
                    busy = true;
                    if is_slow(&chain) {
                        self.send_to_pool((index, chain))?;
                    } else {
                        ring.complete(chain.head, handle_request(&*self.handler, chain)?)?;
                    }
                }
                ring.notify_guest()?;
            }
        }
        Ok(())
    }

    fn wakeup_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.completed.as_fd())
    }

    fn busy_poll_time(&self) -> Duration {
        BUSY_POLL_TIME
    }

    fn drain(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        self.complete_pool_jobs(rings, true)
    }
}

impl Pool {
    /// Starts [`POOL_THREADS`] threads, which signal `completed` after each job and end when the
    /// pool is dropped.
    fn start(handler: &Arc<Handler>, completed: &Notifier) -> io::Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let (finished, completions) = channel();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..POOL_THREADS {
            let handler = handler.clone();
            let completed = completed.clone();
            let queue = queue.clone();
            let finished = finished.clone();
            let next_job = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
            fatal::spawn("files-helper", move || {
                while let Ok((ring, chain)) = next_job() {
                    let completion = Completion {
                        ring,
                        head: chain.head,
                        written: handle_request(&*handler, chain),
                    };
                    // This fails only if the device was dropped.
                    if finished.send(completion).is_err() {
                        break;
                    }
                    completed.notify()?;
                }
                Ok::<_, io::Error>(())
            })?;
        }
        Ok(Self { jobs, completions })
    }
}

fn pool_ended() -> io::Error {
    io::Error::other("the file server's threads have ended")
}

/// Returns whether the request should go to the pool. This only picks a thread, so it is harmless
/// that the guest can change the opcode afterwards.
fn is_slow(chain: &Chain) -> bool {
    let start = chain.reader.clone().read_value::<[U32; 2]>();
    start.is_some_and(|[_len, opcode]| SLOW_OPCODES.contains(&opcode.get()))
        || chain.reader.remaining().max(chain.writer.remaining()) > LARGE_REQUEST_BYTES
}

/// Passes one request to the file server, and returns the length of the reply, or 0 if there is
/// none. Fails if the request is over [`MAX_FUSE_MESSAGE_BYTES`].
fn handle_request(handler: &Handler, mut chain: Chain) -> Result<usize, Fault> {
    if chain.reader.remaining() > MAX_FUSE_MESSAGE_BYTES {
        return Err(Fault::Driver("a file system request is too long"));
    }
    let mut reply = ReplyWriter {
        capacity: chain.writer.remaining(),
        header: chain.writer.split_front(REPLY_HEADER_BYTES),
        body: chain.writer,
        len: 0,
    };
    handler(&mut chain.reader, &mut reply)?;
    Ok(reply.len)
}

impl FuseRequest for Reader {
    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        self.write_to(file, Some(offset), len)
    }
}

/// The guest's buffers for a reply. The header is written last.
pub struct ReplyWriter {
    /// `None` if the guest provided no buffer for a header, as for `FORGET`.
    header: Option<Writer>,
    body: Writer,
    /// The size of the buffers, header included.
    capacity: usize,
    /// The length of the finished reply. It stays 0 if there is no reply.
    len: usize,
}

impl Write for ReplyWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.body.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FuseReply for ReplyWriter {
    fn capacity(&self) -> usize {
        self.body.remaining()
    }

    fn read_from_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        self.body.read_from(file, Some(offset), len)
    }

    fn finish(&mut self, header: [u8; REPLY_HEADER_BYTES]) -> io::Result<()> {
        let mut writer = self
            .header
            .take()
            .ok_or_else(|| io::Error::other("the guest left no room for a reply"))?;
        writer.write_all(&header)?;
        let [a, b, c, d, ..] = header;
        self.len = self.capacity.min(u32::from_le_bytes([a, b, c, d]) as usize);
        Ok(())
    }
}

#[cfg(test)]
#[path = "fs_test.rs"]
mod tests;
