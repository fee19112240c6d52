//! Prepares a namespace for a tenant, by giving it a Pod Security level and binding the tenant's user to `admin` in it.

use std::time::Duration;

use futures::future::BoxFuture;
use serde_json::json;
use tokio::time::Instant;

use super::write_guard::{WriteGuard, forbidden};
use super::{ApiError, Cluster, Resource};
use crate::tenant::POD_SECURITY_LABEL;
use towpath_core::object::{Object, ObjectId};
use towpath_io::threads::lock;

const ROLE_BINDING_NAME: &str = "towpath-project";
/// A namespace is checked again after this long, since someone may have recreated it or removed the role binding.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Whether a tenant can act in a namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Admission {
    Ready,
    NoNamespace,
    /// The namespace lacks the tenant's role binding, which a plan does not make.
    Unbound,
}

impl Cluster {
    /// Prepares a namespace for the tenant, unless this is a plan. Returns whether the tenant has its rights there.
    pub async fn admit(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.admission(name).await? == Admission::Ready)
    }

    /// The future is boxed because it is recursive: preparing a namespace writes, and every write calls this first.
    pub(super) fn admission<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Admission, ApiError>> {
        Box::pin(self.prepare_namespace(name))
    }

    async fn prepare_namespace(&self, name: &str) -> Result<Admission, ApiError> {
        let guard = &self.write_guard;
        let was_just_checked = lock(&guard.admitted).get(name).is_some_and(|time| time.elapsed() < RECHECK_INTERVAL);
        if was_just_checked || !guard.impersonates_tenant {
            return Ok(Admission::Ready);
        }
        let Some(tenant) = self.tenant() else {
            return Ok(Admission::Ready);
        };
        tenant.check_namespace(name).map_err(forbidden)?;
        let as_towpath =
            self.with_guard(WriteGuard { lease_deadline: guard.lease_deadline.clone(), ..WriteGuard::default() });

        let Some(namespace) = as_towpath.get(&Resource::namespaces(), &ObjectId::namespace(name)).await? else {
            return Ok(Admission::NoNamespace);
        };
        if namespace.label(POD_SECURITY_LABEL).is_none() && !guard.is_planning {
            let patch = json!({"metadata": {"labels": {POD_SECURITY_LABEL: tenant.pod_security}}});
            as_towpath.merge(&Resource::namespaces(), &namespace.id(), &patch).await?;
        }
        if tenant.service_account.is_none() && !namespace.is_terminating() {
            let bindings = Resource::role_bindings();
            let binding = json!({
                "apiVersion": bindings.api_version,
                "kind": bindings.kind,
                "metadata": {"name": ROLE_BINDING_NAME, "namespace": name},
                "subjects": [{"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": tenant.user()}],
                "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "admin"},
            });
            let live = as_towpath.get(&bindings, &binding.id()).await?;
            let is_bound = live.is_some_and(|live| live["subjects"] == binding["subjects"]);
            if !is_bound {
                if guard.is_planning {
                    return Ok(Admission::Unbound);
                }
                as_towpath.apply(&bindings, &binding, false).await?;
                // The server's authorizer learns of the binding through a watch, which takes a moment.
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
        lock(&guard.admitted).insert(name.to_owned(), Instant::now());
        Ok(Admission::Ready)
    }
}
