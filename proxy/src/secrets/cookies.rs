//! A cookie can be a whole login. So a secret's hosts get back only the cookies that they set.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use hyper::header::{HeaderMap, SET_COOKIE};

use crate::lock;

const MAX_COOKIES: usize = 1024;

#[derive(Default)]
pub(super) struct Issued {
    hasher: RandomState,
    newest_last: Mutex<VecDeque<u64>>,
}

impl Issued {
    pub fn note(&self, response: &HeaderMap) {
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

    /// `pair` is `name=value`.
    pub fn contains(&self, pair: &[u8]) -> bool {
        lock(&self.newest_last).contains(&self.hasher.hash_one(pair))
    }
}
