//! Kinds as a server serves them, and the paths of their objects and lists.

use std::fmt::Write;

use towpath_core::object::{GroupKind, ObjectId};
use towpath_crds::API_VERSION;

/// A kind at one version, as the server serves it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Resource {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub is_namespaced: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Query {
    /// An empty namespace selects all namespaces.
    pub namespace: String,
    pub labels: String,
    pub fields: String,
    pub metadata_only: bool,
    /// If this is set, a list ends after at most so many objects.
    pub only_first: Option<usize>,
}

impl Resource {
    pub fn known(api_version: &str, kind: &str, plural: &str, is_namespaced: bool) -> Self {
        Self { api_version: api_version.to_owned(), kind: kind.to_owned(), plural: plural.to_owned(), is_namespaced }
    }

    pub fn namespaces() -> Self {
        Self::known("v1", "Namespace", "namespaces", false)
    }

    pub fn secrets() -> Self {
        Self::known("v1", "Secret", "secrets", true)
    }

    pub fn config_maps() -> Self {
        Self::known("v1", "ConfigMap", "configmaps", true)
    }

    pub fn volume_claims() -> Self {
        Self::known("v1", "PersistentVolumeClaim", "persistentvolumeclaims", true)
    }

    pub fn volumes() -> Self {
        Self::known("v1", "PersistentVolume", "persistentvolumes", false)
    }

    pub fn pods() -> Self {
        Self::known("v1", "Pod", "pods", true)
    }

    pub fn events() -> Self {
        Self::known("v1", "Event", "events", true)
    }

    pub fn service_accounts() -> Self {
        Self::known("v1", "ServiceAccount", "serviceaccounts", true)
    }

    pub fn roles() -> Self {
        Self::known("rbac.authorization.k8s.io/v1", "Role", "roles", true)
    }

    pub fn role_bindings() -> Self {
        Self::known("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings", true)
    }

    pub fn autoscalers() -> Self {
        Self::known("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", true)
    }

    pub fn terraform_states() -> Self {
        Self::known(API_VERSION, "TerraformState", "terraformstates", true)
    }

    pub fn cluster_classes() -> Self {
        Self::known(API_VERSION, "ClusterClass", "clusterclasses", true)
    }

    pub fn cluster_claims() -> Self {
        Self::known(API_VERSION, "ClusterClaim", "clusterclaims", true)
    }

    pub fn workflow_runs() -> Self {
        Self::known(API_VERSION, "WorkflowRun", "workflowruns", true)
    }

    pub fn definitions() -> Self {
        Self::known("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", false)
    }

    pub fn group_kind(&self) -> GroupKind {
        GroupKind::new(&self.api_version, &self.kind)
    }

    pub fn id(&self, namespace: &str, name: &str) -> ObjectId {
        ObjectId::new(&self.api_version, &self.kind, namespace, name)
    }

    pub(super) fn collection(&self, namespace: &str) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        match namespace {
            _ if !self.is_namespaced || namespace.is_empty() => format!("/{root}/{}/{}", self.api_version, self.plural),
            _ => format!("/{root}/{}/namespaces/{}/{}", self.api_version, encode(namespace), self.plural),
        }
    }

    pub(super) fn path(&self, id: &ObjectId) -> String {
        format!("{}/{}", self.collection(&id.namespace), encode(&id.name))
    }

    pub(super) fn selection(&self, query: &Query) -> String {
        format!(
            "{}?labelSelector={}&fieldSelector={}",
            self.collection(&query.namespace),
            encode(&query.labels),
            encode(&query.fields)
        )
    }
}

impl Query {
    pub fn within(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..Self::default() }
    }

    /// Asks only for the objects' metadata.
    pub fn metadata(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { fields: format!("metadata.name={name}"), ..self }
    }

    pub fn labelled(self, labels: impl Into<String>) -> Self {
        Self { labels: labels.into(), ..self }
    }
}

pub(super) fn encode(text: &str) -> String {
    let mut encoded = String::new();
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            let _ = write!(encoded, "%{byte:02X}");
        }
    }
    encoded
}
