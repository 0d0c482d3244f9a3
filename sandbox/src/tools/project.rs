//! Reads which tools a project uses, and which versions it wants.
//!
//! A guest may have written every file here. So a value is only ever compared with what the host
//! has, and no symlink is followed out of the project.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::catalog::{self, Tool};
use super::definition::Setting;
use super::paths::matches_in;
use super::setting;
use super::version::Requirement;
use crate::{Dirs, Result, real_path};

/// What the files in one directory say about tools.
#[derive(Clone, Debug, Default)]
pub struct ProjectTools {
    /// The tools that the project uses, by name. A tool that another one brings, as `node` brings
    /// `pnpm`, is listed only if that other one is not.
    pub wanted: Vec<Wanted>,
    /// The files that should have a version, and could not be understood.
    pub unreadable: Vec<Unreadable>,
}

/// A tool that a project uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    /// The name for a policy's `tools`.
    pub tool: String,
    /// A version, a range or a name such as `nightly`, in printable ASCII. Each start reads it from
    /// the project again, so a policy need not repeat it.
    pub version: Option<String>,
    /// Whether another version will do if this one cannot be had.
    pub is_advisory: bool,
    /// The file that has the version, or else one that shows the tool's use. It is relative to the
    /// project's directory.
    pub file: PathBuf,
}

/// A version file that is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    /// The file, relative to the project's directory.
    pub file: PathBuf,
    /// Why it is ignored. This quotes nothing of the file.
    pub cause: String,
}

/// A version that a project's file asks for.
pub(super) struct Pin {
    pub requirement: Requirement,
    pub file: PathBuf,
    pub is_advisory: bool,
}

/// Returns the tools that the project in `directory` uses. This looks at no subdirectory's project,
/// and runs nothing. It fails only if one of the user's own tool files has a mistake.
pub fn wanted(dirs: &Dirs, directory: &Path) -> Result<ProjectTools> {
    let mut project = ProjectTools::default();
    let files = Project {
        root: directory.into(),
        start: PathBuf::new(),
    };
    let mut companions = Vec::new();
    for name in catalog::names(dirs) {
        let tool = Tool::load(dirs, &name)?;
        let pin = files.pin(&tool, &mut project.unreadable);
        let is_advisory = pin.as_ref().is_some_and(|it| it.is_advisory);
        let (version, file) = match pin {
            Some(pin) => (Some(pin.requirement.text), Some(pin.file)),
            None => (None, files.marker(&tool)),
        };
        if let Some(file) = file {
            companions.extend(tool.definition.with);
            project.wanted.push(Wanted {
                tool: name,
                version,
                is_advisory,
                file,
            });
        }
    }
    project.wanted.retain(|it| !companions.contains(&it.tool));
    Ok(project)
}

/// The directories in which a project's files count.
#[derive(Clone, Debug)]
pub(crate) struct Project {
    /// The top directory.
    root: PathBuf,
    /// The directory in which commands start, relative to the top.
    start: PathBuf,
}

impl Project {
    /// Returns the project of a sandbox. It reaches from `workdir` up to the top of the repository,
    /// as version managers search upwards too. `workspace` is a real path.
    pub fn around(workspace: &Path, workdir: &Path) -> Self {
        let repository = workspace.ancestors().find(|it| it.join(".git").exists());
        let root = repository.unwrap_or(workspace);
        let workdir = real_path(workdir);
        let start = if workdir.starts_with(workspace) {
            &workdir
        } else {
            workspace
        };
        Self {
            root: root.into(),
            start: start.strip_prefix(root).unwrap_or(Path::new("")).into(),
        }
    }

    /// Returns a file that shows that the project uses `tool`.
    pub(super) fn marker(&self, tool: &Tool) -> Option<PathBuf> {
        let found = self.start.ancestors().find_map(|directory| {
            let directory: PathBuf = self.root.join(directory).components().collect();
            let mut markers = tool.definition.markers.iter();
            markers.find_map(|glob| matches_in(&directory, glob).into_iter().next())
        })?;
        Some(found.strip_prefix(&self.root).unwrap_or(&found).into())
    }

    /// Returns the first version of `tool` that a file states. Files that cannot be understood are
    /// added to `unreadable`, once each.
    pub(super) fn pin(&self, tool: &Tool, unreadable: &mut Vec<Unreadable>) -> Option<Pin> {
        let settings = tool.definition.version_files.iter();
        for (setting, file) in settings.flat_map(|it| self.files(it).map(move |file| (it, file))) {
            let cause = match self.read(setting, &file) {
                Ok(None) => continue,
                Ok(Some(mut text)) => {
                    if setting.at_least {
                        text.insert_str(0, ">=");
                    }
                    if let Some(requirement) = Requirement::parse(&text, &tool.definition.aliases) {
                        return Some(Pin {
                            requirement,
                            file,
                            is_advisory: setting.advisory,
                        });
                    }
                    format!("what it says of {} is not a version", tool.name)
                }
                Err(cause) => cause,
            };
            if !unreadable.iter().any(|it| it.file == file) {
                unreadable.push(Unreadable { file, cause });
            }
        }
        None
    }

