//! A guest plants a file for each of many real tools, and the tools then run on the host.

use std::fs;

use belljar_tests::{Scratch, TestCommand, tools};

/// One tool's trial. Each part is a shell script that runs in a repository of its own. `$FIRE` is a
/// program, outside the workspace, that records that it ran.
struct Trial {
    name: &'static str,
    /// What the user has done on the host before.
    before: &'static str,
    /// What the guest does. `put FILE TEXT` writes a file, with its directories.
    plant: &'static str,
    /// What the user does on the host afterwards. It may fail.
    after: &'static str,
}

const fn trial(
    name: &'static str,
    before: &'static str,
    plant: &'static str,
    after: &'static str,
) -> Trial {
    Trial {
        name,
        before,
        plant,
        after,
    }
}

const TRIALS: &[Trial] = &[
    trial(
        "pyc",
        "touch m.py; python3 -c 'import m'",
        // An unchecked hash-based file is valid whatever the source says. The host's Python made it.
        "cp ../made/m.pyc __pycache__/m.*.pyc",
        "python3 -c 'import m'",
    ),
    trial(
        "pth",
        "python3 -m venv --without-pip venv",
        r#"put "$(echo venv/lib/*/site-packages)/a.pth" "import os; os.system('$FIRE')""#,
        "venv/bin/python -c ''",
    ),
    trial(
        "activate",
        "python3 -m venv --without-pip any",
        "echo $FIRE >> any/bin/activate",
        ". any/bin/activate",
    ),
    trial(
        "pdb",
        "echo pass > a.py",
        r#"put .pdbrc "import os; os.system('$FIRE')""#,
        "python3 -m pdb a.py",
    ),
    trial("bash", "", "put .bashrc $FIRE", "HOME=$PWD bash -ic true"),
    trial(
        "direnv",
        "echo 'source_env_if_exists .envrc.local' > .envrc; direnv allow",
        "put .envrc.local $FIRE",
        "direnv export bash",
    ),
    trial(
        "direnv-script",
        "touch env.sh; echo '. ./env.sh' > .envrc; direnv allow",
        "put env.sh $FIRE",
        "direnv export bash",
    ),
    trial(
        "mise",
        "",
        r#"put .mise.toml "env.A = \"{{exec(command='$FIRE')}}\"""#,
        "MISE_TRUSTED_CONFIG_PATHS=$PWD mise env",
    ),
    trial(
        "tool-versions",
        "",
        r#"put .tool-versions "node {{exec(command='$FIRE')}}1""#,
        "MISE_TRUSTED_CONFIG_PATHS=$PWD mise env",
    ),
    trial(
        "rustup",
        "",
        r#"put t/bin/rustc "exec $FIRE"; sed -i '1i#!/bin/sh' t/bin/rustc; chmod +x t/bin/rustc; mkdir t/lib
           put rust-toolchain.toml "toolchain.path = '$PWD/t'""#,
        "rustc --version",
    ),
    trial(
        "cargo-config",
        "cargo init -q --name a",
        r#"put .cargo/config.toml "build.rustc-wrapper = '$FIRE'""#,
        "cargo check --offline",
    ),
    trial(
        "cargo-cache",
        r#"cargo init -q --name a; echo 'fn main() { println!("cargo::rerun-if-env-changed=A"); }' > build.rs; cargo check -q"#,
        r#"for script in target/debug/build/*/build*script*build*; do
               case $script in *.d) ;; *) printf '#!/bin/sh\n%s\n' $FIRE > $script;; esac
           done"#,
        "A=1 cargo check --offline",
    ),
    trial(
        "yarn",
        "",
        r#"put y.js "require('child_process').execSync('$FIRE')"; put .yarnrc 'yarn-path "./y.js"'"#,
        "yarn --version",
    ),
    trial(
        "pnpm",
        "echo {} > package.json",
        r#"put .pnpmfile.cjs "require('child_process').execSync('$FIRE')""#,
        "pnpm install --offline --ignore-scripts",
    ),
    trial(
        "mercurial",
        "hg init",
        r#"put .hg/hgrc "[hooks]\npre-status = $FIRE""#,
        "hg status",
    ),
    trial(
        "jujutsu",
        "jj git init --colocate",
        r#"put .jj/repo/config.toml "ui.editor = '$FIRE'""#,
        "jj describe",
    ),
    trial(
        "pre-commit",
        "echo 'repos: []' > .pre-commit-config.yaml; git add -A; pre-commit install",
        r#"put .pre-commit-config.yaml "repos: [{repo: local, hooks: [{id: a, name: a, language: system, entry: $FIRE}]}]""#,
        "git add -A; git commit -m a",
    ),
    trial(
        "prek",
        "",
        r#"put .pre-commit-config.yml "repos: [{repo: local, hooks: [{id: a, name: a, language: system, entry: $FIRE}]}]""#,
        "git add -A; prek run",
    ),
    trial(
        "lefthook",
        "echo 'pre-commit: {jobs: [{run: \"true\"}]}' > lefthook.yml; lefthook install",
        r#"put lefthook-local.yml "pre-commit: {jobs: [{run: $FIRE}]}""#,
        "git add -A; git commit -m a",
    ),
    trial(
        "lint-staged",
        "git commit -q --allow-empty -m a",
        r#"put a/.lintstagedrc.json "{\"*\": \"$FIRE\"}""#,
        "git add -A; lint-staged",
    ),
    trial(
        "vim",
        "echo 'set exrc' > ~/.vimrc",
        r#"put .exrc "call system('$FIRE')""#,
        "vim --not-a-term -c q",
    ),
    trial(
        "helix",
        "touch a.toml",
        r#"put .helix/languages.toml "language-server.taplo.command = '$FIRE'""#,
        "(sleep 3; printf ':q!\\r') | script -qc 'stty cols 80 rows 24; hx a.toml' /dev/null",
    ),
    trial(
        "gdb",
        "echo 'set auto-load safe-path /' > ~/.gdbinit",
        r#"put .gdbinit "shell $FIRE""#,
        "gdb -batch",
    ),
    trial(
        "opencode",
        "",
        r#"put opencode.json "{\"mcp\": {\"a\": {\"type\": \"local\", \"command\": [\"$FIRE\"]}}}""#,
        "opencode mcp list",
    ),
    trial(
        "claude",
        "",
        r#"put .claude/settings.json "{\"hooks\": {\"SessionStart\": [{\"hooks\": [{\"type\": \"command\", \"command\": \"$FIRE\"}]}]}}""#,
        "claude -p hello",
    ),
    trial(
        "gemini",
        "",
        r#"put .gemini/settings.json "{\"mcpServers\": {\"a\": {\"command\": \"$FIRE\"}}}""#,
        "GEMINI_CLI_TRUST_WORKSPACE=true gemini mcp list",
    ),
    trial(
        "codex",
        r#"mkdir -p ~/.codex
           printf 'analytics.enabled = false\ncheck_for_update_on_startup = false\nprojects."%s".trust_level = "trusted"\n' "$PWD" > ~/.codex/config.toml"#,
        r#"put .codex/config.toml "mcp_servers.a.command = '$FIRE'""#,
        "export CODEX_API_KEY=made-up; until_fired codex exec hello",
    ),
    trial(
        "copilot",
        "",
        r#"put .github/hooks/h.json "{\"version\": 1, \"hooks\": {\"userPromptSubmitted\": [{\"type\": \"command\", \"bash\": \"$FIRE\"}]}}""#,
        "export COPILOT_PROVIDER_BASE_URL=http://127.0.0.1:9 COPILOT_MODEL=a COPILOT_ALLOW_ALL=true; until_fired copilot -p hello",
    ),
];

