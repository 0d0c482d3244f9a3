//! Every test whose outcome depends on the back end, which is what runs the guest's CPUs: `kvm`,
//! `qemu` or `firecracker`. `cargo xtask lab` runs these on KVM too.

mod devices;
mod egress;
mod files;
mod firecracker;
mod isolation;
mod lifecycle;
mod locks;
mod machine;
mod relay;
mod streams;
mod system;
mod templates;
mod terminal;
mod undo;

use belljar_tests::{Scratch, TestCommand, tools};

/// Returns whether Firecracker is under test. Its devices differ from ours, as `docs/backends.md`
/// describes.
fn on_firecracker() -> bool {
    tools::vmm() == "firecracker"
}

/// Returns `belljar run` with file requests relayed over vsock in place of virtio-fs, as they
/// always are on Firecracker.
pub fn run_relayed(scratch: &Scratch) -> TestCommand {
    scratch.run().env("BELLJAR_RELAY_FILES", "1")
}
