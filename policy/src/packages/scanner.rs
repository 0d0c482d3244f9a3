//! Finds the download links in a package index's response, while the response is streamed.
//!
//! Anyone can publish a package, and much of a response is text from the package's author. So the
//! scanner parses the response instead of searching it, and uses only the fields that the index
//! itself fills in.
#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use actson::feeder::PushJsonFeeder;
use actson::{JsonEvent, JsonParser};
use html5gum::{Token, Tokenizer};

use super::{Download, IndexKind};
use crate::RequestPath;

/// The longest JSON string, HTML tag or line that is kept in memory. A longer one ends the scan.
const MAX_TOKEN_BYTES: usize = 1 << 20;

/// Scans one response of a package index.
#[doc(hidden)]
pub struct LinkScanner {
    /// The parser's state, or `None` once the scan has stopped.
    body: Option<Body>,
    /// The last download found. Most links repeat the previous link's location, and are skipped.
    last: Option<Download>,
}

enum Body {
    Json(Box<JsonScanner>),
    /// The bytes received so far of a tag that is not yet complete.
    Html(Vec<u8>),
    /// The bytes received so far of a line that is not yet complete.
    Lines(Vec<u8>),
}

struct JsonScanner {
    kind: IndexKind,
    parser: JsonParser<PushJsonFeeder>,
    /// The current key of each open object, and `None` for each open array.
    key_path: Vec<Option<String>>,
    /// The bytes given to the parser since its last event.
    token_bytes: usize,
}

impl LinkScanner {
    /// Returns whether the response body for `path` could list downloads. If so, the request should
    /// ask for the whole body, uncompressed.
    pub fn can_list_downloads(kind: IndexKind, path: &RequestPath) -> bool {
        let path = path.loose_form();
        match kind {
            IndexKind::Redirects => false,
            IndexKind::Npm => !path.contains("/-/"),
            IndexKind::Pip => ![".whl", ".metadata", ".gz", ".zip"]
                .iter()
                .any(|end| path.ends_with(end)),
            IndexKind::Cargo => path.ends_with("/config.json"),
            IndexKind::Dnf => !path.ends_with(".rpm") && !path.contains("/repodata/"),
        }
    }

    /// Creates a scanner for a successful response. Returns `None` if it cannot list downloads.
    pub fn new(kind: IndexKind, path: &RequestPath, content_type: &str) -> Option<Self> {
        if !Self::can_list_downloads(kind, path) {
            return None;
        }
        let body = if kind == IndexKind::Pip && content_type.to_ascii_lowercase().contains("html") {
            Body::Html(Vec::new())
        } else if kind == IndexKind::Dnf {
            Body::Lines(Vec::new())
        } else {
            let parser = JsonParser::new(PushJsonFeeder::new());
            Body::Json(Box::new(JsonScanner {
                kind,
                parser,
                key_path: Vec::new(),
                token_bytes: 0,
            }))
        };
        Some(Self {
            body: Some(body),
            last: None,
        })
    }

    /// Scans the next chunk of the body, and returns the downloads in it. The caller must allow
    /// those before it passes the chunk to the guest.
    ///
    /// A link with the same location as the previous link is skipped. Once the body is malformed or
    /// a token is too long, this and every later call find nothing more.
    pub fn feed(&mut self, chunk: &[u8]) -> Vec<Download> {
        let mut found = Vec::new();
        let mut on_link = |link: &str| {
            if let Some(download) = Download::from_link(link)
                && self.last.as_ref() != Some(&download)
            {
                self.last = Some(download.clone());
                found.push(download);
            }
        };
        let outcome = match &mut self.body {
            Some(Body::Json(json)) => json.feed(chunk, &mut on_link),
            Some(Body::Html(partial_tag)) => feed_html(partial_tag, chunk, &mut on_link),
            Some(Body::Lines(partial_line)) => feed_lines(partial_line, chunk, &mut on_link),
            None => None,
        };
        if outcome.is_none() {
            self.body = None;
        }
        found
    }
}

