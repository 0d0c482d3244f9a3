//! A wrapper around `runc` that makes every container trust the root certificate of the host's
//! proxy, which intercepts the sandbox's HTTPS connections.
//!
//! Docker runs `runc` to create a container. The wrapper adds two OCI hooks to the container's
//! configuration, and then runs the real `runc`. Both hooks are this binary again. The first adds
//! the certificate to the container's files. The second removes the certificate when the container
//! stops, so that it never ends up in an image.
//!
//! Mounting a file over the container's CA bundle would need no second hook, but
//! `update-ca-certificates` could then not replace that file.
//!
//! In this file, a `bundle` argument is an OCI bundle: the directory that holds a container's
//! `config.json`. It is unrelated to a CA bundle, which is a file of certificates.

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

/// The directory of the wrapper. It comes first in the engine's `PATH`.
pub const DIRECTORY: &str = "/run/belljar/docker";
const CERTIFICATE: &str = "/run/belljar/docker/ca.crt";
/// A file of the environment variables that point programs at the certificate, one on each line.
const VARIABLES: &str = "/run/belljar/docker/variables";
const GUEST_AGENT: &str = "/proc/1/exe";
const RUNC: &str = "runc";
/// The names (`argv[0]`) by which `runc` invokes this binary as a hook.
const ADD_CERTIFICATE_HOOK: &str = "belljar-add-certificate";
const REMOVE_CERTIFICATE_HOOK: &str = "belljar-remove-certificate";
/// A file in the container's OCI bundle that lists the paths which the first hook created.
const CREATED_PATHS: &str = "belljar-created.json";

/// Links `runc` in [`DIRECTORY`] to this binary. Also writes two files for the wrapper: the
/// certificate, and those variables of `env` whose value is the path of the certificate or of the
/// CA bundle.
pub fn install(ca_pem: &str, env: &[(OsString, OsString)]) -> Result<()> {
    let variables: String = env
        .iter()
        .filter(|(_, value)| value == CA_BUNDLE || value == CA_CERTIFICATE)
        .map(|(name, value)| format!("{}={}\n", name.display(), value.display()))
        .collect();
    fs::create_dir_all(DIRECTORY)?;
    fs::write(VARIABLES, variables)?;
    fs::write(CERTIFICATE, ca_pem)?;
    symlink(GUEST_AGENT, Path::new(DIRECTORY).join(RUNC)).context("install the runc wrapper")
}

/// Acts as the `runc` wrapper or as a hook, if this binary was invoked by one of those names.
/// Otherwise returns `None`.
pub fn run_if_invoked() -> Option<Result<()>> {
    let arguments: Vec<PathBuf> = std::env::args_os().map(PathBuf::from).collect();
    let (invoked_as, arguments) = arguments.split_first()?;
    match (invoked_as.file_name()?.to_str()?, arguments) {
        (RUNC, _) => Some(wrap_runc(arguments)),
        (ADD_CERTIFICATE_HOOK, [bundle]) => Some(add_certificate(bundle)),
        (REMOVE_CERTIFICATE_HOOK, [bundle]) => Some(remove_certificate(bundle)),
        _ => None,
    }
}

/// Edits the configuration that `arguments` name, and then replaces this process with the real
/// `runc`. Returns only on failure.
///
/// A new container (`--bundle`) gets the two hooks and the certificate's variables. A process from
/// `runc exec` (`--process`) gets only the variables. Other commands are passed on unchanged.
fn wrap_runc(arguments: &[PathBuf]) -> Result<()> {
    let value_of = |flag: &str| {
        let mut rest = arguments.iter().skip_while(|word| word.as_os_str() != flag);
        rest.nth(1)
    };
    if let Some(bundle) = value_of("--bundle") {
        edit_json(&bundle.join("config.json"), |config| {
            for (stage, hook) in [
                ("createRuntime", ADD_CERTIFICATE_HOOK),
                ("poststop", REMOVE_CERTIFICATE_HOOK),
            ] {
                let hook = json!({ "path": GUEST_AGENT, "args": [hook, bundle] });
                as_array_or_create(&mut config["hooks"][stage])?.push(hook);
            }
            add_variables(&mut config["process"])
        })?;
    } else if let Some(process) = value_of("--process") {
        edit_json(process, add_variables)?;
    }

    let mut candidates = std::env::split_paths(DEFAULT_PATH).map(|dir| dir.join(RUNC));
    let real = candidates.find(|path| path.exists());
    let error = Command::new(real.context("runc is not installed")?)
        .args(arguments)
        .exec();
    Err(error).context("run runc")
}

/// Applies `change` to the JSON file at `path`.
fn edit_json(path: &Path, change: impl FnOnce(&mut Value) -> Result<()>) -> Result<()> {
    let mut document = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut document)?;
    fs::write(path, document.to_string()).with_context(|| format!("write {}", path.display()))
}

/// Returns `value` as an array. A missing value becomes an empty array.
fn as_array_or_create(value: &mut Value) -> Result<&mut Vec<Value>> {
    if value.is_null() {
        *value = json!([]);
    }
    value
        .as_array_mut()
        .context("the container's configuration is malformed")
}

/// Adds the variables in [`VARIABLES`] to an OCI process, except those that it already sets.
fn add_variables(process: &mut Value) -> Result<()> {
    let env = as_array_or_create(&mut process["env"])?;
    for variable in fs::read_to_string(VARIABLES)?.lines() {
        let prefix = variable.split_inclusive('=').next().unwrap_or(variable);
        let mut existing = env.iter().filter_map(Value::as_str);
        if !existing.any(|entry| entry.starts_with(prefix)) {
            env.push(variable.into());
        }
    }
    Ok(())
}

/// The `createRuntime` hook: changes this process's root to the container's, and adds the
/// certificate there. Records the paths that were created in [`CREATED_PATHS`].
fn add_certificate(bundle: &Path) -> Result<()> {
    // This file is outside the container, so it is opened before the root changes.
    let record = File::create(bundle.join(CREATED_PATHS))?;
    let (pem, config) = enter_container(bundle)?;
    let env = config["process"]["env"].as_array().into_iter().flatten();
    let java_home = env
        .filter_map(|variable| variable.as_str()?.strip_prefix("JAVA_HOME="))
        .next_back();
    let created = trust::add_to_container(&pem, java_home.map(Path::new))?;
    Ok(serde_json::to_writer(record, &created)?)
}

/// The `poststop` hook: undoes [`add_certificate`].
fn remove_certificate(bundle: &Path) -> Result<()> {
    let created: Vec<PathBuf> = serde_json::from_slice(&fs::read(bundle.join(CREATED_PATHS))?)?;
    let (pem, _) = enter_container(bundle)?;
    trust::remove_certificate(&pem)?;
    trust::remove_created_paths(&created);
    Ok(())
}

/// Changes this process's root to the container's. Returns the certificate and the container's
/// configuration, which cannot be reached afterwards.
fn enter_container(bundle: &Path) -> Result<(String, Value)> {
    let pem = fs::read_to_string(CERTIFICATE)?;
    let config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    let Some(root) = config["root"]["path"].as_str() else {
        bail!("the container has no root");
    };
    chroot(bundle.join(root)).context("enter the container's root")?;
    std::env::set_current_dir("/")?;
    Ok((pem, config))
}
