//! One connection from the guest: passed on as bytes, tunnelled, or opened up as HTTP.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod hello;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use belljar_policy::HostName;
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::audit::{Decision, Kind, Record};
use crate::buffers::Buffers;
use crate::gate::Pass;
use crate::refusal::Refusal;
use crate::secrets::Watch;
use crate::session::Session;
use crate::shared::Shared;
use crate::splice::splice;
use crate::stream::BoxStream;
use crate::target::Target;
use crate::upstream::Scheme;
use hello::Hello;

/// Room for the framing of HTTP and TLS round one piece of a body.
const RECORD_OVERHEAD: usize = 128;
/// How long a client has to start on HTTP or TLS, where nothing else may pass.
const HELLO_WAIT: Duration = Duration::from_secs(60);
/// The same on a refused port. It is short because the client may be waiting for the server to
/// speak first, and then this only delays the close.
const REFUSED_HELLO_WAIT: Duration = Duration::from_secs(5);

pub(crate) async fn serve(shared: Arc<Shared>, host: &str, port: u16, stream: BoxStream) {
    let attempt = Record {
        host: Some(host.to_owned()),
        port: Some(port),
        ..Record::new(Kind::Connect, Decision::Allow)
    };
    let _slot = match slot(&shared) {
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
    let mut connection = Connection {
        shared: Arc::clone(&shared),
        target,
        buffers: Buffers::for_crowd(
            shared.limits.connections - shared.connections.available_permits(),
        ),
        refused: None,
        session: None,
        accounted: false,
    };
    if connection.target.is_web() || shared.gate.inspects(&connection.target) {
        connection.inspect(stream, HELLO_WAIT).await;
    } else {
        connection.raw(stream).await;
    }
}

pub(crate) async fn serve_host_port(shared: &Shared, port: u16, guest: BoxStream) {
    let target = Target {
        host: IpAddr::from(Ipv4Addr::LOCALHOST).into(),
        port,
    };
    let attempt = Record {
        rule: Some(format!("host port {port}")),
        ..Record::at(Kind::Port, &target)
    };
    let carry = async {
        let _slot = slot(shared)?;
        shared.log.permit(attempt.clone())?;
        let server = shared.dialer.loopback(&target).await?;
        splice(
            guest,
            server,
            shared
                .vault
                .watch(&target, attempt.clone())
                .decided(Decision::Allow),
            None,
        )
        .await;
        Ok::<_, Refusal>(())
    };
    if let Err(refusal) = carry.await {
        shared.log.record_refusal(attempt, &refusal);
    }
}

fn slot(shared: &Shared) -> Result<SemaphorePermit<'_>, Refusal> {
    shared.connections.try_acquire().map_err(|_| {
        Refusal::over_limit(format!(
            "{} connections are open already",
            shared.limits.connections
        ))
    })
}

struct Connection {
    shared: Arc<Shared>,
    target: Target,
    buffers: Buffers,
    /// Once this is set nothing goes upstream, and the connection stays only to say why.
    refused: Option<Refusal>,
    session: Option<Arc<Session>>,
    /// The log has a record of this connection as a whole.
    accounted: bool,
}

impl Connection {
    /// Passes bytes without waiting for any, so that the server may speak first.
    async fn raw(&mut self, guest: BoxStream) {
        self.accounted = true;
        let Shared { gate, dialer, .. } = &*self.shared;
        let server = async {
            let pass = gate.admit_connection(&self.target).await?;
            self.permit(&pass)?;
            dialer.direct(&self.target, pass.reach()).await
        };
        match server.await {
            Ok(server) => self.splice(guest, server).await,
            Err(refusal) => {
                self.refuse(refusal);
                self.inspect(guest, REFUSED_HELLO_WAIT).await;
            }
        }
    }

    async fn inspect(&mut self, guest: BoxStream, wait: Duration) {
        let Ok((hello, guest)) = timeout(wait, Box::pin(hello::sniff(guest))).await else {
            return;
        };
        match hello {
            Hello::Nothing => {}
            Hello::Other => self.refuse_protocol(),
            Hello::Http => self.http(guest, Scheme::Http).await,
            Hello::Tls { server_name } => self.tls(guest, server_name.as_deref()).await,
        }
    }

