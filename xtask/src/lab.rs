//! `cargo xtask lab`: the back end's black-box tests, on KVM inside an emulated host.

use std::ffi::OsString;

use anyhow::{Result, bail};

pub fn run(_arguments: &[OsString]) -> Result<()> {
    bail!("the lab is not built yet")
}
