//! The proxy through its public interface, against loopback mocks and a fake resolver.

mod limits;
mod mock;
mod protocols;
mod rig;
mod rules;
mod upstream;
