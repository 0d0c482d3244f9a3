use super::*;
use crate::virtio::entropy::Entropy;
use crate::virtio::testing::*;

const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const NEGOTIATED: u32 = ACKNOWLEDGE | DRIVER | FEATURES_OK;

/// An entropy device behind MMIO registers, and its driver.
struct Guest {
    mmio: Mmio,
    driver: Driver,
}

impl Guest {
    fn new() -> Self {
        let mut driver = Driver::new(&memory(), 0);
        let mmio = Mmio::new(Box::new(Entropy), driver.memory.clone()).unwrap();
        driver.interrupt = mmio.irq().clone();
        Self { mmio, driver }
    }

    fn read(&self, register: u32) -> u32 {
        let mut data = [0; 4];
        self.mmio.read(register.into(), &mut data);
        u32::from_le_bytes(data)
    }

    fn write(&mut self, register: u32, value: u32) {
        self.mmio
            .write(register.into(), &value.to_le_bytes())
            .unwrap();
    }

    /// Accepts `features`, and sets the status up to `FEATURES_OK`.
    fn negotiate(&mut self, features: u64) {
        self.write(reg::VIRTIO_MMIO_STATUS, ACKNOWLEDGE);
        self.write(reg::VIRTIO_MMIO_STATUS, ACKNOWLEDGE | DRIVER);
        for index in 0..2 {
            self.write(reg::VIRTIO_MMIO_DRIVER_FEATURES_SEL, index);
            self.write(reg::VIRTIO_MMIO_DRIVER_FEATURES, get_half(features, index));
        }
        self.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED);
    }

    fn set_up_queue(&mut self) {
        let state = self.driver.state;
        self.write(reg::VIRTIO_MMIO_QUEUE_NUM, state.size.into());
        self.write(
            reg::VIRTIO_MMIO_QUEUE_DESC_LOW,
            get_half(state.desc_table, 0),
        );
        self.write(
            reg::VIRTIO_MMIO_QUEUE_AVAIL_LOW,
            get_half(state.avail_ring, 0),
        );
        self.write(
            reg::VIRTIO_MMIO_QUEUE_USED_LOW,
            get_half(state.used_ring, 0),
        );
        self.write(reg::VIRTIO_MMIO_QUEUE_READY, 1);
    }

    fn start(&mut self) {
        self.negotiate(VERSION_1);
        self.set_up_queue();
        self.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED | DRIVER_OK);
    }

    fn request_entropy(&mut self, len: usize) -> Vec<u8> {
        self.driver.offer(&[], &[len]);
        self.write(reg::VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        self.driver.wait()
    }
}

/// A driver finds the device starts it and is interrupted.
#[test]
fn probe_start_and_interrupt() {
    let mut guest = Guest::new();
    let identity = [0, 4, 8].map(|register| guest.read(register));
    assert_eq!(identity, [0x7472_6976, 2, 4]);
    guest.start();
    assert_eq!(guest.request_entropy(32).len(), 32);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 1);
    guest.write(reg::VIRTIO_MMIO_INTERRUPT_ACK, 1);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

/// Queue and feature registers are frozen once the device runs.
#[test]
fn registers_frozen_while_running() {
    let mut guest = Guest::new();
    guest.start();
    let before = guest.mmio.registers.clone();
    for register in [0x20, 0x38, 0x44, 0x80, 0x84, 0x90, 0x94, 0xa0, 0xa4] {
        guest.write(register, 16);
    }
    guest.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED);
    assert_eq!(guest.mmio.registers, before);
    assert_eq!(guest.request_entropy(8).len(), 8);
}

/// A legacy driver or a feature that was not offered is refused.
#[test]
fn bad_features_are_refused() {
    for features in [0, VERSION_1 | 1 << 34] {
        let mut guest = Guest::new();
        guest.negotiate(features);
        guest.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED | DRIVER_OK);
        assert_eq!(guest.read(reg::VIRTIO_MMIO_STATUS), ACKNOWLEDGE | DRIVER);
    }
}

/// A queue outside memory is a fault at activation.
#[test]
fn queue_outside_memory_is_a_fault() {
    let mut guest = Guest::new();
    guest.negotiate(VERSION_1);
    guest.set_up_queue();
    guest.write(reg::VIRTIO_MMIO_QUEUE_USED_HIGH, 1);
    let status = (NEGOTIATED | DRIVER_OK).to_le_bytes();
    assert!(
        guest
            .mmio
            .write(reg::VIRTIO_MMIO_STATUS.into(), &status)
            .is_err()
    );
}

/// After a reset the device starts again on another queue.
#[test]
fn restart_after_reset() {
    let mut guest = Guest::new();
    guest.start();
    guest.request_entropy(8);
    guest.write(reg::VIRTIO_MMIO_STATUS, 0);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_QUEUE_READY), 0);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 0);
    guest.driver = Driver::new(&guest.driver.memory, 1);
    guest.driver.interrupt = guest.mmio.irq().clone();
    guest.start();
    assert_eq!(guest.request_entropy(16).len(), 16);
}

/// Accesses of any width at any offset do no harm.
#[test]
fn arbitrary_accesses_are_harmless() {
    let mut guest = Guest::new();
    guest.start();
    let mut random = fastrand::Rng::with_seed(2);
    for offset in (0..0x110).chain([u64::MAX]) {
        for width in [0, 1, 2, 4, 8] {
            let mut data = vec![0; width];
            guest.mmio.read(offset, &mut data);
            random.fill(&mut data);
            guest.mmio.write(offset, &data).unwrap();
        }
    }
    assert_eq!(guest.request_entropy(8).len(), 8);
}
