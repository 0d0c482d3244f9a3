//! Black-box tests. Those in a module named `slow` run only under `cargo xtask test --full`.

mod agents;
mod backend;
mod builds;
mod compatibility;
mod desktop;
mod docker;
mod everyday;
mod faults;
mod hostile;
mod images;
mod jobs;
mod network;
mod policy;
mod runners;
mod sandboxes;
mod soak;
mod start;
mod workspace;
