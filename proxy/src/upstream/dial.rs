//! Resolves once, checks the addresses, and dials those same addresses.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use belljar_policy::HostName;
use hyper_util::client::proxy::matcher::Intercept;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_rustls::client::TlsStream;

use super::address::{Class, classify, unwrapped};
use super::meter::Meters;
use super::relay::{self, Relays};
use super::trust::Trust;
use crate::audit::Log;
use crate::config::{AddHost, Config, Limits};
use crate::error::chain;
use crate::gate::Gate;
use crate::refusal::Refusal;
use crate::resolver::Resolver;
use crate::stream::BoxStream;
use crate::target::{HTTP_PORT, HTTPS_PORT, Reach, Target};

/// How long one address has before the next is tried beside it (RFC 8305, section 5).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub(crate) struct Dialer {
    sandbox: String,
    gate: Arc<Gate>,
    fixed: HashMap<HostName, AddHost>,
    resolver: Arc<dyn Resolver>,
    relays: Relays,
    trust: Trust,
    meters: Arc<Meters>,
    slots: Arc<Semaphore>,
    pub(super) limits: Limits,
}

impl Dialer {
    pub fn new(config: &Config, gate: Arc<Gate>, log: Arc<Log>) -> Self {
        let fixed = config
            .add_hosts
            .iter()
            .map(|entry| (entry.name.clone(), entry.clone()));
        Self {
            sandbox: config.sandbox.clone(),
            gate,
            fixed: fixed.collect(),
            resolver: Arc::clone(&config.resolver),
            relays: Relays::new(&config.env),
            trust: Trust::new(&config.env),
            meters: Meters::new(log),
            slots: Arc::new(Semaphore::new(config.limits.connections)),
            limits: config.limits,
        }
    }

    /// Records the bytes of the connections that are still open.
    pub fn settle(&self) {
        self.meters.settle();
    }

    /// Connects without the host's proxy, as a database client on the host would.
    pub async fn direct(&self, target: &Target, reach: Reach) -> Result<BoxStream, Refusal> {
        self.in_time("connecting", async {
            let addresses = match self.fixed.get(&target.host) {
                Some(fixed) => match self.denial(fixed.ip, target.port) {
                    Some(refusal) => return Err(refusal),
                    None => vec![SocketAddr::new(fixed.ip, fixed.port.unwrap_or(target.port))],
                },
                None => self.checked(target, &self.lookup(target).await?, reach)?,
            };
            self.open(target, addresses).await
        })
        .await
    }

    /// Connects to the host's own loopback, of either family, on the port of `target`.
    pub async fn loopback(&self, target: &Target) -> Result<BoxStream, Refusal> {
        let addresses = [
            IpAddr::from(Ipv4Addr::LOCALHOST),
            Ipv6Addr::LOCALHOST.into(),
        ];
        let addresses = addresses.map(|ip| SocketAddr::new(ip, target.port));
        self.in_time("connecting", self.open(target, addresses.into()))
            .await
    }

    /// Connects for TLS, through the host's proxy if it has one.
    pub async fn for_tls(&self, target: &Target, reach: Reach) -> Result<BoxStream, Refusal> {
        let Some(relay) = self.relay("https", target) else {
            return self.direct(target, reach).await;
        };
        let stream = self.open_relay(&relay, target, reach).await?;
        self.in_time("the host's proxy", async {
            relay::tunnel(stream, &relay, target)
                .await
                .map_err(|error| {
                    Refusal::bad_gateway(format!(
                        "the host's proxy gave no tunnel: {}",
                        chain(&*error)
                    ))
                })
        })
        .await
    }

    /// Connects and verifies the server, offering `protocols` by ALPN. `adapt` goes beneath TLS.
    pub(super) async fn tls(
        &self,
        target: &Target,
        reach: Reach,
        protocols: &[&[u8]],
        adapt: fn(BoxStream) -> BoxStream,
    ) -> Result<TlsStream<BoxStream>, Refusal> {
        let name = target
            .server_name()
            .map_err(|error| Refusal::bad_gateway(error.to_string()))?;
        let stream = adapt(self.for_tls(target, reach).await?);
        self.in_time(
            "the TLS handshake",
            self.trust.handshake(name, protocols, stream),
        )
        .await
    }

    /// The host's proxy for `target`. An address that the user gave is always dialled directly.
    pub(super) fn relay(&self, scheme: &str, target: &Target) -> Option<Intercept> {
        self.relays
            .find(scheme, target)
            .filter(|_| !self.fixed.contains_key(&target.host))
    }

