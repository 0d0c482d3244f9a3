//! `belljar audit`: prints a sandbox's audit log, which has a record of each decision of the proxy.
//!
//! A *leak* is a guest's attempt to send a fake credential to a host that must not get it.

use anyhow::Result;
use belljar::egress::audit::{self, Decision, Kind, Record, Summary, printable};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;
use indicatif::HumanBytes;
use jiff::tz::TimeZone;

use crate::output;

#[derive(Args)]
pub struct Audit {
    /// The sandbox's name
    name: Name,
    /// Print each record as a line of JSON
    #[arg(long)]
    json: bool,
    /// Print only the totals for each host
    #[arg(long)]
    totals: bool,
}

impl Audit {
    /// Prints the records and then the totals for each host. `--totals` prints only the totals, and
    /// `--json` alone only the records. A damaged line is reported and skipped.
    pub fn run(self, dirs: &Dirs) -> Result<()> {
        let records = audit::read(&StoredSandbox::open(dirs, &self.name)?.audit_log())?;
        if !self.json && !self.totals {
            output::line(columns("TIME", "DECISION", "KIND", "HOST", "DETAIL"))?;
        }
        let mut summary = Summary::default();
        for record in records {
            let record = match record {
                Err(damaged @ belljar::egress::Error::AuditRecord { .. }) => {
                    // One damaged line must not hide the rest of the log.
                    output::message(&damaged.to_string());
                    continue;
                }
                record => record?,
            };
            summary.add(&record);
            if !self.totals {
                print_record(&record, self.json)?;
            }
        }

        if self.json {
            if self.totals {
                output::json(&summary)?;
            }
            return Ok(());
        }
        if !self.totals {
            output::line("")?;
        }
        print_totals(&summary)
    }
}

/// Prints `record` as a line of JSON or of the table. The table omits the end of a connection.
fn print_record(record: &Record, json: bool) -> Result<()> {
    if json {
        output::json_line(record)?;
    } else if let Some(row) = format_row(record) {
        output::line(row)?;
    }
    Ok(())
}

fn print_totals(summary: &Summary) -> Result<()> {
    let rows = summary.hosts().map(|(host, totals)| {
        [
            host.to_owned(),
            totals.allowed.to_string(),
            totals.denied.to_string(),
            totals.leaks.to_string(),
            HumanBytes(totals.sent).to_string(),
            HumanBytes(totals.received).to_string(),
        ]
    });
    output::table(
        ["HOST", "ALLOWED", "DENIED", "LEAKS", "SENT", "RECEIVED"],
        rows,
    )
}

/// Formats `record` as a line of the table. Returns `None` for the end of a connection, whose byte
/// counts appear only in the totals.
pub fn format_row(record: &Record) -> Option<String> {
    if record.kind == Kind::Close {
        return None;
    }
    let time = record.time.to_zoned(TimeZone::system());
    let time = time.strftime("%m-%d %H:%M:%S").to_string();
    let decision = format!("{:?}", record.decision).to_lowercase();
    let kind = format!("{:?}", record.kind).to_lowercase();
    let host = if record.kind == Kind::Rule {
        String::new()
    } else {
        record.place()
    };
    Some(columns(&time, &decision, &kind, &host, &detail(record)))
}

/// Returns the DETAIL column: the request, the secrets that it used, and why it was allowed or
/// denied.
fn detail(record: &Record) -> String {
    let mut parts: Vec<String> = record.method.iter().chain(&record.path).cloned().collect();
    if record.kind != Kind::Leak {
        parts.extend(record.secrets.iter().map(|name| format!("with {name}")));
    }
    if let Some(reason) = record.reason.as_deref().or(record.rule.as_deref()) {
        parts.push(format!("[{reason}]"));
    } else if record.no_rule && record.decision == Decision::Allow {
        parts.push("[no rule]".into());
    }
    printable(&parts.join(" "))
}

/// Pads the cells to fixed widths, so that each line can be printed as soon as it is read.
fn columns(time: &str, decision: &str, kind: &str, host: &str, detail: &str) -> String {
    format!("{time:14}  {decision:8}  {kind:7}  {host:32}  {detail}")
}
