//! Serves one connection from the guest, in one of three ways.
//!
//! - On ports 80 and 443, and on any port of a host with a secret or a narrowed rule, the proxy
//!   terminates TLS and serves HTTP, so that it sees each request.
//! - If the policy tunnels the host, the proxy checks the TLS hello and forwards the encrypted
//!   bytes.
//! - On any other port, the proxy forwards raw bytes.
//!
//! A narrowed rule is one that is limited to methods, paths or git refs. In all three cases the
//! guest's bytes are scanned for leaks: placeholders (the guest's fake values for secrets) or decoy
//! credentials that are sent to the wrong host.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod hello;

use std::error::Error as _;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use belljar_policy::HostName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, trace};

use crate::access::Permission;
use crate::audit::{Decision, Kind, Record};
use crate::buffers::BufferSizes;
use crate::http::error_kind;
use crate::refusal::Refusal;
use crate::secrets::LeakScanner;
use crate::session::Session;
use crate::shared::Shared;
use crate::splice::splice;
use crate::stream::BoxStream;
use crate::target::Target;
use crate::upstream::Scheme;
use hello::Protocol;

/// The room for HTTP and TLS framing around one chunk of a body.
const FRAMING_BYTES: usize = 128;
/// The timeout for a client to start HTTP or TLS, on a port that allows nothing else.
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);
/// The same timeout on a refused port. It is short because the client may be waiting for the server
/// to speak first, in which case waiting only delays the close.
const REFUSED_HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection from the guest whose `connect` may succeed.
pub struct OpenConnection {
    route: Route,
    /// A connection to a host port has none, since no rule applies to it.
    revocation: Option<Revocation>,
    _slot: OwnedSemaphorePermit,
}

/// What a connection needs in order to notice that its allow rule has been removed.
struct Revocation {
    shared: Arc<Shared>,
    target: Target,
    /// How many rules had been removed before the connection was checked.
    earlier: usize,
}

enum Route {
    /// The server has been dialled, and gets the guest's bytes as they are.
    Raw(BoxStream, Box<LeakScanner>),
    /// What happens depends on the guest's bytes, or on the user's answer.
    Undecided(Box<Connection>),
}

impl OpenConnection {
    /// Serves the connection until it ends. `shutdown` on the stream must be a half-close.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self {
            route,
            revocation,
            _slot,
        } = self;
        let guest = Box::new(stream);
        let serve = async {
            match route {
                Route::Raw(server, scanner) => {
                    Box::pin(splice(guest, server, *scanner, None)).await
                }
                Route::Undecided(mut connection) => Box::pin(connection.serve(guest)).await,
            }
        };
        let Some(Revocation {
            shared,
            target,
            earlier,
        }) = revocation
        else {
            return serve.await;
        };
        tokio::select! {
            biased;
            () = shared.access.wait_for_revocation(&target, earlier) => {
                debug!(%target, "closing a connection whose rule was removed");
            }
            () = serve => {}
        }
    }
}

/// Opens a connection to `host` and `port`. Records a refusal and returns `None` if too many
/// connections are open, if `host` is not a valid name, or if a raw port's server cannot be reached.
pub(crate) async fn open(shared: &Arc<Shared>, host: &str, port: u16) -> Option<OpenConnection> {
    let admit = || {
        let slot = shared.acquire_slot()?;
        match host.parse() {
            Ok(host) => Ok((slot, Target { host, port })),
            Err(error) => Err(Refusal::forbidden(format!("{error}"))),
        }
    };
    let record_refusal = |refusal: &Refusal| {
        let attempt = Record {
            host: Some(host.to_owned()),
            port: Some(port),
            ..Record::new(Kind::Connect, Decision::Allow)
        };
        shared.log.record_refusal(attempt, refusal);
    };
    let (slot, target) = admit().inspect_err(record_refusal).ok()?;

    let revocation = Some(Revocation {
        shared: Arc::clone(shared),
        target: target.clone(),
        earlier: shared.access.removal_count(),
    });
    let open = shared.limits.connections - shared.connections.available_permits();
    let mut connection = Box::new(Connection {
        shared: Arc::clone(shared),
        target,
        buffers: BufferSizes::for_open_connections(open),
        refused: None,
        session: None,
        is_recorded: false,
    });
    // A client's `connect` would time out long before the user's answer does.
    let mut server = None;
    if connection.is_raw() && !shared.access.must_ask(&connection.target) {
        server = connection.dial_raw().await;
    }
    let route = match server {
        Some(server) => Route::Raw(server, Box::new(connection.leak_scanner(Decision::Allow))),
        None if connection.refused.as_ref().is_some_and(Refusal::is_failure) => return None,
        None => Route::Undecided(connection),
    };
    Some(OpenConnection {
        route,
        revocation,
        _slot: slot,
    })
}

