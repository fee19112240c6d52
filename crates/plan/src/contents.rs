//! Finds the objects that deleting a Namespace or a custom resource definition would take along, and that are a reason
//! to hold that delete.

use std::collections::{HashMap, HashSet};

use futures::future::try_join_all;
use serde_json::Value;

use super::{ClusterCache, fields, holds, namespace_defaults};
use towpath_core::object::{Object, ObjectId, ServiceId, defined_kind};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_kube::{Discovery, Query, Resource};

const MAX_NAMES_IN_A_REASON: usize = 10;

/// An object that would be lost together with another.
pub struct LostObject {
    pub id: ObjectId,
    pub uid: String,
    pub is_marked_to_stay: bool,
}

impl LostObject {
    /// The order is fixed, so that a hold over these objects keeps its id.
    pub fn sorted<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Vec<Self> {
        let item = |object: &Value| Self {
            id: object.id(),
            uid: object.uid().to_owned(),
            is_marked_to_stay: holds::is_marked_to_stay(object),
        };
        let mut items: Vec<Self> = objects.into_iter().map(item).collect();
        items.sort_by(|a, b| a.id.cmp(&b.id));
        items.dedup_by(|a, b| a.id == b.id);
        items
    }

    pub fn names(items: &[Self]) -> String {
        list(&items.iter().map(|item| &item.id).collect::<Vec<_>>(), MAX_NAMES_IN_A_REASON)
    }

    /// The subject of a hold over `first` and these objects. A confirmation then covers no object that comes later.
    pub fn subject(first: &str, items: &[Self]) -> String {
        let uids = items.iter().map(|item| item.uid.as_str());
        std::iter::once(first).chain(uids).collect::<Vec<_>>().join(" ")
    }
}

/// Returns the volume claims, everything that is marked to stay, and everything that is not the stage's own.
/// `also_deleted` has the UIDs of the objects that Towpath is removing.
pub async fn of(
    live: &ClusterCache,
    me: &ServiceId,
    container: &Value,
    also_deleted: &HashSet<String>,
) -> Result<Vec<LostObject>> {
    let unreadable = format!("see what {} holds", container.id());
    // A kind that was defined a moment ago may have objects already.
    let discovery = live.cluster.discover().await.map_err(|error| error.while_trying(&unreadable))?;
    let defined = defined_kind(container);
    let (resources, namespace): (Vec<&Resource>, &str) = match &defined {
        Some((kind, _)) => (discovery.versions(kind).iter().take(1).collect(), ""),
        None => (discovery.namespace_contents().collect(), container.name()),
    };
    // The metrics APIs store no objects.
    let unavailable = discovery.unavailable_groups().iter().find(|group| !group.ends_with("metrics.k8s.io"));
    if let (Some(group), None) = (unavailable, &defined) {
        let problem = Problem::new(format!("cannot {unreadable}: the API {group} is unavailable"));
        return Err(problem.hint("fix its server, or delete its APIService"));
    }
    let query = Query::within(namespace).metadata();
    let lists = try_join_all(resources.into_iter().map(|resource| live.cluster.list(resource, &query))).await;
    let objects = lists.map_err(|error| error.while_trying(&unreadable))?.concat();

    let contents = Contents {
        project: &live.summarizer.project,
        stage: &me.stage,
        container,
        discovery: &discovery,
        also_deleted,
        by_uid: objects.iter().map(|object| (object.uid(), object)).collect(),
    };
    let mut at_stake = Vec::new();
    let mut strangers = Vec::new();
    for object in &objects {
        match contents.judge(object) {
            Verdict::AtStake => at_stake.push(object),
            Verdict::SomeoneElses => strangers.push(object),
            Verdict::MayGo => {}
        }
    }
    at_stake.extend(namespace_defaults::leave_out(&live.cluster, strangers).await?);
    Ok(LostObject::sorted(at_stake))
}

#[derive(Debug, PartialEq)]
enum Verdict {
    AtStake,
    /// It is at stake, unless a controller puts it into every namespace.
    SomeoneElses,
    MayGo,
}

