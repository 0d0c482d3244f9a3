//! Appends records to the audit log, up to its size limit, and reads them back.
//!
//! The audit log is the user's record of a sandbox's traffic. It is separate from the debug log,
//! which gets only the harmless fields of each record, as a `tracing` event.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use belljar_policy::HostName;
use hyper::StatusCode;
use jiff::Timestamp;
use tokio::sync::broadcast;
use tracing::{debug, trace, warn};

use super::{Alarms, Decision, Kind, Record};
use crate::error::Error;
use crate::http::loggable_method;
use crate::lock;
use crate::refusal::Refusal;
use crate::scrub::Redactions;
use crate::target::Target;

/// The maximum length of a text field. The guest controls much of that text.
const MAX_FIELD_BYTES: usize = 1024;
/// The number of records that a subscriber may fall behind before it misses some.
const SUBSCRIBER_BACKLOG: usize = 1024;

/// The writer of one sandbox's audit log.
pub(crate) struct AuditLog {
    file: Mutex<Appender>,
    subscribers: broadcast::Sender<Record>,
    redactions: Arc<Redactions>,
    /// Secrets that the guest has in full, so that only the log must lack them.
    kept_out: Mutex<Vec<String>>,
    alarms: Mutex<Alarms>,
}

/// The log file, and its size limit.
struct Appender {
    file: File,
    len: u64,
    limit: u64,
    /// Set by the first record that did not fit, so that a shorter one cannot slip in after it.
    full: bool,
}

impl AuditLog {
    /// Opens the log for appending, and creates it if it is missing. `limit` is its maximum size in
    /// bytes, earlier runs' records included. `redactions` has the secrets to keep out of it.
    pub fn open(path: &Path, limit: u64, redactions: Arc<Redactions>) -> Result<Self, Error> {
        let file = Appender::open(path, limit).map_err(|source| Error::AuditLog {
            path: path.to_owned(),
            source,
        })?;
        Ok(Self {
            file: Mutex::new(file),
            subscribers: broadcast::Sender::new(SUBSCRIBER_BACKLOG),
            alarms: Mutex::default(),
            kept_out: Mutex::default(),
            redactions,
        })
    }

    /// Returns a receiver for each record from now on. A receiver that falls behind misses records.
    pub fn subscribe(&self) -> broadcast::Receiver<Record> {
        self.subscribers.subscribe()
    }

    /// Returns the counts of refusals and failures, and the leaks, since the log was opened.
    pub fn alarms(&self) -> Alarms {
        lock(&self.alarms).clone()
    }

    /// Counts a request that reached its server and failed there. The log gets no record of that.
    pub fn count_failure(&self) {
        lock(&self.alarms).failed += 1;
    }

    /// Records an action before it is taken, and tells the subscribers. Fails if the log is full or
    /// cannot be written, and then the caller must not take the action.
    pub fn record_or_refuse(&self, record: Record) -> Result<(), Refusal> {
        let record = sanitize(record, |text| self.redact(text));
        lock(&self.file).append(&record)?;
        log_event(&record, None);
        self.publish(record);
        Ok(())
    }

    /// Records an event that has already happened, such as a leak. If the record cannot be written,
    /// the subscribers and the alarms still get it.
    pub fn record(&self, record: Record) {
        self.record_with_status(record, None);
    }

    /// Records that `attempt` was refused, or failed.
    pub fn record_refusal(&self, attempt: Record, refusal: &Refusal) {
        self.record_with_status(attempt.refused(refusal), Some(refusal.status));
    }

    /// Returns the target's host name for a `tracing` event. The guest chose the name, so any
    /// secret's real value in it is replaced.
    pub fn redacted_host(&self, target: &Target) -> String {
        self.redact(target.host.as_str())
    }

    /// Replaces `text` in every later record.
    pub fn keep_out(&self, text: &str) {
        lock(&self.kept_out).push(text.into());
    }

    fn redact(&self, text: &str) -> String {
        let text = self.redactions.apply_to_text(text);
        let kept_out = lock(&self.kept_out);
        kept_out
            .iter()
            .fold(text, |text, it| text.replace(it, "***"))
    }

    /// Does the work of `record`. `status` is a refusal's HTTP status, which goes only to the debug
    /// log.
    fn record_with_status(&self, record: Record, status: Option<StatusCode>) {
        let record = sanitize(record, |text| self.redact(text));
        // `append` logs its own failure. Subscribers still get the record, which is how the user
        // learns that the audit log has failed.
        let _ = lock(&self.file).append(&record);
        log_event(&record, status);
        self.publish(record);
    }

    /// Adds a record to the alarms, and sends it to the subscribers.
    fn publish(&self, record: Record) {
        lock(&self.alarms).add(&record);
        // Sending fails only if there is no subscriber.
        let _ = self.subscribers.send(record);
    }
}

