//! Flow control for one connection (5.10.6.3). All counters wrap.

use super::packet::Header;

/// How much the guest may have sent on a connection that the host has not yet taken.
pub const WINDOW_BYTES: u32 = 128 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Credit {
    guest_window: u32,
    /// Bytes sent to the guest, and how many of them it has consumed.
    sent: u32,
    consumed: u32,
    /// Bytes from the guest that were passed on, and how many of them it knows about.
    forwarded: u32,
    reported: u32,
}

impl Credit {
    /// Takes note of what every packet from the guest says about its buffer.
    pub fn observe(&mut self, header: &Header) {
        self.guest_window = header.buf_alloc.get();
        self.consumed = header.fwd_cnt.get();
    }

    /// How many more bytes the guest has room for.
    pub fn available(&self) -> usize {
        let in_flight = self.sent.wrapping_sub(self.consumed);
        self.guest_window.saturating_sub(in_flight) as usize
    }

    #[expect(clippy::cast_possible_truncation, reason = "the counter wraps")]
    pub fn forward(&mut self, len: usize) {
        self.forwarded = self.forwarded.wrapping_add(len as u32);
    }

    /// Whether the guest should hear of the room that has come free before it runs out.
    pub fn update_is_due(&self) -> bool {
        self.forwarded.wrapping_sub(self.reported) >= WINDOW_BYTES / 2
    }

    /// Accounts for a packet to the guest, and writes the host's side of the credit into it.
    pub fn stamp(&mut self, header: &mut Header) {
        self.sent = self.sent.wrapping_add(header.len.get());
        self.reported = self.forwarded;
        header.buf_alloc = WINDOW_BYTES.into();
        header.fwd_cnt = self.forwarded.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn available_credit_survives_wrapping_and_lies() {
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

    #[test]
    fn an_update_is_due_at_half_the_window_until_any_packet_carries_it() {
        let mut credit = Credit {
            forwarded: u32::MAX - 5,
            reported: u32::MAX - 5,
            ..Credit::default()
        };
        credit.forward(WINDOW_BYTES as usize / 2 - 1);
        assert!(!credit.update_is_due());
        credit.forward(1);
        assert!(credit.update_is_due());
        credit.stamp(&mut Header::default());
        assert!(!credit.update_is_due());
    }
}
