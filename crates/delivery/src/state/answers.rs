//! Requests that concern open runs: approvals, executors' results, and pausing, resuming or aborting.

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
        let matching: Vec<(i64, String)> = waiting()
            .filter(|run| run.service_id() == *id && run.version == version)
            .filter_map(|run| Some((run.number, run.running_task()?.id.clone())))
            .collect();
        if matching.is_empty() {
            let others: Vec<String> =
                waiting().map(|run| format!("{} {} in {}", run.service, run.version, run.stage)).collect();
            let hint = if others.is_empty() {
                format!("none waits anywhere; `towpath history --service {}` shows where it is", id.service)
            } else {
                format!("these wait: {}", list(&others, 8))
            };
            let message = format!("no approval waits for {} {version} in {}", id.service, id.stage);
            return Err(Problem::new(message).hint(hint));
        }
        let mut problems = Vec::new();
        for (_, task) in &matching {
            if let Err(problem) = self.machine.decide(task, decider, answer()) {
                problems.push(problem);
            }
        }
        // A person who has given the first approval to some of the runs can still give it to the others.
        if problems.len() == matching.len() {
            return Err(problems.remove(0));
        }
        self.advance();
        let numbers: Vec<i64> = matching.iter().map(|(number, _)| *number).collect();
        Ok(self.runs(&numbers))
    }

    /// Answers the task `id`, and returns its context. `name` must match the task, and so must a non-empty `context`.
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
        if let Some((own_name, own_context)) = &found
            && (own_name != name || (!context.is_empty() && own_context != context))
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

    /// Pauses, resumes or aborts the open runs that `matches` selects, and returns them.
    pub fn control(&mut self, matches: impl Fn(&Run) -> bool, control: Control, by: &str) -> Result<Vec<Run>> {
        let applies = |run: &Run| control != Control::Resume || run.paused_by.is_some();
        let numbers: Vec<i64> =
            self.open_runs().filter(|run| matches(run) && applies(run)).map(|run| run.number).collect();
        if numbers.is_empty() {
            let state = if control == Control::Resume { "paused" } else { "open" };
            return Err(Problem::new(format!("no {state} run matches")).hint("`towpath history --open` lists them"));
        }
        for number in &numbers {
            self.machine.control(*number, control, by);
        }
        self.advance();
        Ok(self.runs(&numbers))
    }
}
