//! What delivery remembers about one service in one stage. It outlives the runs that it comes from.

use serde::{Deserialize, Serialize};

use super::{Run, Time, Verdict};
use towpath_config::{Pin, Version};
use towpath_core::wording::clipped;

const REMEMBERED_VERSIONS: usize = 50;
const REMEMBERED_RESULTS: usize = 100;
const MAX_REASON_LENGTH: usize = 300;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Lane {
    /// Each list is oldest first.
    pub passed: Vec<Stamp>,
    /// Those whose deployment was started, and whose sequence has not passed since.
    pub unproven: Vec<Stamp>,
    pub rolled_back: Vec<Stamp>,
    /// What delivery pinned last, as the version or as the candidate.
    pub pinned: Option<Stamp>,
    /// The version that a rollback put there, until delivery makes another live.
    pub restored: Option<String>,
    /// The last candidate whose run failed or was aborted.
    pub abandoned: Option<String>,
    /// When a task that moved the pin last ended.
    pub settled: Option<Time>,
    /// The newest end of each sequence for each version.
    pub results: Vec<SequenceResult>,
}

/// How a run ended, as far as the sequences that follow it need to know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SequenceResult {
    pub version: String,
    pub sequence: String,
    /// The run's id.
    pub run: String,
    /// The run's number.
    pub number: i64,
    /// Absent if the run was aborted.
    pub result: Option<Verdict>,
    /// The tasks that a selector may name.
    pub last_tasks: Vec<String>,
    /// Why it did not pass, in words that other stages may see.
    pub reason: String,
    /// Whether its failure also outweighs an earlier pass of another sequence in the stage.
    pub speaks_for_stage: bool,
    pub at: Time,
}

impl SequenceResult {
    fn of(run: &Run, at: Time) -> Self {
        let is_repair = run.has_task("rollback") || run.has_task("get-action");
        let is_a_check = run.has_task("evaluation") || run.has_task("test");
        // A check that the shipyard triggers holds up only the sequences that name it.
        let judges_anew = run.has_task("deployment") || (is_a_check && run.triggered_by.is_none());
        Self {
            version: run.version.clone(),
            sequence: run.sequence.clone(),
            run: run.id.clone(),
            number: run.number,
            result: run.result,
            last_tasks: run.last_tasks(),
            reason: clipped(&run.public_message(), MAX_REASON_LENGTH),
            speaks_for_stage: judges_anew && !is_repair,
            at,
        }
    }

    fn is_of(&self, version: &str, sequence: &str) -> bool {
        self.version == version && self.sequence == sequence
    }

    pub fn has_failed(&self) -> bool {
        self.result == Some(Verdict::Fail)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub version: Version,
    pub at: Time,
}

impl Stamp {
    pub fn find<'a>(stamps: &'a [Self], name: &str) -> Option<&'a Self> {
        stamps.iter().find(|stamp| stamp.version.name == name)
    }

    pub fn add_to(self, stamps: &mut Vec<Self>) {
        stamps.retain(|stamp| stamp.version.name != self.version.name);
        stamps.drain(..stamps.len().saturating_sub(REMEMBERED_VERSIONS - 1));
        stamps.push(self);
    }
}

impl Lane {
    /// Notes how a run has ended. An aborted run replaces neither a failure nor the result of a later run.
    pub fn note_end(&mut self, run: &Run, at: Time) {
        if let Some(known) = self.result(&run.version, &run.sequence)
            && run.result.is_none()
            && (known.has_failed() || known.number > run.number)
        {
            return;
        }
        self.results.retain(|known| !known.is_of(&run.version, &run.sequence));
        self.results.drain(..self.results.len().saturating_sub(REMEMBERED_RESULTS - 1));
        self.results.push(SequenceResult::of(run, at));
    }

    pub fn result(&self, version: &str, sequence: &str) -> Option<&SequenceResult> {
        self.results.iter().find(|result| result.is_of(version, sequence))
    }

    /// The failure that keeps this sequence from counting as passed: its own, or a later one of the stage.
    pub fn failure(&self, version: &str, sequence: &str) -> Option<&SequenceResult> {
        for result in self.results.iter().rev().filter(|result| result.version == version) {
            let is_own = result.sequence == sequence;
            if result.has_failed() && (is_own || result.speaks_for_stage) {
                return Some(result);
            }
            if is_own && result.result.is_some() {
                break;
            }
        }
        None
    }

    pub fn note_pass(&mut self, stamp: Stamp) {
        self.unproven.retain(|other| other.version.name != stamp.version.name);
        self.rolled_back.retain(|other| other.version.name != stamp.version.name);
        stamp.add_to(&mut self.passed);
    }

    /// For a version that a later run in the stage has failed.
    pub fn withdraw_pass(&mut self, stamp: Stamp) {
        self.passed.retain(|other| other.version.name != stamp.version.name);
        stamp.add_to(&mut self.unproven);
    }

    /// One that a person pinned, or that predates the history, counts as good.
    pub fn is_good(&self, name: &str) -> bool {
        let is_in = |stamps| Stamp::find(stamps, name).is_some();
        !is_in(&self.rolled_back) && (is_in(&self.passed) || !is_in(&self.unproven))
    }

    /// Newest first.
    pub fn good_passes(&self) -> impl Iterator<Item = &Stamp> {
        self.passed.iter().rev().filter(|stamp| self.is_good(&stamp.version.name))
    }

    /// The last good version before the one that `pin` runs, other than `except`.
    pub fn last_good(&self, pin: &Pin, except: &str) -> Option<String> {
        let passes = self.good_passes().map(|stamp| &stamp.version.name);
        // A person who edits `version` leaves behind a `previous` that no longer belongs to it.
        let is_current = pin.version.as_ref().is_some_and(|version| version.commit.is_some());
        let mut names = pin.previous.iter().filter(|_| is_current).chain(passes).chain(&pin.previous);
        names.find(|name| *name != except && !pin.runs(name) && self.is_good(name)).cloned()
    }
}
