//! What people and executors say to runs that are open: decisions, results, and pausing or aborting.

use super::DeliveryState;
use crate::history::{Run, RunState};
use crate::machine::{Control, Decider, TaskAnswer};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;

impl DeliveryState {
    /// Answers every approval that waits for this version in this stage.
    pub fn decide(
        &mut self,
        id: &ServiceId,
        version: &str,
        decider: &Decider,
        answer: impl Fn() -> TaskAnswer,
    ) -> Result<Vec<Run>> {
        self.project().known_stage(&id.stage)?;
        let waiting = || self.open_runs().filter(|run| run.state == RunState::WaitingForApproval);
        let meant = waiting().filter(|run| run.service_id() == *id && run.version == version);
        let meant: Vec<(i64, String)> =
            meant.filter_map(|run| Some((run.number, run.running_task()?.id.clone()))).collect();
        if meant.is_empty() {
            let others: Vec<String> =
                waiting().map(|run| format!("{} {} in {}", run.service, run.version, run.stage)).collect();
            let hint = match others.is_empty() {
                true => format!("none waits anywhere; `towpath history --service {}` shows where it is", id.service),
                false => format!("these wait: {}", list(&others, 8)),
            };
            return Err(
                Problem::new(format!("no approval waits for {} {version} in {}", id.service, id.stage)).hint(hint)
            );
        }
        // A person who has given the first approval to some of the runs can still give it to the others.
        let outcomes: Vec<Result<()>> =
            meant.iter().map(|(_, task)| self.machine.decide(task, decider, answer())).collect();
        if outcomes.iter().all(Result::is_err) {
            outcomes.into_iter().collect::<Result<()>>()?;
        }
        self.advance();
        Ok(self.runs(&meant.iter().map(|(number, _)| *number).collect::<Vec<_>>()))
    }

    /// `id` finds the task. Its `name`, and its `context` unless that is empty, must agree. Returns the context.
    ///
    /// An approval is answered by `decider`, and any other task by `source`.
    pub fn answer(
        &mut self,
        id: &str,
        (name, context): (&str, &str),
        source: &str,
        decider: Option<&Decider>,
        answer: TaskAnswer,
    ) -> Result<String> {
        let run = self.open_runs().find(|run| run.running_task().is_some_and(|task| task.id == id));
        let found = run.and_then(|run| Some((run.running_task()?.name.clone(), run.context.clone())));
        if let Some((own_name, own_context)) =
            found.as_ref().filter(|found| found.0 != name || (!context.is_empty() && found.1 != context))
        {
            let problem = Problem::new(format!("that id is of a `{own_name}` task in the context {own_context}"));
            return Err(problem.hint("mend `type`, `shkeptncontext` or `triggeredid`"));
        }
        match decider {
            Some(decider) => self.machine.decide(id, decider, answer)?,
            None => self.machine.answer(id, source, answer)?,
        }
        Ok(found.unwrap_or_default().1)
    }

    pub fn control(&mut self, is_meant: impl Fn(&Run) -> bool, control: Control, by: &str) -> Result<Vec<Run>> {
        let is_fit = |run: &Run| control != Control::Resume || run.paused_by.is_some();
        let meant: Vec<i64> =
            self.open_runs().filter(|run| is_meant(run) && is_fit(run)).map(|run| run.number).collect();
        if meant.is_empty() {
            let state = if control == Control::Resume { "paused" } else { "open" };
            return Err(Problem::new(format!("no {state} run matches")).hint("`towpath history --open` lists them"));
        }
        meant.iter().for_each(|number| self.machine.control(*number, control, by));
        self.advance();
        Ok(self.runs(&meant))
    }
}
