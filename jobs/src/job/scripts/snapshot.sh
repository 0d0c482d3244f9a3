# shellcheck shell=sh disable=SC2154,SC2164,SC2185 # common.sh has variables and `set -e`.
# Commits the current state of one of a job's repositories, and finds the rest of its work there.
# Runs in a guest that sees the job's files read-only.
#
#   GIT_DIR  becomes a new repository with the job's objects, but none of its configuration
#   $1       the job's checkout, or the git directory of a submodule, which may have no checkout
#   $2, $3   for the top repository, the tree and the commit (if any) from before the job
#   $4...    the checkouts inside the job's directory, parents first
#
# Prints the lines that manifest.rs describes, or nothing if a nested repository has no work. Leaves
# the header of a bundle in $GIT_DIR/bundle-header, and its revisions in $GIT_DIR/bundle-revisions.
# With WITH_IGNORED set, $GIT_DIR/ignored-files lists the top repository's ignored files to save.

MAX_IGNORED_FILES=100000
MAX_IGNORED_BYTES=$((512 << 20))

checkout_dir=$1 start=$2 base=$3 is_top=${2:+1}
shift 3
rm -rf "$GIT_DIR"
mkdir -p "$GIT_DIR/info" "$GIT_DIR/job"
lists=$GIT_DIR/job
for list in before refs candidates; do : >"$lists/$list"; done

repository=$checkout_dir/.git
if [ -z "$is_top" ] && [ ! -e "$repository" ]; then
    repository=$checkout_dir checkout_dir=
    # A submodule that has a checkout is recorded through that.
    if used=$(git config -f "$repository/config" core.worktree) && [ -e "$repository/$used/.git" ]; then
        exit 0
    fi
fi
cd "${checkout_dir:-$lists}"
export GIT_WORK_TREE="$PWD"
if [ -z "$is_top" ] && { ! job_git rev-parse 2>/dev/null || is_linked_worktree "$repository"; }; then
    exit 0
fi
repository=$(job_git rev-parse --absolute-git-dir)
format=$(job_git rev-parse --show-object-format)
git init -q --template= --object-format="$format"
echo "$repository/objects" >"$GIT_DIR/objects/info/alternates"
for file in shallow info/exclude; do
    [ ! -f "$repository/$file" ] || cp -p "$repository/$file" "$GIT_DIR/$file"
done
job_git for-each-ref --format='%(objectname) %(refname)' >"$lists/all"
job_head=$(job_git rev-parse -q --verify 'HEAD^{commit}') || job_head=
# The job wrote whichever file has changed later than this one.
began=$repository/$START_FILE
if [ ! -f "$began" ]; then
    began=$lists/began
    touch -d @0 "$began"
fi

# Prints the first word of each line of the given files, as a revision to exclude.
negate() { sed 's/ .*//; s/^/^/' "$@"; }
# Prints the lines of stdin that are not in the file $1.
without() { grep -vxFf "$1" || [ $? = 1 ]; }

# Lists what a repository that the job made has fetched from elsewhere, and sets $base to the
# newest such commit under HEAD.
list_fetched() {
    sed -n '\| refs/remotes/|p' "$lists/all" >>"$lists/before"
    [ ! -f "$GIT_DIR/shallow" ] || cat "$GIT_DIR/shallow" >>"$lists/before"
    # A clone packs the tags that it fetches, and no branch. Only `git gc` packs those too.
    if [ -s "$lists/before" ] && [ -f "$repository/packed-refs" ] &&
        ! grep -q ' refs/heads/' "$repository/packed-refs"; then
        sed -n '\| refs/tags/|p' "$repository/packed-refs" >>"$lists/before"
    fi
    [ -s "$lists/before" ] || return 0

    negate "$lists/before" >"$lists/fetched"
    sed -n '\| refs/heads/|p' "$lists/all" | while read -r id name; do
        [ -n "$(git rev-list -1 "$id" --stdin <"$lists/fetched")" ] || echo "$id $name"
    done >>"$lists/before"
    [ -n "$job_head" ] || return 0
    git rev-list --boundary "$job_head" --stdin <"$lists/fetched" >"$lists/own"
    base=$job_head
    [ ! -s "$lists/own" ] || base=$(sed -n '/^-/{s///p;q;}' "$lists/own")
}

