//! Lets a Job remove itself only once its success is on record.
//!
//! A Job is applied without its time to live. Otherwise it could vanish unseen, and then be either run again as
//! drift or taken for a success.

use serde_json::{Value, json};

use towpath_core::object::ObjectId;
use towpath_core::problem::Result;
use towpath_crds::HealthState;
use towpath_kube::{Cluster, Lookup, Record, Records, Resource};
use towpath_plan::ClusterCache;

pub async fn let_finished_jobs_expire(home: &Cluster, live: &ClusterCache, record: &mut Record) -> Result<()> {
    let discovery = live.cluster.discovery();
    let mut finished = Vec::new();
    for entry in record.status.inventory.iter_mut().filter(|entry| !entry.spent && !entry.uid.is_empty()) {
        let Some(seconds) = entry.time_to_live else { continue };
        let id = entry.id();
        let Lookup::Served(resource) = discovery.find(&entry.api_version, &id.kind) else { continue };
        let facts = live.facts(resource, &id).await?;
        if facts.is_some_and(|facts| facts.hash == entry.live && facts.health.state == HealthState::Healthy) {
            entry.spent = true;
            finished.push((resource, id, Value::from(seconds)));
        }
    }
    if !finished.is_empty() {
        Records(home).save(record).await?;
    }
    for (resource, id, seconds) in finished {
        set_time_to_live(&live.cluster, resource, &id, &seconds).await?;
    }
    Ok(())
}

pub(super) async fn set_time_to_live(
    cluster: &Cluster,
    resource: &Resource,
    job: &ObjectId,
    seconds: &Value,
) -> Result<()> {
    let patched = cluster.merge(resource, job, &json!({"spec": {"ttlSecondsAfterFinished": seconds}})).await;
    patched.map(drop).map_err(|error| error.while_trying(format_args!("patch {job}")))
}
