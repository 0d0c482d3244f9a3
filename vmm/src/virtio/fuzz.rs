//! Fuzzing harnesses for the MMIO transport with its queues, and for the block device.

#![allow(clippy::unwrap_used, clippy::indexing_slicing, clippy::panic)]

use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_mmio as reg;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::block::{Access, Block};
use super::mmio::Mmio;
use super::testing::{Driver, INDIRECT, Supervisor};
use super::{Description, Device, Fault, Ring};

const REGION_BYTES: u16 = 0x4000;
/// The start of each region of guest memory: two that are adjacent, and one after a gap.
const REGIONS: [u64; 3] = [0, 0x4000, 0xc000];
const SECTORS: usize = 16;

/// A device that reads and fills a few requests. A real device would continue for as long as the
/// guest adds requests.
struct ConsumingDevice;

impl Device for ConsumingDevice {
    fn describe(&self) -> Description {
        Description {
            name: "drain",
            id: 0,
            features: 0,
            queue_sizes: &[16, 16],
            config: vec![1; 5],
        }
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        let process_one = |ring: &mut Ring| -> Result<(), Fault> {
            let Some(mut chain) = ring.pop()? else {
                return Ok(());
            };
            let offered = chain.reader.remaining().min(0x8000);
            let read = io::copy(&mut chain.reader.take(0x8000), &mut io::sink());
            assert_eq!(read.unwrap(), offered as u64);
            let len = chain.writer.remaining().min(0x800);
            let mut front = chain.writer.split_front(len).unwrap();
            io::copy(&mut io::repeat(1).take(len as u64), &mut front).unwrap();
            chain.writer.release_pages().unwrap();
            ring.complete(chain.head, len)?;
            ring.notify_guest()
        };
        for ring in rings {
            // Faults are expected here. Returning one would exit the fuzzer's process.
            let _ = (0..8).try_for_each(|_| process_one(ring));
        }
        Ok(())
    }
}

/// Returns a number that is usually at most `max`, and sometimes near `u64::MAX` or arbitrary.
pub(super) fn mostly_small(input: &mut Unstructured<'_>, max: u64) -> Result<u64> {
    match input.int_in_range(0..=15)? {
        15 => input.arbitrary(),
        14 => Ok(u64::MAX - input.int_in_range(0..=max)?),
        _ => input.int_in_range(0..=max),
    }
}

#[expect(clippy::cast_possible_truncation, reason = "takes the low half")]
pub(super) fn mostly_small_u32(input: &mut Unstructured<'_>, max: u32) -> Result<u32> {
    Ok(mostly_small(input, max.into())? as u32)
}

/// Acts as a driver that writes arbitrary descriptors and ring indexes, and makes arbitrary
/// register accesses between the steps of a valid setup.
pub fn mmio(input: &mut Unstructured<'_>) -> Result<()> {
    const RINGS: [(u32, u32); 3] = [
        (reg::VIRTIO_MMIO_QUEUE_DESC_LOW, 0),
        (reg::VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x200),
        (reg::VIRTIO_MMIO_QUEUE_USED_LOW, 0x300),
    ];
    let ranges = REGIONS.map(|start| (GuestAddress(start), REGION_BYTES.into()));
    let memory = Arc::new(GuestMemoryMmap::from_ranges(&ranges).unwrap());
    for index in 0..input.int_in_range(0..=32)? {
        let address = mostly_small(input, 0xffff)?;
        let len = mostly_small_u32(input, 0x1fff)?;
        let flags = input.int_in_range(0..=7)?;
        let next = input.int_in_range(0..=17)?;
        // An indirect descriptor usually points to the upper half of this table.
        let descriptor = if flags & INDIRECT != 0 && input.ratio(3, 4)? {
            Descriptor::new(0x100, len & 0xf0, flags, next)
        } else {
            Descriptor::new(address, len, flags, next)
        };
        memory
            .write_obj(descriptor, GuestAddress(index * 16))
            .unwrap();
    }

    // Fill the available ring, its flags and its index included.
    for slot in 0..20 {
        let value: u16 = input.int_in_range(0..=17)?;
        memory
            .write_obj(value, GuestAddress(0x200 + 2 * slot))
            .unwrap();
    }

    let mut valid_sequence = vec![
        (reg::VIRTIO_MMIO_STATUS, 1),
        (reg::VIRTIO_MMIO_STATUS, 3),
        (
            reg::VIRTIO_MMIO_DRIVER_FEATURES,
            input.int_in_range(0..=3)? << 28,
        ),
        (reg::VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1),
        (reg::VIRTIO_MMIO_DRIVER_FEATURES, 1),
        (reg::VIRTIO_MMIO_STATUS, 11),
    ];
    valid_sequence.extend(RINGS);
    valid_sequence.extend([
        (reg::VIRTIO_MMIO_QUEUE_READY, 1),
        (reg::VIRTIO_MMIO_STATUS, 15),
    ]);
    let mut mmio = Mmio::new(Box::new(ConsumingDevice), memory).unwrap();
    for (register, value) in valid_sequence
        .iter()
        .chain(&[(reg::VIRTIO_MMIO_QUEUE_NOTIFY, 0)])
    {
        while input.int_in_range(0..=7)? == 7 {
            let offset = mostly_small(input, 0x43)?.wrapping_mul(4);
            let value = mostly_small(input, 0xffff)?.to_le_bytes();
            let width = *input.choose(&[4, 4, 4, 0, 1, 2, 8])?;
            mmio.read(offset, &mut [0; 8][..width]);
            if mmio.write(offset, &value[..width]).is_err() {
                return Ok(());
            }
        }
        if mmio
            .write((*register).into(), &value.to_le_bytes())
            .is_err()
        {
            break;
        }
    }
    Ok(())
}

