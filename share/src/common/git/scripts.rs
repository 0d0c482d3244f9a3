//! Finds the scripts that a guarded file runs, such as the one that a hook's command names or that
//! `.envrc` sources. Holding the hook would be no use if the guest could rewrite its script.
//!
//! The files are shell, JSON, TOML or YAML with shell commands inside, so this reads them only as
//! words. The caller checks each candidate against the files that exist.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::path_from_bytes;

/// The words after which a path is run, even if the file is not executable.
const RUNNERS: [&str; 18] = [
    ".",
    "_.source",
    "bash",
    "bun",
    "exec",
    "node",
    "perl",
    "python",
    "python3",
    "ruby",
    "run",
    "sh",
    "source",
    "source_env",
    "source_env_if_exists",
    "ts-node",
    "tsx",
    "zsh",
];

/// The extensions of the guarded files that can have commands. So can a file without one.
const COMMAND_EXTENSIONS: [&str; 9] = [
    "bash", "json", "jsonc", "local", "sh", "toml", "yaml", "yml", "zsh",
];

/// A word that may name a script.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Candidate<'a> {
    /// The word, without a leading variable such as `$PROJECT_DIR/`.
    pub(super) path: &'a Path,
    /// Whether an interpreter or `source` comes before it. If not, it must be executable.
    pub(super) has_runner: bool,
}

impl Candidate<'_> {
    /// Returns whether the word names a script even if there is no such file yet. That is not so
    /// for `build` in `npm run build`.
    pub(super) fn is_surely_a_script(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().as_bytes();
        name.ends_with(b".sh") || (self.has_runner && name.contains(&b'.'))
    }
}

/// Returns whether the file at `path` may have commands, going by its name.
pub(super) fn may_have_commands(path: &Path) -> bool {
    let is_known = |extension: &&str| path.extension().is_some_and(|it| it == *extension);
    path.extension().is_none() || COMMAND_EXTENSIONS.iter().any(is_known)
}

/// Returns the words in `text` that may name a script, outside comment lines.
pub(super) fn candidates(text: &[u8]) -> Vec<Candidate<'_>> {
    let lines = text.split(|&byte| byte == b'\n');
    let words = lines
        .filter(|line| !line.trim_ascii_start().starts_with(b"#"))
        .flat_map(|line| line.split(|byte| b" \t\r\"'\\`;&|,[]=".contains(byte)))
        // These come between an interpreter and its script.
        .filter(|word| !matches!(*word, b"" | b":" | b"args" | [b'-', ..]))
        .filter(|word| !word.starts_with(b"$") || word.contains(&b'/'));

    let mut found = Vec::new();
    let mut has_runner = false;
    for word in words {
        let slash = word.iter().position(|&byte| byte == b'/');
        let after_variable = slash
            .and_then(|slash| word.split_at_checked(slash + 1))
            .filter(|(start, _)| matches!(start, [b'/'] | [b'$', ..] | [.., b')', b'/']));
        if has_runner || slash.is_some() {
            let mut add = |word| {
                let path = path_from_bytes(word);
                found.push(Candidate { path, has_runner });
            };
            if let Some((_, rest)) = after_variable {
                add(rest);
            }
            add(word);
        }
        let program = path_from_bytes(word).file_name();
        let program = program.map_or(word, OsStrExt::as_bytes);
        has_runner = RUNNERS.iter().any(|runner| program == runner.as_bytes());
    }
    found
}
