//! Tells a deletion that is meant to destroy infrastructure from one that only happens to remove its object.
//!
//! Anyone can delete a TerraformState, a class or a claim, also by deleting its namespace or its custom resource
//! definition. What Git declares is destroyed only if the engine deleted it, which it does once its holds are lifted.

use serde_json::{Value, json};

use super::{definitions, pool, service_of};
use towpath_core::object::{GroupKind, Object, ObjectId};
use towpath_core::problem::Result;
use towpath_crds::DESTROY_ANNOTATION;
use towpath_kube::{ApiError, Cluster, Resource};

/// Keeps a claim until the pool has read its annotation. StateController and classes have finalizers anyway.
pub(super) const CLAIM_FINALIZER: &str = "towpath.dev/release";
/// A controller may write to the object between the annotation and the delete, which then starts again.
const MAX_ATTEMPTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deletion {
    Destroys,
    /// The object goes, and its infrastructure stays for another object of the same name.
    KeepsInfrastructure,
}

/// Whether Git declares this object, or the claim that it serves.
pub(super) fn is_declared(object: &Value) -> bool {
    service_of(object).is_some() || pool::serves_declared_claim(object)
}

pub(super) fn is_marked_to_destroy(object: &Value) -> bool {
    object.annotation(DESTROY_ANNOTATION) == Some(object.uid())
}

/// Decides whether the deletion of this terminating object is meant to destroy its infrastructure.
pub(super) async fn classify(home: &Cluster, resource: &Resource, object: &Value) -> Result<Deletion> {
    let destroys =
        is_marked_to_destroy(object) || (!is_declared(object) && definitions::uid(home, resource).await?.is_some());
    Ok(if destroys { Deletion::Destroys } else { Deletion::KeepsInfrastructure })
}

/// Whether the kind is a TerraformState, a ClusterClass or a ClusterClaim.
pub fn stands_for_infrastructure(kind: &GroupKind) -> bool {
    kind.is_infrastructure() && !kind.is_workflow_run()
}

/// Deletes the object with this UID so that its infrastructure is destroyed, and returns whether it is still there.
/// An object of any other kind is simply deleted.
pub async fn delete_and_destroy(
    cluster: &Cluster,
    resource: &Resource,
    id: &ObjectId,
    uid: &str,
) -> Result<bool, ApiError> {
    if !stands_for_infrastructure(&id.kind) {
        return cluster.delete(resource, id, uid).await;
    }
    for _ in 1..MAX_ATTEMPTS {
        match mark_and_delete(cluster, resource, id, uid).await {
            Err(error) if error.is(409) => {}
            outcome => return outcome,
        }
    }
    mark_and_delete(cluster, resource, id, uid).await
}

async fn mark_and_delete(cluster: &Cluster, resource: &Resource, id: &ObjectId, uid: &str) -> Result<bool, ApiError> {
    let Some(live) = cluster.get(resource, id).await?.filter(|live| live.uid() == uid) else { return Ok(false) };
    if live.is_terminating() {
        // No hold is raised for what is being deleted already, so nobody may have agreed to this.
        return Ok(true);
    }
    let mut metadata = json!({"resourceVersion": live.resource_version(), "annotations": {DESTROY_ANNOTATION: uid}});
    if *resource == Resource::cluster_claims() && !live.has_finalizer(CLAIM_FINALIZER) {
        let others = live.items("/metadata/finalizers").iter().cloned();
        metadata["finalizers"] = others.chain([CLAIM_FINALIZER.into()]).collect();
    }
    let marked = cluster.merge(resource, id, &json!({"metadata": metadata})).await?;
    cluster.delete_as_read(resource, &marked).await
}

/// Takes the mark off an object whose delete never followed, so that it cannot let a later accident through.
pub(super) async fn drop_unused_mark(home: &Cluster, resource: Resource, object: Value) -> Result<Value> {
    if object.is_terminating() || object.annotation(DESTROY_ANNOTATION).is_none() {
        return Ok(object);
    }
    let finalizers: Vec<&Value> =
        object.items("/metadata/finalizers").iter().filter(|finalizer| *finalizer != CLAIM_FINALIZER).collect();
    let patch = json!({"metadata": {"annotations": {DESTROY_ANNOTATION: null}, "finalizers": finalizers}});
    home.objects(resource).patch_as_read(&object, patch).await
}
