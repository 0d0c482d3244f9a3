//! Black-box tests that drive the belljar binary and boot real VMs.
