//! Works out which data Kubernetes' garbage collector would delete together with an object.
//!
//! An operator marks what it makes with owner references. A volume claim may thus belong to a custom object, directly
//! or through a StatefulSet, and goes once all of its owners have gone.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::sync::OnceCell;

use super::contents::LostObject;
use super::holds;
use towpath_core::object::{GroupKind, Object};
use towpath_core::problem::Result;
use towpath_io::threads::lock;
use towpath_kube::{ApiError, Cluster, Lookup, Query, Resource};

/// Reads each namespace once, however many of its objects are deleted.
#[derive(Default)]
pub struct Cascades {
    /// By namespace. The empty name stands for the whole cluster.
    graphs: Mutex<HashMap<String, Arc<GraphCell>>>,
}

type GraphCell = OnceCell<Result<OwnerGraph, ApiError>>;

impl Cascades {
    /// The objects with data that would go with `object`. `also_deleted` has the UIDs of what else is being removed.
    pub async fn of(
        &self,
        cluster: &Cluster,
        object: &Value,
        also_deleted: &HashSet<String>,
    ) -> Result<Vec<LostObject>> {
        let cell = lock(&self.graphs).entry(object.namespace().to_owned()).or_default().clone();
        match cell.get_or_init(|| OwnerGraph::read(cluster, object.namespace())).await {
            Ok(graph) => Ok(graph.deleted_with(object.uid(), also_deleted)),
            // A user who may deploy only ConfigMaps and Deployments needs no right to list volume claims.
            Err(error) if error.is(403) && !usually_owns_data(&object.group_kind()) => Ok(Vec::new()),
            Err(error) => Err(error.while_trying(format_args!("see what {} owns", object.id()))),
        }
    }
}

/// Whether Kubernetes or an operator is likely to make an object of this kind the owner of a volume claim.
pub fn usually_owns_data(kind: &GroupKind) -> bool {
    !kind.is_built_in() || kind.is_stateful_set()
}

/// The objects that hold data, and all their owners. It has only their metadata.
#[derive(Default)]
struct OwnerGraph {
    by_uid: HashMap<String, Value>,
    /// For an object's UID, the UIDs of the objects that name it as an owner.
    dependents: HashMap<String, Vec<String>>,
}

fn owners(object: &Value) -> &[Value] {
    object.items("/metadata/ownerReferences")
}

fn holds_data(object: &Value) -> bool {
    let kind = object.group_kind();
    if kind.is_volume_claim() {
        // The claim of an ephemeral volume is its Pod's scratch space.
        return !owners(object).iter().any(|owner| owner.group_kind().pair() == ("", "Pod"));
    }
    matches!(kind.pair(), ("", "PersistentVolume" | "Namespace") | ("towpath.dev", "TerraformState" | "ClusterClaim"))
}

impl OwnerGraph {
    /// Lists the kinds that hold data, then the kinds of their owners, and so on upwards.
    async fn read(cluster: &Cluster, namespace: &str) -> Result<Self, ApiError> {
        let discovery = cluster.discovery();
        let mut to_list = vec![Resource::volume_claims()];
        if namespace.is_empty() {
            to_list.extend([Resource::volumes(), Resource::namespaces()]);
        }
        for resource in [Resource::terraform_states(), Resource::cluster_claims()] {
            if discovery.serves(&resource.group_kind()) {
                to_list.push(resource);
            }
        }
        let mut known_kinds: BTreeSet<GroupKind> = to_list.iter().map(Resource::group_kind).collect();
        let mut graph = Self::default();
        while let Some(resource) = to_list.pop() {
            let objects = match cluster.list(&resource, &Query::within(namespace).metadata()).await {
                // Whoever has no rights on Towpath's own kinds does not use them.
                Err(error) if error.is(403) && resource.group_kind().is_infrastructure() => continue,
                listed => listed?,
            };
            for object in objects {
                for owner in owners(&object) {
                    let kind = owner.group_kind();
                    match discovery.find(owner.api_version(), &kind) {
                        Lookup::Served(resource) if known_kinds.insert(kind.clone()) => to_list.push(resource.clone()),
                        Lookup::Unknown => {
                            return Err(ApiError::unanswered(format!("the API of {kind} is unavailable")));
                        }
                        _ => {}
                    }
                }
                graph.add(object);
            }
        }
        Ok(graph)
    }

    fn add(&mut self, mut object: Value) {
        object.remove("/metadata/managedFields");
        for owner in owners(&object) {
            self.dependents.entry(owner.text("/uid").to_owned()).or_default().push(object.uid().to_owned());
        }
        self.by_uid.insert(object.uid().to_owned(), object);
    }

