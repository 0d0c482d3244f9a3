//! The time to start and end a sandbox.

use std::path::Path;

pub fn emulated(_belljar: &Path) -> anyhow::Result<super::Row> {
    let _ = super::Row::race;
    anyhow::bail!("not built yet")
}