impl JsonScanner {
    /// Parses `chunk`, and calls `on_link` for each download link. Returns `None` if the scan must
    /// stop, because the JSON is malformed or has ended, or a token is too long.
    fn feed(&mut self, mut chunk: &[u8], on_link: &mut impl FnMut(&str)) -> Option<()> {
        loop {
            let event = self.parser.next_event().ok()??;
            if event != JsonEvent::NeedMoreInput {
                self.token_bytes = 0;
            }
            match event {
                JsonEvent::NeedMoreInput if chunk.is_empty() => return Some(()),
                JsonEvent::NeedMoreInput if self.token_bytes > MAX_TOKEN_BYTES => return None,
                JsonEvent::NeedMoreInput => {
                    let taken = self.parser.feeder.push_bytes(chunk);
                    self.token_bytes += taken;
                    chunk = chunk.get(taken..)?;
                }
                JsonEvent::StartObject | JsonEvent::StartArray => self.key_path.push(None),
                JsonEvent::EndObject | JsonEvent::EndArray => drop(self.key_path.pop()),
                JsonEvent::FieldName => {
                    // Every key that leads to a link is short, so other keys are stored as "".
                    let key = self.parser.current_str().ok().filter(|key| key.len() < 16);
                    *self.key_path.last_mut()? = Some(key.unwrap_or_default().to_owned());
                }
                JsonEvent::ValueString if self.is_at_link() => {
                    let link = self.parser.current_str().ok()?;
                    on_link(&if self.kind == IndexKind::Cargo {
                        cargo_url_prefix(link)
                    } else {
                        link.to_owned()
                    });
                }
                _ => {}
            }
        }
    }

    /// Returns whether the current JSON value is one in which the index lists a download.
    fn is_at_link(&self) -> bool {
        let key_is = |key: &Option<String>, name| key.as_deref() == Some(name);
        match (self.kind, self.key_path.as_slice()) {
            (IndexKind::Npm, [versions, Some(_), dist, tarball]) => {
                key_is(versions, "versions") && key_is(dist, "dist") && key_is(tarball, "tarball")
            }
            (IndexKind::Pip, [files, None, url]) => key_is(files, "files") && key_is(url, "url"),
            (IndexKind::Cargo, [dl]) => key_is(dl, "dl"),
            _ => false,
        }
    }
}

/// Returns the directory that every URL made from the `dl` template starts with. Cargo replaces the
/// `{markers}` in the template, or appends the crate's name and version if there are none.
fn cargo_url_prefix(template: &str) -> String {
    match template.split_once('{') {
        Some((fixed, _)) => fixed.trim_end_matches(|c| c != '/').to_owned(),
        None => format!("{}/", template.trim_end_matches('/')),
    }
}

/// Calls `on_link` with the `href` of each `<a>` tag, once the `<` of the next tag has arrived.
/// Keeps the bytes since the last `<` in `partial_tag`. Returns `None` if the scan must stop
/// because a tag is too long.
fn feed_html(
    partial_tag: &mut Vec<u8>,
    chunk: &[u8],
    on_link: &mut impl FnMut(&str),
) -> Option<()> {
    // The simple repository API escapes `<` in attributes, so each one starts a tag.
    for part in chunk.split_inclusive(|&byte| byte == b'<') {
        partial_tag.extend_from_slice(part);
        if partial_tag.len() > MAX_TOKEN_BYTES {
            return None;
        }
        if part.ends_with(b"<") {
            if let Some(Ok(Token::StartTag(tag))) = Tokenizer::new(partial_tag.as_slice()).next()
                && tag.name.as_slice() == b"a"
                && let Some(href) = tag.attributes.get(b"href".as_slice())
            {
                on_link(&String::from_utf8_lossy(href));
            }
            partial_tag.clear();
            partial_tag.push(b'<');
        }
    }
    Some(())
}

/// Calls `on_link` with each complete line of a mirror list. A metalink has one element on a line,
/// and `on_link` gets the text of each `<url>`. Returns `None` if the scan must stop because a line
/// is too long.
fn feed_lines(
    partial_line: &mut Vec<u8>,
    chunk: &[u8],
    on_link: &mut impl FnMut(&str),
) -> Option<()> {
    for part in chunk.split_inclusive(|&byte| byte == b'\n') {
        partial_line.extend_from_slice(part);
        if partial_line.len() > MAX_TOKEN_BYTES {
            return None;
        }
        if part.ends_with(b"\n") {
            let line = String::from_utf8_lossy(partial_line);
            let line = line.trim();
            let element = line.strip_prefix("<url").and_then(|rest| {
                let (_attributes, text) = rest.split_once('>')?;
                text.strip_suffix("</url>")
            });
            on_link(element.unwrap_or(line));
            partial_line.clear();
        }
    }
    Some(())
}
