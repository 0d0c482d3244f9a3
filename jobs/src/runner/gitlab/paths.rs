//! The directories in the guest that GitLab's scripts work in.

/// Where the project is checked out.
pub(super) const BUILDS_DIR: &str = "/builds";
/// Where GitLab's scripts keep the archives of a job's `cache:`.
pub(super) const CACHE_DIR: &str = "/cache";
