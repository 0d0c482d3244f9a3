//! The libFuzzer target of one harness.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| belljar_fuzz::run(belljar_fuzz::mask, bytes));
