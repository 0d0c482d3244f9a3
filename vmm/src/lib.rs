//! Back ends, virtio devices and the jail.
