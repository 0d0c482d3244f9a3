//! A guest's requests to open a URL or to set the clipboard on the host.
//!
//! The library only validates and queues these requests. The program that shows one to the user
//! also carries it out.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use serde::{Deserialize, Serialize};
use url::Url;

const MAX_URL_BYTES: usize = 8 << 10;
pub(crate) const MAX_CLIPBOARD_BYTES: usize = 64 << 10;

/// Something that the guest would like done on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Request {
    /// Open a page in the browser.
    Open {
        /// An `http` or `https` URL, in ASCII, as a browser would read it.
        url: String,
    },
    /// Put text on the clipboard.
    Copy {
        /// The text. Its only control characters are tabs and line ends.
        text: String,
    },
}

/// Why a request is refused before the user sees it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The URL is not `http` or `https`. Any other scheme could start a program or read a file on
    /// the host.
    #[error(
        "only http and https URLs can be opened on the host. Serve a file over HTTP, and publish the port"
    )]
    NotWeb,
    /// The URL has user info, which can make it look like another site's URL.
    #[error("a URL with a user name or a password cannot be opened on the host")]
    Credentials,
    /// The text is not UTF-8 or has control characters. An escape sequence could end a terminal's
    /// bracketed paste, so that the rest runs as a command.
    #[error("only plain text can be copied. Write anything else to a file in the workspace")]
    NotText,
    /// The URL or the text is over this many bytes.
    #[error("that is over {} KiB. Write it to a file in the workspace", .0 >> 10)]
    TooLong(usize),
    /// This many requests are waiting already.
    #[error("{0} requests are waiting for the user already")]
    TooMany(usize),
}

impl Request {
    /// Makes a request to open `url`, which comes from the guest, and normalizes the URL. Fails
    /// unless it is an `http` or `https` URL of at most 8 KiB, without a user name or a password.
    pub fn open(url: &[u8]) -> Result<Self, Refusal> {
        if url.len() > MAX_URL_BYTES {
            return Err(Refusal::TooLong(MAX_URL_BYTES));
        }
        let url = str::from_utf8(url).map_err(|_| Refusal::NotWeb)?;
        let url = Url::parse(url).map_err(|_| Refusal::NotWeb)?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(Refusal::NotWeb);
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Refusal::Credentials);
        }
        Ok(Self::Open { url: url.into() })
    }

    /// Makes a request to put `text` on the clipboard. Fails unless it is plain text of at most 64
    /// KiB.
    pub fn copy(text: &[u8]) -> Result<Self, Refusal> {
        if text.len() > MAX_CLIPBOARD_BYTES {
            return Err(Refusal::TooLong(MAX_CLIPBOARD_BYTES));
        }
        let text = str::from_utf8(text).map_err(|_| Refusal::NotText)?;
        let is_unsafe = |character: char| character.is_control() && !"\t\n\r".contains(character);
        if text.contains(is_unsafe) {
            return Err(Refusal::NotText);
        }
        Ok(Self::Copy { text: text.into() })
    }

    /// Returns a short description that is safe to print, such as "copy 5 bytes to the clipboard".
    pub fn headline(&self) -> String {
        match self {
            Self::Open { url } => {
                // `Request::open` has parsed this URL before, so the origin is not empty.
                let origin = Url::parse(url).map(|url| url.origin().ascii_serialization());
                format!("open a page of {}", origin.unwrap_or_default())
            }
            Self::Copy { text } => format!("copy {} bytes to the clipboard", text.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only web pages can be opened, and their URLs are shown as a browser reads them.
    #[test]
    fn only_web_urls_can_be_opened() {
        let open = |url: &str| Request::open(url.as_bytes());
        for (given, shown) in [
            (
                "HTTPS://Example.com/a b\x1b[m",
                "https://example.com/a%20b%1B[m",
            ),
            ("https://еxample.com", "https://xn--xample-2of.com/"),
            ("http://a.test\\@b.test/", "http://a.test/@b.test/"),
        ] {
            assert_eq!(open(given), Ok(Request::Open { url: shown.into() }));
        }
        for url in [
            "file:///etc/passwd",
            "vscode://x",
            "javascript:1",
            "--help",
            "a.html",
            "",
        ] {
            assert_eq!(open(url), Err(Refusal::NotWeb), "{url}");
        }
        assert_eq!(open("https://bank.test@a.test/"), Err(Refusal::Credentials));
        let long = format!("https://a.test/{}", "x".repeat(MAX_URL_BYTES));
        assert_eq!(open(&long), Err(Refusal::TooLong(MAX_URL_BYTES)));
    }

    #[test]
    fn only_plain_text_can_be_copied() {
        assert!(Request::copy("grüße\tone\r\ntwo\n".as_bytes()).is_ok());
        for text in [&b"a\x1b[201~id\n"[..], b"\xc2\x9b", b"\xff", b"\0"] {
            assert_eq!(Request::copy(text), Err(Refusal::NotText));
        }
        let long = vec![b'x'; MAX_CLIPBOARD_BYTES + 1];
        assert_eq!(
            Request::copy(&long),
            Err(Refusal::TooLong(MAX_CLIPBOARD_BYTES))
        );
    }
}
