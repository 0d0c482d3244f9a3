//! Tests of recipe files, and of reading the user's home.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;
use tempfile::TempDir;

use super::home::Home;
use super::*;
use crate::host_info::HostInfo;

struct User {
    dirs: Dirs,
    _root: TempDir,
}

impl User {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let dirs = Dirs::under(&root.path().canonicalize().unwrap());
        Self { dirs, _root: root }
    }

    fn write(&self, path: impl AsRef<Path>, text: &str) -> PathBuf {
        let path = self.dirs.home.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn load(&self, name: &str, text: &str) -> Result<Recipe> {
        self.write(self.dirs.config.join(format!("recipes/{name}.toml")), text);
        Recipe::load_from(&self.dirs, name)
    }
}

/// Each one loads, survives being stored, and passes a prompt so that it cannot be read as an
/// option.
#[test]
fn built_in_recipes() {
    for (name, _) in catalog::BUILT_IN {
        let recipe = Recipe::load_from(&User::new().dirs, name).unwrap();
        let stored = serde_json::to_string(&recipe).unwrap();
        let read: Recipe = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), stored);
        let command = recipe.prompt_command("--help").unwrap();
        assert_eq!(command[0], format!("/usr/local/bin/{name}"));
        let end = command[command.len() - 2..].join(" ");
        assert!(end == "-- --help" || end.ends_with("=--help"), "{end}");
    }
}

#[test]
fn user_file_extends_built_in() {
    let text = "\u{feff}version = '9.9.9'\r\ncopy = ['~/bin/']\r\nlogin = []\r\n\
                [settings.'~/.claude/settings.json']\r\nset.model = 'small'\r\n";
    let definition = User::new().load("claude", text).unwrap().definition;
    assert_eq!(definition.version.as_deref(), Some("9.9.9"));
    assert!(definition.logins().is_empty());
    let copied: Vec<_> = definition.copy.iter().map(|path| path.as_str()).collect();
    assert!(copied.contains(&"~/bin") && copied.contains(&"~/.claude/skills"));
    let set = &definition.settings.values().next_back().unwrap().set;
    assert!(set["model"] == "small" && set["skipDangerousModePermissionPrompt"] == true);
}

#[test]
fn invalid_recipes() {
    let login = "[[login]]\nname = 'T'\nhosts = ['a.test']\nfile = '~/.a/login.json'";
    for (text, cause) in [
        ("comand = []", "mine.toml:2: unknown field `comand`"),
        ("copy = ['~/../x']", "not a path below the home"),
        ("history = ['/etc']", "not a path below the home"),
        ("prompt = ['-p']", "no {prompt}"),
        ("npm.a.package = 'a@^1.0.0'", "exact version"),
        ("npm.a.package = '../a@1.0.0'", "exact version"),
        ("npm.a.package = '--a@1.0.0'", "exact version"),
        ("npm.a.package = 'a@{version}'", "exact version"),
        ("npm.'..'.package = 'a@1.0.0'", "cannot name a file"),
        ("version = 'latest'", "`releases`"),
        ("settings.'~/a.yaml' = {}", "not .json or .toml"),
        ("copy = ['~/.a']\nhistory = ['~/.a/log']", "overlaps"),
        ("[[login]]\nname = 'T'\nhosts = ['*']", "mine is not usable"),
        (login, "both `file` and `field`"),
        (
            &format!("copy = ['~/.a']\n{login}\nfield = '/a'"),
            "and so the login in ~/.a/login.json",
        ),
    ] {
        let loaded = User::new().load("mine", &format!("command = ['sh']\n{text}"));
        let error = loaded.unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn login_expiry_formats() {
    let recipe = Recipe::load_from(&User::new().dirs, "gemini").unwrap();
    let mut login = recipe.definition.logins()[1].clone();
    let second = |login: &_, json| login::expiry(login, &json, "/t").map(|it| it.as_second());
    for time in [
        json!(1_800_000_000),
        json!(1_800_000_000_000_i64),
        json!("2027-01-15T08:00:00Z"),
    ] {
        let json = json!({ "expiry_date": time });
        assert_eq!(second(&login, json), Some(1_800_000_000));
    }
    login.expires = None;
    let claims = BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1800000000}"#);
    let json = json!({ "t": format!("head.{claims}.signature") });
    assert_eq!(second(&login, json), Some(1_800_000_000));
    assert_eq!(second(&login, json!({ "t": "opaque" })), None);
}

/// A symlink is followed until its directory has been shared with a guest.
#[test]
fn links_in_former_shares() {
    let user = User::new();
    let dirs = &user.dirs;
    let key = user.write(".ssh/key", "canary");
    user.write("dotfiles/agent/notes", "mine");
    symlink("dotfiles/agent", dirs.home.join(".agent")).unwrap();
    symlink(&key, dirs.home.join("dotfiles/agent/skill")).unwrap();
    symlink("loop", dirs.home.join("loop")).unwrap();
    let host = HostInfo::detect(dirs.clone());
    let home = Home::new(&host, &Definition::default());
    let read = |path| home.read(&dirs.home.join(path), 1 << 20);
    assert_eq!(read(".agent/skill").unwrap(), "canary");
    assert!(read("loop").is_err() && read(".agent").is_err());

    dirs.local_files(&dirs.home.join("dotfiles"))
        .map(fs::create_dir)
        .unwrap()
        .unwrap();
    let refusal = read(".agent/skill").unwrap_err().to_string();
    assert!(refusal.contains("a guest could have made"), "{refusal}");
    assert_eq!(read(".agent/notes").unwrap(), "mine");
}

/// A recipe's rule for a whole host does not lift the user's limits on that host.
#[test]
fn recipe_keeps_narrowed_allows() {
    let text = "command = ['sh']\nallow = ['a.test', 'b.test']";
    let recipe = User::new().load("mine", text).unwrap();
    let text = "network.allow = [{ host = 'a.test', methods = ['GET'] }]";
    let layers = belljar_policy::Layers {
        flags: belljar_policy::Document::parse("flags", text).unwrap(),
        ..Default::default()
    };
    let mut policy = Policy::resolve(&layers).unwrap().0;
    recipe.add_rules(&mut policy);
    let added = policy.network.allow[1..].iter();
    let added: Vec<_> = added.map(|rule| rule.value.to_string()).collect();
    assert_eq!(added, ["b.test"]);
}
