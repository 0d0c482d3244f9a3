//! Images and kernels, as a guest sees them.
