//! The proxy through its public interface, against loopback mocks and a fake resolver.

mod cloud;
mod git;
mod limits;
mod lookups;
mod mock;
mod modes;
mod protocols;
mod rig;
mod rules;
mod secrets;
mod ssh;
mod upstream;
