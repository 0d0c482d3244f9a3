//! The `kvm` back end: our own VMM, with every device in its one process.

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

use self::board::{Board, Virtio, open_kvm};
pub use self::probe::probe_kvm;
pub use self::template::{Template, TemplateProcess};
use self::vcpu::Running;
use self::x86 as arch;
use super::{GuestConfig, Launcher, Role};
use crate::backend::Templates;
use crate::descriptors::duplicate;
use crate::devices::DeviceConfig;
use crate::error::{Context, Error};
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::process::monitor::Monitor;
use crate::virtio::balloon::Balloon;
use crate::virtio::entropy::Entropy;

/// A template holds the kernel's table of pages, which takes a 64th of the memory.
const LARGEST_TEMPLATE_MIB: u64 = 32 << 10;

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

    fn resume(
        &self,
        guest: &GuestConfig,
        devices: &DeviceConfig,
        jail: bool,
        templates: &Templates,
    ) -> Result<Option<(Monitor, Template)>, Error> {
        if guest.memory_mib > LARGEST_TEMPLATE_MIB {
            return Ok(None);
        }
        let entry = Template::new(&templates.dir, guest, !devices.relay_files);
        let entry = entry.context("name a template")?;
        let Some(files) = entry.obtain(guest, jail, templates.patience)? else {
            return Ok(None);
        };
        let plan = KvmProcess {
            guest: duplicate(guest).context("copy a descriptor")?,
            devices: duplicate(devices).context("copy a descriptor")?,
            template: Some(files),
        };
        let monitor =
            Monitor::start(vec![Role::Kvm(plan)], jail).inspect_err(|_| entry.give_up())?;
        Ok(Some((monitor, entry)))
    }
}

/// The machine process of this back end.
#[derive(Serialize, Deserialize)]
pub struct KvmProcess {
    guest: GuestConfig,
    devices: DeviceConfig,
    template: Option<template::Files>,
}

impl KvmProcess {
    pub(super) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let devices = self.devices.build()?;
        let virtio = Virtio {
            root_disk: Box::new(devices.root_disk),
            scratch_disk: Box::new(devices.scratch_disk),
            vsock: Box::new(devices.vsock),
            entropy: Box::new(Entropy),
            balloon: Box::new(Balloon),
            fs: devices.fs.map(|fs| Box::new(fs) as _),
        };
        let memory = ram::new(&arch::ram_ranges(self.guest.memory_mib << 20));
        let memory = memory.context("map the guest's memory")?;
        let saved = self.template.map(|files| files.load(&memory)).transpose();
        let saved = saved.context("load the template")?;
        let board = Board::new(&open_kvm()?, memory, self.guest.cpus, virtio)?;
        match &saved {
            None => board.load(self.guest)?,
            Some(saved) => {
                let restored =
                    saved
                        .machine
                        .restore(&board.vm, &board.vcpus, &mut board.bus.ports());
                restored.context("restore the template")?;
            }
        }

        let confined = setup.enter_jail(&Jail::for_machine(&devices.server, &[vcpu::KVM_RUN]))?;
        if let Some(saved) = saved {
            board
                .bus
                .replay(&saved.devices)
                .context("set the devices up")?;
        }
        Running::start(board.vcpus, &Arc::new(board.bus))?;
        confined.wait_for_supervisor()
    }
}
