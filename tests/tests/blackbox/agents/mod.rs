//! Recipes, and the real coding agents that they run. A recipe is a file that says how to install,
//! sign in and start a coding agent.

pub mod api;
mod install;
mod logins;
mod real;
mod recipes;
mod settings;
mod slow;

use std::env;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use belljar_tests::{Scratch, TestCommand};
use serde_json::json;

/// A recipe whose coding agent is a shell, with an API key or a login for `api.test`.
const SHELL_AGENT: &str = r#"
command = ["sh", "-ec"]
sign_in = "run `mine login`"
long_lived = "export MINE_KEY"

[[login]]
name = "MINE_KEY"
hosts = ["api.test"]

[[login]]
name = "MINE_TOKEN"
hosts = ["api.test"]
file = "~/.mine/login.json"
field = "/access"
expires = "/expires"
"#;

/// Installs `text` as the test user's recipe `mine`.
fn write_recipe(scratch: &Scratch, text: &str) {
    scratch.write(scratch.home.join(".config/belljar/recipes/mine.toml"), text);
}

/// Writes the login file of [`SHELL_AGENT`], as the coding agent on the host would.
fn sign_in(scratch: &Scratch, access: &str, refresh: &str, expires: SystemTime) {
    let expires = expires.duration_since(UNIX_EPOCH).unwrap().as_secs();
    let login = json!({ "access": access, "refresh": refresh, "expires": expires });
    scratch.write(scratch.home.join(".mine/login.json"), login.to_string());
}

/// Returns the time `hours` and a half from now, so that belljar still reports `hours` whole hours
/// some minutes into the test.
fn in_hours(hours: u64) -> SystemTime {
    SystemTime::now() + Duration::from_hours(hours) + Duration::from_mins(30)
}

/// Passes the real user's npm settings to `run`, and nothing else of their environment.
pub fn with_npm(mut run: TestCommand) -> TestCommand {
    let home = env::home_dir().unwrap();
    run = run.env("npm_config_userconfig", home.join(".npmrc"));
    for (name, value) in env::vars() {
        let name = match name.to_lowercase().as_str() {
            "https_proxy" => "npm_config_https_proxy".into(),
            "node_extra_ca_certs" => name,
            lower if lower.starts_with("npm_config_") => lower.into(),
            _ => continue,
        };
        run = run.env(&name, value);
    }
    run
}
