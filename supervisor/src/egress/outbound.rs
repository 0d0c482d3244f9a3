//! Gives a guest's outbound connections and DNS queries to the proxy, and its answers to the guest.

use std::net::IpAddr;

use belljar_policy::{HostPattern, Hosts, Policy};
use belljar_protocol::{CONNECTED, Network, WEB_PORTS};
use belljar_proxy::{Lookup, OpenConnection, Proxy};
use tokio::io::AsyncWriteExt;
use tracing::debug;

use crate::guest::{Outbound, Stream};

/// Serves one connection or query until it ends.
pub(super) async fn serve(proxy: Proxy, request: Outbound, mut stream: Stream) {
    match request {
        Outbound::Connection { host, port } if WEB_PORTS.contains(&port) => {
            proxy.serve(&host, port, stream).await;
        }
        Outbound::Connection { host, port } => {
            confirm_and_serve(proxy.open(&host, port).await, stream).await;
        }
        Outbound::Lookup { name, record_type } => {
            let reply = match proxy.look_up(&name, record_type).await {
                Lookup::Reply(reply) => reply,
                Lookup::NotAsked => Vec::new(),
                Lookup::Failed => return,
            };
            // A reply fits in the socket's buffer, so a guest that does not read holds no task.
            if let Err(error) = stream.write_all(&reply).await.and(stream.shutdown().await) {
                debug!(%error, "cannot answer a DNS query");
            }
        }
    }
}

/// Lets the guest's `connect` succeed, and serves `connection`. Without one, closes `stream`, which
/// refuses the `connect`.
pub(super) async fn confirm_and_serve(connection: Option<OpenConnection>, mut stream: Stream) {
    let Some(connection) = connection else { return };
    match stream.write_all(&[CONNECTED]).await {
        Ok(()) => connection.serve(stream).await,
        Err(error) => debug!(%error, "cannot confirm a connection"),
    }
}

/// Returns the IPv4 addresses that the rules of `policy` mention, and that a guest may therefore
/// dial as such.
pub(super) fn literal_networks(policy: &Policy) -> Vec<Network> {
    let network_of = |pattern: &HostPattern| {
        let (address, prefix_length) = match &pattern.hosts {
            Hosts::Exact(host) => (host.ip()?, 32),
            Hosts::Range(range) => (range.network(), range.prefix_len()),
            Hosts::Subdomains(_) | Hosts::Any => return None,
        };
        let IpAddr::V4(address) = address else {
            return None;
        };
        Some(Network {
            address,
            prefix_length,
        })
    };
    let rules = policy.network.allow.iter().chain(&policy.network.deny);
    let of_secrets = policy.secrets.values().flat_map(|secret| &secret.hosts);
    let patterns = rules.map(|rule| &rule.value.host).chain(of_secrets);
    patterns.filter_map(network_of).collect()
}
