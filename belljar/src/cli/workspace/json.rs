//! The output of `belljar diff --json`, which lists the guest's writes that are held for review.
//!
//! The patches together can be far larger than the files, so each one is computed only as it is
//! printed. If that fails, part of the document is already out. The list of changes then ends early
//! and the document gets an `error` field, so that the output is still one valid object.

use std::cell::OnceCell;

use anyhow::Result;
use belljar::workspace::{Change, HeldRef, LandedChange, LineKind, Patch};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::changes::Changes;
use crate::errors::{self, FAILED};
use crate::output;

/// Prints `changes` with their patches, and returns the exit code. If a patch cannot be computed,
/// also prints the error on standard error, and returns [`FAILED`].
pub fn print(changes: &Changes<'_>) -> Result<u8> {
    let diff = Diff {
        changes,
        failure: OnceCell::new(),
    };
    output::stream_json(&diff)?;

    // Returning the error would print a second document.
    let Some(error) = diff.failure.into_inner() else {
        return Ok(0);
    };
    errors::print(error);
    Ok(FAILED)
}

/// The whole document.
struct Diff<'a> {
    changes: &'a Changes<'a>,
    /// The error that ended the list of held changes early.
    failure: OnceCell<anyhow::Error>,
}

impl Serialize for Diff<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let pending = self.changes.pending;
        let refs: Vec<Value> = pending.refs.iter().map(ref_to_json).collect();
        let held = || {
            self.changes.held().map_while(|held| match held {
                Ok((change, patch)) => Some(change_to_json(change, &patch)),
                Err(error) => {
                    self.failure.get_or_init(|| error.into());
                    None
                }
            })
        };
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("changes", &LazyArray(held))?;
        object.serialize_entry("refs", &refs)?;
        object.serialize_entry("interrupted", &pending.interrupted)?;
        if self.changes.landed.is_some() {
            let landed = || {
                self.changes
                    .landed()
                    .map(|(change, patch)| landed_to_json(change, &patch))
            };
            object.serialize_entry("landed", &LazyArray(landed))?;
        }
        if let Some(error) = self.failure.get() {
            object.serialize_entry("error", &errors::to_json(&errors::to_report(error)))?;
        }
        object.end()
    }
}

/// An array whose elements are computed as they are serialized.
struct LazyArray<F>(F);

impl<F: Fn() -> I, I: Iterator<Item = Value>> Serialize for LazyArray<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

fn patch_text(patch: &Patch) -> String {
    patch
        .lines
        .iter()
        .flat_map(|line| [&line.text, "\n"])
        .collect()
}

fn change_to_json(change: &Change, patch: &Patch) -> Value {
    json!({
        "path": change.path.to_string_lossy(),
        "action": change.action,
        "kind": change.kind,
        "reason": change.reason,
        "tracked": change.tracked,
        "conflict": change.conflict.as_ref().map(ToString::to_string),
        "binary": patch.binary,
        "insertions": patch.count(LineKind::Added),
        "deletions": patch.count(LineKind::Removed),
        "patch": patch_text(patch),
    })
}

fn landed_to_json(change: &LandedChange, patch: &Patch) -> Value {
    json!({
        "path": change.path.to_string_lossy(),
        "action": change.action,
        "kind": change.kind,
        "binary": patch.binary,
        "insertions": patch.count(LineKind::Added),
        "deletions": patch.count(LineKind::Removed),
        "patch": patch_text(patch),
    })
}

fn ref_to_json(held_ref: &HeldRef) -> Value {
    json!({
        "repository": held_ref.repository.to_string_lossy(),
        "name": held_ref.name,
        "id": held_ref.id,
    })
}
