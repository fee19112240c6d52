//! Starts the rollback that a person requests, or previews what it would do.

use serde_json::Map;

use super::{DeliveryState, new_context};
use crate::history::{Cause, Run, TaskKind};
use crate::machine::{Trigger, has_yet_to_promote};
use crate::tasks;
use towpath_config::{Pin, Sequence};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};

impl DeliveryState {
    /// Returns the numbers of the runs in the stage that a rollback of the version `bad` aborts.
    pub(super) fn runs_aborted_by_rollback(&self, id: &ServiceId, bad: &str) -> Vec<i64> {
        let is_aborted = |run: &&Run| run.has_turn || ((run.has_deployed() || run.is_rollback()) && run.version == bad);
        self.open_runs().filter(|run| run.service_id() == *id).filter(is_aborted).map(|run| run.number).collect()
    }

    /// Returns the version that a rollback would remove, the pin that it would leave, and the runs that it would abort.
    pub fn foresee_rollback(&self, service: &str, stage: &str) -> Result<(String, Pin, Vec<Run>)> {
        let id = ServiceId::new(stage, service);
        let (pin, bad) = self.pin(stage, service)?;
        let restored = match tasks::rollback_target(&pin, &self.machine.stage_record(&id), &bad.name, &id)? {
            Some(name) => Pin { version: Some(self.version(service, &name)?), ..Pin::default() },
            None => Pin { candidate: None, serves_candidate: false, ..pin },
        };
        let mut aborted = self.runs(&self.runs_aborted_by_rollback(&id, &bad.name));
        aborted
            .extend(self.machine.relying_on(&id, &bad.name).into_iter().filter(|run| has_yet_to_promote(run)).cloned());
        Ok((bad.name, restored, aborted))
    }

    /// Starts a rollback ahead of all other runs. Returns its run, and the runs that it has aborted.
    pub fn roll_back(
        &mut self,
        service: &str,
        stage: &str,
        expected: Option<&str>,
        actor: String,
        reason: String,
    ) -> Result<(Run, Vec<Run>)> {
        let id = ServiceId::new(stage, service);
        let (pin, version) = self.pin(stage, service)?;
        if let Some(expected) = expected
            && expected != version.name
        {
            let problem = Problem::new(format!("{id} has {} by now, not {expected:.100}", version.name));
            return Err(problem.hint("look at it again before you roll back"));
        }
        let is_under_way = |run: &&Run| {
            run.version == version.name && run.running_task().is_some_and(|task| task.kind() == TaskKind::Rollback)
        };
        if let Some(run) = self.open_runs().filter(|run| run.service_id() == id).find(is_under_way) {
            return Ok((run.clone(), Vec::new()));
        }
        // Nothing is aborted unless there is a version to return to.
        tasks::rollback_target(&pin, &self.machine.stage_record(&id), &version.name, &id)?;
        let aborted = self.runs_aborted_by_rollback(&id, &version.name);
        for number in &aborted {
            self.machine.abort_run(*number, format!("{actor} rolled {} back", version.name));
        }
        let cause = Cause { actor, reason, asked: Some(self.machine.now()), only: true, ..Cause::default() };
        let trigger =
            Trigger { context: new_context()?, service: service.to_owned(), version, cause, data: Map::new() };
        let number = self.machine.start(&trigger, stage, &Sequence::of_one_task("rollback"));
        let unstarted = || Problem::new(format!("the rollback did not start in {id}")).hint("try again");
        Ok((self.machine.run(number).cloned().ok_or_else(unstarted)?, self.runs(&aborted)))
    }
}
