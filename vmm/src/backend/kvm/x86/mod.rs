//! The code that is specific to x86-64. The guest sees a PC without a BIOS, PCI or legacy timers,
//! described by ACPI.

mod acpi;
mod boot;
mod cpu;
mod cpuid;
mod generation;
mod layout;
mod ports;
mod state;

use std::io;

use kvm_ioctls::VcpuFd;

pub use self::cpu::create_cpus;
pub use self::cpuid::cpu_can_virtualise;
pub use self::layout::{ram_ranges, virtio_slot};
pub use self::ports::Ports;
pub use self::state::{Baseline, State};
use super::bus::Slot;
use super::vm::Vm;
use crate::backend::GuestConfig;
use crate::error::{Context, Error};
use crate::notifier::Notifier;

/// Creates the interrupt controllers, and writes a new VM generation ID. Returns the devices in the
/// I/O port space, whose serial console writes to this process's stdout.
pub fn create_platform(vm: &Vm) -> Result<Ports, Error> {
    vm.fd
        .set_tss_address(layout::KVM_TSS)
        .context("place KVM's task state segment")?;
    vm.fd
        .create_irq_chip()
        .context("create the interrupt controllers")?;
    generation::write_new_id(&vm.memory).context("set the VM generation ID")?;
    let serial_irq = Notifier::new().context("create the serial port")?;
    vm.connect_interrupt(&serial_irq, layout::SERIAL_IRQ)?;
    Ok(Ports::new(serial_irq, Box::new(io::stdout())))
}

/// Writes the ACPI tables, loads the kernel and the initramfs, and sets the first vCPU to start at
/// the kernel's entry point.
pub fn prepare_boot(
    vm: &Vm,
    vcpus: &[VcpuFd],
    guest: GuestConfig,
    virtio: &[Slot],
) -> Result<(), Error> {
    let cpus = u8::try_from(vcpus.len()).map_err(|_| Error::Cpus(guest.cpus))?;
    let first = vcpus.first().ok_or(Error::Cpus(guest.cpus))?;
    acpi::write_tables(&vm.memory, cpus, virtio).context("write the ACPI tables")?;
    let entry = boot::load(&vm.memory, guest.kernel.into(), guest.initramfs.into())?;
    cpu::set_boot_registers(first, entry).context("set the first vCPU's registers")
}
