//! Lets a guest get the user's attention through the terminal, with a desktop notification or the
//! bell.
//!
//! A notification is written again in the protocol that the program chose for the user's terminal.
//! Only its text is kept: no icon, button, sound, query or report of a click.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// Begins every notification, so that a guest cannot pass for a program of the host. It also keeps
/// an OSC 9 text from being read as one of ConEmu's numbered commands.
const LABEL: &str = "[sandbox]";
/// The limit on a title, and on a body.
const MAX_CHARS: usize = 256;
/// The limit on each while its chunks are collected.
const MAX_COLLECTED_BYTES: usize = 4096;

/// Allows a burst of events, and then one for each interval.
struct RateLimit {
    burst: u32,
    interval: Duration,
    /// When the whole burst is allowed again.
    rested_at: Instant,
}

impl RateLimit {
    fn new(burst: u32, interval: Duration) -> Self {
        Self {
            burst,
            interval,
            rested_at: Instant::now(),
        }
    }

    fn allows(&mut self) -> bool {
        let now = Instant::now();
        let rested_at = self.rested_at.max(now) + self.interval;
        let is_allowed = rested_at <= now + self.interval * self.burst;
        if is_allowed {
            self.rested_at = rested_at;
        }
        is_allowed
    }
}

/// The notifications and bells of one stream.
pub(crate) struct Notifications {
    notifications: RateLimit,
    bells: RateLimit,
    /// The title and the body of a kitty notification whose last chunk has not come yet.
    chunks: [Vec<u8>; 2],
}

impl Default for Notifications {
    fn default() -> Self {
        Self {
            notifications: RateLimit::new(3, Duration::from_secs(5)),
            bells: RateLimit::new(8, Duration::from_secs(1)),
            chunks: Default::default(),
        }
    }
}

impl Notifications {
    pub fn allows_bell(&mut self) -> bool {
        self.bells.allows()
    }

    /// Returns the OSC string to send in place of the one with `params`, if that completes a
    /// notification and the limit allows it.
    pub fn rewrite(&mut self, params: &[&[u8]]) -> Option<String> {
        let text = |parts: &[&[u8]]| plain_text(&parts.join(&b';'));
        let rewritten = match params {
            [b"9", command, ..] if command.iter().all(u8::is_ascii_digit) => return None,
            [b"9", message @ ..] => format!("9;{}", with_label(&text(message))),
            [b"777", b"notify", title, body @ ..] => {
                format!(
                    "777;notify;{};{}",
                    with_label(&plain_text(title)),
                    text(body)
                )
            }
            [b"99", metadata, payload @ ..] => {
                let text = self.add_kitty_chunk(metadata, payload.join(&b';'))?;
                format!("99;;{}", with_label(&text))
            }
            _ => return None,
        };
        self.notifications.allows().then_some(rewritten)
    }

    /// Handles one OSC 99. Returns the title and the body as one text, once both are complete.
    fn add_kitty_chunk(&mut self, metadata: &[u8], payload: Vec<u8>) -> Option<String> {
        let value = |key: &[u8]| {
            let mut pairs = metadata.split(|byte| *byte == b':');
            pairs.find_map(|pair| pair.strip_prefix(key))
        };
        let payload = match value(b"e=") {
            Some(b"1") => STANDARD.decode(payload).unwrap_or_default(),
            _ => payload,
        };
        let [title, body] = &mut self.chunks;
        let collected = match value(b"p=") {
            None | Some(b"title") => Some(title),
            Some(b"body") => Some(body),
            Some(_) => None,
        };
        if let Some(collected) = collected {
            collected.extend(payload);
            collected.truncate(MAX_COLLECTED_BYTES);
        }
        if value(b"d=") == Some(b"0") {
            return None;
        }
        let parts = std::mem::take(&mut self.chunks).map(|bytes| plain_text(&bytes));
        let parts = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty()));
        (!parts.is_empty()).then(|| parts.join(": "))
    }
}

/// Returns `bytes` as one short line, without controls, changes of direction or markup. It does not
/// begin with a dash, because some terminals pass it to a program.
fn plain_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            '\u{61c}' | '\u{200e}' | '\u{200f}' => {}
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            '<' => text.push('‹'),
            _ if character.is_whitespace() => text.push(' '),
            _ if character.is_control() => {}
            _ => text.push(character),
        }
    }
    shorten(text.trim_start_matches(['-', ' ']))
}

fn with_label(text: &str) -> String {
    let text = text.strip_prefix(LABEL).unwrap_or(text).trim_start();
    shorten(&format!("{LABEL} {text}"))
}

fn shorten(text: &str) -> String {
    let short: String = text.chars().take(MAX_CHARS).collect();
    short.trim_end().into()
}
