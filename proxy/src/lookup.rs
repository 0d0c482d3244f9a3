//! Answers a guest's DNS queries for records other than addresses, such as SRV and TXT.
//!
//! A query reaches the name servers of its name's owner, so any part of it that the guest can
//! choose is a way out. The name must therefore be one that a rule names exactly, the type comes
//! from a short list, and the host builds the query itself.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use belljar_policy::HostName;

use crate::audit::{Decision, Kind, Record};
use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::target::Target;

const DNS_PORT: u16 = 53;
const RECORD_TYPES: [(u16, &str); 10] = [
    (2, "NS"),
    (5, "CNAME"),
    (6, "SOA"),
    (12, "PTR"),
    (15, "MX"),
    (16, "TXT"),
    (33, "SRV"),
    (35, "NAPTR"),
    (43, "DS"),
    (257, "CAA"),
];

/// apt and gRPC try these names for every server, and go on without an answer. Refusing one is not
/// worth a record.
const ROUTINE_PROBES: [&str; 4] = [
    "_http._tcp.",
    "_https._tcp.",
    "_grpclb._tcp.",
    "_grpc_config.",
];

/// The result of a guest's DNS query.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    /// The reply of the host's name server, as a DNS message.
    Reply(Vec<u8>),
    /// No name server was asked, so the guest is to see no records.
    NotAsked,
    /// The query is allowed, but got no reply.
    Failed,
}

/// Checks and records a query, and then asks the host's name server.
pub(crate) async fn look_up(shared: &Shared, name: &str, record_type: u16) -> Lookup {
    let known = RECORD_TYPES.iter().find(|known| known.0 == record_type);
    let attempt = Record {
        host: Some(name.to_owned()),
        method: known.map(|known| known.1.to_owned()),
        ..Record::new(Kind::Lookup, Decision::Allow)
    };
    let scan_for_leaks = |host: &HostName, decision| {
        let target = Target {
            host: host.clone(),
            port: DNS_PORT,
        };
        let scanner = shared.secret_store.leak_scanner(&target, attempt.clone());
        scanner.with_decision(decision);
    };
    let ask = async {
        let _slot = shared.acquire_slot()?;
        let host: HostName = name
            .parse()
            .map_err(|error| Refusal::forbidden(format!("{error}")))?;
        let (_, type_name) = known.ok_or_else(|| {
            Refusal::forbidden(format!(
                "DNS records of type {record_type} are not looked up"
            ))
        })?;
        let permission = match shared.access.check_lookup(&host, type_name) {
            Ok(permission) => permission,
            Err(_) if ROUTINE_PROBES.iter().any(|probe| name.starts_with(probe)) => {
                return Ok(Lookup::NotAsked);
            }
            Err(refusal) => {
                scan_for_leaks(&host, Decision::Deny);
                return Err(refusal);
            }
        };
        let allowed = permission.annotate(attempt.clone());
        shared.log.record_or_refuse(allowed)?;
        scan_for_leaks(&host, Decision::Allow);
        let reply = shared.dialer.look_up_records(&host, record_type).await?;
        Ok(reply.map_or(Lookup::NotAsked, Lookup::Reply))
    };
    ask.await.unwrap_or_else(|refusal: Refusal| {
        shared.log.record_refusal(attempt.clone(), &refusal);
        if refusal.status == hyper::StatusCode::FORBIDDEN {
            Lookup::NotAsked
        } else {
            Lookup::Failed
        }
    })
}
