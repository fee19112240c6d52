//! The decisions about a run: how its steps stand, which may start, and when it is over.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::executor::Observed;
use super::pod_state::{DELETED, timed_out};
use towpath_core::wording::{count, list};
use towpath_crds::{RunPhase, StepAttempt, StepStatus, WorkflowRunSpec, WorkflowStatus};

/// Copies the observed attempts into the status. An attempt that has ended stays as it was recorded.
pub fn record_attempts(status: &mut WorkflowStatus, spec: &WorkflowRunSpec, observed: &Observed, now: DateTime<Utc>) {
    for (step, wanted) in status.steps.iter_mut().zip(&spec.steps) {
        let found = observed.attempts.get(&step.name).map_or(&[][..], Vec::as_slice);
        step.attempts.resize(step.attempts.len().max(found.len()), StepAttempt::default());
        for (number, attempt) in step.attempts.iter_mut().enumerate().filter(|(_, attempt)| !attempt.phase.has_ended())
        {
            match found.get(number).cloned().flatten() {
                Some(found) => *attempt = found,
                None => {
                    attempt.phase = RunPhase::Failed;
                    attempt.message = DELETED.to_owned();
                    attempt.finished_at = Some(now);
                }
            }
        }
        let may_retry = step.attempts.len() <= wanted.retries.unwrap_or(0) as usize
            && !observed.out_of_retries.contains(&step.name);
        step.phase = match step.attempts.last().map(|attempt| attempt.phase) {
            Some(RunPhase::Failed) if may_retry => RunPhase::Pending,
            phase => phase.unwrap_or_default(),
        };
    }
}

/// Each step that may start, with the number of its attempt. After a failure none does.
pub fn due(status: &WorkflowStatus, spec: &WorkflowRunSpec) -> Vec<(usize, usize)> {
    if status.steps.iter().any(|step| step.phase == RunPhase::Failed) {
        return Vec::new();
    }
    let is_due = |(index, step): &(usize, &StepStatus)| {
        step.phase == RunPhase::Pending
            && step.attempts.iter().all(|attempt| attempt.phase.has_ended())
            && spec.needs(*index).into_iter().all(|need| status.steps[need].phase == RunPhase::Succeeded)
    };
    status.steps.iter().enumerate().filter(is_due).map(|(index, step)| (index, step.attempts.len())).collect()
}

/// Ends the run if it is over, and otherwise says what it is doing. Steps that are running when another fails may
/// finish. `overdue` is the run's timeout, once that has passed.
pub fn judge(status: &mut WorkflowStatus, observed: &Observed, overdue: Option<Duration>) {
    let with = |phase: RunPhase| status.steps.iter().filter(move |step| step.phase == phase);
    let failure = with(RunPhase::Failed).next().map(|step| {
        let tries = if step.attempts.len() > 1 { format!(" {} times", step.attempts.len()) } else { String::new() };
        format!("step {} failed{tries}: {}", step.name, step.attempts.last().map_or("", |attempt| &attempt.message))
    });
    let running: Vec<&str> = with(RunPhase::Running).map(|step| step.name.as_str()).collect();
    let waiting =
        with(RunPhase::Pending).find_map(|step| Some(format!("step {}: {}", step.name, step.attempts.last()?.message)));
    let doing = if running.is_empty() {
        waiting.or(observed.delay.clone()).unwrap_or_default()
    } else {
        format!("running {}", list(&running, 5))
    };
    match (failure.or(observed.failure.clone()), overdue) {
        _ if with(RunPhase::Succeeded).count() == status.steps.len() => {
            let message = format!("{} succeeded", count(status.steps.len(), "step"));
            end(status, RunPhase::Succeeded, &message);
        }
        (Some(failure), _) if running.is_empty() || overdue.is_some() || observed.failure.is_some() => {
            end(status, RunPhase::Failed, &failure)
        }
        (_, Some(timeout)) => {
            let cause = status.trouble.clone().unwrap_or(doing);
            end(status, RunPhase::Failed, &timed_out(timeout, &cause));
        }
        _ => status.message = doing,
    }
}

pub fn end(status: &mut WorkflowStatus, outcome: RunPhase, message: &str) {
    status.outcome = Some(outcome);
    status.message = message.to_owned();
    for step in status.steps.iter_mut().filter(|step| !step.phase.has_ended()) {
        step.phase = if step.attempts.is_empty() { RunPhase::Skipped } else { RunPhase::Cancelled };
        for attempt in step.attempts.iter_mut().filter(|attempt| !attempt.phase.has_ended()) {
            attempt.phase = RunPhase::Cancelled;
            attempt.finished_at = Some(Utc::now());
        }
    }
}
