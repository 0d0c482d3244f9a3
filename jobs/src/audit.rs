//! Copies a sandbox's audit log to a file that outlives the sandbox, and interprets its records.
//!
//! The audit log has one line of JSON for each decision of the proxy about the guest's traffic.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use belljar_sandbox::egress::audit::{self, Decision, Kind, Record};
use belljar_sandbox::{Error, Result, StoredSandbox};
use tracing::debug;

use crate::event::Blocked;

/// A copy of an audit log that is still growing.
///
/// The copy's length is the read position in the log, so another process can continue the copy.
pub(crate) struct AuditCopy {
    source: PathBuf,
    target: PathBuf,
}

impl AuditCopy {
    pub fn new(sandbox: &StoredSandbox, target: &Path) -> Self {
        Self {
            source: sandbox.audit_log(),
            target: target.into(),
        }
    }

    /// Appends the log's new records to the copy, and calls `on_record` with each. Creates the copy
    /// if needed. A line that cannot be parsed is copied, but is not passed to `on_record`.
    pub fn update(&self, on_record: impl FnMut(&Record)) -> Result<()> {
        self.copy_new_lines(on_record)
            .map_err(Error::file("copy the audit log to", &self.target))
    }

    fn copy_new_lines(&self, mut on_record: impl FnMut(&Record)) -> io::Result<()> {
        let target = File::options()
            .create(true)
            .append(true)
            .open(&self.target)?;
        let mut source = BufReader::new(File::open(&self.source)?);
        source.seek(SeekFrom::Start(target.metadata()?.len()))?;

        let mut target = BufWriter::new(target);
        let mut line = Vec::new();
        // A line without a newline is still being written, and is left for the next update.
        while source.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            target.write_all(&line)?;
            match serde_json::from_slice(&line) {
                Ok(record) => on_record(&record),
                // The parser's message could quote the record.
                Err(_) => debug!("copied an audit record that cannot be parsed"),
            }
            line.clear();
        }
        target.flush()
    }
}

/// Describes `record` in escaped text, if it is a denial or a leak. A leak is a guest's attempt to
/// send a fake credential to a host that must not get it.
pub(crate) fn as_blocked(record: &Record) -> Option<Blocked> {
    let reason = audit::printable(record.reason.as_deref().unwrap_or("no reason recorded"));
    let reason = match (record.kind, record.decision) {
        (Kind::Leak, _) => format!("leak: {reason} was sent there"),
        (_, Decision::Deny) => reason,
        _ => return None,
    };
    Some(Blocked {
        destination: record.place(),
        reason,
        missing_rule: missing_rule(record),
    })
}

/// Returns the entry for `[network] allow` that would permit `record`, if no rule matched it. The
/// entry names a port only if that is not the usual one for HTTP or HTTPS.
fn missing_rule(record: &Record) -> Option<String> {
    if !record.no_rule {
        return None;
    }
    let host = record.host.as_ref()?;
    Some(match record.port {
        None | Some(80 | 443) => audit::printable(host),
        Some(_) => record.place(),
    })
}
