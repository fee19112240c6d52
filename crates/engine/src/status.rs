//! How each service stands, from its record and, where no server keeps that current, from the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::Utc;
use futures::future::{join_all, try_join_all};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::connect;
use super::once::check_names;
use towpath_config::{ClusterRef, HealthRule};
use towpath_core::digest::HashKey;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_crds::{HealthState, SyncState};
use towpath_git::Commit;
use towpath_kube::{Cluster, Lease, ProjectState, Record, Records, Scope, Suspension, stored_hash_key};
use towpath_plan::{ClusterCache, Summarizer};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProjectStatus {
    pub project: String,
    pub commit: Option<String>,
    pub is_served: bool,
    /// Why the server cannot follow the repository.
    pub problem: Option<String>,
    pub stages: Vec<String>,
    pub suspensions: Vec<Suspension>,
    pub services: Vec<ServiceStatus>,
    /// The ids of the holds that only wait for the next sync.
    pub confirmed: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceStatus {
    pub stage: String,
    /// Empty for the stage's own objects.
    pub service: String,
    pub version: String,
    pub wanted_version: String,
    pub commit: String,
    pub sync: SyncState,
    pub health: HealthState,
    pub message: String,
    pub holds: Vec<HoldSummary>,
    /// Whether this is about what the service left on a cluster that it moved away from.
    pub departed: bool,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct HoldSummary {
    pub id: String,
    pub reason: String,
}

impl ServiceStatus {
    pub fn of(record: &Record) -> Self {
        let Record { spec, status, .. } = record.clone();
        let mut messages = vec![status.message];
        messages.extend(status.notes);
        messages.retain(|message| !message.is_empty());
        messages.dedup();
        Self {
            stage: spec.stage,
            service: spec.service,
            version: status.version,
            wanted_version: spec.version,
            commit: status.commit,
            sync: status.sync,
            health: status.health,
            message: messages.join("; "),
            holds: status.holds.into_iter().map(|hold| HoldSummary { id: hold.id, reason: hold.reason }).collect(),
            departed: spec.departed,
        }
    }

    /// The project state knows of a suspension, and of its end, before the record does.
    pub fn heed(&mut self, suspensions: &[Suspension]) {
        match suspensions.iter().find(|suspension| suspension.scope.covers(&self.id())) {
            Some(suspension) => {
                self.sync = SyncState::Suspended;
                self.message = suspension.to_string();
            }
            None if self.sync == SyncState::Suspended => {
                self.sync = SyncState::Waiting;
                self.message = "resumed, and not synced since".to_owned();
            }
            None => {}
        }
    }

    pub fn id(&self) -> ServiceId {
        ServiceId::new(&self.stage, &self.service)
    }
}

/// Each hold once, with its reason, however many services it spans.
pub fn holds_by_id(services: &[ServiceStatus]) -> BTreeMap<String, String> {
    services.iter().flat_map(|service| &service.holds).map(|hold| (hold.id.clone(), hold.reason.clone())).collect()
}

/// The records of one project, or of all.
pub async fn records_by_project(home: &Cluster, project: Option<&str>) -> Result<BTreeMap<String, Vec<Record>>> {
    let mut projects: BTreeMap<String, Vec<Record>> = BTreeMap::new();
    for record in Records(home).list(project).await? {
        projects.entry(record.spec.project.clone()).or_default().push(record);
    }
    match project {
        Some(name) if projects.is_empty() => {
            let all = Records(home).list(None).await?;
            let known: BTreeSet<&str> = all.iter().map(|record| record.spec.project.as_str()).collect();
            Err(Problem::new(format!("this cluster has no project `{name}`")).hint(suggest(name, known, "projects")))
        }
        _ => Ok(projects),
    }
}

pub async fn read(
    home: &Arc<Cluster>,
    project: Option<&str>,
    scope: &Scope,
    allow_exec_plugins: bool,
) -> Result<Vec<ProjectStatus>> {
    let mut projects = records_by_project(home, project).await?;
    check_names(&projects.values().flatten().map(|record| record.spec.id()).collect::<Vec<_>>(), scope)?;
    for records in projects.values_mut() {
        records.retain(|record| scope.covers(&record.spec.id()));
    }
    projects.retain(|_, records| !records.is_empty());
    try_join_all(projects.into_iter().map(|(name, records)| of_project(home, name, records, allow_exec_plugins))).await
}

async fn of_project(
    home: &Arc<Cluster>,
    project: String,
    mut records: Vec<Record>,
    allow_exec_plugins: bool,
) -> Result<ProjectStatus> {
    let (project_state, is_served) =
        tokio::try_join!(ProjectState::read(home, &project), Lease::is_served(home, &project))?;
    if !is_served {
        let key = stored_hash_key(home).await?;
        let rules = project_state.fact::<Vec<HealthRule>>(ProjectState::HEALTH_RULES).unwrap_or_default().into();
        let summarizer =
            Summarizer { project: project.clone(), key: key.clone().map_or_else(HashKey::throwaway, Ok)?, rules };
        let mut by_cluster: BTreeMap<ClusterRef, Vec<&mut Record>> = BTreeMap::new();
        for record in &mut records {
            by_cluster
                .entry(ClusterRef::of_secret(record.spec.cluster.kubeconfig_secret.as_deref()))
                .or_default()
                .push(record);
        }
        let refreshes = by_cluster.into_iter().map(|(name, records)| {
            let summarizer = summarizer.clone();
            let can_tell_drift = key.is_some();
            async move {
                let live = connect(home, &name, allow_exec_plugins)
                    .await
                    .map(|cluster| ClusterCache::new(cluster, summarizer));
                join_all(records.into_iter().map(|record| refresh(record, &live, can_tell_drift))).await
            }
        });
        join_all(refreshes).await;
    }

    let suspensions = project_state.suspensions(Utc::now());
    let mut stages: Vec<String> = project_state.fact(ProjectState::STAGES).unwrap_or_default();
    let mut services: Vec<ServiceStatus> = records.iter().map(ServiceStatus::of).collect();
    for service in &mut services {
        service.heed(&suspensions);
        if !stages.contains(&service.stage) && !service.stage.is_empty() {
            stages.push(service.stage.clone());
        }
    }
    stages.retain(|stage| services.iter().any(|service| service.stage == *stage));
    services.sort_by_cached_key(|service| {
        (stages.iter().position(|stage| *stage == service.stage), service.service.clone())
    });
    let commit = project_state.fact::<Commit>(ProjectState::APPLIED).map(|commit| commit.id);
    Ok(ProjectStatus {
        project,
        commit,
        is_served,
        problem: if is_served { project_state.fact(ProjectState::PROBLEM) } else { None },
        stages,
        suspensions,
        services,
        confirmed: project_state.confirmations().map(|(hold, _)| hold.to_owned()).collect(),
    })
}

async fn refresh(record: &mut Record, live: &Result<ClusterCache>, can_tell_drift: bool) {
    let applied = record.status.applied();
    let look = async {
        let live = live.as_ref().map_err(Problem::clone)?;
        if applied.is_empty() || live.cluster.uid != record.spec.cluster.uid {
            return Ok(None);
        }
        let drifted = if can_tell_drift { live.drifted(&record.status.inventory).await? } else { None };
        Ok::<_, Problem>(Some((live.health(applied, true).await?, drifted)))
    };
    let looked = look.await;
    let status = &mut record.status;
    match looked {
        Ok(None) => {}
        Ok(Some((health, drifted))) => {
            status.health = health.state;
            if status.sync != SyncState::Synced {
                return;
            }
            match drifted {
                Some(object) => {
                    status.sync = SyncState::Drifted;
                    status.message = format!("{object} was changed or deleted; `towpath plan` shows how");
                }
                None => status.message = health.message,
            }
        }
        Err(problem) if super::is_unclaimed(&problem) => {
            status.sync = SyncState::Waiting;
            status.message = problem.message;
        }
        Err(problem) => {
            status.sync = SyncState::Unreachable;
            status.health = HealthState::Unknown;
            status.message = problem.to_string();
        }
    }
}
