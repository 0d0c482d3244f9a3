//! Checks and rewrites the heads of requests and responses, so that the server cannot read a
//! request differently from how the proxy checked it.

use belljar_policy::HostName;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::{Authority, PathAndQuery};
use hyper::http::{request, response};
use hyper::{Method, StatusCode, Uri, Version};

use crate::http::header_tokens;
use crate::refusal::Refusal;
use crate::target::Target;
use crate::upstream::Scheme;

/// Headers that apply to one connection only, and are not forwarded (RFC 9110, section 7.6.1).
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

/// Headers with which some frameworks let a client override its request's host, method or path.
const OVERRIDE_HEADERS: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
/// Query keys with the same effect.
const OVERRIDE_KEYS: [&str; 3] = ["_method", "$httpheaders", "$httpmethod"];

/// Turns the guest's request into the one that the server gets, and returns whether it asks for an
/// upgrade that may be forwarded. Fails on `CONNECT`, or if the request is malformed or names
/// another host.
///
/// `narrowed` says that the host has a secret, or a rule that is limited to methods, paths or git
/// refs. Then a header or query key that overrides the host, method or path is refused too.
pub(super) fn prepare_request(
    head: &mut request::Parts,
    target: &Target,
    scheme: Scheme,
    narrowed: bool,
) -> Result<bool, Refusal> {
    if head.method == Method::CONNECT {
        return Err(Refusal::forbidden("CONNECT could reach another host"));
    }
    let authority = checked_authority(head, target)?;
    if narrowed && let Some(name) = find_override(head) {
        return Err(Refusal::forbidden(format!(
            "{name} could bypass the host's rules"
        )));
    }

    let headers = &mut head.headers;
    let upgrade = headers
        .get(header::UPGRADE)
        .cloned()
        .filter(|name| may_switch_to(name, narrowed));
    let accepts_trailers =
        header_tokens(headers, header::TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));
    remove_hop_by_hop(headers).map_err(|reason| Refusal::new(StatusCode::BAD_REQUEST, reason))?;
    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(name) = &upgrade {
        set_upgrade(headers, name.clone());
    }

    if head.version == Version::HTTP_2 {
        // The client sets `Host` from the URI if the server turns out to speak HTTP/1.1.
        headers.remove(header::HOST);
        join_cookies(headers)?;
    } else {
        headers.insert(header::HOST, authority.parse().map_err(malformed)?);
    }

    let path = head
        .uri
        .path_and_query()
        .cloned()
        .unwrap_or(PathAndQuery::from_static("/"));
    if !path.path().starts_with('/') {
        return Err(malformed("its path does not start with /"));
    }
    let uri = Uri::builder()
        .scheme(scheme.as_str())
        .authority(authority)
        .path_and_query(path);
    head.uri = uri.build().map_err(malformed)?;
    head.version = Version::HTTP_11;
    Ok(upgrade.is_some())
}

/// Removes the response's headers that apply only to the connection with the server, but keeps the
/// upgrade of a `101`. Fails on a transfer coding other than chunked.
pub(super) fn prepare_response(head: &mut response::Parts) -> Result<(), Refusal> {
    let upgrade = head.headers.get(header::UPGRADE).cloned();
    remove_hop_by_hop(&mut head.headers).map_err(Refusal::bad_gateway)?;
    head.headers.remove(header::TRANSFER_ENCODING);
    // `Alt-Svc` advertises HTTP/3 and other ports, which the guest would try and time out on.
    head.headers.remove(header::ALT_SVC);
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        && let Some(name) = upgrade
    {
        set_upgrade(&mut head.headers, name);
    }
    head.version = Version::HTTP_11;
    Ok(())
}

