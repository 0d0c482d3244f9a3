//! The names of the files that are masked by default, and the format of each. Case is ignored.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// How a masked file is parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// `NAME=value` statements, as the dotenv libraries read them.
    Dotenv,
    /// A script or another text, with assignments anywhere in it.
    Script,
    /// `name = value` or `name: value` lines: INI, YAML and the like.
    Settings,
    /// JSON, with or without comments.
    Json,
    /// TOML.
    Toml,
    /// The format of `.netrc`.
    Netrc,
    /// The format of `.pgpass`.
    Pgpass,
    /// Keys and certificates in PEM or PuTTY's format, or one bare token.
    Key,
    /// Any text, in which only private keys in PEM format are masked.
    Pem,
    /// A git config.
    GitConfig,
    /// A file to which git appends commands and URLs, such as a reflog.
    GitLog,
    /// A file that has no parser, such as a key store or an editor's swap file.
    Opaque,
}

/// Whole file names.
const NAMES: &[(&str, Format)] = &[
    (".authinfo", Format::Netrc),
    (".boto", Format::Settings),
    (".credentials.json", Format::Json),
    (".dockercfg", Format::Json),
    (".flaskenv", Format::Dotenv),
    (".git-credentials", Format::Script),
    (".gitconfig", Format::GitConfig),
    (".mcp.json", Format::Json),
    (".my.cnf", Format::Settings),
    (".netrc", Format::Netrc),
    (".npmrc", Format::Settings),
    (".pgpass", Format::Pgpass),
    (".pypirc", Format::Settings),
    (".s3cfg", Format::Settings),
    (".secrets", Format::Script),
    (".sentryclirc", Format::Settings),
    (".terraformrc", Format::Settings),
    (".vault-token", Format::Key),
    (".yarnrc", Format::Script),
    (".yarnrc.yml", Format::Settings),
    ("_netrc", Format::Netrc),
    ("application_default_credentials.json", Format::Json),
    ("credentials", Format::Settings),
    ("credentials.tfrc.json", Format::Json),
    ("credentials.toml", Format::Toml),
    ("cypress.env.json", Format::Json),
    ("key.json", Format::Json),
    ("key.properties", Format::Settings),
    ("keyfile.json", Format::Json),
    ("keystore.properties", Format::Settings),
    ("kubeconfig", Format::Settings),
    ("kubeconfig.yaml", Format::Settings),
    ("local.settings.json", Format::Json),
    ("mcp.json", Format::Json),
    ("mcp_config.json", Format::Json),
    ("opencode.json", Format::Json),
    ("opencode.jsonc", Format::Json),
    ("pip.conf", Format::Settings),
    ("rclone.conf", Format::Settings),
    ("sa.json", Format::Json),
    ("secrets.json", Format::Json),
    ("secrets.toml", Format::Toml),
    ("secrets.yaml", Format::Settings),
    ("secrets.yml", Format::Settings),
    ("settings.local.json", Format::Json),
];

/// Names that hold credentials only in one directory.
const IN_DIRECTORY: &[(&str, &str, Format)] = &[
    (".aws", "config", Format::Settings),
    (".azure", "accesstokens.json", Format::Json),
    (".azure", "msal_token_cache.json", Format::Json),
    (".bundle", "config", Format::Settings),
    (".claude", "settings.json", Format::Json),
    (".codex", "auth.json", Format::Json),
    (".codex", "config.toml", Format::Toml),
    (".composer", "auth.json", Format::Json),
    (".docker", "config.json", Format::Json),
    (".gemini", "oauth_creds.json", Format::Json),
    (".gemini", "settings.json", Format::Json),
    (".hg", "hgrc", Format::Settings),
    (".kube", "config", Format::Settings),
    ("containers", "auth.json", Format::Json),
    ("gcloud", "access_tokens.db", Format::Opaque),
    ("gcloud", "credentials.db", Format::Opaque),
    ("gh", "hosts.yml", Format::Settings),
];

/// The ends of names.
const SUFFIXES: &[(&str, Format)] = &[
    ("-key.json", Format::Json),
    (".env", Format::Dotenv),
    (".jks", Format::Opaque),
    (".key", Format::Key),
    (".kubeconfig", Format::Settings),
    (".p12", Format::Opaque),
    (".p8", Format::Key),
    (".pem", Format::Key),
    (".pfx", Format::Opaque),
    (".ppk", Format::Key),
    (".tfstate", Format::Json),
    (".tfvars", Format::Settings),
    ("_ecdsa", Format::Key),
    ("_ed25519", Format::Key),
    ("_key.json", Format::Json),
    ("_rsa", Format::Key),
    ("credentials.json", Format::Json),
    ("deploy_key", Format::Key),
];

/// The parts of the names that Google's console gives to key files, and that their users choose.
const KEY_FILE_PARTS: [&str; 5] = [
    "client_secret",
    "firebase-adminsdk",
    "service-account",
    "service_account",
    "serviceaccount",
];

/// The words that mark a file as a model for the real one.
const EXAMPLE_WORDS: [&str; 9] = [
    "dist", "example", "examples", "sample", "samples", "schema", "template", "tmpl", "tpl",
];

