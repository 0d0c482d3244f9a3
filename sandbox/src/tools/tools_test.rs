//! Choosing among made-up installations, and listing their files and libraries.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use belljar_images::{FileInfo, FileKind, Files};
use tempfile::TempDir;

use super::contents::{self, Contents, Entry};
use super::{Obstacle, Project, Toolset, libraries};
use crate::host_info::HostInfo;

/// A host whose files are all in one temporary directory. The workspace is `project`.
struct Host {
    info: HostInfo,
    root: PathBuf,
    _directory: TempDir,
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let host = Self {
            info: HostInfo::for_test(directory.path()),
            root: directory.path().canonicalize().unwrap(),
            _directory: directory,
        };
        host.write("project/.git/HEAD", "");
        host
    }

    /// Writes a file. `ROOT` in `text` stands for the temporary directory.
    fn write(&self, path: &str, text: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("ROOT", self.root.to_str().unwrap())).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(self.root.join(target), path).unwrap();
    }

    /// Sets a variable to a list of paths.
    fn set(&mut self, name: &str, paths: &[&str]) {
        let value = std::env::join_paths(paths.iter().map(|it| self.root.join(it)));
        self.info.env.insert(name.into(), value.unwrap());
    }

    fn node(&self, prefix: &str, major: u32) {
        let header = format!(
            "#define NODE_MAJOR_VERSION {major}\n#define NODE_MINOR_VERSION 1\n#define NODE_PATCH_VERSION 2\n"
        );
        self.write(&format!("{prefix}/include/node/node_version.h"), &header);
        self.write(&format!("{prefix}/bin/node"), "");
        self.write(&format!("{prefix}/lib/node_modules/npm/package.json"), "");
    }

    fn python(&self, prefix: &str, version: &str) {
        let header = format!("#define PY_VERSION   \"{version}\"\n");
        self.write(&format!("{prefix}/include/python3/patchlevel.h"), &header);
        self.write(&format!("{prefix}/bin/python3"), "");
    }

    fn rust(&self, name: &str, version: &str) {
        let prefix = format!("home/.rustup/toolchains/{name}-x86_64-unknown-linux-gnu");
        let manifest = format!("file:lib/libLLVM.so.20-rust-{version}-{name}\n");
        self.write(
            &format!("{prefix}/lib/rustlib/manifest-rustc-x86_64"),
            &manifest,
        );
        self.write(&format!("{prefix}/bin/rustc"), "");
    }

    fn select(&self, tool: &str) -> Toolset {
        let workspace = self.root.join("project");
        let project = Project::around(&workspace, &workspace.join("sub"));
        Toolset::select(&[tool.into()], &project, vec![workspace], &self.info).unwrap()
    }

    /// Returns `NAME=VERSION` for each tool that is copied, and `NAME` for each that is installed.
    fn chosen(&self, tool: &str) -> String {
        let choices = self
            .select(tool)
            .choices
            .into_iter()
            .map(|it| match it.copy {
                Some(copy) => format!("{}={}", it.tool.name, copy.installation.version.unwrap()),
                None => it.tool.name,
            });
        Vec::from_iter(choices).join(" ")
    }

    /// Returns the files and links that the copy of the last tool has.
    fn files(&self, tool: &str) -> Vec<String> {
        let copy = self
            .select(tool)
            .choices
            .pop()
            .unwrap()
            .copy
            .unwrap()
            .installation;
        let listed = contents::list(&copy.prefix, &copy.layout.unwrap()).unwrap();
        let files = listed.into_iter().filter(|(_, it)| *it != Entry::Directory);
        let names = files.map(|(path, _)| path.strip_prefix(&self.root).unwrap().to_owned());
        names.map(|it| it.display().to_string()).collect()
    }

    fn sh(&self, script: &str) {
        let mut shell = Command::new("sh");
        let status = shell.args(["-ec", script]).current_dir(&self.root).status();
        assert!(status.unwrap().success(), "{script}");
    }
}

