//! Appends records to a log file, and reads them back.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use tracing::warn;
use zerocopy::IntoBytes;

use super::record::{MARKER, MAX_RECORD_BYTES, Record, SLOT_OFFSET, Slot};

/// How much of a log is read at a time, and the most that is queued before it is written.
const BUFFER_BYTES: usize = 1 << 20;

/// A log that is being written. Records are queued, so that those of one change take one write.
#[derive(Debug)]
pub(crate) struct Log {
    file: File,
    written: u64,
    queued: Vec<u8>,
}

impl Log {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            written: file.metadata()?.len(),
            file,
            queued: Vec::new(),
        })
    }

    /// Queues a record, and returns the offset that it will have.
    pub(crate) fn push(&mut self, record: &Record, slot: Slot) -> u64 {
        let offset = self.written + self.queued.len() as u64;
        record.encode(slot, &mut self.queued);
        offset
    }

    pub(crate) fn is_queue_full(&self) -> bool {
        self.queued.len() >= BUFFER_BYTES
    }

    pub(super) fn written_bytes(&self) -> u64 {
        self.written
    }

    pub(super) fn queued_bytes(&self) -> u64 {
        self.queued.len() as u64
    }

    pub(super) fn is_queued(&self, offset: u64) -> bool {
        offset >= self.written
    }

    /// Drops the queued records from `offset` on.
    pub(super) fn unqueue_from(&mut self, offset: u64) {
        let kept = offset.saturating_sub(self.written);
        self.queued.truncate(kept.try_into().unwrap_or(usize::MAX));
    }

    /// Writes the queued records. If that fails, they stay queued.
    pub(crate) fn flush(&mut self) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(&self.queued, self.written) {
            // Half a record would look like damage.
            if let Err(error) = self.file.set_len(self.written) {
                warn!(%error, "cannot remove an incomplete record from the journal");
            }
            return Err(error);
        }
        self.written += self.queued.len() as u64;
        self.drop_queued();
        Ok(())
    }

    pub(super) fn drop_queued(&mut self) {
        self.queued.clear();
        self.queued.shrink_to(MAX_RECORD_BYTES);
    }

    /// Replaces the slot of the record at `offset`, which may still be queued.
    pub(crate) fn set_slot(&mut self, offset: u64, slot: Slot) -> io::Result<()> {
        let slot = slot.sealed();
        let Some(start) = (offset + SLOT_OFFSET).checked_sub(self.written) else {
            return self
                .file
                .write_all_at(slot.as_bytes(), offset + SLOT_OFFSET);
        };
        let queued = usize::try_from(start)
            .ok()
            .and_then(|start| self.queued.get_mut(start..));
        let written = queued.map(|queued| slot.write_to_prefix(queued).is_ok());
        if written == Some(true) {
            Ok(())
        } else {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

/// How much of a log could be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogEnd {
    Whole,
    /// The last record is incomplete, as it is while a writer is in the middle of it.
    CutShort,
    /// Records are missing.
    Damaged,
}

/// Calls `visit` with each record that is intact, its slot if that is intact, and its offset.
pub(crate) fn read_log(
    mut file: impl Read,
    mut visit: impl FnMut(Record, Option<Slot>, u64),
) -> io::Result<LogEnd> {
    let mut buffer = Vec::new();
    let mut buffer_offset = 0;
    let mut start = 0;
    let mut is_at_end = false;
    let mut skipped = 0;
    let mut end = LogEnd::Whole;
    loop {
        if !is_at_end && buffer.len() - start < MAX_RECORD_BYTES {
            buffer.drain(..start);
            buffer_offset += start as u64;
            start = 0;
            let read = file
                .by_ref()
                .take(BUFFER_BYTES as u64)
                .read_to_end(&mut buffer)?;
            is_at_end = read < BUFFER_BYTES;
        }
        let rest = buffer.get(start..).unwrap_or_default();
        let Some((_, after_first)) = rest.split_first() else {
            break;
        };
        if let Some((record, slot, length)) = Record::decode(rest) {
            if skipped > 0 {
                end = LogEnd::Damaged;
            }
            visit(record, slot, buffer_offset + start as u64);
            start += length;
        } else {
            // A marker may continue in the part of the file that is not read yet.
            let last_whole_marker = after_first.len().saturating_sub(MARKER.len());
            let step = 1 + memchr::memmem::find(after_first, &MARKER).unwrap_or(last_whole_marker);
            skipped += step;
            start += step;
        }
    }
    Ok(match end {
        LogEnd::Whole if skipped >= MAX_RECORD_BYTES => LogEnd::Damaged,
        LogEnd::Whole if skipped > 0 => LogEnd::CutShort,
        end => end,
    })
}
