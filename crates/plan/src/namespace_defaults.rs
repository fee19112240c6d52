//! Recognises what controllers put into every namespace, and so nobody misses when a Namespace is deleted.

use std::collections::BTreeSet;

use serde_json::Value;

use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Query, Resource};

/// What Kubernetes, OpenShift and Istio make, by kind and name.
const WELL_KNOWN: [(&str, &str); 10] = [
    ("ServiceAccount", "default"),
    ("ConfigMap", "kube-root-ca.crt"),
    ("ConfigMap", "openshift-service-ca.crt"),
    ("ServiceAccount", "builder"),
    ("ServiceAccount", "deployer"),
    ("RoleBinding", "system:deployers"),
    ("RoleBinding", "system:image-builders"),
    ("RoleBinding", "system:image-pullers"),
    ("ConfigMap", "istio-ca-root-cert"),
    ("ConfigMap", "istio-ca-crl"),
];

/// The labels and annotations with which controllers mark a copy whose original is elsewhere.
const MARKS_OF_A_COPY: [&str; 7] = [
    "generate.kyverno.io/policy-name",
    "hnc.x-k8s.io/inherited-from",
    "olm.copiedFrom",
    "openshift.io/internal-registry-auth-token.service-account",
    "reflector.v1.k8s.emberstack.com/reflects",
    "replicator.v1.mittwald.de/replicated-at",
    "trust.cert-manager.io/bundle",
];

/// Each object costs a request. No controller puts this many into a namespace, so the Namespace stays in any case.
const MAX_OBJECTS_COMPARED: usize = 50;

/// Returns the objects without those that a controller puts into every namespace.
pub async fn leave_out<'a>(cluster: &Cluster, mut objects: Vec<&'a Value>) -> Result<Vec<&'a Value>> {
    objects.retain(|object| !is_well_known(object));
    if objects.len() > MAX_OBJECTS_COMPARED || objects.iter().all(|object| was_written_by_hand(object)) {
        return Ok(objects);
    }
    let discovery = cluster.discovery();
    let namespaces = cluster.objects(Resource::namespaces()).list(&Query::default().metadata()).await?;
    let mut remaining = Vec::new();
    for object in objects {
        let mut namesakes = Vec::new();
        if let Some(resource) = discovery.versions(&object.group_kind()).first() {
            // Without an answer the object counts as someone's own, which keeps the Namespace.
            namesakes =
                cluster.list(resource, &Query::default().named(object.name()).metadata()).await.unwrap_or_default();
        }
        if was_written_by_hand(object) || !is_everywhere(&namesakes, &namespaces) {
            remaining.push(object);
        }
    }
    Ok(remaining)
}

fn is_well_known(object: &Value) -> bool {
    let is_copy = MARKS_OF_A_COPY.iter().any(|key| object.label(key).or(object.annotation(key)).is_some());
    is_copy || (object.group_kind().is_built_in() && WELL_KNOWN.contains(&(object.text("/kind"), object.name())))
}

/// People may well give each namespace a Secret of the same name, each with a password of its own.
fn was_written_by_hand(object: &Value) -> bool {
    object.items("/metadata/managedFields").iter().any(|entry| entry.text("/manager").starts_with("kubectl"))
}

/// Controllers often leave Kubernetes' own namespaces out, but not `default`.
fn is_everywhere(namesakes: &[Value], namespaces: &[Value]) -> bool {
    let found_in: BTreeSet<&str> = namesakes.iter().map(Object::namespace).collect();
    let is_exempt = |namespace: &Value| namespace.is_terminating() || namespace.name().starts_with("kube-");
    found_in.len() > 1 && namespaces.iter().all(|namespace| is_exempt(namespace) || found_in.contains(namespace.name()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_is_everywhere_only_if_no_ordinary_namespace_lacks_it() {
        let namespaces = ["default", "kube-system", "shop-dev", "shop-production"];
        let namespaces = namespaces.map(|name| json!({"metadata": {"name": name}}));
        let is_in_all = |found_in: &[&str]| {
            let namesakes: Vec<Value> = found_in.iter().map(|name| json!({"metadata": {"namespace": name}})).collect();
            is_everywhere(&namesakes, &namespaces)
        };
        assert!(is_in_all(&["default", "shop-dev", "shop-production"]));
        assert!(!is_in_all(&["shop-dev", "shop-production"]));
        assert!(!is_in_all(&[]));
    }

    #[test]
    fn well_known_objects_are_known_by_kind_and_name_or_by_a_mark() {
        let object = |kind: &str, metadata: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
        assert!(is_well_known(&object("ServiceAccount", json!({"name": "default"}))));
        assert!(is_well_known(&object("ConfigMap", json!({"labels": {"trust.cert-manager.io/bundle": "ca"}}))));
        assert!(!is_well_known(&object("Secret", json!({"name": "default"}))));
    }
}
