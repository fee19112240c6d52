//! Finds the states whose TerraformState has gone although their infrastructure stays.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::record::StateRecord;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::DESTROY_ANNOTATION;
use towpath_kube::{Cluster, Query, Resource};
use towpath_terraform::StateStore;

/// This label is on each record that holds a copy of its TerraformState.
pub const HAS_COPY_LABEL: &str = "towpath.dev/has-object";

pub struct KeptState {
    /// The TerraformState as it last was, ready to be created again.
    pub object: Value,
    pub resources: u64,
}

/// The object without its status, and without what the API server gave it.
pub fn copy_of(object: &Value) -> Value {
    let mut copy = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "spec": object["spec"]});
    copy["metadata"] = json!({"namespace": object.namespace(), "name": object.name()});
    for section in ["labels", "annotations"] {
        for (key, value) in object["metadata"][section].entries("").filter(|(key, _)| *key != DESTROY_ANNOTATION) {
            copy.set_metadata(section, key, value.text(""));
        }
    }
    copy
}

/// Returns the kept states. `live` are the TerraformStates that were listed just before.
pub async fn kept_states(home: &Cluster, live: &[Value]) -> Result<Vec<KeptState>> {
    let live: HashSet<String> = live.iter().map(|state| StateStore::key_of(state.namespace(), state.name())).collect();
    let query = Query { metadata_only: true, ..Query::default().labelled(HAS_COPY_LABEL) };
    let mut kept = Vec::new();
    for record in home.objects(Resource::secrets()).list(&query).await? {
        let Some(key) = StateStore::key_of_record(&record).filter(|key| !live.contains(*key)) else { continue };
        let state_store = StateStore { home, namespace: record.namespace(), key };
        if let Some((StateRecord { object: Some(object), resources, .. }, _)) = state_store.read_record().await? {
            // A record's copy counts only if that object would use this very record.
            if StateStore::namespace_of(&object) == state_store.namespace
                && StateStore::key_of(object.namespace(), object.name()) == key
            {
                kept.push(KeptState { object, resources });
            }
        }
    }
    Ok(kept)
}
