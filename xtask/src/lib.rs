//! Tasks for contributors.
