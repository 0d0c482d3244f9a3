//! The entropy device (virtio 1.2, section 5.4): fills the guest's buffers from the host's random
//! source.

use std::io::Write;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Device, Fault, MISSING_QUEUE, Ring};

/// Limits the work for one request. A device may fill less than the whole buffer (5.4.6.2).
const MAX_REQUEST_BYTES: usize = 4096;

pub struct Entropy;

impl Device for Entropy {
    fn describe(&self) -> Description {
        Description {
            name: "entropy",
            id: VIRTIO_ID_RNG,
            features: 0,
            queue_sizes: &[64],
            config: Vec::new(),
        }
    }

    fn process(&mut self, rings: &mut [Ring]) -> Result<(), Fault> {
        let ring = rings.first_mut().ok_or(MISSING_QUEUE)?;
        while let Some(mut chain) = ring.pop()? {
            let mut bytes = vec![0; chain.writer.remaining().min(MAX_REQUEST_BYTES)];
            let len = retry_on_intr(|| getrandom(bytes.as_mut_slice(), GetRandomFlags::empty()))?;
            bytes.truncate(len);
            chain.writer.write_all(&bytes)?;
            ring.complete(chain.head, len)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::virtio::testing::Driver;

    /// Each request gets fresh bytes up to the limit.
    #[test]
    fn fresh_bytes_up_to_the_limit() {
        let ([mut driver], mut rings) = Driver::with_rings();
        for len in [32, 32, 1 << 20] {
            driver.offer(&[], &[len]);
        }
        Entropy.process(&mut rings).unwrap();
        let [first, second, large] = [(); 3].map(|()| driver.take().unwrap());
        assert_eq!(
            [first.len(), second.len(), large.len()],
            [32, 32, MAX_REQUEST_BYTES]
        );
        assert_ne!(first, second);
    }
}
