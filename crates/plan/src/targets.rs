//! Says which script targets a plan would run, and why.

use std::sync::Arc;

use serde_json::Value;

use super::holds;
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::{Hold, RunPhase, RunTarget, TARGETS_ANNOTATION, WorkflowRunSpec, WorkflowStatus, is_on_request};
use towpath_kube::{Cluster, Query, Resource};
use towpath_render::targets::PARTS_ANNOTATION;

/// Says why a hook runs its script targets. `last` is the previous run, if that is known.
pub fn why_they_run(run: &Value, last: Option<&Value>) -> Option<String> {
    let targets = run.annotation(TARGETS_ANNOTATION)?;
    let [now, before] =
        [Some(run), last].map(|run| run.and_then(|run| run.annotation(PARTS_ANNOTATION)).unwrap_or("").split(' '));
    let changed: Vec<&str> =
        now.zip(before).filter(|(now, before)| now != before).filter_map(|(now, _)| now.split('=').next()).collect();
    let why = match last {
        _ if !targets.contains("upgrade") => "since no install has succeeded yet".to_owned(),
        None => "since it has changed".to_owned(),
        Some(_) if !changed.is_empty() => format!("because of a change to its {}", changed.join(" and ")),
        Some(last) if WorkflowStatus::of(last).phase == RunPhase::Failed => "since their last run failed".to_owned(),
        Some(_) => "since its settings have changed".to_owned(),
    };
    Some(format!("the targets {targets}, {why}{}", describe_run_settings(run)))
}

/// What a service has asked to run its targets with, which a reviewer must see where no diff shows it.
fn describe_run_settings(run: &Value) -> String {
    let WorkflowRunSpec { steps, service_account_name, .. } = run.part("/spec");
    let images = steps.iter().filter_map(|step| step.image.as_ref()).map(|image| format!("; in the image {image}"));
    let secrets = steps.iter().flat_map(|step| &step.secrets).map(|secret| format!("; with Secret {}", secret.name));
    images.chain(service_account_name.map(|name| format!("; as ServiceAccount {name}"))).chain(secrets).collect()
}

/// Whether a diff would be all of a run of targets. Towpath wrote that, and the change's note says what it does.
pub fn is_whole_run(before: Option<&Value>, after: Option<&Value>) -> bool {
    before
        .xor(after)
        .is_some_and(|run| run.group_kind().is_workflow_run() && run.annotation(TARGETS_ANNOTATION).is_some())
}

/// Returns the target of a run that is only stored until something requests it, such as its service's removal.
fn target_on_request(run: &Value) -> Option<&str> {
    if is_on_request(run) { run.annotation(TARGETS_ANNOTATION) } else { None }
}

/// Returns the note for deleting a run that waits for its service's removal.
pub fn on_removal(run: &Value) -> Option<String> {
    let target = target_on_request(run)?;
    Some(format!("runs the target {target} first, since the service is removed"))
}

/// Returns the note for creating such a run, which would otherwise read as about to start.
pub fn when_it_runs(run: &Value) -> Option<String> {
    let target = target_on_request(run)?;
    Some(format!("only stored: the target {target} does not run now"))
}

/// Returns the reason for holding this run, if it runs the target `clobber`.
pub fn clobbering(run: &Value) -> Option<String> {
    if target_on_request(run) != Some("clobber") {
        return None;
    }
    let service = service_of(run);
    Some(format!("the target clobber of {service} deletes all that its targets have made, definitions and data too"))
}

/// Refuses to move a service with script targets. In the new place `upgrade` would find nothing, and in the old one
/// nothing would be uninstalled.
pub fn refuse_move<'a>(new: &ObjectId, mut dropped: impl Iterator<Item = &'a ObjectId>) -> Result<()> {
    if is_uninstall(new) && dropped.any(is_uninstall) {
        return Err(Problem::new("what its targets have installed cannot move to another namespace or cluster")
            .hint("undo that, or remove the service first"));
    }
    Ok(())
}

pub fn is_uninstall(id: &ObjectId) -> bool {
    id.kind.is_workflow_run() && id.name.rsplit('.').next().is_some_and(|last| last.starts_with("uninstall-"))
}

/// What a script will delete is unknown, so any volume claim in its namespace that is not Towpath's own counts.
pub async fn data_hold(home: &Arc<Cluster>, run: &Value) -> Result<Option<Hold>> {
    if !is_uninstall(&run.id()) {
        return Ok(None);
    }
    let RunTarget { namespace, kubeconfig_secret, .. } = run.part("/spec/target");
    let held = |stake: String| {
        Some(holds::single(
            "uninstall",
            run.uid().to_owned(),
            format!("the target uninstall of {} may destroy {stake}", service_of(run)),
        ))
    };
    let cluster = match home.reach(kubeconfig_secret.as_deref(), false).await {
        Err(problem) if !problem.is_transient => {
            return Ok(held(format!("data in namespace {namespace}, which could not be looked at")));
        }
        reached => reached?,
    };
    let query = Query { metadata_only: true, ..Query::within(&namespace).labelled(format!("!{PROJECT_LABEL}")) };
    let claims = cluster
        .objects(Resource::known("v1", "PersistentVolumeClaim", "persistentvolumeclaims", true))
        .list(&query)
        .await?;
    let ids: Vec<ObjectId> = claims.iter().map(Object::id).collect();
    if ids.is_empty() {
        return Ok(None);
    }
    Ok(held(format!("the data of {}", list(&ids, 3))))
}

fn service_of(run: &Value) -> String {
    format!("{}/{}", run.text("/spec/env/TOWPATH_STAGE"), run.text("/spec/env/TOWPATH_SERVICE"))
}
