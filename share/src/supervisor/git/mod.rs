//! Git code that only the supervisor needs: it looks outside the workspace, reads indexes and refs,
//! and runs git in a temporary repository.

mod committed;
mod environment;
pub(crate) mod index;
mod refs;
mod scratch;
mod status;
mod tracked;

pub(super) use self::committed::committed_content;
pub(super) use self::environment::inspect_environment;
pub(super) use self::index::{for_each_tracked_path, uses_reftable, workspace_git_dir};
pub(super) use self::refs::{Refs, is_ref_name, loose_refs, object_id, packed_refs};
pub(super) use self::scratch::ScratchRepo;
pub(super) use self::status::not_in_status;
pub(super) use self::tracked::list_tracked;
