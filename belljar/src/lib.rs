//! Runs commands in a microVM, with only a working directory and an egress proxy shared in.
//!
//! ```no_run
//! use belljar::{Command, Sandbox};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     belljar::init();
//!     tokio::runtime::Runtime::new()?.block_on(async {
//!         let sandbox = Sandbox::builder().workspace("my-project").start().await?;
//!         let output = sandbox.spawn(Command::new(["uname", "-a"])).await?.output().await?;
//!         print!("{}", String::from_utf8_lossy(&output.stdout));
//!         sandbox.shutdown().await?;
//!         Ok(())
//!     })
//! }
//! ```

#[cfg(feature = "jobs")]
pub use belljar_jobs::{job, runner};
pub use belljar_sandbox::*;