/// Sends arbitrary disk requests. Checks that the file's contents agree with the replies, and that
/// the file never grows.
pub fn block(input: &mut Unstructured<'_>) -> Result<()> {
    let access = *input.choose(&[Access::ReadWrite, Access::ReadOnly])?;
    let file = tempfile::tempfile().unwrap();
    let mut model = vec![9; SECTORS * 512];
    file.write_all_at(&model, 0).unwrap();
    let (_supervisor, events) = Supervisor::new();
    let mut block = Block::new(file.try_clone().unwrap(), "disk", access, events).unwrap();
    let ([mut driver], mut rings) = Driver::with_rings();
    let arbitrary_len = |input: &mut Unstructured<'_>| -> Result<usize> {
        Ok(input.int_in_range(0..=3)? * 512 + *input.choose(&[0, 0, 0, 0, 1, 20])?)
    };
    while !input.is_empty() {
        let known = [
            VIRTIO_BLK_T_IN,
            VIRTIO_BLK_T_OUT,
            VIRTIO_BLK_T_DISCARD,
            mostly_small_u32(input, 13)?,
        ];
        let kind = *input.choose(&known)?;
        let sector = mostly_small(input, SECTORS as u64)?;
        let mut data = vec![input.arbitrary()?; arbitrary_len(input)?];
        if kind == VIRTIO_BLK_T_DISCARD && input.ratio(7, 8)? {
            let count = mostly_small(input, 4)?;
            data = [sector, count]
                .map(u64::to_le_bytes)
                .concat()
                .repeat(input.int_in_range(1..=33)?);
        }

        let request = [
            &u64::from(kind).to_le_bytes()[..],
            &sector.to_le_bytes(),
            &data,
        ]
        .concat();
        let cut = usize::from(input.int_in_range(0..=63)? == 63);
        let request = &request[..request.len() - cut];
        let (first, second) = request.split_at(input.choose_index(request.len())?);
        let output_len = arbitrary_len(input)?;
        driver.offer(
            &[first, second],
            &[output_len / 3, output_len - output_len / 3, 1],
        );
        if block.process(&mut rings).is_err() {
            return Ok(());
        }

        let (_, answer) = driver.take_whole().unwrap();
        let succeeded = answer[output_len] == 0;
        let start = usize::try_from(sector).unwrap().wrapping_mul(512);
        let mut disk = vec![0; model.len() + 1];
        assert_eq!(file.read_at(&mut disk, 0).unwrap(), model.len());
        match kind {
            VIRTIO_BLK_T_IN if succeeded => {
                assert_eq!(answer[..output_len], model[start..][..output_len])
            }
            _ if access == Access::ReadOnly => {}
            VIRTIO_BLK_T_OUT if succeeded => {
                model[start..][..request.len() - 16].copy_from_slice(&request[16..])
            }
            // A discard may zero any byte, but may not change a byte in any other way.
            VIRTIO_BLK_T_DISCARD => {
                for (expected, actual) in model.iter_mut().zip(&disk) {
                    if *actual == 0 {
                        *expected = 0;
                    }
                }
            }
            _ => {}
        }
        assert!(disk.starts_with(&model));
    }
    Ok(())
}