# Sets $tree to the files in the current directory. $1 is its git directory, $2 is its HEAD or
# empty, and the other arguments are for add_files.
read_checkout() {
    rm -f "$GIT_DIR/index"
    [ ! -f "$1/index" ] || cp -p "$1/index" "$GIT_DIR/index"
    if [ ! -f "$GIT_DIR/index" ] || ! git ls-files >/dev/null 2>&1; then
        rm -f "$GIT_DIR/index"
        git read-tree "${2:---empty}"
    fi
    # `git add` skips a file with one of these two marks, even if the job wrote it. Those of a sparse
    # checkout do not exist, which `find` reports.
    git ls-files -vz | sed -zn 's|^[a-zS] |./|p' >"$lists/marked"
    if [ -s "$lists/marked" ]; then
        find -files0-from "$lists/marked" -prune -cnewer "$began" -print0 >"$lists/written" 2>/dev/null || :
        git update-index -z --no-assume-unchanged --stdin <"$lists/written"
        git update-index -z --no-skip-worktree --stdin <"$lists/written"
    fi
    shift 2
    add_files "$@"
}

# Prints what git ignores in the current directory. The arguments are options for git.
ignored_paths() { git "$@" ls-files -z --others --ignored --exclude-standard --directory; }

# Lists the ignored files that the job wrote, smallest first, up to the limits. Leaves out caches and
# installed packages. The checkouts among the arguments are recorded by themselves, so only what they
# ignore is listed. One that git cannot read, or has lost track of, is an ordinary directory.
list_ignored() {
    ignored_paths >"$lists/ignored"
    for checkout; do
        shift
        ! is_linked_worktree "$checkout/.git" || is_known_worktree "$checkout" || continue
        ignored_paths -C "$checkout" --git-dir=.git --work-tree=. -c core.fsmonitor=false \
            >"$lists/nested-ignored" 2>/dev/null || continue
        set -- "$@" -o -samefile "$checkout"
        # shellcheck disable=SC2016 # The inner shell expands these.
        xargs -0r sh -c 'for path; do printf "%s\0" "${0#./}/$path"; done' "./${checkout#"$PWD"/}" \
            <"$lists/nested-ignored" >>"$lists/ignored"
    done
    sort -zu -o "$lists/ignored" "$lists/ignored"
    head -zn 100 "$lists/ignored" | tr '\n\0' '?\n' | sed 's/^/ignored /'
    # A directory that ignores itself is listed together with each of its entries.
    # shellcheck disable=SC2016 # The inner shell expands these.
    sed -zE '\@(^|/)(node_modules|\.venv|__pycache__)/@d; s|^|./|' "$lists/ignored" | xargs -0r sh -c '
        for path; do
            for dir in "$path" "${path%/?*}"; do
                [ ! -e "$dir/CACHEDIR.TAG" ] && [ ! -e "$dir/pyvenv.cfg" ] || continue 2
            done
            printf "%s\0" "$path"
        done' sh >"$lists/ignored-roots"
    [ -s "$lists/ignored-roots" ] || return 0

    find -files0-from "$lists/ignored-roots" \
        \( -name .git -o -name node_modules -o -name .venv -o -name __pycache__ "$@" \) -prune -o \
        \( -type f -o -type l \) -cnewer "$began" -printf '%s %p\0' |
        sort -zu -k1,1n -k2 >"$lists/ignored-sizes"
    counts=$(cut -zd' ' -f1 "$lists/ignored-sizes" | tr '\0' '\n' |
        awk -v files="$MAX_IGNORED_FILES" -v bytes="$MAX_IGNORED_BYTES" '
            (total += $1) <= bytes && NR <= files { saved = NR }
            END { print saved + 0, NR - saved }')
    head -zn "${counts% *}" "$lists/ignored-sizes" | cut -zd/ -f2- >"$GIT_DIR/ignored-files"
    echo "ignored-files $counts"
}

# Prints a commit that has $tree: the commit $1 if it does, or else a new one on top of it.
commit_files() {
    if [ -n "$1" ] && [ "$tree" = "$(git rev-parse "$1^{tree}")" ]; then
        echo "$1"
    else
        git commit-tree ${1:+-p "$1"} -m 'Add what the job left uncommitted' "$tree"
    fi
}

# Prints a commit that has the job's commits on top of $edits, the user's uncommitted edits. A job
# that commits everything has committed those too, and they must not pass for its own.
move_onto_edits() {
    if ! git merge-base --is-ancestor "$base" "$head" ||
        [ -n "$(git rev-list --merges -1 "$base..$head")" ]; then
        git commit-tree -p "$edits" -p "$head" -m "Merge the job's commits" "$tree"
        return
    fi
    moved=$edits
    for commit in $(git rev-list --reverse "$base..$head"); do
        git read-tree "$edits"
        git diff-tree -r --no-renames "$base" "$commit" |
            sed 's/^:[0-7]* \([0-7]*\) [0-9a-f]* \([0-9a-f]*\) [A-Z]/\1 \2/' |
            git update-index --index-info
        moved=$({
            printf 'tree %s\nparent %s\n' "$(git write-tree)" "$moved"
            git cat-file commit "$commit" | sed '1,/^$/{/^tree /d;/^parent /d;/^gpgsig/d;/^ /d;}'
        } | git hash-object -t commit -w --stdin)
    done
    echo "$moved"
}

# What there was before the job.
if [ -f "$repository/$START_FILE" ]; then
    [ -n "$is_top" ] || read -r start base <"$repository/$START_FILE"
    sed 1d "$repository/$START_FILE" >"$lists/before"
elif [ -z "$is_top" ]; then
    list_fetched
fi
start=${start:-${base:-$(git mktree </dev/null)}}
start=$(git rev-parse --verify "$start^{tree}")

# The files, as the commit $head.
head=${job_head:-$base}
if [ -n "$checkout_dir" ]; then
    read_checkout "$repository" "$head" "$@"
    [ -z "$is_top" ] || [ -z "${WITH_IGNORED:-}" ] || list_ignored "$@"
else
    tree=$(git rev-parse "${head:-$start}^{tree}")
fi
is_changed=$is_top
[ "$tree" = "$start" ] && [ "$head" = "$base" ] || is_changed=1
edits=
if [ -n "$base" ] && [ "$start" != "$(git rev-parse "$base^{tree}")" ]; then
    edits=$(git commit-tree -p "$base" -m 'Add what was uncommitted before the job' "$start")
    head=$(move_onto_edits)
fi
head=$(commit_files "$head")

# New and moved refs. A name that git could take for `result` gets out of its way.
without "$lists/before" <"$lists/all" | sed -E \
    -e '\@ refs/(remotes/|prefetch/|bisect/|stash$|belljar/start$)@d' \
    -e 's@ refs/((heads/|tags/)?result(/.*)?)$@ refs/belljar/\1@' >>"$lists/refs"

if grep -q ' refs/stash$' "$lists/all"; then
    # A stash that has no log is still a stash.
    job_git rev-list --walk-reflogs refs/stash >"$lists/stashes"
    [ -s "$lists/stashes" ] || job_git rev-parse refs/stash >"$lists/stashes"
    without "$lists/before" <"$lists/stashes" |
        awk '{ print $1, "refs/belljar/stash/" NR - 1 }' >>"$lists/refs"
fi

for worktree in "$repository"/worktrees/*; do
    [ -f "$worktree/gitdir" ] || continue
    worktree_head=$(git --git-dir="$worktree" rev-parse -q --verify 'HEAD^{commit}') || worktree_head=
    [ -z "$worktree_head" ] || echo "$worktree_head" >>"$lists/candidates"
    if cd "$worktree" && cd "$(dirname "$(cat gitdir)")" 2>/dev/null &&
        [ "$(git --git-dir=.git rev-parse --absolute-git-dir 2>/dev/null)" = "$worktree" ]; then
        GIT_WORK_TREE=$PWD
        read_checkout "$worktree" "$worktree_head" "$@"
    elif [ -s "$worktree/belljar-tree" ]; then
        # The worktree is on the disk of the job's guest, where worktrees.sh has recorded it.
        tree=$(cat "$worktree/belljar-tree")
    else
        continue
    fi
    commit=$(commit_files "$worktree_head")
    if [ "$commit" != "$worktree_head" ]; then
        name=refs/belljar/worktree/${worktree##*/}
        git check-ref-format "$name" || name=refs/belljar/worktree/$commit
        echo "$commit $name" >>"$lists/refs"
    fi