    async fn tls(&mut self, guest: BoxStream, server_name: Option<&str>) {
        let asked: Option<HostName> = server_name.and_then(|name| name.parse().ok());
        if let Some(name) = server_name.filter(|_| asked.as_ref() != Some(&self.target.host)) {
            self.refuse(Refusal::forbidden(format!(
                "TLS asked for another name, {name}"
            )));
        }
        if self.refused.is_none() && self.shared.gate.tunnels(&self.target) {
            self.accounted = true;
            match self.open_tunnel(asked.is_some()).await {
                Ok(server) => return self.splice(guest, server).await,
                Err(refusal) => self.refuse(refusal),
            }
        }
        // The certificate is for the name that the client will check, so that it reads a refusal.
        let shown = Target {
            host: asked.unwrap_or_else(|| self.target.host.clone()),
            ..self.target
        };
        let config = match self
            .shared
            .authority
            .server_config(&shown, self.buffers.prefer_http2)
        {
            Ok(config) => config,
            Err(error) => {
                return self.refuse(Refusal::forbidden(format!(
                    "no certificate can name it: {error}"
                )));
            }
        };
        let handshake = TlsAcceptor::from(config).accept_with(guest, |tls| {
            tls.set_buffer_limit(Some(self.buffers.piece + RECORD_OVERHEAD))
        });
        match Box::pin(async { Ok(Box::new(handshake.await?) as BoxStream) }).await {
            Ok(guest) => self.http(guest, Scheme::Https).await,
            Err(error) => self.handshake_failed(&error),
        }
    }

    async fn open_tunnel(&self, named: bool) -> Result<BoxStream, Refusal> {
        let pass = self.shared.gate.admit_connection(&self.target).await?;
        if !named && self.target.host.ip().is_none() {
            return Err(Refusal::forbidden(
                "a tunnel needs the server's name in the TLS hello",
            ));
        }
        self.permit(&pass)?;
        self.shared.dialer.for_tls(&self.target, pass.reach()).await
    }

    fn handshake_failed(&mut self, error: &std::io::Error) {
        // A client that only hangs up has nothing to be told.
        let Some(cause) = error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<rustls::Error>())
        else {
            return;
        };
        let refusal = Refusal::forbidden(format!(
            "the client would not do TLS with the proxy: {cause}"
        ));
        let hint = format!(
            "if it pins certificates, run with --tunnel {}",
            self.target.pattern()
        );
        self.refuse_unless_denied(refusal.hint(hint));
    }

    async fn http(&mut self, guest: BoxStream, scheme: Scheme) {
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
            // The guest hung up, or a server broke off a response and the guest saw that.
            Ok(()) | Err(_) => {}
        }
    }

    async fn splice(&self, guest: BoxStream, server: BoxStream) {
        splice(guest, server, self.watch(Decision::Allow), None).await;
    }

    /// This raises the alarm at once for a placeholder in the name itself.
    fn watch(&self, decision: Decision) -> Watch {
        self.shared
            .vault
            .watch(&self.target, Record::at(Kind::Connect, &self.target))
            .decided(decision)
    }

    fn permit(&self, pass: &Pass) -> Result<(), Refusal> {
        self.shared
            .log
            .permit(pass.record(Record::at(Kind::Connect, &self.target)))
    }

    fn refuse_protocol(&mut self) {
        self.refuse_unless_denied(Refusal::forbidden("only HTTP and HTTPS may pass here"));
    }

    /// Where the rules refuse the connection anyway, that is the reason which the user needs.
    fn refuse_unless_denied(&mut self, refusal: Refusal) {
        self.refuse(self.shared.gate.refusal(&self.target).unwrap_or(refusal));
    }

    /// Records the first refusal, and keeps it for whatever the guest asks next.
    fn refuse(&mut self, refusal: Refusal) {
        if self.refused.is_none() {
            self.shared
                .log
                .record_refusal(Record::at(Kind::Connect, &self.target), &refusal);
            self.refused = Some(refusal);
        }
        self.accounted = true;
    }
}

impl Drop for Connection {
    /// A refusal is recorded with the request that it answers. This covers the connection that
    /// never made one, even if it was cut short by the end of the sandbox.
    fn drop(&mut self) {
        let had_request = self
            .session
            .as_ref()
            .is_some_and(|session| session.had_request());
        if !self.accounted
            && !had_request
            && let Some(refusal) = self.shared.gate.refusal(&self.target)
        {
            self.refuse(refusal);
        }
        if self.refused.is_some() && !had_request {
            self.watch(Decision::Deny);
        }
    }
}
