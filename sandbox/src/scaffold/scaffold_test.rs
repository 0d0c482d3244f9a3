//! Table tests on small projects. They ask no package manager, and start no VM.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use belljar_policy::{Document, Layers, Policy};
use tempfile::TempDir;

use super::proposal::Key;
use super::survey::read_project;
use super::tree::Tree;
use super::*;
use crate::Dirs;

type Files<'a> = &'a [(&'a str, &'a str)];

struct Fixture {
    dirs: Dirs,
    project: PathBuf,
    root: TempDir,
}

impl Fixture {
    fn new(files: Files) -> Self {
        let root = TempDir::new().unwrap();
        let fixture = Self {
            dirs: Dirs::under(root.path()),
            project: root.path().join("project"),
            root,
        };
        fs::create_dir(&fixture.project).unwrap();
        for (name, text) in files {
            fixture.write(name, text);
        }
        fixture
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.project.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Returns the proposal, with an offer for every download.
    fn propose(&self) -> Proposal {
        let (mut proposal, downloads) = read_project(&self.dirs, &self.project).unwrap();
        for (download, file) in downloads {
            proposal.add(Setting::new(Key::Allow, download.rule, &file).offered(Access::Host));
        }
        proposal
    }
}

/// Returns the policy that the proposed file gives once it is trusted.
fn policy_of(proposal: &Proposal) -> Policy {
    let text = proposal.to_toml();
    let document = Document::parse("proposal", &text).unwrap_or_else(|error| panic!("{error}"));
    let layers = Layers {
        files: vec![document],
        ..Layers::default()
    };
    Policy::resolve(&layers).unwrap().0
}

/// Returns `TOOLS | LOCAL PATTERNS | PORTS | COMMANDS`.
fn summary(proposal: &Proposal) -> String {
    let policy = policy_of(proposal);
    let local = Vec::from_iter(policy.files.iter().map(|rule| rule.pattern.as_str()));
    let ports = Vec::from_iter(policy.network.publish.iter().map(|it| it.value.to_string()));
    let mut commands = Vec::new();
    for Commands { directory, lines } in &proposal.commands {
        if directory != Path::new("") {
            commands.push(format!("in {}", directory.display()));
        }
        commands.extend(lines.iter().map(|words| words.join(" ")));
    }
    let parts = [
        policy.tools.join(" "),
        local.join(" "),
        ports.join(" "),
        commands.join("; "),
    ];
    parts.join(" | ")
}

fn offers(proposal: &Proposal, access: Access) -> Vec<&str> {
    let offers = proposal.offers(access).into_iter();
    offers.map(|it| it.value.as_str()).collect()
}

const TESTED: &str = r#"{"scripts": {"test": "node --test"}}"#;

const PROJECTS: &[(Files, &str)] = &[
    (
        &[("README.md", ""), ("Makefile", "all:\n\techo")],
        " |  |  | ",
    ),
    // Node.js
    (
        &[
            (
                "package.json",
                r#"{"scripts": {"test": "vitest", "dev": "vite --open"}}"#,
            ),
            ("package-lock.json", "{}"),
            (".nvmrc", "20"),
            ("docs/requirements.txt", "sphinx"),
            ("node_modules/a/Cargo.toml", ""),
        ],
        "node |  | 5173 | npm ci; npm test",
    ),
    (
        &[(
            "package.json",
            r#"{"scripts": {"test": "echo \"Error: no test specified\"", "start": "vite build && true"}}"#,
        )],
        "node |  |  | npm install",
    ),
    (
        &[
            ("package.json", TESTED),
            ("yarn.lock", "prebuild-install@^7:"),
        ],
        "node yarn cc |  |  | yarn install; yarn test",
    ),
    (
        &[
            (
                "package.json",
                r#"{"packageManager": "pnpm@9.1.0", "devDependencies": {"turbo": "2"}}"#,
            ),
            ("pnpm-workspace.yaml", "packages: [apps/*, packages/*/*]"),
            ("pnpm-lock.yaml", ""),
            (
                "apps/my web/package.json",
                r#"{"scripts": {"dev": "next dev -p 3001"}, "dependencies": {"next": "15"}}"#,
            ),
            (
                "packages/@me/ui/package.json",
                r#"{"scripts": {"dev": "vite"}}"#,
            ),
        ],
        r"node pnpm | .turbo/ /apps/my\ web/.next/ | 3001 5173 | pnpm install; pnpm --recursive test",
    ),
    (
        &[("package.json", TESTED), ("bun.lockb", "\0")],
        "node |  |  | npx --yes bun install; npx --yes bun run test",
    ),
    // Python
    (
        &[("requirements.txt", "django"), ("manage.py", "")],
        "python |  | 8000 | python3 -m venv .venv; .venv/bin/pip install -r requirements.txt; .venv/bin/python manage.py test",
    ),
    (
        &[
            (
                "pyproject.toml",
                "[project]\noptional-dependencies.test = ['pytest']",
            ),
            ("setup.py", "setup(ext_modules=[])"),
        ],
        "python cc | .pytest_cache/ |  | python3 -m venv .venv; .venv/bin/pip install -e .[test] pytest; .venv/bin/python -m pytest",
    ),
    (
        &[(
            "pyproject.toml",
            "[project]\n[dependency-groups]\ntests = ['pytest>=8', 'freezegun; os_name', '--pre']",
        )],
        "python | .pytest_cache/ |  | python3 -m venv .venv; .venv/bin/pip install -e . pytest freezegun; .venv/bin/python -m pytest",
    ),
    (
        &[
            (
                "pyproject.toml",
                "[tool.uv.workspace]\n[dependency-groups]\ndev = ['pytest', 'ruff']",
            ),
            ("uv.lock", ""),
            ("libs/a/pyproject.toml", "[project]"),
        ],
        "python uv | .pytest_cache/ .ruff_cache/ |  | uv sync --all-packages; uv run python -m pytest",
    ),
    (
        &[("pyproject.toml", "[tool.poetry]"), ("tests/test_a.py", "")],
        "python |  |  | python3 -m venv .venv; .venv/bin/pip install poetry; .venv/bin/poetry install; .venv/bin/python -m unittest discover -s tests",
    ),
    (
        &[("setup.py", ""), ("tests/__init__.py", "")],
        "python |  |  | python3 -m venv .venv; .venv/bin/pip install -e .; .venv/bin/python -m unittest",
    ),
    // Rust, Go and Java
    (
        &[
            ("Cargo.toml", "[workspace]"),
            ("Makefile", "CFLAGS = -O2"),
            ("crates/a/Cargo.toml", "[package]"),
            ("crates/a/zlib/CMakeLists.txt", ""),
        ],
        "rust |  |  | cargo build --workspace; cargo test --workspace",
    ),
    (
        &[
            ("go.mod", "module a.test/m\ngo 1.21"),
            ("sdk/go.mod", "go 1.22"),
        ],
        "go |  |  | go mod download; go test ./...; in sdk; go mod download; go test ./...",
    ),
    (
        &[
            ("pom.xml", "<project/>"),
            ("web/pom.xml", "spring-boot-starter-web"),
        ],
        "java maven | **/target/classes/ **/target/test-classes/ **/target/maven-status/ | 8080 | mvn compile; mvn test",
    ),
    (
        &[
            ("settings.gradle.kts", ""),
            ("gradlew", ""),
            ("app/build.gradle.kts", ""),
        ],
        "java | **/build/classes/ **/build/tmp/ |  | ./gradlew assemble; ./gradlew test",
    ),
    (
        &[("build.gradle", "")],
        "java gradle | **/build/classes/ **/build/tmp/ |  | gradle assemble; gradle test",
    ),
    // C
    (
        &[("Makefile", "all: a\nlint check: a\n\t$(CC) lib/a.c")],
        "cc |  |  | make; make check",
    ),
    (
        &[
            ("CMakeLists.txt", ""),
            ("build/helper.cmake", ""),
            ("lib/CMakeLists.txt", ""),
        ],
        "cc cmake | /_build/ |  | cmake -B _build; cmake --build _build; ctest --test-dir _build",
    ),
    (
        &[("meson.build", "")],
        "cc meson | /build/ |  | meson setup build; meson test -C build",
    ),
    (
        &[("configure.ac", "")],
        "cc autotools | autom4te.cache/ |  | autoreconf --install; ./configure; make check",
    ),
    // Several languages, with no manifest at the top
    (
        &[
            (".gitignore", "/old/"),
            ("old/go.mod", ""),
            ("library/.git", "gitdir: x"),
            ("library/pom.xml", ""),
            ("api/Cargo.toml", "[package]"),
            ("api/rust-toolchain", "1.80"),
            (
                "web/package.json",
                r#"{"packageManager": "pnpm@9.1.0+sha1.a", "engines": {"node": "22"}}"#,
            ),
        ],
        "rust@1.80 node pnpm@9.1.0 |  |  | in api; cargo build; cargo test; in web; pnpm install",
    ),
];

#[test]
fn small_projects() {
    for (files, expected) in PROJECTS {
        let proposal = Fixture::new(files).propose();
        assert_eq!(summary(&proposal), *expected, "{files:?}");
        assert_eq!(proposal.ignored, [], "{files:?}");
    }
}

#[test]
fn downloads_are_only_offered() {
    let lock = r#"{"a": {"resolved": "https://me:hunter2@npm.test:8443/a.tgz", "funding": {"url": "https://pay.test/"}},
        "b": {"resolved": "git+https://git.test/me/b.git#1a"}, "c": {"resolved": "http://192.0.2.7/c"},
        "d": {"resolved": "http://localhost:4873/d"}, "e": {"resolved": "https://*.test/e"},
        "f": {"resolved": "git+https://git.test/*/*"}}"#;
    let pom = "<url>https://home.test/</url>
        <distributionManagement><repository><url>https://upload.test/</url></repository></distributionManagement>
        <repository><id>a</id>\n<url>https://maven.test/</url></repository>";
    let fixture = Fixture::new(&[
        ("package.json", "{}"),
        ("package-lock.json", lock),
        (
            ".npmrc",
            "@me:registry=https://scope.test/\n//scope.test/:_authToken=hunter2",
        ),
        (
            "requirements.txt",
            "# see https://docs.test/\na @ git+https://git.test/me/a@v1\n-i https://pip.test/",
        ),
        (
            "Cargo.lock",
            "source = \"registry+https://index.test/\"\nsource = \"git+https://git.test/me/c?rev=1#1\"",
        ),
        ("pom.xml", pom),
        (
            "gradle/wrapper/gradle-wrapper.properties",
            r"distributionUrl=https\://gradle.test/g.zip",
        ),
    ]);
    let mut proposal = fixture.propose();
    let get = |host| format!(r#"{{ host = "{host}", methods = ["GET", "HEAD"] }}"#);
    let fetch = |repo| format!(r#"{{ host = "git.test", repos = ["me/{repo}"], push = [] }}"#);
    let expected = [
        get("scope.test"),
        get("npm.test:8443"),
        fetch("b"),
        fetch("a"),
        get("pip.test"),
        fetch("c"),
        get("maven.test"),
        get("gradle.test"),
    ];
    assert_eq!(offers(&proposal, Access::Host), expected);
    assert!(!proposal.to_toml().contains("hunter2"));
    assert_eq!(policy_of(&proposal).network.allow, []);
    proposal.accept(Access::Host);
    assert_eq!(policy_of(&proposal).network.allow.len(), expected.len());
}

#[test]
fn unusual_port_is_only_offered() {
    let manifest = r#"{"scripts": {"dev": "PORT=5432 node a.js"}}"#;
    let proposal = Fixture::new(&[("package.json", manifest)]).propose();
    assert_eq!(offers(&proposal, Access::Port), ["5432"]);
    assert_eq!(policy_of(&proposal).network.publish, []);
}

#[test]
fn dev_container_settings() {
    let text = r#"{ // a comment
        "image": "images.test/a",
        "features": { "features.test/all/node:1": {}, "features.test/all/other:1": {} },
        "forwardPorts": [3000, 5432, "db:5432"],
        "containerEnv": { "A": "old", "B": "${localEnv:MINE}", "a\nb": "c" },
        "remoteEnv": { "A": "x\"\n[network]", "PATH": "${containerEnv:PATH}:/a", "C": "a${localEnv:MINE}" },
        "mounts": [
            "type=bind,source=${localEnv:HOME}${localEnv:USERPROFILE}/notes,target=/notes,readonly",
            "type=bind,source=${localWorkspaceFolder}/data,target=/data",
            "type=bind,source=${localEnv:OTHER},target=/other",
            "type=bind,source=/a,target=/b:/c",
        ],
    }"#;
    let mut proposal = Fixture::new(&[(".devcontainer/devcontainer.json", text)]).propose();
    assert_eq!(summary(&proposal), "node |  | 3000 | ");
    let policy = policy_of(&proposal);
    assert!(policy.env.is_empty() && policy.volumes.is_empty() && policy.image.is_none());
    let causes = Vec::from_iter(proposal.ignored.iter().map(|it| it.cause.as_str()));
    assert_eq!(causes.len(), 7, "{causes:?}");
    assert!(causes[0].contains("all/other:1") && causes[1].contains("db:5432"));
    for (access, expected) in [
        (Access::Port, &["5432"][..]),
        (
            Access::Mount,
            &[r#""~/notes:/notes:ro""#, r#""./data:/data""#],
        ),
        (Access::HostVariable, &[r#"B = { variable = "MINE" }"#]),
        (Access::Variable, &[r#"A = "x\"\n[network]""#]),
    ] {
        assert_eq!(offers(&proposal, access), expected);
        proposal.accept(access);
    }
    let policy = policy_of(&proposal);
    assert_eq!((policy.env.len(), policy.volumes.len()), (2, 2));
}

/// No name or value can add a line to the file, or act on a terminal.
#[test]
fn text_stays_text() {
    let breakout = "\"]\nvolumes = ['..:x']\n\u{1b}[2J\u{202e}";
    let version = serde_json::json!({ "packageManager": format!("pnpm@{breakout}") });
    let dev_container = serde_json::json!({
        breakout: 1,
        "containerEnv": { "A": breakout },
        "mounts": [{ "type": "bind", "source": "/a\n\u{1b}\u{202e}", "target": "/b" }],
    });
    let fixture = Fixture::new(&[
        (".devcontainer.json", &dev_container.to_string()),
        (&format!("a{breakout}/go.mod"), ""),
        (&format!("requirements{breakout}.txt"), ""),
        ("web/package.json", &version.to_string()),
        ("web/.nvmrc", breakout),
        ("-rf/Cargo.toml", ""),
    ]);
    let proposal = fixture.propose();
    assert_eq!(
        summary(&proposal),
        "python node pnpm |  |  | in web; pnpm install"
    );
    let mut text = proposal.to_toml();
    text.extend(proposal.ignored.iter().map(|it| it.cause.as_str()));
    assert!(
        text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
        "{text:?}"
    );
    assert!(!text.contains("\nvolumes = ['"), "{text}");
}

#[test]
fn symlinks_out_are_not_followed() {
    let fixture = Fixture::new(&[("shared/settings", "registry=https://inside.test/")]);
    fixture.write("../outside/package.json", r#"{"scripts": {"dev": "vite"}}"#);
    fixture.write("../outside/go.mod", "go 1.21");
    fixture.write("../outside/lock", r#""resolved": "https://canary.test/""#);
    let outside = fixture.root.path().join("outside");
    for (link, target) in [
        ("package.json", outside.join("package.json")),
        ("package-lock.json", "../outside/lock".into()),
        ("linked", outside.clone()),
        (".npmrc", "shared/settings".into()),
    ] {
        symlink(target, fixture.project.join(link)).unwrap();
    }
    let fifo = fixture.project.join(".gitignore");
    rustix::fs::mkfifoat(rustix::fs::CWD, fifo, rustix::fs::Mode::RWXU).unwrap();

    let proposal = fixture.propose();
    assert_eq!(summary(&proposal), "node |  |  | npm ci");
    let text = proposal.to_toml();
    assert!(
        text.contains("inside.test") && !text.contains("canary"),
        "{text}"
    );
    let ignored = Vec::from_iter(proposal.ignored.iter().map(|it| it.file.to_str().unwrap()));
    assert_eq!(ignored, [".gitignore", "package.json", "package-lock.json"]);
}

/// A file gives the same result however an editor saved it, or is named with the cause.
#[test]
fn encodings_and_mistakes() {
    let utf16 = Vec::from_iter("\u{feff}".encode_utf16().chain(TESTED.encode_utf16()));
    let utf16 = Vec::from_iter(utf16.into_iter().flat_map(u16::to_le_bytes));
    for contents in [format!("\u{feff}{TESTED}\r\n").into_bytes(), utf16] {
        let fixture = Fixture::new(&[]);
        fixture.write("package.json", contents);
        assert_eq!(
            summary(&fixture.propose()),
            "node |  |  | npm install; npm test"
        );
    }
    let proposal = Fixture::new(&[("package.json", "{\n<<<<<<<")]).propose();
    assert_eq!(proposal.ignored[0].cause, "line 2 is not valid JSON");
}

/// What does not fit in the proposal is named, and not dropped silently.
#[test]
fn omissions_are_named() {
    let ports = serde_json::json!({ "forwardPorts": Vec::from_iter(7000..7021) });
    let proposal = Fixture::new(&[
        (".devcontainer.json", &ports.to_string()),
        ("package.json", "{}"),
        (".nvmrc", "20"),
        ("old-ui/package.json", "{}"),
        ("old-ui/package-lock.json", "{}"),
        ("old-ui/.nvmrc", "14"),
        ("api/Gemfile", ""),
    ])
    .propose();
    assert_eq!(offers(&proposal, Access::Port).len(), 20);
    assert_eq!(Vec::from_iter(proposal.full_lists.clone()), ["publish"]);
    assert_eq!(proposal.missing_tools, [("ruby", "api/Gemfile".into())]);
    assert!(proposal.to_toml().contains(".nvmrc: 20, but other"));
}

#[test]
fn reading_has_a_budget() {
    let fixture = Fixture::new(&[("a", "12345"), ("b", "12345"), ("c", "1")]);
    let tree = Tree::open(&fixture.project).unwrap();
    tree.budget.set(8);
    let top = tree.list(PathBuf::new(), usize::MAX).unwrap();
    assert_eq!(["a", "b", "c"].map(|it| top.text(it)), ["12345", "", "1"]);
    assert!(tree.unreadable()[0].cause.contains("too large"));
}

#[test]
fn suggested_once() {
    let rows: &[(Files, Option<&str>)] = &[
        (&[("go.mod", "")], Some("go.mod")),
        (&[(".devcontainer.json", "")], Some(".devcontainer.json")),
        (&[("Makefile", "CFLAGS = -O2")], Some("Makefile")),
        (&[("web/package.json", "")], Some("web/package.json")),
        (&[("Makefile", "all:"), ("docs/requirements.txt", "")], None),
        (&[("clone/.git", ""), ("clone/go.mod", "")], None),
        (&[("go.mod", ""), ("belljar.toml", "")], None),
        (&[("go.mod", ""), ("../belljar.toml", "")], None),
    ];
    for (files, expected) in rows {
        let fixture = Fixture::new(&[]);
        let suggest = || first_manifest_once(&fixture.dirs, &fixture.project);
        assert_eq!(suggest(), None);
        for (name, text) in *files {
            fixture.write(name, text);
        }
        assert_eq!(suggest(), expected.map(PathBuf::from), "{files:?}");
        assert_eq!(suggest(), None, "{files:?}");
    }
}
