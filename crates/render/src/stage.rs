//! Builds the objects that belong to a stage itself: its Namespace, its quota and the `cap-values` ConfigMap.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::declared::{Declared, Provenance};

/// Each entry is a resource, with the default request and the default limit for a container that states none.
const DEFAULTS: [(&str, &str, &str); 3] =
    [("cpu", "100m", "1"), ("memory", "128Mi", "1Gi"), ("ephemeral-storage", "64Mi", "1Gi")];

pub fn objects(
    namespace: &str,
    quota: &BTreeMap<String, String>,
    cap_values: &BTreeMap<String, String>,
    settings_file: &str,
) -> Vec<Declared> {
    let mut objects = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})];
    if !quota.is_empty() {
        let metadata = json!({"name": "stage", "namespace": namespace});
        objects
            .push(json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": quota}}));
        let spec = json!({"limits": [defaults(quota)]});
        objects.push(json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": spec}));
    }
    if !cap_values.is_empty() {
        let metadata = json!({"name": "cap-values", "namespace": "kube-system"});
        objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": cap_values}));
    }
    objects.into_iter().map(|object| Declared::new(object, Provenance::Path(settings_file.to_owned()))).collect()
}

/// A quota rejects a Pod that leaves out what it counts. Limits get defaults only where it counts them, since a
/// default limit below a container's own request makes that Pod invalid.
fn defaults(quota: &BTreeMap<String, String>) -> Value {
    let mut range = json!({"type": "Container"});
    for (resource, request, limit) in DEFAULTS {
        if resource != "ephemeral-storage" || quota.keys().any(|key| key.ends_with(resource)) {
            range["defaultRequest"][resource] = request.into();
        }
        if quota.contains_key(&format!("limits.{resource}")) {
            range["default"][resource] = limit.into();
        }
    }
    range
}
