# shellcheck shell=sh disable=SC2034,SC2154,SC2164 # common.sh has variables and `set -e`.
# Records the state of a copied directory before the job starts. Runs in a guest, inside the copy.
# $1 and $2 are the name and the email address to use if the repository configures none. The other
# arguments are the checkouts inside the directory, parents first.
# Prints the ID of a tree with all the files, then the ID of HEAD if the directory had a commit.

# Writes the $START_FILE file of the repository in the current directory.
record() {
    repository=$(git --git-dir=.git rev-parse --absolute-git-dir)
    base=$(job_git rev-parse -q --verify 'HEAD^{commit}') || base=
    # Use a temporary index, so that the job finds the real index as the user left it.
    export GIT_DIR="$repository" GIT_WORK_TREE="$PWD" GIT_INDEX_FILE=/tmp/index
    rm -f "$GIT_INDEX_FILE"
    [ ! -f "$repository/index" ] || cp -p "$repository/index" "$GIT_INDEX_FILE"
    add_files "$@"
    # The reference stops `git gc` from deleting the tree.
    git update-ref refs/belljar/start "$tree"
    {
        echo "$tree $base"
        git for-each-ref --format='%(objectname) %(refname)'
        git rev-list --no-walk --all --reflog
    } >"$repository/$START_FILE"
    unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
}

[ -d .git ] || git init -q -b main --template=
git config user.name >/dev/null || git config user.name "$1"
git config user.email >/dev/null || git config user.email "$2"
shift 2
mkdir -p .git/info
printf '\n%s\n' node_modules/ .venv/ >>.git/info/exclude

top=$PWD
for nested; do
    if git --git-dir="$nested/.git" rev-parse 2>/dev/null && ! is_linked_worktree "$nested/.git"; then
        cd "$nested"
        record "$@"
    fi
done
cd "$top"
record "$@"
if [ -z "$base" ]; then
    git read-tree "$tree"
    git -c core.hooksPath=/dev/null commit -q --no-gpg-sign --allow-empty -m 'Start the job'
fi
echo "$tree $base"
