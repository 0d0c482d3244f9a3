//! The process that creates a template: a snapshot of a booted guest, from which later guests
//! resume. The process boots a guest until the guest agent first connects to the host (the "ready
//! point"), saves the guest, and exits.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::debug;

use super::{Files, SavedState};
use crate::backend::GuestConfig;
use crate::backend::kvm::board::{Board, VirtioDevices, open_kvm};
use crate::backend::kvm::vcpu::VcpuThreads;
use crate::backend::kvm::{arch, ram};
use crate::error::{Context, Error};
use crate::fatal;
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::{self, Access};
use crate::virtio::entropy::Entropy;
use crate::virtio::{Description, Device, Fault, Ring, fs, vsock};

/// The configuration of the process that creates a template.
#[derive(Serialize, Deserialize)]
pub struct TemplateProcess {
    pub(super) guest: GuestConfig,
    /// Whether the guest gets a file system device.
    pub(super) has_fs: bool,
    pub(super) ready_timeout: Duration,
    pub(super) output: Files,
}

impl TemplateProcess {
    /// Boots a guest with inert devices in a jail, writes its state and its RAM to `self.output` at
    /// the ready point, and exits the process with status 0. Returns only if the setup fails.
    ///
    /// The process exits with an error if the guest is not ready within `ready_timeout`. If the
    /// guest powers off first, the status is 0 but the files stay empty.
    pub(in crate::backend) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let (ready_sender, ready_receiver) = mpsc::sync_channel(1);
        let inert = |description| Box::new(InertDevice(description)) as Box<dyn Device>;
        let virtio = VirtioDevices {
            // Linux looks for no partitions on an empty disk.
            root_disk: inert(block::description(Access::ReadOnly, 0)),
            scratch_disk: inert(block::description(Access::ReadWrite, 0)),
            vsock: Box::new(ReadyDetector(ready_sender)),
            entropy: inert(Entropy.describe()),
            balloon: inert(Balloon.describe()),
            fs: self.has_fs.then(|| inert(fs::description())),
        };

        let memory = ram::new_saveable(&arch::ram_ranges(self.guest.memory_mib << 20));
        let memory = memory.context("map the guest's memory")?;
        let kvm = open_kvm()?;
        let mut board = Board::new(&kvm, memory, self.guest.cpus, virtio)?;
        let baseline = arch::Baseline::read(&kvm, &board.vcpus).context("read a new vCPU")?;
        drop(kvm);
        board.load_kernel(self.guest)?;
        board.bus.start_journal();

        let confined = setup.enter_jail(&Jail::for_template())?;
        let vm = board.vm;
        let bus = Arc::new(board.bus);
        let running = VcpuThreads::start(board.vcpus, &bus)?;

        let save = move || -> io::Result<Infallible> {
            let timed_out = |_| io::Error::other("the guest did not become ready");
            ready_receiver
                .recv_timeout(self.ready_timeout)
                .map_err(timed_out)?;
            debug!("the guest is ready, saving it");
            let vcpus = running.stop()?;
            let saved = SavedState {
                machine: arch::State::save(&vm, &vcpus, &bus.lock_ports(), baseline)?,
                devices: bus.journal(),
                extents: ram::save(&vm.memory, &self.output.memory.into())?,
            };
            let mut state_file: File = self.output.state.into();
            state_file.write_all(&serde_json::to_vec(&saved)?)?;
            std::process::exit(0)
        };
        fatal::spawn("template", save).context("start a thread")?;
        confined.wait_for_supervisor()
    }
}

/// A device that the driver can set up, but that leaves every request in its queue.
struct InertDevice(Description);

impl Device for InertDevice {
    fn describe(&self) -> Description {
        self.0.clone()
    }

    fn process(&mut self, _: &mut [Ring]) -> Result<(), Fault> {
        Ok(())
    }
}

/// An inert socket device that reports the guest's first packet, which is the guest agent
/// connecting to the host.
struct ReadyDetector(SyncSender<()>);

impl Device for ReadyDetector {
    fn describe(&self) -> Description {
        vsock::description()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        if let [_, from_guest, ..] = rings
            && from_guest.pop()?.is_some()
        {
            // The packet stays in the queue, for the real device of each guest that resumes.
            from_guest.unpop();
            // This fails only if the first packet was already reported.
            let _ = self.0.try_send(());
        }
        Ok(())
    }
}
