//! Decides whether a kind is namespaced or cluster-scoped, and sets or removes an object's namespace to match.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::Declared;
use towpath_core::object::{GroupKind, Object, defined_kind};
use towpath_kube::Discovery;

/// The built-in kinds that have no namespace, for when there is no cluster to ask.
const CLUSTER_SCOPED: [(&str, &[&str]); 13] = [
    ("", &["Namespace", "Node", "PersistentVolume"]),
    (
        "admissionregistration.k8s.io",
        &[
            "MutatingAdmissionPolicy",
            "MutatingAdmissionPolicyBinding",
            "MutatingWebhookConfiguration",
            "ValidatingAdmissionPolicy",
            "ValidatingAdmissionPolicyBinding",
            "ValidatingWebhookConfiguration",
        ],
    ),
    ("apiextensions.k8s.io", &["CustomResourceDefinition"]),
    ("apiregistration.k8s.io", &["APIService"]),
    ("certificates.k8s.io", &["CertificateSigningRequest", "ClusterTrustBundle"]),
    ("flowcontrol.apiserver.k8s.io", &["FlowSchema", "PriorityLevelConfiguration"]),
    ("networking.k8s.io", &["IngressClass", "IPAddress", "ServiceCIDR"]),
    ("node.k8s.io", &["RuntimeClass"]),
    ("policy", &["PodSecurityPolicy"]),
    ("rbac.authorization.k8s.io", &["ClusterRole", "ClusterRoleBinding"]),
    ("resource.k8s.io", &["DeviceClass", "ResourceSlice"]),
    ("scheduling.k8s.io", &["PriorityClass"]),
    ("storage.k8s.io", &["CSIDriver", "CSINode", "StorageClass", "VolumeAttachment", "VolumeAttributesClass"]),
];

#[derive(Default)]
pub struct Scopes {
    discovery: Option<Arc<Discovery>>,
    /// Whether each kind that a rendered CustomResourceDefinition defines is namespaced.
    defined: HashMap<GroupKind, bool>,
}

impl Scopes {
    pub fn new(discovery: Option<Arc<Discovery>>) -> Self {
        Self { discovery, defined: HashMap::new() }
    }

    /// Takes note of the CustomResourceDefinitions among `objects`.
    pub fn learn<'a>(&mut self, objects: impl IntoIterator<Item = &'a Declared>) {
        self.defined.extend(objects.into_iter().filter_map(|object| defined_kind(&object.value)));
    }

    pub fn has_custom_kinds(&self) -> bool {
        !self.defined.is_empty()
    }

    fn is_namespaced(&self, kind: &GroupKind) -> bool {
        let served = self.discovery.as_ref().and_then(|discovery| discovery.is_namespaced(kind));
        let is_listed =
            || CLUSTER_SCOPED.iter().any(|(group, kinds)| *group == kind.group && kinds.contains(&kind.kind.as_str()));
        served.or_else(|| self.defined.get(kind).copied()).unwrap_or_else(|| !is_listed())
    }

    /// Returns whether a namespaced object lacks a namespace, or a cluster-scoped object has one.
    pub fn is_misplaced(&self, object: &Value) -> bool {
        self.is_namespaced(&object.group_kind()) == object.text("/metadata/namespace").is_empty()
    }

    /// Sets `namespace` on a namespaced object that has none, and removes the namespace of a cluster-scoped object.
    pub fn place(&self, object: &mut Value, namespace: &str) {
        if !self.is_namespaced(&object.group_kind()) {
            object.remove("/metadata/namespace");
        } else if object.text("/metadata/namespace").is_empty() {
            object.set("/metadata/namespace", namespace.into());
        }
    }
}
