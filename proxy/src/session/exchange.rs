//! Handles one HTTP request: checks it, records it, forwards it, and returns the response.
//!
//! The guest has placeholders (fake values) for its secrets. The real values are swapped into the
//! request, and scrubbed out of the response. A placeholder that is sent to the wrong host is a
//! leak, which is reported but not blocked.

use std::sync::Arc;
use std::time::Instant;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::{request, response};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tracing::{Instrument, debug, trace};

use super::downloads::IndexRequest;
use super::pace::paced;
use super::{Session, head, reply};
use crate::BoxError;
use crate::access::Permission;
use crate::audit::{Decision, Record};
use crate::git::{self, Rejection};
use crate::http::{Body, error_kind, loggable_method};
use crate::refusal::Refusal;
use crate::secrets::{LeakScanner, TargetSecrets};
use crate::splice::splice;
use crate::upstream::Scheme;

/// The limit on a refusal's reason, which may quote any amount of the guest's text.
const MAX_REASON_BYTES: usize = 512;

/// Returns the server's response to `request`, or a response that explains a refusal, and records
/// the outcome in the audit log. A refused request's body is still read, in a background task if it
/// is long.
pub(super) async fn handle_request(
    session: &Session,
    request: Request<Incoming>,
) -> Response<Body> {
    let started = Instant::now();
    let (head, body) = request.into_parts();
    let method = loggable_method(head.method.as_str());
    let attempt = Record::request(&session.target, &head);
    let mut leak_scanner = session
        .shared
        .secret_store
        .leak_scanner(&session.target, attempt.clone());
    leak_scanner.scan_head(&head);
    let secrets = &session.shared.secret_store;
    let is_tls = session.scheme == Scheme::Https;
    leak_scanner.add_unbound(secrets.unbound_uses(&session.target, &head, is_tls));
    let body = body.map_err(BoxError::from).boxed_unsync();
    let mut exchange = Exchange {
        session,
        attempt,
        body,
        leak_scanner: Some(leak_scanner),
        git_report: None,
    };

    let Ok(slot) = Arc::clone(&session.shared.requests).try_acquire_owned() else {
        let reason = format!(
            "{} requests are in progress already",
            session.shared.limits.requests
        );
        // A leak in the head is still reported.
        drop(exchange.take_body(Decision::Deny));
        return exchange.refuse(Refusal::over_limit(reason));
    };

    let slot = Arc::new(slot);
    let response = match exchange.forward(head).await {
        Ok(response) => response,
        Err(refusal) => {
            let has_git_report = exchange.git_report.is_some();
            let response = exchange.refuse(refusal);
            match reply::drain(exchange.take_body(Decision::Deny)).await {
                // Git hangs on a report that comes before the end of its pack.
                Some(rest) if has_git_report => rest.await,
                Some(rest) => {
                    let slot = Arc::clone(&slot);
                    tokio::spawn(async move { (rest.await, slot) }.in_current_span());
                }
                None => {}
            }
            response
        }
    };
    trace!(
        host = session.shared.log.redacted_host(&session.target),
        port = session.target.port,
        method,
        status = response.status().as_u16(),
        elapsed = ?started.elapsed(),
        "answered a request"
    );
    // The request is in progress for as long as its response's body lives.
    response.map(|body| paced(body, slot))
}

/// One request in progress.
struct Exchange<'a> {
    session: &'a Session,
    /// The request's audit record, without its outcome.
    attempt: Record,
    /// The request's body, until `take_body` takes it.
    body: Body,
    /// The request's leak scanner, until `take_body` attaches it to the body.
    leak_scanner: Option<LeakScanner>,
    /// A git status report, to send in place of the usual refusal.
    git_report: Option<Response<Body>>,
}

