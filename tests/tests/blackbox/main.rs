//! Black-box tests. Those in a module named `slow` run only under `cargo xtask test --full`.
//!
//! Those that need no VM are listed in `xtask/src/unit.rs`, and also run under `cargo xtask test
//! --unit`.

mod agents;
mod backend;
mod builds;
mod compatibility;
mod copies;
mod desktop;
mod df;
mod differential;
mod docker;
mod error_codes;
mod everyday;
mod faults;
mod git;
mod hostile;
mod images;
mod init;
mod jobs;
mod library;
mod logs;
mod network;
mod policy;
mod processes;
mod runners;
mod sandboxes;
mod soak;
mod start;
mod stopped;
mod tools;
mod undo;
mod workspace;
