//! The guest's environment. Of the host's, only terminal, locale and time zone enter unasked.

use std::ffi::{OsStr, OsString};

use belljar_images::ImageConfig;
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE, GuestFile};

use crate::builder::Options;

const INHERITED: [&str; 20] = [
    "TERM",
    "COLORTERM",
    "NO_COLOR",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
    "TERM_PROGRAM",
];

/// For programs that bring their own roots. Each replaces those, so each gets the whole bundle.
const BUNDLE_VARIABLES: [&str; 11] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// Every variable, from the weakest source to the strongest.
///
/// Placeholders come last, so that naming a secret's variable as well cannot bring its value in.
pub(super) fn variables(
    image: &ImageConfig,
    options: &Options,
    placeholders: Vec<(String, String)>,
) -> Vec<(OsString, OsString)> {
    let from_image = image
        .env
        .iter()
        .filter_map(|entry| entry.split_once('='))
        .map(pair);
    let inherited = INHERITED
        .into_iter()
        .filter_map(|name| Some(pair((name, std::env::var_os(name)?))));
    let bundles = BUNDLE_VARIABLES.into_iter().map(|name| (name, CA_BUNDLE));
    let trust = bundles
        .chain([("NODE_EXTRA_CA_CERTS", CA_CERTIFICATE)])
        .map(pair);
    let named = options
        .env
        .iter()
        .cloned()
        .map(|(name, value)| (name.into(), value.into()));
    from_image
        .chain(inherited)
        .chain(trust)
        .chain(options.policy.mirrors.env.iter().map(pair))
        .chain(named)
        .chain(placeholders.into_iter().map(pair))
        .collect()
}

fn pair((name, value): (impl AsRef<OsStr>, impl AsRef<OsStr>)) -> (OsString, OsString) {
    (name.as_ref().into(), value.as_ref().into())
}

/// The host's time zone, where it has one.
pub(super) fn time_zone() -> Option<GuestFile> {
    let path = "/etc/localtime";
    Some(GuestFile {
        path: path.into(),
        contents: std::fs::read(path).ok()?,
    })
}
