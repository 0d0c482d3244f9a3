//! `belljar job`.
