//! The state machine that runs sequences. The caller tells it what happened and what time it is, and it does no I/O.
//!
//! The work to be done is part of the state: it is every task that is `Running`. Recovering from a crash therefore
//! needs nothing more than loading the state. Read `advance.rs` next.

mod advance;
mod approvals;
mod endings;
mod evidence;
mod inputs;
mod pull_requests;
mod superseded;
mod timeouts;
mod upstream;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Map, Value};

pub use approvals::{Decider, already_approved};
pub use evidence::has_yet_to_promote;
pub use inputs::{Control, End, Outcome, Report, TaskAnswer};

use super::manual_pins::ManualPinChange;
use crate::history::{Cause, Changes, Event, EventKind, Run, RunState, StageRecord, Task, TaskKind, Time};
use towpath_config::{Sequence, Shipyard, Version};
use towpath_core::digest::Hasher;
use towpath_core::object::ServiceId;

/// What the machine needs to know about the project.
pub trait Rules {
    fn shipyard(&self) -> &Shipyard;
    /// Returns the commit at the head of the followed branch.
    fn head(&self) -> &str;
    /// Returns when the stage's current freeze ends, and its reason in the form `: reason`, which may be empty.
    fn freeze(&self, stage: &str, now: Time) -> Option<(Time, String)>;
    /// Compares two versions. Returns `None` if neither is known to be newer.
    fn order(&self, one: &Version, other: &Version) -> Option<Ordering>;
    /// Returns the names of the pinned version and candidate, or `None` while the service's files have errors.
    fn pinned(&self, id: &ServiceId) -> Option<Vec<String>>;
    /// Whether an outside executor is known to answer tasks of this name.
    fn has_executor(&self, task: &str) -> bool;
    /// Whether the repository says how to carry a task out.
    fn declares(&self, run: &Run, task: &Task) -> bool;
}

/// What starts a run. A *context* is all the runs that one tag or request leads to, and they share these values.
#[derive(Clone, Default)]
pub struct Trigger {
    pub context: String,
    pub service: String,
    pub version: Version,
    pub cause: Cause,
    pub data: Map<String, Value>,
}

pub struct Machine {
    /// The runs by number. The ended runs of an open context stay here, because they count towards its loop limit.
    runs: BTreeMap<i64, Run>,
    stage_records: HashMap<ServiceId, StageRecord>,
    /// The number of each task's run, by the task's id.
    tasks: HashMap<String, i64>,
    last_run: i64,
    last_event: i64,
    now: Time,
    /// When the machine was loaded. No task could report while the server was down, so no timeout starts earlier.
    resumed: Time,
    changed_runs: BTreeSet<i64>,
    changed_stage_records: BTreeSet<ServiceId>,
    changes: Changes,
}

/// Whether one of Towpath's workers runs a task. An approval is run neither by a worker nor by an outside executor.
pub fn is_run_by_towpath(task: &Task) -> bool {
    task.is_declared || task.kind().changes_pin() || task.kind() == TaskKind::Evaluation
}

