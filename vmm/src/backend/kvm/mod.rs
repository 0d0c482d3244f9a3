//! The `kvm` back end: belljar's own VMM, which runs the vCPUs and every device in the machine
//! process (belljar's jailed child process).
//!
//! The guest either boots, or resumes from a snapshot of a booted guest (see [`template`]).

mod board;
mod bus;
mod probe;
mod ram;
mod template;
mod vcpu;
mod vm;
mod x86;

use std::convert::Infallible;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tracing::debug;

use self::board::{Board, VirtioDevices, open_kvm};
pub use self::probe::probe_kvm;
pub use self::template::{Template, TemplateProcess};
use self::vcpu::VcpuThreads;
use self::x86 as arch;
use super::{GuestConfig, Launcher, Role};
use crate::backend::TemplateConfig;
use crate::descriptors::duplicate;
use crate::devices::DeviceConfig;
use crate::error::{Context, Error};
use crate::file_server::FileServerFactory;
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::process::monitor::Monitor;
use crate::virtio::balloon::Balloon;
use crate::virtio::entropy::Entropy;

/// Larger guests get no template, because a template includes the guest kernel's page metadata,
/// which takes 1/64 of the memory.
const MAX_TEMPLATE_MEMORY_MIB: u64 = 32 << 10;

pub struct Kvm;

impl Launcher for Kvm {
    fn probe(&self, _jail: bool) -> Result<String, Error> {
        probe_kvm().map(|()| "/dev/kvm has hardware virtualization behind it".to_owned())
    }

    fn roles(&self, guest: GuestConfig, devices: DeviceConfig) -> Result<Vec<Role>, Error> {
        probe_kvm()?;
        Ok(vec![Role::Kvm(KvmProcess {
            guest,
            devices,
            template: None,
        })])
    }

    fn start_from_template(
        &self,
        guest: &GuestConfig,
        devices: &DeviceConfig,
        jail: bool,
        templates: &TemplateConfig,
    ) -> Result<Option<(Monitor, Template)>, Error> {
        if guest.memory_mib > MAX_TEMPLATE_MEMORY_MIB {
            debug!("the guest has too much memory for a template");
            return Ok(None);
        }
        let template = Template::new(&templates.dir, guest, !devices.relay_files);
        let template = template.context("compute the template's name")?;
        let Some(files) = template.open_or_create(guest, jail, templates.ready_timeout)? else {
            return Ok(None);
        };

        let process = KvmProcess {
            guest: duplicate(guest).context("copy a descriptor")?,
            devices: duplicate(devices).context("copy a descriptor")?,
            template: Some(files),
        };
        let monitor = Monitor::start(vec![Role::Kvm(process)], jail)
            .inspect_err(|_| template.invalidate())?;
        Ok(Some((monitor, template)))
    }
}

/// The machine process of this back end.
#[derive(Serialize, Deserialize)]
pub struct KvmProcess {
    guest: GuestConfig,
    devices: DeviceConfig,
    /// The template to resume from, or `None` for a cold boot.
    template: Option<template::Files>,
}

impl KvmProcess {
    /// Builds the VM, loads the kernel or restores the template, enters the jail, and starts the
    /// vCPU threads. The process exits when the guest stops or the supervisor closes its socket, so
    /// this returns only if the setup fails.
    pub(super) fn run(
        self,
        setup: Setup,
        file_server: FileServerFactory,
    ) -> Result<Infallible, Error> {
        let devices = self.devices.build(file_server)?;
        let virtio = VirtioDevices {
            root_disk: Box::new(devices.root_disk),
            scratch_disk: Box::new(devices.scratch_disk),
            vsock: Box::new(devices.vsock),
            entropy: Box::new(Entropy),
            balloon: Box::new(Balloon),
            fs: devices.fs.map(|fs| Box::new(fs) as _),
        };

        let memory = ram::new(&arch::ram_ranges(self.guest.memory_mib << 20));
        let memory = memory.context("map the guest's memory")?;
        let saved = match self.template {
            Some(files) => Some(files.load(&memory).context("load the template")?),
            None => None,
        };
        let board = Board::new(&open_kvm()?, memory, self.guest.cpus, virtio)?;
        match &saved {
            None => board.load_kernel(self.guest)?,
            Some(saved) => {
                debug!("restoring the vCPUs from the template");
                let mut ports = board.bus.lock_ports();
                let restored = saved.machine.restore(&board.vm, &board.vcpus, &mut ports);
                restored.context("restore the template")?;
            }
        }

        let confined = setup.enter_jail(&Jail::for_machine(&*devices.server, &[vcpu::KVM_RUN]))?;
        if let Some(saved) = saved {
            board
                .bus
                .replay(&saved.devices)
                .context("set the devices up")?;
        }
        VcpuThreads::start(board.vcpus, &Arc::new(board.bus))?;
        confined.wait_for_supervisor()
    }
}
