#!/bin/sh
# Records a copied directory as it is before the job. It runs in a guest, in that copy.
# $1 and $2 name the committer. Prints the tree, then the commit if the directory had one.
set -eu

[ -d .git ] || git init -q -b main --template=
git config user.name >/dev/null || git config user.name "$1"
git config user.email >/dev/null || git config user.email "$2"
mkdir -p .git/info
printf '\n%s\n' node_modules/ .venv/ >>.git/info/exclude

if commit=$(git rev-parse -q --verify 'HEAD^{commit}'); then
    # The job finds what was staged, and what was not, as the user left it.
    export GIT_INDEX_FILE=/tmp/index
    [ ! -f .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"
    git add -A
else
    git add -A
    git -c core.hooksPath=/dev/null commit -q --no-gpg-sign --allow-empty -m 'Start the job'
fi
tree=$(git write-tree)
# This keeps the tree through a `git gc`.
git update-ref refs/belljar/start "$tree"
echo "$tree $commit"
