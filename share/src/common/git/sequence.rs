//! Judges the files of an unfinished rebase, `am`, cherry-pick or revert from which git takes
//! commands and options. One that is *harmless* makes `--continue` on the host run no program of
//! the guest's choosing, and write no file outside the checkout.

use super::Config;

/// The files that list the remaining steps.
const PLANS: [&str; 2] = ["git-rebase-todo", "todo"];

/// Every command of a plan but `exec`, with its short form.
const STEPS: &[&str] = &[
    "b",
    "break",
    "d",
    "drop",
    "e",
    "edit",
    "f",
    "fixup",
    "l",
    "label",
    "m",
    "merge",
    "noop",
    "p",
    "pick",
    "r",
    "reset",
    "revert",
    "reword",
    "s",
    "squash",
    "t",
    "u",
    "update-ref",
];

/// Git's own merge strategies. For any other name it runs the program `git-merge-NAME`.
const STRATEGIES: &[&str] = &["octopus", "ort", "ours", "recursive", "resolve", "subtree"];

/// The values of `-X`. Some strategies pass any other on to commands that can write a file.
const STRATEGY_OPTIONS: &[&str] = &[
    "diff-algorithm",
    "find-renames",
    "histogram",
    "ignore-all-space",
    "ignore-cr-at-eol",
    "ignore-space-at-eol",
    "ignore-space-change",
    "no-renames",
    "no-renormalize",
    "ours",
    "patience",
    "rename-threshold",
    "renormalize",
    "subtree",
    "theirs",
];

/// The long options that `git am` stores for `git apply`, which has others that write any file.
const APPLY_OPTIONS: &[&str] = &[
    "--directory",
    "--exclude",
    "--ignore-space-change",
    "--ignore-whitespace",
    "--include",
    "--reject",
    "--whitespace",
];

/// The keys of `sequencer/opts` that are harmless with any value.
const SWITCHES: &[&str] = &[
    "allow-empty",
    "allow-empty-message",
    "allow-ff",
    "allow-rerere-auto",
    "default-msg-cleanup",
    "drop-redundant-commits",
    "edit",
    "keep-redundant-commits",
    "mainline",
    "no-commit",
    "record-origin",
    "signoff",
];

/// Returns whether the file `name` lists the remaining steps.
pub(crate) fn is_plan(name: &str) -> bool {
    PLANS.contains(&name)
}

/// Returns whether the file `name` is harmless with the content `text`. An unknown name is not.
pub(crate) fn is_harmless(name: &str, text: &[u8]) -> bool {
    if is_plan(name) {
        return !text.contains(&0) && steps(text).all(|step| is_one_of(command(step), STEPS));
    }
    let line = text.strip_suffix(b"\n").unwrap_or(text);
    match name {
        "opts" => Config::parse(text).is_some_and(|options| has_harmless_options(&options)),
        "autostash" => line.iter().all(u8::is_ascii_hexdigit),
        "strategy" => is_one_of(line, STRATEGIES),
        "strategy_opts" => all_words(line, is_strategy_option),
        "apply-opt" => all_words(line, is_apply_option),
        "gpg_sign_opt" => line.strip_prefix(b"-S").is_some_and(is_key_id),
        _ => false,
    }
}

/// Returns the abbreviated ids of the commits that the plan `text` applies.
pub(crate) fn planned_commits(text: &[u8]) -> impl Iterator<Item = &str> {
    // The id follows the command, or an option such as `-C`.
    let ids = steps(text).filter_map(|step| words(step).skip(1).find(|it| !it.starts_with(b"-")));
    ids.filter(|id| id.iter().all(u8::is_ascii_hexdigit))
        .filter_map(|id| str::from_utf8(id).ok())
}

/// Returns the lines of a plan that may be steps. Comments start with a configurable character, so
/// this skips each line that starts with something that no command does.
fn steps(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    lines.filter(|line| {
        line.first()
            .is_some_and(|first| first.is_ascii() && !first.is_ascii_punctuation())
    })
}

