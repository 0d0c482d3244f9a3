//! Allows the downloads that a package index links to, by scanning the index's responses.
//!
//! An index, such as npm's or PyPI's, often keeps its files on another host. The policy then needs
//! a rule only for the index.

use std::sync::Arc;

use belljar_policy::packages::{Download, IndexKind, LinkScanner};
use belljar_policy::{Origin, RequestPath};
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use hyper::http::{request, response};

use crate::access::{AccessControl, Permission};
use crate::http::Body;

/// The prefixes of the request headers that an index may see. Repository managers build their links
/// from various other headers, with which the guest could choose the host that gets allowed.
const SAFE_HEADER_PREFIXES: [&str; 10] = [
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

/// A request to a package index, whose response has yet to be scanned.
pub(super) struct IndexRequest {
    kind: IndexKind,
    /// The place in the policy of the index's rule, which each download's rule inherits.
    origin: Origin,
    /// The request's path, if the response's body could link to downloads.
    listing: Option<RequestPath>,
}

impl IndexRequest {
    /// Returns `None` unless the request goes to a package index. If it does, removes all headers
    /// but those in [`SAFE_HEADER_PREFIXES`]. For a page that may list downloads, also asks for a
    /// full, uncompressed response, which can be scanned.
    pub fn prepare(permission: &Permission, head: &mut request::Parts) -> Option<Self> {
        let kind = permission.terms.index?;
        let others = head.headers.keys().filter(|name| {
            !SAFE_HEADER_PREFIXES
                .iter()
                .any(|prefix| name.as_str().starts_with(prefix))
        });
        for name in others.cloned().collect::<Vec<_>>() {
            head.headers.remove(name);
        }

        let listing = RequestPath::parse(head.uri.path())
            .ok()
            .filter(|path| LinkScanner::can_list_downloads(kind, path));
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
            origin: permission.terms.rule.origin.clone(),
            listing,
        })
    }

    /// Allows a redirect's target, and wraps `body` to allow the downloads that it links to. Each
    /// download is allowed before the guest receives its link.
    pub fn scan_response(
        self,
        head: &response::Parts,
        body: Body,
        access: &Arc<AccessControl>,
    ) -> Body {
        let header_text = |name| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        if head.status.is_redirection() {
            access.allow_downloads(
                Download::from_link(header_text(header::LOCATION)),
                &self.origin,
            );
        }

        if head.status != StatusCode::OK {
            return body;
        }
        let Some(path) = &self.listing else {
            return body;
        };
        let Some(mut scanner) =
            LinkScanner::new(self.kind, path, header_text(header::CONTENT_TYPE))
        else {
            return body;
        };

        let access = Arc::clone(access);
        let scanned = body.inspect_frame(move |frame| {
            if let Some(chunk) = frame.data_ref() {
                access.allow_listed_downloads(scanner.feed(chunk), &self.origin);
            }
        });
        scanned.boxed_unsync()
    }
}
