//! Layers made by running commands in a VM.
