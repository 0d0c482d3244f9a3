//! The buffers of one virtio request as a reader and a writer. The guest passes a request as a
//! chain of "descriptors", each an address and a length, and no device needs to see where one ends.

#![expect(
    unsafe_code,
    reason = "system calls read and write guest memory, to which no Rust reference may exist"
)]

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::mm::{Advice, madvise};
use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use super::{Fault, Memory};

/// The maximum number of segments in a buffer, which is as many as one system call accepts.
const MAX_SEGMENTS: usize = libc::UIO_MAXIOV as usize;

/// A contiguous range of guest memory that lies inside one mapping.
#[derive(Clone, Copy)]
struct Segment {
    address: u64,
    len: usize,
}

/// The unconsumed part of a descriptor chain's readable buffers, or of its writable buffers.
#[derive(Clone)]
pub(super) struct Buffer {
    memory: Memory,
    segments: VecDeque<Segment>,
    len: usize,
}

impl Buffer {
    pub(super) fn new(memory: Memory) -> Self {
        Self {
            memory,
            segments: VecDeque::new(),
            len: 0,
        }
    }

    /// Appends a descriptor's range. Fails if any of the range is not guest RAM, or if the buffer
    /// would have more than [`MAX_SEGMENTS`] segments.
    pub(super) fn push(&mut self, start: GuestAddress, len: u32) -> Result<(), Fault> {
        let mut address = start.0;
        for slice in self.memory.get_slices(start, len as usize) {
            let len = slice
                .map_err(|_| Fault::Driver("a buffer lies outside the guest's memory"))?
                .len();
            if self.segments.len() == MAX_SEGMENTS {
                return Err(Fault::Driver("a buffer has too many pieces"));
            }
            self.segments.push_back(Segment { address, len });
            self.len += len;
            address = address.wrapping_add(len as u64);
        }
        Ok(())
    }

    /// Consumes the next `count` bytes.
    fn advance(&mut self, count: usize) {
        let mut count = count.min(self.len);
        self.len -= count;
        while let Some(first) = self.segments.front_mut() {
            if first.len > count {
                first.address += count as u64;
                first.len -= count;
                break;
            }
            count -= first.len;
            self.segments.pop_front();
        }
    }

    /// Returns the segments that hold the next `limit` bytes.
    fn first_segments(&self, mut limit: usize) -> impl Iterator<Item = Segment> {
        self.segments.iter().map_while(move |segment| {
            let len = segment.len.min(limit);
            limit -= len;
            (len > 0).then_some(Segment { len, ..*segment })
        })
    }

    /// Consumes the next `len` bytes, and returns them as a buffer of their own. Returns `None` if
    /// fewer are left.
    fn split_front(&mut self, len: usize) -> Option<Self> {
        if len > self.len {
            return None;
        }
        let front = Self {
            memory: self.memory.clone(),
            segments: self.first_segments(len).collect(),
            len,
        };
        self.advance(len);
        Some(front)
    }

