//! Debug logs: filtering, escaping, rate limits and size limits.