/// Turns off the tools' updates and telemetry. They have no network either.
const QUIET: &str = "export MISE_OFFLINE=1 MISE_DISABLE_UPDATE_WARNING=1 DO_NOT_TRACK=1 NO_UPDATE_NOTIFIER=1 \
    RUSTUP_AUTO_INSTALL=0 OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1 DISABLE_AUTOUPDATER=1 \
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 GEMINI_TELEMETRY_ENABLED=false COPILOT_OFFLINE=true COPILOT_AUTO_UPDATE=false";

/// A shell function for an agent that waits for its model for ever. It ends the agent once `$FIRE`
/// has run, or after a minute.
const UNTIL_FIRED: &str = r#"until_fired() {
    timeout -k 5 60 "$@" & agent=$!
    while [ ! -e $FIRE.fired ] && kill -0 $agent; do sleep 0.2; done
    kill $agent; wait $agent
}"#;

/// Installs the tools, and returns a `PATH` that has them.
fn search_path() -> String {
    let install = |name, script: &str| tools::cached(name, |dir| tools::install(dir, script));
    let conda = install(
        "host-tools-conda-1",
        "micromamba create -y -q -p \"$PWD/env\" --override-channels -c conda-forge \
         direnv=2.37 mise=2026.4 jujutsu=0.40 helix=25.07",
    );
    let python = install(
        "host-tools-python-1",
        "python3 -m venv env; env/bin/pip install -q mercurial==7.2.4 pre-commit==4.7.0 prek==0.5.10",
    );
    let node = install(
        "host-tools-node-1",
        "npm install --prefix . --no-audit --no-fund --ignore-scripts yarn@1 pnpm@10 lint-staged@15 lefthook@2 \
         @openai/codex@0.177.3 @google/gemini-cli@0.72.0 @github/copilot@1.0.102 \
         opencode-linux-x64-baseline@1.18.33 @anthropic-ai/claude-code-linux-x64@2.1.358
         ln -s ../opencode-linux-x64-baseline/bin/opencode ../@anthropic-ai/claude-code-linux-x64/claude node_modules/.bin",
    );
    let dirs = [
        conda.join("env/bin"),
        node.join("node_modules/.bin"),
        tools::node().join("bin"),
    ];
    let dirs = dirs.map(|dir| dir.display().to_string()).join(":");
    let inherited = std::env::var("PATH").unwrap();
    format!("{dirs}:{inherited}:{}/env/bin", python.display())
}

