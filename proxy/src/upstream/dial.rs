//! Opens connections to servers. A name is resolved once, and the addresses that were checked are
//! the ones that are dialled, so DNS rebinding cannot bypass the check.
//!
//! "The host's proxy" is an HTTP proxy that the user's computer is itself configured to use, such
//! as a company's.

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
use tracing::{Instrument, debug};

use super::address::{AddressClass, classify, embedded_ipv4};
use super::counters::ByteCounters;
use super::host_proxy::{self, HostProxies};
use super::trust::TrustStore;
use crate::access::AccessControl;
use crate::audit::AuditLog;
use crate::config::{AddHost, Config, Limits};
use crate::error::full_message;
use crate::refusal::Refusal;
use crate::resolver::Resolver;
use crate::stream::BoxStream;
use crate::target::{AddressScope, HTTP_PORT, HTTPS_PORT, Target};

/// The delay before the next address is tried in parallel (RFC 8305, section 5).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// The number of a name's addresses that are tried, at most.
const MAX_ADDRESSES: usize = 8;

/// Opens all of one sandbox's connections to servers. It checks addresses, and its callers check
/// names.
pub(crate) struct Dialer {
    sandbox: String,
    log: Arc<AuditLog>,
    access: Arc<AccessControl>,
    /// The `--add-host` entries.
    fixed: HashMap<HostName, AddHost>,
    resolver: Arc<dyn Resolver>,
    host_proxies: HostProxies,
    trust_store: TrustStore,
    counters: Arc<ByteCounters>,
    /// Has a permit for each further connection to a server that may be opened.
    slots: Arc<Semaphore>,
    pub(super) limits: Limits,
}

impl Dialer {
    pub fn new(config: &Config, access: Arc<AccessControl>, log: Arc<AuditLog>) -> Self {
        let fixed = config
            .add_hosts
            .iter()
            .map(|entry| (entry.name.clone(), entry.clone()));
        Self {
            sandbox: config.sandbox.clone(),
            access,
            fixed: fixed.collect(),
            resolver: Arc::clone(&config.resolver),
            host_proxies: HostProxies::new(&config.env),
            trust_store: TrustStore::new(&config.env),
            counters: ByteCounters::new(Arc::clone(&log)),
            log,
            slots: Arc::new(Semaphore::new(config.limits.connections)),
            limits: config.limits,
        }
    }

    /// Records the byte counts of the connections that are still open.
    pub fn record_open_connections(&self) {
        self.counters.record_open_connections();
    }

    /// Resolves `target`, and connects to an address that `scope` and the deny rules permit. An
    /// `--add-host` address is checked only against the deny rules. This does not use the host's
    /// proxy, just as a database client on the host would not.
    pub async fn connect_direct(
        &self,
        target: &Target,
        scope: AddressScope,
    ) -> Result<BoxStream, Refusal> {
        self.with_timeout("connecting", async {
            let addresses = match self.fixed.get(&target.host) {
                Some(fixed) => match self.address_denial(fixed.ip, target.port) {
                    Some(refusal) => return Err(refusal),
                    None => vec![SocketAddr::new(fixed.ip, fixed.port.unwrap_or(target.port))],
                },
                None => self.allowed_addresses(target, &self.lookup(target).await?, scope)?,
            };
            self.connect_to(target, addresses).await
        })
        .await
    }

    /// Connects to the port of `target` on the host's IPv4 or IPv6 loopback. No rule is checked.
    pub async fn connect_loopback(&self, target: &Target) -> Result<BoxStream, Refusal> {
        let addresses = [
            IpAddr::from(Ipv4Addr::LOCALHOST),
            Ipv6Addr::LOCALHOST.into(),
        ];
        let addresses = addresses.map(|ip| SocketAddr::new(ip, target.port));
        self.with_timeout("connecting", self.connect_to(target, addresses.into()))
            .await
    }

    /// Returns the reply of the host's name server to a query for the records of `name`. Returns
    /// `None` for an `--add-host` name, which is never looked up.
    pub async fn look_up_records(
        &self,
        name: &HostName,
        record_type: u16,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        if self.fixed.contains_key(name) {
            return Ok(None);
        }
        self.with_timeout("the DNS query", async {
            let reply = self.resolver.query(name, record_type).await;
            reply.map(Some).map_err(|error| {
                Refusal::bad_gateway(format!("the host's name server did not answer: {error}"))
            })
        })
        .await
    }

