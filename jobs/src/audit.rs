//! Copies a sandbox's audit log to where it outlives the sandbox, and reads it on the way.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use belljar_sandbox::egress::audit::{self, Decision, Kind, Record};
use belljar_sandbox::{Error, Result, StoredSandbox};

/// A copy of an audit log. Its length says how far the log has been read, even to another process.
pub(crate) struct Trail {
    log: PathBuf,
    copy: PathBuf,
}

impl Trail {
    pub fn new(sandbox: &StoredSandbox, copy: &Path) -> Self {
        Self {
            log: sandbox.audit_log(),
            copy: copy.into(),
        }
    }

    /// Copies the records that are new, and shows each to `see`.
    pub fn advance(&self, mut see: impl FnMut(&Record)) -> Result<()> {
        let mut advance = || -> io::Result<()> {
            let copy = File::options().create(true).append(true).open(&self.copy)?;
            let mut log = BufReader::new(File::open(&self.log)?);
            log.seek(SeekFrom::Start(copy.metadata()?.len()))?;
            let (mut copy, mut line) = (BufWriter::new(copy), Vec::new());
            while log.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                copy.write_all(&line)?;
                if let Ok(record) = serde_json::from_slice(&line) {
                    see(&record);
                }
                line.clear();
            }
            copy.flush()
        };
        advance().map_err(Error::file("copy the audit log to", &self.copy))
    }
}

/// Why the proxy refused, in printable text, if `record` is a refusal.
pub(crate) fn refusal(record: &Record) -> Option<String> {
    let reason = audit::printable(record.reason.as_deref().unwrap_or("no reason recorded"));
    match (record.kind, record.decision) {
        (Kind::Leak, _) => Some(format!("leak: {reason} was sent there")),
        (_, Decision::Deny) => Some(reason),
        _ => None,
    }
}

/// The entry for `[network] allow` that would let `record` through, if it only lacked a rule.
pub(crate) fn missing_rule(record: &Record) -> Option<String> {
    let host = record.host.as_ref().filter(|_| record.no_rule)?;
    Some(match record.port {
        None | Some(80 | 443) => audit::printable(host),
        Some(_) => record.place(),
    })
}
