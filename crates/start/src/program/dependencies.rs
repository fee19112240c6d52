//! Checks whether a dependency is met, and records the `single` commands that have succeeded.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::Result;
use super::api::Api;
use crate::workflow::{
    Dependency, REVISION, SERVICE_LABEL, WANTED_PODS_KEY, Workflow, done_key, state_name, variable, wanted_key,
};

/// The few fields that matter here, of a ConfigMap, a Pod or a list. All others are skipped unread.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ApiObject {
    data: BTreeMap<String, String>,
    items: Vec<ApiObject>,
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    annotations: BTreeMap<String, String>,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    container_statuses: Vec<Container>,
    conditions: Vec<Condition>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    ready: bool,
}

#[derive(Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

fn state_path(namespace: &str, service: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps/{}", state_name(service))
}

pub fn is_met(api: &Api, dependency: &Dependency) -> Result<bool> {
    let Dependency { namespace, service, .. } = dependency;
    let state = || Ok::<_, String>(api.get::<ApiObject>(&state_path(namespace, service))?.unwrap_or_default().data);
    if let Some(job) = &dependency.job {
        let state = state()?;
        return Ok(state.get(&wanted_key(job)).is_some_and(|wanted| state.get(&done_key(job)) == Some(wanted)));
    }
    let mut fields = "status.phase%3DRunning".to_owned();
    if dependency.is_local {
        fields += &format!(",spec.nodeName%3D{}", std::env::var(variable::NODE_NAME).unwrap_or_default());
    }
    // Version 0 is answered from the server's cache, which many waiting Pods can afford to ask.
    let query = format!("labelSelector={SERVICE_LABEL}%3D{service}&fieldSelector={fields}&resourceVersion=0");
    let pods = api.get::<ApiObject>(&format!("/api/v1/namespaces/{namespace}/pods?{query}"))?.unwrap_or_default();
    let revision = if dependency.is_current { state()?.remove(WANTED_PODS_KEY) } else { None };
    Ok(pods.items.iter().any(|pod| is_ready_pod(pod, dependency.container.as_deref(), revision.as_deref())))
}

fn is_ready_pod(pod: &ApiObject, container: Option<&str>, revision: Option<&str>) -> bool {
    let Status { container_statuses, conditions } = &pod.status;
    // A node that has gone silent leaves its containers ready, and only the condition says otherwise.
    let is_ready = match container {
        Some(name) => container_statuses.iter().any(|container| container.name == name && container.ready),
        None => conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True"),
    };
    is_ready
        && pod.metadata.deletion_timestamp.is_none()
        && revision.is_none_or(|wanted| pod.metadata.annotations.get(REVISION).is_some_and(|own| own == wanted))
}

pub fn is_done(api: &Api, job: &Workflow) -> Result<bool> {
    let state = api.get::<ApiObject>(&state_path(&job.namespace, &job.service))?.unwrap_or_default();
    Ok(state.data.get(&done_key(&job.name)) == Some(&job.revision))
}

pub fn record_done(api: &Api, job: &Workflow) -> Result<()> {
    api.merge(&state_path(&job.namespace, &job.service), &json!({"data": {done_key(&job.name): job.revision}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_counts_before_its_pod_does_and_only_in_a_pod_that_stays() {
        let mut pod: ApiObject = serde_json::from_value(json!({
            "metadata": {"annotations": {REVISION: "new"}},
            "status": {
                "conditions": [{"type": "Ready", "status": "False"}],
                "containerStatuses": [{"name": "db", "ready": true}, {"name": "proxy", "ready": false}],
            },
        }))
        .unwrap();
        assert!(is_ready_pod(&pod, Some("db"), None) && is_ready_pod(&pod, Some("db"), Some("new")));
        assert!(!is_ready_pod(&pod, Some("proxy"), None) && !is_ready_pod(&pod, None, None));
        assert!(!is_ready_pod(&pod, Some("db"), Some("old")));
        pod.metadata.deletion_timestamp = Some("now".into());
        assert!(!is_ready_pod(&pod, Some("db"), None));
    }
}
