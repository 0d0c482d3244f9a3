//! Keeps the last bytes of a stream of any length.

use std::collections::VecDeque;

/// The last `limit` bytes that were pushed.
pub struct Tail {
    bytes: VecDeque<u8>,
    limit: usize,
}

impl Tail {
    pub fn new(limit: usize) -> Self {
        Self {
            bytes: VecDeque::new(),
            limit,
        }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.bytes.extend(data);
        self.bytes
            .drain(..self.bytes.len().saturating_sub(self.limit));
    }

    /// Appends `line` and a newline.
    pub fn push_line(&mut self, line: &[u8]) {
        self.push(line);
        self.push(b"\n");
    }

    pub fn ends_with(&self, end: &str) -> bool {
        let last = self.bytes.iter().rev().take(end.len());
        last.eq(end.as_bytes().iter().rev())
    }

    /// Returns the bytes as text, with invalid UTF-8 replaced.
    pub fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes.make_contiguous()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_bytes_are_kept() {
        let mut tail = Tail::new(4);
        tail.push(b"ab");
        assert_eq!(tail.text(), "ab");
        tail.push(b"cde");
        assert_eq!(tail.text(), "bcde");
        tail.push(b"0123456789");
        assert_eq!(tail.text(), "6789");
        assert!(tail.ends_with("89") && !tail.ends_with("8") && !tail.ends_with("56789"));
    }
}
