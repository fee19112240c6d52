//! The rules that a connection keeps to: it writes only while a Lease is held, and for a tenant only within its bounds.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use serde_json::json;
use tokio::time::Instant;

use super::{ApiError, Cluster, Lease, Resource, read_kubeconfig};
use crate::tenant::{POD_SECURITY_LABEL, Tenant};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::lock;

const BINDING: &str = "towpath-project";
/// Someone may have made the namespace anew, or removed the binding.
const ADMISSION_LASTS: Duration = Duration::from_secs(2);

/// Until when a Lease is certainly held. The monotonic clock stands still while a machine sleeps, so both count.
#[derive(Clone, Default)]
pub struct Tenure(Arc<Mutex<Option<(Instant, SystemTime)>>>);

impl Tenure {
    pub(super) fn set(&self, until: Option<Instant>) {
        *lock(&self.0) =
            until.map(|until| (until, SystemTime::now() + until.saturating_duration_since(Instant::now())));
    }

    fn lasts(&self) -> bool {
        lock(&self.0).is_some_and(|(steady, wall)| Instant::now() < steady && SystemTime::now() < wall)
    }
}

#[derive(Clone, Default)]
pub(super) struct Conduct {
    tenure: Option<Tenure>,
    tenant: Option<Arc<Tenant>>,
    /// Whether its requests are the tenant's own, and not Towpath's on its behalf.
    is_acting: bool,
    /// A plan changes nothing, so it does not ready a namespace for the tenant.
    is_planning: bool,
    admitted: Arc<Mutex<HashMap<String, Instant>>>,
}

/// Whether a tenant can act in a namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Admission {
    Ready,
    NoNamespace,
    /// The namespace lacks the tenant's role binding, which a plan does not make.
    Unbound,
}

fn forbidden(problem: Problem) -> ApiError {
    ApiError { code: Some(403), reason: "OutOfBounds".to_owned(), message: problem.to_string() }
}

impl Cluster {
    fn with(&self, conduct: Conduct) -> Arc<Self> {
        let mut copy = self.with_own_queue();
        (copy.uid, copy.discovery, copy.conduct) = (self.uid.clone(), self.discovery.clone(), conduct);
        Arc::new(copy)
    }

    /// For the holder of `lease`, and for a project with these bounds.
    pub fn under(&self, lease: &Lease, tenant: Option<Arc<Tenant>>) -> Arc<Self> {
        self.with(Conduct { tenure: Some(lease.tenure.clone()), tenant, ..Conduct::default() })
    }

    /// The same connection, for a plan. The connections that it reaches are for a plan too.
    pub fn for_planning(self: &Arc<Self>) -> Arc<Self> {
        if self.conduct.tenant.is_none() {
            return self.clone();
        }
        self.with(Conduct { is_planning: true, admitted: Arc::default(), ..self.conduct.clone() })
    }

    /// Where a stage's objects go: the cluster of that Secret, or else this one.
    pub async fn reach(self: &Arc<Self>, secret: Option<&str>, allow_exec_plugins: bool) -> Result<Arc<Self>> {
        let cluster = match secret {
            Some(secret) => Self::from_kubeconfig(read_kubeconfig(self, secret).await?, allow_exec_plugins).await?,
            None if self.conduct.tenant.is_none() => return Ok(self.clone()),
            None => self.clone(),
        };
        let tenant =
            self.conduct.tenant.clone().filter(|tenant| secret.is_none_or(|secret| !tenant.has_claimed(secret)));
        Ok(cluster.with(Conduct {
            tenure: self.conduct.tenure.clone(),
            is_acting: tenant.is_some(),
            is_planning: self.conduct.is_planning,
            tenant,
            ..Conduct::default()
        }))
    }

    pub fn tenant(&self) -> Option<&Arc<Tenant>> {
        self.conduct.tenant.as_ref()
    }

    /// The tenant whose bounds and rights apply to a request about this object.
    fn acting_tenant(&self, id: &ObjectId) -> Option<&Arc<Tenant>> {
        self.tenant().filter(|tenant| self.conduct.is_acting && !tenant.owns_in_system(id))
    }

    /// Call it before any write, to Git and the database too.
    pub fn check_tenure(&self) -> Result<()> {
        let lapsed = || {
            Problem::new("its Lease has lapsed, so it writes no more")
                .hint("another server may have taken over")
                .transient()
        };
        self.conduct.tenure.as_ref().is_none_or(Tenure::lasts).then_some(()).ok_or_else(lapsed)
    }

    pub(super) fn check_bounds(&self, id: &ObjectId) -> Result<(), ApiError> {
        match self.acting_tenant(id) {
            Some(tenant) if !id.namespace.is_empty() => tenant.check_object(id).map_err(forbidden),
            _ => Ok(()),
        }
    }

    /// The user to impersonate for a write. `None` for the few kinds that a tenant's role cannot write: Towpath writes
    /// those itself, and a render lets no tenant choose their content.
    pub(super) async fn writer_of(&self, id: &ObjectId) -> Result<Option<String>, ApiError> {
        let Some(tenant) = self.acting_tenant(id) else {
            return Ok(None);
        };
        tenant.check_object(id).map_err(forbidden)?;
        let is_stages_limit = matches!(id.kind.pair(), ("", "ResourceQuota" | "LimitRange")) && id.name == "stage";
        if id.kind.is_namespace() || id.kind.group == "towpath.dev" || is_stages_limit {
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

    /// Readies a namespace for the tenant, unless this is a plan. Returns whether the tenant has its rights there.
    pub async fn admit(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.admission(name).await? == Admission::Ready)
    }

    /// It is boxed because it writes, and every write asks for it.
    fn admission<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Admission, ApiError>> {
        Box::pin(self.admit_now(name))
    }

    async fn admit_now(&self, name: &str) -> Result<Admission, ApiError> {
        let is_fresh = lock(&self.conduct.admitted).get(name).is_some_and(|time| time.elapsed() < ADMISSION_LASTS);
        let Some(tenant) = self.tenant().filter(|_| self.conduct.is_acting && !is_fresh) else {
            return Ok(Admission::Ready);
        };
        tenant.check_namespace(name).map_err(forbidden)?;
        let own = self.with(Conduct { tenure: self.conduct.tenure.clone(), ..Conduct::default() });

        let Some(namespace) = own.get(&Resource::namespaces(), &ObjectId::namespace(name)).await? else {
            return Ok(Admission::NoNamespace);
        };
        if namespace.label(POD_SECURITY_LABEL).is_none() && !self.conduct.is_planning {
            let patch = json!({"metadata": {"labels": {POD_SECURITY_LABEL: tenant.pod_security}}});
            own.merge(&Resource::namespaces(), &namespace.id(), &patch).await?;
        }
        let bindings = Resource::role_bindings();
        let binding = json!({
            "apiVersion": bindings.api_version,
            "kind": bindings.kind,
            "metadata": {"name": BINDING, "namespace": name},
            "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": tenant.user()}],
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
        });
        let is_bound = async || {
            Ok::<_, ApiError>(
                own.get(&bindings, &binding.id()).await?.is_some_and(|live| live["subjects"] == binding["subjects"]),
            )
        };
        if tenant.service_account.is_none() && !namespace.is_terminating() && !is_bound().await? {
            if self.conduct.is_planning {
                return Ok(Admission::Unbound);
            }
            own.apply(&bindings, &binding, false).await?;
            // The server's authorizer learns of it through a watch.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        lock(&self.conduct.admitted).insert(name.to_owned(), Instant::now());
        Ok(Admission::Ready)
    }
}
