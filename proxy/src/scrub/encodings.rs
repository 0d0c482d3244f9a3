//! The encodings in which a secret or a fake credential may appear in traffic. The matchers ignore
//! case, so case variants are not listed.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};

/// Returns `value` as it is, and in URL, JSON, hex and Base64 encodings, always in the same order.
pub(crate) fn encodings(value: &str) -> Vec<Vec<u8>> {
    let form: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
    let url = form.replace('+', "%20");
    let json = value.replace('\\', r"\\").replace('"', "\\\"");
    let mut all = vec![
        value.to_owned(),
        url.replace("%2F", "/"),
        url.replace("%7E", "~"),
        url,
        form,
        json.replace('/', r"\/"),
        json.replace('+', r"\u002B"), // .NET
        json.replace('=', r"\u003d"), // Gson
        json,
        hex::encode(value),
    ];
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        // Inside a longer text, a value starts at one of three offsets from a Base64 group. For
        // each offset, keep only the characters that do not depend on the neighbouring text.
        for offset in 0..3 {
            let mut text = engine.encode([&vec![0; offset], value.as_bytes()].concat());
            text.truncate((offset + value.len()) * 4 / 3);
            all.push(text.split_off((offset * 4).div_ceil(3).min(text.len())));
        }
    }
    all.into_iter().map(String::into_bytes).collect()
}
