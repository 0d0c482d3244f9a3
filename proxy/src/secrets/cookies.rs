//! Remembers the cookies that a secret's hosts (the servers that the secret is sent to) have set.
//!
//! A cookie can be a complete login to another account, to which the guest could send data. So the
//! guest may send these servers only the cookies that they have set.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use hyper::header::{HeaderMap, SET_COOKIE};

use crate::lock;

const MAX_COOKIES: usize = 1024;

/// The hashes of the most recently set cookies.
#[derive(Default)]
pub(super) struct IssuedCookies {
    hasher: RandomState,
    newest_last: Mutex<VecDeque<u64>>,
}

impl IssuedCookies {
    /// Remembers each cookie that a response sets. Beyond [`MAX_COOKIES`], the oldest is forgotten.
    pub fn remember(&self, response: &HeaderMap) {
        for line in response.get_all(SET_COOKIE) {
            let pair = line
                .as_bytes()
                .split(|&byte| byte == b';')
                .next()
                .unwrap_or_default();
            let hash = self.hasher.hash_one(pair.trim_ascii());
            let mut known = lock(&self.newest_last);
            known.retain(|&other| other != hash);
            if known.len() == MAX_COOKIES {
                known.pop_front();
            }
            known.push_back(hash);
        }
    }

    /// Returns whether the cookie `pair`, which is `name=value`, has been set.
    pub fn contains(&self, pair: &[u8]) -> bool {
        lock(&self.newest_last).contains(&self.hasher.hash_one(pair))
    }
}
