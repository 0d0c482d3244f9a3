//! `belljar run --devcontainer`.

use belljar_tests::TestCommand;
use serde_json::{Value, json};

use super::user;
use crate::images::User;

const FILE: &str = ".devcontainer/devcontainer.json";

fn run(user: &User) -> TestCommand {
    user.own(user.run()).arg("--devcontainer")
}

fn trust(user: &User) -> String {
    let command = user.belljar(["trust", "--devcontainer"]);
    command.output().success()
}

/// The file works without trust, apart from what it asks of the host.
#[test]
fn builds_and_runs_commands() {
    let user = user();
    let canary = user.outside("canary");
    user.write(user.outside("data/file"), "mounted\n");
    user.write("src/input", "input\n");
    user.write(
        ".devcontainer/Dockerfile",
        r#"FROM small
ARG V
ENV FROM_ARG=$V
WORKDIR /var
COPY --chown=app src /var/tmp/
LABEL devcontainer.metadata='[{"remoteUser":"root"},{"remoteUser":"app"},{}]'
ENTRYPOINT ["/bin/false"]"#,
    );
    let file = json!({
        "build": { "dockerfile": "Dockerfile", "context": "..", "args": { "V": "3" } },
        "workspaceFolder": "/app/src",
        "workspaceMount": "source=${localWorkspaceFolder},target=/app,type=bind",
        "containerEnv": { "TZ": "UTC0", "OWN": "file", "HOSTS": "${localEnv:MINE:none}" },
        "remoteEnv": { "PATH": "${containerEnv:PATH}:/more", "KEY": "<${localEnv:TOKEN}>" },
        "mounts": ["type=bind,source=${localWorkspaceFolder}/../data,target=/app/data,ro"],
        "features": { "registry.test/tools:1": {} },
        "initializeCommand": format!("touch {}", canary.display()),
        "onCreateCommand": ["sh", "-c", "echo \"it's $0\" >>/app/log; cat", "one"],
        "postCreateCommand": { "a": "echo noise", "b": "cat input >>${containerWorkspaceFolder}/../log" },
        "postStartCommand": "echo start >>../log; sleep 600 &",
    });
    user.write(FILE, format!("// A comment.\n{file:#}"));
    let script = "echo $(id -u) $FROM_ARG $TZ $OWN $HOSTS $KEY ${PATH##*:} ${PWD##*/}
                  cat /app/data/file ../data/file 2>/dev/null; true";
    let with_host = |command: TestCommand| {
        let command = command.env("MINE", "mine").env("TZ", "CET");
        command.env("TOKEN", "made-up-token-0123456789")
    };

    let command = with_host(run(&user)).args(["-e", "OWN=flag"]);
    let ran = command.args(["--", "sh", "-c", script]).output();
    assert_eq!(ran.success(), "500 3 UTC0 flag none <> /more src\n");
    ran.assert_stderr(&[
        "initializeCommand is left out",
        "the feature registry.test/tools:1 is left out",
        "left out until the file is trusted: mount",
        "belljar trust --devcontainer=/",
        "noise",
    ]);
    assert_eq!(user.read("log"), "it's one\ninput\nstart\n");

    // A secret's value stays out even with trust. A kept sandbox is created once.
    assert!(trust(&user).contains("the host's variable MINE"));
    user.host("rm log; mkdir data");
    let secret = ["--secret=TOKEN@a.test", "--add-host=a.test:127.0.0.1:9"];
    let command = with_host(run(&user)).args(secret).arg("--name=kept");
    let script = format!("({script}) >>../log");
    let ran = command.args(["--", "sh", "-c", &script]).output();
    ran.success();
    assert!(!ran.stderr.contains("COPY"), "{}", ran.stderr);
    for verb in ["start", "wait"] {
        let command = with_host(user.own(user.belljar([verb, "kept"])));
        command.output().success();
    }
    let each_start = "start\n500 3 UTC0 file mine <> /more src\nmounted\nmounted\n";
    assert_eq!(
        user.read("log"),
        format!("it's one\ninput\n{each_start}{each_start}")
    );
    assert!(!canary.exists());
}

