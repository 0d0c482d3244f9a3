//! One request and its response: judge, record, forward.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use super::{Body, Session, head, reply};
use crate::BoxError;
use crate::audit::Record;
use crate::git::{self, Rejection};
use crate::refusal::Refusal;
use crate::stream::splice;

pub(super) async fn run(session: &Session, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let attempt = Record::request(&session.target, &head);
    let body = body.map_err(BoxError::from).boxed_unsync();
    let mut exchange = Exchange {
        session,
        attempt,
        body,
        report: None,
    };
    match exchange.forward(head).await {
        Ok(response) => response,
        Err(refusal) => {
            let record = refusal.record(exchange.attempt);
            let response = exchange
                .report
                .unwrap_or_else(|| reply::refusal(&refusal, &record));
            if session.refused.is_none() {
                session.shared.log.note(record);
            }
            reply::drain(exchange.body).await;
            response
        }
    }
}

struct Exchange<'a> {
    session: &'a Session,
    attempt: Record,
    /// The request's body, until it is sent on.
    body: Body,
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
            granted,
            ..
        } = self.session;
        if let Some(refusal) = refused {
            return Err(refusal.clone());
        }
        let slot = Arc::clone(&shared.requests)
            .try_acquire_owned()
            .map_err(|_| {
                Refusal::over_limit(format!(
                    "{} requests are in progress already",
                    shared.limits.requests
                ))
            })?;
        let client = self.session.client(head.version);
        let upgrade =
            head::prepare_request(&mut head, target, *scheme, shared.gate.inspects(target))?;
        let guest_side = head
            .extensions
            .remove::<OnUpgrade>()
            .filter(|_| upgrade.is_some());
        let pass = shared.gate.admit_request(target, &head, granted).await?;
        if let Some(limits) = &pass.terms.git {
            let checked = git::check(limits, &head, &mut self.body, &shared.budget).await;
            checked.map_err(|Rejection { refusal, report }| {
                self.report = report;
                Refusal {
                    rule: Some(pass.terms.rule.to_string()),
                    ..refusal
                }
            })?;
        }
        shared.log.permit(pass.record(self.attempt.clone()))?;

        let request = Request::from_parts(head, std::mem::take(&mut self.body));
        let (mut head, body) = client.send(request, pass.reach()).await?.into_parts();
        head::prepare_response(&mut head)?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let sides = guest_side.zip(head.extensions.remove::<OnUpgrade>());
            let (guest, server) = sides
                .ok_or_else(|| Refusal::bad_gateway("the server switched protocols unasked"))?;
            self.session.continue_with(Box::pin(async {
                if let Ok((guest, server)) = tokio::try_join!(guest, server) {
                    splice(
                        Box::new(TokioIo::new(guest)),
                        Box::new(TokioIo::new(server)),
                    )
                    .await;
                }
            }));
        }
        // The request is in progress for as long as its response's body lives.
        let body = body.map_err(move |error| {
            let _held = &slot;
            BoxError::from(error)
        });
        Ok(Response::from_parts(head, body.boxed_unsync()))
    }
}
