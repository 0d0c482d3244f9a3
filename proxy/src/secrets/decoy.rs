//! Made-up credentials, in the format that each well-known file has.

use super::leak::Canary;
use super::shape::{ALPHANUMERIC, Random, UPPER};
use crate::guest::GuestFile;

/// The file to plant at `path`, and how to know its contents again.
pub(super) fn plant(path: &str, random: &mut Random) -> (GuestFile, Canary) {
    let mut markers = Vec::new();
    let mut made_up = |prefix: &str, alphabet, len| {
        let marker = format!("{prefix}{}", random.text(alphabet, len));
        markers.push(marker.clone());
        marker
    };
    let name = path.rsplit('/').next().unwrap_or(path);
    let text = if path.ends_with(".aws/credentials") {
        super::aws::credentials_file(&made_up("AKIA", UPPER, 16), &made_up("", ALPHANUMERIC, 40))
    } else if name.starts_with("id_") || name.ends_with(".pem") || name.ends_with(".key") {
        let lines: Vec<_> = (0..5).map(|_| made_up("", ALPHANUMERIC, 64)).collect();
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
        // The hosts are made up too, so that no honest client sends a decoy by itself.
        let token = made_up("", ALPHANUMERIC, 40);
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
