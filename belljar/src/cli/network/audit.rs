//! `belljar audit`.

use anyhow::Result;
use belljar::egress::audit::{self, Decision, Kind, Record, Summary, printable};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;
use indicatif::HumanBytes;
use jiff::tz::TimeZone;

use crate::output;

#[derive(Args)]
pub struct Audit {
    name: Name,
    /// Print each record as a line of JSON
    #[arg(long)]
    json: bool,
    /// Print only the totals by host
    #[arg(long)]
    totals: bool,
}

impl Audit {
    pub fn run(self, dirs: &Dirs) -> Result<()> {
        let records = audit::read(&StoredSandbox::open(dirs, &self.name)?.audit_log())?;
        if !self.json && !self.totals {
            output::line(columns("TIME", "DECISION", "KIND", "HOST", "DETAIL"))?;
        }
        let mut summary = Summary::default();
        for record in records {
            let record = match record {
                Err(damaged @ belljar::egress::Error::AuditRecord { .. }) => {
                    output::say(&damaged.to_string());
                    continue;
                }
                record => record?,
            };
            summary.add(&record);
            match (self.totals, self.json) {
                (true, _) => {}
                (false, true) => output::json_line(&record)?,
                (false, false) => row(&record).map_or(Ok(()), output::line)?,
            }
        }
        match (self.totals, self.json) {
            (true, true) => output::json(&summary),
            (true, false) => totals(&summary),
            (false, true) => Ok(()),
            (false, false) => output::line("").and_then(|()| totals(&summary)),
        }
    }
}

fn totals(summary: &Summary) -> Result<()> {
    let rows = summary.hosts().map(|(host, totals)| {
        let [allowed, denied, leaks] =
            [totals.allowed, totals.denied, totals.leaks].map(|count| count.to_string());
        let [sent, received] =
            [totals.sent, totals.received].map(|bytes| HumanBytes(bytes).to_string());
        [host.to_owned(), allowed, denied, leaks, sent, received]
    });
    output::table(
        ["HOST", "ALLOWED", "DENIED", "LEAKS", "SENT", "RECEIVED"],
        rows,
    )
}

/// A record as a line of the table. Bytes are shown only in the totals.
pub fn row(record: &Record) -> Option<String> {
    if record.kind == Kind::Close {
        return None;
    }
    let request = record.method.iter().chain(&record.path).cloned();
    let secrets = record
        .secrets
        .iter()
        .filter(|_| record.kind != Kind::Leak)
        .map(|name| format!("with {name}"));
    let unruled = (record.no_rule && record.decision == Decision::Allow).then_some("no rule");
    let why = record
        .reason
        .as_deref()
        .or(record.rule.as_deref())
        .or(unruled);
    let detail: Vec<_> = request
        .chain(secrets)
        .chain(why.map(|why| format!("[{why}]")))
        .collect();
    let time = record
        .time
        .to_zoned(TimeZone::system())
        .strftime("%m-%d %H:%M:%S")
        .to_string();
    let [decision, kind] = [
        format!("{:?}", record.decision),
        format!("{:?}", record.kind),
    ]
    .map(|name| name.to_lowercase());
    let place = if record.kind == Kind::Rule {
        String::new()
    } else {
        record.place()
    };
    Some(columns(
        &time,
        &decision,
        &kind,
        &place,
        &printable(&detail.join(" ")),
    ))
}

/// The widths are fixed, so that a log of any length is printed as it is read.
fn columns(time: &str, decision: &str, kind: &str, host: &str, detail: &str) -> String {
    format!("{time:14}  {decision:8}  {kind:7}  {host:32}  {detail}")
}
