//! The state that all connections of one sandbox share.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::audit::Log;
use crate::authority::Authority;
use crate::config::Limits;
use crate::gate::Gate;
use crate::http::Budget;
use crate::scrub::Redactions;
use crate::secrets::Vault;
use crate::upstream::Dialer;

pub(crate) struct Shared {
    pub log: Arc<Log>,
    pub gate: Arc<Gate>,
    pub dialer: Arc<Dialer>,
    pub authority: Authority,
    pub limits: Limits,
    pub budget: Budget,
    /// Has a permit for each further connection that the guest may open.
    pub connections: Semaphore,
    /// Has a permit for each further request that the guest may start.
    pub requests: Arc<Semaphore>,
    pub vault: Vault,
    pub redactions: Arc<Redactions>,
}
