//! Every test whose outcome depends on the back end. `cargo xtask lab` runs these on KVM too.

mod devices;
mod egress;
mod files;
mod isolation;
mod lifecycle;
mod machine;
mod streams;
mod terminal;
