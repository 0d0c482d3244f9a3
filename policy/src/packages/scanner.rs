//! Finds the downloads that an index's answer names, as the answer streams by.
//!
//! Anyone can publish a package, and much of an answer is its author's text. So the answer is
//! really parsed, and only the fields that the index itself fills in count.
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

/// The longest JSON string or HTML tag that is kept in memory. A longer one ends the scan.
const MAX_TOKEN_BYTES: usize = 1 << 20;

/// Reads one answer of a package index.
#[doc(hidden)]
pub struct LinkScanner {
    /// `None` once the answer has turned out to be malformed.
    body: Option<Body>,
    /// Most links of an answer name the same place as the one before.
    last: Option<Download>,
}

enum Body {
    Json(Box<Json>),
    /// What has come of a tag that is not yet closed.
    Html(Vec<u8>),
}

struct Json {
    kind: IndexKind,
    parser: JsonParser<PushJsonFeeder>,
    /// The current key of each open object, and `None` for each open array.
    place: Vec<Option<String>>,
    token_bytes: usize,
}

impl LinkScanner {
    /// Whether the body of an answer for `path` could name downloads. If so, the request should ask
    /// for it whole and uncompressed.
    pub fn wants(kind: IndexKind, path: &RequestPath) -> bool {
        let path = path.loosest_reading();
        match kind {
            IndexKind::Redirects => false,
            IndexKind::Npm => !path.contains("/-/"),
            IndexKind::Pip => ![".whl", ".metadata", ".gz", ".zip"]
                .iter()
                .any(|end| path.ends_with(end)),
            IndexKind::Cargo => path.ends_with("/config.json"),
        }
    }

    /// A scanner for a successful answer with that `Content-Type`, if it could name downloads.
    pub fn new(kind: IndexKind, path: &RequestPath, content_type: &str) -> Option<Self> {
        let body = if !Self::wants(kind, path) {
            return None;
        } else if kind == IndexKind::Pip && content_type.to_ascii_lowercase().contains("html") {
            Body::Html(Vec::new())
        } else {
            let parser = JsonParser::new(PushJsonFeeder::new());
            Body::Json(Box::new(Json {
                kind,
                parser,
                place: Vec::new(),
                token_bytes: 0,
            }))
        };
        Some(Self {
            body: Some(body),
            last: None,
        })
    }

    /// Reads the next piece of the body. What it finds must be allowed before the guest gets it.
    pub fn feed(&mut self, piece: &[u8]) -> Vec<Download> {
        let mut found = Vec::new();
        let mut on_link = |link: &str| {
            if let Some(download) =
                Download::from_link(link).filter(|new| self.last.as_ref() != Some(new))
            {
                self.last = Some(download.clone());
                found.push(download);
            }
        };
        let outcome = match &mut self.body {
            Some(Body::Json(json)) => json.feed(piece, &mut on_link),
            Some(Body::Html(open_tag)) => feed_html(open_tag, piece, &mut on_link),
            None => None,
        };
        if outcome.is_none() {
            self.body = None;
        }
        found
    }
}

impl Json {
    fn feed(&mut self, mut piece: &[u8], on_link: &mut impl FnMut(&str)) -> Option<()> {
        loop {
            let event = self.parser.next_event().ok()??;
            if event != JsonEvent::NeedMoreInput {
                self.token_bytes = 0;
            }
            match event {
                JsonEvent::NeedMoreInput if piece.is_empty() => return Some(()),
                JsonEvent::NeedMoreInput if self.token_bytes > MAX_TOKEN_BYTES => return None,
                JsonEvent::NeedMoreInput => {
                    let taken = self.parser.feeder.push_bytes(piece);
                    self.token_bytes += taken;
                    piece = piece.get(taken..)?;
                }
                JsonEvent::StartObject | JsonEvent::StartArray => self.place.push(None),
                JsonEvent::EndObject | JsonEvent::EndArray => drop(self.place.pop()),
                JsonEvent::FieldName => {
                    // Every key that matters is short.
                    let key = self.parser.current_str().ok().filter(|key| key.len() < 16);
                    *self.place.last_mut()? = Some(key.unwrap_or_default().to_owned());
                }
                JsonEvent::ValueString if self.is_at_link() => {
                    let link = self.parser.current_str().ok()?;
                    on_link(&if self.kind == IndexKind::Cargo {
                        cargo_link(link)
                    } else {
                        link.to_owned()
                    });
                }
                _ => {}
            }
        }
    }

    fn is_at_link(&self) -> bool {
        let is = |key: &Option<String>, name| key.as_deref() == Some(name);
        match (self.kind, self.place.as_slice()) {
            (IndexKind::Npm, [versions, Some(_), dist, tarball]) => {
                is(versions, "versions") && is(dist, "dist") && is(tarball, "tarball")
            }
            (IndexKind::Pip, [files, None, url]) => is(files, "files") && is(url, "url"),
            (IndexKind::Cargo, [dl]) => is(dl, "dl"),
            _ => false,
        }
    }
}

/// Cargo fills `{markers}` into `dl`, or else appends the crate's name and version.
fn cargo_link(template: &str) -> String {
    match template.split_once('{') {
        Some((fixed, _)) => fixed.trim_end_matches(|c| c != '/').to_owned(),
        None => format!("{}/", template.trim_end_matches('/')),
    }
}

fn feed_html(open_tag: &mut Vec<u8>, piece: &[u8], on_link: &mut impl FnMut(&str)) -> Option<()> {
    // The simple repository API escapes `<` in attributes, so each one starts a tag.
    for part in piece.split_inclusive(|&byte| byte == b'<') {
        open_tag.extend_from_slice(part);
        if open_tag.len() > MAX_TOKEN_BYTES {
            return None;
        }
        if part.ends_with(b"<") {
            if let Some(Ok(Token::StartTag(tag))) = Tokenizer::new(open_tag.as_slice()).next()
                && tag.name.as_slice() == b"a"
                && let Some(href) = tag.attributes.get(b"href".as_slice())
            {
                on_link(&String::from_utf8_lossy(href));
            }
            open_tag.clear();
            open_tag.push(b'<');
        }
    }
    Some(())
}
