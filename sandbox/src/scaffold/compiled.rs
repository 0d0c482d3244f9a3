//! What the build files of Rust, Go, Java and C projects say.
//!
//! The user expects a finished program or archive on the host, so only intermediate files are
//! local. The build directories of CMake and Meson are the exception: they record the compiler that
//! configured them, so the host and the guest each need their own.

use super::findings::Findings;
use super::tree::Directory;

pub(super) const GRADLE_FILES: [&str; 4] = [
    "build.gradle",
    "build.gradle.kts",
    "settings.gradle",
    "settings.gradle.kts",
];
const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];

/// Cargo's intermediate directories are local by default.
pub(super) fn rust(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    let is_workspace = directory.document("Cargo.toml").get("workspace").is_some();
    let scope = if is_workspace { " --workspace" } else { "" };
    found.command(&format!("cargo build{scope}"));
    found.command(&format!("cargo test{scope}"));
    found
}

pub(super) fn go(_: &Directory) -> Findings {
    let mut found = Findings::default();
    found.command("go mod download");
    found.command("go test ./...");
    found
}

/// This prefers `mvn` to the project's `mvnw`, which would download Maven from a further host.
pub(super) fn maven(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    found.tool("maven", "pom.xml");
    found.command("mvn compile");
    found.command("mvn test");
    found.local(&[
        "**/target/classes/",
        "**/target/test-classes/",
        "**/target/maven-status/",
    ]);
    add_spring_port(directory, "pom.xml", &mut found);
    found
}

pub(super) fn gradle(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    let file = directory.first(&GRADLE_FILES).unwrap_or_default();
    let program = if directory.has("gradlew") {
        "./gradlew"
    } else {
        found.tool("gradle", file);
        "gradle"
    };
    found.command(&format!("{program} assemble"));
    found.command(&format!("{program} test"));
    found.local(&["**/build/classes/", "**/build/tmp/"]);
    add_spring_port(directory, file, &mut found);
    found
}

fn add_spring_port(directory: &Directory, file: &'static str, found: &mut Findings) {
    if directory.text(file).contains("spring-boot-starter-web") {
        found.ports.push((8080, file));
    }
}

/// Describes a project that is built by CMake, Meson, Autoconf or a Makefile for C.
pub(super) fn c(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    if directory.has("CMakeLists.txt") {
        let build = build_directory(directory, "CMakeCache.txt");
        found.tool("cmake", "CMakeLists.txt");
        found.command(&format!("cmake -B {build}"));
        found.command(&format!("cmake --build {build}"));
        found.command(&format!("ctest --test-dir {build}"));
        found.local.push(format!("/{build}/"));
    } else if directory.has("meson.build") {
        let build = build_directory(directory, "build.ninja");
        found.tool("meson", "meson.build");
        found.command(&format!("meson setup {build}"));
        found.command(&format!("meson test -C {build}"));
        found.local.push(format!("/{build}/"));
    } else if directory.has("configure.ac") {
        found.tool("autotools", "configure.ac");
        if !directory.has("configure") {
            found.command("autoreconf --install");
        }
        found.command("./configure");
        found.command("make check");
        found.local(&["autom4te.cache/"]);
    } else if let Some(file) = directory.first(&MAKEFILES) {
        add_makefile(directory, file, &mut found);
    }
    found
}

/// Adds nothing for a Makefile that only runs other tools, as many projects have.
fn add_makefile(directory: &Directory, file: &'static str, found: &mut Findings) {
    let text = directory.text(file);
    let has_sources = directory.names.iter().any(|name| name.ends_with(".c"));
    let variables = ["$(CC)", "${CC}", "$(CXX)", "CFLAGS", "CXXFLAGS"];
    if !has_sources && !variables.iter().any(|it| text.contains(it)) {
        return;
    }
    found.tool("cc", file);
    found.command("make");
    let has_target = |name: &&str| {
        let mut targets = text.lines().filter_map(|line| line.split_once(':'));
        targets.any(|(before, _)| before.split(' ').any(|target| target == *name))
    };
    if let Some(target) = ["test", "check"].into_iter().find(has_target) {
        found.command(&format!("make {target}"));
    }
}

/// Returns a name for a build directory: one that is free, or that has the build tool's `marker`.
/// Any other may hold sources, whose edits must not become local.
fn build_directory(directory: &Directory, marker: &str) -> String {
    let mut name = String::from("build");
    while directory.has(&name) && !directory.has_file(&format!("{name}/{marker}")) {
        name.insert(0, '_');
    }
    name
}
