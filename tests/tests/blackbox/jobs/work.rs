//! A job's result has all its work, wherever in git the job left it.

use belljar_tests::Scratch;
use serde_json::json;

use super::{assert_nothing_is_left, command, job, out, repository, result};

/// Returns each of the bundle's refs with the files that its commit adds to `base`, after the host's
/// git has fetched the bundle into the repository in `dir`.
fn fetched(scratch: &Scratch, dir: &str, bundle: &str, base: &str) -> String {
    let bundle = out(scratch, bundle);
    scratch.host(&format!(
        "cd {dir}; git fetch -q --no-tags {} 'refs/*:refs/job/*'; git fsck --no-dangling
         for ref in $(git for-each-ref --format='%(refname)' refs/job); do
             echo ${{ref#refs/job/}} $(git diff --name-only {base} $ref)
         done | sed 's,detached/[0-9a-f]*,detached,' | sort",
        bundle.display()
    ))
}

/// What `git add` skips is kept too, if the job wrote it: ignored files apart from caches, and
/// tracked files that are marked as unchanged. So are those that an ignored repository ignores, and
/// those in a copied worktree, whose `.git` file leads nowhere, or in one that was moved without git.
#[test]
fn files_that_git_skips() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.host(
        "printf '*.local\\ntarget/\\n' >>.gitignore; touch assumed skipped private
         git add .; git commit -qm More; mkdir build; touch build/old edited.local
         git update-index --assume-unchanged assumed; git update-index --skip-worktree skipped private
         echo mine >private; git worktree add -q --detach build/tree",
    );
    let script = "for name in assumed skipped edited.local 'build/a b' -v.local; do echo job >./\"$name\"; done
        mkdir -p target node_modules env/lib; echo '*' >env/.gitignore
        touch target/CACHEDIR.TAG target/app node_modules/a env/pyvenv.cfg env/lib/a
        git init -q build/lib; echo out >build/lib/.gitignore
        echo job >build/lib/out; echo job >build/tree/note
        for name in a b; do git worktree add -q --detach --no-checkout $name; echo job >$name/note; done
        mv a moved; mv b build/moved";
    let text = format!("directory = 'project'\n{}", command(script));
    let ran = job(&scratch, &text).output();
    ran.success();
    ran.assert_stderr(&["1 nested repository", "6 ignored files"]);
    assert_eq!(
        scratch.host("tar -tf ../out/ignored.tar; tar -xOf ../out/ignored.tar edited.local"),
        "-v.local\nbuild/a b\nbuild/lib/out\nbuild/moved/note\nbuild/tree/note\nedited.local\njob\n"
    );
    assert_eq!(
        fetched(&scratch, ".", "changes.bundle", "main"),
        "heads/result assumed moved/note skipped\n"
    );
    assert_nothing_is_left(&scratch);
}

mod slow {
    use super::*;

    /// The job ends on a clean `main`, and leaves its work everywhere else.
    #[test]
    fn every_ref_and_repository() {
        let scratch = Scratch::new();
        repository(&scratch);
        scratch.host("git tag old; git branch other");
        let script = "commit() { touch $1; git add $1; git commit -qm $1; }
            git config --global user.name J; git config --global user.email j@example.com
            git checkout -qb a; commit on-a; git tag -am note v1; git checkout -q main
            git tag light; git checkout -qb result; commit on-result; git checkout -q main
            git checkout -q --detach; commit loose-1; commit loose-2; git checkout -q main
            for name in first second; do touch $name; git add $name; git stash -q; done
            git worktree add -q inside; touch inside/in-inside
            git worktree add -q --detach /tmp/outside; (cd /tmp/outside; commit far; touch dirty)
            git init -q empty; touch empty/file
            git init -qb main app; (cd app; commit code; git checkout -qb side; touch .envrc)
            git clone -q . build/unchanged
            git clone -q . build/clone; (cd build/clone; commit patched)";
        let ran = job(
            &scratch,
            &format!("repository = 'project'\n{}", command(script)),
        )
        .output();
        ran.success();
        ran.assert_stderr(&[
            "changed 3 files",
            "10 other branches",
            "3 nested repositories",
        ]);
        let result = result(&scratch);
        assert_eq!(result["notes"], json!([]));
        assert_eq!(
            result["changes"]["ignored"],
            json!({"paths": ["build/"], "saved": 0, "left_out": 0})
        );
        assert_eq!(
            fetched(&scratch, ".", "changes.bundle", "main"),
            "belljar/detached loose-1 loose-2\n\
             belljar/heads/result on-result\n\
             belljar/stash/0 second\n\
             belljar/stash/1 first\n\
             belljar/worktree/inside in-inside\n\
             belljar/worktree/outside dirty far\n\
             heads/a on-a\n\
             heads/inside\n\
             heads/result app/.envrc app/code empty/file\n\
             tags/light\n\
             tags/v1 on-a\n"
        );
        assert_eq!(
            scratch
                .host("git stash apply -q job/belljar/stash/1; git status --short; git stash -q"),
            "A  first\n"
        );

        let app = &result["changes"]["repositories"][0];
        assert_eq!(app["runs_on_host"], json!([".envrc"]));
        scratch.host("git init -q ../app; git clone -q . ../clone");
        assert_eq!(
            fetched(
                &scratch,
                "../app",
                "repositories/1-app/changes.bundle",
                "job/heads/main"
            ),
            "heads/main\nheads/result .envrc\nheads/side\n"
        );
        assert_eq!(
            fetched(
                &scratch,
                "../clone",
                "repositories/2-clone/changes.bundle",
                "main"
            ),
            "heads/main patched\nheads/result patched\n"
        );
        let report = scratch.read(out(&scratch, "report.html"));
        assert!(
            report.contains("refs/belljar/stash/1") && report.contains("2-clone/changes.bundle")
        );
        assert_nothing_is_left(&scratch);
    }

    /// The user's five edits are a commit of their own, although the job commits everything. Their
    /// branch and stash are not taken for the job's, and its work in a submodule is kept.
    #[test]
    fn directory_with_edits_and_submodule() {
        let scratch = Scratch::new();
        repository(&scratch);
        scratch.host(
            "git clone -q . ../library
             for name in lib removed; do git -c protocol.file.allow=always submodule -q add ../library $name; done
             git commit -qm Submodules; git branch mine; echo stashed >kept.txt; git stash -q
             echo mine >>kept.txt; rm gone.txt; touch a b c lib/mine",
        );
        let script = "git status --short | wc -l
            git config --global user.name J; git config --global user.email j@example.com
            echo job >>kept.txt; git add -A; git commit -qm Everything; touch later
            (cd lib; git checkout -qb fix; touch fixed; git add fixed; git commit -qm Fix; git checkout -q -)
            (cd removed; git checkout -qb fix; touch fixed; git add fixed; git commit -qm Fix; git checkout -q -)
            git submodule -q deinit removed";
        let ran = job(
            &scratch,
            &format!("directory = 'project'\n{}", command(script)),
        )
        .output();
        ran.success();
        ran.assert_stderr(&[
            "changed 2 files",
            "edits of 5 files are a commit of their own",
        ]);
        assert_eq!(scratch.read(out(&scratch, "stdout.log")), "6\n");
        assert_eq!(result(&scratch)["notes"], json!([]));
        assert_eq!(result(&scratch)["changes"]["ref_count"], 1);
        let report = scratch.read(out(&scratch, "report.html"));
        assert!(report.contains("You had uncommitted edits in 5 files"));
        let log = "git fetch -q --no-recurse-submodules ../out/changes.bundle result:job
            git log --reverse --format='%an: %s' --name-only main..job | xargs";
        assert_eq!(
            scratch.host(log),
            "belljar job: Add what was uncommitted before the job a b c gone.txt kept.txt \
             Someone: Everything kept.txt belljar job: Add what the job left uncommitted later\n"
        );
        assert_eq!(
            fetched(&scratch, "lib", "repositories/1-lib/changes.bundle", "HEAD"),
            "heads/fix fixed\nheads/result mine\n"
        );
        let removed = fetched(
            &scratch,
            "removed",
            "repositories/2-removed/changes.bundle",
            "HEAD",
        );
        assert_eq!(removed, "heads/fix fixed\nheads/result\n");
        assert_nothing_is_left(&scratch);
    }
}