    /// Connects to the host's proxy on behalf of `target`.
    pub(super) async fn open_relay(
        &self,
        relay: &Intercept,
        target: &Target,
        reach: Reach,
    ) -> Result<BoxStream, Refusal> {
        let failed = |cause: &dyn std::fmt::Display| {
            Refusal::bad_gateway(format!("the host's proxy {}: {cause}", relay.uri()))
        };
        self.in_time("connecting to the host's proxy", async {
            // Behind a proxy, outside names often do not resolve. Those that do are checked,
            // and as the proxy picks an address for itself, each of them has to be open.
            for ip in self.lookup(target).await.unwrap_or_default() {
                self.checked(target, &[ip], reach)?;
            }
            let (encrypted, usual_port) = match relay.uri().scheme_str() {
                Some("http") => (false, HTTP_PORT),
                Some("https") => (true, HTTPS_PORT),
                _ => return Err(failed(&"only http and https proxies are supported")),
            };
            let host = relay
                .uri()
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']']);
            let found =
                tokio::net::lookup_host((host, relay.uri().port_u16().unwrap_or(usual_port)));
            let addresses = found.await.map_err(|error| failed(&error))?.collect();
            let stream = self
                .open(target, addresses)
                .await
                .map_err(|error| failed(&error))?;
            if !encrypted {
                return Ok(stream);
            }
            let name = ServerName::try_from(host.to_owned()).map_err(|error| failed(&error))?;
            let stream = self.trust.handshake(name, &[], stream).await;
            Ok(Box::new(stream.map_err(|error| failed(&error))?) as BoxStream)
        })
        .await
    }

    async fn lookup(&self, target: &Target) -> Result<Vec<IpAddr>, Refusal> {
        match target.host.ip() {
            Some(ip) => Ok(vec![ip]),
            None => self.resolver.lookup(&target.host).await.map_err(|error| {
                Refusal::bad_gateway(format!("the host cannot resolve the name: {error}"))
            }),
        }
    }

    /// Keeps the addresses that are open to the guest, and refuses if that leaves none.
    fn checked(
        &self,
        target: &Target,
        found: &[IpAddr],
        reach: Reach,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let own = self.resolver.own_addresses().map_err(|error| {
            Refusal::bad_gateway(format!(
                "the host's own addresses cannot be listed: {error}"
            ))
        })?;
        let mut open = Vec::new();
        let mut refusal = Refusal::bad_gateway("the name has no address");
        for &ip in found {
            if let Some(denial) = self.denial(ip, target.port) {
                refusal = denial;
                continue;
            }
            match classify(ip, &own) {
                Class::Closed(what) => {
                    refusal = Refusal::forbidden(format!("it leads to {ip}, {what}"));
                    if target.host.ip().is_none() {
                        refusal = refusal.hint(format!("run with --add-host {}:{ip}", target.host));
                    }
                }
                Class::Private if reach == Reach::Public => {
                    let reason = format!(
                        "it leads to the private address {ip}, and no rule names it exactly"
                    );
                    refusal = Refusal::no_rule(reason, &self.sandbox, target);
                }
                Class::Private | Class::Public => open.push(SocketAddr::new(ip, target.port)),
            }
        }
        if open.is_empty() {
            Err(refusal)
        } else {
            Ok(open)
        }
    }

    fn denial(&self, ip: IpAddr, port: u16) -> Option<Refusal> {
        let mut spellings = [ip, unwrapped(ip)].into_iter();
        let rule = spellings.find_map(|ip| self.gate.denies_address(ip, port))?;
        let refusal = Refusal::denied(&rule);
        Some(Refusal {
            reason: format!("it leads to {ip}: {refusal}"),
            ..refusal
        })
    }

    async fn open(
        &self,
        target: &Target,
        addresses: Vec<SocketAddr>,
    ) -> Result<BoxStream, Refusal> {
        let slot = Arc::clone(&self.slots).try_acquire_owned().map_err(|_| {
            Refusal::over_limit(format!(
                "{} connections to servers are open already",
                self.limits.connections
            ))
        })?;
        let stream = first_to_answer(addresses).await;
        let stream =
            stream.map_err(|error| Refusal::bad_gateway(format!("cannot connect: {error}")))?;
        Ok(Box::new(self.meters.attach(target, stream, slot)))
    }

    async fn in_time<T>(
        &self,
        what: &str,
        step: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let limit = self.limits.connect;
        // Boxed, so that a connection does not carry the state of its set-up for life.
        let outcome = tokio::time::timeout(limit, Box::pin(step)).await;
        outcome.map_err(|_| Refusal::timed_out(format!("{what} took more than {limit:?}")))?
    }
}

/// Tries the addresses in turn, without waiting long for one that is silent.
async fn first_to_answer(mut addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    // A whole family can be unreachable, so the other gets the second turn.
    let first_is_v4 = addresses.first().is_some_and(SocketAddr::is_ipv4);
    if let Some(other) = addresses
        .iter()
        .position(|address| address.is_ipv4() != first_is_v4)
    {
        addresses[1..=other].rotate_right(1);
    }
    let mut waiting = addresses.into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        attempts.extend(waiting.next().map(TcpStream::connect));
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}
