//! What delivery remembers about one service in one stage. This record outlives the runs that it comes from.

use serde::{Deserialize, Serialize};

use super::{Run, TaskKind, Time, Verdict};
use towpath_config::triggers::SequenceId;
use towpath_config::{Pin, Version};
use towpath_core::wording::clipped;

const MAX_VERSIONS: usize = 50;
const MAX_RESULTS: usize = 100;
const MAX_REASON_LENGTH: usize = 300;

/// The record of one service in one stage. Each of its lists is ordered oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StageRecord {
    /// The versions that were live here when their sequence passed.
    pub passed: Vec<DatedVersion>,
    /// The versions whose deployment was started, and whose sequence has not passed since.
    pub unproven: Vec<DatedVersion>,
    pub rolled_back: Vec<DatedVersion>,
    /// What delivery pinned last, as the version or as the candidate.
    pub pinned: Option<DatedVersion>,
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
    /// The result is absent if the run was aborted.
    pub result: Option<Verdict>,
    /// The tasks that a selector may name.
    pub last_tasks: Vec<String>,
    /// Why the run did not pass, in words that other stages may see.
    pub reason: String,
    /// Whether a failure also outweighs an earlier pass of another sequence in the stage.
    #[serde(rename = "speaksForStage")]
    pub failure_counts_for_stage: bool,
    /// The sequences whose passes led to the run. A run that waits for this result relies on them too.
    pub relied_on: Vec<SequenceId>,
    pub at: Time,
}

impl SequenceResult {
    fn of(run: &Run, at: Time) -> Self {
        let is_repair = run.has_task(TaskKind::Rollback) || run.has_task(TaskKind::GetAction);
        let is_a_check = run.has_task(TaskKind::Evaluation) || run.has_task(TaskKind::Test);
        // A check that the shipyard triggers holds up only the sequences that name it.
        let retests_the_stage = run.has_task(TaskKind::Deployment) || (is_a_check && run.triggered_by.is_none());
        Self {
            version: run.version.clone(),
            sequence: run.sequence.clone(),
            run: run.id.clone(),
            number: run.number,
            result: run.result,
            last_tasks: run.last_tasks(),
            reason: clipped(&run.public_message(), MAX_REASON_LENGTH),
            failure_counts_for_stage: retests_the_stage && !is_repair,
            relied_on: Vec::new(),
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

/// A version, and the time at which something happened to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatedVersion {
    pub version: Version,
    pub at: Time,
}

impl DatedVersion {
    pub fn find<'a>(entries: &'a [Self], name: &str) -> Option<&'a Self> {
        entries.iter().find(|entry| entry.version.name == name)
    }

    /// Appends this entry in place of any other for the same version, and drops the oldest entries beyond the limit.
    pub fn add_to(self, entries: &mut Vec<Self>) {
        entries.retain(|entry| entry.version.name != self.version.name);
        entries.drain(..entries.len().saturating_sub(MAX_VERSIONS - 1));
        entries.push(self);
    }
}

impl StageRecord {
    /// Notes how a run has ended. An aborted run replaces neither a failure nor the result of a later run.
    pub fn note_end(&mut self, run: &Run, at: Time, mut relied_on: Vec<SequenceId>) {
        if run.result.is_none()
            && let Some(known) = self.result(&run.version, &run.sequence)
        {
            if known.has_failed() || known.number > run.number {
                return;
            }
            // The earlier pass still counts for the runs that it let through, and so does what led to it.
            relied_on.clone_from(&known.relied_on);
        }
        self.results.retain(|known| !known.is_of(&run.version, &run.sequence));
        self.results.drain(..self.results.len().saturating_sub(MAX_RESULTS - 1));
        self.results.push(SequenceResult { relied_on, ..SequenceResult::of(run, at) });
    }

    pub fn result(&self, version: &str, sequence: &str) -> Option<&SequenceResult> {
        self.results.iter().find(|result| result.is_of(version, sequence))
    }

    /// Returns the failure that keeps this sequence from counting as passed: its own, or a later one of the stage.
    pub fn failure(&self, version: &str, sequence: &str) -> Option<&SequenceResult> {
        for result in self.results.iter().rev().filter(|result| result.version == version) {
            let is_same_sequence = result.sequence == sequence;
            if result.has_failed() && (is_same_sequence || result.failure_counts_for_stage) {
                return Some(result);
            }
            if is_same_sequence && result.result.is_some() {
                break;
            }
        }
        None
    }

    pub fn note_pass(&mut self, entry: DatedVersion) {
        self.unproven.retain(|other| other.version.name != entry.version.name);
        self.rolled_back.retain(|other| other.version.name != entry.version.name);
        entry.add_to(&mut self.passed);
    }

    /// Takes back the pass of a version that has failed a later run in the stage.
    pub fn withdraw_pass(&mut self, entry: DatedVersion) {
        self.passed.retain(|other| other.version.name != entry.version.name);
        entry.add_to(&mut self.unproven);
    }

    /// Whether a rollback may return to a version. A version that a person pinned, or that predates the history,
    /// counts as good.
    pub fn is_good(&self, name: &str) -> bool {
        let is_in = |entries| DatedVersion::find(entries, name).is_some();
        !is_in(&self.rolled_back) && (is_in(&self.passed) || !is_in(&self.unproven))
    }

    /// Returns the passes of the versions that are still good, newest first.
    pub fn good_passes(&self) -> impl Iterator<Item = &DatedVersion> {
        self.passed.iter().rev().filter(|entry| self.is_good(&entry.version.name))
    }

    /// Returns the last good version before the one that `pin` runs, other than `except`.
    pub fn last_good(&self, pin: &Pin, except: &str) -> Option<String> {
        let passes = self.good_passes().map(|entry| &entry.version.name);
        // A person who edits `version` leaves behind a `previous` that no longer belongs to it.
        let is_current = pin.version.as_ref().is_some_and(|version| version.commit.is_some());
        let trusted_previous = if is_current { pin.previous.as_ref() } else { None };
        let mut names = trusted_previous.into_iter().chain(passes).chain(&pin.previous);
        names.find(|name| *name != except && !pin.runs(name) && self.is_good(name)).cloned()
    }
}
