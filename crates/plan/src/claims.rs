//! Tells which volume claims a workload uses, and which data a change to an object would destroy.

use std::ops::Range;

use serde_json::Value;

use super::contents::LostObject;
use super::{Planner, holds};
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::Hold;
use towpath_kube::{Cluster, Query, Resource};

/// The claims of a namespace that are not being deleted, with only their metadata.
pub async fn list(cluster: &Cluster, namespace: &str) -> Result<Vec<Value>> {
    let mut claims = cluster.objects(Resource::volume_claims()).list(&Query::within(namespace).metadata()).await?;
    claims.retain(|claim| !claim.is_terminating());
    Ok(claims)
}

/// The names of the existing claims that a workload's Pods mount.
fn mounted_by(workload: &Value) -> impl Iterator<Item = &str> {
    let pods = ["/spec", "/spec/template/spec", "/spec/jobTemplate/spec/template/spec"];
    let volumes = pods.into_iter().flat_map(|pod| workload.at(pod).items("/volumes"));
    volumes.filter_map(|volume| volume.at("/persistentVolumeClaim/claimName").as_str())
}

/// The ordinal of the Pod that a StatefulSet makes this claim for. It names them `TEMPLATE-STATEFULSET-ORDINAL`.
fn ordinal_in(stateful_set: &Value, claim: &str) -> Option<i64> {
    let (prefix, ordinal) = claim.rsplit_once('-')?;
    let template = prefix.strip_suffix(stateful_set.name())?.strip_suffix('-')?;
    if stateful_set.items("/spec/volumeClaimTemplates").iter().any(|known| known.name() == template) {
        ordinal.parse().ok()
    } else {
        None
    }
}

pub fn has_any(workload: &Value) -> bool {
    mounted_by(workload).next().is_some() || !workload.items("/spec/volumeClaimTemplates").is_empty()
}

pub fn is_used_by(workload: &Value, claim: &str) -> bool {
    mounted_by(workload).any(|name| name == claim) || ordinal_in(workload, claim).is_some()
}

fn ordinals(stateful_set: &Value) -> Range<i64> {
    let start = stateful_set.number("/spec/ordinals/start").unwrap_or(0);
    start..start.saturating_add(stateful_set.number("/spec/replicas").unwrap_or(1))
}

/// Whether the change takes Pods away from a StatefulSet that then deletes their claims.
fn scaling_deletes_claims(before: &Value, after: &Value) -> bool {
    let had = ordinals(before);
    let has = ordinals(after);
    after.group_kind().is_stateful_set()
        && after.text("/spec/persistentVolumeClaimRetentionPolicy/whenScaled") == "Delete"
        && (has.start > had.start || has.end < had.end)
}

fn is_scaled_away(before: &Value, after: &Value, claim: &str) -> bool {
    ordinal_in(before, claim)
        .is_some_and(|ordinal| ordinals(before).contains(&ordinal) && !ordinals(after).contains(&ordinal))
}

/// Kubernetes reclaims a released volume as soon as its policy is no longer `Retain`.
fn reclaims_volume(before: &Value, after: &Value) -> bool {
    const POLICY: &str = "/spec/persistentVolumeReclaimPolicy";
    before.group_kind() == Resource::volumes().group_kind()
        && before.text("/status/phase") == "Released"
        && before.text(POLICY) == "Retain"
        && after.text(POLICY) != "Retain"
}

impl Planner<'_> {
    /// The hold on changing an object from `before` to `after`, if that would destroy data.
    pub(super) async fn hold_on_update(&self, before: &Value, after: &Value) -> Result<Option<Hold>> {
        let id = before.id();
        if holds::allows_pruning(after) {
            return Ok(None);
        }
        if reclaims_volume(before, after) {
            let reason = format!("{id} is released, so changing its reclaim policy destroys the data on it");
            return Ok(Some(holds::single("reclaim", before.uid().to_owned(), reason)));
        }
        if !scaling_deletes_claims(before, after) {
            return Ok(None);
        }
        let claims = list(&self.live.cluster, &id.namespace).await?;
        let lost = LostObject::sorted(claims.iter().filter(|claim| is_scaled_away(before, after, claim.name())));
        if lost.is_empty() {
            return Ok(None);
        }
        let reason = format!("scaling {id} down deletes {}, with the data there", LostObject::names(&lost));
        Ok(Some(holds::single("scale down", LostObject::subject(before.uid(), &lost), reason)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn stateful_set(start: i64, replicas: i64, when_scaled: &str) -> Value {
        let spec = json!({
            "replicas": replicas,
            "ordinals": {"start": start},
            "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
        });
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec})
    }

    #[test]
    fn scaling_loses_the_claims_of_exactly_the_pods_that_go() {
        let claims = ["data-db-0", "data-db-1", "data-db-2", "data-db-7", "data-other-db-2", "logs-db-2"];
        let before = stateful_set(0, 3, "Retain");
        let cases: [(Value, &[&str]); 5] = [
            (stateful_set(0, 1, "Delete"), &["data-db-1", "data-db-2"]),
            (stateful_set(1, 3, "Delete"), &["data-db-0"]),
            (stateful_set(0, 1, "Retain"), &[]),
            (stateful_set(0, 3, "Delete"), &[]),
            (stateful_set(0, 9, "Delete"), &[]),
        ];
        for (after, expected) in cases {
            let mut lost = claims.to_vec();
            lost.retain(|claim| scaling_deletes_claims(&before, &after) && is_scaled_away(&before, &after, claim));
            assert_eq!(lost, expected, "{after}");
        }
    }

    #[test]
    fn a_workload_uses_the_claims_of_its_templates_and_those_that_it_mounts() {
        let mut workload = stateful_set(0, 1, "Retain");
        workload.set("/spec/template/spec/volumes", json!([{"persistentVolumeClaim": {"claimName": "uploads"}}]));
        assert!(is_used_by(&workload, "data-db-4") && is_used_by(&workload, "uploads"));
        assert!(!is_used_by(&workload, "data-db-replica-0") && !is_used_by(&workload, "data-db"));
    }

    #[test]
    fn only_a_released_volume_is_reclaimed_by_a_change_of_policy() {
        let volume = |phase: &str, policy: &str| {
            let spec = json!({"persistentVolumeReclaimPolicy": policy});
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "spec": spec, "status": {"phase": phase}})
        };
        assert!(reclaims_volume(&volume("Released", "Retain"), &volume("Released", "Delete")));
        assert!(!reclaims_volume(&volume("Released", "Retain"), &volume("Released", "Retain")));
        assert!(!reclaims_volume(&volume("Bound", "Retain"), &volume("Bound", "Delete")));
    }
}
