//! The summary names the changes that the user would not find with `git status`.

use super::repository;

#[test]
fn summary_names_what_git_hides() {
    let scratch = repository(&[("a.py", ""), ("b.py", ""), (".gitignore", "dist/\n")]);
    let ran = scratch
        .run()
        .sh("mkdir -p dist/a .newtool; touch dist/a/b dist/c .newtool/config AGENTS.md .gitattributes
             echo json.py >> .git/info/exclude; touch json.py
             git update-index --assume-unchanged a.py; echo x | tee a.py b.py
             touch \"$(printf '.\\033[2J')\"")
        .output();
    ran.success();
    ran.assert_stderr(&[
        "instructions for agents: AGENTS.md; git's settings: .git/info/exclude, .gitattributes; ",
        "not shown by git status: a.py, dist/, json.py; new at the top: ",
        ", .newtool/\n",
    ]);
    assert!(!ran.stderr.contains('\x1b'));
}

/// A guarded file that is only in a commit or in the index is named, although nothing is held.
#[test]
fn summary_names_guarded_files_in_commits() {
    let scratch = repository(&[(".vscode/old.json", "")]);
    scratch.write(".env", "API_KEY=made-up-value\n");
    scratch.write(".npmrc", "fund=false\n");
    let ran = scratch
        .run()
        .sh(r#"stage() { git update-index --add --cacheinfo "100644,$(echo x | git hash-object -w --stdin),$1"; }
               branch() { git branch $1 "$(git commit-tree -p HEAD -m $1 "$(git write-tree)")"; git reset -q; }
               stage .envrc; stage plain; branch packed; git pack-refs --all
               stage a/m.pyc; branch loose
               stage .mcp.json; git add .env .npmrc"#)
        .output();
    ran.success();
    ran.assert_stderr(&["guarded, but committed or staged: .env, .envrc, .mcp.json, a/m.pyc\n"]);
    assert!(!ran.stderr.contains("held"), "{}", ran.stderr);
}