/// Returns the request's canonical authority (host and optional port). Fails if its URI or any
/// `Host` header names something other than what the guest dialled.
fn checked_authority(head: &request::Parts, target: &Target) -> Result<String, Refusal> {
    let in_uri = head
        .uri
        .authority()
        .map(|authority| authority.as_str().as_bytes());
    let in_headers = head
        .headers
        .get_all(header::HOST)
        .iter()
        .map(HeaderValue::as_bytes);

    let mut with_port = false;
    for stated in in_uri.into_iter().chain(in_headers) {
        let is_target = |authority: &Authority| {
            let host = authority.host();
            let port = authority.as_str().strip_prefix(host);
            host.parse::<HostName>()
                .is_ok_and(|host| host == target.host)
                && port.is_some_and(|port| port.is_empty() || port == format!(":{}", target.port))
        };
        let Some(authority) = Authority::try_from(stated).ok().filter(is_target) else {
            // The text before an `@` may be a password, which must stay out of the audit log.
            let name = stated
                .rsplit(|&byte| byte == b'@')
                .next()
                .unwrap_or_default();
            let user = if name.len() < stated.len() {
                "...@"
            } else {
                ""
            };
            return Err(Refusal::forbidden(format!(
                "the request asks for another host, {user}{}",
                name.escape_ascii()
            )));
        };
        with_port |= authority.port().is_some();
    }
    Ok(if with_port {
        target.to_string()
    } else {
        target.host.bracketed()
    })
}

/// Returns the name of the request's first override header or query key, if it has one.
fn find_override(head: &request::Parts) -> Option<String> {
    // Behind CGI, `_` and `-` are the same in a header's name.
    let mut names = head
        .headers
        .keys()
        .map(|name| name.as_str().replace('_', "-"));
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let mut keys = query.map(|(key, _)| key.to_ascii_lowercase());
    names
        .find(|name| OVERRIDE_HEADERS.contains(&name.as_str()))
        .or_else(|| keys.find(|key| OVERRIDE_KEYS.contains(&key.as_str())))
}

/// Returns whether an `Upgrade` to the protocol `name` is forwarded.
///
/// Other upgrade headers are dropped, which a client must take as a refusal to switch. After `h2c`
/// in particular, the client could send requests that the proxy never sees.
fn may_switch_to(name: &HeaderValue, narrowed: bool) -> bool {
    match name.as_bytes().to_ascii_lowercase().as_slice() {
        b"websocket" => true,
        // The streams of `kubectl exec` and `docker attach`.
        b"spdy/3.1" | b"tcp" => !narrowed,
        _ => false,
    }
}

/// Sets the two headers that ask for, or confirm, a switch to the protocol `name`.
fn set_upgrade(headers: &mut HeaderMap, name: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, name);
}

/// Removes the hop-by-hop headers, and the `Content-Length` of a chunked body. Fails on any other
/// transfer coding.
fn remove_hop_by_hop(headers: &mut HeaderMap) -> Result<(), &'static str> {
    let codings: Vec<_> = header_tokens(headers, header::TRANSFER_ENCODING).collect();
    match codings.as_slice() {
        [] => {}
        [only] if only.eq_ignore_ascii_case(b"chunked") => {
            headers.remove(header::CONTENT_LENGTH);
        }
        _ => return Err("the only transfer coding supported is chunked"),
    }

    let named = header_tokens(headers, header::CONNECTION)
        .filter_map(|name| HeaderName::from_bytes(name).ok());
    for name in named.collect::<Vec<_>>() {
        headers.remove(name);
    }
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    Ok(())
}

/// Joins the `Cookie` headers into one. HTTP/2 may split them, and HTTP/1.1 may not (RFC 9113,
/// section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) -> Result<(), Refusal> {
    let cookies: Vec<_> = headers
        .get_all(header::COOKIE)
        .iter()
        .map(HeaderValue::as_bytes)
        .collect();
    if cookies.len() > 1 {
        let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..])).map_err(malformed)?;
        headers.insert(header::COOKIE, joined);
    }
    Ok(())
}

fn malformed(cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(
        StatusCode::BAD_REQUEST,
        format!("the request is malformed: {cause}"),
    )
}
