//! The files in which git keeps an unfinished rebase, `am`, cherry-pick or revert.
//!
//! Most hold only ids, messages and flags, so they are shared, and either side can finish what the
//! other began. The rest are held by name: the plan, the options that git passes to programs, and
//! every name that is not listed here.

/// The directories, in a git directory, that have these files.
pub const GIT_SEQUENCE_DIRS: [&str; 3] = ["rebase-apply", "rebase-merge", "sequencer"];

/// The files from which git takes no command, program or option. The names are from git's
/// `sequencer.c`, `builtin/rebase.c` and `builtin/am.c`.
const PLAIN_DATA: &[&str] = &[
    "abort-safety",
    "allow_rerere_autoupdate",
    "amend",
    "applying",
    "author-script",
    "cdate_is_adate",
    "current-fixups",
    "dirtyindex",
    "done",
    "drop_redundant_commits",
    "dropped",
    "end",
    "final-commit",
    "git-rebase-todo.backup",
    "head",
    "head-name",
    "ignore_date",
    "info",
    "interactive",
    "keep",
    "keep_redundant_commits",
    "last",
    "message",
    "message-fixup",
    "message-squash",
    "messageid",
    "msg",
    "msgnum",
    "next",
    "no-reschedule-failed-exec",
    "onto",
    "orig-head",
    "original-commit",
    "patch",
    "patch-merge-index",
    "quiet",
    "quoted-cr",
    "rebasing",
    "refs-to-delete",
    "rerere-autoupdate",
    "reschedule-failed-exec",
    "rewritten",
    "rewritten-list",
    "rewritten-pending",
    "scissors",
    "sign",
    "signoff",
    "squash-onto",
    "stopped-sha",
    "threeway",
    "trailer",
    "update-refs",
    "utf8",
    "verbose",
];

/// Returns whether the file `name` in one of [`GIT_SEQUENCE_DIRS`] is harmless with any content.
pub(super) fn is_plain_data(name: &[u8]) -> bool {
    let name = name.strip_suffix(b".lock").unwrap_or(name);
    // `git am` numbers its patches.
    let is_patch = !name.is_empty() && name.iter().all(u8::is_ascii_digit);
    is_patch || PLAIN_DATA.iter().any(|known| known.as_bytes() == name)
}
