//! Finds the secrets that can be recognised in any text, whatever its format.

use crate::classify::{self, NameKind};
use crate::{Span, pattern, slice};

/// A URL in a text.
pub(crate) struct Url {
    pub whole: Span,
    /// The host, with any port.
    pub host: Span,
    /// The password, and the user's name if that is a token.
    pub credentials: Vec<Span>,
    /// The path and the query.
    pub rest: Span,
}

/// Returns the body of each private key, in PEM or PuTTY's format. A key that is cut off ends with
/// the text.
pub(crate) fn private_keys(text: &[u8]) -> impl Iterator<Item = Span> {
    let key = pattern!(
        r"(?s)-{4,5} ?BEGIN [\w ]*(?:PRIVATE KEY|Static key)[\w ]*-{4,5}(.*?)(?:----|\z)|Private-Lines: *\d+(.*?)(?:Private-MAC|\z)"
    );
    let found = key.captures_iter(text);
    found.filter_map(|found| Some(found.get(1).or(found.get(2))?.range()))
}

/// Returns the tokens that have a well-known form.
pub(crate) fn known_tokens(text: &[u8]) -> impl Iterator<Item = Span> {
    let token = pattern!(concat!(
        r"\b(?:gh[pousr]_[[:alnum:]]{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}|sk-[\w-]{20,}",
        r"|[rs]k_(?:live|test)_\w{8,}|whsec_\w{16,}|xox[abeprs]-[\w-]{12,}|pypi-[\w-]{30,}",
        r"|(?:npm|hf)_[[:alnum:]]{30,}|AIza[\w-]{30,}|A[KS]IA[A-Z0-9]{16,}",
        r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"
    ));
    token.find_iter(text).map(|found| found.range())
}

/// Returns the runs in `span` that look like generated keys. URLs are left out.
pub(crate) fn random_runs(text: &[u8], span: &Span) -> Vec<Span> {
    // The first three alternatives keep a run from starting inside an escape or a URL.
    let run = pattern!(r"\\u....|\\.|[\w+]+://\S*|([\w+/-]{16,})");
    let runs = run.captures_iter(slice(text, span));
    let random = runs
        .filter_map(|found| found.get(1))
        .filter(|run| classify::looks_random(run.as_bytes()));
    random.map(|run| within(span, run.range())).collect()
}

/// Returns the values of the pairs in `span` that are named like secrets, as in a connection
/// string, a query, a command line or embedded JSON.
pub(crate) fn secret_pairs(text: &[u8], span: &Span) -> Vec<Span> {
    let pair = pattern!(
        r#"([A-Za-z_][\w.-]*)(?:\\*["'])?[ \t]*([=:])[ \t]*(?:\\*"([^"\r\n]*?)\\*"|'([^'\r\n]*)'|([^\s;&,"'?]+))"#
    );
    let pairs = pair.captures_iter(slice(text, span));
    let secrets = pairs.filter_map(|found| {
        let name = found.get(1)?.as_bytes();
        let value = (3..=5).find_map(|index| found.get(index))?;
        // In a sentence, a colon is followed by a word or a link.
        let is_prose = found.get(2)?.as_bytes() == b":"
            && found.get(5).is_some()
            && pattern!(r"^(?:[A-Za-z]+\W?$|https?://|<)").is_match(value.as_bytes());
        let is_secret = classify::name_kind(name) == NameKind::Secret
            && !classify::is_setting(name, value.as_bytes());
        (is_secret && !is_prose).then(|| within(span, value.range()))
    });
    secrets.collect()
}

/// Returns every URL in `text`.
pub(crate) fn urls(text: &[u8]) -> impl Iterator<Item = Url> {
    let mut schemes = pattern!(r"[A-Za-z][A-Za-z0-9+]*://")
        .find_iter(text)
        .peekable();
    std::iter::from_fn(move || {
        let scheme = schemes.next()?;
        let limit = schemes.peek().map_or(text.len(), |next| next.start());
        let after = slice(text, &(scheme.end()..limit));
        let is_end = |byte: &u8| byte.is_ascii_whitespace() || *byte == b'"';
        let end = scheme.end() + after.iter().position(is_end).unwrap_or(after.len());
        let is_web = scheme.as_bytes().to_ascii_lowercase().starts_with(b"http");
        Some(parse_url(text, scheme.start(), scheme.end()..end, is_web))
    })
}

/// Parses the URL that starts at `start`, and has `body` after its `://`. People leave `@`, `/` and
/// `#` in passwords unescaped, and some clients accept that, so a URL parser would cut them short.
fn parse_url(text: &[u8], start: usize, body: Span, is_web: bool) -> Url {
    let bytes = slice(text, &body);
    let standard = pattern!(r"^([^/?#]*)@(?:localhost|\[|[\w-]+[.:])");
    let lenient = pattern!(r"^([^/?#:]*:.*[^/]|[^/?#]*)@");
    let has_port = is_web && pattern!(r"^[^/?#:@]*:\d+(?:[/?#]|$)").is_match(bytes);
    let found = standard.captures(bytes);
    let found = found.or_else(|| lenient.captures(bytes).filter(|_| !has_port));
    let user_info = found.and_then(|found| found.get(1));

    let host_start = body.start + user_info.map_or(0, |info| info.end() + 1);
    let host = pattern!(r"^[\w.:\[\]-]*").find(slice(text, &(host_start..body.end)));
    let host_end = host_start + host.map_or(0, |host| host.end());

    let mut credentials = Vec::new();
    if let Some(info) = user_info {
        let colon = info.as_bytes().iter().position(|&byte| byte == b':');
        let user = body.start..body.start + colon.unwrap_or(info.len());
        let password = (user.end + 1).min(host_start - 1)..host_start - 1;
        let name = slice(text, &user);
        let has_no_password = [&b""[..], b"x-oauth-basic"].contains(&slice(text, &password));
        let may_be_token =
            name.len() >= 20 || (name.len() >= 12 && name.iter().any(u8::is_ascii_digit));
        if classify::looks_random(name) || (is_web && has_no_password && may_be_token) {
            credentials.push(user);
        }
        if !has_no_password {
            credentials.push(password);
        }
    }
    Url {
        whole: start..body.end,
        host: host_start..host_end,
        credentials,
        rest: host_end..body.end,
    }
}

/// Returns the segments of a URL's path and query that look like generated keys, as a webhook's do.
pub(crate) fn random_segments(text: &[u8], url: &Url) -> Vec<Span> {
    let segments = pattern!(r"\\.|[\w%-]{16,}").find_iter(slice(text, &url.rest));
    // A webhook has no other secret, and by chance its key may look like words.
    let is_hook = pattern!(r"hooks?[./]").is_match(slice(text, &url.whole));
    let random = segments.filter(|segment| {
        let bytes = segment.as_bytes();
        classify::looks_random(bytes) || (is_hook && bytes.iter().any(u8::is_ascii_uppercase))
    });
    random.map(|it| within(&url.rest, it.range())).collect()
}

/// Converts `inner`, which is relative to `outer`, to a span of the whole text.
pub(crate) fn within(outer: &Span, inner: Span) -> Span {
    outer.start + inner.start..outer.start + inner.end
}
