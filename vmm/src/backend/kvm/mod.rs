//! The `kvm` back end: our own VMM, with every device in its one process.

mod bus;
mod probe;
mod vcpu;
mod vm;
mod x86;

use std::convert::Infallible;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use self::bus::Bus;
pub use self::probe::probe_kvm;
use self::vm::Vm;
use self::x86 as arch;
use super::{Guest, Launcher, Role};
use crate::devices::DevicePlan;
use crate::error::{Context, Error};
use crate::jail::Jail;
use crate::process::child::Start;
use crate::process::fatal;
use crate::virtio::Device;
use crate::virtio::balloon::Balloon;
use crate::virtio::entropy::Entropy;

pub struct Kvm;

impl Launcher for Kvm {
    fn probe(&self, _jail: bool) -> Result<String, Error> {
        probe_kvm().map(|()| "/dev/kvm has hardware virtualization behind it".to_owned())
    }

    fn roles(&self, guest: Guest, devices: DevicePlan) -> Result<Vec<Role>, Error> {
        probe_kvm()?;
        Ok(vec![Role::Kvm(Plan { guest, devices })])
    }
}

/// The machine process of this back end.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    guest: Guest,
    devices: DevicePlan,
}

impl Plan {
    pub(super) fn run(self, start: Start) -> Result<Infallible, Error> {
        let devices = self.devices.build()?;
        let mut virtio: Vec<Box<dyn Device>> = vec![
            Box::new(devices.root_disk),
            Box::new(devices.scratch_disk),
            Box::new(devices.vsock),
            Box::new(Entropy),
            Box::new(Balloon),
        ];
        if let Some(fs) = devices.fs {
            virtio.push(Box::new(fs));
        }
        let kvm = kvm_ioctls::Kvm::new().context("open /dev/kvm")?;
        let vm = Vm::new(&kvm, &arch::ram_ranges(self.guest.memory_mib << 20))?;
        let ports = arch::create_platform(&vm)?;
        let slots: Vec<_> = (0..).map(arch::virtio_slot).take(virtio.len()).collect();
        let bus = Bus::new(&vm, virtio.into_iter().zip(slots.iter().copied()), ports)?;
        let vcpus = arch::prepare_boot(&kvm, &vm, self.guest, &slots)?;
        drop(kvm);

        let confined = start.confine(&Jail::for_machine(&devices.server, &[vcpu::KVM_RUN]))?;
        let bus = Arc::new(bus);
        for (index, vcpu) in vcpus.into_iter().enumerate() {
            let bus = bus.clone();
            fatal::spawn(&format!("vcpu{index}"), move || vcpu::run(vcpu, &bus))
                .context("start a vCPU's thread")?;
        }
        confined.wait()
    }
}
