//! The file system device (5.11): carries FUSE messages between the guest and the file server.
//!
//! Most requests take microseconds and are answered on the device's own thread, which saves two
//! thread switches. Those that wait for a disk go to helpers, so that they hold up nothing else.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use belljar_share::{MAX_REQUEST_BYTES, Reply, Request};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use zerocopy::little_endian::U32;

use super::buffer::{Reader, Writer};
use super::ring::Chain;
use super::{Description, Device, Fault, Ring};
use crate::fatal;
use crate::notifier::Notifier;

/// The name by which the guest mounts the device.
pub const TAG: &str = "belljar";
const TAG_BYTES: usize = 36;
/// Linux puts fewer pages in a request than the queue has entries, and 1 MiB is 256 pages.
pub const QUEUE_SIZE: u16 = 512;

const REPLY_HEADER_BYTES: usize = 16;
/// A program that walks a tree asks again within this time, even on an emulated CPU.
const BUSY_POLL_TIME: Duration = Duration::from_micros(500);
const HELPERS: usize = 4;
/// A request that can move more than this is worth a thread switch.
const LARGE_BYTES: usize = 256 << 10;
/// `FSYNC`, `FSYNCDIR`, `FALLOCATE`, `COPY_FILE_RANGE` and `SYNCFS`.
const SLOW_OPCODES: [u32; 5] = [20, 30, 43, 47, 50];

/// Answers one FUSE request.
pub type Handler = dyn Fn(&mut Reader, &mut ReplyWriter) -> io::Result<()> + Send + Sync;

/// A request that a helper has, with the index of its ring.
type Job = (usize, Chain);

struct Answered {
    ring: usize,
    head: u16,
    written: Result<usize, Fault>,
}

pub struct Fs {
    handler: Arc<Handler>,
    /// `None` until the first slow request: a device is made before threads may be.
    helpers: Option<Helpers>,
    answered: Notifier,
    with_helpers: usize,
}

struct Helpers {
    jobs: Sender<Job>,
    answers: Receiver<Answered>,
}

impl Fs {
    pub fn new(handler: Arc<Handler>) -> io::Result<Self> {
        Ok(Self {
            handler,
            helpers: None,
            answered: Notifier::new()?,
            with_helpers: 0,
        })
    }

    fn delegate(&mut self, job: Job) -> Result<(), Fault> {
        // A driver that offers the same descriptors again could queue work without end.
        if self.with_helpers == 2 * usize::from(QUEUE_SIZE) {
            return Err(Fault::Driver("more requests are open than the queues hold"));
        }
        let helpers = match &mut self.helpers {
            Some(helpers) => helpers,
            none => none.insert(Helpers::start(&self.handler, &self.answered)?),
        };
        helpers.jobs.send(job).map_err(|_| helpers_gone())?;
        self.with_helpers += 1;
        Ok(())
    }

    /// Completes what the helpers have answered, or with `wait` all that they have.
    fn collect(&mut self, rings: &mut [Ring], wait: bool) -> Result<(), Fault> {
        let Some(helpers) = &self.helpers else {
            return Ok(());
        };
        self.answered.clear()?;
        while self.with_helpers > 0 {
            let answer = match helpers.answers.try_recv() {
                Ok(answer) => answer,
                Err(_) if wait => helpers.answers.recv().map_err(|_| helpers_gone())?,
                Err(_) => break,
            };
            self.with_helpers -= 1;
            if let Some(ring) = rings.get_mut(answer.ring) {
                ring.complete(answer.head, answer.written?)?;
            }
        }
        Ok(())
    }
}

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
        // One request from each ring in turn, so that a busy ring starves nothing.
        let mut busy = true;
        while std::mem::take(&mut busy) {
            self.collect(rings, false)?;
            for (index, ring) in rings.iter_mut().enumerate() {
                if let Some(chain) = ring.pop()? {
                    busy = true;
                    if is_slow(&chain) {
                        self.delegate((index, chain))?;
                    } else {
                        ring.complete(chain.head, answer(&*self.handler, chain)?)?;
                    }
                }
                ring.notify_guest()?;
            }
        }
        Ok(())
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.answered.as_fd())
    }

    fn busy_poll_time(&self) -> Duration {
        BUSY_POLL_TIME
    }

    fn drain(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        self.collect(rings, true)
    }
}

impl Helpers {
    fn start(handler: &Arc<Handler>, answered: &Notifier) -> io::Result<Self> {
        let (jobs, queue) = channel::<Job>();
        let (finished, answers) = channel();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..HELPERS {
            let (handler, answered) = (handler.clone(), answered.clone());
            let (queue, finished) = (queue.clone(), finished.clone());
            let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
            fatal::spawn("files-helper", move || {
                while let Ok((ring, chain)) = next() {
                    let answer = Answered {
                        ring,
                        head: chain.head,
                        written: answer(&*handler, chain),
                    };
                    if finished.send(answer).is_err() {
                        break;
                    }
                    answered.notify()?;
                }
                Ok::<_, io::Error>(())
            })?;
        }
        Ok(Self { jobs, answers })
    }
}

fn helpers_gone() -> io::Error {
    io::Error::other("the file server's threads have ended")
}

/// Only picks a thread, so it does no harm that the guest can change the opcode afterwards.
fn is_slow(chain: &Chain) -> bool {
    let start = chain.reader.clone().read_value::<[U32; 2]>();
    start.is_some_and(|[_len, opcode]| SLOW_OPCODES.contains(&opcode.get()))
        || chain.reader.remaining().max(chain.writer.remaining()) > LARGE_BYTES
}

/// Returns the length of the reply.
fn answer(handler: &Handler, mut chain: Chain) -> Result<usize, Fault> {
    if chain.reader.remaining() > MAX_REQUEST_BYTES {
        return Err(Fault::Driver("a file system request is too long"));
    }
    let mut reply = ReplyWriter {
        room: chain.writer.remaining(),
        header: chain.writer.split_front(REPLY_HEADER_BYTES),
        body: chain.writer,
        len: 0,
    };
    handler(&mut chain.reader, &mut reply)?;
    Ok(reply.len)
}

impl Request for Reader {
    fn write_to_file(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        self.write_to(file, Some(offset), len)
    }
}

/// The room for a reply, whose header is written last.
pub struct ReplyWriter {
    /// `None` if the guest left no room, as for `FORGET`.
    header: Option<Writer>,
    body: Writer,
    room: usize,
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

impl Reply for ReplyWriter {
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
        let mut room = self
            .header
            .take()
            .ok_or_else(|| io::Error::other("the guest left no room for a reply"))?;
        room.write_all(&header)?;
        let [a, b, c, d, ..] = header;
        self.len = self.room.min(u32::from_le_bytes([a, b, c, d]) as usize);
        Ok(())
    }
}

#[cfg(test)]
#[path = "fs_test.rs"]
mod tests;
