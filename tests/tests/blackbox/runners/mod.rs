//! `belljar runner`.
