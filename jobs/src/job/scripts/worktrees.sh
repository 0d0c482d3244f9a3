#!/bin/sh
# Records the files of the linked worktrees that are outside a job's directory, and so on its
# guest's own disk. Runs in that guest. Changes no ref, index or file that the job uses.
# $1 is the job's directory. The other arguments are the git directories of linked worktrees.
set -eu

top=$1
shift
for worktree; do
    checkout=$(cat "$worktree/gitdir")
    checkout=${checkout%/.git}
    case $checkout in "$top"/*) continue ;; esac
    if ! cd "$worktree" || ! cd "$checkout" 2>/dev/null || [ ! -f .git ]; then
        rm -f "$worktree/belljar-tree"
        continue
    fi
    export GIT_DIR="$worktree" GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$worktree/belljar-index"
    rm -f "$GIT_INDEX_FILE" "$GIT_INDEX_FILE.lock"
    [ ! -f "$worktree/index" ] || cp -p "$worktree/index" "$GIT_INDEX_FILE"
    git add -A
    git write-tree >"$worktree/belljar-tree.new"
    mv "$worktree/belljar-tree.new" "$worktree/belljar-tree"
done
