//! Holds, hidden files, review and apply.