/// Records a connection to `port` on the host's loopback, and dials it. Returns `None` if that
/// fails. The caller must have checked that the user opened `port`, since no rule is checked here.
pub(crate) async fn open_host_port(shared: &Shared, port: u16) -> Option<OpenConnection> {
    let target = Target {
        host: IpAddr::from(Ipv4Addr::LOCALHOST).into(),
        port,
    };
    let attempt = Record {
        rule: Some(format!("host port {port}")),
        ..Record::at(Kind::Port, &target)
    };
    let dial = async {
        let slot = shared.acquire_slot()?;
        shared.log.record_or_refuse(attempt.clone())?;
        let server = shared.dialer.connect_loopback(&target).await?;
        let scanner = shared.secret_store.leak_scanner(&target, attempt.clone());
        let route = Route::Raw(server, Box::new(scanner.with_decision(Decision::Allow)));
        Ok(OpenConnection {
            route,
            revocation: None,
            _slot: slot,
        })
    };
    let opened = dial.await;
    opened
        .inspect_err(|refusal| shared.log.record_refusal(attempt, refusal))
        .ok()
}

/// Returns whether `error` is an I/O error on the guest's stream. That is routine, since many
/// clients close without a TLS close_notify.
fn is_guest_disconnect(error: &hyper::Error) -> bool {
    !error.is_user()
        && error
            .source()
            .is_some_and(|source| source.is::<std::io::Error>())
}

/// One connection from the guest.
struct Connection {
    shared: Arc<Shared>,
    target: Target,
    buffers: BufferSizes,
    /// Once this is set, nothing is sent to the server. The connection stays open only to tell the
    /// guest why.
    refused: Option<Refusal>,
    /// The HTTP session, once the guest has started HTTP.
    session: Option<Arc<Session>>,
    /// Whether the audit log has a record of this connection as a whole.
    is_recorded: bool,
}

impl Connection {
    /// Returns whether the connection's bytes pass without being read as HTTP or TLS.
    fn is_raw(&self) -> bool {
        !self.target.is_web() && !self.shared.access.requires_http(&self.target)
    }

    /// Serves a connection whose server has not been dialled. On a raw port this does not wait for
    /// the guest, so the server may speak first. After a refusal, a guest that speaks HTTP is told
    /// why.
    async fn serve(&mut self, guest: BoxStream) {
        if self.refused.is_none()
            && self.is_raw()
            && let Some(server) = self.dial_raw().await
        {
            return self.splice(guest, server).await;
        }
        let hello_timeout = match self.refused {
            Some(_) => REFUSED_HELLO_TIMEOUT,
            None => HELLO_TIMEOUT,
        };
        self.detect_and_serve(guest, hello_timeout).await;
    }

    /// Checks and records the connection, and dials the server. If a step fails, refuses the
    /// connection and returns `None`.
    async fn dial_raw(&mut self) -> Option<BoxStream> {
        self.is_recorded = true;
        let Shared { access, dialer, .. } = &*self.shared;
        let server = async {
            let permission = access.check_connection(&self.target).await?;
            self.record_allowed(&permission)?;
            dialer
                .connect_direct(&self.target, permission.address_scope())
                .await
        };
        let server = server.await;
        server.map_err(|refusal| self.refuse(refusal)).ok()
    }

