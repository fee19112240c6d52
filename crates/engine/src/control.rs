//! What people decide: confirming a hold, suspending, resuming and forgetting. None of it needs Git or a server.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Datelike, SubsecRound, Utc};
use serde_json::{Value, json};

use super::once::check_names;
use super::status::records_by_project;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::Hold;
use towpath_kube::{Cluster, Confirmation, ProjectState, Record, Records, Scope, Suspension};

/// The probe of a cluster is short, since only a warning depends on it and a cluster that is gone may never answer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// The named project or else the only one, with its records.
pub async fn choose_project(home: &Cluster, name: Option<&str>, scope: &Scope) -> Result<(String, Vec<Record>)> {
    let mut projects = records_by_project(home, name).await?;
    if projects.len() > 1 {
        let names: Vec<&String> = projects.keys().collect();
        return Err(Problem::new(format!("this cluster has several projects: {}", list(&names, 8)))
            .hint("name one with --project"));
    }
    let none =
        || Problem::new("this cluster has no Towpath project").hint("check the context, or run `towpath sync` first");
    let (project, records) = projects.pop_first().ok_or_else(none)?;
    check_names(&records.iter().map(|record| record.spec.id()).collect::<Vec<_>>(), scope)?;
    Ok((project, records))
}

/// Confirms the hold with this id, if it is among `holds`, and returns its reason.
pub async fn confirm(
    home: &Cluster,
    project: &str,
    id: &str,
    holds: Vec<(ServiceId, &Hold)>,
) -> Result<Option<String>> {
    let mut confirmation = Confirmation::default();
    let mut reason = None;
    for (service, hold) in holds.into_iter().filter(|(_, hold)| hold.id == id && !hold.steps.is_empty()) {
        confirmation.steps.extend(hold.steps.iter().cloned());
        confirmation.services.insert((service.stage, service.service));
        reason = Some(hold.reason.clone());
    }
    if reason.is_some() {
        ProjectState::write(home, project, vec![(ProjectState::confirmation_key(id), json!(confirmation))]).await?;
    }
    Ok(reason)
}

pub fn parse_reason(text: &str) -> Result<String, &'static str> {
    (1..=500)
        .contains(&text.trim().chars().count())
        .then(|| text.trim().to_owned())
        .ok_or("it must have 1 to 500 characters")
}

pub fn parse_end(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let after = |duration| Utc::now().checked_add_signed(chrono::Duration::from_std(duration).ok()?);
    let end = DateTime::parse_from_rfc3339(text)
        .ok()
        .map(|time| time.to_utc())
        .or_else(|| after(humantime::parse_duration(text).ok()?));
    let end = end.ok_or("it is neither a duration nor an RFC 3339 time with its zone")?.trunc_subsecs(3);
    if end <= Utc::now() {
        Err("it must be in the future")
    } else if end.year() > 9999 {
        // The project state stores it in RFC 3339, whose years have four digits.
        Err("it must be before the year 10000")
    } else {
        Ok(end)
    }
}

pub async fn suspend(home: &Cluster, project: &str, suspension: &Suspension) -> Result<()> {
    ProjectState::write(home, project, vec![(ProjectState::suspension_key(&suspension.scope), json!(suspension))]).await
}

/// Lifts every suspension within `scope`. Returns those, and the wider ones that still cover a part of it.
pub async fn resume(home: &Cluster, project: &str, scope: &Scope) -> Result<(Vec<Suspension>, Vec<Suspension>)> {
    let suspensions = ProjectState::read(home, project).await?.suspensions(Utc::now());
    let (lifted, mut remaining): (Vec<_>, Vec<_>) =
        suspensions.into_iter().partition(|suspension| scope.contains(&suspension.scope));
    if !lifted.is_empty() {
        ProjectState::write(
            home,
            project,
            lifted.iter().map(|suspension| (ProjectState::suspension_key(&suspension.scope), Value::Null)).collect(),
        )
        .await?;
    }
    remaining.retain(|suspension| suspension.scope.overlaps(scope));
    Ok((lifted, remaining))
}

/// Deletes records, and nothing that they list. Where services have moved, only what they left behind is forgotten.
pub async fn forget(home: &Cluster, mut records: Vec<Record>, scope: &Scope) -> Result<Vec<Record>> {
    records.retain(|record| scope.covers(&record.spec.id()));
    if records.iter().any(|record| record.spec.departed) {
        records.retain(|record| record.spec.departed);
    }
    if scope.service.is_none() && records.iter().any(|record| record.spec.id().is_claim()) {
        // The claim is on Towpath's own cluster, and has yet to be released.
        records.retain(|record| record.spec.cluster.kubeconfig_secret.is_some());
    }
    for record in &records {
        Records(home).delete(record).await?;
    }
    Ok(records)
}

/// Whether a cluster that has objects of these records answers, and is still the same one.
pub async fn is_any_reachable(home: &Arc<Cluster>, records: &[Record], allow_exec_plugins: bool) -> bool {
    let occupied =
        records.iter().filter(|record| !record.status.inventory.is_empty()).map(|record| &record.spec.cluster);
    let clusters: BTreeSet<(Option<&str>, &str)> =
        occupied.map(|cluster| (cluster.kubeconfig_secret.as_deref(), cluster.uid.as_str())).collect();
    for (secret, uid) in clusters {
        let reached = tokio::time::timeout(PROBE_TIMEOUT, home.reach(secret, allow_exec_plugins)).await;
        if matches!(reached, Ok(Ok(cluster)) if cluster.uid == uid) {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_that_is_refused_says_which_bound_it_passes() {
        assert!(parse_end("2h").is_ok());
        assert_eq!(parse_end("2001-01-01T00:00:00Z"), Err("it must be in the future"));
        assert_eq!(parse_end("9000years"), Err("it must be before the year 10000"));
    }
}
