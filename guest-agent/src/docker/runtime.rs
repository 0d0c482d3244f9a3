//! Stands in for `runc`, so that every container trusts the proxy's root certificate.
//!
//! A hook adds the certificate to the container's own files, and another takes it out again, so it
//! never ends up in an image. A mount over the bundle would need no undoing, but
//! would keep `update-ca-certificates` from replacing it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use belljar_protocol::{CA_BUNDLE, CA_CERTIFICATE};
use serde_json::{Value, json};

use crate::process::DEFAULT_PATH;
use crate::trust;

/// Comes first in the engine's `PATH`.
pub const DIRECTORY: &str = "/run/belljar/docker";
const CERTIFICATE: &str = "/run/belljar/docker/ca.crt";
/// The variables that point programs at the certificate, one a line.
const VARIABLES: &str = "/run/belljar/docker/variables";
const AGENT: &str = "/proc/1/exe";
const RUNC: &str = "runc";
const LEND: &str = "belljar-lend-trust";
const WITHDRAW: &str = "belljar-withdraw-trust";
/// In the container's OCI bundle, the paths that the first hook had to make.
const CREATED: &str = "belljar-created.json";

/// Puts this program in the place of `runc`, with what it will need to know.
pub fn install(ca_pem: &str, env: &[(OsString, OsString)]) -> Result<()> {
    let variables: String = env
        .iter()
        .filter(|(_, value)| value == CA_BUNDLE || value == CA_CERTIFICATE)
        .map(|(name, value)| format!("{}={}\n", name.display(), value.display()))
        .collect();
    fs::create_dir_all(DIRECTORY)?;
    fs::write(VARIABLES, variables)?;
    fs::write(CERTIFICATE, ca_pem)?;
    symlink(AGENT, Path::new(DIRECTORY).join(RUNC)).context("stand in for runc")
}

/// Does the work of `runc` or of a hook, if this program was started as one.
pub fn stand_in() -> Option<Result<()>> {
    let arguments: Vec<PathBuf> = std::env::args_os().map(PathBuf::from).collect();
    let (called, arguments) = arguments.split_first()?;
    match (called.file_name()?.to_str()?, arguments) {
        (RUNC, _) => Some(runc(arguments)),
        (LEND, [bundle]) => Some(lend(bundle)),
        (WITHDRAW, [bundle]) => Some(withdraw(bundle)),
        _ => None,
    }
}

fn runc(arguments: &[PathBuf]) -> Result<()> {
    let value_of = |flag: &str| {
        let mut rest = arguments.iter().skip_while(|it| it.as_os_str() != flag);
        rest.nth(1)
    };
    if let Some(bundle) = value_of("--bundle") {
        edit(&bundle.join("config.json"), |config| {
            for (moment, hook) in [("createRuntime", LEND), ("poststop", WITHDRAW)] {
                let hook = json!({ "path": AGENT, "args": [hook, bundle] });
                list(&mut config["hooks"][moment])?.push(hook);
            }
            add_variables(&mut config["process"])
        })?;
    } else if let Some(process) = value_of("--process") {
        edit(process, add_variables)?;
    }
    let mut candidates = std::env::split_paths(DEFAULT_PATH).map(|dir| dir.join(RUNC));
    let real = candidates.find(|path| path.exists());
    let error = Command::new(real.context("runc is not installed")?)
        .args(arguments)
        .exec();
    Err(error).context("run runc")
}

fn edit(path: &Path, change: impl FnOnce(&mut Value) -> Result<()>) -> Result<()> {
    let mut document = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut document)?;
    fs::write(path, document.to_string()).with_context(|| format!("write {}", path.display()))
}

fn list(value: &mut Value) -> Result<&mut Vec<Value>> {
    if value.is_null() {
        *value = json!([]);
    }
    value
        .as_array_mut()
        .context("the container's configuration is malformed")
}

/// The container's own values stand.
fn add_variables(process: &mut Value) -> Result<()> {
    let env = list(&mut process["env"])?;
    for variable in fs::read_to_string(VARIABLES)?.lines() {
        let name = variable.split_inclusive('=').next().unwrap_or(variable);
        if !env
            .iter()
            .filter_map(Value::as_str)
            .any(|it| it.starts_with(name))
        {
            env.push(variable.into());
        }
    }
    Ok(())
}

fn lend(bundle: &Path) -> Result<()> {
    let record = File::create(bundle.join(CREATED))?;
    let (pem, config) = enter(bundle)?;
    let env = config["process"]["env"].as_array().into_iter().flatten();
    let java_home = env
        .filter_map(|variable| variable.as_str()?.strip_prefix("JAVA_HOME="))
        .next_back();
    let created = trust::lend(&pem, java_home.map(Path::new))?;
    Ok(serde_json::to_writer(record, &created)?)
}

fn withdraw(bundle: &Path) -> Result<()> {
    let created: Vec<PathBuf> = serde_json::from_slice(&fs::read(bundle.join(CREATED))?)?;
    trust::withdraw(&enter(bundle)?.0)?;
    trust::remove_unused(&created);
    Ok(())
}

/// Makes the container's root this process's. Returns the certificate and the configuration.
fn enter(bundle: &Path) -> Result<(String, Value)> {
    let pem = fs::read_to_string(CERTIFICATE)?;
    let config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    let Some(root) = config["root"]["path"].as_str() else {
        bail!("the container has no root");
    };
    chroot(bundle.join(root)).context("enter the container's root")?;
    std::env::set_current_dir("/")?;
    Ok((pem, config))
}
