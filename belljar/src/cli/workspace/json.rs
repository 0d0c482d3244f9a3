//! The output of `belljar diff --json`, which lists the guest's writes that are held for review.
//!
//! The patches together can be far larger than the files, so each one is computed only as it is
//! printed. If that fails, part of the document is already out. The list of changes then ends early
//! and the document gets an `error` field, so that the output is still one valid object.

use std::cell::OnceCell;

use anyhow::Result;
use belljar::workspace::{Change, Held, HeldRef, LineKind, Patch, Pending};
use serde::ser::{SerializeMap, SerializeSeq};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::errors::{self, FAILED};
use crate::output;

/// Prints `pending` with its patches, and returns the exit code. If a patch cannot be computed,
/// also prints the error on standard error, and returns [`FAILED`].
pub fn print(held: &Held, pending: &Pending) -> Result<u8> {
    let diff = Diff {
        pending,
        changes: Changes {
            changes: &pending.changes,
            held,
            failure: OnceCell::new(),
        },
    };
    output::stream_json(&diff)?;

    // Returning the error would print a second document.
    let Some(error) = diff.changes.failure.into_inner() else {
        return Ok(0);
    };
    errors::print(error);
    Ok(FAILED)
}

/// The whole document.
struct Diff<'a> {
    pending: &'a Pending,
    changes: Changes<'a>,
}

impl Serialize for Diff<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let refs: Vec<Value> = self.pending.refs.iter().map(ref_to_json).collect();
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("changes", &self.changes)?;
        object.serialize_entry("refs", &refs)?;
        object.serialize_entry("interrupted", &self.pending.interrupted)?;
        if let Some(error) = self.changes.failure.get() {
            object.serialize_entry("error", &errors::to_json(&errors::to_report(error)))?;
        }
        object.end()
    }
}

/// The `changes` array, which computes each patch as it is serialized.
struct Changes<'a> {
    held: &'a Held,
    changes: &'a [Change],
    /// The error that ended the array early.
    failure: OnceCell<anyhow::Error>,
}

impl Serialize for Changes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut array = serializer.serialize_seq(None)?;
        for change in self.changes {
            match self.held.patch(change) {
                Ok(patch) => array.serialize_element(&change_to_json(change, &patch))?,
                Err(error) => {
                    self.failure.get_or_init(|| error.into());
                    break;
                }
            }
        }
        array.end()
    }
}

fn change_to_json(change: &Change, patch: &Patch) -> Value {
    let text: String = patch
        .lines
        .iter()
        .flat_map(|line| [&line.text, "\n"])
        .collect();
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
        "patch": text,
    })
}

fn ref_to_json(held_ref: &HeldRef) -> Value {
    json!({
        "repository": held_ref.repository.to_string_lossy(),
        "name": held_ref.name,
        "id": held_ref.id,
    })
}
