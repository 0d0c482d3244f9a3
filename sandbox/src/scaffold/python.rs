//! What a Python project's manifests say.

use serde_json::Value;

use super::findings::Findings;
use super::tree::Directory;

const PYPROJECT: &str = "pyproject.toml";

/// The usual names of the extra or the dependency group that has a project's test tools.
const TEST_GROUPS: [&str; 4] = ["test", "tests", "testing", "dev"];
/// The usual files that list them.
const TEST_REQUIREMENTS: [&str; 10] = [
    "requirements-test.txt",
    "requirements_test.txt",
    "test-requirements.txt",
    "requirements/test.txt",
    "requirements/tests.txt",
    "tests/requirements.txt",
    "requirements-dev.txt",
    "requirements_dev.txt",
    "dev-requirements.txt",
    "requirements/dev.txt",
];
/// A longer dependency group is not spelled out in a command.
const MAX_PACKAGES: usize = 12;

/// The words in a build's configuration that show that it compiles C.
const COMPILER_MARKS: [&str; 5] = ["ext_modules", "ext-modules", "cython", "mesonpy", "scikit"];

pub(super) fn describe(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    let project = directory.document(PYPROJECT);
    let test_file = TEST_REQUIREMENTS
        .into_iter()
        .find(|name| directory.has_file(name));
    let files = [
        PYPROJECT,
        "Pipfile",
        "requirements.txt",
        "setup.cfg",
        "setup.py",
        "tox.ini",
    ];
    let texts = files.into_iter().chain(test_file);
    let settings = String::from_iter(texts.map(|name| directory.text(name).to_lowercase()));
    let uses_pytest = settings.contains("pytest")
        || directory.first(&["conftest.py", "pytest.ini"]).is_some()
        || directory.has_file("tests/conftest.py");

    let python = add_installation(directory, &project, test_file, uses_pytest, &mut found);
    if uses_pytest {
        found.command(&format!("{python} -m pytest"));
        found.local(&[".pytest_cache/"]);
    } else if directory.has("manage.py") {
        found.command(&format!("{python} manage.py test"));
    } else if directory.has("tests") && !directory.has_file("tests/__init__.py") {
        found.command(&format!("{python} -m unittest discover -s tests"));
    } else {
        found.command(&format!("{python} -m unittest"));
    }
    for (program, cache) in [("mypy", ".mypy_cache/"), ("ruff", ".ruff_cache/")] {
        if settings.contains(program) {
            found.local(&[cache]);
        }
    }

    let build = format!(
        "{} {}",
        project["build-system"], project["tool"]["setuptools"]
    );
    for (file, text) in [(PYPROJECT, build), ("setup.py", directory.text("setup.py"))] {
        let text = text.to_lowercase();
        if COMPILER_MARKS.iter().any(|mark| text.contains(mark)) {
            found.tool("cc", file);
        }
    }
    if directory.has("manage.py") {
        found.ports.push((8000, "manage.py"));
    }
    found
}

/// Adds the commands that install the project and its test tools, and returns the command that then
/// runs Python.
fn add_installation(
    directory: &Directory,
    project: &Value,
    test_file: Option<&str>,
    uses_pytest: bool,
    found: &mut Findings,
) -> String {
    let extras = &project["project"]["optional-dependencies"];
    let extra = TEST_GROUPS.into_iter().find(|it| extras.get(it).is_some());
    let groups = &project["dependency-groups"];
    let group = TEST_GROUPS.into_iter().find(|it| groups.get(it).is_some());

    if directory.has("uv.lock") || project["tool"].get("uv").is_some() {
        found.tool("uv", directory.first(&["uv.lock"]).unwrap_or(PYPROJECT));
        let mut sync = String::from("uv sync");
        if project["tool"]["uv"].get("workspace").is_some() {
            sync += " --all-packages";
        }
        match (group, extra) {
            (Some("dev"), None | Some("dev")) | (None, None) => {}
            (Some(group), _) if group != "dev" => sync += &format!(" --group {group}"),
            (_, extra) => sync += &format!(" --extra {}", extra.unwrap_or("dev")),
        }
        found.command(&sync);
        return "uv run python".into();
    }

    found.command("python3 -m venv .venv");
    // Both use a `.venv` that exists in the project.
    if directory.has("poetry.lock") || project["tool"].get("poetry").is_some() {
        found.command(".venv/bin/pip install poetry");
        found.command(".venv/bin/poetry install");
    } else if directory.has("Pipfile") {
        found.command(".venv/bin/pip install pipenv");
        found.command(".venv/bin/pipenv install --dev");
    } else {
        let mut words = vec![".venv/bin/pip".to_owned(), "install".into()];
        let is_package = project.get("project").or(project.get("build-system"));
        if is_package.is_some() || directory.has("setup.py") {
            let package = extra.map_or(".".into(), |extra| format!(".[{extra}]"));
            words.extend(["-e".into(), package]);
        }
        let files = directory.first(&["requirements.txt"]).into_iter();
        for file in files.chain(test_file) {
            words.extend(["-r".into(), file.into()]);
        }
        // Only recent versions of pip install a group by its name.
        let packages = group.and_then(|group| package_names(&groups[group]));
        words.extend(packages.unwrap_or_default());
        if uses_pytest && !words.iter().any(|word| word == "pytest") {
            words.push("pytest".into());
        }
        if words.len() > 2 {
            found.commands.push(words);
        }
    }
    ".venv/bin/python".into()
}

/// Returns the names of the packages in a short dependency group, without their versions.
fn package_names(group: &Value) -> Option<Vec<String>> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let requirements = group.as_array().filter(|it| it.len() <= MAX_PACKAGES)?;
    let names = requirements
        .iter()
        .filter_map(|it| it.as_str()?.split(|c| !is_in_name(c)).next())
        .filter(|name| name.starts_with(|c: char| c.is_ascii_alphanumeric()));
    Some(names.map(String::from).collect())
}
