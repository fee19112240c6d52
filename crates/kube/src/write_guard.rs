//! Guards a connection's writes. It writes only while its Lease is held, and for a tenant only what the tenant may
//! write.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use tokio::time::Instant;

use super::tenant_namespaces::Admission;
use super::{ApiError, Cluster, Lease, read_kubeconfig};
use crate::tenant::Tenant;
use towpath_core::object::ObjectId;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::lock;

/// The time until which a Lease is certainly held. The monotonic clock stands still while a machine sleeps, so the wall
/// clock is checked too.
#[derive(Clone, Default)]
pub struct LeaseDeadline(Arc<Mutex<Option<(Instant, SystemTime)>>>);

impl LeaseDeadline {
    pub(super) fn set(&self, until: Option<Instant>) {
        *lock(&self.0) =
            until.map(|until| (until, SystemTime::now() + until.saturating_duration_since(Instant::now())));
    }

    fn is_in_future(&self) -> bool {
        lock(&self.0).is_some_and(|(monotonic, wall)| Instant::now() < monotonic && SystemTime::now() < wall)
    }
}

#[derive(Clone, Default)]
pub(super) struct WriteGuard {
    pub(super) lease_deadline: Option<LeaseDeadline>,
    pub(super) tenant: Option<Arc<Tenant>>,
    /// This is true if requests are made with the tenant's rights, and false if Towpath makes them on its behalf.
    pub(super) impersonates_tenant: bool,
    /// A plan changes nothing, so it does not ready a namespace for the tenant.
    pub(super) is_planning: bool,
    /// This records when each namespace was last found ready for the tenant.
    pub(super) admitted: Arc<Mutex<HashMap<String, Instant>>>,
}

pub(super) fn forbidden(problem: Problem) -> ApiError {
    ApiError { code: Some(403), reason: "OutOfBounds".to_owned(), message: problem.to_string() }
}

impl Cluster {
    /// Returns the same connection under another guard, with a request queue of its own.
    pub(super) fn with_guard(&self, write_guard: WriteGuard) -> Arc<Self> {
        let mut copy = self.with_own_queue();
        copy.uid = self.uid.clone();
        copy.discovery = self.discovery.clone();
        copy.write_guard = write_guard;
        Arc::new(copy)
    }

    /// Returns a connection that writes only while `lease` is held, for a project with the limits of `tenant`.
    pub fn under(&self, lease: &Lease, tenant: Option<Arc<Tenant>>) -> Arc<Self> {
        self.with_guard(WriteGuard {
            lease_deadline: Some(lease.lease_deadline.clone()),
            tenant,
            ..WriteGuard::default()
        })
    }

    /// Returns the same connection for use in a plan. The connections that `reach` makes from it are for a plan too.
    pub fn for_planning(self: &Arc<Self>) -> Arc<Self> {
        if self.write_guard.tenant.is_none() {
            return self.clone();
        }
        self.with_guard(WriteGuard { is_planning: true, admitted: Arc::default(), ..self.write_guard.clone() })
    }

    /// Connects to a stage's cluster: the one whose kubeconfig is in `secret`, or else this one.
    pub async fn reach(self: &Arc<Self>, secret: Option<&str>, allow_exec_plugins: bool) -> Result<Arc<Self>> {
        let cluster = match secret {
            Some(secret) => Self::from_kubeconfig(read_kubeconfig(self, secret).await?, allow_exec_plugins).await?,
            None if self.write_guard.tenant.is_none() => return Ok(self.clone()),
            None => self.clone(),
        };
        // A cluster that the project has claimed is its own, so the tenant's limits do not apply there.
        let tenant =
            self.write_guard.tenant.clone().filter(|tenant| secret.is_none_or(|secret| !tenant.has_claimed(secret)));
        Ok(cluster.with_guard(WriteGuard {
            lease_deadline: self.write_guard.lease_deadline.clone(),
            impersonates_tenant: tenant.is_some(),
            is_planning: self.write_guard.is_planning,
            tenant,
            ..WriteGuard::default()
        }))
    }

    pub fn tenant(&self) -> Option<&Arc<Tenant>> {
        self.write_guard.tenant.as_ref()
    }

    /// Returns the tenant whose limits and rights apply to a request about this object.
    fn acting_tenant(&self, id: &ObjectId) -> Option<&Arc<Tenant>> {
        if !self.write_guard.impersonates_tenant {
            return None;
        }
        self.tenant().filter(|tenant| !tenant.owns_in_system(id))
    }

    /// Fails if the connection's Lease may have lapsed. Call it before every write, including those to Git and the
    /// database.
    pub fn check_lease_is_held(&self) -> Result<()> {
        if self.write_guard.lease_deadline.as_ref().is_none_or(LeaseDeadline::is_in_future) {
            return Ok(());
        }
        Err(Problem::new("its Lease has lapsed, so it writes no more")
            .hint("another server may have taken over")
            .transient())
    }

    pub(super) fn check_tenant_may_read(&self, id: &ObjectId) -> Result<(), ApiError> {
        match self.acting_tenant(id) {
            Some(tenant) if !id.namespace.is_empty() => tenant.check_object(id).map_err(forbidden),
            _ => Ok(()),
        }
    }

    /// Returns the user to impersonate for a write. It returns `None` for the few kinds that a tenant's role cannot
    /// write. Towpath writes those itself, and a render lets no tenant choose their content.
    pub(super) async fn user_to_impersonate(&self, id: &ObjectId) -> Result<Option<String>, ApiError> {
        let Some(tenant) = self.acting_tenant(id) else {
            return Ok(None);
        };
        tenant.check_object(id).map_err(forbidden)?;
        let is_stage_quota = matches!(id.kind.pair(), ("", "ResourceQuota" | "LimitRange")) && id.name == "stage";
        if id.kind.is_namespace() || id.kind.group == "towpath.dev" || is_stage_quota {
            return Ok(None);
        } else if id.namespace.is_empty() {
            return Ok(Some(tenant.user()));
        }
        match self.admission(&id.namespace).await? {
            Admission::Ready => Ok(Some(tenant.user())),
            Admission::NoNamespace => {
                let message = format!("namespaces \"{}\" not found", id.namespace);
                Err(ApiError { code: Some(404), reason: "NotFound".to_owned(), message })
            }
            Admission::Unbound => {
                let message = format!("the project gets its role in namespace {} only when it is synced", id.namespace);
                Err(ApiError { code: Some(403), reason: "Forbidden".to_owned(), message })
            }
        }
    }
}
