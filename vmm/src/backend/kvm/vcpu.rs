//! Runs the virtual CPUs, and handles their exits: the events for which KVM returns to this
//! process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::{VcpuExit, VcpuFd};
use tracing::{debug, info};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::bus::Bus;
use crate::error::{Context, Error};
use crate::fatal;
use crate::virtio::Fault;

/// `_IO(KVMIO, 0x80)`: the only KVM ioctl that the jail of a sandbox's VM allows.
pub const KVM_RUN: u64 = 0xae80;

#[derive(Debug, thiserror::Error)]
pub enum VcpuError {
    #[error("KVM cannot run the guest")]
    Run(#[source] io::Error),
    #[error(
        "KVM stopped the guest unexpectedly ({0}), as it does where nested virtualisation is \
         incomplete. To emulate instead, use the qemu back end"
    )]
    Unhandled(String),
    #[error(transparent)]
    Device(#[from] Fault),
}

/// The threads that run the vCPUs, one for each.
pub struct VcpuThreads {
    threads: Vec<JoinHandle<VcpuFd>>,
    stopping: Arc<AtomicBool>,
}

impl VcpuThreads {
    /// Starts a thread for each vCPU. The whole process exits when the guest powers off or resets,
    /// or when a vCPU fails.
    pub fn start(vcpus: Vec<VcpuFd>, bus: &Arc<Bus>) -> Result<Self, Error> {
        let stopping = Arc::new(AtomicBool::new(false));
        debug!(count = vcpus.len(), "starting the vCPUs");
        let mut threads = Vec::new();
        for (index, vcpu) in vcpus.into_iter().enumerate() {
            let bus = Arc::clone(bus);
            let stopping = Arc::clone(&stopping);
            let thread = fatal::spawn(&format!("vcpu{index}"), move || run(vcpu, &bus, &stopping));
            threads.push(thread.context("start a vCPU's thread")?);
        }
        Ok(Self { threads, stopping })
    }

    /// Stops each vCPU between two instructions, waits for the threads, and returns the vCPUs. To
    /// interrupt KVM, this installs an empty handler for `SIGRTMIN` and sends that signal.
    pub fn stop(self) -> io::Result<Vec<VcpuFd>> {
        extern "C" fn interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt)?;
        self.stopping.store(true, Ordering::SeqCst);

        let running = || self.threads.iter().filter(|thread| !thread.is_finished());
        // A signal that comes while a thread is outside KVM has no effect, so it is repeated.
        while running().next().is_some() {
            // This fails only for a thread that has just ended.
            running().for_each(|thread| _ = thread.kill(SIGRTMIN()));
            thread::sleep(Duration::from_micros(200));
        }

        let panicked = |_| io::Error::other("a vCPU's thread panicked");
        let threads = self.threads.into_iter();
        threads
            .map(|thread| thread.join().map_err(panicked))
            .collect()
    }
}

/// Runs one vCPU until a signal interrupts it while `stopping` is set. Exits the process when the
/// guest powers off or resets, because a guest boots only once.
fn run(mut vcpu: VcpuFd, bus: &Bus, stopping: &AtomicBool) -> Result<VcpuFd, VcpuError> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
            Ok(VcpuExit::IoIn(port, data)) => bus.lock_ports().read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if bus.lock_ports().write(port, data).is_break() {
                    break;
                }
            }
            // `Shutdown` is a triple fault, which is a PC's last resort for a reset.
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => break,
            Ok(exit) => return Err(VcpuError::Unhandled(format!("{exit:?}"))),
            // A signal arrived, or another vCPU has just woken this one.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                // KVM finishes the instruction that caused an exit only during the next `run`. So
                // this is the one place where the vCPU's state is complete and can be saved.
                if stopping.load(Ordering::SeqCst) {
                    return Ok(vcpu);
                }
            }
            Err(error) => return Err(VcpuError::Run(error.into())),
        }
    }
    info!("the guest powered off or reset");
    std::process::exit(0)
}
