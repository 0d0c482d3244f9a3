//! The egress proxy: TLS, HTTP, secrets and address checks.
