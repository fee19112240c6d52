//! The machine's inputs: reports from Towpath's own workers, answers from outside executors, and people's commands.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::endings::truncated;
use super::{Machine, is_run_by_towpath};
use crate::history::{DatedVersion, Effect, Evaluation, EventKind, PullRequest, Run, TaskKind, TaskState};
use crate::history::{Time, Verdict, format_time};
use towpath_config::Version;
use towpath_core::problem::{Problem, Result};

const MAX_EXECUTORS: usize = 20;
const MAX_DATA_BYTES: usize = 256 << 10;

/// What one of Towpath's own workers says about its task.
pub enum Report {
    /// The task is waiting for something, which the text describes.
    Note(String),
    /// An outage keeps the task from measuring. The text quotes no log, and also becomes the run's message.
    Outage(String),
    /// The task measures until this time, and its timeout counts from then.
    Measuring(Time),
    /// The task has changed the pin, or has found it changed already.
    Pinned {
        effect: Effect,
        version: Version,
        commit: Option<String>,
    },
    /// The task's pull request was opened or merged. The text says who merged it, if that is known.
    PullRequest(PullRequest, Option<String>),
    /// The task has started the workflow run with this id.
    Workflow(String),
    Done(Box<Outcome>),
}

pub struct Outcome {
    pub end: End,
    pub message: String,
    /// The events of later tasks carry this data, under this task's name.
    pub data: Value,
    pub evaluation: Option<Evaluation>,
}

#[derive(Clone, Copy)]
pub enum End {
    With(Verdict),
    /// The task did its work and judged nothing, so an earlier warning stands.
    Neutral,
    Skipped,
    /// The stage has moved on without the run, which is aborted.
    Superseded,
    /// A freeze began before the task could commit. The task starts again later.
    Deferred,
}

impl Outcome {
    pub fn new(end: End, message: impl Into<String>) -> Self {
        Self { end, message: message.into(), data: Value::Null, evaluation: None }
    }
}

/// What an outside executor says about a task, or what a person decides about an approval.
pub enum TaskAnswer {
    Started,
    Status(String),
    Finished { result: Verdict, message: String, data: Map<String, Value> },
}

impl TaskAnswer {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Finished { result: Verdict::Fail, .. })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Control {
    Pause,
    Resume,
    Abort,
}

/// Makes a task's progress the run's message, unless that message says that the service is suspended.
fn show_progress(run: &mut Run, message: String) {
    if run.suspension.is_none() {
        run.message = message;
    }
}

impl Machine {
    /// Finds a running task by its id. Returns its run, and its index in that run.
    pub(super) fn running(&self, task: &str) -> Option<(&Run, usize)> {
        let run = self.runs.get(self.tasks.get(task)?)?;
        Some((run, run.tasks.iter().position(|found| found.id == task && found.state == TaskState::Running)?))
    }

    pub fn is_running(&self, task: &str) -> bool {
        self.running(task).is_some()
    }

    pub fn report(&mut self, task: &str, report: Report) {
        let Some((number, index)) = self.running(task).map(|(run, index)| (run.number, index)) else { return };
        self.update(number, |machine, run| match report {
            Report::Note(note) => run.tasks[index].message = truncated(&note),
            Report::Outage(note) => {
                run.tasks[index].message = truncated(&note);
                let message = truncated(&format!("{} is {note}", run.tasks[index].name));
                show_progress(run, message);
            }
            Report::Measuring(end) => {
                let task = &mut run.tasks[index];
                task.not_before = Some(end);
                task.message = format!("measuring until {}", format_time(end));
            }
            Report::Pinned { effect, version, commit } => machine.note_pin(run, index, effect, version, commit),
            Report::PullRequest(pull, by) => machine.note_pull_request(run, index, pull, by),
            Report::Workflow(id) => run.tasks[index].workflow = Some(id),
            Report::Done(outcome) => machine.conclude(run, index, *outcome),
        });
    }

    fn note_pin(&mut self, run: &mut Run, index: usize, effect: Effect, version: Version, commit: Option<String>) {
        let at = self.now;
        let task = &mut run.tasks[index];
        task.effect = Some(effect);
        if let Some(commit) = commit
            && task.commit.as_ref() != Some(&commit)
        {
            let message = match effect {
                Effect::Candidate => format!("commit {commit:.10} has {} as the candidate", version.name),
                Effect::Dropped => format!("commit {commit:.10} drops the candidate"),
                Effect::Live | Effect::RolledBack => format!("commit {commit:.10} makes {} the version", version.name),
            };
            task.commit = Some(commit);
            show_progress(run, message.clone());
            self.record_run_event(run, EventKind::PinMoved, message);
        }
        if run.has_gone_back() {
            DatedVersion { version: run.target_version(), at }.add_to(&mut self.stage_record_mut(run).rolled_back);
        }
        let stage_record = self.stage_record_mut(run);
        match effect {
            Effect::RolledBack => stage_record.restored = Some(version.name.clone()),
            Effect::Live => stage_record.restored = None,
            Effect::Candidate => stage_record.abandoned = None,
            Effect::Dropped => {}
        }
        stage_record.pinned = Some(DatedVersion { version, at });
    }

