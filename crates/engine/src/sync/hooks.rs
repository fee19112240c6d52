//! Runs hooks one after another. A running one is recognised by an annotation, so a restart never starts it twice.

use serde_json::Value;

use super::expiry::set_time_to_live;
use super::{Flow, Outcome, Syncer};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::Verb;
use towpath_crds::{HealthState, RunPhase, WorkflowStatus};
use towpath_kube::Resource;
use towpath_plan::{self as plan, Cascades, Health, TIME_TO_LIVE, action_name, holds};
use towpath_render::{Action, Phase};

const RUN: &str = "towpath.dev/run";

impl Syncer<'_> {
    pub(super) async fn run_hooks(&mut self, phase: Phase) -> Flow {
        let input = self.input;
        let Some((wanted, rendered)) = input.wanted else { return Ok(()) };
        if input.is_repair() {
            return Ok(());
        }
        let run = format!("{phase}/{}", wanted.inputs);
        for action in input.due_actions(phase) {
            self.stop_if_suspended().await?;
            self.run_hook(action, phase, &run).await?;
            self.record.status.actions.insert(action_name(action, phase), wanted.inputs.clone());
            self.save().await?;
        }
        // As in Helm, nothing is cleaned up until the whole phase has passed: a later hook may need an earlier one.
        for action in rendered.actions.iter().filter(|action| action.runs_in(phase, wanted.is_upgrade)) {
            self.clean_up(action, &run).await?;
        }
        Ok(())
    }

    async fn find_hook(&self, action: &Action) -> Result<(Resource, Option<Value>), Problem> {
        let declared = &action.object.value;
        let Some(resource) =
            self.live.cluster.discovery().exactly(declared.api_version(), &declared.group_kind()).cloned()
        else {
            let problem = Problem::new(format!("the cluster does not serve the kind of the hook {}", declared.id()));
            return Err(problem.at(action.object.location()).hint("check its apiVersion"));
        };
        let live = self.live.get(&resource, &declared.id()).await?;
        Ok((resource, live))
    }

    async fn run_hook(&mut self, action: &Action, phase: Phase, run: &str) -> Flow {
        let id = action.object.value.id();
        let (resource, live) = self.find_hook(action).await?;
        let status = &self.record.status;
        let has_failed_before = !status.failed_hook.is_empty();
        if has_failed_before && !self.may_retry_hook {
            return Err(Problem::new(&status.message).into());
        }
        let is_this_run = |live: &Value| {
            live.annotation(RUN) == Some(run) && live.uid() != status.failed_hook && !live.is_terminating()
        };
        let running = match live {
            Some(live) if is_this_run(&live) => live,
            // Helm that is stopped halfway leaves a release that no later run can upgrade.
            Some(live) if id.kind.is_workflow_run() && WorkflowStatus::of(&live).phase == RunPhase::Running => {
                self.live.note(&resource, &live).await;
                return Err(Outcome::Waiting(format!("waiting for the previous {id} to end")));
            }
            previous => {
                if action.awaits_health && phase == Phase::Post {
                    self.await_health(&self.inventory.keys().collect::<Vec<_>>(), &format!("{phase} {id}")).await?;
                }
                self.start(action, &resource, previous, run).await?
            }
        };
        self.live.note(&resource, &running).await;
        if let Some(entry) = self.inventory.get_mut(&id) {
            entry.uid = running.uid().to_owned();
        }

        let health = match id.kind.pair() {
            ("", "Pod") if running.text("/status/phase") == "Running" => {
                return Err(Outcome::Waiting(format!("{phase} {id} is running")));
            }
            ("batch", "Job") | ("", "Pod") => plan::assess(&running, &[]),
            _ if id.kind.is_built_in() => Health::healthy(),
            _ => plan::assess(&running, &self.live.summarizer.rules),
        };
        match plan::explain(&self.live.cluster, &resource, &id, health).await {
            health if health.is_final => {
                running.uid().clone_into(&mut self.record.status.failed_hook);
                let hint = match id.kind.pair() {
                    _ if action.delete_on_failure => "mend it and push".to_owned(),
                    ("batch" | "", kind @ ("Job" | "Pod")) => {
                        format!(
                            "read `kubectl -n {} logs {}/{}`, mend it and push",
                            id.namespace,
                            kind.to_lowercase(),
                            id.name
                        )
                    }
                    _ => "read its log, mend it and push".to_owned(),
                };
                if action.delete_on_failure {
                    self.discard(&resource, &id, &running).await?;
                }
                Err(Problem::new(format!("{phase} {id} failed: {}", health.message)).hint(hint).into())
            }
            health if health.state == HealthState::Healthy => Ok(()),
            health => Err(Outcome::Waiting(format!("waiting for {phase} {id}: {}", health.message))),
        }
    }

    async fn start(
        &mut self,
        action: &Action,
        resource: &Resource,
        previous: Option<Value>,
        run: &str,
    ) -> Result<Value, Outcome> {
        let id = action.object.value.id();
        let mut object = plan::labelled(&action.object.value, &self.live.summarizer.project, self.input.id);
        object.set_metadata("annotations", RUN, run);
        match previous {
            // What runs may rely on a password that the hook made, so that is neither made anew nor ever absent.
            Some(previous) if id.kind.is_secret() || (action.object.has_random_values() && !id.kind.is_workload()) => {
                plan::keep_generated(&mut object, &action.object, &previous, false);
            }
            Some(previous) if self.discard(resource, &id, &previous).await? => {
                return Err(Outcome::Waiting(format!("waiting for the previous {id} to be deleted")));
            }
            _ => {}
        }
        let started = self.send(resource, &object).await?;
        self.record.status.failed_hook.clear();
        self.announce(Verb::Run, &id);
        Ok(started)
    }

    /// Deletes a hook's object, and returns whether it is still terminating. An object that holds data is never
    /// deleted, and is applied again in place.
    async fn discard(&self, resource: &Resource, id: &ObjectId, live: &Value) -> Result<bool, Problem> {
        if holds::data_at_stake(id, live).is_some() || (holds::is_marked_to_stay(live) && !id.kind.is_workload()) {
            return Ok(false);
        }
        if self.owns_data(live).await? {
            return Ok(false);
        }
        self.live
            .cluster
            .delete_with_pods(resource, id, live.uid())
            .await
            .map_err(|error| error.while_trying(format_args!("delete the hook {id}")))
    }

    /// Whether the hook is something like an operator's database. The claims of a run that has ended were its scratch space.
    async fn owns_data(&self, hook: &Value) -> Result<bool, Problem> {
        let has_ended = ["/status/completionTime", "/status/finishedAt"].iter().any(|time| hook.at(time).is_string());
        if has_ended || hook.group_kind().is_workflow_run() || !plan::usually_owns_data(&hook.group_kind()) {
            return Ok(false);
        }
        Ok(!Cascades::default().of(&self.live.cluster, hook, &Default::default()).await?.is_empty())
    }

    async fn clean_up(&self, action: &Action, run: &str) -> Result<(), Problem> {
        let id = action.object.value.id();
        let time_to_live = action.object.value.at(TIME_TO_LIVE);
        if !action.delete_on_success && time_to_live.is_null() {
            return Ok(());
        }
        let (resource, live) = self.find_hook(action).await?;
        match live.filter(|live| live.annotation(RUN) == Some(run)) {
            Some(live) if action.delete_on_success => self.discard(&resource, &id, &live).await.map(drop),
            Some(live) if live.at(TIME_TO_LIVE).is_null() => {
                set_time_to_live(&self.live.cluster, &resource, &id, time_to_live).await
            }
            _ => Ok(()),
        }
    }
}
