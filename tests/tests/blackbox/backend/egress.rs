//! The proxy, reached over this back end.
