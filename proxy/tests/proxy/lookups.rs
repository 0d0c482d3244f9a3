//! DNS queries for records other than addresses, and what is dialled when a connection is opened.

use belljar_proxy::Lookup;
use belljar_proxy::audit::{Kind, Suggestion};

use crate::mock::{Mock, closed_port};
use crate::rig::{Rig, parse_policy};

const TXT: u16 = 16;
const RULES: &str = "network.allow = ['exact.test', 'db.test:5432', 'denied.test', 'api.test', \
                     '*.wild.test', { host = 'narrow.test', methods = ['GET'] }]
                     network.deny = ['denied.test', 'db.test:443']";

/// Returns the names that reached the resolver, of all that the guest asks for.
async fn resolved_names(rig: &Rig) -> String {
    for name in [
        "EXACT.test",
        "db.test",
        "narrow.test",
        "denied.test",
        "data.wild.test",
        "_data._tcp.exact.test",
        "api.test",
        "not a name",
    ] {
        rig.proxy.look_up(name, TXT).await;
    }
    // The type could carry data too.
    assert_eq!(
        rig.proxy.look_up("exact.test", 4242).await,
        Lookup::NotAsked
    );
    rig.resolver.lookups.lock().unwrap().join(" ")
}

/// `api.test` has a fixed address, and so is never looked up.
#[tokio::test]
async fn only_exact_names_are_resolved() {
    let exact = "exact.test db.test narrow.test";
    for mode in ["enforce", "learn", "ask"] {
        let rig = Rig::new(&format!("network.mode = '{mode}'\n{RULES}"), 1).await;
        assert_eq!(resolved_names(&rig).await, exact, "{mode}");
    }
    let policy = format!("network.mode = 'permissive'\n{RULES}");
    let rig = Rig::new(&policy, 1).await;
    let all = format!("{exact} data.wild.test _data._tcp.exact.test");
    assert_eq!(resolved_names(&rig).await, all);

    let mut suggestion = Suggestion::new(&parse_policy(&policy));
    for record in rig.records() {
        suggestion.add(&record);
    }
    let rig = Rig::new(&suggestion.to_string(), 1).await;
    assert_eq!(resolved_names(&rig).await, all, "{suggestion}");
}

/// Without an audit record, nothing is resolved or dialled.
#[tokio::test]
async fn full_audit_log_stops_lookups_and_dials() {
    let mock = Mock::ok();
    let policy = "network.allow = ['exact.test', 'api.test:5432']";
    let rig = Rig::with(policy, mock.port, |config| {
        config.limits.audit_bytes = 1;
        config.host_ports = vec![mock.port];
    })
    .await;
    assert_eq!(rig.proxy.look_up("exact.test", TXT).await, Lookup::Failed);
    assert!(rig.resolver.lookups.lock().unwrap().is_empty());
    assert!(rig.proxy.open_host_port(mock.port).await.is_none());
    assert_eq!(rig.raw("api.test", 5432, "\0").await, "");
    assert_eq!(mock.connections(), 0);
}

/// A connection is not opened if its server is down or its name does not resolve. One that waits
/// for a request or for the user is opened without a dial.
#[tokio::test]
async fn unreachable_raw_port_is_not_opened() {
    let (_socket, port) = closed_port();
    let policy = "network = { mode = 'ask', allow = ['api.test:*', 'unknown.test:5432'] }";
    let rig = Rig::new(policy, port).await;
    for (host, port, is_opened) in [
        ("api.test", 5432, false),
        ("unknown.test", 5432, false),
        ("api.test", 443, true),
        ("other.test", 5432, true),
    ] {
        let opened = rig.proxy.open(host, port).await;
        assert_eq!(opened.is_some(), is_opened, "{host}:{port}");
    }
    let kinds: Vec<_> = rig.records().iter().map(|record| record.kind).collect();
    assert_eq!(kinds, [Kind::Connect, Kind::Error].repeat(2));
}
