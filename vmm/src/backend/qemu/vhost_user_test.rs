use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::virtio::entropy::Entropy;
use crate::virtio::testing::*;

/// The address at which the fake QEMU claims to have mapped the guest's memory.
const BASE: u64 = 0x7000_0000_0000;

/// Acts as QEMU for an entropy device, with its own mapping of the guest's memory.
struct FakeQemu {
    session: Session,
    driver: Driver,
    kick: Notifier,
}

fn file(notifier: &Notifier) -> Option<File> {
    Some(rustix::io::dup(notifier).unwrap().into())
}

impl FakeQemu {
    fn new() -> Self {
        let ram = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        ram.set_len(MEMORY_BYTES).unwrap();
        let regions = [VhostUserMemoryRegion::new(0, MEMORY_BYTES, BASE, 0)];
        let memory = map_memory(&regions, vec![ram.try_clone().unwrap()]).unwrap();
        let mut session = Session::new(Box::new(Entropy), 1);
        session.set_mem_table(&regions, vec![ram], None).unwrap();
        Self {
            session,
            driver: Driver::new(&memory, 0),
            kick: Notifier::new().unwrap(),
        }
    }

    /// Sends the queue's addresses, with `used` as the address of the used ring.
    fn place_queue(&mut self, used: u64) -> Result<()> {
        let state = self.driver.state;
        let flags = VhostUserVringAddrFlags::empty();
        let descriptors = BASE + state.desc_table;
        let available = BASE + state.avail_ring;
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

    fn request_entropy(&mut self, len: usize) -> usize {
        self.driver.offer(&[], &[len]);
        self.kick.notify().unwrap();
        self.driver.wait().len()
    }
}

/// A stopped queue is not processed, and continues from its base when it is started again.
#[test]
fn stopped_queue_resumes_from_base() {
    let mut qemu = FakeQemu::new();
    qemu.start(QUEUE_SIZE, 0).unwrap();
    assert_eq!(qemu.request_entropy(8), 8);
    let base = qemu.session.get_vring_base(0).unwrap().num;
    assert_eq!(base, 1);

    qemu.driver.offer(&[], &[16]);
    qemu.kick.notify().unwrap();
    // Any message would wait for a device that was running.
    qemu.session.set_features(0).unwrap();
    assert_eq!(qemu.driver.take(), None);
    qemu.start(QUEUE_SIZE, base).unwrap();
    assert_eq!(qemu.driver.wait().len(), 16);
}

/// A running queue interrupts the guest through its new eventfd.
#[test]
fn call_eventfd_can_be_replaced() {
    let mut qemu = FakeQemu::new();
    qemu.start(QUEUE_SIZE, 0).unwrap();
    assert_eq!(qemu.request_entropy(8), 8);
    qemu.driver.interrupt = Notifier::new().unwrap();
    let call = file(&qemu.driver.interrupt);
    qemu.session.set_vring_call(0, call).unwrap();
    assert_eq!(qemu.request_entropy(16), 16);
}

#[test]
fn bad_queues_are_refused() {
    let mut qemu = FakeQemu::new();
    for used in [0, BASE - 1, BASE + MEMORY_BYTES, u64::MAX] {
        assert!(qemu.place_queue(used).is_err(), "{used:#x}");
    }
    assert!(qemu.session.set_vring_num(1, 8).is_err());
    assert!(qemu.session.set_vring_num(0, 1 << 16).is_err());
    for size in [0, 3, 2 * MAX_QUEUE_SIZE] {
        assert!(FakeQemu::new().start(size, 0).is_err(), "{size}");
    }
}
