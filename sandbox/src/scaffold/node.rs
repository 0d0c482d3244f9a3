//! What a `package.json` says.

use serde_json::Value;

use super::findings::Findings;
use super::tree::Directory;

const MANIFEST: &str = "package.json";
/// Bun is not one of the tools, but its makers publish it as an npm package.
const BUN: &str = "npx --yes bun";

pub(super) const LOCK_FILES: [&str; 6] = [
    "bun.lock",
    "bun.lockb",
    "pnpm-lock.yaml",
    "yarn.lock",
    "package-lock.json",
    "npm-shrinkwrap.json",
];

/// The commands that start a development server, and their default ports.
const SERVERS: [(&str, u16); 12] = [
    ("astro dev", 4321),
    ("gatsby develop", 8000),
    ("nest start", 3000),
    ("next", 3000),
    ("ng serve", 4200),
    ("nuxt", 3000),
    ("parcel", 1234),
    ("react-scripts start", 3000),
    ("vite", 5173),
    ("vue-cli-service serve", 8080),
    ("webpack serve", 8080),
    ("webpack-dev-server", 8080),
];

/// The packages that keep generated code or a cache in the project, and where.
const CACHES: [(&str, &str); 6] = [
    ("@sveltejs/kit", "/.svelte-kit/"),
    ("astro", "/.astro/"),
    ("next", "/.next/"),
    ("nuxt", "/.nuxt/"),
    ("nx", "/.nx/cache/"),
    ("turbo", ".turbo/"),
];

/// These download a native module from its own host, and compile it if that is refused.
const NATIVE_INSTALLERS: [&str; 2] = ["prebuild-install", "node-pre-gyp"];

pub(super) fn describe(directory: &Directory) -> Findings {
    let mut found = Findings::default();
    let manifest = directory.document(MANIFEST);
    let lock_file = directory.first(&LOCK_FILES);
    add_commands(directory, &manifest, lock_file, &mut found);

    // Bun's older lock file is binary.
    if let Some(lock_file) = lock_file.filter(|&name| name != "bun.lockb") {
        let text = directory.text(lock_file);
        if NATIVE_INSTALLERS.iter().any(|name| text.contains(name)) {
            found.tool("cc", lock_file);
        }
    }
    if directory.has("binding.gyp") {
        found.tool("cc", "binding.gyp");
    }
    for (package, cache) in CACHES {
        let mut lists = ["dependencies", "devDependencies"].iter();
        if lists.any(|list| manifest[list].get(package).is_some()) {
            found.local(&[cache]);
        }
    }
    let scripts = ["dev", "start", "serve"].iter();
    let mut scripts = scripts.filter_map(|name| manifest["scripts"][name].as_str());
    if let Some(port) = scripts.find_map(port_of_script) {
        found.ports.push((port, MANIFEST));
    }
    found
}

/// Adds the package manager, and its commands.
fn add_commands(
    directory: &Directory,
    manifest: &Value,
    lock_file: Option<&'static str>,
    found: &mut Findings,
) {
    let declared = manifest["packageManager"].as_str().unwrap_or_default();
    let (name, version) = declared.split_once('@').unwrap_or((declared, ""));
    let is_pnpm_workspace = directory.has("pnpm-workspace.yaml");
    let (manager, file) = match (name, lock_file) {
        ("npm" | "pnpm" | "yarn", _) => (name, MANIFEST),
        ("bun", _) | (_, Some("bun.lock" | "bun.lockb")) => (BUN, MANIFEST),
        (_, Some(file @ "pnpm-lock.yaml")) => ("pnpm", file),
        (_, Some(file @ "yarn.lock")) => ("yarn", file),
        _ if is_pnpm_workspace => ("pnpm", "pnpm-workspace.yaml"),
        _ => ("npm", MANIFEST),
    };
    if ["pnpm", "yarn"].contains(&manager) {
        // A start at the top of the project reads no subdirectory's version.
        let version = version.split('+').next().unwrap_or_default();
        let is_needed = !directory.path.as_os_str().is_empty() && name == manager;
        let is_plain = version.split('.').all(|it| it.parse::<u32>().is_ok());
        if is_needed && is_plain {
            found.tool(&format!("{manager}@{version}"), file);
        } else {
            found.tool(manager, file);
        }
    }

    let has_npm_lock = directory.has("package-lock.json") || directory.has("npm-shrinkwrap.json");
    if manager == "npm" && has_npm_lock {
        found.command("npm ci");
    } else {
        found.command(&format!("{manager} install"));
    }

    // `npm init` writes a test script that only fails.
    let script = manifest["scripts"]["test"].as_str();
    let has_workspaces = manifest.get("workspaces").is_some();
    let is_yarn_1 = !directory.has(".yarnrc.yml");
    match manager {
        _ if script.is_some_and(|it| !it.contains("no test specified")) => {
            // `bun test` would ignore the script.
            let verb = if manager == BUN { "run test" } else { "test" };
            found.command(&format!("{manager} {verb}"));
        }
        "pnpm" if is_pnpm_workspace => found.command("pnpm --recursive test"),
        "npm" if has_workspaces => found.command("npm test --workspaces --if-present"),
        "yarn" if has_workspaces && is_yarn_1 => found.command("yarn workspaces run test"),
        "yarn" if has_workspaces => found.command("yarn workspaces foreach --all run test"),
        _ => {}
    }
}

/// Returns the port on which a script's server listens, if the script shows it.
fn port_of_script(script: &str) -> Option<u16> {
    let separators = [' ', '=', '"', '\'', ';', '&'];
    let words = Vec::from_iter(script.split(separators).filter(|it| !it.is_empty()));
    let stated = words.windows(2).find_map(|pair| match pair {
        ["--port" | "-p" | "PORT", number] => number.parse().ok().filter(|&port| port != 0),
        _ => None,
    });
    let line = format!(" {} ", words.join(" "));
    let is_run = |command: &str| {
        line.contains(&format!(" {command} ")) && !line.contains(&format!(" {command} build "))
    };
    let default = SERVERS.iter().find(|(command, _)| is_run(command));
    stated.or(default.map(|&(_, port)| port))
}
