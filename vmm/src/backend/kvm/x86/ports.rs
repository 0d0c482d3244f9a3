//! The guest's I/O ports: the serial console, and the registers for power-off and reset.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic
    )
)]

use std::io::{self, Write};
use std::ops::ControlFlow;

use tracing::debug;
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};

use super::layout::{RESET_PORT, SERIAL_PORT, SERIAL_PORTS, SLEEP_PORT};
use crate::notifier::Notifier;

/// The sleep type that the ACPI tables tell the guest to write to power off (state S5).
pub const SLEEP_TYPE_OFF: u8 = 5;
/// The value that the ACPI tables tell the guest to write to reset.
pub const RESET_VALUE: u8 = 1;
/// The sleep control register's type field and its enable bit (ACPI 6.5, 4.8.3.7).
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

/// The registers of a 16550 serial port. Registers 0 and 1 hold the baud rate divisor while
/// `DIVISOR_ACCESS` is set in `LINE_CONTROL`.
const DIVISOR_LOW: u8 = 0;
const DIVISOR_HIGH: u8 = 1;
const INTERRUPT_ENABLE: u8 = 1;
const LINE_CONTROL: u8 = 3;
const MODEM_CONTROL: u8 = 4;
const DIVISOR_ACCESS: u8 = 1 << 7;

/// A list of writes to the serial port, each a register and a value.
pub type SerialSettings = Vec<(u8, u8)>;

impl Trigger for Notifier {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.notify()
    }
}

/// The devices in the I/O port space.
pub struct Ports {
    serial: Serial<Notifier, NoEvents, Box<dyn Write + Send>>,
}

impl Ports {
    pub fn new(serial_irq: Notifier, console: Box<dyn Write + Send>) -> Self {
        Self {
            serial: Serial::new(serial_irq, console),
        }
    }

    /// Returns the writes that restore the serial port's settings. There is no data to save,
    /// because the port has no input and does not buffer its output.
    pub fn serial_settings(&self) -> SerialSettings {
        let state = self.serial.state();
        vec![
            (LINE_CONTROL, DIVISOR_ACCESS),
            (DIVISOR_LOW, state.baud_divisor_low),
            (DIVISOR_HIGH, state.baud_divisor_high),
            (LINE_CONTROL, 0),
            (INTERRUPT_ENABLE, state.interrupt_enable),
            (MODEM_CONTROL, state.modem_control),
            (LINE_CONTROL, state.line_control),
        ]
    }

    /// Repeats the writes from [`Ports::serial_settings`].
    pub fn restore_serial(&mut self, serial_settings: &SerialSettings) -> io::Result<()> {
        for &(register, value) in serial_settings {
            self.serial
                .write(register, value)
                .map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Handles a read by the guest. A port without a device reads as all ones.
    pub fn read(&mut self, port: u16, data: &mut [u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = self.serial.read(register),
            (None, [status]) if port == SLEEP_PORT => *status = 0,
            (_, data) => data.fill(0xff),
        }
    }

    /// Handles a write by the guest. Returns `Break` if the guest asks to power off or reset.
    pub fn write(&mut self, port: u16, data: &[u8]) -> ControlFlow<()> {
        match (port, data) {
            (SLEEP_PORT, [POWER_OFF]) | (RESET_PORT, [RESET_VALUE]) => {
                return ControlFlow::Break(());
            }
            (_, &[byte]) => {
                // Lost console output is no reason to stop a guest.
                if let Some(register) = serial_register(port)
                    && let Err(error) = self.serial.write(register, byte)
                {
                    debug!(%error, "cannot write to the console");
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Returns the serial port's register at `port`, if there is one.
fn serial_register(port: u16) -> Option<u8> {
    let register = u8::try_from(port.checked_sub(SERIAL_PORT)?).ok()?;
    (register < SERIAL_PORTS).then_some(register)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the power-off and reset writes stop the guest, and only the serial port prints.
    #[test]
    fn only_known_ports_have_effects() {
        let (console, writer) = io::pipe().unwrap();
        let mut ports = Ports::new(Notifier::new().unwrap(), Box::new(writer));
        let mut stops = Vec::new();
        for port in 0..=u16::MAX {
            for data in [&[][..], &[1], &[0x34], &[0x34, 1]] {
                ports.read(port, &mut data.to_vec());
                if ports.write(port, data).is_break() {
                    stops.push((port, data));
                }
            }
        }
        assert_eq!(stops, [(SLEEP_PORT, &[0x34][..]), (RESET_PORT, &[1])]);
        drop(ports);
        assert_eq!(io::read_to_string(console).unwrap(), "\x01\x34");
    }
}
