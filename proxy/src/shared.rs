//! The state that all connections of one sandbox share.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::AccessControl;
use crate::audit::AuditLog;
use crate::ca::CertificateAuthority;
use crate::config::Limits;
use crate::http::BufferBudget;
use crate::refusal::Refusal;
use crate::scrub::Redactions;
use crate::secrets::SecretStore;
use crate::upstream::Dialer;

pub(crate) struct Shared {
    pub log: Arc<AuditLog>,
    pub access: Arc<AccessControl>,
    pub dialer: Arc<Dialer>,
    pub authority: CertificateAuthority,
    pub limits: Limits,
    /// The memory that is left for buffering request bodies.
    pub budget: BufferBudget,
    /// Has a permit for each further connection that the guest may open.
    pub connections: Arc<Semaphore>,
    /// Has a permit for each further request that the guest may start.
    pub requests: Arc<Semaphore>,
    pub secret_store: SecretStore,
    /// The secrets' real values, to be removed from responses and audit records.
    pub redactions: Arc<Redactions>,
    /// See [`Config::guest_ca_file`](crate::Config::guest_ca_file).
    pub guest_ca_file: String,
}

impl Shared {
    /// Counts a connection against the limit, until the permit is dropped. Fails at the limit, and
    /// does not wait.
    pub fn acquire_slot(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let limit = self.limits.connections;
        Arc::clone(&self.connections)
            .try_acquire_owned()
            .map_err(|_| Refusal::over_limit(format!("{limit} connections are open already")))
    }
}
