//! Flow control for one connection (virtio 1.2, section 5.10.6.3).
//!
//! Every packet carries the size of its sender's receive buffer (`buf_alloc`), and the total number
//! of bytes that the sender has consumed from that buffer (`fwd_cnt`). The other side knows how
//! much it has sent, so it can compute its "credit", the number of bytes that it may still send:
//! `buf_alloc - (sent - fwd_cnt)`. All counters wrap at 32 bits.

use super::packet::Header;

/// The size of the host's receive buffer for each connection.
pub const WINDOW_BYTES: u32 = 128 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Credit {
    /// The size of the guest's receive buffer.
    guest_window: u32,
    /// Bytes sent to the guest.
    sent: u32,
    /// How many of the sent bytes the guest has consumed.
    consumed: u32,
    /// Bytes from the guest that were written to the socket.
    forwarded: u32,
    /// The value of `forwarded` that the guest was last told.
    reported: u32,
}

impl Credit {
    /// Records the buffer state that a packet from the guest reports.
    pub fn record_received(&mut self, header: &Header) {
        self.guest_window = header.buf_alloc.get();
        self.consumed = header.fwd_cnt.get();
    }

    /// Returns how many more bytes the guest has buffer space for.
    pub fn available(&self) -> usize {
        let in_flight = self.sent.wrapping_sub(self.consumed);
        self.guest_window.saturating_sub(in_flight) as usize
    }

    /// Records that `len` bytes from the guest were written to the socket.
    #[expect(clippy::cast_possible_truncation, reason = "the counter wraps")]
    pub fn record_forwarded(&mut self, len: usize) {
        self.forwarded = self.forwarded.wrapping_add(len as u32);
    }

    /// Returns whether the guest should get a credit update now, before it runs out of credit.
    pub fn update_is_due(&self) -> bool {
        self.forwarded.wrapping_sub(self.reported) >= WINDOW_BYTES / 2
    }

    /// Records a packet for the guest, and writes the host's buffer state into its header.
    pub fn record_sent(&mut self, header: &mut Header) {
        self.sent = self.sent.wrapping_add(header.len.get());
        self.reported = self.forwarded;
        header.buf_alloc = WINDOW_BYTES.into();
        header.fwd_cnt = self.forwarded.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The credit is right when the counters wrap, and zero when the guest reports impossible
    /// values.
    #[test]
    fn available_credit() {
        for (guest_window, sent, consumed, expected) in [
            (100, 0, 0, 100),
            (100, 70, 30, 60),
            (100, 100, 0, 0),
            (100, 10, u32::MAX - 9, 80),
            // The window shrank below what is in flight.
            (10, 70, 30, 0),
            // The guest claims to have consumed more than was sent.
            (100, 10, 50, 0),
        ] {
            let credit = Credit {
                guest_window,
                sent,
                consumed,
                ..Credit::default()
            };
            assert_eq!(credit.available(), expected, "{credit:?}");
        }
    }

    /// An update is due at half the window until any packet carries it.
    #[test]
    fn update_due_at_half_window() {
        let mut credit = Credit {
            forwarded: u32::MAX - 5,
            reported: u32::MAX - 5,
            ..Credit::default()
        };
        credit.record_forwarded(WINDOW_BYTES as usize / 2 - 1);
        assert!(!credit.update_is_due());
        credit.record_forwarded(1);
        assert!(credit.update_is_due());
        credit.record_sent(&mut Header::default());
        assert!(!credit.update_is_due());
    }
}
