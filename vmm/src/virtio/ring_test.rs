use std::io::{Read, Write};

use virtio_queue::desc::split::Descriptor;

use super::*;
use crate::virtio::Device;
use crate::virtio::balloon::Balloon;
use crate::virtio::block::{Access, Block};
use crate::virtio::entropy::Entropy;
use crate::virtio::fs::Fs;
use crate::virtio::testing::*;
use crate::virtio::vsock::Vsock;

const BUFFER: u64 = 0x10_0000;
const TABLE: u64 = 0x20_0000;

/// A device sees no descriptor boundaries.
#[test]
fn descriptor_boundaries_are_hidden() {
    let ([mut driver], [mut ring]) = Driver::with_rings();
    driver.offer(&[b"he", b"", b"llo"], &[1, 0, 3, 9]);
    let mut chain = ring.pop().unwrap().unwrap();
    let mut text = String::new();
    chain.reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "hello");
    chain.writer.write_all(b"world").unwrap();
    ring.complete(chain.head, 5).unwrap();
    assert_eq!(driver.take().unwrap(), b"world");
    assert!(ring.pop().unwrap().is_none());
}

#[test]
fn an_indirect_table_is_followed() {
    let ([mut driver], [mut ring]) = Driver::with_rings();
    driver.set_descriptor(TABLE, 0, Descriptor::new(BUFFER, 3, NEXT, 1));
    driver.set_descriptor(TABLE, 1, Descriptor::new(BUFFER, 5, WRITE, 0));
    driver.offer_ranges(&[(TABLE, 32, INDIRECT)]);
    let chain = ring.pop().unwrap().unwrap();
    assert_eq!((chain.reader.remaining(), chain.writer.remaining()), (3, 5));
}

#[test]
fn a_malformed_ring_is_a_fault() {
    type Corrupt = fn(&mut Driver);
    let cases: [(&str, Corrupt); 11] = [
        ("outside", |driver| {
            driver.offer_ranges(&[(MEMORY_BYTES, 1, 0)])
        }),
        ("outside", |driver| {
            driver.offer_ranges(&[(MEMORY_BYTES - 1, 2, WRITE)])
        }),
        ("outside", |driver| driver.offer_ranges(&[(u64::MAX, 2, 0)])),
        ("follows", |driver| {
            driver.offer_ranges(&[(BUFFER, 1, WRITE), (BUFFER, 1, 0)])
        }),
        ("not terminated", |driver| driver.publish(QUEUE_SIZE)),
        ("not terminated", |driver| {
            driver.set_descriptor(0, 0, Descriptor::new(BUFFER, 1, NEXT, 0));
            driver.publish(0);
        }),
        ("not terminated", |driver| {
            driver.set_descriptor(0, 0, Descriptor::new(BUFFER, 1, NEXT, QUEUE_SIZE));
            driver.publish(0);
        }),
        ("not terminated", |driver| {
            driver.offer_ranges(&[(TABLE, 17, INDIRECT)])
        }),
        ("not terminated", |driver| {
            driver.set_descriptor(TABLE, 0, Descriptor::new(TABLE, 16, INDIRECT, 0));
            driver.offer_ranges(&[(TABLE, 16, INDIRECT)]);
        }),
        ("not terminated", |driver| {
            for index in 0..2000 {
                driver.set_descriptor(TABLE, index, Descriptor::new(BUFFER, 0, NEXT, index + 1));
            }
            driver.offer_ranges(&[(TABLE, 2001 * 16, INDIRECT)]);
        }),
        ("corrupted", |driver| {
            (0..=QUEUE_SIZE).for_each(|_| driver.publish(0))
        }),
    ];
    for (index, (expected, corrupt)) in cases.into_iter().enumerate() {
        let ([mut driver], [mut ring]) = Driver::with_rings();
        corrupt(&mut driver);
        let fault = ring.pop().err().map(|fault| fault.to_string());
        assert!(
            fault.as_ref().is_some_and(|text| text.contains(expected)),
            "case {index}: {fault:?}"
        );
    }
}

