//! Every test whose outcome depends on the back end. `cargo xtask lab` runs these on KVM too.

mod devices;
mod egress;
mod files;
mod firecracker;
mod isolation;
mod lifecycle;
mod machine;
mod relay;
mod streams;
mod templates;
mod terminal;

use belljar_tests::{Belljar, Scratch, tools};

/// Firecracker brings its own devices, which differ from ours as `docs/backends.md` says.
fn on_firecracker() -> bool {
    tools::vmm() == "firecracker"
}

/// `belljar run` with the shares carried over vsock, as they are on Firecracker.
pub fn run_relayed(scratch: &Scratch) -> Belljar {
    scratch.run().env("BELLJAR_RELAY_FILES", "1")
}
