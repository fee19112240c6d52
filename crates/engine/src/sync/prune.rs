//! Removes what left Git, in the reverse of the order in which it came.

use futures::future::join_all;
use serde_json::{Value, json};

use super::{Flow, OBJECTS_IN_A_BATCH, Outcome, Syncer, worst};
use towpath_controllers::delete_and_destroy;
use towpath_core::digest::random_hex;
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Verb;
use towpath_crds::{RunPhase, START_ANNOTATION, WorkflowStatus, is_on_request, request_of};
use towpath_kube::Resource;
use towpath_plan::{Change, Work};

enum Left {
    Gone,
    Terminating,
    /// A run that has to end first.
    Running,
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
            let is_more_to_go = to_delete > 0 || self.subject.service_context.has_dependency_to_go;
            let mut results = Vec::new();
            for batch in group.chunks(OBJECTS_IN_A_BATCH) {
                if let Err(stop) = self.stop_if_suspended().await {
                    stops.push(stop);
                    break;
                }
                results.extend(join_all(batch.iter().map(|change| self.remove(change))).await);
            }
            for (change, result) in group.iter().zip(results) {
                match result {
                    // What it needs in order to finish, such as its operator, may be next.
                    Ok(Left::Terminating) if is_more_to_go || change.id.kind.is_terraform_state() => {
                        stops.push(Outcome::Waiting(format!("waiting for {} to be deleted", change.id)))
                    }
                    Ok(Left::Gone | Left::Terminating) => _ = self.inventory.remove(&change.id),
                    Ok(Left::Running) => stops.push(Outcome::Waiting(format!("waiting for {} to run", change.id))),
                    Ok(Left::Stays) => {}
                    Err(problem) => stops.push(problem.into()),
                }
            }
            if !stops.is_empty() {
                break;
            }
        }
        worst(stops)
    }

    /// Starts a run that waits for its service's removal. A service that only drops it starts nothing.
    async fn has_run_its_course(&self, id: &ObjectId) -> Result<bool, Problem> {
        let runs = self.live.cluster.objects(Resource::workflow_runs());
        let is_due = |run: &Value| is_on_request(run) && !run.is_terminating() && self.subject.wanted.is_none();
        let Some(run) = runs.get(&id.namespace, &id.name).await?.filter(is_due) else { return Ok(true) };
        let (status, is_requested) = (WorkflowStatus::of(&run), request_of(&run).is_some());
        match status.phase {
            RunPhase::Succeeded if is_requested => Ok(true),
            RunPhase::Failed if is_requested || !self.may_retry_hook => {
                runs.annotate(&run, START_ANNOTATION, Some("")).await?;
                let ServiceId { stage, service } = self.subject.id;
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

    async fn remove(&self, change: &Change) -> Result<Left, Problem> {
        let (cluster, id) = (&self.live.cluster, &change.id);
        if matches!(change.work, Work::Delete { .. })
            && id.kind.is_workflow_run()
            && !self.has_run_its_course(id).await?
        {
            return Ok(Left::Running);
        }
        let left = match &change.work {
            Work::Delete { resource, uid } => match delete_and_destroy(cluster, resource, id, uid).await {
                Ok(true) => Left::Terminating,
                Ok(false) => Left::Gone,
                Err(error) if error.is(409) && change.verb.is_none() => Left::Terminating,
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
                Left::Gone
            }
            Work::Undecided(problem) => return Err(problem.clone()),
            Work::Forget => return Ok(Left::Gone),
            _ => return Ok(Left::Stays),
        };
        if let Some(verb) = change.verb {
            self.announce(verb, id);
        }
        Ok(left)
    }
}