/// Derives an id from `parts`. It has the form of a UUID, which Keptn's executors expect.
pub fn uuid(parts: &[&str]) -> String {
    let mut hasher = Hasher::default();
    for part in parts {
        hasher.part(part);
    }
    let hex = hasher.finish().short(32);
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

fn run_id(context: &str, number: i64) -> String {
    uuid(&[context, &number.to_string()]).replace('-', "")[..10].to_owned()
}

impl Machine {
    pub fn new(runs: Vec<Run>, stage_records: Vec<(ServiceId, StageRecord)>, last_event: i64, now: Time) -> Self {
        let mut machine = Self {
            last_run: runs.iter().map(|run| run.number).max().unwrap_or(0),
            tasks: runs.iter().flat_map(|run| run.tasks.iter().map(|task| (task.id.clone(), run.number))).collect(),
            runs: runs.into_iter().map(|run| (run.number, run)).collect(),
            stage_records: stage_records.into_iter().collect(),
            last_event,
            now,
            resumed: now,
            changed_runs: BTreeSet::new(),
            changed_stage_records: BTreeSet::new(),
            changes: Changes::default(),
        };
        machine.fill_in_results();
        machine
    }

    /// Release 0.1.0 kept no results in its stage records, so this takes them from the runs that were loaded.
    fn fill_in_results(&mut self) {
        for run in self.runs.values().filter(|run| !run.tasks.is_empty()) {
            let Some(finished) = run.finished else { continue };
            let known = self.newest_result(run, &run.sequence_id());
            if known.is_none_or(|known| known.at < finished) {
                let relied_on = self.relied_on(run);
                self.stage_records.entry(run.service_id()).or_default().note_end(run, finished, relied_on);
                self.changed_stage_records.insert(run.service_id());
            }
        }
    }

    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn open_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.is_open())
    }

    pub fn run(&self, number: i64) -> Option<&Run> {
        self.runs.get(&number)
    }

    pub fn stage_record(&self, id: &ServiceId) -> StageRecord {
        self.stage_records.get(id).cloned().unwrap_or_default()
    }

    /// Queues a run, and returns its number.
    pub fn start(&mut self, trigger: &Trigger, stage: &str, sequence: &Sequence) -> i64 {
        self.last_run += 1;
        let id = run_id(&trigger.context, self.last_run);
        let task = |(index, task): (usize, &towpath_config::Task)| Task {
            id: uuid(&[&trigger.context, &id, &index.to_string()]),
            name: task.name.clone(),
            properties: task.properties.as_ref().and_then(Value::as_object).cloned().unwrap_or_default(),
            triggered_after: task.triggered_after.clone(),
            ..Task::default()
        };
        let skipped = if trigger.cause.skips(stage) {
            Some(format!("{stage} is not among the `stages` of {}", trigger.service))
        } else {
            None
        };
        let run = Run {
            number: self.last_run,
            context: trigger.context.clone(),
            stage: stage.to_owned(),
            service: trigger.service.clone(),
            sequence: sequence.name.clone(),
            version: trigger.version.name.clone(),
            commit: trigger.version.commit.clone(),
            cause: trigger.cause.clone(),
            created: self.now,
            tasks: sequence.tasks.iter().enumerate().map(task).collect(),
            data: trigger.data.clone(),
            skipped,
            id,
            ..Run::default()
        };
        self.tasks.extend(run.tasks.iter().map(|task| (task.id.clone(), run.number)));
        self.record_run_event(&run, EventKind::RunCreated, format!("{} is queued", run.sequence));
        self.put(run);
        self.last_run
    }

    pub fn record(&mut self, event: Event) {
        self.last_event += 1;
        self.changes.events.push(Event { number: self.last_event, time: self.now, ..event });
    }

    /// Records a person's own change of a pin as a run that has ended, so that it shows among the deliveries.
    pub fn record_manual_pin_change(&mut self, pin: ManualPinChange) {
        let id = &pin.id;
        let from = pin.before.summary();
        let to = pin.after.summary();
        let message = format!("commit {:.10} changes the pin by hand from {from} to {to}", pin.commit);
        self.last_run += 1;
        let context = uuid(&[&pin.commit, &id.to_string()]);
        let version = pin.after.version.unwrap_or_default();
        let run = Run {
            id: run_id(&context, self.last_run),
            number: self.last_run,
            stage: id.stage.clone(),
            service: id.service.clone(),
            sequence: "pin".to_owned(),
            version: version.name,
            commit: version.commit,
            state: RunState::Finished,
            message: message.clone(),
            cause: Cause { actor: pin.author, reason: pin.subject, ..Cause::default() },
            created: self.now,
            finished: Some(self.now),
            context,
            ..Run::default()
        };
        self.record_run_event(&run, EventKind::PinMoved, message);
        self.put(run);
    }

    pub fn last_event(&self) -> i64 {
        self.last_event
    }

    /// Returns what must be stored before anything acts on the new state, and forgets the contexts that have ended.
    pub fn take_changes(&mut self) -> Changes {
        let runs =
            std::mem::take(&mut self.changed_runs).into_iter().filter_map(|number| self.runs.get(&number).cloned());
        let runs: Vec<Run> = runs.collect();
        let stage_records = std::mem::take(&mut self.changed_stage_records)
            .into_iter()
            .map(|id| (id.clone(), self.stage_record(&id)))
            .collect();
        if runs.iter().any(|run| !run.is_open()) {
            let open: BTreeSet<String> = self.open_runs().map(|run| run.context.clone()).collect();
            self.runs.retain(|_, run| open.contains(&run.context));
            self.tasks.retain(|_, number| self.runs.contains_key(number));
        }
        Changes { runs, stage_records, ..std::mem::take(&mut self.changes) }
    }

    fn record_run_event(&mut self, run: &Run, kind: EventKind, message: String) {
        self.record(Event::new(kind, message).of_run(run));
    }

    fn put(&mut self, run: Run) {
        self.changed_runs.insert(run.number);
        self.runs.insert(run.number, run);
    }

    /// Applies `change` to an open run, and marks the run for saving if it differs afterwards.
    pub fn update(&mut self, number: i64, change: impl FnOnce(&mut Self, &mut Run)) {
        let Some(mut run) = self.runs.get(&number).filter(|run| run.is_open()).cloned() else { return };
        change(self, &mut run);
        if self.runs.get(&number) != Some(&run) {
            self.put(run);
        }
    }

    /// Returns the record of the run's service and stage, and marks it for saving.
    fn stage_record_mut(&mut self, run: &Run) -> &mut StageRecord {
        self.changed_stage_records.insert(run.service_id());
        self.stage_records.entry(run.service_id()).or_default()
    }
}

#[cfg(test)]
mod tests;
