//! Runs a command in its own microVM, with only the working directory and an egress proxy shared in.