    fn deleted_with(&self, root: &str, also_deleted: &HashSet<String>) -> Vec<LostObject> {
        let mut going: Vec<&Value> = Vec::new();
        let mut visited = HashSet::from([root]);
        let mut parents = vec![root];
        while let Some(parent) = parents.pop() {
            for uid in self.dependents.get(parent).into_iter().flatten() {
                if visited.insert(uid) && !self.survives(uid, root, also_deleted) {
                    parents.push(uid);
                    going.extend(self.by_uid.get(uid));
                }
            }
        }
        let namespaces = going.iter().filter(|object| object.group_kind().is_namespace());
        let namespaces: HashSet<&str> = namespaces.map(|namespace| namespace.name()).collect();
        if !namespaces.is_empty() {
            going.extend(self.by_uid.values().filter(|object| namespaces.contains(object.namespace())));
        }
        going.retain(|object| holds_data(object) && !object.is_terminating() && !holds::allows_pruning(object));
        LostObject::sorted(going)
    }

    /// An object survives if some chain of its owners ends at an object that has no owner and is not being deleted.
    fn survives(&self, uid: &str, root: &str, also_deleted: &HashSet<String>) -> bool {
        let mut visited = HashSet::new();
        let mut pending: Vec<&Value> = self.by_uid.get(uid).into_iter().collect();
        while let Some(object) = pending.pop() {
            if owners(object).is_empty() {
                return true;
            }
            for owner in owners(object).iter().filter_map(|owner| self.by_uid.get(owner.text("/uid"))) {
                let is_deleted = owner.uid() == root || also_deleted.contains(owner.uid()) || owner.is_terminating();
                if !is_deleted && visited.insert(owner.uid()) {
                    pending.push(owner);
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each object's name is also its UID. Its owners are given as `Kind/name`.
    fn object(kind: &str, name: &str, owners: &[&str]) -> Value {
        let reference = |owner: &&str| {
            let (kind, name) = owner.split_once('/').unwrap();
            json!({"apiVersion": "v1", "kind": kind, "uid": name})
        };
        let owners: Vec<Value> = owners.iter().map(reference).collect();
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": name, "ownerReferences": owners}})
    }

    fn claim(name: &str, owners: &[&str]) -> Value {
        object("PersistentVolumeClaim", name, owners)
    }

    fn deleted_with_db(objects: Vec<Value>, also_deleted: &[&str]) -> Vec<String> {
        let mut graph = OwnerGraph::default();
        graph.add(object("Database", "db", &[]));
        for object in objects {
            graph.add(object);
        }
        let also_deleted = also_deleted.iter().map(|uid| uid.to_string()).collect();
        graph.deleted_with("db", &also_deleted).into_iter().map(|item| item.id.name).collect()
    }

    #[test]
    fn a_claim_goes_with_its_owner_and_with_its_owners_owner() {
        let objects = vec![
            claim("direct", &["Database/db"]),
            object("StatefulSet", "set", &["Database/db"]),
            claim("indirect", &["StatefulSet/set"]),
            claim("retained", &[]),
        ];
        assert_eq!(deleted_with_db(objects, &[]), ["direct", "indirect"]);
    }

    #[test]
    fn a_second_owner_saves_a_claim_only_if_that_owner_stays() {
        let shared = || vec![object("Backup", "other", &[]), claim("shared", &["Database/db", "Backup/other"])];
        assert!(deleted_with_db(shared(), &[]).is_empty());
        assert_eq!(deleted_with_db(shared(), &["other"]), ["shared"]);
        assert_eq!(deleted_with_db(vec![claim("shared", &["Database/db", "Backup/gone"])], &[]), ["shared"]);
    }

    #[test]
    fn an_ephemeral_volume_is_no_data() {
        let objects = vec![object("Pod", "pod", &["Database/db"]), claim("scratch", &["Pod/pod"])];
        assert!(deleted_with_db(objects, &[]).is_empty());
    }

    #[test]
    fn a_namespace_that_goes_takes_its_claims_along() {
        let mut inside = claim("inside", &[]);
        inside.set("/metadata/namespace", "team".into());
        let objects = vec![object("Namespace", "team", &["Database/db"]), inside];
        assert_eq!(deleted_with_db(objects, &[]), ["team", "inside"]);
    }

    #[test]
    fn owners_in_a_circle_end_the_search() {
        let objects =
            vec![object("A", "a", &["Database/db", "B/b"]), object("B", "b", &["A/a"]), claim("disk", &["B/b"])];
        assert_eq!(deleted_with_db(objects, &[]), ["disk"]);
    }
}