struct Contents<'a> {
    project: &'a str,
    stage: &'a str,
    container: &'a Value,
    discovery: &'a Discovery,
    also_deleted: &'a HashSet<String>,
    by_uid: HashMap<&'a str, &'a Value>,
}

impl Contents<'_> {
    fn judge(&self, object: &Value) -> Verdict {
        let kind = object.group_kind();
        if object.is_terminating() {
            return Verdict::MayGo;
        }
        if kind.is_volume_claim() || holds::is_marked_to_stay(object) {
            return Verdict::AtStake;
        }
        if let Some(owner) = fields::owner(object) {
            let is_the_stages = owner.project == self.project && owner.service.stage == self.stage;
            return if is_the_stages { Verdict::MayGo } else { Verdict::AtStake };
        }
        if kind.is_infrastructure() || self.container.group_kind().is_definition() {
            return Verdict::AtStake;
        }
        if is_bookkeeping(object) || fields::was_written_by_towpath(object) || self.goes_with_its_owners(object) {
            return Verdict::MayGo;
        }
        Verdict::SomeoneElses
    }

    /// An owner in the same namespace is judged by itself, or is gone. Only an owner outside it can stay behind.
    fn goes_with_its_owners(&self, object: &Value) -> bool {
        let owners = object.items("/metadata/ownerReferences");
        let goes = |owner: &Value| {
            let uid = owner.text("/uid");
            self.by_uid.contains_key(uid)
                || uid == self.container.uid()
                || self.also_deleted.contains(uid)
                || self.discovery.is_namespaced(&owner.group_kind()) != Some(false)
        };
        !owners.is_empty() && owners.iter().all(goes)
    }
}

/// Whether the object only serves another one, although it has no owner reference to say so.
fn is_bookkeeping(object: &Value) -> bool {
    match object.group_kind().pair() {
        ("coordination.k8s.io", "Lease") => true,
        ("", "Endpoints") => {
            let mut managers = object.items("/metadata/managedFields").iter().map(|entry| entry.text("/manager"));
            managers.all(|manager| matches!(manager, "kube-controller-manager" | "k3s"))
        }
        // The objects of a Helm release are judged by themselves, and its history is of no use without them.
        ("", "Secret") if object.name().starts_with("sh.helm.release.") => true,
        ("", "Secret") => object.annotation("kubernetes.io/service-account.name").is_some(),
        ("", "ConfigMap") => object.annotation("control-plane.alpha.kubernetes.io/leader").is_some(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_someone_else_would_miss_keeps_a_namespace() {
        let object = |api_version: &str, kind: &str, metadata: Value| json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        let owned = json!({"ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", "uid": "gone"}]});
        let cases = [
            (object("v1", "Secret", json!({})), Verdict::SomeoneElses),
            (object("example.com/v1", "Widget", json!({})), Verdict::SomeoneElses),
            (object("v1", "PersistentVolumeClaim", owned.clone()), Verdict::AtStake),
            (object("apps/v1", "ReplicaSet", owned), Verdict::MayGo),
            (object("coordination.k8s.io/v1", "Lease", json!({})), Verdict::MayGo),
            (
                object("v1", "Endpoints", json!({"managedFields": [{"manager": "kube-controller-manager"}]})),
                Verdict::MayGo,
            ),
            (object("v1", "Endpoints", json!({"managedFields": [{"manager": "kubectl"}]})), Verdict::SomeoneElses),
            (object("v1", "Secret", json!({"name": "sh.helm.release.v1.web.v1"})), Verdict::MayGo),
            (object("v1", "Secret", json!({"deletionTimestamp": "2030-01-01T00:00:00Z"})), Verdict::MayGo),
            (object("v1", "Secret", json!({"managedFields": [{"manager": "towpath"}]})), Verdict::MayGo),
        ];
        let contents = Contents {
            project: "shop",
            stage: "dev",
            container: &object("v1", "Namespace", json!({"uid": "namespace"})),
            discovery: &Discovery::default(),
            also_deleted: &HashSet::new(),
            by_uid: HashMap::new(),
        };
        for (object, expected) in cases {
            assert_eq!(contents.judge(&object), expected, "{object}");
        }
    }
}
