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
use tokio::sync::SemaphorePermit;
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

/// Serves a connection to `host` and `port` until it ends. If too many connections are open, or
/// `host` is not a valid name, records a refusal and closes the connection at once.
pub(crate) async fn serve(shared: Arc<Shared>, host: &str, port: u16, stream: BoxStream) {
    let attempt = Record {
        host: Some(host.to_owned()),
        port: Some(port),
        ..Record::new(Kind::Connect, Decision::Allow)
    };
    let _slot = match acquire_slot(&shared) {
        Ok(slot) => slot,
        Err(refusal) => return shared.log.record_refusal(attempt, &refusal),
    };
    let target = match host.parse() {
        Ok(host) => Target { host, port },
        Err(error) => {
            let refusal = Refusal::forbidden(format!("{error}"));
            return shared.log.record_refusal(attempt, &refusal);
        }
    };

    let open = shared.limits.connections - shared.connections.available_permits();
    let mut connection = Connection {
        shared: Arc::clone(&shared),
        target,
        buffers: BufferSizes::for_open_connections(open),
        refused: None,
        session: None,
        is_recorded: false,
    };
    if connection.target.is_web() || shared.access.requires_http(&connection.target) {
        connection.detect_and_serve(stream, HELLO_TIMEOUT).await;
    } else {
        connection.forward_raw(stream).await;
    }
}

/// Records a connection to `port` on the host's loopback, and forwards it until it ends. The caller
/// must have checked that the user opened `port`, since no rule is checked here.
pub(crate) async fn serve_host_port(shared: &Shared, port: u16, guest: BoxStream) {
    let target = Target {
        host: IpAddr::from(Ipv4Addr::LOCALHOST).into(),
        port,
    };
    let attempt = Record {
        rule: Some(format!("host port {port}")),
        ..Record::at(Kind::Port, &target)
    };
    let forward = async {
        let _slot = acquire_slot(shared)?;
        shared.log.record_or_refuse(attempt.clone())?;
        let server = shared.dialer.connect_loopback(&target).await?;
        let scanner = shared.secret_store.leak_scanner(&target, attempt.clone());
        splice(guest, server, scanner.with_decision(Decision::Allow), None).await;
        Ok::<_, Refusal>(())
    };
    if let Err(refusal) = forward.await {
        shared.log.record_refusal(attempt, &refusal);
    }
}

/// Counts a connection against the limit, until the permit is dropped. Fails at the limit, and does
/// not wait.
fn acquire_slot(shared: &Shared) -> Result<SemaphorePermit<'_>, Refusal> {
    shared.connections.try_acquire().map_err(|_| {
        Refusal::over_limit(format!(
            "{} connections are open already",
            shared.limits.connections
        ))
    })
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
    /// Checks and records the connection, dials the server, and forwards raw bytes. This does not
    /// wait for the guest, so the server may speak first. After a refusal, a guest that speaks HTTP
    /// is told why.
    async fn forward_raw(&mut self, guest: BoxStream) {
        self.is_recorded = true;
        let Shared { access, dialer, .. } = &*self.shared;
        let server = async {
            let permission = access.check_connection(&self.target).await?;
            self.record_allowed(&permission)?;
            dialer
                .connect_direct(&self.target, permission.address_scope())
                .await
        };
        match server.await {
            Ok(server) => self.splice(guest, server).await,
            Err(refusal) => {
                self.refuse(refusal);
                self.detect_and_serve(guest, REFUSED_HELLO_TIMEOUT).await;
            }
        }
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

    /// Records a failed TLS handshake with the guest as a refusal, with a hint about certificate
    /// pinning. If the guest only disconnected, writes just a debug event.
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
            "if it pins certificates, run with --tunnel {}",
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
