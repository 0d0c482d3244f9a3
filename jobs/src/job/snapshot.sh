#!/bin/sh
# Commits the current state of a job's files. Runs in a guest that sees them read-only.
# GIT_DIR is a new repository that reads the job's objects, but none of the job's git configuration.
# $1 is the commit that the job started from, or empty. Prints the ID of the last commit.
set -eu

# Runs git on the job's own repository.
job_git() { git --git-dir=.git "$@"; }

git init -q --template= --object-format="$(job_git rev-parse --show-object-format)"
mkdir -p "$GIT_DIR/info"
echo "$PWD/.git/objects" >"$GIT_DIR/objects/info/alternates"
for file in shallow index info/exclude; do
    [ ! -f ".git/$file" ] || cp -p ".git/$file" "$GIT_DIR/$file"
done

head=$(job_git rev-parse -q --verify 'HEAD^{commit}') || head=$1
if [ ! -f "$GIT_DIR/index" ] || ! git ls-files >/dev/null 2>&1; then
    rm -f "$GIT_DIR/index"
    git read-tree "$head"
fi
# If one file cannot be added, still add the others. Git's warnings become a note in the result.
git -c advice.addEmbeddedRepo=false add -A --ignore-errors || true
tree=$(git write-tree)
if [ "$tree" != "$(git rev-parse "$head^{tree}")" ]; then
    head=$(git commit-tree -p "$head" -m 'Add what the job left uncommitted' "$tree")
fi
git update-ref refs/heads/result "$head"
echo "$head"
