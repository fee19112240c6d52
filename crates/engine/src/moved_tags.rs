//! Tells the config which commits the cluster's records say were applied, so that a moved tag changes no stage.

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::try_join_all;

use super::unit::Unit;
use towpath_config::{Project, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Record, Records};

/// For more changed pins than this, one list of all records is cheaper than a request for each.
const MAX_SINGLE_READS: usize = 20;

/// The project with each service whose tag has moved at the commit that its record names.
pub async fn keep_applied_commits(project: Arc<Project>, records: &[Record]) -> Result<Arc<Project>> {
    let applied_records = records.iter().filter(|record| !record.status.commit.is_empty());
    let has_record: HashSet<ServiceId> = applied_records.map(|record| record.spec.id()).collect();
    let mut moved = Vec::new();
    for Record { spec, status, .. } in records {
        let applied = Version { name: status.version.clone(), commit: Some(status.commit.clone()) };
        if spec.departed || status.commit.is_empty() {
            continue;
        }
        let mut ids = vec![spec.id()];
        if project.stage(&spec.stage).is_none() {
            // The stage may have been renamed, so its record also counts for a stage that has none.
            ids = project.stages.iter().map(|stage| ServiceId::new(&stage.name, &spec.service)).collect();
            ids.retain(|id| !has_record.contains(id));
        }
        for id in ids {
            if project.has_other_commit_for(&id, &applied) {
                moved.push((id, applied.clone()));
            }
        }
    }
    if moved.is_empty() {
        return Ok(project);
    }
    blocking(move || Ok(project.with_applied_commits(moved)?.map_or(project, Arc::new))).await?
}

/// The records of the services that `project` pins to another commit than `in_force` does.
pub async fn records_of_changed_pins(home: &Cluster, project: &Project, in_force: &Project) -> Result<Vec<Record>> {
    let mut changed = Vec::new();
    for (id, placement) in &project.placements {
        let before = in_force.placements.get(id).map(|before| &before.version);
        if placement.version.commit.is_some() && before != Some(&placement.version) {
            changed.push(Records::query(Some(&project.name)).named(&Unit::blank_record(&project.name, id).name()));
        }
    }
    let records = Records(home);
    let has_lost_a_stage = in_force.stages.iter().any(|stage| project.stage(&stage.name).is_none());
    if has_lost_a_stage || changed.len() > MAX_SINGLE_READS {
        return records.list(Some(&project.name)).await;
    }
    Ok(try_join_all(changed.iter().map(|query| records.find(query))).await?.concat())
}
