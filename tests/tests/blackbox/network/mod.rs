//! Rules, secrets, modes and ports.
