//! The file system device, virtio-fs (virtio 1.2, section 5.11): carries FUSE messages between the
//! guest and the file server.
//!
//! Most requests take microseconds and are handled on the device's own thread, which saves two
//! thread switches. Requests that may wait for a disk go to a pool of threads, so that they do not
//! delay the others. A request that may wait for ever, such as one for a file lock, is *deferred* by
//! the server: the device keeps its buffers until the server sends the reply.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tracing::warn;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::little_endian::{U32, U64};

use super::buffer::{Reader, Writer};
use super::ring::Chain;
use super::{Description, Device, Fault, Ring};
use crate::fatal;
use crate::file_server::{
    DeferredReply, FuseReply, FuseRequest, MAX_DEFERRED_REPLIES, MAX_FUSE_MESSAGE_BYTES,
};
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

/// A request whose reply the server will send later.
struct Deferred {
    ring: usize,
    head: u16,
    /// The request's number in its FUSE header.
    unique: u64,
    reply: ReplyWriter,
}

/// What the server needs in order to defer one request.
struct Deferral {
    id: u64,
    replies: Sender<(u64, Vec<u8>)>,
    completed: Notifier,
}

/// The file system device.
pub struct Fs {
    handler: Arc<Handler>,
    /// `None` until the first slow request, because the device is created before the process may
    /// start threads.
    pool: Option<Pool>,
    /// Signalled when the pool has finished a job, or the server has sent a deferred reply.
    completed: Notifier,
    /// The number of jobs that were sent to the pool and are not yet returned to the driver.
    in_pool: usize,
    /// The deferred requests, by an id that is never reused.
    deferred: HashMap<u64, Deferred>,
    next_deferred_id: u64,
    reply_sender: Sender<(u64, Vec<u8>)>,
    deferred_replies: Receiver<(u64, Vec<u8>)>,
}

/// The threads that handle slow requests.
struct Pool {
    jobs: Sender<Job>,
    completions: Receiver<Completion>,
}

impl Fs {
    pub fn new(handler: Arc<Handler>) -> io::Result<Self> {
        let (reply_sender, deferred_replies) = channel();
        Ok(Self {
            handler,
            pool: None,
            completed: Notifier::new()?,
            in_pool: 0,
            deferred: HashMap::new(),
            next_deferred_id: 0,
            reply_sender,
            deferred_replies,
        })
    }

    /// Handles a request on this thread, and returns it to the driver unless the server defers it.
    fn handle_inline(&mut self, index: usize, ring: &mut Ring, chain: Chain) -> Result<(), Fault> {
        let head = chain.head;
        let start = chain.reader.clone().read_value::<[U64; 2]>();
        let deferral = (self.deferred.len() < MAX_DEFERRED_REPLIES).then(|| Deferral {
            id: self.next_deferred_id,
            replies: self.reply_sender.clone(),
            completed: self.completed.clone(),
        });
        let reply = handle_request(&*self.handler, chain, deferral)?;
        if !reply.is_deferred {
            return ring.complete(head, reply.len);
        }
        let request = Deferred {
            ring: index,
            head,
            unique: start.map_or(0, |[_, unique]| unique.get()),
            reply,
        };
        self.deferred.insert(self.next_deferred_id, request);
        self.next_deferred_id += 1;
        Ok(())
    }

    /// Returns the deferred requests that the server has answered to the driver.
    fn complete_deferred(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        for (id, message) in self.deferred_replies.try_iter() {
            // The request is gone if the device was stopped meanwhile.
            if let Some(request) = self.deferred.remove(&id) {
                request.complete(rings, &message)?;
            }
        }
        Ok(())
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

impl Deferred {
    /// Copies the whole reply `message` to the guest, and returns the request to the driver.
    fn complete(mut self, rings: &mut [Ring], message: &[u8]) -> Result<(), Fault> {
        let (header, body) = message
            .split_first_chunk()
            .ok_or_else(|| io::Error::other("a deferred reply has no header"))?;
        self.reply.write_all(body)?;
        self.reply.finish(*header)?;
        match rings.get_mut(self.ring) {
            Some(ring) => ring.complete(self.head, self.reply.len),
            None => Ok(()),
        }
    }

    /// Fails the request with `EIO`.
    fn cancel(self, rings: &mut [Ring]) -> Result<(), Fault> {
        let header = [
            &16u32.to_le_bytes()[..],
            &(-libc::EIO).to_le_bytes(),
            &self.unique.to_le_bytes(),
        ];
        self.complete(rings, &header.concat())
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
        self.completed.clear()?;
        // Take one request from each ring in turn, so that a busy ring cannot starve the other.
        let mut busy = true;
        while busy {
            busy = false;
            self.complete_pool_jobs(rings, false)?;
            self.complete_deferred(rings)?;
            for (index, ring) in rings.iter_mut().enumerate() {
                if let Some(chain) = ring.pop()? {
                    busy = true;
                    if is_slow(&chain) {
                        self.send_to_pool((index, chain))?;
                    } else {
                        self.handle_inline(index, ring, chain)?;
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
        self.complete_pool_jobs(rings, true)?;
        self.complete_deferred(rings)?;
        let mut unanswered = self.deferred.drain();
        unanswered.try_for_each(|(_, request)| request.cancel(rings))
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
                        written: handle_request(&*handler, chain, None).map(|reply| reply.len),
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

/// Passes one request to the file server, and returns its reply. Without a `deferral`, the server
/// must answer at once. Fails if the request is over [`MAX_FUSE_MESSAGE_BYTES`].
fn handle_request(
    handler: &Handler,
    mut chain: Chain,
    deferral: Option<Deferral>,
) -> Result<ReplyWriter, Fault> {
    if chain.reader.remaining() > MAX_FUSE_MESSAGE_BYTES {
        return Err(Fault::Driver("a file system request is too long"));
    }
    let mut reply = ReplyWriter {
        capacity: chain.writer.remaining(),
        header: chain.writer.split_front(REPLY_HEADER_BYTES),
        body: chain.writer,
        len: 0,
        deferral,
        is_deferred: false,
    };
    handler(&mut chain.reader, &mut reply)?;
    Ok(reply)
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
    deferral: Option<Deferral>,
    is_deferred: bool,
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

    fn defer(&mut self) -> Option<DeferredReply> {
        let deferral = self.deferral.take()?;
        self.is_deferred = true;
        Some(Box::new(move |message| {
            // Sending fails only if the device was dropped.
            if deferral.replies.send((deferral.id, message)).is_ok()
                && let Err(error) = deferral.completed.notify()
            {
                warn!(%error, "cannot wake the file system device");
            }
        }))
    }
}

#[cfg(test)]
#[path = "fs_test.rs"]
mod tests;
