//! Appends records to the file, within its size limit, and reads them back.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use tokio::sync::broadcast;

use super::{Alarms, Record};
use crate::error::Error;
use crate::lock;
use crate::refusal::Refusal;
use crate::scrub::Redactions;

/// The longest text that one field holds; the guest chooses much of it.
const MAX_FIELD_BYTES: usize = 1024;
/// How far a subscriber may fall behind before it misses records.
const BACKLOG: usize = 1024;

/// The writing end of one sandbox's log.
pub(crate) struct Log {
    file: Mutex<Appender>,
    live: broadcast::Sender<Record>,
    redactions: Arc<Redactions>,
    alarms: Mutex<Alarms>,
}

struct Appender {
    file: File,
    len: u64,
    limit: u64,
    /// Set by the first record that did not fit, so that a shorter one cannot slip in after it.
    full: bool,
}

impl Log {
    pub fn open(path: &Path, limit: u64, redactions: Arc<Redactions>) -> Result<Self, Error> {
        let file = Appender::open(path, limit).map_err(|source| Error::AuditLog {
            path: path.to_owned(),
            source,
        })?;
        Ok(Self {
            file: Mutex::new(file),
            live: broadcast::Sender::new(BACKLOG),
            alarms: Mutex::default(),
            redactions,
        })
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Record> {
        self.live.subscribe()
    }

    pub fn alarms(&self) -> Alarms {
        lock(&self.alarms).clone()
    }

    /// Records something that is about to be done. If this fails, it must not be done.
    pub fn permit(&self, record: Record) -> Result<(), Refusal> {
        let record = stamped(record, &self.redactions);
        lock(&self.file).append(&record)?;
        self.publish(record);
        Ok(())
    }

    /// Records something that stands whether or not it can be written, such as a refusal.
    pub fn note(&self, record: Record) {
        let record = stamped(record, &self.redactions);
        // Subscribers still hear of it, which is how the user learns that the log has failed.
        let _ = lock(&self.file).append(&record);
        self.publish(record);
    }

    /// Records that `attempt` was refused, or failed.
    pub fn record_refusal(&self, attempt: Record, refusal: &Refusal) {
        self.note(attempt.refused(refusal));
    }

    fn publish(&self, record: Record) {
        lock(&self.alarms).add(&record);
        // An error says only that nobody is listening.
        let _ = self.live.send(record);
    }
}

/// The guest may have come by a real value some other way, and the log is not to hold it even then.
fn stamped(mut record: Record, redactions: &Redactions) -> Record {
    record.time = Timestamp::now();
    let fields = [
        &mut record.host,
        &mut record.method,
        &mut record.path,
        &mut record.reason,
    ];
    for text in fields.into_iter().flatten() {
        *text = redactions.apply_to_text(text);
        text.truncate(text.floor_char_boundary(MAX_FIELD_BYTES));
    }
    record
}

impl Appender {
    fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)?;
        let mut len = file.metadata()?.len();
        // A crash can leave half a line, which must not swallow the next record.
        let mut last = [b'\n'];
        if let Some(offset) = len.checked_sub(1) {
            file.read_exact_at(&mut last, offset)?;
        }
        if last != [b'\n'] {
            file.write_all(b"\n")?;
            len += 1;
        }
        Ok(Self {
            file,
            len,
            limit,
            full: false,
        })
    }

    fn append(&mut self, record: &Record) -> Result<(), Refusal> {
        let unwritable =
            |error| Refusal::over_limit(format!("the audit log cannot be written: {error}"));
        let mut line =
            serde_json::to_vec(record).map_err(|error| unwritable(io::Error::from(error)))?;
        line.push(b'\n');
        let len = self.len + line.len() as u64;
        self.full |= len > self.limit;
        if self.full {
            let reason = format!(
                "the audit log has reached its limit of {} bytes",
                self.limit
            );
            return Err(Refusal::over_limit(reason).hint("start a new sandbox"));
        }
        if let Err(error) = self.file.write_all(&line) {
            // Best effort: a full disk may have taken part of the line.
            let _ = self.file.set_len(self.len);
            return Err(unwritable(error));
        }
        self.len = len;
        Ok(())
    }
}

/// Reads a log from its start. A damaged line is an error of its own, and reading goes on after
/// it. A last line that is still being written is left out.
pub fn read(path: &Path) -> Result<impl Iterator<Item = Result<Record, Error>> + use<>, Error> {
    let path = path.to_owned();
    let mut reader = match File::open(&path) {
        Ok(file) => Some(BufReader::new(file)),
        Err(source) => return Err(Error::AuditLog { path, source }),
    };
    let mut text = Vec::new();
    Ok((1..).map_while(move |line| {
        text.clear();
        if let Err(source) = reader.as_mut()?.read_until(b'\n', &mut text) {
            reader = None;
            return Some(Err(Error::AuditLog {
                path: path.clone(),
                source,
            }));
        }
        let record = serde_json::from_slice(text.strip_suffix(b"\n")?);
        Some(record.map_err(|source| Error::AuditRecord {
            path: path.clone(),
            line,
            source,
        }))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{Decision, Kind};

    fn record(path: &str) -> Record {
        Record {
            path: Some(path.to_owned()),
            ..Record::new(Kind::Request, Decision::Allow)
        }
    }

    #[test]
    fn a_torn_line_costs_no_other_record() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("audit");
        std::fs::write(&path, r#"{"time":"20"#).unwrap();
        assert_eq!(read(&path).unwrap().count(), 0);

        Log::open(&path, 1000, Arc::default())
            .unwrap()
            .permit(record("/after"))
            .unwrap();
        let records: Vec<_> = read(&path).unwrap().collect();
        assert!(matches!(
            records[0],
            Err(Error::AuditRecord { line: 1, .. })
        ));
        assert_eq!(records[1].as_ref().unwrap().path.as_deref(), Some("/after"));
    }

    #[test]
    fn a_full_log_stays_full_for_shorter_records() {
        let dir = tempfile::tempdir().unwrap();
        let log = Log::open(&dir.path().join("audit"), 500, Arc::default()).unwrap();
        assert!(log.permit(record(&"/long".repeat(100))).is_err());
        assert!(log.permit(record("/")).is_err());
    }

    #[test]
    fn a_full_disk_refuses() {
        let log = Log::open(Path::new("/dev/full"), 1000, Arc::default()).unwrap();
        let refusal = log.permit(record("/")).unwrap_err();
        assert!(refusal.reason.contains("cannot be written"), "{refusal}");
    }

    #[test]
    fn long_guest_text_is_cut_between_characters() {
        let path = stamped(
            record(&format!("/{}", "é".repeat(2000))),
            &Redactions::default(),
        )
        .path
        .unwrap();
        assert_eq!(path.len(), MAX_FIELD_BYTES - 1);
    }
}
