//! Runs one virtual CPU, and handles what makes it leave the guest.

use std::convert::Infallible;
use std::io;

use kvm_ioctls::{VcpuExit, VcpuFd};

use super::bus::Bus;
use crate::virtio::Fault;

/// `_IO(KVMIO, 0x80)`: the only KVM request that the jail allows.
pub const KVM_RUN: u64 = 0xae80;

#[derive(Debug, thiserror::Error)]
pub enum VcpuError {
    #[error("KVM cannot run the guest")]
    Run(#[source] io::Error),
    #[error(
        "KVM gave up on the guest ({0}), as it does where nested virtualisation is incomplete. \
         To emulate instead, pass --vmm qemu"
    )]
    Unhandled(String),
    #[error(transparent)]
    Device(#[from] Fault),
}

/// Ends the process when the guest powers off or resets: a machine boots only once.
pub fn run(mut vcpu: VcpuFd, bus: &Bus) -> Result<Infallible, VcpuError> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
            Ok(VcpuExit::IoIn(port, data)) => bus.ports().read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if bus.ports().write(port, data).is_break() {
                    break;
                }
            }
            // The first is a triple fault, which is how a PC resets when all else fails.
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => break,
            Ok(exit) => return Err(VcpuError::Unhandled(format!("{exit:?}"))),
            // A signal came, or this CPU has just been woken by another.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(error) => return Err(VcpuError::Run(error.into())),
        }
    }
    std::process::exit(0)
}
