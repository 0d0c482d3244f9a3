//! Self-hosted CI runners.
