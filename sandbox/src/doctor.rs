//! Checks whether this host can run a sandbox.
//!
//! A back end is what runs the guest's CPUs: KVM, QEMU or Firecracker.

use std::path::PathBuf;

use belljar_images::{BASE, KernelChoice, NoProgress, Store, packages};
use serde::Serialize;
use tracing::warn;

use crate::host_info::resolve_backend;
use crate::{Backend, Diagnostic, Dirs, Error, ErrorReport, Vmm};

/// The state of this host.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The back end that was asked about, or else the one that [`Vmm::Auto`] picks.
    pub vmm: Option<Backend>,
    /// Whether a sandbox can start on that back end, with the default options.
    pub ready: bool,
    /// The default kernel's file, if it is in the cache.
    pub kernel_path: Option<PathBuf>,
    /// The result of each check.
    pub checks: Vec<Check>,
}

/// The result of one check.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was checked, such as `kvm`.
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

/// Checks the host for sandboxes on the back end `choice`. This starts no guest and installs
/// nothing. It does create the state and cache directories if they are missing.
pub fn diagnose(dirs: &Dirs, choice: Vmm) -> Diagnosis {
    let vmm = Some(resolve_backend(choice));
    let probe = |name, backend: Backend| {
        let finding = backend.probe(true).map_err(Error::from);
        Check::new(name, choice == Vmm::Only(backend), finding)
    };
    let qemu = belljar_vmm::find_qemu()
        .ok_or_else(|| Error::NoQemu(packages::install_command(packages::EMULATION)));
    let state = dirs.private_dir("sandboxes");
    let mut checks = vec![
        probe("kvm", Backend::Kvm),
        Check::new(
            "qemu",
            vmm == Some(Backend::Qemu),
            qemu.map(|path| path.display().to_string()),
        ),
        probe("firecracker", Backend::Firecracker),
        Check::new("jail", true, belljar_vmm::probe_jail().map_err(Error::from)),
        Check::new("state", true, state.map(|path| path.display().to_string())),
    ];

    let mut kernel_path = None;
    match Store::open(&dirs.cache) {
        Ok(store) => {
            checks.extend(cache_checks(&store));
            kernel_path = cached_kernel_path(&store);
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

/// Checks the host's packages, and whether the default image and kernel are cached.
///
/// The image and the kernel are not required, because the first run fetches them.
fn cache_checks(store: &Store) -> [Check; 3] {
    let tools = store
        .require_packages(BASE, &KernelChoice::Default, &[])
        .map_err(Error::from);
    let cached = |name, what: &dyn std::fmt::Display, is_cached| {
        let finding = if is_cached {
            Ok(format!("{what} is in the cache"))
        } else {
            let report = ErrorReport::new("not_cached", format!("{what} is not in the cache"));
            Err(Error::Reported(Box::new(report)))
        };
        Check::new(name, false, finding)
    };
    let (kernel, has_kernel) = store.default_kernel();
    let images = store.list().unwrap_or_else(|error| {
        warn!(code = error.code(), "cannot list the images");
        Vec::new()
    });
    let has_base = images
        .iter()
        .any(|image| image.names.iter().any(|name| name == BASE));
    [
        Check::new(
            "tools",
            true,
            tools.map(|()| "the host has the packages that a start needs".into()),
        ),
        cached("image", &BASE, has_base),
        cached("kernel", &kernel, has_kernel),
    ]
}

/// Returns the default kernel's file, if it is cached.
fn cached_kernel_path(store: &Store) -> Option<PathBuf> {
    let (choice, is_cached) = store.default_kernel();
    if !is_cached {
        return None;
    }
    match store.kernel(&choice, &NoProgress) {
        Ok(kernel) => Some(kernel.vmlinux),
        Err(error) => {
            warn!(code = error.code(), "cannot open the cached kernel");
            None
        }
    }
}
