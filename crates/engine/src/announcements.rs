//! Tells the cluster and the metrics what a server does. Kubernetes events are only for what needs a look.

use std::sync::Arc;

use chrono::{SecondsFormat, Utc};
use serde_json::json;
use tokio::sync::mpsc;

use super::unit::Unit;
use towpath_core::object::{Object, PROJECT_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::events::{Event, Listener};
use towpath_crds::{API_VERSION, HealthState, SYSTEM_NAMESPACE, SyncState};
use towpath_io::metrics::{self, Count};
use towpath_kube::{Cluster, Records, Resource};

/// How many events may wait to be written. More are dropped, since the record says the same.
const MAX_WAITING: usize = 100;

/// The listener to use in place of `next`, and the work that writes the events.
pub fn beside<'a>(next: Listener, home: &'a Cluster, project: &'a str) -> (Listener, impl Future<Output = ()> + 'a) {
    let (sender, mut receiver) = mpsc::channel::<(ServiceId, String, String)>(MAX_WAITING);
    let name = project.to_owned();
    start_counters(project);
    let listener = move |event: Event| {
        if let Event::Changed { verb, is_repair, .. } = &event {
            metrics::add(Count::Changes, &name, Some(("action", &verb.to_string())), 1);
            metrics::add(Count::DriftRepairs, &name, None, u64::from(*is_repair));
        }
        if let Some(warning) = warning(&event) {
            let _ = sender.try_send(warning);
        }
        next(event);
    };
    let write = async move {
        while let Some((service, reason, message)) = receiver.recv().await {
            if let Err(problem) = write(home, project, &service, &reason, &message).await {
                tracing::debug!("{problem}");
            }
        }
    };
    (Arc::new(listener), write)
}

/// A counter has to be seen at 0, or its first step would not show in a rate.
fn start_counters(project: &str) {
    metrics::add(Count::DriftRepairs, project, None, 0);
    for result in ["pass", "warning", "fail", "aborted"] {
        metrics::add(Count::Runs, project, Some(("result", result)), 0);
    }
    for phase in ["Succeeded", "Failed", "Cancelled"] {
        metrics::add(Count::Workflows, project, Some(("phase", phase)), 0);
    }
}

/// The service, reason and message of the Kubernetes event that it is worth, if any.
fn warning(event: &Event) -> Option<(ServiceId, String, String)> {
    match event {
        Event::Changed { service, object, is_repair: true, .. } => {
            Some((service.clone(), "DriftRepaired".to_owned(), format!("put back {object}")))
        }
        Event::State {
            service,
            sync: sync @ (SyncState::Failed | SyncState::Held | SyncState::Drifted | SyncState::Unreachable),
            message,
            ..
        } => Some((service.clone(), sync.to_string(), message.clone())),
        Event::State { service, health: health @ HealthState::Degraded, message, .. } => {
            Some((service.clone(), health.to_string(), message.clone()))
        }
        _ => None,
    }
}

async fn write(home: &Cluster, project: &str, id: &ServiceId, reason: &str, message: &str) -> Result<()> {
    let name = Unit::blank_record(project, id).name();
    let Some(record) = home.objects(Records::resource()).get(SYSTEM_NAMESPACE, &name).await? else { return Ok(()) };
    let now = Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true);
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": SYSTEM_NAMESPACE, "generateName": format!("{name}-"), "labels": {PROJECT_LABEL: project}},
        "involvedObject": {"apiVersion": API_VERSION, "kind": record["kind"], "namespace": SYSTEM_NAMESPACE, "name": name, "uid": record.uid()},
        "type": "Warning",
        "reason": reason,
        "message": format!("{message:.1000}"),
        "source": {"component": "towpath"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    home.objects(Resource::events()).create(&event).await.map(drop)
}
