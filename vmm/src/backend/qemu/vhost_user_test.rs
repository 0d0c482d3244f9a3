use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::virtio::entropy::Entropy;
use crate::virtio::testing::*;

/// Where the made-up QEMU has the guest's memory mapped.
const BASE: u64 = 0x7000_0000_0000;

/// Plays QEMU, which maps the same memory on its own.
struct Front {
    session: Session,
    driver: Driver,
    kick: Notifier,
}

fn file(notifier: &Notifier) -> Option<File> {
    Some(rustix::io::dup(notifier).unwrap().into())
}

impl Front {
    fn new() -> Self {
        let ram = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        ram.set_len(MEMORY_BYTES).unwrap();
        let regions = [VhostUserMemoryRegion::new(0, MEMORY_BYTES, BASE, 0)];
        let memory = map(&regions, vec![ram.try_clone().unwrap()]).unwrap();
        let mut session = Session::new(Box::new(Entropy), 1);
        session.set_mem_table(&regions, vec![ram], None).unwrap();
        Self {
            session,
            driver: Driver::new(&memory, 0),
            kick: Notifier::new().unwrap(),
        }
    }

    fn place_queue(&mut self, used: u64) -> Result<()> {
        let (state, flags) = (self.driver.state, VhostUserVringAddrFlags::empty());
        let (descriptors, available) = (BASE + state.desc_table, BASE + state.avail_ring);
        self.session
            .set_vring_addr(0, flags, descriptors, used, available, 0)
    }

    fn start(&mut self, size: u16, base: u32) -> Result<()> {
        self.session.set_vring_num(0, size.into())?;
        self.session.set_vring_base(0, base)?;
        self.place_queue(BASE + self.driver.state.used_ring)?;
        self.session.set_vring_kick(0, file(&self.kick))?;
        self.session.set_vring_call(0, file(&self.driver.interrupt))
    }

    fn ask(&mut self, len: usize) -> usize {
        self.driver.offer(&[], &[len]);
        self.kick.notify().unwrap();
        self.driver.wait().len()
    }
}

#[test]
fn a_stopped_queue_is_left_alone_and_carries_on_from_its_base() {
    let mut front = Front::new();
    front.start(QUEUE_SIZE, 0).unwrap();
    assert_eq!(front.ask(8), 8);
    let base = front.session.get_vring_base(0).unwrap().num;
    assert_eq!(base, 1);

    front.driver.offer(&[], &[16]);
    front.kick.notify().unwrap();
    // Any message would wait for a device that was running.
    front.session.set_features(0).unwrap();
    assert_eq!(front.driver.take(), None);
    front.start(QUEUE_SIZE, base).unwrap();
    assert_eq!(front.driver.wait().len(), 16);
}

#[test]
fn a_running_queue_interrupts_through_a_new_event() {
    let mut front = Front::new();
    front.start(QUEUE_SIZE, 0).unwrap();
    assert_eq!(front.ask(8), 8);
    front.driver.interrupt = Notifier::new().unwrap();
    let call = file(&front.driver.interrupt);
    front.session.set_vring_call(0, call).unwrap();
    assert_eq!(front.ask(16), 16);
}

#[test]
fn bad_queues_are_refused() {
    let mut front = Front::new();
    for used in [0, BASE - 1, BASE + MEMORY_BYTES, u64::MAX] {
        assert!(front.place_queue(used).is_err(), "{used:#x}");
    }
    assert!(front.session.set_vring_num(1, 8).is_err());
    assert!(front.session.set_vring_num(0, 1 << 16).is_err());
    for size in [0, 3, 2 * MAX_QUEUE_SIZE] {
        assert!(Front::new().start(size, 0).is_err(), "{size}");
    }
}
