//! The guest's environment. Of the host's, only terminal, locale and time zone enter unasked.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::PathBuf;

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

/// Where the guest finds the description of the host's terminal.
const TERMINFO: &str = "/run/belljar/terminfo";
/// The most that ncurses reads of one.
const MAX_TERMINFO_BYTES: u64 = 32 << 10;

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
        .filter_map(|name| Some(pair((name, env::var_os(name)?))))
        // The empty entry stands for the image's own directories, which thus come first.
        .chain([pair(("TERMINFO_DIRS", format!(":{TERMINFO}")))])
        .filter(|_| !options.is_step());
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
        .chain(crate::recipe::variables(options).map(pair))
        .chain(named)
        .chain(placeholders.into_iter().map(pair))
        .collect()
}

fn pair((name, value): (impl AsRef<OsStr>, impl AsRef<OsStr>)) -> (OsString, OsString) {
    (name.as_ref().into(), value.as_ref().into())
}

/// What goes with the inherited variables. A step of a build must not depend on it.
pub(super) fn host_files(options: &Options) -> impl Iterator<Item = GuestFile> {
    let files = (!options.is_step()).then(|| [time_zone(), terminfo(options)]);
    files.into_iter().flatten().flatten()
}

/// The host's time zone, where it has one.
fn time_zone() -> Option<GuestFile> {
    let path = "/etc/localtime";
    Some(GuestFile {
        path: path.into(),
        contents: fs::read(path).ok()?,
    })
}

/// The compiled description of the host's terminal, since images know few of the newer ones.
fn terminfo(options: &Options) -> Option<GuestFile> {
    /// term(5): the two formats begin with 0432 and 01036.
    const MAGIC: [[u8; 2]; 2] = [[0x1a, 0x01], [0x1e, 0x02]];
    let name = env::var("TERM").ok().filter(|name| !name.contains('/'))?;
    let initial = name.chars().next().filter(char::is_ascii_alphanumeric)?;
    let entry = format!("{initial}/{name}");
    let listed = env::var_os("TERMINFO_DIRS").unwrap_or_default();
    let directories = (env::var_os("TERMINFO").map(PathBuf::from).into_iter())
        .chain(env::home_dir().map(|home| home.join(".terminfo")))
        .chain(env::split_paths(&listed))
        .chain(["/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo"].map(PathBuf::from));
    let contents = directories
        .filter(|directory| directory.is_absolute() && !directory.starts_with(&options.workspace))
        .map(|directory| directory.join(&entry))
        .filter(|path| {
            fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() <= MAX_TERMINFO_BYTES)
        })
        .filter_map(|path| fs::read(path).ok())
        .find(|bytes| MAGIC.iter().any(|magic| bytes.starts_with(magic)))?;
    Some(GuestFile {
        path: format!("{TERMINFO}/{entry}"),
        contents,
    })
}
