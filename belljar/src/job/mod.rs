//! Unattended jobs.
