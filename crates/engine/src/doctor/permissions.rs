//! Works out which permissions Towpath needs, and asks a cluster whether this user has them.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use serde_json::json;

use towpath_config::{Project, Source};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_kube::{Cluster, Lease, Lookup, ProjectState, Records, Resource};
use towpath_terraform::uploads::UPLOADS_NAMESPACE;
use towpath_terraform::{STATE_STORE_NAMESPACE, Settings};

const CLUSTER_WIDE: &str = "";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Permission {
    verb: &'static str,
    /// The resource as a Role names it, such as `pods` or `pods/log`.
    resource: String,
    group: String,
    namespace: String,
}

impl Permission {
    /// Describes what the permission is for, as in `deployments.apps in shop`.
    fn subject(&self) -> String {
        let kind = format!("{}.{}", self.resource, self.group);
        match self.namespace.as_str() {
            CLUSTER_WIDE => format!("{} cluster-wide", kind.trim_end_matches('.')),
            namespace => format!("{} in {namespace}", kind.trim_end_matches('.')),
        }
    }
}

fn on(resource: &Resource, namespace: &str, verbs: &[&'static str]) -> Vec<Permission> {
    let group = resource.group_kind().group;
    let permission = |verb| Permission {
        verb,
        resource: resource.plural.clone(),
        group: group.clone(),
        namespace: namespace.to_owned(),
    };
    verbs.iter().copied().map(permission).collect()
}

/// A controller follows its kind in every namespace, and writes its status.
fn to_control(resource: Resource, more_verbs: &[&'static str]) -> Vec<Permission> {
    let mut needed = on(&resource, CLUSTER_WIDE, &["get", "list", "watch"]);
    needed.extend(on(&resource, CLUSTER_WIDE, more_verbs));
    needed.extend(on(
        &Resource { plural: format!("{}/status", resource.plural), ..resource },
        CLUSTER_WIDE,
        &["update"],
    ));
    needed
}

pub fn for_records(home: &Cluster) -> BTreeSet<Permission> {
    let is_installed = home.discovery().serves(&Records::resource().group_kind());
    let needed = [
        on(&Records::resource(), SYSTEM_NAMESPACE, &["get", "list", "watch", "create", "update", "delete"]),
        on(&Lease::resource(), SYSTEM_NAMESPACE, &["get", "create", "update"]),
        on(&ProjectState::resource(), SYSTEM_NAMESPACE, &["get", "list", "watch", "create", "patch"]),
        on(&Resource::secrets(), SYSTEM_NAMESPACE, &["get", "create"]),
        on(&Resource::definitions(), CLUSTER_WIDE, if is_installed { &[] } else { &["create", "patch"] }),
    ];
    needed.into_iter().flatten().collect()
}

/// Empty for a project that has nothing for them.
pub fn for_controllers(project: &Project, terraform: &Settings) -> BTreeSet<Permission> {
    let has = |is_wanted: fn(&Source) -> bool| {
        let mut inputs = project.placements.values().filter_map(|placement| placement.inputs.as_ref().ok());
        inputs.any(|inputs| is_wanted(&inputs.source))
    };
    let has_pools = has(|source| matches!(source, Source::Pools(_) | Source::Claim { .. }));
    let mut needed = BTreeSet::new();
    if has_pools || has(|source| matches!(source, Source::Terraform(_))) {
        needed.extend(to_control(Resource::terraform_states(), &["patch"]));
        needed.extend(on(&Resource::definitions(), CLUSTER_WIDE, &["get", "list", "watch"]));
        needed.extend(on(&Resource::secrets(), CLUSTER_WIDE, &["list", "watch"]));
        needed.extend(on(&Resource::secrets(), STATE_STORE_NAMESPACE, &["get", "create", "update", "patch", "delete"]));
        needed.extend(on(&Lease::resource(), STATE_STORE_NAMESPACE, &["get", "create", "patch", "delete"]));
        if terraform.in_pod {
            needed.extend(on(&Resource::pods(), STATE_STORE_NAMESPACE, &["get", "list", "create", "delete"]));
            for resource in [Resource::service_accounts(), Resource::roles(), Resource::role_bindings()] {
                needed.extend(on(&resource, STATE_STORE_NAMESPACE, &["get", "create", "delete"]));
            }
            let tokens = Resource::known("v1", "TokenRequest", "serviceaccounts/token", true);
            needed.extend(on(&tokens, STATE_STORE_NAMESPACE, &["create"]));
            needed.extend(on(&Resource::role_bindings(), CLUSTER_WIDE, &["list"]));
            needed.extend(on(&Resource::role_bindings(), UPLOADS_NAMESPACE, &["get", "create", "delete"]));
            needed.extend(on(&Resource::roles(), UPLOADS_NAMESPACE, &["create"]));
            needed.extend(on(&Resource::secrets(), UPLOADS_NAMESPACE, &["get", "create", "delete"]));
        }
    }
    if has_pools {
        needed.extend(on(&Resource::terraform_states(), CLUSTER_WIDE, &["create", "delete"]));
        needed.extend(to_control(Resource::cluster_classes(), &["patch"]));
        needed.extend(to_control(Resource::cluster_claims(), &["patch", "delete"]));
    }
    if has(|source| matches!(source, Source::Targets(_))) {
        needed.extend(to_control(Resource::workflow_runs(), &["patch"]));
    }
    needed
}

pub fn for_objects(cluster: &Cluster, objects: &BTreeSet<ObjectId>) -> BTreeSet<Permission> {
    let discovery = cluster.discovery();
    let mut needed = BTreeSet::new();
    for id in objects {
        if let Lookup::Served(resource) = discovery.find("", &id.kind) {
            needed.extend(on(resource, &id.namespace, &["get", "list", "watch", "create", "patch", "delete"]));
        }
        if id.kind.is_workload() {
            // To explain its health, and to leave its replicas to an autoscaler.
            for resource in [Resource::pods(), Resource::events(), Resource::autoscalers()] {
                needed.extend(on(&resource, &id.namespace, &["list"]));
            }
        }
    }
    needed
}

pub async fn check(cluster: &Cluster, needed: BTreeSet<Permission>) -> Result<String> {
    let reviews =
        Resource::known("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", false);
    let ask = async |Permission { verb, resource, group, namespace }: &Permission| {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let attributes = json!({
            "verb": verb, "resource": resource, "subresource": subresource, "group": group, "namespace": namespace,
        });
        let spec = json!({"resourceAttributes": attributes});
        let review = json!({"apiVersion": reviews.api_version, "kind": reviews.kind, "spec": spec});
        cluster.create(&reviews, &review, false).await.map(|answer| answer.at("/status/allowed") == true)
    };
    let answers =
        try_join_all(needed.iter().map(ask)).await.map_err(|error| error.while_trying("ask for permissions"))?;
    let mut missing: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (permission, _) in needed.iter().zip(answers).filter(|(_, is_allowed)| !is_allowed) {
        missing.entry(permission.subject()).or_default().push(permission.verb);
    }
    let missing: Vec<String> = missing.iter().map(|(what, verbs)| format!("{} on {what}", verbs.join("/"))).collect();
    if missing.is_empty() {
        return Ok(format!("all {} granted", needed.len()));
    }
    Err(Problem::new(format!("missing {}", list(&missing, 40)))
        .hint("grant these with a Role or ClusterRole bound to this user"))
}
