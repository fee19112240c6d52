//! A definition's Deployment, DaemonSet or StatefulSet, and a Job for each `single` command.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::roles::{ContainerSpec, PreparedDefinition};
use super::{access, object, pod};
use towpath_config::definitions::{Affinity, Definition, Kind, Strategy, VolumeType};
use towpath_config::to_label;
use towpath_core::digest::Digest;
use towpath_start::workflow::{COMMAND_LABEL, REVISION, SERVICE_LABEL};

const DEFAULT_RETRIES: u32 = 2;
/// How long a Job that has succeeded keeps its log.
const FINISHED_JOB_TTL_SECONDS: u32 = 24 * 3600;

pub fn objects(prepared: &PreparedDefinition, start_image: &str) -> Vec<Value> {
    let jobs = prepared.singles.iter().map(|single| job(prepared.definition, single, start_image));
    std::iter::once(workload(prepared, start_image)).chain(jobs).collect()
}

fn workload(prepared: &PreparedDefinition, start_image: &str) -> Value {
    let definition = prepared.definition;
    let units = Vec::from_iter(&prepared.containers);
    let name = &definition.name;
    let mut pod = pod::spec(definition, &units, start_image);
    pod["serviceAccountName"] = access::account_of_workload(prepared).into();
    pod["hostNetwork"] = definition.host_network.then_some(true).into();
    pod["dnsPolicy"] = definition.host_network.then_some("ClusterFirstWithHostNet").into();
    pod["hostPID"] = definition.host_pid.then_some(true).into();
    pod["affinity"] = json!(anti_affinity(definition));
    let mut annotations = definition.annotations.pod.clone();
    annotations.insert(REVISION.to_owned(), prepared.pod_revision.clone());
    let metadata = json!({"labels": {SERVICE_LABEL: name, "app": name}, "annotations": annotations});
    let mut spec =
        json!({"selector": {"matchLabels": {SERVICE_LABEL: name}}, "template": {"metadata": metadata, "spec": pod}});
    let kind = match definition.kind {
        Kind::Deployment => {
            spec["replicas"] = definition.replicas.into();
            spec["strategy"] = strategy(definition);
            "Deployment"
        }
        Kind::DaemonSet => "DaemonSet",
        Kind::StatefulSet => {
            spec["replicas"] = definition.replicas.into();
            spec["serviceName"] = name.as_str().into();
            spec["volumeClaimTemplates"] = claims(definition);
            "StatefulSet"
        }
    };
    object("apps/v1", kind, name, json!({"spec": spec}))
}

/// Where a node takes only one of its Pods, an old one has to go before a new one can come.
fn strategy(definition: &Definition) -> Value {
    let is_exclusive = definition.host_network || definition.anti_affinity.is_some();
    let (surge, unavailable) = if is_exclusive { (0, json!("50%")) } else { (1, json!(0)) };
    match definition.strategy {
        Some(Strategy::Recreate) => json!({"type": "Recreate"}),
        _ => json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}),
    }
}

/// Two Pods on a node's network would want the same ports, whichever stage they are of.
fn anti_affinity(definition: &Definition) -> Option<Value> {
    let needs_it = definition.host_network && definition.kind != Kind::DaemonSet;
    let reach = definition.anti_affinity.or(needs_it.then_some(Affinity::Global))?;
    let everywhere = json!({"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "Exists"}]});
    let term = json!({
        "labelSelector": {"matchLabels": {SERVICE_LABEL: definition.name}},
        "namespaceSelector": (reach == Affinity::Global).then_some(everywhere),
        "topologyKey": "kubernetes.io/hostname",
    });
    Some(json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}))
}

fn claims(definition: &Definition) -> Value {
    let volumes = definition.containers.iter().flat_map(|container| &container.volumes);
    let persistent = volumes.filter(|volume| volume.r#type == VolumeType::Persistent);
    let claims = persistent.map(|volume| {
        let resources = json!({"requests": {"storage": volume.size}});
        let spec =
            json!({"accessModes": ["ReadWriteOnce"], "storageClassName": volume.storage_class, "resources": resources});
        (&volume.name, json!({"metadata": {"name": volume.name}, "spec": spec}))
    });
    claims.collect::<BTreeMap<_, _>>().into_values().collect()
}

fn job(definition: &Definition, single: &ContainerSpec, start_image: &str) -> Value {
    let name = job_name(&definition.name, &single.workflow.name);
    let mut pod = pod::spec(definition, &[single], start_image);
    pod["restartPolicy"] = "Never".into();
    pod["serviceAccountName"] = access::account_of_jobs(definition).into();
    let spec = json!({
        "backoffLimit": single.commands.iter().find_map(|command| command.retries).unwrap_or(DEFAULT_RETRIES),
        "ttlSecondsAfterFinished": FINISHED_JOB_TTL_SECONDS,
        // Otherwise a second Pod would start while an evicted one is still at work.
        "podReplacementPolicy": "Failed",
        "template": {"metadata": {"labels": {COMMAND_LABEL: name}}, "spec": pod},
    });
    object(
        "batch/v1",
        "Job",
        &name,
        json!({"metadata": {"annotations": {"towpath.dev/recreate": "true"}}, "spec": spec}),
    )
}

/// Returns the Job's name, which is also used as a label value and so must fit in 63 characters.
fn job_name(definition: &str, command: &str) -> String {
    let whole = format!("{definition}-{command}");
    match to_label(&whole) {
        label if whole.len() <= 63 => label,
        label => format!("{}-{}", format!("{label:.56}").trim_end_matches('-'), Digest::of(&whole).short(6)),
    }
}
