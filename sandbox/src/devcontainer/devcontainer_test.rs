//! Tests of reading a `devcontainer.json`.

use tempfile::TempDir;

use super::*;

/// A project in the directory `app`.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        real_path(self.0.path()).join("app")
    }

    fn write(&self, path: &str, text: &str) -> PathBuf {
        let path = self.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// Reads `text` on a host whose only variable is `HOME`.
    fn read(&self, text: &str) -> Result<DevContainer> {
        let path = self.write(".devcontainer/devcontainer.json", text);
        let host = |name: &str| (name == "HOME").then(|| "/home/me".into());
        DevContainer::read_with(&self.path(), &path, &host)
    }
}

fn lines(notices: &[Notice]) -> Vec<String> {
    let line = |it: &Notice| format!("{}: {}", it.origin.line.unwrap(), it.text);
    notices.iter().map(line).collect()
}

#[test]
fn reads_each_key() {
    let project = Project::new();
    let text = r#"// A comment.
{
  "name": "x", "build": { "dockerfile": "Dockerfile", "context": "..", "args": { "V": 3 } },
  "containerEnv": { "A": "${localEnv:HOME}/${localEnv:NONE:d}", "B": "${containerWorkspaceFolder}" },
  "remoteEnv": { "PATH": "${containerEnv:PATH}:${containerEnv:B}/bin", "GONE": null },
  "forwardPorts": [3000, "db:5432"], "appPort": "8000:80",
  "mounts": ["source=${localEnv:HOME}/data,target=/data,type=bind,readonly",
    { "source": "cache", "target": "/cache", "type": "volume" }],
  "postCreateCommand": { "a": "echo ${USER} ${containerEnv:A}", "b": ["make", "all"] },
  "onCreateCommand": ["true"], "initializeCommand": "touch canary",
  "features": { "registry.test/features/node:1": {} }, "remoteUser": "node",
  "runArgs": ["--cap-add", "SYS_PTRACE", "-e", "C=c", "--gpus=all"],
}"#;
    for text in [
        text.into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
    ] {
        let container = project.read(&text).unwrap();
        let build = container.build.as_ref().unwrap();
        assert_eq!(build.context, project.path());
        assert_eq!(build.arguments["V"], "3");
        assert!(!build.leaves_project);
        let env = container.environment([("PATH".into(), "/bin".into())].into());
        assert_eq!(
            Vec::from_iter(env.values()),
            [
                "/home/me/d",
                "/workspaces/app",
                "c",
                "/bin:/workspaces/app/bin"
            ]
        );
        assert_eq!(container.remote_user.as_deref(), Some("node"));
        let ports = container.ports.iter().map(|it| (it.host, it.guest));
        assert_eq!(Vec::from_iter(ports), [(3000, 3000), (8000, 80)]);
        assert_eq!(container.mounts[0].source, Path::new("/home/me/data"));
        assert!(container.mounts[0].readonly);
        let programs = container.commands.iter().flat_map(|it| &it.programs);
        assert_eq!(
            Vec::from_iter(programs.map(|argv| argv.join("|"))),
            ["true", "/bin/sh|-c|echo ${USER} ${A-}", "make|all"]
        );
        assert_eq!(
            lines(&container.widenings),
            [
                "4: the host's variable HOME",
                "4: the host's variable NONE",
                "6: publish 3000",
                "6: publish 8000:80",
                "7: mount source=${localEnv:HOME}/data,target=/data,type=bind,readonly (here: /home/me/data)",
            ]
        );
        let unsupported = lines(&container.unsupported);
        let named = unsupported.iter().map(|it| it.split(" is left").next());
        assert_eq!(
            Vec::from_iter(named.flatten()),
            [
                "6: the port db:5432",
                "8: the mount on /cache",
                "10: initializeCommand",
                "11: the feature registry.test/features/node:1",
                "12: runArgs --gpus",
            ]
        );
    }
}

