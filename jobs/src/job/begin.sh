#!/bin/sh
# Records the state of a copied directory before the job starts. Runs in a guest, inside the copy.
# $1 and $2 are the name and the email address to use if the repository configures none.
# Prints the ID of a tree with all the files, then the ID of HEAD if the directory had a commit.
set -eu

[ -d .git ] || git init -q -b main --template=
git config user.name >/dev/null || git config user.name "$1"
git config user.email >/dev/null || git config user.email "$2"
mkdir -p .git/info
printf '\n%s\n' node_modules/ .venv/ >>.git/info/exclude

if commit=$(git rev-parse -q --verify 'HEAD^{commit}'); then
    # Use a temporary index, so that the job finds the real index as the user left it.
    export GIT_INDEX_FILE=/tmp/index
    [ ! -f .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"
    git add -A
else
    git add -A
    git -c core.hooksPath=/dev/null commit -q --no-gpg-sign --allow-empty -m 'Start the job'
fi
tree=$(git write-tree)
# The reference stops `git gc` from deleting the tree.
git update-ref refs/belljar/start "$tree"
echo "$tree $commit"