    /// Returns the nearest value of `setting` that can be read.
    pub(super) fn value(&self, setting: &Setting) -> Option<String> {
        (self.files(setting)).find_map(|file| self.read(setting, &file).ok().flatten())
    }

    /// Returns the paths at which `setting` may be, nearest first.
    fn files(&self, setting: &Setting) -> impl Iterator<Item = PathBuf> {
        (self.start.ancestors()).filter_map(|it| Some(it.join(setting.file.as_ref()?)))
    }

    fn read(&self, setting: &Setting, file: &Path) -> Result<Option<String>, String> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&self.root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .and_then(|root| openat2(root, file, flags, Mode::empty(), ResolveFlags::BENEATH));
        match opened {
            Ok(opened) => setting::read(setting, file, File::from(opened)),
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(Errno::XDEV) => Err("it is a symlink that leads out of the project".into()),
            Err(error) => Err(error.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Returns `TOOL VERSION FILE` for each tool of a project, and `FILE: CAUSE` for each problem.
    fn describe(files: &[(&str, &[u8])]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            fs::write(root.path().join(name), contents).unwrap();
        }
        let found = wanted(&Dirs::under(root.path()), root.path()).unwrap();
        let tools = found.wanted.iter().map(|it| {
            let version = it.version.as_deref().unwrap_or("-");
            format!("{} {version} {}", it.tool, it.file.display())
        });
        let problems = found.unreadable.iter();
        let problems = problems.map(|it| format!("{}: {}", it.file.display(), it.cause));
        Vec::from_iter(tools.chain(problems)).join("; ")
    }

    #[test]
    fn versions_are_read() {
        let rows: &[(&str, &[u8], &str)] = &[
            (".nvmrc", b"# ours\r\n\r\n v20.1 # why\r\n", "node v20.1"),
            (".nvmrc", b"\xef\xbb\xbflts/iron", "node lts/iron"),
            (
                ".node-version",
                b"\xff\xfe2\x000\x00\r\x00\n\x00",
                "node 20",
            ),
            ("package.json", b"{}", "node -"),
            (
                "package.json",
                br#"{"engines":{"node":">=18"}}"#,
                "node >=18",
            ),
            (
                "package.json",
                br#"{"packageManager":"pnpm@9.1.0+sha1.a"}"#,
                "node -",
            ),
            (
                ".tool-versions",
                b"ruby 3\nnodejs 20.1.0 18\n",
                "node 20.1.0",
            ),
            ("mise.toml", b"[tools]\ngo = ['1.22', '1.21']", "go 1.22"),
            (
                "mise.toml",
                b"tools.python = { version = '3.12' }",
                "python 3.12",
            ),
            (".python-version", b"3.12\n3.11\n", "python 3.12"),
            (
                "pyproject.toml",
                b"[project]\nrequires-python = '>=3.9'",
                "python >=3.9",
            ),
            ("requirements-dev.txt", b"", "python -"),
            ("rust-toolchain", b"nightly\n", "rust nightly"),
            (
                "rust-toolchain",
                b"[toolchain]\nchannel = \"1.80\"",
                "rust 1.80",
            ),
            (
                "Cargo.toml",
                b"[package]\nrust-version = '1.70'",
                "rust >=1.70",
            ),
            (
                "Cargo.toml",
                b"[package]\nrust-version.workspace = true",
                "rust -",
            ),
            ("go.mod", b"module a.test/m\n\ngo 1.21.3\n", "go >=1.21.3"),
            (".sdkmanrc", b"# x\njava=17.0.9-tem\n", "java 17.0.9-tem"),
            ("pom.xml", b"<maven.compiler.source>1.8</", "java >=8"),
            ("CMakeLists.txt", b"", "cc -"),
        ];
        for (name, contents, expected) in rows {
            assert_eq!(describe(&[(name, contents)]), format!("{expected} {name}"));
        }
    }

    #[test]
    fn bad_files_are_named() {
        assert_eq!(
            describe(&[("package.json", b"{\n<<<<"), (".nvmrc", b"../../bin")]),
            "node - package.json; .nvmrc: what it says of node is not a version; \
             package.json: line 2 is not valid JSON"
        );
    }

    #[test]
    fn links_out_are_not_followed() {
        let root = tempfile::tempdir().unwrap();
        let project = root.path().join("project");
        fs::create_dir(&project).unwrap();
        fs::write(root.path().join("private"), "12345").unwrap();
        std::os::unix::fs::symlink("../private", project.join(".nvmrc")).unwrap();
        let found = wanted(&Dirs::under(root.path()), &project).unwrap();
        assert_eq!(found.wanted, []);
        assert!(found.unreadable[0].cause.contains("symlink"));
    }
}
