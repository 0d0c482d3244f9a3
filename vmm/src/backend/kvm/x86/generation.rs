//! The VM generation ID (VMGenID): an identifier that is new for each run of a guest, so that
//! guests which resume from one snapshot get different random numbers. The guest's kernel mixes the
//! ID into its random pool at boot, and again whenever the ID changes and `GENERATION_IRQ` is
//! raised.

use std::io;

use acpi_tables::{Aml, AmlSink, aml};
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout::{GENERATION_ID, GENERATION_IRQ};

/// The notification value by which the device says that the identifier has changed.
const CHANGED: u8 = 0x80;

/// Writes a new random identifier to the guest's memory.
pub fn write_new_id(memory: &GuestMemoryMmap) -> io::Result<()> {
    let mut id = [0; 16];
    retry_on_intr(|| getrandom(&mut id, GetRandomFlags::empty()))?;
    memory
        .write_slice(&id, GuestAddress(GENERATION_ID))
        .map_err(io::Error::other)
}

/// Writes the ACPI description of the device, and of the generic event device that notifies it.
pub fn describe(sink: &mut dyn AmlSink) {
    let address = aml::Package::new(vec![&GENERATION_ID, &aml::ZERO]);
    aml::Device::new(
        "\\_SB_.VGEN".into(),
        vec![
            &aml::Name::new("_HID".into(), &"VMGENCTR"),
            &aml::Name::new("_CID".into(), &"VM_Gen_Counter"),
            &aml::Name::new("ADDR".into(), &address),
        ],
    )
    .to_aml_bytes(sink);

    let interrupt = super::acpi::edge_interrupt(GENERATION_IRQ);
    let device = aml::Path::new("\\_SB_.VGEN");
    aml::Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &aml::Name::new("_HID".into(), &"ACPI0013"),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&interrupt])),
            &aml::Method::new(
                "_EVT".into(),
                1,
                true,
                vec![&aml::Notify::new(&device, &CHANGED)],
            ),
        ],
    )
    .to_aml_bytes(sink);
}
