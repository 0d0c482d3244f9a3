use super::*;
use crate::virtio::entropy::Entropy;
use crate::virtio::testing::*;

const MODERN: u64 = 1 << VIRTIO_F_VERSION_1;
const NEGOTIATED: u32 = ACKNOWLEDGE | DRIVER | FEATURES_OK;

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

    fn negotiate(&mut self, features: u64) {
        self.write(reg::VIRTIO_MMIO_STATUS, ACKNOWLEDGE);
        self.write(reg::VIRTIO_MMIO_STATUS, ACKNOWLEDGE | DRIVER);
        for index in 0..2 {
            self.write(reg::VIRTIO_MMIO_DRIVER_FEATURES_SEL, index);
            self.write(reg::VIRTIO_MMIO_DRIVER_FEATURES, half(features, index));
        }
        self.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED);
    }

    fn set_up_queue(&mut self) {
        let state = self.driver.state;
        self.write(reg::VIRTIO_MMIO_QUEUE_NUM, state.size.into());
        self.write(reg::VIRTIO_MMIO_QUEUE_DESC_LOW, half(state.desc_table, 0));
        self.write(reg::VIRTIO_MMIO_QUEUE_AVAIL_LOW, half(state.avail_ring, 0));
        self.write(reg::VIRTIO_MMIO_QUEUE_USED_LOW, half(state.used_ring, 0));
        self.write(reg::VIRTIO_MMIO_QUEUE_READY, 1);
    }

    fn start(&mut self) {
        self.negotiate(MODERN);
        self.set_up_queue();
        self.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED | DRIVER_OK);
    }

    fn ask(&mut self, len: usize) -> Vec<u8> {
        self.driver.offer(&[], &[len]);
        self.write(reg::VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        self.driver.wait()
    }
}

#[test]
fn a_driver_finds_the_device_starts_it_and_is_interrupted() {
    let mut guest = Guest::new();
    let identity = [0, 4, 8].map(|register| guest.read(register));
    assert_eq!(identity, [0x7472_6976, 2, 4]);
    guest.start();
    assert_eq!(guest.ask(32).len(), 32);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 1);
    guest.write(reg::VIRTIO_MMIO_INTERRUPT_ACK, 1);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

#[test]
fn queue_and_feature_registers_are_frozen_once_the_device_runs() {
    let mut guest = Guest::new();
    guest.start();
    let before = guest.mmio.registers.clone();
    for register in [0x20, 0x38, 0x44, 0x80, 0x84, 0x90, 0x94, 0xa0, 0xa4] {
        guest.write(register, 16);
    }
    guest.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED);
    assert_eq!(guest.mmio.registers, before);
    assert_eq!(guest.ask(8).len(), 8);
}

#[test]
fn a_legacy_driver_or_a_feature_that_was_not_offered_is_refused() {
    for features in [0, MODERN | 1 << 34] {
        let mut guest = Guest::new();
        guest.negotiate(features);
        guest.write(reg::VIRTIO_MMIO_STATUS, NEGOTIATED | DRIVER_OK);
        assert_eq!(guest.read(reg::VIRTIO_MMIO_STATUS), ACKNOWLEDGE | DRIVER);
    }
}

#[test]
fn a_queue_outside_memory_is_a_fault_at_activation() {
    let mut guest = Guest::new();
    guest.negotiate(MODERN);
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

#[test]
fn after_a_reset_the_device_starts_again_on_another_queue() {
    let mut guest = Guest::new();
    guest.start();
    guest.ask(8);
    guest.write(reg::VIRTIO_MMIO_STATUS, 0);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_QUEUE_READY), 0);
    assert_eq!(guest.read(reg::VIRTIO_MMIO_INTERRUPT_STATUS), 0);
    guest.driver = Driver::new(&guest.driver.memory, 1);
    guest.driver.interrupt = guest.mmio.irq().clone();
    guest.start();
    assert_eq!(guest.ask(16).len(), 16);
}

#[test]
fn accesses_of_any_width_at_any_offset_do_no_harm() {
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
    assert_eq!(guest.ask(8).len(), 8);
}