/// A queue with an invalid size or alignment, or outside guest memory, is refused.
#[test]
fn invalid_queue_is_refused() {
    let changes: [fn(&mut QueueState); 6] = [
        |queue| queue.size = 0,
        |queue| queue.size = 3,
        |queue| queue.size = 2 * QUEUE_SIZE,
        |queue| queue.desc_table = 8,
        |queue| queue.used_ring = MEMORY_BYTES - 8,
        |queue| queue.avail_ring = u64::MAX - 1,
    ];
    for change in changes {
        let mut driver = Driver::new(&memory(), 0);
        change(&mut driver.state);
        let ring = Ring::new(driver.state, driver.memory, Arc::new(driver.interrupt));
        assert!(ring.is_err(), "{:?}", driver.state);
    }
}

/// The guest is interrupted only at the index that it asked for.
#[test]
fn interrupt_at_event_index() {
    let mut driver = Driver::new(&memory(), 0);
    driver.state.event_idx_enabled = true;
    let mut ring = driver.ring();
    let used_event = driver.state.avail_ring + 4 + 2 * u64::from(QUEUE_SIZE);
    driver.poke(used_event, &1u16.to_le_bytes());
    for expected in [false, true, false] {
        driver.offer(&[b"x"], &[]);
        let head = ring.pop().unwrap().unwrap().head;
        ring.complete(head, 0).unwrap();
        ring.notify_guest().unwrap();
        assert_eq!(is_readable(&driver.interrupt, 0), expected);
        driver.interrupt.clear().unwrap();
    }
}

/// A ring that is created from saved state continues where the old one stopped.
#[test]
fn resume_from_saved_state() {
    let ([mut driver], mut rings) = Driver::with_rings();
    driver.offer(&[], &[4]);
    Entropy.process(&mut rings).unwrap();
    driver.offer(&[], &[8]);
    driver.state = rings[0].state();
    Entropy.process(&mut [driver.ring()]).unwrap();
    let lengths = [(); 3].map(|()| driver.take().map(|data| data.len()));
    assert_eq!(lengths, [Some(4), Some(8), None]);
}

/// Random chains make no device panic or write outside its buffers.
#[test]
fn random_chains_are_harmless() {
    const CANARY: u64 = BUFFER + 0x3000;
    let (_supervisor, events) = Supervisor::new();
    let disk = tempfile::tempfile().unwrap();
    disk.set_len(4096).unwrap();
    let mut devices: [Box<dyn Device>; 5] = [
        Box::new(
            Block::new(
                disk.try_clone().unwrap(),
                "d",
                Access::ReadWrite,
                events.clone(),
            )
            .unwrap(),
        ),
        Box::new(Vsock::new(events, None).unwrap()),
        Box::new(
            Fs::new(Arc::new(|request, reply| {
                io::copy(request, reply).map(drop)
            }))
            .unwrap(),
        ),
        Box::new(Entropy),
        Box::new(Balloon),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut completed = 0;
    let mut faults = 0;
    for round in 0..500 {
        let (mut drivers, mut rings) = Driver::with_rings::<3>();
        let mostly_zero = |_| random.u8(..16).saturating_sub(11);
        drivers[0].poke(BUFFER, &(0..0x200).map(mostly_zero).collect::<Vec<_>>());
        drivers[0].poke(CANARY, b"canary");
        for driver in &mut drivers {
            let mut chain: Vec<_> = (0..random.u8(1..5))
                .map(|_| {
                    let len = random.choice([0, 1, 16, 44, 512, 0x2000]).unwrap();
                    (BUFFER + random.u64(..0x100), len, WRITE * random.u16(..2))
                })
                .collect();
            chain.sort_by_key(|(.., flags)| *flags);
            driver.offer_ranges(&chain);
        }
        let device = &mut devices[round % devices.len()];
        let processed = device.process(&mut rings);
        faults += usize::from(processed.and(device.drain(&mut rings)).is_err());
        completed += drivers.iter_mut().filter_map(Driver::take).count();
        assert_eq!(drivers[0].peek(CANARY, 6), b"canary");
    }
    assert!(completed > 100 && faults > 10, "{completed}, {faults}");
    assert_eq!(disk.metadata().unwrap().len(), 4096);
}