#[test]
fn failed_command_stops_the_run() {
    let user = user();
    let commands = json!({ "a": "exit 7", "b": "true" });
    let file = json!({ "image": "small", "onCreateCommand": commands, "postStartCommand": ">ran" });
    user.write(FILE, file.to_string());
    let ran = run(&user).args(["--", "sh", "-c", ">ran"]).output();
    ran.exited(125);
    ran.assert_stderr(&["onCreateCommand exited with 7"]);
    assert_eq!(user.host("ls"), "");
}

/// Trust covers the file's exact text, and a flag takes precedence over the file.
#[test]
fn ports_and_mounts_need_trust() {
    let user = user();
    user.write(user.outside("data/file"), "");
    let mount = "type=bind,source=../data,target=/data";
    let file = json!({ "image": "small", "forwardPorts": [3000], "mounts": [mount] });
    user.write(FILE, file.to_string());
    let show = |flags: &[&str]| {
        let command = user.belljar(["policy", "show", "--json", "--devcontainer"]);
        let policy: Value = serde_json::from_str(&command.args(flags).output().success()).unwrap();
        let count = |list: &Value| list.as_array().map_or(0, Vec::len);
        let counts = [&policy["volumes"], &policy["network"]["publish"]].map(count);
        format!("{} {counts:?}", policy["image"].as_str().unwrap())
    };
    assert_eq!(show(&[]), "small [0, 0]");
    trust(&user);
    assert_eq!(show(&[]), "small [1, 1]");
    assert_eq!(show(&["--image=other", "-p=1:3000"]), "other [1, 1]");
    user.write(FILE, format!("{file} "));
    assert_eq!(show(&[]), "small [0, 0]");
    trust(&user);
    let revoke = user.belljar(["trust", "--devcontainer", "--revoke"]);
    revoke.output().success();
    assert_eq!(show(&[]), "small [0, 0]");
}

/// Without the variable, this is a named volume, which needs no trust.
#[test]
fn trust_covers_what_variables_lead_to() {
    let user = user();
    user.write(user.outside("one/data/file"), "");
    user.write(user.outside("two/data/file"), "");
    let volume = "${localEnv:PLACE:name}/data:/data";
    user.write(
        FILE,
        json!({ "image": "small", "runArgs": ["-v", volume] }).to_string(),
    );
    let belljar = |words: &str, place: &str| {
        let command = user.belljar(words.split(' ')).arg("--devcontainer");
        command.env("PLACE", user.outside(place)).output().success()
    };
    let is_mounted = |place| belljar("policy show --json", place).contains("/data");

    let shown = belljar("trust", "one");
    assert!(
        shown.contains(user.outside("one/data").to_str().unwrap()),
        "{shown}"
    );
    assert!(is_mounted("one"));
    assert!(!is_mounted("two"));
}

/// None of these starts a guest, or contacts a registry.
#[test]
fn file_cannot_reach_host() {
    let user = user();
    let refused = |file: Value, flags: &[&str], cause: &str| {
        user.write(FILE, file.to_string());
        let ran = run(&user).args(flags).args(["--", "sh", "-c", ""]).output();
        ran.assert_refused(&[cause]);
    };
    user.write(user.outside("private/file"), "canary");
    user.write("private/Dockerfile", "FROM small");
    let build =
        |context| json!({ "build": { "dockerfile": "../private/Dockerfile", "context": context } });
    refused(build("../../private"), &[], "belljar trust --devcontainer=");
    refused(
        build(".."),
        &["--hide=private"],
        "the policy hides or masks",
    );
    refused(
        json!({ "image": "../root.tar" }),
        &[],
        "a name in a registry",
    );
    let image = json!({ "image": "localhost:9/app" });
    refused(
        image,
        &["--deny=localhost:9"],
        "the registry localhost is denied",
    );

    // A guest can replace a trusted mount's source with a link.
    let file = json!({ "image": "small", "mounts": ["type=bind,source=data,target=/data"] });
    user.write(FILE, file.to_string());
    trust(&user);
    user.host("ln -s ../private data");
    refused(file, &[], "link");
}
