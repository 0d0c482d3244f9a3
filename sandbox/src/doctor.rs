//! What this host can do, and why.

use std::path::PathBuf;

use belljar_images::{BASE, KernelChoice, NoProgress, Store, packages};
use serde::Serialize;

use crate::host_info::resolve_backend;
use crate::{Backend, Diagnostic, Dirs, Error, ErrorReport, Vmm};

/// The state of this host.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The back end that was asked about, or else the one that `--vmm auto` picks.
    pub vmm: Option<Backend>,
    /// Whether a sandbox can start on it, with the default options.
    pub ready: bool,
    /// The default kernel's file, if it is in the cache.
    pub kernel_path: Option<PathBuf>,
    /// What was looked at.
    pub checks: Vec<Check>,
}

/// One finding.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at.
    pub name: &'static str,
    /// Whether it is usable.
    pub ok: bool,
    /// Whether a sandbox needs it on this host.
    pub required: bool,
    /// What was found, or the message of `error`.
    pub detail: String,
    /// Why it is not usable.
    #[serde(skip)]
    pub error: Option<ErrorReport>,
    /// The code of `error`.
    pub code: Option<String>,
}

impl Check {
    fn new(name: &'static str, required: bool, finding: Result<String, Error>) -> Self {
        Self {
            name,
            ok: finding.is_ok(),
            required,
            code: finding.as_ref().err().map(|error| error.code().into()),
            error: finding.as_ref().err().map(Error::report),
            detail: finding.unwrap_or_else(|error| error.with_causes()),
        }
    }
}

/// Looks at the host, for sandboxes on the back end that `choice` means. It starts no guest and installs nothing.
pub fn diagnose(dirs: &Dirs, choice: Vmm) -> Diagnosis {
    let vmm = Some(resolve_backend(choice));
    let probed = |name, backend: Backend| {
        let finding = backend.probe(true).map_err(Error::from);
        Check::new(name, choice == Vmm::Only(backend), finding)
    };
    let qemu = belljar_vmm::find_qemu()
        .ok_or_else(|| Error::NoQemu(packages::install_command(packages::EMULATION)));
    let state = dirs.private("sandboxes");
    let mut checks = vec![
        probed("kvm", Backend::Kvm),
        Check::new(
            "qemu",
            vmm == Some(Backend::Qemu),
            qemu.map(|path| path.display().to_string()),
        ),
        probed("firecracker", Backend::Firecracker),
        Check::new("jail", true, belljar_vmm::probe_jail().map_err(Error::from)),
        Check::new("state", true, state.map(|path| path.display().to_string())),
    ];
    let mut kernel_path = None;
    match Store::open(&dirs.cache) {
        Ok(store) => {
            checks.extend(cache_checks(&store));
            if let (choice, true) = store.default_kernel() {
                kernel_path = store
                    .kernel(&choice, &NoProgress)
                    .ok()
                    .map(|kernel| kernel.vmlinux);
            }
        }
        Err(error) => checks.push(Check::new("cache", true, Err(error.into()))),
    }
    Diagnosis {
        vmm,
        ready: checks.iter().all(|check| check.ok || !check.required),
        kernel_path,
        checks,
    }
}

/// What is not stored yet is no failure: the first run fetches it, if the host has the packages.
fn cache_checks(store: &Store) -> [Check; 3] {
    let tools = store
        .require_packages(BASE, &KernelChoice::Default, &[])
        .map_err(Error::from);
    let stored = |name, what: &dyn std::fmt::Display, is_cached| {
        let finding = if is_cached {
            Ok(format!("{what} is in the cache"))
        } else {
            let report = ErrorReport::new("not_cached", format!("{what} is not in the cache"));
            Err(Error::Reported(Box::new(report)))
        };
        Check::new(name, false, finding)
    };
    let (kernel, has_kernel) = store.default_kernel();
    let has_base = store
        .list()
        .into_iter()
        .flatten()
        .any(|listing| listing.names.iter().any(|name| name == BASE));
    [
        Check::new(
            "tools",
            true,
            tools.map(|()| "the host has the packages that a start needs".into()),
        ),
        stored("image", &BASE, has_base),
        stored("kernel", &kernel, has_kernel),
    ]
}
