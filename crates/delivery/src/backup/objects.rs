//! Collects Towpath's own objects, either from its cluster or from a backup.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use towpath_core::object::{Object, ObjectId, PROJECT_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{ModuleSpec, SYSTEM_NAMESPACE};
use towpath_kube::{Cluster, KEY_SECRET, ProjectState, Query, Records, Resource};
use towpath_terraform::{Run, StateSecret, StateStore};

#[derive(Default)]
pub struct BackupObjects {
    /// The cluster's UID.
    pub(super) cluster: String,
    pub(super) objects: BTreeMap<ObjectId, Value>,
}

/// Returns the Secrets that a service's record, a TerraformState or a ClusterClass names.
pub(super) fn secrets_of(object: &Value) -> Vec<ObjectId> {
    let spec: ModuleSpec = object.part("/spec");
    let kubeconfig: Option<String> = object.part("/spec/cluster/kubeconfigSecret");
    spec.into_secrets().chain(kubeconfig).map(|name| Resource::secrets().id(object.namespace(), &name)).collect()
}

pub(super) fn hash_key() -> ObjectId {
    Resource::secrets().id(SYSTEM_NAMESPACE, KEY_SECRET)
}

fn belongs_in_backup(object: &Value) -> bool {
    match object.text("/kind") {
        "Secret" => {
            // A key with a dot belongs to a preview, which is temporary.
            let is_permanent = StateStore::key_in(object).is_some_and(|key| !key.contains('.'));
            object["type"] == "Opaque" && is_permanent && !StateSecret::is_empty(object)
        }
        "ConfigMap" => object.name().starts_with("project."),
        _ => true,
    }
}

impl BackupObjects {
    pub async fn read(home: &Cluster) -> Result<Self> {
        let mut backup = Self { cluster: home.uid.clone(), ..Self::default() };
        // A claim is listed before its member, and a TerraformState before its state store, so that the backup has what
        // each object refers to.
        let kinds = [
            (Records::resource(), Records::query(None)),
            (ProjectState::resource(), Query::within(SYSTEM_NAMESPACE).labelled(PROJECT_LABEL)),
            (Resource::cluster_classes(), Query::default()),
            (Resource::cluster_claims(), Query::default()),
            (Resource::terraform_states(), Query::default()),
        ];
        let mut state_stores = home.objects(Resource::namespaces()).list(&Query::default()).await?;
        state_stores.retain(|namespace| StateStore::is_namespace(namespace.name()));
        let contents: Vec<_> =
            state_stores.iter().map(|state_store| (Resource::secrets(), Query::within(state_store.name()))).collect();
        for (resource, query) in kinds.into_iter().chain(contents) {
            for object in home.objects(resource).list(&query).await? {
                if belongs_in_backup(&object) {
                    backup.add(object);
                }
            }
        }
        let named: BTreeSet<ObjectId> = backup.objects.values().flat_map(secrets_of).chain([hash_key()]).collect();
        let secrets = home.objects(Resource::secrets());
        let reads = stream::iter(&named).map(|id| secrets.get(&id.namespace, &id.name)).buffered(16);
        let found: Vec<Option<Value>> = reads.try_collect().await?;
        // A Secret with an owner is left out, since the owner creates it again.
        let unowned = found.into_iter().flatten().filter(|secret| secret.items("/metadata/ownerReferences").is_empty());
        for object in unowned.chain(state_stores) {
            backup.add(object);
        }
        Ok(backup)
    }

    pub(super) fn add(&mut self, mut object: Value) {
        object.remove("/metadata/managedFields");
        self.objects.insert(object.id(), object);
    }

    pub(super) fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.values().filter(move |object| object["kind"] == kind)
    }

    /// Groups the state stores' Secrets by their namespace and by the key of the state that they belong to.
    pub(super) fn state_stores(&self) -> BTreeMap<(&str, &str), Vec<&Value>> {
        let mut grouped: BTreeMap<(&str, &str), Vec<&Value>> = BTreeMap::new();
        for secret in self.of_kind("Secret").filter(|secret| StateStore::is_namespace(secret.namespace())) {
            if let Some(key) = StateStore::key_in(secret) {
                grouped.entry((secret.namespace(), key)).or_default().push(secret);
            }
        }
        grouped
    }

    pub fn projects(&self) -> BTreeSet<String> {
        self.objects.values().filter_map(|object| object.label(PROJECT_LABEL)).map(str::to_owned).collect()
    }

    /// Returns the number of objects, and how many of them are TerraformStates.
    pub fn counts(&self) -> (usize, usize) {
        (self.objects.len(), self.of_kind("TerraformState").count())
    }

    /// Returns a warning for each state that Terraform is changing.
    pub fn warnings(&self) -> Vec<Problem> {
        let runs = self.of_kind("Secret").filter(|secret| Run::is_under_way(secret)).cloned().filter_map(Run::of);
        let warning = |run: Run| {
            let (namespace, name) = &run.job.object;
            Problem::warning(format!("Terraform is running for {namespace}/{name}, so its state may lack resources"))
                .hint("back up again once it has ended")
        };
        runs.map(warning).collect()
    }
}
