//! What people ask of a state. Each request is an annotation with the id of what it is about, so kubectl can make it too.

use serde_json::Value;

use super::record::StateRecord;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::{ABANDON_ANNOTATION, CONFIRM_ANNOTATION, UNLOCK_ANNOTATION};
use towpath_kube::{Cluster, Query, Resource};
use towpath_terraform::{Run, StateStore};

pub const REQUESTS: [&str; 3] = [CONFIRM_ANNOTATION, UNLOCK_ANNOTATION, ABANDON_ANNOTATION];

async fn request(home: &Cluster, annotation: &str, field: &str, id: &str) -> Result<Option<Value>> {
    let states = home.objects(Resource::terraform_states());
    match states.list(&Query::default()).await?.iter().find(|state| state.at(field) == id) {
        Some(state) => states.annotate(state, annotation, Some(id)).await.map(Some),
        None => Ok(None),
    }
}

/// Returns the state whose saved plan has this hold, if any has.
pub async fn confirm(home: &Cluster, hold: &str) -> Result<Option<Value>> {
    request(home, CONFIRM_ANNOTATION, "/status/hold/id", hold).await
}

/// Returns the state that this lock is in the way of, if any.
pub async fn unlock(home: &Cluster, lock: &str) -> Result<Option<Value>> {
    request(home, UNLOCK_ANNOTATION, "/status/lock/id", lock).await
}

/// Returns the run that is under way, or else the last run that failed or found something to do.
pub async fn shown_run(home: &Cluster, state: &Value) -> Result<Option<Run>> {
    let key = StateStore::key_of(state.namespace(), state.name());
    let namespace = &StateStore::namespace_of(state);
    let Some((record, _)) = StateStore { home, namespace, key: &key }.read_record::<StateRecord>().await? else {
        return Ok(None);
    };
    match Run::read(home, namespace, &Run::name(&key, record.runs + 1)).await? {
        None => Run::read(home, namespace, &Run::name(&key, record.shown_run)).await,
        under_way => Ok(under_way),
    }
}

/// The archive of the module that the state was last given, if the state store has one.
pub async fn wanted_module(state_store: StateStore<'_>) -> Result<Option<Vec<u8>>> {
    match state_store.read_record::<StateRecord>().await?.and_then(|(record, _)| record.wanted) {
        Some(inputs) => state_store.get(&inputs.module).await.map(Some),
        None => Ok(None),
    }
}
