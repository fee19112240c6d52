//! Looks past an unhealthy object for the real cause, which is usually in its Pods or its events.

use std::cmp::Reverse;

use serde_json::Value;

use super::{Health, UNOBSERVED, start_log, workloads};
use towpath_core::object::{Object, ObjectId};
use towpath_core::pod::selector_of;
use towpath_crds::HealthState;
use towpath_kube::{ApiError, Cluster, Query, Resource};
use towpath_start::workflow::COMMAND_LABEL;

/// Looks for the cause of an object's poor health. If it finds none, it returns `health` as it is.
pub async fn explain(cluster: &Cluster, resource: &Resource, id: &ObjectId, health: Health) -> Health {
    let explained = match health.state {
        HealthState::Progressing if id.kind.is_volume_claim() => volume_claim(cluster, resource, id).await,
        HealthState::Progressing | HealthState::Degraded if id.kind.is_workload() && health.message != UNOBSERVED => {
            workload(cluster, resource, id, &health).await
        }
        _ => Ok(None),
    };
    explained.ok().flatten().unwrap_or(health)
}

/// Such a claim stays Pending until a Pod uses it, so waiting for it would hold that Pod back for ever.
async fn volume_claim(cluster: &Cluster, resource: &Resource, id: &ObjectId) -> Result<Option<Health>, ApiError> {
    let Some(claim) = cluster.get(resource, id).await?.filter(|claim| !claim.is_terminating()) else { return Ok(None) };
    let classes = Resource::known("storage.k8s.io/v1", "StorageClass", "storageclasses", false);
    let Some(name) = claim.at("/spec/storageClassName").as_str().filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    Ok(match cluster.get(&classes, &classes.id("", name)).await? {
        Some(class) => (class.text("/volumeBindingMode") == "WaitForFirstConsumer").then(Health::healthy),
        None => Some(Health::progressing(format!("no volume is bound to it, and there is no StorageClass {name}"))),
    })
}

async fn workload(
    cluster: &Cluster,
    resource: &Resource,
    id: &ObjectId,
    health: &Health,
) -> Result<Option<Health>, ApiError> {
    let Some(object) = cluster.get(resource, id).await? else { return Ok(None) };
    let labels = selector_of(&object);
    if labels.is_empty() {
        return Ok(None);
    }
    let query = Query::within(&id.namespace).labelled(labels);
    let mut pods = cluster.list(&Resource::pods(), &query).await?;
    pods.retain(|pod| !pod.is_terminating());
    pods.sort_by_key(|pod| Reverse(pod.created_at()));
    let degraded = |message| Some(Health { is_final: health.is_final, ..Health::degraded(message) });
    let about = |pod: &Value, trouble: String| format!("Pod {}: {trouble}", pod.name());

    if let Some((pod, trouble)) = pods.iter().find_map(|pod| Some((pod, workloads::pod_trouble(pod)?))) {
        let log = start_log::last_words(cluster, pod).await.map(|log| format!("; its log ends: {log}"));
        let retry = health.is_final && id.kind.is_job() && pod.label(COMMAND_LABEL).is_some();
        let log =
            log.unwrap_or_default() + if retry { "; mend it and push, or delete the Job to run it again" } else { "" };
        return Ok(degraded(about(pod, trouble + &log)));
    }
    // Older Pods may go on running while the newest waits.
    if let Some(pod) = pods.first()
        && let Some(awaited) = start_log::awaited(cluster, pod).await
    {
        return Ok(Some(Health { message: awaited, ..health.clone() }));
    }
    if let Some(delay) = pods.iter().find_map(|pod| Some(about(pod, workloads::unschedulable(pod)?))) {
        return Ok(Some(Health { message: delay, ..health.clone() }));
    }
    if let Some(refusal) = super::true_condition(&object, "ReplicaFailure") {
        return Ok(degraded(super::describe(refusal)));
    }
    // Only a Deployment reports a refused Pod in its status. The others, and a stuck Pod, leave events.
    Ok(match pods.iter().find(|pod| super::true_condition(pod, "Ready").is_none()) {
        Some(pod) => {
            let warning =
                last_warning(cluster, pod, &["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"]).await?;
            warning.map(|warning| Health { message: about(pod, warning), ..health.clone() })
        }
        None => last_warning(cluster, &object, &["FailedCreate"]).await?.and_then(degraded),
    })
}

async fn last_warning(cluster: &Cluster, object: &Value, reasons: &[&str]) -> Result<Option<String>, ApiError> {
    let fields = format!("involvedObject.uid={},type=Warning", object.uid());
    let query = Query { fields, ..Query::within(object.namespace()) };
    let events = cluster.list(&Resource::events(), &query).await?;
    let relevant = events.iter().filter(|event| reasons.contains(&event.text("/reason")));
    Ok(relevant.max_by_key(|event| event.text("/lastTimestamp")).map(|event| event.text("/message").to_owned()))
}
