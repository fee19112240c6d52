//! The custom resources. Clusters keep these across releases, so fields are only ever added.
//!
//! Start with `staged_service.rs`, the record of one service in one stage.

pub mod events;
mod pools;
mod staged_service;
mod terraform_state;
mod workflow_run;

use kube::CustomResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

pub use pools::*;
pub use staged_service::*;
pub use terraform_state::*;
pub use workflow_run::*;

use towpath_core::object::Object;

pub const API_VERSION: &str = "towpath.dev/v1alpha1";
pub const SYSTEM_NAMESPACE: &str = "towpath-system";

/// Raise this with every change to a custom resource definition, so that an older Towpath never replaces a newer one's.
pub const REVISION: u32 = 2;
pub const REVISION_ANNOTATION: &str = "towpath.dev/revision";

/// Returns Towpath's custom resource definitions. That of StagedService comes first.
pub fn definitions() -> Vec<Value> {
    let mut staged_service = json!(StagedService::crd());
    // Only Towpath writes a record, and one write for spec and status keeps the two in step through a crash.
    staged_service.remove("/spec/versions/0/subresources");
    let mut terraform_state = json!(TerraformState::crd());
    let mut cluster_class = json!(ClusterClass::crd());
    let mut cluster_claim = json!(ClusterClaim::crd());
    let mut workflow_run = json!(WorkflowRun::crd());
    for definition in [&mut terraform_state, &mut cluster_class, &mut cluster_claim, &mut workflow_run] {
        drop_defaults(definition);
    }
    let immutable = |field: &str| {
        let rule = format!(
            "has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"
        );
        json!({"rule": rule, "message": "field is immutable", "fieldPath": format!(".{field}")})
    };
    let validations = json!([immutable("secret"), immutable("clusterLabels")]);
    cluster_claim.set(&format!("{SPEC_SCHEMA}/x-kubernetes-validations"), validations);

    let mut all = vec![staged_service, terraform_state, cluster_class, cluster_claim, workflow_run];
    for definition in &mut all {
        definition.set_metadata("annotations", REVISION_ANNOTATION, &REVISION.to_string());
    }
    all
}

const SPEC_SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";

pub fn class_spec_fields() -> Vec<String> {
    json!(ClusterClass::crd()).entries(&format!("{SPEC_SCHEMA}/properties")).map(|(name, _)| name.clone()).collect()
}

/// Removes the defaults from a schema, because the API server would write them into people's objects.
fn drop_defaults(schema: &mut Value) {
    match schema {
        Value::Object(map) => {
            map.remove("default");
            for value in map.values_mut() {
                drop_defaults(value);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_defaults(item);
            }
        }
        _ => {}
    }
}

/// Serializes a value as a person would write it, with no field that is null or empty.
pub fn compact(record: &impl Serialize) -> Value {
    fn trim(value: &mut Value) {
        match value {
            Value::Object(map) => {
                for inner in map.values_mut() {
                    trim(inner);
                }
                map.retain(|_, inner| !inner.is_null() && *inner != json!([]) && *inner != json!({}));
            }
            Value::Array(items) => {
                for item in items {
                    trim(item);
                }
            }
            _ => {}
        }
    }
    let mut value = json!(record);
    trim(&mut value);
    value
}

impl Condition {
    /// Returns a resource's only condition, `Ready`. It keeps the earlier transition time unless its status has
    /// changed.
    pub fn ready(before: &[Self], is_ready: bool, reason: &str, message: &str) -> Vec<Self> {
        let status = if is_ready { "True" } else { "False" };
        let since = before
            .first()
            .filter(|condition| condition.status == status)
            .map(|condition| condition.last_transition_time.clone());
        vec![Self {
            kind: "Ready".to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            last_transition_time: since
                .unwrap_or_else(|| chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true)),
        }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_within(part: &Value, whole: &Value) -> bool {
        match part {
            Value::Object(map) => map.iter().all(|(key, value)| is_within(value, &whole[key])),
            Value::Array(items) => items.iter().enumerate().all(|(place, item)| is_within(item, &whole[place])),
            _ => part == whole,
        }
    }

    fn through<T: Serialize + serde::de::DeserializeOwned>(object: &Value) -> Value {
        json!(T::deserialize(object).unwrap())
    }

    #[test]
    fn the_resources_of_every_release_are_read_with_no_field_lost() {
        let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures")).unwrap();
        let files = folders.filter_map(|folder| std::fs::read(folder.unwrap().path().join("resources.json")).ok());
        let mut kinds = std::collections::BTreeSet::new();
        for list in files.map(|bytes| serde_json::from_slice::<Value>(&bytes).unwrap()) {
            for object in list.items("/items") {
                let read = match object.text("/kind") {
                    "StagedService" => through::<StagedService>(object),
                    "TerraformState" => through::<TerraformState>(object),
                    "ClusterClass" => through::<ClusterClass>(object),
                    "ClusterClaim" => through::<ClusterClaim>(object),
                    _ => through::<WorkflowRun>(object),
                };
                assert!(["spec", "status"].iter().all(|part| is_within(&object[part], &read[part])), "{object}");
                kinds.insert(object.text("/kind").to_owned());
            }
        }
        assert_eq!(kinds.len(), definitions().len());
    }
}