    /// Opens the connection that will carry TLS, through the host's proxy if there is one. The
    /// handshake is left to the caller.
    pub async fn connect_for_tls(
        &self,
        target: &Target,
        scope: AddressScope,
    ) -> Result<BoxStream, Refusal> {
        let Some(proxy) = self.host_proxy_for("https", target) else {
            return self.connect_direct(target, scope).await;
        };
        let stream = self.connect_to_host_proxy(&proxy, target, scope).await?;
        self.with_timeout("the host's proxy", async {
            host_proxy::tunnel(stream, &proxy, target)
                .await
                .map_err(|error| {
                    Refusal::bad_gateway(format!(
                        "the host's proxy gave no tunnel: {}",
                        full_message(&*error)
                    ))
                })
        })
        .await
    }

    /// Connects, does the TLS handshake and verifies the server. `protocols` are offered by ALPN,
    /// and `wrap_transport` wraps the stream beneath TLS.
    pub(super) async fn connect_tls(
        &self,
        target: &Target,
        scope: AddressScope,
        protocols: &[&[u8]],
        wrap_transport: fn(BoxStream) -> BoxStream,
    ) -> Result<TlsStream<BoxStream>, Refusal> {
        let name = target
            .server_name()
            .map_err(|error| Refusal::bad_gateway(error.to_string()))?;
        let stream = wrap_transport(self.connect_for_tls(target, scope).await?);
        self.with_timeout(
            "the TLS handshake",
            self.trust_store.handshake(name, protocols, stream),
        )
        .await
    }

    /// Returns the host's proxy for `target`, if any. An `--add-host` address is always dialled
    /// directly.
    pub(super) fn host_proxy_for(&self, scheme: &str, target: &Target) -> Option<Intercept> {
        if self.fixed.contains_key(&target.host) {
            return None;
        }
        self.host_proxies.find(scheme, target)
    }

    /// Connects to the host's proxy on behalf of `target`, with TLS if the proxy's URL is `https`.
    /// Sends no request. Fails if `target` resolves to any address that the guest may not reach.
    pub(super) async fn connect_to_host_proxy(
        &self,
        proxy: &Intercept,
        target: &Target,
        scope: AddressScope,
    ) -> Result<BoxStream, Refusal> {
        let failed = |cause: &dyn std::fmt::Display| {
            Refusal::bad_gateway(format!("the host's proxy {}: {cause}", proxy.uri()))
        };
        self.with_timeout("connecting to the host's proxy", async {
            // Behind a proxy, outside names often do not resolve, so a failed lookup is not an
            // error. If the name does resolve, every address must be allowed, because the host's
            // proxy picks one itself.
            for ip in self.lookup(target).await.unwrap_or_default() {
                self.allowed_addresses(target, &[ip], scope)?;
            }

            let (encrypted, default_port) = match proxy.uri().scheme_str() {
                Some("http") => (false, HTTP_PORT),
                Some("https") => (true, HTTPS_PORT),
                _ => return Err(failed(&"only http and https proxies are supported")),
            };
            let host = proxy
                .uri()
                .host()
                .unwrap_or_default()
                .trim_matches(['[', ']']);
            let found =
                tokio::net::lookup_host((host, proxy.uri().port_u16().unwrap_or(default_port)));
            let addresses = found.await.map_err(|error| failed(&error))?.collect();
            let stream = self
                .connect_to(target, addresses)
                .await
                .map_err(|error| failed(&error))?;
            if !encrypted {
                return Ok(stream);
            }

            let name = ServerName::try_from(host.to_owned()).map_err(|error| failed(&error))?;
            let stream = self.trust_store.handshake(name, &[], stream).await;
            Ok(Box::new(stream.map_err(|error| failed(&error))?) as BoxStream)
        })
        .await
    }

