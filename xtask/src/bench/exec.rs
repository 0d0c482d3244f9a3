//! The time for a command in a running sandbox, beside a cold start.

use std::process::Stdio;

use anyhow::Result;

use super::place::Place;
use super::{Kit, Pair, ROUNDS};
use crate::process::run_checked;

pub fn warm(kit: &Kit) -> Result<Pair> {
    let place = Place::new(kit)?;
    run_checked(
        place
            .run("-d --name warm -- sleep 3600")
            .stdout(Stdio::null()),
    )?;
    let mut exec = place.belljar("exec warm -- true");
    let pair = Pair::race(ROUNDS, &mut exec, &mut place.run("--no-template -- true"));
    run_checked(place.belljar("rm -f warm").stdout(Stdio::null()))?;
    pair
}
