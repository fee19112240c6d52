//! What tasks, executors and people tell the machine.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::endings::shortened;
use super::{Machine, is_own};
use crate::history::{Effect, Evaluation, EventKind, PullRequest, Run, Stamp, TaskState, Time, Verdict, format_time};
use towpath_config::Version;
use towpath_core::problem::{Problem, Result};

const MAX_EXECUTORS: usize = 20;
const MAX_DATA: usize = 256 << 10;

/// From one of Towpath's own tasks.
pub enum Report {
    /// What it is waiting for.
    Note(String),
    /// What keeps it from measuring. This quotes no log, and is the run's message too.
    Outage(String),
    /// It measures until this time, which its timeout counts from.
    Measuring(Time),
    Pinned {
        effect: Effect,
        version: Version,
        commit: Option<String>,
    },
    /// It was opened or merged, and by whom if that is known.
    PullRequest(PullRequest, Option<String>),
    /// The id of its workflow's run.
    Workflow(String),
    Done(Box<Outcome>),
}

pub struct Outcome {
    pub end: End,
    pub message: String,
    /// For later tasks' events, under this task's name.
    pub data: Value,
    pub evaluation: Option<Evaluation>,
}

#[derive(Clone, Copy)]
pub enum End {
    With(Verdict),
    /// It did its work, and judged nothing: a warning before it stands.
    Neutral,
    Skipped,
    /// The stage has moved on without it.
    Superseded,
    /// A freeze began first. It starts again later.
    Deferred,
}

impl Outcome {
    pub fn new(end: End, message: impl Into<String>) -> Self {
        Self { end, message: message.into(), data: Value::Null, evaluation: None }
    }
}

