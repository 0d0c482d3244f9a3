//! The ACPI tables, which tell the guest about its CPUs, its devices and how to power off.
//!
//! The root pointer (RSDP) leads to a list of tables (XSDT). That lists the MADT, for CPUs and
//! interrupt controllers, and the FADT, for power control. The FADT points to the DSDT, which
//! describes the devices in a bytecode called AML.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink, aml};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError, GuestMemoryMmap};

use super::ports::{RESET_VALUE, SLEEP_TYPE_OFF};
use super::{generation, layout};
use crate::backend::kvm::bus::Slot;

const OEM: [u8; 6] = *b"BELJAR";
const OEM_TABLE: [u8; 8] = *b"BELLJAR ";
const OEM_REVISION: u32 = 1;
const HEADER_BYTES: u32 = 36;
/// From this revision on, integers in the DSDT have 64 bits.
const DSDT_REVISION: u8 = 2;
const TABLE_ALIGNMENT: u64 = 64;

/// Boot architecture flags (ACPI 6.5, 5.2.9.3). The flag for a keyboard controller stays clear.
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// Writes the root pointer at `ACPI_ROOT`, and the tables after it.
pub fn write_tables(
    memory: &GuestMemoryMmap,
    cpus: u8,
    virtio: &[Slot],
) -> Result<(), GuestMemoryError> {
    let mut next = layout::ACPI_ROOT + TABLE_ALIGNMENT;
    let mut append_table = |table: &dyn Aml| {
        let address = next;
        let bytes = encode(table);
        next = (address + bytes.len() as u64).next_multiple_of(TABLE_ALIGNMENT);
        memory
            .write_slice(&bytes, GuestAddress(address))
            .map(|()| address)
    };
    let dsdt = append_table(&dsdt(virtio))?;
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, OEM_REVISION);
    xsdt.add_entry(append_table(&fadt(dsdt))?);
    xsdt.add_entry(append_table(&madt(cpus))?);
    let root = Rsdp::new(OEM, append_table(&xsdt)?);
    memory.write_slice(&encode(&root), GuestAddress(layout::ACPI_ROOT))
}

fn encode(table: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.to_aml_bytes(&mut bytes);
    bytes
}

/// Returns a FADT for "hardware-reduced" ACPI, whose only fixed hardware is a sleep register and a
/// reset register.
fn fadt(dsdt: u64) -> impl Aml {
    let port = |port: u16| {
        GAS::new(
            AddressSpace::SystemIo,
            8,
            0,
            AccessSize::ByteAccess,
            port.into(),
        )
    };
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, OEM_REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = RESET_VALUE;
    fadt.finalize()
}

/// Returns the table that lists each vCPU's local APIC, and the I/O APIC.
fn madt(cpus: u8) -> MADT {
    let local = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut madt = MADT::new(OEM, OEM_TABLE, OEM_REVISION, local);
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

/// Returns the table that describes the serial port, the virtio devices, the VM generation ID (see
/// [`generation`]) and the power-off state.
fn dsdt(virtio: &[Slot]) -> Sdt {
    let mut body = Vec::new();
    let ports = aml::IO::new(
        layout::SERIAL_PORT,
        layout::SERIAL_PORT,
        1,
        layout::SERIAL_PORTS,
    );
    // Linux chooses a driver by this ID: `PNP0501` is a 16550 serial port, and `LNRO0005` below is
    // a virtio-mmio device.
    let uart = aml::EISAName::new("PNP0501");
    describe_device(&mut body, "COM1", &uart, &ports, layout::SERIAL_IRQ);
    for (index, slot) in virtio.iter().enumerate() {
        let registers = aml::Memory32Fixed::new(true, slot.address, Slot::BYTES);
        let name = format!("VR{index:02}");
        describe_device(&mut body, &name, &"LNRO0005", &registers, slot.irq);
    }
    generation::describe(&mut body);
    let off = aml::Package::new(vec![&SLEEP_TYPE_OFF, &aml::ZERO]);
    aml::Name::new("_S5_".into(), &off).to_aml_bytes(&mut body);

    let mut dsdt = Sdt::new(
        *b"DSDT",
        HEADER_BYTES,
        DSDT_REVISION,
        OEM,
        OEM_TABLE,
        OEM_REVISION,
    );
    dsdt.append_slice(&body);
    dsdt
}

/// Writes the AML for a device with a hardware `id`, one range of `registers` and one interrupt.
fn describe_device(
    sink: &mut dyn AmlSink,
    name: &str,
    id: &dyn Aml,
    registers: &dyn Aml,
    irq: u32,
) {
    let interrupt = edge_interrupt(irq);
    let resources = aml::ResourceTemplate::new(vec![registers, &interrupt]);
    aml::Device::new(
        aml::Path::new(&format!("\\_SB_.{name}")),
        vec![
            &aml::Name::new("_HID".into(), id),
            &aml::Name::new("_UID".into(), &irq),
            &aml::Name::new("_CRS".into(), &resources),
        ],
    )
    .to_aml_bytes(sink);
}

/// Describes interrupt `irq`. Every interrupt is edge-triggered, because an irqfd pulses its line.
pub(super) fn edge_interrupt(irq: u32) -> aml::Interrupt {
    let consumer = true;
    let edge = true;
    let active_low = false;
    let shared = false;
    aml::Interrupt::new(consumer, edge, active_low, shared, irq)
}