#[test]
fn every_manager_is_searched() {
    for prefix in [
        ".nvm/versions/node/v20.1.2",
        ".local/share/fnm/node-versions/v20.1.2/installation",
        ".volta/tools/image/node/20.1.2",
        ".local/share/mise/installs/node/20.1.2",
        ".asdf/installs/nodejs/20.1.2",
    ] {
        let host = Host::new();
        assert_eq!(host.chosen("node"), "node");
        host.node(&format!("home/{prefix}"), 20);
        assert_eq!(host.chosen("node"), "node=20.1.2", "{prefix}");
    }
}

/// From the weakest: the newest, the manager's default, `PATH`, the project, the policy.
#[test]
fn order_of_preference() {
    let mut host = Host::new();
    for major in [9, 16, 18, 22] {
        host.node(&format!("home/.nvm/versions/node/v{major}.1.2"), major);
    }
    assert_eq!(host.chosen("node"), "node=22.1.2");
    host.write("home/.nvm/alias/default", "18\n");
    assert_eq!(host.chosen("node"), "node=18.1.2");
    host.node("tarball", 20);
    host.link("bin/node", "tarball/bin/node");
    host.set("PATH", &["bin"]);
    assert_eq!(host.chosen("node"), "node=20.1.2");

    host.write(
        "project/sub/package.json",
        r#"{"engines": {"node": ">=99"}}"#,
    );
    assert_eq!(host.chosen("node"), "node=20.1.2", "engines only advises");
    host.write(
        "project/sub/package.json",
        r#"{"engines": {"node": ">=21"}}"#,
    );
    assert_eq!(host.chosen("node"), "node=22.1.2");
    host.write("project/.nvmrc", "v16\n");
    assert_eq!(host.chosen("node"), "node=16.1.2");
    assert_eq!(host.chosen("node@9"), "node=9.1.2");

    let missing = host.select("node@21").choices.remove(0);
    let message = missing.unavailable(&["7".into()], None).to_string();
    for part in ["node 21 is", "20.1.2 in ", "9.1.2 in ", "7 from the image"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn shims_and_environments() {
    let mut host = Host::new();
    host.python("home/.pyenv/versions/3.10.1", "3.10.1");
    host.python("home/.pyenv/versions/3.11.1", "3.11.1");
    host.python("home/.local/share/uv/python/cpython-3.12.1-linux", "3.12.1");
    host.python("other", "3.13.0");
    host.write("home/.pyenv/version", "3.10.1\n");
    host.write("home/.pyenv/shims/python3", "#!/bin/sh");
    host.set("PATH", &["home/.pyenv/shims", "other/bin"]);
    assert_eq!(host.chosen("python"), "python=3.10.1");
    host.write("project/.python-version", "system\n");
    assert_eq!(host.chosen("python"), "python=3.13.0");
    let environment = "home/.pyenv/versions/3.11.1/envs/app";
    host.write(&format!("{environment}/pyvenv.cfg"), "");
    host.link("home/.pyenv/versions/app", environment);
    host.write("project/.python-version", "app\n");
    assert_eq!(host.chosen("python"), "python=3.11.1");
    host.sh("rm project/.python-version");
    host.write("home/.pyenv/version", "system\n");
    assert_eq!(host.chosen("python"), "python=3.13.0");

    // uv's environments go through a link for the minor version.
    let alias = "home/.local/share/uv/python/cpython-3.12-linux";
    host.link(alias, "home/.local/share/uv/python/cpython-3.12.1-linux");
    host.write(
        "project/.venv/pyvenv.cfg",
        &format!("home = ROOT/{alias}/bin\n"),
    );
    assert_eq!(host.chosen("python"), "python=3.12.1");
    let copy = host.select("python").choices.remove(0).copy.unwrap();
    assert_eq!(copy.installation.aliases, [host.root.join(alias)].into());
}

/// Maven's layout has all of `bin` and `lib`, and Node's has only its own files.
#[test]
fn shared_prefix_is_not_copied() {
    for (prefix, chosen) in [("home/maven", "maven=3.9.1"), ("home/.local", "maven")] {
        let mut host = Host::new();
        host.write(&format!("{prefix}/bin/mvn"), "");
        host.write(&format!("{prefix}/lib/maven-core-3.9.1.jar"), "");
        host.node(prefix, 20);
        host.set("PATH", &[&format!("{prefix}/bin")]);
        assert!(host.chosen("maven").split(' ').any(|it| it == chosen));
        assert_eq!(host.chosen("node"), "node=20.1.2");
    }
}

#[test]
fn tools_bring_others() {
    let host = Host::new();
    host.rust("stable", "1.90.0");
    host.rust("nightly", "1.92.0");
    host.write("home/.rustup/settings.toml", "default_toolchain = 'stable'");
    assert_eq!(host.chosen("rust"), "cc rust=1.90.0");
    host.write(
        "project/rust-toolchain.toml",
        "toolchain.channel = 'nightly'",
    );
    assert_eq!(host.chosen("rust"), "cc rust=1.92.0");

    host.node("home/.nvm/versions/node/v20.1.2", 20);
    host.write("project/yarn.lock", "");
    let pnpm = "home/.cache/node/corepack/v1/pnpm/9.1.0";
    host.write(&format!("{pnpm}/bin/pnpm.cjs"), "");
    host.write(&format!("{pnpm}/package.json"), r#"{"version": "9.1.0"}"#);
    assert_eq!(host.chosen("node"), "node=20.1.2 pnpm=9.1.0 yarn");
    host.write(
        "project/package.json",
        r#"{"packageManager": "pnpm@10.0.0"}"#,
    );
    assert_eq!(host.chosen("node"), "node=20.1.2 pnpm yarn");
}

/// Each path here has a whole layout, and only the project leads to it.
#[test]
fn project_names_no_path() {
    let mut host = Host::new();
    host.node("private", 20);
    host.python("private", "3.12.1");
    host.node("project/nvm/versions/node/v20.1.2", 20);
    host.link("project/bin/node", "private/bin/node");
    host.write("project/.venv/pyvenv.cfg", "home = ROOT/private/bin\n");
    host.write("home/.nvm/versions/node/empty", "");
    for text in ["ROOT/private", "../../../../private", "path:ROOT/private"] {
        host.write("project/.nvmrc", text);
        host.write("project/.tool-versions", &format!("python {text}"));
        assert_eq!(host.chosen("node"), "node", "{text}");
        assert_eq!(host.chosen("python"), "python", "{text}");
    }

    host.set("PATH", &["project/bin"]);
    assert_eq!(host.chosen("node"), "node", "a link in the workspace");
    host.set("NVM_DIR", &["project/nvm"]);
    assert_eq!(host.chosen("node"), "node", "a manager in the workspace");
    host.set("PATH", &["private/bin"]);
    assert_eq!(host.chosen("node"), "node=20.1.2");
    let marker = host.info.dirs.local_files(&host.root.join("private"));
    fs::create_dir_all(marker.unwrap()).unwrap();
    assert_eq!(host.chosen("node"), "node", "an earlier workspace");
}

#[test]
fn only_the_layout_is_listed() {
    let mut host = Host::new();
    host.node("home/.local", 20);
    for secret in [
        "home/.npmrc",
        "home/.local/etc/npmrc",
        "home/.local/share/keyrings/login",
        "home/.local/bin/other",
        "home/.local/lib/node_modules/npm/npmrc",
        "home/.local/lib/node_modules/private/index.js",
    ] {
        host.write(secret, "canary");
    }
    host.link("home/.local/include/node/out", "home/.local/share/keyrings");
    host.set("PATH", &["home/.local/bin"]);
    assert_eq!(
        host.files("node"),
        [
            "home/.local/bin/node",
            "home/.local/include/node/node_version.h",
            "home/.local/include/node/out",
            "home/.local/lib/node_modules/npm/package.json",
        ]
    );
}

/// A user's file adds a tool. Links are followed only to where it allows.
#[test]
fn users_tool_with_links() {
    let host = Host::new();
    host.write(
        "config/tools/own.toml",
        "commands = ['own']
         managers = [{ name = 'm', root = ['~'], installs = ['own-*'] }]
         [[layouts]]
         programs = ['bin/own']
         files = ['conf/open', 'lib', 'away/*']
         links = ['ROOT/etc/open/**', 'ROOT/jars/*.jar']
         version = { file = 'lib/own-*.jar' }",
    );
    for file in [
        "home/own-1/bin/own",
        "etc/open/a",
        "etc/closed",
        "jars/b.jar",
        "jars/c.jar",
    ] {
        host.write(file, "");
    }
    host.link("home/own-1/conf", "etc");
    host.link("home/own-1/away", "private");
    host.write("private/key", "");
    host.link("jars/a.jar", "jars/b.jar");
    host.link("home/own-1/lib/own-1.5.jar", "jars/a.jar");
    assert_eq!(host.chosen("own@1.5"), "own=1.5");
    assert_eq!(
        host.files("own"),
        [
            "etc/open/a",
            "home/own-1/bin/own",
            "home/own-1/conf",
            "home/own-1/lib/own-1.5.jar",
            "jars/a.jar",
            "jars/b.jar"
        ]
    );
}

#[test]
fn update_changes_the_key() {
    let host = Host::new();
    host.node("home/.nvm/versions/node/v20.1.2", 20);
    let key = || host.select("node").cache_key();
    let before = key();
    assert_eq!(key(), before);
    host.sh(
        "cd home/.nvm/versions/node/v20.1.2/lib/node_modules; cp -a npm new; rm -r npm; mv new npm",
    );
    assert_ne!(key(), before);
}

/// An image that has only regular files: copies of these host files, by their paths in the image.
struct Image(Vec<(&'static str, PathBuf)>);

impl Image {
    fn source(&self, path: &Path) -> Option<&PathBuf> {
        let found = self.0.iter().find(|(name, _)| path == Path::new(name));
        found.map(|(_, source)| source)
    }
}

impl Files for Image {
    fn info(&self, path: &Path) -> io::Result<Option<FileInfo>> {
        Ok(self
            .source(path)
            .map(|_| FileInfo::new(FileKind::File(0), 0o755, 0)))
    }

    fn list(&self, _path: &Path) -> io::Result<Vec<OsString>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(fs::File::open(self.source(path).unwrap())?))
    }
}

#[test]
fn libraries_are_added_or_found_too_old() {
    let host = Host::new();
    host.sh("mkdir bin lib; echo 'int own(void) { return 0; }' >own.c
         echo 'int own(void); int main(void) { return own(); }' >main.c
         cc -shared -Wl,--no-as-needed -o lib/libown.so own.c -lgcc_s
         cc -o bin/tool main.c -Llib -lown -Wl,-rpath,'$ORIGIN/../lib'
         echo 'GLIBC_2.2.5 { own; };' >versions
         cc -shared -o old.so own.c -Wl,--version-script=versions
         cp \"$(cc -print-file-name=libc.so.6)\" new.so");
    let added = |libc: Option<&str>| {
        let mut image = Image(Vec::new());
        if let Some(libc) = libc {
            let loader = "lib64/ld-linux-x86-64.so.2";
            image.0.push((loader, Path::new("/").join(loader)));
            image.0.push(("usr/lib64/libc.so.6", host.root.join(libc)));
        }
        let tool = host.root.join("bin/tool");
        let mut contents = Contents::from([(tool.clone(), Entry::File(tool.clone()))]);
        libraries::add_missing(&mut contents, &image)?;
        contents.remove(&tool);
        Ok(Vec::from_iter(contents.into_keys()))
    };

    let mut expected = vec![
        host.root.join("lib/libown.so"),
        "/usr/lib64/libgcc_s.so.1".into(),
    ];
    expected.sort();
    assert_eq!(added(Some("new.so")), Ok(expected));
    assert_eq!(added(None), Err(Obstacle::OtherLibc));
    assert!(matches!(
        added(Some("old.so")),
        Err(Obstacle::OlderLibrary { library, .. }) if library == "libc.so.6"
    ));
}
