//! Finds and moves a state that release 0.1.0 stored under a named workspace.
//!
//! That release let `TF_WORKSPACE=blue` select the Secret `tfstate-blue-<key>`. The state store now serves only
//! `tfstate-default-<key>`.

use serde_json::Value;

use super::{StateSecret, StateStore};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::blocking;
use towpath_kube::{Lease, Query};

pub struct WorkspaceState {
    secret: Value,
    state: Vec<u8>,
}

fn parse(state: &[u8]) -> Value {
    serde_json::from_slice(state).unwrap_or_default()
}

impl WorkspaceState {
    /// Returns the state with this lineage, if it is under a named workspace and not under the default one.
    pub async fn find(state_store: StateStore<'_>, lineage: &str) -> Result<Option<Self>> {
        let selector = format!("tfstateSecretSuffix={},tfstateWorkspace!=default", state_store.key);
        let secrets = state_store.secrets().list(&Query::within(state_store.namespace).labelled(selector)).await?;
        if secrets.is_empty() {
            return Ok(None);
        }
        let default = StateSecret(state_store).read().await?.unwrap_or_default();
        if parse(&default)["lineage"] == lineage {
            return Ok(None);
        }
        for secret in secrets {
            let packed = secret.clone();
            let state = blocking(move || StateSecret::unpack(&packed)).await??;
            if parse(&state)["lineage"] == lineage {
                return Ok(Some(Self { secret, state }));
            }
        }
        Ok(None)
    }

    /// The error for a preview, which may not write a state and so cannot move this one.
    pub(super) fn not_moved_yet(&self) -> Problem {
        Problem::new(format!("its state is still in {}, where `TF_WORKSPACE` once put it", self.secret.id()))
            .hint("run `towpath sync` for this service, or wait for its next drift check; the next run moves the state")
    }

    /// Moves the state to the default workspace. The old Secret is deleted, so that it can never pass for the current
    /// state.
    pub async fn move_to_default(self, state_store: StateStore<'_>) -> Result<()> {
        let namespace = state_store.namespace;
        let blocked =
            |reason: String| Problem::new(format!("cannot move its state from {}: {reason}", self.secret.id()));

        let leases = state_store.home.objects(Lease::resource());
        let lock_name = format!("lock-{}", self.secret.name());
        let lease = leases.get(namespace, &lock_name).await?.unwrap_or_default();
        if !lease.text("/spec/holderIdentity").is_empty() {
            return Err(blocked("it is locked".to_owned())
                .hint(format!("if nobody is using it, run `kubectl -n {namespace} delete lease {lock_name}`")));
        }
        let default = StateSecret(state_store).read().await?.unwrap_or_default();
        if !parse(&default).items("/resources").is_empty() {
            let name = state_store.state_secret();
            return Err(blocked(format!("Secret {name} holds another state with resources"))
                .hint(format!("save a copy of that Secret, and run `kubectl -n {namespace} delete secret {name}`")));
        }

        StateSecret(state_store).write(self.state).await?;
        state_store.secrets().delete(&self.secret).await?;
        leases.delete_named(namespace, &lock_name).await
    }
}