/// What editors, merge tools and people append to the name of a copy.
const BACKUP_SUFFIXES: [&str; 13] = [
    "~",
    " copy",
    ".back",
    ".backup",
    ".bak",
    ".copy",
    ".old",
    ".orig",
    ".rej",
    ".save",
    ".tmp",
    "___jb_old___",
    "___jb_tmp___",
];

/// What editors append to the names of their binary swap and undo files, after a leading dot.
const SWAP_SUFFIXES: [&str; 5] = [".kate-swp", ".swn", ".swo", ".swp", ".un~"];

/// Returns the format of the file at `path`, if it is masked by default outside a git directory.
/// `top` is the name of the directory that `path` is relative to.
pub(super) fn by_default(top: &Path, path: &Path) -> Option<Format> {
    let name = lowercase_name(path);
    let parent = path.parent().filter(|dir| dir.file_name().is_some());
    let dir = lowercase_name(parent.unwrap_or(top));
    // Composer's login is at the top of a project. Deeper down, the name is often a translation's.
    if parent.is_none() && name == "auth.json" {
        return Some(Format::Json);
    }
    let of_original = |name: &str| {
        // Emacs saves `name` as `#name#`.
        let mut name = name.trim_matches('#');
        loop {
            if let Some(format) = of_name(&dir, name) {
                return Some(format);
            }
            name = without_backup_suffix(name)?;
        }
    };
    let mut swap_suffixes = SWAP_SUFFIXES.iter();
    match swap_suffixes.find_map(|suffix| name.strip_suffix(suffix)) {
        Some(edited) => of_original(edited)
            .or_else(|| of_original(edited.strip_prefix('.')?))
            .map(|_| Format::Opaque),
        None => of_original(&name),
    }
}

/// Returns the format of the file at `path` in a git directory, if it is masked.
pub(super) fn in_git_dir(path: &Path) -> Option<Format> {
    let name = lowercase_name(path);
    let dirs = || path.ancestors().skip(1).map(lowercase_name);
    let mut pairs = dirs().zip(dirs().skip(1));
    if name == "fetch_head"
        || (name.starts_with("head") && dirs().next().is_some_and(|dir| dir == "logs"))
        || pairs.any(|(dir, parent)| dir == "refs" && parent == "logs")
    {
        return Some(Format::GitLog);
    }
    if dirs()
        .take_while(|dir| dir != ".git")
        .any(|dir| dir == "refs")
    {
        return None;
    }
    match name.trim_matches(['.', '#', '~']).split('.').next()? {
        "config" if SWAP_SUFFIXES.iter().any(|end| name.ends_with(end)) => Some(Format::Opaque),
        "config" => Some(Format::GitConfig),
        "credentials" | "git-credentials" => Some(Format::Script),
        _ => None,
    }
}

/// Returns whether `path` is named like a model for a masked file, as `.env.example` is. A user may
/// rename such a file and then fill it in, so it must not be another name for a guest's file.
pub fn is_secret_template(path: &Path) -> bool {
    let name = lowercase_name(path);
    let parts = name.split_inclusive(['.', '-', '_']);
    let is_kept = |part: &&str| !EXAMPLE_WORDS.contains(&part.trim_end_matches(['.', '-', '_']));
    let without_word: String = parts.filter(is_kept).collect();
    let real = without_word.trim_end_matches(['.', '-', '_']);
    without_word != name
        && [real, &format!(".{real}")]
            .iter()
            .any(|it| of_name("", it).is_some())
}

/// Returns whether files are masked for being in a directory with the name of `path`.
pub(super) fn is_secret_dir(path: &Path, in_git_dir: bool) -> bool {
    let name = lowercase_name(path);
    if in_git_dir {
        return name == "logs" || (name == "refs" && path.iter().any(|dir| dir == "logs"));
    }
    name == ".ssh" || (name.starts_with('.') && IN_DIRECTORY.iter().any(|it| it.0 == name))
}

/// Returns the format that the extension of `path` suggests. It is for a file that a rule masks.
pub(super) fn by_extension(path: &Path) -> Format {
    let name = lowercase_name(path);
    of_extension(&name).unwrap_or(Format::Dotenv)
}

fn of_extension(name: &str) -> Option<Format> {
    Some(match name.rsplit_once('.')?.1 {
        "json" | "jsonc" => Format::Json,
        "toml" => Format::Toml,
        "cfg" | "cnf" | "conf" | "ini" | "properties" | "tfvars" | "yaml" | "yml" => {
            Format::Settings
        }
        "bash" | "bat" | "cjs" | "fish" | "js" | "mjs" | "nix" | "php" | "ps1" | "py" | "rb"
        | "sh" | "ts" | "zsh" => Format::Script,
        _ => return None,
    })
}