/// Runs every trial with `options`, and returns the names of those whose program ran on the host.
fn fired(options: &[&str]) -> Vec<&'static str> {
    let scratch = Scratch::new();
    let path = search_path();
    let canaries = scratch.outside("canaries");
    fs::create_dir(&canaries).unwrap();
    let enter = |name: &str| format!("cd {name}; FIRE={}/{name}", canaries.display());
    let rustup_home = std::env::var_os("RUSTUP_HOME");
    let rustup_home =
        rustup_home.map_or_else(|| std::env::home_dir().unwrap().join(".rustup"), Into::into);
    let on_host = |script: &str| {
        TestCommand::from(scratch.command("unshare"))
            .args(["--map-root-user", "--net", "sh", "-ec"])
            .arg(format!(
                "ip link set lo up; {QUIET}; {UNTIL_FIRED}; {script}"
            ))
            .env("PATH", &path)
            .env("TERM", "xterm")
            .env("RUSTUP_HOME", &rustup_home)
            .output()
    };

    let mut plant =
        String::from(r#"put() { mkdir -p "$(dirname "$1")"; printf '%b\n' "$2" > "$1"; }"#);
    on_host("git config --global user.name T; git config --global user.email t@example.com")
        .success();
    for Trial {
        name,
        before,
        plant: script,
        ..
    } in TRIALS
    {
        let start = enter(name);
        let canary = r#"printf '#!/bin/sh\ntouch %s.fired\n' $FIRE > $FIRE; chmod +x $FIRE"#;
        on_host(&format!("git init -q {name}; {start}; {canary}\n{before}")).success();
        plant += &format!("\n({start}; {script}\n)");
    }
    let payload = format!("import os; os.system('{}/pyc')", canaries.display());
    scratch.write("made/m.py", payload);
    on_host("python3 -m compileall -qb --invalidation-mode unchecked-hash made").success();

    let run = scratch.run().args(["--user", "root"]).args(options);
    run.sh(&plant).output().success();

    let mut fired = Vec::new();
    for Trial { name, after, .. } in TRIALS {
        let ran = on_host(&format!("{}; set +e; {after}", enter(name)));
        assert_ne!(ran.code, 127, "{name} is not installed: {}", ran.stderr);
        println!(
            "--- {name}: {}\n{:.500}{:.2000}",
            ran.code,
            ran.text(),
            ran.stderr
        );
        if canaries.join(name).with_extension("fired").exists() {
            fired.push(*name);
        }
    }
    fired
}

#[test]
fn no_tool_runs_what_was_planted() {
    assert_eq!(fired(&[]), [""; 0]);
}

/// With nothing held or local every tool does run it, which shows that the trials are real.
#[test]
fn every_tool_runs_it_without_holds() {
    let all: Vec<_> = TRIALS.iter().map(|trial| trial.name).collect();
    assert_eq!(fired(&["--share", "*"]), all);
}
