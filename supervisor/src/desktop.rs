//! What a guest asks of the user's desktop. The library only keeps these requests: whoever shows
//! one to the user also carries it out.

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

/// The longest URL, in bytes.
const LONGEST_URL: usize = 8 << 10;
/// The longest text for the clipboard, in bytes.
pub(crate) const LONGEST_TEXT: usize = 64 << 10;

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
        /// It has no control characters but tabs and line ends.
        text: String,
    },
}

/// Why a request is not put to the user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Any other scheme would start a program of the host's, or read one of its files.
    #[error(
        "only http and https URLs can be opened on the host. Serve a file over HTTP, and publish the port"
    )]
    NotWeb,
    /// A name before the host is how a URL poses as another site's.
    #[error("a URL with a user name or a password cannot be opened on the host")]
    Credentials,
    /// An escape could end a terminal's bracketed paste, and run what follows.
    #[error("only plain text can be copied. Write anything else to a file in the workspace")]
    NotText,
    /// It is over this many bytes.
    #[error("that is over {} KiB. Write it to a file in the workspace", .0 >> 10)]
    TooLong(usize),
    /// This many wait already.
    #[error("{0} requests are waiting for the user already")]
    TooMany(usize),
}

impl Request {
    /// A request to open `url`, as the guest spelled it.
    pub fn open(url: &[u8]) -> Result<Self, Refusal> {
        if url.len() > LONGEST_URL {
            return Err(Refusal::TooLong(LONGEST_URL));
        }
        let url = str::from_utf8(url)
            .ok()
            .and_then(|url| Url::parse(url).ok())
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(Refusal::NotWeb)?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(Refusal::Credentials);
        }
        Ok(Self::Open { url: url.into() })
    }

    /// A request to copy `text`.
    pub fn copy(text: &[u8]) -> Result<Self, Refusal> {
        if text.len() > LONGEST_TEXT {
            return Err(Refusal::TooLong(LONGEST_TEXT));
        }
        let acts = |character: char| character.is_control() && !"\t\n\r".contains(character);
        let text = str::from_utf8(text)
            .ok()
            .filter(|text| !text.contains(acts));
        Ok(Self::Copy {
            text: text.ok_or(Refusal::NotText)?.into(),
        })
    }

    /// A few words on it, safe to print.
    pub fn headline(&self) -> String {
        match self {
            Self::Open { url } => {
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

    #[test]
    fn only_web_pages_can_be_opened_and_they_are_shown_as_a_browser_reads_them() {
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
        let long = format!("https://a.test/{}", "x".repeat(LONGEST_URL));
        assert_eq!(open(&long), Err(Refusal::TooLong(LONGEST_URL)));
    }

    #[test]
    fn only_plain_text_can_be_copied() {
        assert!(Request::copy("grüße\tone\r\ntwo\n".as_bytes()).is_ok());
        for text in [&b"a\x1b[201~id\n"[..], b"\xc2\x9b", b"\xff", b"\0"] {
            assert_eq!(Request::copy(text), Err(Refusal::NotText));
        }
        let long = vec![b'x'; LONGEST_TEXT + 1];
        assert_eq!(Request::copy(&long), Err(Refusal::TooLong(LONGEST_TEXT)));
    }
}
