#!/bin/sh
# Checks out a git repository for an ADD. Its files go to /checkout/files, and its commit's id to
# /checkout/commit.
set -e
export GIT_LFS_SKIP_SMUDGE=1 GIT_TERMINAL_PROMPT=0
git init -q /checkout/files
cd /checkout/files
git remote add origin "$REMOTE"
git fetch -q --depth=1 origin -- "${REF:-HEAD}"
# `git describe` needs the tag.
if cut -f 3 .git/FETCH_HEAD | grep -q "^tag '"; then
    git update-ref "refs/tags/${REF#refs/tags/}" FETCH_HEAD
fi
git checkout -q --detach FETCH_HEAD
git rev-parse HEAD >../commit
case $(cat ../commit) in
"$CHECKSUM"*) ;;
*)
    echo "the commit is $(cat ../commit), and --checksum is $CHECKSUM" >&2
    exit 1
    ;;
esac
git submodule -q update --init --recursive --depth=1
git remote set-url origin "$REMOTE_WITHOUT_LOGIN"
if [ "$KEEP_GIT_DIR" = false ]; then
    find . -name .git -prune -exec rm -rf {} +
fi
