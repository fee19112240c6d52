//! Carries out a plan's removals, in the reverse of the order in which the objects were applied.
//!
//! Whether an object is deleted at all is decided by `prune.rs` in the `plan` crate. A held removal is skipped here.

use futures::future::join_all;
use serde_json::{Value, json};

use super::{BATCH_SIZE, Flow, Outcome, Syncer, most_serious};
use towpath_controllers::delete_and_destroy;
use towpath_core::digest::random_hex;
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Verb;
use towpath_crds::{RunPhase, START_ANNOTATION, WorkflowStatus, is_on_request, request_of};
use towpath_kube::Resource;
use towpath_plan::{Change, Work};

/// Where one object stands after its removal was attempted.
enum RemovalState {
    /// The object is deleted, released or forgotten, and can leave the inventory.
    Gone,
    Terminating,
    /// The object is a workflow run that has to end before it is deleted.
    Running,
    /// The plan keeps the object for now.
    Stays,
}

impl Syncer<'_> {
    pub(super) async fn prune(&mut self, changes: &[Change]) -> Flow {
        let removals: Vec<&Change> =
            changes.iter().filter(|change| change.is_removal() && change.holds.is_empty()).collect();
        let mut to_delete = removals.iter().filter(|change| matches!(change.work, Work::Delete { .. })).count();
        let mut stops = Vec::new();
        for group in removals.chunk_by(|a, b| a.order() == b.order()) {
            to_delete -= group.iter().filter(|change| matches!(change.work, Work::Delete { .. })).count();
            let is_more_to_go = to_delete > 0 || self.input.service_context.has_dependency_being_removed;
            let mut results = Vec::new();
            for batch in group.chunks(BATCH_SIZE) {
                if let Err(stop) = self.stop_if_suspended().await {
                    stops.push(stop);
                    break;
                }
                results.extend(join_all(batch.iter().map(|change| self.remove(change))).await);
            }
            for (change, result) in group.iter().zip(results) {
                match result {
                    // The next group may hold what this object needs in order to finish, such as its operator.
                    Ok(RemovalState::Terminating) if is_more_to_go || change.id.kind.is_terraform_state() => {
                        stops.push(Outcome::Waiting(format!("waiting for {} to be deleted", change.id)))
                    }
                    Ok(RemovalState::Gone | RemovalState::Terminating) => {
                        self.inventory.remove(&change.id);
                    }
                    Ok(RemovalState::Running) => {
                        stops.push(Outcome::Waiting(format!("waiting for {} to run", change.id)))
                    }
                    Ok(RemovalState::Stays) => {}
                    Err(problem) => stops.push(problem.into()),
                }
            }
            if !stops.is_empty() {
                break;
            }
        }
        most_serious(stops)
    }

    /// Returns whether a workflow run may be deleted. A run that waits for its service's removal is started here, and
    /// must succeed first. A service that stays and only drops the run starts nothing.
    async fn run_before_removal(&self, id: &ObjectId) -> Result<bool, Problem> {
        let runs = self.live.cluster.objects(Resource::workflow_runs());
        let is_due = |run: &Value| is_on_request(run) && !run.is_terminating() && self.input.wanted.is_none();
        let Some(run) = runs.get(&id.namespace, &id.name).await?.filter(is_due) else { return Ok(true) };
        let status = WorkflowStatus::of(&run);
        let is_requested = request_of(&run).is_some();
        match status.phase {
            RunPhase::Succeeded if is_requested => Ok(true),
            RunPhase::Failed if is_requested || !self.may_retry_hook => {
                runs.annotate(&run, START_ANNOTATION, Some("")).await?;
                let ServiceId { stage, service } = self.input.id;
                let hint = format!(
                    "put the service back to mend its scripts, or give up with `towpath forget --stage {stage} --service {service}`"
                );
                Err(Problem::new(format!("{id} failed: {}", status.message)).hint(hint))
            }
            _ if is_requested => Ok(false),
            _ => {
                runs.annotate(&run, START_ANNOTATION, Some(&random_hex(4)?)).await?;
                self.announce(Verb::Run, id);
                Ok(false)
            }
        }
    }

    async fn remove(&self, change: &Change) -> Result<RemovalState, Problem> {
        let cluster = &self.live.cluster;
        let id = &change.id;
        if matches!(change.work, Work::Delete { .. })
            && id.kind.is_workflow_run()
            && !self.run_before_removal(id).await?
        {
            return Ok(RemovalState::Running);
        }
        let state = match &change.work {
            Work::Delete { resource, uid } => match delete_and_destroy(cluster, resource, id, uid).await {
                Ok(true) => RemovalState::Terminating,
                Ok(false) => RemovalState::Gone,
                Err(error) if error.is(409) && change.verb.is_none() => RemovalState::Terminating,
                Err(error) => {
                    let problem = error.while_trying(format_args!("delete {id}"));
                    return Err(if error.is_rejection() {
                        problem.hint("remove what refuses the delete, or put the object back in Git")
                    } else {
                        problem
                    });
                }
            },
            Work::Release { resource } => {
                let patch =
                    json!({"metadata": {"labels": {PROJECT_LABEL: null, STAGE_LABEL: null, SERVICE_LABEL: null}}});
                cluster
                    .merge(resource, id, &patch)
                    .await
                    .map_err(|error| error.while_trying(format_args!("release {id}")))?;
                RemovalState::Gone
            }
            Work::Undecided(problem) => return Err(problem.clone()),
            Work::Forget => return Ok(RemovalState::Gone),
            _ => return Ok(RemovalState::Stays),
        };
        if let Some(verb) = change.verb {
            self.announce(verb, id);
        }
        Ok(state)
    }
}
