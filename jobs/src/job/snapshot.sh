#!/bin/sh
# Commits a job's files as they are now. It runs in a guest that sees them read-only.
# GIT_DIR is a new repository that borrows the job's objects, and none of its configuration.
# $1 is the commit that the job began with, if there was one. Prints the last commit.
set -eu
job() { git --git-dir=.git "$@"; }

git init -q --template= --object-format="$(job rev-parse --show-object-format)"
mkdir -p "$GIT_DIR/info"
echo "$PWD/.git/objects" >"$GIT_DIR/objects/info/alternates"
for file in shallow index info/exclude; do
    [ ! -f ".git/$file" ] || cp -p ".git/$file" "$GIT_DIR/$file"
done

head=$(job rev-parse -q --verify 'HEAD^{commit}') || head=$1
if [ ! -f "$GIT_DIR/index" ] || ! git ls-files >/dev/null 2>&1; then
    rm -f "$GIT_DIR/index"
    git read-tree "$head"
fi
# One file that cannot be added must not cost all the others. What git says goes into the result.
git -c advice.addEmbeddedRepo=false add -A --ignore-errors || true
tree=$(git write-tree)
if [ "$tree" != "$(git rev-parse "$head^{tree}")" ]; then
    head=$(git commit-tree -p "$head" -m 'Add what the job left uncommitted' "$tree")
fi
git update-ref refs/heads/result "$head"
echo "$head"