    /// Detects the protocol, and serves the connection if it is HTTP or TLS. Refuses any other
    /// protocol. Gives up if the guest has not started one within `hello_timeout`.
    async fn detect_and_serve(&mut self, guest: BoxStream, hello_timeout: Duration) {
        let Ok((protocol, guest)) =
            timeout(hello_timeout, Box::pin(hello::detect_protocol(guest))).await
        else {
            self.log_failure("the guest did not start HTTP or TLS", "timeout");
            return;
        };
        match protocol {
            Protocol::Nothing => {}
            Protocol::Other => self.refuse_protocol(),
            Protocol::Http => self.serve_http(guest, Scheme::Http).await,
            Protocol::Tls { server_name } => self.serve_tls(guest, server_name.as_deref()).await,
        }
    }

    /// Tunnels a TLS connection, or terminates it and serves the HTTP inside. Refuses a
    /// `server_name` other than the name that the guest dialled. A refused connection is still
    /// terminated, so that its requests can be answered with the reason.
    async fn serve_tls(&mut self, guest: BoxStream, server_name: Option<&str>) {
        let hello_name: Option<HostName> = server_name.and_then(|name| name.parse().ok());
        if let Some(name) = server_name
            && hello_name.as_ref() != Some(&self.target.host)
        {
            self.refuse(Refusal::forbidden(format!(
                "TLS asked for another name, {name}"
            )));
        }

        if self.refused.is_none() && self.shared.access.tunnels(&self.target) {
            self.is_recorded = true;
            match self.open_tunnel(hello_name.is_some()).await {
                Ok(server) => return self.splice(guest, server).await,
                Err(refusal) => self.refuse(refusal),
            }
        }

        // The certificate has the name that the client will verify, so that the client can read a
        // refusal.
        let certified = Target {
            host: hello_name.unwrap_or_else(|| self.target.host.clone()),
            ..self.target
        };
        let config = match self
            .shared
            .authority
            .server_config(&certified, self.buffers.prefer_http2)
        {
            Ok(config) => config,
            Err(error) => {
                return self.refuse(Refusal::forbidden(format!(
                    "cannot issue a certificate for the name: {error}"
                )));
            }
        };

        let handshake = TlsAcceptor::from(config).accept_with(guest, |tls| {
            tls.set_buffer_limit(Some(self.buffers.chunk_bytes + FRAMING_BYTES))
        });
        match Box::pin(async { Ok(Box::new(handshake.await?) as BoxStream) }).await {
            Ok(guest) => self.serve_http(guest, Scheme::Https).await,
            Err(error) => self.handshake_failed(&error),
        }
    }

    /// Checks and records a tunnel, and connects to its server. Fails if the TLS hello had no
    /// server name, unless the guest dialled an IP address.
    async fn open_tunnel(&self, has_server_name: bool) -> Result<BoxStream, Refusal> {
        let permission = self.shared.access.check_connection(&self.target).await?;
        if !has_server_name && self.target.host.ip().is_none() {
            return Err(Refusal::forbidden(
                "a tunnel needs the server's name in the TLS hello",
            ));
        }
        self.record_allowed(&permission)?;
        self.shared
            .dialer
            .connect_for_tls(&self.target, permission.address_scope())
            .await
    }

