//! Allows the downloads that a package index names, as its answers pass.

use std::sync::Arc;

use belljar_policy::packages::{Download, IndexKind, LinkScanner};
use belljar_policy::{Origin, RequestPath};
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use hyper::http::{request, response};

use crate::gate::{Gate, Pass};
use crate::http::Body;

/// How the names of the headers that an index may see begin. Repository managers build their links
/// from various others, with which the guest could choose the host that gets allowed.
const PLAIN_HEADERS: [&str; 10] = [
    "accept",
    "authorization",
    "cache-control",
    "content-",
    "git-protocol",
    "host",
    "if-",
    "range",
    "transfer-encoding",
    "user-agent",
];

/// A request to a package index, whose answer is still to come.
pub(super) struct Downloads {
    kind: IndexKind,
    origin: Origin,
    /// The request's path, if the body of its answer could name downloads.
    listing: Option<RequestPath>,
}

impl Downloads {
    /// If the request goes to an index, asks for an answer that can be read.
    pub fn expect(pass: &Pass, head: &mut request::Parts) -> Option<Self> {
        let kind = pass.terms.index?;
        let others = head.headers.keys().filter(|name| {
            !PLAIN_HEADERS
                .iter()
                .any(|plain| name.as_str().starts_with(plain))
        });
        for name in others.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        let listing = RequestPath::parse(head.uri.path())
            .ok()
            .filter(|path| LinkScanner::wants(kind, path));
        if listing.is_some() {
            head.headers.insert(
                header::ACCEPT_ENCODING,
                HeaderValue::from_static("identity"),
            );
            // A `304` would have the client follow links that the proxy has never seen.
            head.headers.remove(header::IF_NONE_MATCH);
            head.headers.remove(header::IF_MODIFIED_SINCE);
        }
        Some(Self {
            kind,
            origin: pass.terms.rule.origin.clone(),
            listing,
        })
    }

    /// Each download is allowed before the guest gets the bytes that name it.
    pub fn follow(self, head: &response::Parts, body: Body, gate: &Arc<Gate>) -> Body {
        let text = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        if head.status.is_redirection() {
            gate.allow_downloads(Download::from_link(text(header::LOCATION)), &self.origin);
        }
        let listing = self.listing.filter(|_| head.status == StatusCode::OK);
        let Some(mut scanner) =
            listing.and_then(|path| LinkScanner::new(self.kind, &path, text(header::CONTENT_TYPE)))
        else {
            return body;
        };
        let gate = Arc::clone(gate);
        let scanned = body.inspect_frame(move |frame| {
            if let Some(piece) = frame.data_ref() {
                gate.allow_downloads(scanner.feed(piece), &self.origin);
            }
        });
        scanned.boxed_unsync()
    }
}