fn command(step: &[u8]) -> &[u8] {
    words(step).next().unwrap_or_default()
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = line.split(u8::is_ascii_whitespace);
    words.filter(|word| !word.is_empty())
}

fn is_one_of(word: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| known.as_bytes() == word)
}

/// Returns whether `check` accepts each word of `line`, without its quotes. A word with anything
/// that git's unquoting could read in another way is not accepted.
fn all_words(line: &[u8], check: fn(&[u8]) -> bool) -> bool {
    words(line).all(|word| {
        let unquoted = match word {
            [b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"'] => inner,
            _ => word,
        };
        is_plain_word(unquoted) && check(unquoted)
    })
}

fn is_plain_word(word: &[u8]) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_=./*%+@".contains(byte);
    word.iter().all(is_plain)
}

/// Returns `NAME` for `NAME=VALUE`.
fn option_name(option: &[u8]) -> &[u8] {
    option.split(|&byte| byte == b'=').next().unwrap_or(option)
}

fn is_strategy_option(option: &[u8]) -> bool {
    let option = option.strip_prefix(b"--").unwrap_or(option);
    is_plain_word(option) && is_one_of(option_name(option), STRATEGY_OPTIONS)
}

fn is_apply_option(option: &[u8]) -> bool {
    match option {
        [b'-', b'C' | b'p', number @ ..] => number.iter().all(u8::is_ascii_digit),
        _ => is_one_of(option_name(option), APPLY_OPTIONS),
    }
}

/// Returns whether `key` is empty, for the user's default, or an id. It must not be a path.
fn is_key_id(key: &[u8]) -> bool {
    key.iter().all(u8::is_ascii_alphanumeric)
}

fn has_harmless_options(options: &Config) -> bool {
    options.settings().all(|(key, value)| {
        key.is_named("options", &key.name)
            && match key.name.as_str() {
                "strategy" => is_one_of(value, STRATEGIES),
                "strategy-option" => is_strategy_option(value),
                "gpg-sign" => is_key_id(value),
                name => SWITCHES.contains(&name),
            }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn harmless_and_harmful_files() {
        let plan = "pick 1a2b exec\r\n\n# x, exec <command>\n; exec\n fixup -C 3c # y\nl onto\n";
        for (name, text) in [
            ("git-rebase-todo", plan),
            ("todo", "revert 1a2b x\n"),
            ("strategy", "ort\n"),
            ("strategy_opts", " --theirs --find-renames=50%\n"),
            ("strategy_opts", "\"theirs\" \"subtree=a/b\"\n"),
            ("apply-opt", " '-p2' '--whitespace=fix' '--exclude=*.c'\n"),
            ("apply-opt", "\n"),
            ("gpg_sign_opt", "-S\n"),
            ("opts", "[options]\nsignoff = true\nstrategy-option = ours"),
        ] {
            assert!(is_harmless(name, text.as_bytes()), "{name}: {text}");
        }
        for (name, text) in [
            ("git-rebase-todo", "pick 1a2b\nexec make\n"),
            ("git-rebase-todo", "pick 1a2b\r\n \tx\tmake"),
            ("git-rebase-todo", "\x0bexec make"),
            ("git-rebase-todo", "future 1a2b"),
            ("todo", "#\0\n"),
            ("strategy", "ort/../x\n"),
            ("strategy", "ort\nx"),
            ("strategy_opts", " --index-output=/tmp/x\n"),
            ("strategy_opts", "\"ours\"\"x\"\n"),
            ("apply-opt", " '--build-fake-ancestor=/tmp/x'\n"),
            ("apply-opt", " '--unsafe-paths'\n"),
            ("gpg_sign_opt", "--directory=x\n"),
            ("gpg_sign_opt", "-S/home/me/.ssh/other\n"),
            ("autostash", "--index\n"),
            ("opts", "[options]\nstrategy = x\nstrategy = ort"),
            ("opts", "[include]\npath = ../../x"),
            ("unknown", ""),
        ] {
            assert!(!is_harmless(name, text.as_bytes()), "{name}: {text}");
        }
        assert!(planned_commits(plan.as_bytes()).eq(["1a2b", "3c"]));
    }
}
