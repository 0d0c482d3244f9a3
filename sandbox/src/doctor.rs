//! What this host can do, and why.

use std::path::PathBuf;

use belljar_images::{BASE, KernelChoice, Silent, Store, packages};
use serde::Serialize;

use crate::{Backend, Dirs, Error, Vmm};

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
    /// What was found, and for a failure the next step.
    pub detail: String,
}

impl Check {
    fn new(name: &'static str, required: bool, finding: Result<String, Error>) -> Self {
        Self {
            name,
            ok: finding.is_ok(),
            required,
            detail: finding.unwrap_or_else(|error| error.with_causes()),
        }
    }
}

/// Looks at the host, for sandboxes on the back end that `choice` means. It starts no guest and installs nothing.
pub fn diagnose(choice: Vmm) -> Diagnosis {
    let vmm = match choice {
        Vmm::Auto => choice.backend().ok(),
        Vmm::Only(backend) => Some(backend),
    };
    let probed = |name, backend: Backend| {
        let finding = backend.probe(true).map_err(Error::from);
        Check::new(name, choice == Vmm::Only(backend), finding)
    };
    let qemu = belljar_vmm::find_qemu()
        .ok_or_else(|| Error::NoQemu(packages::install_command(packages::EMULATION)));
    let state = Dirs::from_env().and_then(|dirs| dirs.private("sandboxes"));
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
    match Dirs::from_env().and_then(|dirs| Ok(Store::open(&dirs.cache)?)) {
        Ok(store) => {
            checks.extend(cache_checks(&store));
            if let (choice, true) = store.default_kernel() {
                kernel_path = store
                    .kernel(&choice, &Silent)
                    .ok()
                    .map(|kernel| kernel.vmlinux);
            }
        }
        Err(error) => checks.push(Check::new("cache", true, Err(error))),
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
    let stored = |name, what: &dyn std::fmt::Display, ok| Check {
        name,
        ok,
        required: false,
        detail: match ok {
            true => format!("{what} is in the cache"),
            false => format!("{what} is fetched by the first run, or by: belljar setup"),
        },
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
