//! The shares, reached over this back end.