#[test]
fn reads_a_compose_service() {
    let project = Project::new();
    project.write(
        "compose.yaml",
        "x-env: &env\n  A: ${HOME}\n  B: ${NONE:-b}$$\nservices:\n  db: {image: db}\n  app:\n    \
         build: ./docker\n    environment:\n      <<: *env\n    ports: ['127.0.0.1:81:80']\n",
    );
    project.write(
        ".devcontainer/more.yml",
        "services:\n  app:\n    build: {target: dev}\n    environment: [C=c]\n    \
         volumes: ['..:/src:cached', '~/.cache:/cache:ro']\n",
    );
    let text = r#"{ "dockerComposeFile": ["../compose.yaml", "more.yml"], "service": "app",
        "workspaceFolder": "/src/${localWorkspaceFolderBasename}/web" }"#;
    let container = project.read(text).unwrap();
    let build = container.build.as_ref().unwrap();
    assert_eq!(build.dockerfile, project.path().join("docker/Dockerfile"));
    assert_eq!(build.target.as_deref(), Some("dev"));
    assert_eq!(
        Vec::from_iter(container.container_env.values()),
        ["/home/me", "b$", "c"]
    );
    assert_eq!(container.project_folder, Path::new("/src/app"));
    assert_eq!(container.workdir, Path::new("web"));
    assert_eq!(container.mounts.len(), 1);
    assert_eq!(container.mounts[0].source, Path::new("/home/me/.cache"));
    assert!(container.unsupported[0].text.starts_with("starting db is"));

    // Trust covers the Compose files too.
    project.write(".devcontainer/more.yml", "services: {}");
    assert_ne!(project.read(text).unwrap().digest, container.digest);
}

#[test]
fn mistakes_name_line_and_cause() {
    let project = Project::new();
    project.write("bad.yml", "services:\n  app: [\n");
    project.write("../outside.yml", "services: {app: {image: canary}}");
    for (text, expected) in [
        ("", "json:1: the file is empty"),
        ("{\n\"a\": }", "json:2: this is not valid JSON"),
        ("[]", "json:1: the file must be an object"),
        ("{\n\"image\": []}", "json:2: image must be a string"),
        (r#"{"image": "/root.tar"}"#, "a name in a registry"),
        (r#"{"build": {}}"#, "build needs a dockerfile"),
        (r#"{"dockerComposeFile": "a"}"#, "needs a service"),
        (
            r#"{"dockerComposeFile": "../bad.yml", "service": "app"}"#,
            "this is not valid YAML",
        ),
        (
            r#"{"dockerComposeFile": "../../outside.yml", "service": "app"}"#,
            "outside the project",
        ),
    ] {
        let error = project.read(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

/// A link counts as its target.
#[test]
fn build_outside_project_widens() {
    let project = Project::new();
    project.write("Dockerfile", "");
    std::os::unix::fs::symlink("..", project.path().join("up")).unwrap();
    for context in ["../..", "/etc", "../up"] {
        let text =
            format!(r#"{{"build": {{"dockerfile": "../Dockerfile", "context": "{context}"}}}}"#);
        let container = project.read(&text).unwrap();
        assert!(container.build.unwrap().leaves_project, "{context}");
        assert_eq!(container.widenings.len(), 1);
    }
}

#[test]
fn standard_places() {
    let project = Project::new();
    let locate = |given: &str| DevContainer::locate(&project.path(), given.as_ref());
    project.write("other", "");
    assert!(locate(".").unwrap_err().to_string().contains("there is no"));
    let first = project.write(".devcontainer/a/devcontainer.json", "{}");
    assert_eq!(locate(".").unwrap(), first);
    let second = project.write(".devcontainer/b/devcontainer.json", "{}");
    assert!(locate(".").unwrap_err().to_string().contains("several"));
    assert_eq!(locate(".devcontainer/b").unwrap(), second);
    for path in [".devcontainer.json", ".devcontainer/devcontainer.json"] {
        let path = project.write(path, "{}");
        assert_eq!(locate(".").unwrap(), path);
    }
}