impl Exchange<'_> {
    /// Checks the request, swaps secrets in, records it, sends it, and scrubs the response. Returns
    /// once the response's head has arrived. The proxy answers a Google token request itself,
    /// without forwarding it.
    async fn forward(&mut self, mut head: request::Parts) -> Result<Response<Body>, Refusal> {
        let Session {
            shared,
            target,
            scheme,
            refused,
            ..
        } = self.session;
        if let Some(refusal) = refused {
            return Err(refusal.clone());
        }

        let client = self.session.client(head.version);
        let wants_upgrade = head::prepare_request(
            &mut head,
            target,
            *scheme,
            shared.access.requires_http(target),
        )?;
        let guest_upgrade = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| wants_upgrade);

        let token_request =
            shared
                .secret_store
                .answer_token_request(target, &head, &mut self.body, &shared.budget);
        if let Some(response) = Box::pin(token_request).await? {
            return Ok(response);
        }

        let permission = Box::pin(self.check_access(&head)).await?;
        let index_request = IndexRequest::prepare(&permission, &mut head);
        let secrets = shared.secret_store.for_target(target);
        if let Some(secrets) = &secrets {
            self.attempt.secrets =
                Box::pin(secrets.swap_in(&mut head, &mut self.body, *scheme, &shared.budget))
                    .await?;
        }
        if let Some(credentials) = client.host_proxy_credentials() {
            shared
                .secret_store
                .hide_proxy_credentials(credentials, &mut head)?;
        }
        shared
            .log
            .record_or_refuse(permission.annotate(self.attempt.clone()))?;

        let request = Request::from_parts(head, self.take_body(Decision::Allow));
        let (mut head, body) = client
            .send(request, permission.address_scope())
            .await?
            .into_parts();
        head::prepare_response(&mut head)?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.switch_protocols(guest_upgrade, &mut head, secrets.as_ref())?;
        }

        if head.status.is_server_error() || matches!(head.status.as_u16(), 408 | 429) {
            shared.log.count_failure();
        }
        let log = Arc::clone(&shared.log);
        let count_failure = move |error| {
            log.count_failure();
            BoxError::from(error)
        };
        let mut body = body.map_err(count_failure).boxed_unsync();
        if let Some(secrets) = secrets {
            body = secrets.scrub_response(&mut head, body, &self.attempt.secrets)?;
        } else if client.host_proxy_credentials().is_some() {
            body = shared.secret_store.scrub_response(&mut head, body)?;
        }
        if let Some(index_request) = index_request {
            body = index_request.scan_response(&head, body, &shared.access);
        }
        Ok(Response::from_parts(head, body))
    }

    /// Checks the request against the rules, and a git push against the rule's limits. In `ask`
    /// mode, this may wait for the user. A refused push may set `git_report`.
    async fn check_access(&mut self, head: &request::Parts) -> Result<Permission, Refusal> {
        let Session {
            shared,
            target,
            granted,
            ..
        } = self.session;
        let permission = shared.access.check_request(target, head, granted).await?;
        if let Some(limits) = &permission.terms.git
            && let Err(Rejection { refusal, report }) =
                git::check(limits, head, &mut self.body, &shared.budget).await
        {
            self.git_report = report;
            return Err(Refusal {
                rule: Some(permission.terms.rule.to_string()),
                ..refusal
            });
        }
        Ok(permission)
    }

    /// Handles a `101`: arranges for the session to splice the two connections once HTTP has ended.
    /// Fails if no upgrade was asked for, or if the host has a secret and its WebSocket cannot be
    /// scrubbed.
    fn switch_protocols(
        &self,
        guest: Option<OnUpgrade>,
        head: &mut response::Parts,
        secrets: Option<&TargetSecrets<'_>>,
    ) -> Result<(), Refusal> {
        let sides = guest.zip(head.extensions.remove::<OnUpgrade>());
        let (guest, server) = sides.ok_or_else(|| {
            Refusal::bad_gateway("the server switched protocols without being asked to")
        })?;
        // On a host with a secret, the only upgrade that is forwarded is to a WebSocket.
        let scrubber = secrets
            .map(|secrets| secrets.websocket_scrubber(&head.headers))
            .transpose()?;
        let leak_scanner = self
            .session
            .shared
            .secret_store
            .leak_scanner(&self.session.target, self.attempt.clone());
        self.session.continue_with(Box::pin(async {
            match tokio::try_join!(guest, server) {
                Ok((guest, server)) => {
                    let guest = Box::new(TokioIo::new(guest));
                    let server = Box::new(TokioIo::new(server));
                    let leak_scanner = leak_scanner.with_decision(Decision::Allow);
                    splice(guest, server, leak_scanner, scrubber).await;
                }
                Err(error) => debug!(kind = error_kind(&error), "cannot switch protocols"),
            }
        }));
        Ok(())
    }

    /// Takes the request's body, wrapped so that reading it reports any leak. Leaks in the headers
    /// are reported now. `decision` goes into the leaks' records. A second call returns an empty
    /// body.
    fn take_body(&mut self, decision: Decision) -> Body {
        let body = std::mem::take(&mut self.body);
        let Some(leak_scanner) = self.leak_scanner.take() else {
            return body;
        };
        let mut leak_scanner = leak_scanner.with_decision(decision);
        let watched = body.inspect_frame(move |frame| {
            if let Some(data) = frame.data_ref() {
                leak_scanner.feed(data);
            }
            if let Some(trailers) = frame.trailers_ref() {
                for value in trailers.values() {
                    leak_scanner.feed(value.as_bytes());
                }
            }
        });
        watched.boxed_unsync()
    }

    /// Returns the response that tells the guest of `refusal`, with secrets removed from the
    /// reason. Also records the refusal, unless the whole connection was refused and so has a
    /// record already.
    fn refuse(&mut self, mut refusal: Refusal) -> Response<Body> {
        let Session {
            shared, refused, ..
        } = self.session;
        // The reason may quote the server.
        refusal.reason = shared.redactions.apply_to_text(&refusal.reason);
        refusal
            .reason
            .truncate(refusal.reason.floor_char_boundary(MAX_REASON_BYTES));

        let record = self.attempt.clone().refused(&refusal);
        let response = self
            .git_report
            .take()
            .unwrap_or_else(|| reply::refusal(&refusal, &record));
        if refused.is_none() {
            shared.log.record_refusal(self.attempt.clone(), &refusal);
        }
        response
    }
}
