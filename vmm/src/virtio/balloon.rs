//! The memory balloon (virtio 1.2, section 5.5), used only for free page reporting: the guest lists
//! the pages that it has freed, and the device returns them to the host.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Description, Device, Fault, MISSING_QUEUE, Ring};

const F_PAGE_REPORTING: u64 = 1 << 5;

pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        Description {
            name: "balloon",
            id: VIRTIO_ID_BALLOON,
            features: F_PAGE_REPORTING,
            // The inflate, deflate and reporting queues. Linux numbers only the queues whose
            // features are offered.
            queue_sizes: &[64, 64, 64],
            // All zero: the host asks for no pages.
            config: Vec::new(),
        }
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        let [inflate, deflate, reporting @ ..] = rings else {
            return Err(MISSING_QUEUE);
        };
        // The host never asks for pages, so these requests are only acknowledged.
        for ring in [inflate, deflate] {
            while let Some(chain) = ring.pop()? {
                ring.complete(chain.head, 0)?;
            }
        }
        for ring in reporting {
            while let Some(chain) = ring.pop()? {
                chain.writer.release_pages()?;
                ring.complete(chain.head, 0)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::testing::{Driver, WRITE};

    /// Only the pages that lie wholly in a report are released.
    #[test]
    fn releases_only_whole_pages() {
        const START: u64 = 0x10_0000;
        let ([mut inflate, _, mut reporting], mut rings) = Driver::with_rings();
        reporting.poke(START, &[1; 4 * 4096]);
        reporting.offer_ranges(&[(START + 1, 3 * 4096, WRITE)]);
        inflate.offer(&[&0x100u32.to_le_bytes()], &[]);
        Balloon.process(&mut rings).unwrap();
        assert!(reporting.take().is_some() && inflate.take().is_some());
        let expected = [[1; 4096], [0; 4096], [0; 4096], [1; 4096]].concat();
        assert!(reporting.peek(START, 4 * 4096) == expected);
    }
}
