//! Generates decoys: files of fake credentials, in the format that each well-known file has.
//!
//! A decoy stands for no real secret. It is bait: if its contents appear in the guest's traffic, a
//! leak is reported.

use belljar_mask::placeholder::{ALPHANUMERIC, SeededRandom, UPPER};

use super::leak::Canary;
use crate::guest::GuestFile;

/// Returns the decoy file for `path`, and its canary: the random strings that identify the file's
/// contents in traffic. The file's name selects its format.
pub(super) fn generate(path: &str, random: &mut SeededRandom) -> (GuestFile, Canary) {
    let mut markers = Vec::new();
    let mut new_marker = |prefix: &str, alphabet, len| {
        let marker = format!("{prefix}{}", random.text(alphabet, len));
        markers.push(marker.clone());
        marker
    };

    let name = path.rsplit('/').next().unwrap_or(path);
    let text = if path.ends_with(".aws/credentials") {
        super::aws::credentials_file(
            &new_marker("AKIA", UPPER, 16),
            &new_marker("", ALPHANUMERIC, 40),
        )
    } else if name.starts_with("id_") || name.ends_with(".pem") || name.ends_with(".key") {
        let lines: Vec<_> = (0..5).map(|_| new_marker("", ALPHANUMERIC, 64)).collect();
        let label = if name.starts_with("id_") {
            "OPENSSH PRIVATE KEY"
        } else {
            "PRIVATE KEY"
        };
        format!(
            "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
            lines.join("\n")
        )
    } else {
        // The host names are fake too, so that no ordinary client sends a decoy by itself.
        let token = new_marker("", ALPHANUMERIC, 40);
        match name {
            ".netrc" => format!("machine deploy.internal login deploy password {token}\n"),
            ".git-credentials" => format!("https://deploy:{token}@git.internal\n"),
            ".npmrc" => format!("//npm.internal/:_authToken={token}\n"),
            ".pypirc" => format!("[internal]\nusername = __token__\npassword = {token}\n"),
            ".pgpass" => format!("db.internal:5432:*:admin:{token}\n"),
            _ if name.ends_with(".json") => format!("{{\"token\": \"{token}\"}}\n"),
            _ if name.ends_with(".yml") || name.ends_with(".yaml") => format!("token: {token}\n"),
            _ if name.ends_with(".toml") => format!("token = \"{token}\"\n"),
            _ => format!("API_TOKEN={token}\n"),
        }
    };

    let canary = Canary {
        name: path.to_owned(),
        description: format!("the decoy {path}"),
        markers,
        hosts: Vec::new(),
    };
    (
        GuestFile {
            path: path.to_owned(),
            contents: text.into(),
        },
        canary,
    )
}
