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
    pub budget: BufferBudget,
    /// Has a permit for each further connection that the guest may open.
    pub connections: Semaphore,
    /// Has a permit for each further request that the guest may start.
    pub requests: Arc<Semaphore>,
    pub secret_store: SecretStore,
    pub redactions: Arc<Redactions>,
}