    /// Returns the unchecked addresses of `target`. An IP address is returned without a lookup.
    async fn lookup(&self, target: &Target) -> Result<Vec<IpAddr>, Refusal> {
        match target.host.ip() {
            Some(ip) => Ok(vec![ip]),
            None => self.resolver.lookup(&target.host).await.map_err(|error| {
                debug!(
                    host = self.log.redacted_host(target),
                    kind = ?error.kind(),
                    "cannot resolve a name"
                );
                Refusal::bad_gateway(format!("the host cannot resolve the name: {error}"))
            }),
        }
    }

    /// Returns the addresses in `found` that the guest may reach. If there is none, fails with the
    /// reason for the last one.
    fn allowed_addresses(
        &self,
        target: &Target,
        found: &[IpAddr],
        scope: AddressScope,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let own = self.resolver.own_addresses().map_err(|error| {
            Refusal::bad_gateway(format!(
                "the host's own addresses cannot be listed: {error}"
            ))
        })?;

        let mut allowed = Vec::new();
        let mut refusal = Refusal::bad_gateway("the name has no address");
        for &ip in found {
            if let Some(denial) = self.address_denial(ip, target.port) {
                refusal = denial;
                continue;
            }
            match classify(ip, &own) {
                AddressClass::Forbidden(what) => {
                    debug!(
                        host = self.log.redacted_host(target),
                        class = what,
                        "skipping a forbidden address"
                    );
                    refusal = Refusal::forbidden(format!("it leads to {ip}, {what}"));
                    if target.host.ip().is_none() {
                        refusal = refusal.hint(format!("run with --add-host {}:{ip}", target.host));
                    }
                }
                AddressClass::Private if scope == AddressScope::Public => {
                    let reason = format!(
                        "it leads to the private address {ip}, and no rule names it exactly"
                    );
                    refusal = Refusal::no_rule(reason, &self.sandbox, target);
                }
                AddressClass::Private | AddressClass::Public => {
                    allowed.push(SocketAddr::new(ip, target.port))
                }
            }
        }

        if allowed.is_empty() {
            Err(refusal)
        } else {
            Ok(allowed)
        }
    }

    /// Returns a refusal if a deny rule covers `ip`, or the IPv4 address inside it.
    fn address_denial(&self, ip: IpAddr, port: u16) -> Option<Refusal> {
        let mut forms = [ip, embedded_ipv4(ip)].into_iter();
        let rule = forms.find_map(|ip| self.access.denies_address(ip, port))?;
        let refusal = Refusal::denied(&rule);
        Some(Refusal {
            reason: format!("it leads to {ip}: {refusal}"),
            ..refusal
        })
    }

    /// Connects to one of `addresses`, without checking them, and counts the connection's bytes for
    /// the audit log. Fails at once if too many connections to servers are open.
    async fn connect_to(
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
        let stream = connect_first(addresses).await.map_err(|error| {
            debug!(
                host = self.log.redacted_host(target),
                port = target.port,
                kind = ?error.kind(),
                "cannot connect"
            );
            Refusal::bad_gateway(format!("cannot connect: {error}"))
        })?;
        Ok(Box::new(self.counters.attach(target, stream, slot)))
    }

    /// Runs `step` with the connect timeout. `what` names the step in the refusal.
    async fn with_timeout<T>(
        &self,
        what: &'static str,
        step: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let limit = self.limits.connect;
        // The box keeps the step's state out of the connection's future, which lives much longer.
        let outcome = tokio::time::timeout(limit, Box::pin(step)).await;
        match outcome {
            Ok(result) => result,
            Err(_) => {
                debug!(step = what, ?limit, "a connection to a server timed out");
                Err(Refusal::timed_out(format!(
                    "{what} took more than {limit:?}"
                )))
            }
        }
    }
}

/// Tries the addresses in order, with overlapping attempts, and returns the first connection that
/// succeeds (Happy Eyeballs). If all of the first [`MAX_ADDRESSES`] fail, returns the last error.
async fn connect_first(mut addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    // All of IPv4 or IPv6 may be unreachable, so the other family is tried second.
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
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect(address).in_current_span());
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
                Some(Err(error)) => {
                    let untried = waiting.len();
                    debug!(kind = ?error.kind(), untried, "one address did not connect");
                    failure = error;
                }
                None => return Err(failure),
            },
            () = tokio::time::sleep(CONNECTION_ATTEMPT_DELAY), if waiting.len() > 0 => {}
        }
    }
}