/// Returns the format of the file `name` in the directory `dir`. Both are in lower case.
fn of_name(dir: &str, name: &str) -> Option<Format> {
    // `.env`, `.env.local`, `.env-prod` and `.env (1)`, but not `.envoy`.
    let is_variant_of = |stem: &str| {
        let rest = name.strip_prefix(stem);
        rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_alphabetic()))
    };
    let format = if is_variant_of(".env") || is_variant_of(".dev.vars") {
        of_extension(name).unwrap_or(Format::Dotenv)
    } else if is_variant_of(".envrc") {
        Format::Script
    } else if is_ssh_key(name) {
        Format::Key
    } else if dir == ".ssh" || may_be_downloaded_key(name) {
        Format::Pem
    } else if name.ends_with(".json") && KEY_FILE_PARTS.iter().any(|part| name.contains(part)) {
        Format::Json
    } else {
        let named = NAMES.iter().find(|(known, _)| *known == name);
        let named = named.or_else(|| SUFFIXES.iter().find(|(end, _)| name.ends_with(end)));
        let mut in_directory = IN_DIRECTORY.iter();
        match named {
            Some(&(_, format)) => format,
            None => in_directory.find(|it| (it.0, it.1) == (dir, name))?.2,
        }
    };
    let mut words = name.split(['.', '-', '_']);
    // The key for `example.com` is a real one.
    let is_example = !matches!(format, Format::Key | Format::Pem | Format::Opaque)
        && words.any(|word| EXAMPLE_WORDS.contains(&word));
    (!is_example).then_some(format)
}

fn is_ssh_key(name: &str) -> bool {
    let is_key_name = ["id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"]
        .iter()
        .any(|stem| name.starts_with(stem));
    is_key_name && !name.ends_with(".pub")
}

/// Returns whether `name` has the form that Google's console gives to a service account's key: the
/// project's name, and 12 digits of the key's id. Bundlers name their output so too, so only a
/// private key in such a file is masked.
fn may_be_downloaded_key(name: &str) -> bool {
    let id = name
        .strip_suffix(".json")
        .and_then(|it| it.rsplit_once('-'));
    id.is_some_and(|(_, id)| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Returns the name of which `name` is a backup: `a` for `a.bak`, `a~` or `a.1`.
fn without_backup_suffix(name: &str) -> Option<&str> {
    let without_number = || {
        let (stem, number) = name.rsplit_once('.')?;
        let is_number = number.bytes().all(|b| b.is_ascii_digit() || b == b'~');
        is_number.then_some(stem)
    };
    let mut suffixes = BACKUP_SUFFIXES.iter();
    suffixes
        .find_map(|suffix| name.strip_suffix(suffix))
        .or_else(without_number)
}

fn lowercase_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    String::from_utf8_lossy(name.as_bytes()).to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_names() {
        for (format, paths) in [
            (
                Some(Format::Dotenv),
                ".env a/.ENV .env.local .env-prod prod.env .env~ #.env# .env.bak .dev.vars",
            ),
            (Some(Format::Script), ".envrc .envrc.local .env.sh"),
            (
                Some(Format::Settings),
                ".npmrc .npmrc.bak .npmrc.~1~ .pypirc .aws/credentials .kube/config",
            ),
            (
                Some(Format::Key),
                "id_rsa id_ed25519_work tls/example.com.key key.pem.orig",
            ),
            (
                Some(Format::Json),
                "serviceAccountKey.json .docker/config.json .env.json auth.json",
            ),
            (
                Some(Format::Json),
                ".mcp.json .cursor/mcp.json .claude/settings.json .claude/settings.local.json \
                 .gemini/settings.json opencode.json cypress.env.json",
            ),
            (Some(Format::Toml), ".codex/config.toml"),
            (
                Some(Format::Settings),
                "config/secrets.yml prod.tfvars a.auto.tfvars android/key.properties",
            ),
            (Some(Format::Pem), ".ssh/work a-0123456789ab.json"),
            (Some(Format::Opaque), ".env.swp .id_rsa.swp a.p12"),
            (
                None,
                ".env.example .env.local.sample example.env .envoy env.ts id_rsa.pub config \
                 package.json locales/auth.json .main.c.swp",
            ),
        ] {
            for path in paths.split_whitespace() {
                assert_eq!(by_default(Path::new(""), Path::new(path)), format, "{path}");
            }
        }
    }

    #[test]
    fn template_names() {
        let is_template = |name| is_secret_template(Path::new(name));
        let templates = ".env.example a/.env.sample.local example.env env.dist .npmrc.tpl";
        assert!(templates.split(' ').all(is_template));
        assert!(
            !".env example.rs dist schema.json"
                .split(' ')
                .any(is_template)
        );
    }

    #[test]
    fn names_in_a_git_directory() {
        for (format, paths) in [
            (
                Some(Format::GitConfig),
                ".git/config .git/config.lock .git/config~ .git/modules/a/config config.worktree",
            ),
            (
                Some(Format::GitLog),
                ".git/logs/HEAD .git/logs/refs/heads/config .git/FETCH_HEAD",
            ),
            (
                None,
                ".git/HEAD .git/refs/heads/config .git/refs/heads/a.env .git/modules/logs/index",
            ),
        ] {
            for path in paths.split(' ') {
                assert_eq!(in_git_dir(Path::new(path)), format, "{path}");
            }
        }
    }
}
