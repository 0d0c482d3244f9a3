//! The machine that boots a guest to its ready point, saves it, and ends.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Files, Saved};
use crate::backend::GuestConfig;
use crate::backend::kvm::board::{Board, Virtio, open_kvm};
use crate::backend::kvm::vcpu::Running;
use crate::backend::kvm::{arch, ram};
use crate::error::{Context, Error};
use crate::fatal;
use crate::jail::Jail;
use crate::process::child::Setup;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::{self, Access};
use crate::virtio::entropy::Entropy;
use crate::virtio::{Description, Device, Fault, Ring, fs, vsock};

#[derive(Serialize, Deserialize)]
pub struct TemplateProcess {
    pub(super) guest: GuestConfig,
    pub(super) has_fs: bool,
    pub(super) patience: Duration,
    pub(super) output: Files,
}

impl TemplateProcess {
    pub(in crate::backend) fn run(self, setup: Setup) -> Result<Infallible, Error> {
        let (ready, is_ready) = mpsc::sync_channel(1);
        let mute = |description| Box::new(Mute(description)) as Box<dyn Device>;
        let virtio = Virtio {
            // Linux looks for no partitions on an empty disk.
            root_disk: mute(block::description(Access::ReadOnly, 0)),
            scratch_disk: mute(block::description(Access::ReadWrite, 0)),
            vsock: Box::new(Tripwire(ready)),
            entropy: mute(Entropy.describe()),
            balloon: mute(Balloon.describe()),
            fs: self.has_fs.then(|| mute(fs::description())),
        };
        let memory = ram::to_save(&arch::ram_ranges(self.guest.memory_mib << 20));
        let memory = memory.context("map the guest's memory")?;
        let kvm = open_kvm()?;
        let mut board = Board::new(&kvm, memory, self.guest.cpus, virtio)?;
        let baseline = arch::Baseline::take(&kvm, &board.vcpus).context("read a new vCPU")?;
        drop(kvm);
        board.load(self.guest)?;
        board.bus.start_journal();

        let confined = setup.enter_jail(&Jail::for_template())?;
        let (vm, bus) = (board.vm, Arc::new(board.bus));
        let running = Running::start(board.vcpus, &bus)?;
        let save = move || -> io::Result<Infallible> {
            let late = |_| io::Error::other("the guest did not become ready");
            is_ready.recv_timeout(self.patience).map_err(late)?;
            let vcpus = running.stop()?;
            let saved = Saved {
                machine: arch::State::save(&vm, &vcpus, &bus.ports(), baseline)?,
                devices: bus.journal(),
                extents: ram::save(&vm.memory, &self.output.memory.into())?,
            };
            (self.output.state.into::<File>()).write_all(&serde_json::to_vec(&saved)?)?;
            std::process::exit(0)
        };
        fatal::spawn("template", save).context("start a thread")?;
        confined.wait_for_supervisor()
    }
}

/// Looks like a device, and leaves every request where it is.
struct Mute(Description);

impl Device for Mute {
    fn describe(&self) -> Description {
        self.0.clone()
    }

    fn process(&mut self, _: &mut [Ring]) -> Result<(), Fault> {
        Ok(())
    }
}

/// A mute socket device, which reports the guest's first packet: the agent calling the host.
struct Tripwire(SyncSender<()>);

impl Device for Tripwire {
    fn describe(&self) -> Description {
        vsock::description()
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        if let [_, from_guest, ..] = rings
            && from_guest.pop()?.is_some()
        {
            from_guest.unpop();
            // Once is enough.
            let _ = self.0.try_send(());
        }
        Ok(())
    }
}
