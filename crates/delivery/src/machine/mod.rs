//! Sequences as a state machine. It is told what happened and what time it is, and does no I/O.
//!
//! What is to be done is part of its state: a task that is `Running`. So recovery is loading the state.

mod advance;
mod approvals;
mod endings;
mod evidence;
mod inputs;
mod proposals;
mod timeouts;
mod upstream;
mod waits;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde_json::{Map, Value};

pub use approvals::{Decider, already_approved};
pub use evidence::is_on_its_way;
pub use inputs::{Control, End, Outcome, Report, TaskAnswer};
pub use waits::is_own;

use super::hand_pins::HandPin;
use crate::history::{Cause, Changes, Event, EventKind, Lane, Run, RunState, Task, Time};
use towpath_config::{Sequence, Shipyard, Version};
use towpath_core::digest::Hasher;
use towpath_core::object::ServiceId;

/// What the machine needs to know about the project.
pub trait Rules {
    fn shipyard(&self) -> &Shipyard;
    fn head(&self) -> &str;
    /// When the freeze that holds in a stage ends, and its reason as `: reason`, or an empty text.
    fn freeze(&self, stage: &str, now: Time) -> Option<(Time, String)>;
    fn order(&self, one: &Version, other: &Version) -> Option<Ordering>;
    /// The names of the version and the candidate that Git has there. `None` while that does not read.
    fn pinned(&self, id: &ServiceId) -> Option<Vec<String>>;
    /// Whether an outside executor is known to answer tasks of this name.
    fn has_executor(&self, task: &str) -> bool;
    /// Whether the repository says how to carry a task out.
    fn declares(&self, run: &Run, task: &Task) -> bool;
}

/// All that the runs of one context share.
#[derive(Clone, Default)]
pub struct Trigger {
    pub context: String,
    pub service: String,
    pub version: Version,
    pub cause: Cause,
    pub data: Map<String, Value>,
}

pub struct Machine {
    /// By number. The ended runs of an open context stay, since they bound its loops.
    runs: BTreeMap<i64, Run>,
    lanes: HashMap<ServiceId, Lane>,
    /// For each task's id, the number of its run.
    tasks: HashMap<String, i64>,
    last_run: i64,
    last_event: i64,
    now: Time,
    /// Nothing could answer while the server was down, so timeouts count from here at the earliest.
    resumed: Time,
    changed_runs: BTreeSet<i64>,
    changed_lanes: BTreeSet<ServiceId>,
    changes: Changes,
}

/// A UUID that follows from its parts, as Keptn's executors expect ids to be.
pub fn uuid(parts: &[&str]) -> String {
    let hex = parts.iter().fold(&mut Hasher::default(), |hasher, part| hasher.part(part)).finish().short(32);
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

fn run_id(context: &str, number: i64) -> String {
    uuid(&[context, &number.to_string()]).replace('-', "")[..10].to_owned()
}

impl Machine {
    pub fn new(runs: Vec<Run>, lanes: Vec<(ServiceId, Lane)>, last_event: i64, now: Time) -> Self {
        let mut machine = Self {
            last_run: runs.iter().map(|run| run.number).max().unwrap_or(0),
            tasks: runs.iter().flat_map(|run| run.tasks.iter().map(|task| (task.id.clone(), run.number))).collect(),
            runs: runs.into_iter().map(|run| (run.number, run)).collect(),
            lanes: lanes.into_iter().collect(),
            last_event,
            now,
            resumed: now,
            changed_runs: BTreeSet::new(),
            changed_lanes: BTreeSet::new(),
            changes: Changes::default(),
        };
        machine.fill_in_results();
        machine
    }

    /// A history from release 0.1.0 has no results in its lanes, so they are taken from the runs that were loaded.
    fn fill_in_results(&mut self) {
        for run in self.runs.values().filter(|run| !run.tasks.is_empty()) {
            let Some(finished) = run.finished else { continue };
            let lane = self.lanes.entry(run.lane()).or_default();
            if lane.result(&run.version, &run.sequence).is_none_or(|known| known.at < finished) {
                lane.note_end(run, finished);
                self.changed_lanes.insert(run.lane());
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

    pub fn lane(&self, id: &ServiceId) -> Lane {
        self.lanes.get(id).cloned().unwrap_or_default()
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
        let is_elsewhere = trigger.cause.skips(stage);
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
            skipped: is_elsewhere.then(|| format!("{stage} is not among the `stages` of {}", trigger.service)),
            id,
            ..Run::default()
        };
        self.tasks.extend(run.tasks.iter().map(|task| (task.id.clone(), run.number)));
        self.tell(&run, EventKind::RunCreated, format!("{} is queued", run.sequence));
        self.put(run);
        self.last_run
    }

    pub fn record(&mut self, event: Event) {
        self.last_event += 1;
        self.changes.events.push(Event { number: self.last_event, time: self.now, ..event });
    }

    /// As a run that has ended, so that it shows among the deliveries.
    pub fn record_hand_pin(&mut self, pin: HandPin) {
        let (id, (from, to)) = (&pin.id, (pin.before.summary(), pin.after.summary()));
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
        self.tell(&run, EventKind::PinMoved, message);
        self.put(run);
    }

    pub fn last_event(&self) -> i64 {
        self.last_event
    }

    /// What must be stored before anything acts on the new state.
    pub fn take_changes(&mut self) -> Changes {
        let runs =
            std::mem::take(&mut self.changed_runs).into_iter().filter_map(|number| self.runs.get(&number).cloned());
        let runs: Vec<Run> = runs.collect();
        let lanes =
            std::mem::take(&mut self.changed_lanes).into_iter().map(|id| (id.clone(), self.lane(&id))).collect();
        if runs.iter().any(|run| !run.is_open()) {
            let open: BTreeSet<String> = self.open_runs().map(|run| run.context.clone()).collect();
            self.runs.retain(|_, run| open.contains(&run.context));
            self.tasks.retain(|_, number| self.runs.contains_key(number));
        }
        Changes { runs, lanes, ..std::mem::take(&mut self.changes) }
    }

    fn tell(&mut self, run: &Run, kind: EventKind, message: String) {
        self.record(Event::new(kind, message).of_run(run));
    }

    fn put(&mut self, run: Run) {
        self.changed_runs.insert(run.number);
        self.runs.insert(run.number, run);
    }

    /// Changes an open run.
    pub fn update(&mut self, number: i64, change: impl FnOnce(&mut Self, &mut Run)) {
        if let Some(mut run) = self.runs.get(&number).filter(|run| run.is_open()).cloned() {
            change(self, &mut run);
            if self.runs.get(&number) != Some(&run) {
                self.put(run);
            }
        }
    }

    fn lane_mut(&mut self, run: &Run) -> &mut Lane {
        self.changed_lanes.insert(run.lane());
        self.lanes.entry(run.lane()).or_default()
    }
}

#[cfg(test)]
mod tests;