done

# Commits that no ref leads to: made on a detached HEAD, replaced, or on a deleted branch.
{
    # Without `--stdin`, a repository that has no reflog is a usage error.
    job_git rev-list --no-walk --reflog --stdin </dev/null
    for stash in "$repository"/rebase-*/autostash "$repository/MERGE_AUTOSTASH"; do
        [ ! -f "$stash" ] || cat "$stash"
    done
    cat "$lists/candidates"
    negate "$lists/all" "$lists/before" "$lists/refs"
    echo "^$head"
    [ -z "$job_head" ] || echo "^$job_head"
} >"$lists/unreachable-revisions"
git rev-list --ignore-missing --topo-order --parents --stdin <"$lists/unreachable-revisions" >"$lists/unreachable"
awk '!($1 in is_parent) { print $1, "refs/belljar/detached/" substr($1, 1, 12) }
     { for (i = 2; i <= NF; i++) is_parent[$i] }' "$lists/unreachable" >>"$lists/refs"

[ -n "$is_changed$unread" ] || [ -s "$lists/refs" ] || exit 0

# `git bundle` would leave out a branch or a tag that has no commit of its own. So the header is
# written here, as gitformat-bundle(5) describes it.
{
    echo "$head"
    sed 's/ .*//' "$lists/refs"
    [ -z "$base" ] || echo "^$base"
} >"$GIT_DIR/bundle-revisions"
echo "$base" | sed '/^$/d' >"$lists/needed"
if [ -f "$GIT_DIR/shallow" ]; then
    git rev-list --stdin <"$GIT_DIR/bundle-revisions" >"$lists/commits"
    grep -xFf "$GIT_DIR/shallow" "$lists/commits" >>"$lists/needed" || [ $? = 1 ]
    negate "$lists/needed" >>"$GIT_DIR/bundle-revisions"
fi
{
    if [ "$format" = sha1 ]; then
        echo '# v2 git bundle'
    else
        printf '# v3 git bundle\n@object-format=%s\n' "$format"
    fi
    sed 's/.*/-& /' "$lists/needed"
    echo "$head refs/heads/result"
    cat "$lists/refs"
    echo
} >"$GIT_DIR/bundle-header"

echo "head $head"
echo "start $start"
[ -z "$base" ] || echo "base $base"
[ -z "$edits" ] || echo "edits $edits $(git diff-tree -r --no-renames --name-only "$base" "$edits" | wc -l)"
job_git symbolic-ref -q HEAD | sed 's/^/branch /'
sed 's/^/ref /' "$lists/refs"
[ -z "$unread" ] || echo "missing files"
if [ -d "$repository/lfs/objects" ] &&
    [ -n "$(git log -1 --format=%H -G'^oid sha256:[0-9a-f]{64}$' --stdin <"$GIT_DIR/bundle-revisions")" ]; then
    echo "missing lfs"
fi