    fn conclude(&mut self, run: &mut Run, index: usize, outcome: Outcome) {
        let Outcome { end, message, data, evaluation } = outcome;
        if let Some(evaluation) = &evaluation {
            self.changes.evaluations.push((run.tasks[index].id.clone(), run.service_id(), evaluation.clone()));
        }
        if run.tasks[index].kind() == TaskKind::GetAction
            && let Some(action) = data.get("action")
        {
            run.data.insert("action".to_owned(), action.clone());
        }
        if !data.is_null() {
            run.data.insert(run.tasks[index].name.clone(), data);
        }
        run.tasks[index].evaluation = evaluation;
        let earlier_result = run.tasks.iter().rev().find_map(|task| task.result).unwrap_or(Verdict::Pass);
        match end {
            End::With(result) => self.end_task(run, index, TaskState::Finished, Some(result), message),
            End::Neutral => self.end_task(run, index, TaskState::Finished, Some(earlier_result), message),
            End::Skipped => self.end_task(run, index, TaskState::Skipped, None, message),
            End::Superseded => self.abort(run, message),
            End::Deferred => run.tasks[index].state = TaskState::Pending,
        }
    }

    /// Records an answer. A task is done once each executor that started it has finished it. Repeating an answer
    /// changes nothing.
    pub fn answer(&mut self, task: &str, source: &str, answer: TaskAnswer) -> Result<()> {
        let closed = || {
            Problem::new(format!("no open task has the id `{task}`"))
                .hint("it has ended or timed out, or `triggeredid` is wrong")
        };
        let (run, index) =
            self.running(task).filter(|(run, index)| !is_run_by_towpath(&run.tasks[*index])).ok_or_else(closed)?;
        let mut merged = run.data.clone();
        if let TaskAnswer::Finished { data, .. } = &answer {
            merged.extend(data.clone());
        }
        let executors = &run.tasks[index].executors;
        if Value::from(merged.clone()).to_string().len() > MAX_DATA_BYTES
            || (executors.len() >= MAX_EXECUTORS && !executors.contains(source))
        {
            let limits = format!("{} KiB of data or {MAX_EXECUTORS} executors", MAX_DATA_BYTES >> 10);
            return Err(Problem::new(format!("the run would be over the limit of {limits}"))
                .hint("send a link in place of a report"));
        }
        self.update(run.number, |machine, run| {
            run.data = merged;
            let task = &mut run.tasks[index];
            match answer {
                TaskAnswer::Started => {
                    task.executors.insert(source.to_owned());
                    task.message = truncated(&format!("{source} is running it"));
                }
                TaskAnswer::Status(message) => task.message = truncated(&format!("{source}: {message}")),
                TaskAnswer::Finished { result, message, .. } => {
                    machine.record_answer(run, index, source, result, &message)
                }
            }
        });
        Ok(())
    }

    /// Records one executor's or approver's result. The task ends with the worst result once nobody else is awaited.
    fn record_answer(&mut self, run: &mut Run, index: usize, source: &str, result: Verdict, message: &str) {
        let task = &mut run.tasks[index];
        let is_approval = task.kind() == TaskKind::Approval;
        let is_worst = task.answers.values().all(|other| *other <= result);
        task.answers.insert(source.to_owned(), result);
        if is_worst {
            let prefix = match result {
                _ if !is_approval => "",
                Verdict::Fail => "rejected by ",
                Verdict::Pass | Verdict::Warning => "approved by ",
            };
            task.message = truncated(format!("{prefix}{source}: {message}").trim_end_matches([':', ' ']));
        }
        task.actor = if is_approval { Some(source.to_owned()) } else { None };
        if is_approval || task.executors.iter().all(|executor| task.answers.contains_key(executor)) {
            let worst = task.answers.values().max().copied();
            let message = task.message.clone();
            self.end_task(run, index, TaskState::Finished, worst, message);
        }
    }

    pub fn abort_run(&mut self, number: i64, why: String) {
        self.update(number, |machine, run| machine.abort(run, why));
    }

    /// Pauses, resumes or aborts a run. A pause lets the running task end, and starts no other.
    pub fn control(&mut self, number: i64, control: Control, by: &str) {
        self.update(number, |machine, run| match control {
            Control::Pause if run.paused_by.is_none() => {
                run.paused_by = Some(by.to_owned());
                machine.record_run_event(run, EventKind::RunPaused, format!("paused by {by}"));
            }
            Control::Resume if run.paused_by.is_some() => {
                run.paused_by = None;
                machine.record_run_event(run, EventKind::RunResumed, format!("resumed by {by}"))
            }
            Control::Abort if run.has_deployed() && !run.is_rollback() => {
                let undo = format!("towpath rollback {} --stage {}", run.service, run.stage);
                let stays = "what it pinned stays, a candidate or half a release too";
                machine.abort(run, format!("aborted by {by}; {stays}, until `{undo}` or the next version"));
                // The advice is about this stage, so the runs that waited for this one must not repeat it.
                let results = &mut machine.stage_record_mut(run).results;
                if let Some(result) = results.iter_mut().find(|result| result.number == run.number) {
                    result.reason = format!("aborted by {by}");
                }
            }
            Control::Abort => machine.abort(run, format!("aborted by {by}")),
            Control::Pause | Control::Resume => {}
        });
    }
}
