//! Saves the blocks that writes replace in a large file, and puts them back.
//!
//! The blob is a series of frames. Each is a [`Frame`] header followed by the data, unless the
//! range was a hole. No two frames overlap.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Ranges are rounded outwards to this size, so that a run of small writes needs few frames.
const BLOCK_BYTES: u64 = 64 << 10;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    offset: u64,
    length: u64,
    is_hole: u64,
}

const FRAME_BYTES: u64 = size_of::<Frame>() as u64;

/// The blocks of one file that are in its blob.
#[derive(Debug)]
pub(super) struct SavedBlocks {
    /// The file's size before the first write. Nothing beyond it needs saving.
    original_size: u64,
    /// The end of each saved range, by its start. Adjacent ranges are merged.
    ranges: BTreeMap<u64, u64>,
    pub(super) blob_bytes: u64,
}

impl SavedBlocks {
    pub(super) fn new(original_size: u64) -> Self {
        Self {
            original_size,
            ranges: BTreeMap::new(),
            blob_bytes: 0,
        }
    }

    /// Returns the first run of blocks that a write to `range` would destroy, and that is not saved
    /// yet.
    pub(super) fn first_unsaved(&self, range: &Range<u64>) -> Option<Range<u64>> {
        if range.is_empty() || range.start >= self.original_size {
            return None;
        }
        let mut start = range.start - range.start % BLOCK_BYTES;
        let end = range
            .end
            .checked_next_multiple_of(BLOCK_BYTES)
            .unwrap_or(u64::MAX);
        if let Some((_, &saved_end)) = self.ranges.range(..=start).next_back() {
            start = start.max(saved_end);
        }
        let next_saved = self.ranges.range(start..).next().map(|(&start, _)| start);
        let end = end
            .min(self.original_size)
            .min(next_saved.unwrap_or(u64::MAX));
        (start < end).then_some(start..end)
    }

    /// Appends one frame to `blob`: the data or the hole with which `unsaved` begins in `file`.
    /// `check_room` gets the number of bytes first.
    pub(super) fn save(
        &mut self,
        mut file: &File,
        mut blob: &File,
        unsaved: Range<u64>,
        check_room: impl FnOnce(u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let offset = unsaved.start;
        let data_start = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => u64::MAX,
            start => start?,
        };
        let is_hole = data_start > offset;
        let end = if is_hole {
            data_start
        } else {
            seek(file, SeekFrom::Hole(offset))?
        };
        let end = end.clamp(offset + 1, unsaved.end);
        let frame = Frame {
            offset,
            length: end - offset,
            is_hole: is_hole.into(),
        };
        let data_bytes = if is_hole { 0 } else { frame.length };
        check_room(data_bytes)?;

        let mut append = || {
            blob.write_all_at(frame.as_bytes(), self.blob_bytes)?;
            file.seek(io::SeekFrom::Start(offset))?;
            blob.seek(io::SeekFrom::Start(self.blob_bytes + FRAME_BYTES))?;
            copy_exactly(file, blob, data_bytes)
        };
        if let Err(error) = append() {
            blob.set_len(self.blob_bytes)?;
            return Err(error);
        }
        self.blob_bytes += FRAME_BYTES + data_bytes;

        let end = self.ranges.remove(&end).unwrap_or(end);
        match self.ranges.range_mut(..offset).next_back() {
            Some((_, earlier_end)) if *earlier_end == offset => *earlier_end = end,
            _ => drop(self.ranges.insert(offset, end)),
        }
        Ok(())
    }
}

fn copy_exactly(from: &File, mut to: &File, length: u64) -> io::Result<()> {
    if io::copy(&mut from.take(length), &mut to)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// Writes the blocks in `blob` back to `file`, and gives the file its original `size`. Calls
/// `before_write` with each range that is about to be replaced.
///
/// An incomplete last frame is ignored: the write that it was for never happened.
pub(crate) fn restore_blocks(
    mut blob: &File,
    mut file: &File,
    size: u64,
    mut before_write: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    before_write(size..u64::MAX)?;
    file.set_len(size)?;

    let blob_bytes = blob.metadata()?.len();
    let mut position = 0;
    while blob_bytes - position >= FRAME_BYTES {
        let mut frame = Frame::default();
        blob.read_exact_at(frame.as_mut_bytes(), position)?;
        position += FRAME_BYTES;
        let end = frame
            .offset
            .checked_add(frame.length)
            .filter(|&end| end <= size);
        let range = frame.offset..end.ok_or(io::ErrorKind::InvalidData)?;
        if frame.is_hole != 0 {
            before_write(range)?;
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(file, punch, frame.offset, frame.length)?;
        } else if frame.length <= blob_bytes - position {
            before_write(range)?;
            blob.seek(io::SeekFrom::Start(position))?;
            file.seek(io::SeekFrom::Start(frame.offset))?;
            copy_exactly(blob, file, frame.length)?;
            position += frame.length;
        } else {
            break;
        }
    }
    Ok(())
}
