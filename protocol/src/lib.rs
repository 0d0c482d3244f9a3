//! Messages between the belljar supervisor and the guest agent.
