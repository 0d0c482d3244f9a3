//! One request and its response: judge, record, forward.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::{request, response};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use super::downloads::Downloads;
use super::pace::paced;
use super::{Session, head, reply};
use crate::BoxError;
use crate::audit::{Decision, Record};
use crate::gate::Pass;
use crate::git::{self, Rejection};
use crate::http::Body;
use crate::refusal::Refusal;
use crate::secrets::{Bound, Watch};
use crate::splice::splice;

/// A reason may quote the guest, at any length.
const MAX_REASON_BYTES: usize = 512;

pub(super) async fn run(session: &Session, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let attempt = Record::request(&session.target, &head);
    let mut watch = session.shared.vault.watch(&session.target, attempt.clone());
    watch.head(&head);
    let body = body.map_err(BoxError::from).boxed_unsync();
    let mut exchange = Exchange {
        session,
        attempt,
        body,
        watch: Some(watch),
        report: None,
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
            let is_report = exchange.report.is_some();
            let response = exchange.refuse(refusal);
            match reply::drain(exchange.take_body(Decision::Deny)).await {
                // Git hangs on a report that comes before the end of its pack.
                Some(rest) if is_report => rest.await,
                Some(rest) => {
                    let slot = Arc::clone(&slot);
                    tokio::spawn(async move { (rest.await, slot) });
                }
                None => {}
            }
            response
        }
    };
    // The request is in progress for as long as its response's body lives.
    response.map(|body| paced(body, slot))
}

struct Exchange<'a> {
    session: &'a Session,
    attempt: Record,
    /// The request's body and what looks through it for leaks, until they are sent on.
    body: Body,
    watch: Option<Watch>,
    /// A refusal in the client's own protocol, to send in place of the usual one.
    report: Option<Response<Body>>,
}

impl Exchange<'_> {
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
        let upgrades =
            head::prepare_request(&mut head, target, *scheme, shared.gate.inspects(target))?;
        let guest_side = head.extensions.remove::<OnUpgrade>().filter(|_| upgrades);
        if let Some(token) = Box::pin(shared.vault.issue_token(
            target,
            &head,
            &mut self.body,
            &shared.budget,
        ))
        .await?
        {
            return Ok(token);
        }

        let pass = Box::pin(self.admit(&head)).await?;
        let downloads = Downloads::expect(&pass, &mut head);
        let bound = shared.vault.bound(target);
        if let Some(bound) = &bound {
            self.attempt.secrets =
                Box::pin(bound.authorize(&mut head, &mut self.body, *scheme, &shared.budget))
                    .await?;
        }
        if let Some(credentials) = client.relay_credentials() {
            shared.vault.conceal(credentials, &mut head)?;
        }
        shared.log.permit(pass.record(self.attempt.clone()))?;

        let request = Request::from_parts(head, self.take_body(Decision::Allow));
        let (mut head, body) = client.send(request, pass.reach()).await?.into_parts();
        head::prepare_response(&mut head)?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.switch_protocols(guest_side, &mut head, bound.as_ref())?;
        }
        let mut body = body.map_err(BoxError::from).boxed_unsync();
        if let Some(bound) = bound {
            body = bound.protect(&mut head, body, &self.attempt.secrets)?;
        } else if client.relay_credentials().is_some() {
            body = shared.vault.scrub(&mut head, body)?;
        }
        if let Some(downloads) = downloads {
            body = downloads.follow(&head, body, &shared.gate);
        }
        Ok(Response::from_parts(head, body))
    }

    /// Puts the request to the rules, and a git push to their limits.
    async fn admit(&mut self, head: &request::Parts) -> Result<Pass, Refusal> {
        let Session {
            shared,
            target,
            granted,
            ..
        } = self.session;
        let pass = shared.gate.admit_request(target, head, granted).await?;
        if let Some(limits) = &pass.terms.git
            && let Err(Rejection { refusal, report }) =
                git::check(limits, head, &mut self.body, &shared.budget).await
        {
            self.report = report;
            return Err(Refusal {
                rule: Some(pass.terms.rule.to_string()),
                ..refusal
            });
        }
        Ok(pass)
    }

    fn switch_protocols(
        &self,
        guest: Option<OnUpgrade>,
        head: &mut response::Parts,
        bound: Option<&Bound<'_>>,
    ) -> Result<(), Refusal> {
        let sides = guest.zip(head.extensions.remove::<OnUpgrade>());
        let (guest, server) =
            sides.ok_or_else(|| Refusal::bad_gateway("the server switched protocols unasked"))?;
        // A host with a secret is offered no upgrade but to a WebSocket.
        let scrubber = bound
            .map(|bound| bound.protect_websocket(&head.headers))
            .transpose()?;
        let watch = self
            .session
            .shared
            .vault
            .watch(&self.session.target, self.attempt.clone());
        self.session.continue_with(Box::pin(async {
            if let Ok((guest, server)) = tokio::try_join!(guest, server) {
                let (guest, server) = (
                    Box::new(TokioIo::new(guest)),
                    Box::new(TokioIo::new(server)),
                );
                splice(guest, server, watch.decided(Decision::Allow), scrubber).await;
            }
        }));
        Ok(())
    }

    /// The request's body, which raises the alarm for any leak in it as it is read.
    fn take_body(&mut self, decision: Decision) -> Body {
        let body = std::mem::take(&mut self.body);
        let Some(mut watch) = self.watch.take().map(|watch| watch.decided(decision)) else {
            return body;
        };
        let watched = body.inspect_frame(move |frame| {
            let trailers = frame
                .trailers_ref()
                .into_iter()
                .flat_map(|trailers| trailers.values());
            let data = frame.data_ref().map(AsRef::as_ref);
            data.into_iter()
                .chain(trailers.map(AsRef::as_ref))
                .for_each(|piece| watch.feed(piece));
        });
        watched.boxed_unsync()
    }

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
            .report
            .take()
            .unwrap_or_else(|| reply::refusal(&refusal, &record));
        if refused.is_none() {
            shared.log.record_refusal(self.attempt.clone(), &refusal);
        }
        response
    }
}