/// From an outside executor, or from a person who decides an approval.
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
    /// The run and the index of a task that is running.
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
            Report::Note(note) => run.tasks[index].message = shortened(&note),
            Report::Outage(note) => {
                run.tasks[index].message = shortened(&note);
                let message = shortened(&format!("{} is {note}", run.tasks[index].name));
                show_progress(run, message);
            }
            Report::Measuring(end) => {
                let task = &mut run.tasks[index];
                (task.not_before, task.message) = (Some(end), format!("measuring until {}", format_time(end)));
            }
            Report::Pinned { effect, version, commit } => machine.note_pin(run, index, effect, version, commit),
            Report::PullRequest(pull, by) => machine.note_pull_request(run, index, pull, by),
            Report::Workflow(id) => run.tasks[index].workflow = Some(id),
            Report::Done(outcome) => machine.conclude(run, index, *outcome),
        });
    }

    fn note_pin(&mut self, run: &mut Run, index: usize, effect: Effect, version: Version, commit: Option<String>) {
        let (task, at) = (&mut run.tasks[index], self.now);
        task.effect = Some(effect);
        if let Some(commit) = commit.filter(|commit| task.commit.as_ref() != Some(commit)) {
            let message = match effect {
                Effect::Candidate => format!("commit {commit:.10} has {} as the candidate", version.name),
                Effect::Dropped => format!("commit {commit:.10} drops the candidate"),
                _ => format!("commit {commit:.10} makes {} the version", version.name),
            };
            task.commit = Some(commit);
            show_progress(run, message.clone());
            self.tell(run, EventKind::PinMoved, message);
        }
        if run.has_gone_back() {
            Stamp { version: run.delivered(), at }.add_to(&mut self.lane_mut(run).rolled_back);
        }
        let lane = self.lane_mut(run);
        match effect {
            Effect::RolledBack => lane.restored = Some(version.name.clone()),
            Effect::Live => lane.restored = None,
            Effect::Candidate => lane.abandoned = None,
            Effect::Dropped => {}
        }
        lane.pinned = Some(Stamp { version, at });
    }

    fn conclude(&mut self, run: &mut Run, index: usize, outcome: Outcome) {
        let Outcome { end, message, data, evaluation } = outcome;
        if let Some(evaluation) = &evaluation {
            self.changes.evaluations.push((run.tasks[index].id.clone(), run.lane(), evaluation.clone()));
        }
        if let Some(action) = data.get("action").filter(|_| run.tasks[index].name == "get-action") {
            run.data.insert("action".to_owned(), action.clone());
        }
        if !data.is_null() {
            run.data.insert(run.tasks[index].name.clone(), data);
        }
        run.tasks[index].evaluation = evaluation;
        let standing = run.tasks.iter().rev().find_map(|task| task.result).unwrap_or(Verdict::Pass);
        match end {
            End::With(result) => self.end_task(run, index, TaskState::Finished, Some(result), message),
            End::Neutral => self.end_task(run, index, TaskState::Finished, Some(standing), message),
            End::Skipped => self.end_task(run, index, TaskState::Skipped, None, message),
            End::Superseded => self.abort(run, message),
            End::Deferred => run.tasks[index].state = TaskState::Pending,
        }
    }

    /// A task is done once each executor that started it has finished it. Repeating an answer changes nothing.
    pub fn answer(&mut self, task: &str, source: &str, answer: TaskAnswer) -> Result<()> {
        let closed = || {
            Problem::new(format!("no open task has the id `{task}`"))
                .hint("it has ended or timed out, or `triggeredid` is wrong")
        };
        let (run, index) = self.running(task).filter(|(run, index)| !is_own(&run.tasks[*index])).ok_or_else(closed)?;
        let mut merged = run.data.clone();
        if let TaskAnswer::Finished { data, .. } = &answer {
            merged.extend(data.clone());
        }
        let executors = &run.tasks[index].executors;
        if Value::from(merged.clone()).to_string().len() > MAX_DATA
            || (executors.len() >= MAX_EXECUTORS && !executors.contains(source))
        {
            let limits = format!("{} KiB of data or {MAX_EXECUTORS} executors", MAX_DATA >> 10);
            return Err(Problem::new(format!("the run would be over the limit of {limits}"))
                .hint("send a link in place of a report"));
        }
        self.update(run.number, |machine, run| {
            run.data = merged;
            let task = &mut run.tasks[index];
            match answer {
                TaskAnswer::Started => {
                    task.executors.insert(source.to_owned());
                    task.message = shortened(&format!("{source} is running it"));
                }
                TaskAnswer::Status(message) => task.message = shortened(&format!("{source}: {message}")),
                TaskAnswer::Finished { result, message, .. } => {
                    let is_worst = task.answers.values().all(|other| *other <= result);
                    task.answers.insert(source.to_owned(), result);
                    let said = match (task.name == "approval", result) {
                        (true, Verdict::Fail) => format!("rejected by {source}: {message}"),
                        (true, _) => format!("approved by {source}: {message}"),
                        _ => format!("{source}: {message}"),
                    };
                    if is_worst {
                        task.message = shortened(said.trim_end_matches([':', ' ']));
                    }
                    task.actor = (task.name == "approval").then(|| source.to_owned());
                    if task.executors.iter().all(|source| task.answers.contains_key(source)) || task.name == "approval"
                    {
                        let (worst, message) = (task.answers.values().max().copied(), task.message.clone());
                        machine.end_task(run, index, TaskState::Finished, worst, message);
                    }
                }
            }
        });
        Ok(())
    }

    /// Aborts a run by its number.
    pub fn set_aside(&mut self, number: i64, why: String) {
        self.update(number, |machine, run| machine.abort(run, why));
    }

    /// A pause lets the running task end, and starts no other.
    pub fn control(&mut self, number: i64, control: Control, by: &str) {
        self.update(number, |machine, run| match control {
            Control::Pause if run.paused_by.is_none() => {
                run.paused_by = Some(by.to_owned());
                machine.tell(run, EventKind::RunPaused, format!("paused by {by}"));
            }
            Control::Resume if run.paused_by.take().is_some() => {
                machine.tell(run, EventKind::RunResumed, format!("resumed by {by}"))
            }
            Control::Abort if run.has_deployed() && !run.is_rollback() => {
                let undo = format!("towpath rollback {} --stage {}", run.service, run.stage);
                let stays = "what it pinned stays, a candidate or half a release too";
                machine.abort(run, format!("aborted by {by}; {stays}, until `{undo}` or the next version"));
            }
            Control::Abort => machine.abort(run, format!("aborted by {by}")),
            _ => {}
        });
    }
}
