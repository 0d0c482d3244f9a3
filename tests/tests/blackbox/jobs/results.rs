//! What a job puts in its result directory, and what it must not touch.

use belljar_tests::Scratch;
use belljar_tests::mocks::{Mock, git_backend};
use serde_json::{Value, json};

use super::{assert_nothing_is_left, command, job, out, repository, result};

const PASSWORD: &str = "madeUpPassword0123";

/// The result has the job's commits, files, logs and connections, and the notifications are sent.
#[test]
fn full_result_and_notifications() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.host("git branch topic && git clone -q --bare . ../forge/app.git");
    let forge = scratch.outside("forge");
    let web = Mock::text("fetched\n");
    let forge = Mock::start(move |request| git_backend(&forge, request));
    let script =
        "git branch --show-current; echo $GREETING >&2; grep -r madeUpPass[w]ord .git || true
         echo two >>kept.txt; git commit -qam 'Add a line'
         rm gone.txt; printf '\\0\\1' >new.bin; echo 'rm -rf ~' >.envrc
         mkdir build; curl -fsS https://files.test/a >build/got.txt
         curl -fs https://other.test || echo '<script>refused'";
    let text = format!(
        "repository = 'http://me:{PASSWORD}@127.0.0.1:{}/app.git'\nrevision = 'topic'\n{}
         collect = ['build/']
         env = {{ GREETING = 'hello' }}
         network = {{ allow = ['files.test'] }}
         [notify]
         webhook = 'http://127.0.0.1:{}/hook'
         command = ['sh', '-c', 'cat >told-$BELLJAR_JOB_STATUS']",
        forge.port,
        command(script),
        web.port,
    );
    let ran = web.route(&["files.test", "other.test"], job(&scratch, &text));
    let ran = ran.output();
    assert_eq!(ran.success(), "");
    ran.assert_stderr(&["nightly succeeded, and changed 4 files"]);

    let result = result(&scratch);
    let read = |name| scratch.read(out(&scratch, name));
    assert_eq!(result["exit_code"], 0);
    assert_eq!(result["notes"], json!([]));
    assert_eq!(
        result["source"]["commit"],
        scratch.host("git rev-parse HEAD").trim()
    );
    let files = result["changes"]["files"].as_array().unwrap().iter();
    let files = files.map(|file| json!([file["path"], file["change"], file["runs_on_host"]]));
    assert_eq!(
        Value::from_iter(files),
        json!([
            [".envrc", "added", true],
            ["gone.txt", "deleted", false],
            ["kept.txt", "modified", false],
            ["new.bin", "added", false],
        ])
    );
    assert_eq!(result["network"]["hosts"]["files.test"]["allowed"], 1);
    assert_eq!(result["network"]["refusals"][0]["allow"], "other.test");
    assert_eq!(read("stdout.log"), "topic\n<script>refused\n");
    assert_eq!(read("stderr.log"), "hello\n");
    assert_eq!(read("collected/build/got.txt"), "fetched\n");
    assert!(read("audit.jsonl").contains("other.test"));
    assert!(!read("report.html").contains("<script"));
    assert_eq!(
        scratch.host(&format!("grep -r {PASSWORD} ../out || true")),
        ""
    );

    let posted: Value = serde_json::from_slice(&web.request("/hook").body).unwrap();
    assert_eq!(posted["text"], "The job nightly succeeded");
    assert_eq!(
        scratch.read(scratch.outside("told-succeeded")),
        read("result.json")
    );
    let taken = scratch.host(
        "git fetch -q ../out/changes.bundle result:job && git log --format=%s job
         git apply --index ../out/changes.patch && git diff job",
    );
    assert_eq!(
        taken,
        "Add what the job left uncommitted\nAdd a line\nStart\n"
    );
    assert_nothing_is_left(&scratch);
}

