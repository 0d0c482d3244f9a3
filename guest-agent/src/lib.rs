//! PID 1 of a belljar guest.