/// Sets a record's time, and redacts and truncates its text. The guest may have got a secret's real
/// value without the proxy, and the log must not hold the value even then.
fn sanitize(mut record: Record, redact: impl Fn(&str) -> String) -> Record {
    record.time = Timestamp::now();
    let fields = [
        &mut record.host,
        &mut record.method,
        &mut record.path,
        &mut record.reason,
        &mut record.hint,
    ];
    for text in fields.into_iter().flatten() {
        *text = redact(text);
        text.truncate(text.floor_char_boundary(MAX_FIELD_BYTES));
    }
    record
}

/// Emits a `tracing` event with the safe fields of a sanitized record. The path, the reason, the
/// hint and the rule are left out, since each can quote a request.
fn log_event(record: &Record, status: Option<StatusCode>) {
    // A name that does not parse could be any text, such as a URL with a password.
    let host = || {
        record
            .host
            .as_deref()
            .filter(|host| host.parse::<HostName>().is_ok())
    };
    let port = record.port;
    let method = record.method.as_deref().map(loggable_method);
    let status = status.map(|status| status.as_u16());
    let secrets = &record.secrets;

    match (record.kind, record.decision) {
        (Kind::Leak, decision) => {
            warn!(
                host = host(),
                port,
                method,
                ?decision,
                ?secrets,
                "the guest leaked a placeholder or decoy"
            );
        }
        (Kind::Request, Decision::Allow) => {
            trace!(host = host(), port, method, ?secrets, "allowed a request");
        }
        (Kind::Close, _) => {
            trace!(
                host = host(),
                port,
                sent = record.sent,
                received = record.received,
                "closed a connection to a server"
            );
        }
        (Kind::Rule, _) => debug!("changed the allow rules"),
        (Kind::Error, _) => debug!(
            host = host(),
            port, method, status, "allowed traffic failed"
        ),
        (kind, decision) => {
            debug!(
                host = host(),
                port,
                method,
                status,
                ?kind,
                ?decision,
                no_rule = record.no_rule,
                "decided on traffic"
            );
        }
    }
}

impl Appender {
    /// Opens or creates the file, with access for its owner only, and ends a partial last line.
    fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)?;
        let mut len = file.metadata()?.len();

        // A crash can leave half a line. End that line, so that the next record starts its own.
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

    /// Writes `record` as one line. Fails if the write fails, or if the line would exceed the size
    /// limit. After one line has not fitted, every later call fails too.
    fn append(&mut self, record: &Record) -> Result<(), Refusal> {
        let unwritable =
            |error| Refusal::over_limit(format!("the audit log cannot be written: {error}"));
        let mut line =
            serde_json::to_vec(record).map_err(|error| unwritable(io::Error::from(error)))?;
        line.push(b'\n');

        let len = self.len + line.len() as u64;
        if !self.full && len > self.limit {
            warn!(
                limit = self.limit,
                "the audit log is full, so all traffic is refused"
            );
            self.full = true;
        }
        if self.full {
            let reason = format!(
                "the audit log has reached its limit of {} bytes",
                self.limit
            );
            return Err(Refusal::over_limit(reason).hint("start a new sandbox"));
        }

        if let Err(error) = self.file.write_all(&line) {
            warn!(kind = ?error.kind(), "cannot write to the audit log");
            // A full disk may have taken part of the line.
            if let Err(error) = self.file.set_len(self.len) {
                warn!(kind = ?error.kind(), "cannot remove a partial audit record");
            }
            return Err(unwritable(error));
        }
        self.len = len;
        Ok(())
    }
}

/// Returns an iterator over a log's records. A damaged line yields an error, and reading continues
/// after it. An incomplete last line is left out. An I/O error is the last item.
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
    fn partial_line_loses_no_record() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("audit");
        std::fs::write(&path, r#"{"time":"20"#).unwrap();
        assert_eq!(read(&path).unwrap().count(), 0);

        AuditLog::open(&path, 1000, Arc::default())
            .unwrap()
            .record_or_refuse(record("/after"))
            .unwrap();
        let records: Vec<_> = read(&path).unwrap().collect();
        assert!(matches!(
            records[0],
            Err(Error::AuditRecord { line: 1, .. })
        ));
        assert_eq!(records[1].as_ref().unwrap().path.as_deref(), Some("/after"));
    }

    #[test]
    fn full_log_refuses_short_records() {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog::open(&dir.path().join("audit"), 500, Arc::default()).unwrap();
        assert!(log.record_or_refuse(record(&"/long".repeat(100))).is_err());
        assert!(log.record_or_refuse(record("/")).is_err());
    }

    #[test]
    fn full_disk_refuses() {
        let log = AuditLog::open(Path::new("/dev/full"), 1000, Arc::default()).unwrap();
        let refusal = log.record_or_refuse(record("/")).unwrap_err();
        assert!(refusal.reason.contains("cannot be written"), "{refusal}");
    }

    #[test]
    fn truncates_at_char_boundary() {
        let path = sanitize(record(&format!("/{}", "é".repeat(2000))), str::to_owned)
            .path
            .unwrap();
        assert_eq!(path.len(), MAX_FIELD_BYTES - 1);
    }
}