    /// Records a failed TLS handshake with the guest as a refusal, with a hint about trust stores
    /// and pinning. If the guest only disconnected, writes just a debug event.
    fn handshake_failed(&mut self, error: &std::io::Error) {
        // An error that is not from TLS means that the client disconnected, which needs no record.
        let Some(cause) = error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<rustls::Error>())
        else {
            self.log_failure("the TLS handshake with the guest failed", "disconnected");
            return;
        };
        self.log_failure("the TLS handshake with the guest failed", "rejected");
        let refusal = Refusal::forbidden(format!(
            "the client's TLS handshake with the proxy failed: {cause}"
        ));
        let hint = format!(
            "if it has a trust store of its own, add {} to that; if it pins certificates, run with \
             --tunnel {}",
            self.shared.guest_ca_file,
            self.target.pattern()
        );
        self.refuse_preferring_rules(refusal.hint(hint));
    }

    /// Serves HTTP requests until the connection ends. Records a refusal if the guest's bytes are
    /// not HTTP, or if its headers are too large.
    async fn serve_http(&mut self, guest: BoxStream, scheme: Scheme) {
        let session = Session::new(
            Arc::clone(&self.shared),
            self.target.clone(),
            scheme,
            self.refused.clone(),
            self.buffers,
        );
        match self.session.insert(session).serve(guest).await {
            Err(error) if error.is_parse_too_large() => {
                let refusal = Refusal::over_limit("a request's headers are too large or too many");
                self.refuse(refusal);
            }
            Err(error) if error.is_parse() => self.refuse_protocol(),
            Err(error) if is_guest_disconnect(&error) => trace!("the guest disconnected"),
            // Usually a server cut a response short, which the guest has seen.
            Err(error) => self.log_failure("an HTTP connection ended early", error_kind(&error)),
            Ok(()) => {}
        }
    }

    /// Copies bytes in both directions until both have ended, and scans the guest's bytes for
    /// leaks.
    async fn splice(&self, guest: BoxStream, server: BoxStream) {
        splice(guest, server, self.leak_scanner(Decision::Allow), None).await;
    }

    /// Returns a leak scanner for this connection. A placeholder in the host name is reported at
    /// once.
    fn leak_scanner(&self, decision: Decision) -> LeakScanner {
        self.shared
            .secret_store
            .leak_scanner(&self.target, Record::at(Kind::Connect, &self.target))
            .with_decision(decision)
    }

    /// Records that the connection is allowed. Fails if the record cannot be written.
    fn record_allowed(&self, permission: &Permission) -> Result<(), Refusal> {
        self.shared
            .log
            .record_or_refuse(permission.annotate(Record::at(Kind::Connect, &self.target)))
    }

    /// Logs a failure of this connection. The text is `'static` so that it cannot quote the guest.
    fn log_failure(&self, message: &'static str, kind: &'static str) {
        let host = self.shared.log.redacted_host(&self.target);
        debug!(host, port = self.target.port, kind, "{message}");
    }

    /// Refuses a connection whose bytes are neither HTTP nor TLS.
    fn refuse_protocol(&mut self) {
        self.refuse_preferring_rules(Refusal::forbidden("only HTTP and HTTPS may pass here"));
    }

    /// Refuses the connection. If the rules refuse it anyway, their reason replaces `refusal`,
    /// because the user has to change the rules first.
    fn refuse_preferring_rules(&mut self, refusal: Refusal) {
        self.refuse(
            self.shared
                .access
                .connection_refusal(&self.target)
                .unwrap_or(refusal),
        );
    }

    /// Records `refusal`, and keeps it as the answer to the guest's later requests. Only the first
    /// refusal counts. This does not close the connection.
    fn refuse(&mut self, refusal: Refusal) {
        if self.refused.is_none() {
            self.shared
                .log
                .record_refusal(Record::at(Kind::Connect, &self.target), &refusal);
            self.refused = Some(refusal);
        }
        self.is_recorded = true;
    }
}

impl Drop for Connection {
    /// If the guest made no request on a connection that the rules refuse, records that refusal
    /// now. Other refusals were recorded with their requests. This is in `drop` so that it also
    /// runs when the sandbox's end cancels the task.
    fn drop(&mut self) {
        let had_request = self
            .session
            .as_ref()
            .is_some_and(|session| session.had_request());
        if !self.is_recorded
            && !had_request
            && let Some(refusal) = self.shared.access.connection_refusal(&self.target)
        {
            self.refuse(refusal);
        }
        if self.refused.is_some() && !had_request {
            // Creating the scanner reports a placeholder in the host name.
            self.leak_scanner(Decision::Deny);
        }
    }
}
