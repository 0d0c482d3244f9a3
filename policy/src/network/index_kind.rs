//! The values of a rule's `index` key.

use crate::syntax::impl_keyword_enum;

/// The kind of a package index, which says where its responses list download URLs.
/// A redirect counts as a download URL for every kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IndexKind {
    /// Only in redirects, as with apt and with a plain file server.
    Redirects,
    /// In `dist.tarball` of each version.
    Npm,
    /// In the links of the simple repository API, as HTML or JSON.
    Pip,
    /// In `dl` of a sparse index's `config.json`.
    Cargo,
    /// In the lines of dnf's mirror list, or in the `<url>` elements of its metalink.
    Dnf,
}

impl_keyword_enum!(IndexKind, "a kind of package index", {
    Redirects => "redirects",
    Npm => "npm",
    Pip => "pip",
    Cargo => "cargo",
    Dnf => "dnf",
});
