//! Black-box tests. Those in a module named `slow` run only under `cargo xtask test --full`.

mod backend;
mod images;
mod network;
mod policy;
mod sandboxes;
mod start;
mod workspace;
