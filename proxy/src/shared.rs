//! The state that all connections of one sandbox share.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::access::AccessControl;
use crate::audit::AuditLog;
use crate::ca::CertificateAuthority;
use crate::config::Limits;
use crate::http::BufferBudget;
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
    pub connections: Semaphore,
    /// Has a permit for each further request that the guest may start.
    pub requests: Arc<Semaphore>,
    pub secret_store: SecretStore,
    /// The secrets' real values, to be removed from responses and audit records.
    pub redactions: Arc<Redactions>,
}
