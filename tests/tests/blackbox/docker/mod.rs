//! `--docker`.
