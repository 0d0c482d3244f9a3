#!/bin/sh
# Functions for begin.sh and snapshot.sh, each of which is appended to this file.
# shellcheck disable=SC2034,SC2154 # Variables are shared with those scripts.
set -eu
export LC_ALL=C GIT_LITERAL_PATHSPECS=1

# The file in a git directory that says what the repository had before the job. Its first line is
# "TREE [COMMIT]": all the files, and HEAD. Each further line is "ID [REF]".
START_FILE=belljar-start

# Runs git on the job's own repository, $repository.
job_git() { git --git-dir="$repository" "$@"; }

# Succeeds if $1 is the git directory of a linked worktree, or a file that points to one.
is_linked_worktree() {
    found=$(git --git-dir="$1" rev-parse --absolute-git-dir 2>/dev/null) && [ -f "$found/commondir" ]
}

# Succeeds if the absolute path $1 is a linked worktree, and its repository has it at that path. The
# repository cannot lead to one that was moved or copied without git.
is_known_worktree() {
    is_linked_worktree "$1/.git" && [ -f "$found/gitdir" ] &&
        [ "$(cd "$found" && realpath -m -- "$(cat gitdir)")" = "$1/.git" ]
}

# Succeeds if the relative path $1 is a submodule, now or in the commit $base.
is_submodule() {
    git config -f .gitmodules --fixed-value --get-regexp '\.path$' "$1" >/dev/null 2>&1 ||
        { [ -n "$base" ] && git ls-tree "$base" -- "$1" | grep -q ^160000; }
}

# Adds every file in the current directory to the index, and sets $tree. Sets $unread if a file
# cannot be added. The arguments are the job's checkouts, parents first. The files of a nested one
# are added like any others, unless it is a submodule or a known worktree.
add_files() {
    skipped=
    for checkout; do
        case $checkout in "$PWD"/*) ;; *) continue ;; esac
        case $checkout in "${skipped:-//}"/*) continue ;; esac
        name=${checkout#"$PWD"/}
        if is_known_worktree "$checkout" || is_submodule "$name"; then
            skipped=$checkout
        else
            # Git enters a nested repository only if the index has an entry in it. This entry has
            # no file, so `git add` removes it again.
            git update-index --add --replace --cacheinfo 100644 \
                "$(git hash-object -w --stdin </dev/null)" "$name/.belljar-absent"
        fi
    done
    git add -A --no-warn-embedded-repo --ignore-errors || unread=1
    for checkout; do
        case $checkout in "$PWD"/*) ;; *) continue ;; esac
        if is_known_worktree "$checkout"; then
            git update-index --force-remove -- "${checkout#"$PWD"/}"
        fi
    done
    tree=$(git write-tree)
}
unread=
