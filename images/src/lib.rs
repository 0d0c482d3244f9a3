//! Root filesystems and kernels for belljar guests.