    fn slice(&self, segment: Segment) -> io::Result<VolatileSlice<'_>> {
        self.memory
            .get_slice(GuestAddress(segment.address), segment.len)
            .map_err(io::Error::other)
    }

    /// Passes the next segment, cut to `limit` bytes, to `copy`. Consumes those bytes and returns
    /// their number, which is 0 if the buffer is empty.
    fn copy_next_segment(
        &mut self,
        limit: usize,
        copy: impl FnOnce(VolatileSlice<'_>),
    ) -> io::Result<usize> {
        let Some(segment) = self.first_segments(limit).next() else {
            return Ok(0);
        };
        copy(self.slice(segment)?);
        self.advance(segment.len);
        Ok(segment.len)
    }

    /// Transfers up to `limit` bytes with `call`, which is `preadv2` or `pwritev2`, and returns how
    /// many. `offset` is `None` if `fd` is a stream.
    fn transfer(
        &mut self,
        call: unsafe extern "C" fn(i32, *const libc::iovec, i32, libc::off_t, i32) -> isize,
        fd: BorrowedFd<'_>,
        offset: Option<u64>,
        limit: usize,
    ) -> io::Result<usize> {
        let invalid = |_| io::Error::from_raw_os_error(libc::EINVAL);
        let offset = match offset {
            Some(offset) => i64::try_from(offset).map_err(invalid)?,
            None => -1,
        };
        let vectors = self
            .first_segments(limit)
            .map(|segment| {
                Ok(libc::iovec {
                    iov_base: self.slice(segment)?.ptr_guard_mut().as_ptr().cast(),
                    iov_len: segment.len,
                })
            })
            .collect::<io::Result<Vec<_>>>()?;
        let count = i32::try_from(vectors.len()).map_err(invalid)?;
        loop {
            // SAFETY: each vector is a checked range of a mapping that `self.memory` keeps alive,
            // and guest memory is only ever accessed as volatile. Both callers, which are in this
            // file, pass a call that touches nothing but those ranges.
            let result = unsafe { call(fd.as_raw_fd(), vectors.as_ptr(), count, offset, 0) };
            match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
                Ok(moved) => {
                    self.advance(moved);
                    return Ok(moved);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// The bytes that the driver sent.
#[derive(Clone)]
pub struct Reader(pub(super) Buffer);

impl Reader {
    /// Returns the number of unread bytes.
    pub fn remaining(&self) -> usize {
        self.0.len
    }

    /// Consumes the next value and returns a copy, so that the guest cannot change it once it has
    /// been checked. Returns `None` if too few bytes are left.
    pub fn read_value<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read_exact(value.as_mut_bytes()).ok()?;
        Some(value)
    }

    /// Splits off the next `len` bytes, if there are that many.
    pub fn split_front(&mut self, len: usize) -> Option<Self> {
        self.0.split_front(len).map(Self)
    }

    /// Writes up to `limit` bytes to a file at `offset`, or to a stream if `offset` is `None`.
    /// Consumes the bytes that were written, and returns their number.
    pub fn write_to(
        &mut self,
        fd: BorrowedFd<'_>,
        offset: Option<u64>,
        limit: usize,
    ) -> io::Result<usize> {
        self.0.transfer(libc::pwritev2, fd, offset, limit)
    }
}

impl Read for Reader {
    fn read(&mut self, data: &mut [u8]) -> io::Result<usize> {
        self.0.copy_next_segment(data.len(), |slice| {
            slice.copy_to(data);
        })
    }
}

/// The buffers that the driver provided for the device's reply.
pub struct Writer(pub(super) Buffer);

impl Writer {
    /// Returns the number of bytes that can still be written.
    pub fn remaining(&self) -> usize {
        self.0.len
    }

    /// Splits off the next `len` bytes, if there are that many.
    pub fn split_front(&mut self, len: usize) -> Option<Self> {
        self.0.split_front(len).map(Self)
    }

    /// Fills up to `limit` bytes from a file at `offset`, or from a stream if `offset` is `None`.
    /// Advances past the bytes that were read, and returns their number.
    pub fn read_from(
        &mut self,
        fd: BorrowedFd<'_>,
        offset: Option<u64>,
        limit: usize,
    ) -> io::Result<usize> {
        self.0.transfer(libc::preadv2, fd, offset, limit)
    }

    /// Frees the host memory behind each page that lies wholly in the buffer. Those pages then read
    /// as zero.
    pub fn release_pages(self) -> io::Result<()> {
        let page = rustix::param::page_size();
        for segment in self.0.first_segments(usize::MAX) {
            let start = self.0.slice(segment)?.ptr_guard_mut().as_ptr();
            let skipped = start.align_offset(page);
            let len = segment.len.saturating_sub(skipped) / page * page;
            if len > 0 {
                // SAFETY: the range lies inside the segment, so it is guest memory, which may
                // change at any time and which stays mapped.
                unsafe { madvise(start.add(skipped).cast(), len, Advice::LinuxDontNeed) }?;
            }
        }
        Ok(())
    }
}

impl io::Write for Writer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0
            .copy_next_segment(data.len(), |slice| slice.copy_from(data))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
