//! Removes the Role by which every service account of a state store could read all of that state store, as release 0.1.0 had it.

use std::time::Duration;

use serde_json::Value;

use super::StateStore;
use super::access::TOKEN_VARIABLE;
use super::state_store::{OWNER_LABEL, RUNNER_ACCOUNT};
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Query, Resource};

const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Returns once the Role is gone from every state store. It stays while a Pod runs that has no other way to save its
/// state.
pub async fn remove_shared_roles(home: &Cluster) {
    retry_until_none_is_left(|| remove_unused(home)).await;
}

/// Even a refused request is tried again, since an operator may grant the missing right at any time.
async fn retry_until_none_is_left<F: Future<Output = Result<usize>>>(mut attempt: impl FnMut() -> F) {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(300));
    loop {
        match attempt().await {
            Ok(0) => return,
            Err(problem) if !problem.is_transient => {
                tracing::warn!("runner Pods may still be able to read every Terraform state: {problem}");
                tokio::time::sleep(backoff.next_delay()).await;
            }
            _ => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}

/// Removes the shared Roles that no Pod needs, and returns how many are still in use.
async fn remove_unused(home: &Cluster) -> Result<usize> {
    let bindings = home.objects(Resource::role_bindings());
    let query = Query { fields: format!("metadata.name={RUNNER_ACCOUNT}"), ..Query::default() };
    let mut in_use = 0;
    for binding in bindings.list(&query).await?.iter().filter(|binding| is_shared(binding)) {
        let pods =
            home.objects(Resource::pods()).list(&Query::within(binding.namespace()).labelled(OWNER_LABEL)).await?;
        if pods.iter().any(needs_shared_role) {
            in_use += 1;
        } else {
            home.objects(Resource::roles()).delete_named(binding.namespace(), RUNNER_ACCOUNT).await?;
            bindings.delete(binding).await?;
        }
    }
    Ok(in_use)
}

fn is_shared(binding: &Value) -> bool {
    StateStore::is_namespace(binding.namespace())
        && binding.text("/subjects/0/name") == format!("system:serviceaccounts:{}", binding.namespace())
}

fn needs_shared_role(pod: &Value) -> bool {
    let has_ended = matches!(pod.text("/status/phase"), "Failed" | "Succeeded");
    let has_token = pod.items("/spec/containers/0/env").iter().any(|variable| variable["name"] == TOKEN_VARIABLE);
    !has_ended && !has_token
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_core::problem::Problem;

    #[tokio::test]
    async fn a_refused_removal_is_tried_again() {
        let mut outcomes = vec![Ok(0), Err(Problem::new("forbidden"))];
        retry_until_none_is_left(|| std::future::ready(outcomes.pop().unwrap())).await;
        assert!(outcomes.is_empty());
    }
}
