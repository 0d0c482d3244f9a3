//! The workspace file server and its held changes.