/// The host does not run any program, or follow any link, that a job plants.
#[test]
fn job_cannot_plant_code_on_host() {
    let scratch = Scratch::new();
    repository(&scratch);
    let canary = scratch.write(scratch.outside("canary"), "private");
    let ran = scratch.outside("ran");
    let canary = canary.display();
    let ran = ran.display();
    // The repository's attributes could trigger this filter from the user's global configuration.
    scratch.host(&format!(
        "echo '* filter=x' >.gitattributes; git add .; git commit -qm Filter
         git config --global filter.x.smudge 'touch {ran}; cat'"
    ));
    let fingerprint = "find . -type f -exec sha256sum {} + | sort";
    let before = scratch.host(fingerprint);
    let script = format!(
        "chmod -R u+w .git/objects; git repack -qad
         mkdir -p build/.git build/bare; echo x >build/.git/config; echo x >build/bare/HEAD
         echo fine >build/fine; ln -s {canary} build/link; ln -s {} build/up; echo two >kept.txt
         git config core.fsmonitor 'touch {ran}'; git config diff.external 'touch {ran}'",
        scratch.outside("").display()
    );
    let text = format!(
        "repository = 'project'\ncollect = ['build/']\n{}",
        command(&script)
    );
    job(&scratch, &text).output().success();
    assert_eq!(scratch.host(fingerprint), before);
    assert!(!scratch.outside("ran").exists());
    assert_eq!(
        scratch.host("cd ../out; find collected ! -type d"),
        "collected/build/fine\n"
    );
    assert_eq!(result(&scratch)["notes"].as_array().unwrap().len(), 3);
    assert!(
        scratch
            .read(out(&scratch, "changes.patch"))
            .contains("+two")
    );
}

/// A `directory` source is copied as it is, except for hidden files.
#[test]
fn directory_source() {
    let scratch = Scratch::new();
    repository(&scratch);
    scratch.host("echo edited >kept.txt; echo private >.env; echo tok_madeUp0123456789 >token");
    let text = format!(
        "directory = '.'\ncollect = ['.env', 'token', 'new.txt']\n{}
         files = {{ hide = ['.env'] }}
         secrets.TOKEN = {{ file = 'token', hosts = ['api.test'] }}",
        command("git status --short; cat .env token 2>/dev/null || true; cp kept.txt new.txt")
    );
    scratch.write("job.toml", text);
    let job = scratch.belljar([
        "job",
        "job.toml",
        "--out=out",
        "--add-host=api.test:127.0.0.1",
    ]);
    job.args(["--vmm", &belljar_tests::tools::vmm()])
        .output()
        .success();
    assert_eq!(scratch.read("out/stdout.log"), " M kept.txt\n?? job.toml\n");
    assert_eq!(
        scratch.host("ls -A out/collected; test ! -e new.txt"),
        "new.txt\n"
    );
    let taken = scratch.host(
        "git apply --numstat out/changes.patch
         git fetch -q out/changes.bundle result && git ls-tree --name-only FETCH_HEAD",
    );
    assert_eq!(
        taken,
        "1\t0\tnew.txt\n.gitignore\ngone.txt\njob.toml\nkept.txt\nnew.txt\n"
    );
}

/// A recipe gets the prompt, in a directory that is not a git repository.
#[test]
fn recipe_job_without_git() {
    let scratch = Scratch::new();
    scratch.write("notes.txt", "old\n");
    scratch.write(
        scratch.home.join(".config/belljar/recipes/shell.toml"),
        "command = ['sh', '-c']\nprompt = ['{prompt}']",
    );
    let text = "directory = 'project'\nrecipe = 'shell'\nprompt = 'echo new >notes.txt'";
    job(&scratch, text).output().success();
    assert_eq!(result(&scratch)["recipe"], "shell");
    let taken = "ls -A; cat notes.txt; git apply ../out/changes.patch; cat notes.txt
        git clone -q -b result ../out/changes.bundle ../clone; cat ../clone/notes.txt";
    assert_eq!(scratch.host(taken), "notes.txt\nold\nnew\nnew\n");
}
