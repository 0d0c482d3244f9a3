//! Which back end runs the guest, and how large the guest is.

use std::path::PathBuf;
use std::str::FromStr;

use belljar_images::packages;
use belljar_policy::{Forbidden, Resources, Size};
use belljar_share::Handoff;
use belljar_vmm::{Backend, MIN_MEMORY_BYTES, Spec, Templates};
use serde::{Deserialize, Serialize};

use super::assets::Boot;
use crate::builder::Options;
use crate::{Error, Reporter, Result};

const MIB: u64 = 1 << 20;
const DEFAULT_MEMORY: u64 = 2048 * MIB;
const DEFAULT_DISK: u64 = 20 * 1024 * MIB;
const LEAST_DISK: u64 = 16 * MIB;
const MOST_DEFAULT_CPUS: u32 = 4;

/// The user's choice of back end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vmm {
    /// KVM where it can boot a guest, and otherwise emulation.
    #[default]
    Auto,
    /// This back end or none.
    Only(Backend),
}

impl FromStr for Vmm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            _ => text
                .parse()
                .map(Self::Only)
                .map_err(|_| Error::UnknownVmm(text.into())),
        }
    }
}

impl Vmm {
    /// The back end that this choice means on this host.
    pub fn backend(self) -> Result<Backend> {
        match self {
            Self::Auto if belljar_vmm::probe_kvm().is_ok() => Ok(Backend::Kvm),
            Self::Auto => Ok(Backend::Qemu),
            Self::Only(Backend::Kvm) => Ok(belljar_vmm::probe_kvm().map(|()| Backend::Kvm)?),
            Self::Only(backend) => Ok(backend),
        }
    }

    /// The Debian packages that the back end needs on this host, and that the host lacks.
    pub fn host_packages(self) -> &'static [&'static str] {
        let lacks_qemu =
            matches!(self.backend(), Ok(Backend::Qemu)) && belljar_vmm::find_qemu().is_none();
        if lacks_qemu { packages::EMULATION } else { &[] }
    }
}

/// The checked choices for one machine.
pub(super) struct Plan {
    pub backend: Backend,
    pub disk_bytes: u64,
    memory_bytes: u64,
    cpus: u32,
    jail: bool,
    may_use_template: bool,
}

impl Plan {
    pub fn new(options: &Options, reporter: &dyn Reporter) -> Result<Self> {
        let resources = &options.policy.resources;
        let memory_bytes =
            at_least("memory", resources.memory, MIN_MEMORY_BYTES)?.unwrap_or(DEFAULT_MEMORY);
        let disk_bytes = at_least("disk", resources.disk, LEAST_DISK)?.unwrap_or(DEFAULT_DISK);
        if options.no_jail {
            super::permit(&options.policy, Forbidden::NoJail, "--no-jail")?;
        }
        let backend = options.vmm.backend()?;
        if backend == Backend::Qemu {
            super::permit(&options.policy, Forbidden::Emulation, "emulation")?;
            if options.vmm == Vmm::Auto {
                reporter.notice("no usable KVM, so the guest is emulated: slow, and QEMU promises no isolation in this mode (see `belljar doctor`)");
            }
        }
        // The packages of a back end are installed later in the start, if the user agrees.
        if options.vmm.host_packages().is_empty() {
            backend.probe(!options.no_jail)?;
        }
        let cpus = resources.cpus.unwrap_or_else(|| default_cpus(backend));
        belljar_vmm::check_resources(cpus, memory_bytes)?;
        Ok(Self {
            backend,
            disk_bytes,
            memory_bytes,
            cpus,
            jail: !options.no_jail,
            may_use_template: !options.no_template
                && options.policy.forbids(Forbidden::Templates).is_none(),
        })
    }

    pub fn spec(
        &self,
        boot: &Boot,
        initramfs: PathBuf,
        scratch_disk: PathBuf,
        files: Handoff,
        templates: Templates,
    ) -> Spec {
        // The user's own kernel may need its devices before it is ready.
        let is_ours = boot.is_tuned || boot.kernel.modules.is_some();
        Spec {
            backend: self.backend,
            kernel: boot.kernel.vmlinux.clone(),
            kernel_patches_itself: !boot.is_tuned,
            initramfs,
            cpus: self.cpus,
            memory_bytes: self.memory_bytes,
            root_disk: boot.image.erofs.clone(),
            socket_dir: scratch_disk.with_extension("sockets"),
            scratch_disk,
            files,
            jail: self.jail,
            templates: (self.may_use_template && is_ours).then_some(templates),
        }
    }
}

/// The size in bytes, rounded down to whole mebibytes.
fn at_least(resource: &'static str, size: Option<Size>, least: u64) -> Result<Option<u64>> {
    match size {
        Some(size) if size.bytes() < least => Err(Error::TooLittle {
            resource,
            given: size.to_string(),
            least: format!("{}M", least / MIB),
        }),
        _ => Ok(size.map(|size| size.bytes() / MIB * MIB)),
    }
}

/// The resources that a sandbox gets unasked on any back end.
pub(crate) fn least_defaults() -> Resources {
    let mut least = Resources::default();
    least.cpus = Some(default_cpus(Backend::Qemu));
    least.memory = Some(Size::from_bytes(DEFAULT_MEMORY));
    least.disk = Some(Size::from_bytes(DEFAULT_DISK));
    least
}

fn default_cpus(backend: Backend) -> u32 {
    // Each further emulated CPU slows the boot.
    if backend == Backend::Qemu {
        return 1;
    }
    let host = std::thread::available_parallelism().map_or(1, usize::from);
    u32::try_from(host)
        .unwrap_or(u32::MAX)
        .min(MOST_DEFAULT_CPUS)
}
