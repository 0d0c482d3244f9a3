//! A Docker engine inside the guest.
