//! What the state store remembers about one state, and what follows from it. It decides, and does no I/O.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use towpath_core::backoff::Backoff;
use towpath_core::problem::Problem;
use towpath_crds::{Condition, Hold, Phase, StateLock, TerraformStatus};
use towpath_terraform::{Archive, FoundState, Job, Operation, Outputs, Report, Stored};

const RETRIES: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(900));
const MAX_PLAN_LINES: usize = 200;

/// Vaults keep this across releases, so fields are only ever added.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    /// Of the object. One made again under its name inherits the rest.
    pub uid: String,
    /// Of the spec that `wanted` is from.
    pub generation: i64,
    pub wanted: Option<Stored>,
    pub environment: Archive,
    /// The last inputs that may have changed anything, which are those to destroy with.
    pub applied: Option<Stored>,
    /// Whether `applied` was applied in full.
    pub is_complete: bool,
    pub is_destroying: bool,
    pub is_destroyed: bool,

    /// How many runs have been taken in. The next may be under way.
    pub runs: u64,
    /// The last run that did more than find nothing to do.
    pub shown_run: u64,
    pub ended_at: Option<DateTime<Utc>>,
    pub failures: u32,
    pub errors: Vec<String>,
    pub has_died: bool,
    pub lock: Option<StateLock>,
    pub held: Option<Held>,

    pub lineage: Option<String>,
    pub is_in_vault: bool,
    pub resources: u64,
    pub unsaved_state: Option<Archive>,
    pub outputs: Option<Outputs>,
    pub outputs_revision: u64,
    /// The state is from a backup, and may lack what was made since. No plan has shown otherwise yet.
    pub is_restored: bool,

    /// Where the module's own backend keeps the state. No other TerraformState may run on that location.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted_location: Option<String>,
    /// The lineage that was at `granted_location` when that was granted. It is empty if there was no state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted_lineage: Option<String>,
    /// The last location that a run asked for, whether or not it was granted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_location: Option<String>,
    /// A copy of the TerraformState, if that is a pool's member, or has gone and left its infrastructure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object: Option<Value>,
}

/// A stored memory, marked so that its next plan is held if it changes anything.
pub fn as_restored(record: &[u8]) -> Option<Vec<u8>> {
    serde_json::to_vec(&Memory { is_restored: true, ..serde_json::from_slice(record).ok()? }).ok()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Held {
    pub hold: Hold,
    plan: Archive,
    lines: Vec<String>,
    /// A saved plan names its backend. One that names the `kubernetes` backend for a state in the state store lacks this.
    #[serde(default)]
    has_current_backend: bool,
}

/// What the object and its people ask for.
#[derive(Default)]
pub struct Asked<'a> {
    pub confirm: Option<&'a str>,
    pub unlock: Option<&'a str>,
    pub drift_interval: Duration,
    /// A pool replaces a member that fails to be made.
    pub gives_up: bool,
    pub is_impatient: bool,
}

#[derive(Debug, PartialEq)]
pub enum Move {
    Run(Operation),
    Wait(Option<Duration>),
    /// Nothing of it is left in the world.
    Finish,
}

impl Memory {
    pub fn want(&mut self, inputs: Stored) {
        if !self.wanted.as_ref().is_some_and(|wanted| wanted.is_same_as(&inputs)) {
            self.start_afresh();
            // Whoever changes a spec whose destroy has failed means to mend that.
            if self.is_destroying {
                self.applied = Some(inputs.clone());
            }
        }
        self.wanted = Some(inputs);
    }

    /// Returns the lineage of the state to which this TerraformState has applied resources, if there is one.
    pub fn applied_lineage(&self) -> Option<&str> {
        self.applied.as_ref()?;
        self.lineage.as_deref()
    }

    /// Returns the value for the next job's `granted_lineage`.
    pub fn lineage_to_check(&self) -> Option<String> {
        if self.applied_lineage().is_some() {
            return None;
        }
        Some(self.granted_lineage.clone().unwrap_or_default())
    }

    /// Records the environment variables that the next run gets.
    pub fn set_environment(&mut self, environment: Archive) {
        if environment == self.environment {
            return;
        }
        self.environment = environment;
        // New credentials are worth a try at once, so a failure is dated long ago.
        if self.failures > 0 || self.ended_at.is_none() {
            self.ended_at = Some(DateTime::UNIX_EPOCH);
        }
        // The environment may point the module's own backend elsewhere. Only a run can tell, and free the old location
        // for another TerraformState. A saved plan would still write to the old one.
        let has_own_backend = self.granted_location.is_some() || (self.applied.is_some() && !self.is_in_vault);
        if has_own_backend {
            self.is_complete = false;
            self.held = None;
        }
    }

    /// What failed or was held was about something else.
    pub fn start_afresh(&mut self) {
        self.is_complete &= self.errors.is_empty() && self.held.is_none();
        (self.failures, self.held, self.errors) = (0, None, Vec::new());
    }

    fn is_current(&self) -> bool {
        self.is_complete
            && self
                .applied
                .as_ref()
                .zip(self.wanted.as_ref())
                .is_some_and(|(applied, wanted)| applied.is_same_as(wanted))
    }

    /// A state in a backend of its own that no run has changed is somebody else's.
    fn has_something_to_destroy(&self) -> bool {
        !self.is_destroyed && (self.applied.is_some() || (self.lineage.is_some() && self.is_in_vault))
    }

    pub fn inputs_for(&self, operation: &Operation) -> Option<&Stored> {
        self.applied.as_ref().filter(|_| *operation == Operation::Destroy).or(self.wanted.as_ref())
    }

    pub fn next(&self, asked: &Asked, now: DateTime<Utc>) -> Move {
        let operation = if self.is_destroying { Operation::Destroy } else { Operation::Apply };
        let after = |delay: Duration| {
            let waited = self.ended_at.and_then(|ended| (now - ended).to_std().ok()).unwrap_or_default();
            if waited >= delay { Move::Run(operation.clone()) } else { Move::Wait(Some(delay - waited)) }
        };
        let may_unlock = self.lock.as_ref().is_some_and(|lock| asked.unlock == Some(&lock.id));
        match &self.held {
            _ if self.is_destroying && !self.has_something_to_destroy() => Move::Finish,
            _ if self.failures > 0 && asked.gives_up && !self.is_destroying && self.outputs.is_none() => {
                Move::Wait(None)
            }
            _ if self.failures > 0 && !may_unlock && !asked.is_impatient => after(RETRIES.delay(self.failures - 1)),
            _ if self.failures > 0 || self.is_destroying => Move::Run(operation),
            Some(held) if asked.confirm == Some(&held.hold.id) => {
                if held.has_current_backend || !self.is_in_vault {
                    Move::Run(Operation::ApplySaved(held.plan.clone()))
                } else {
                    // The same plan gets the same id, so the confirmation covers the one that this saves.
                    Move::Run(Operation::Apply)
                }
            }
            None if !self.is_current() => Move::Run(operation),
            _ if asked.drift_interval.is_zero() => Move::Wait(None),
            _ => after(asked.drift_interval),
        }
    }

    pub fn take_in(&mut self, job: &Job, report: Report, now: DateTime<Utc>) {
        let (has_succeeded, is_destroy) = (report.errors.is_empty(), job.operation == Operation::Destroy);
        (self.runs, self.ended_at) = (self.runs + 1, Some(now));
        // A killed run's log is all that tells what it made, so the runs that meet its lock do not replace it.
        let is_aftermath =
            report.lock.is_some() && (self.has_died || self.lock.as_ref().is_some_and(|lock| lock.orphaned));
        if (!has_succeeded && !is_aftermath) || report.has_applied || !report.changes.is_empty() || self.shown_run == 0
        {
            self.shown_run = self.runs;
        }
        if let Some(state) = &report.state {
            (self.resources, self.is_in_vault, self.unsaved_state) = (state.resources, state.is_in_vault, None);
            self.lineage = (state.resources > 0).then(|| state.lineage.clone());
            if state.is_in_vault {
                self.granted_location = None;
            }
        }
        self.unsaved_state = report.unsaved_state.or(self.unsaved_state.take());
        self.lock = report.lock.map(|id| {
            let was_orphaned = self.lock.as_ref().is_some_and(|lock| lock.id == id && lock.orphaned);
            StateLock { orphaned: was_orphaned || self.has_died, id }
        });
        self.has_died = report.has_died || (self.has_died && report.state.is_none() && self.lock.is_none());
        let lines = report.changes.iter().take(MAX_PLAN_LINES).map(ToString::to_string).collect();
        self.held = report.hold.zip(report.saved_plan).map(|(hold, plan)| Held {
            hold,
            plan,
            lines,
            has_current_backend: true,
        });
        if report.has_applied || (has_succeeded && self.held.is_none()) {
            (self.applied, self.is_complete) = (Some(job.inputs.clone()), has_succeeded && !is_destroy);
            self.is_restored &= !job.is_restored;
        }
        if let Some(outputs) = report.outputs.filter(|outputs| !is_destroy && self.outputs.as_ref() != Some(outputs)) {
            (self.outputs, self.outputs_revision) = (Some(outputs), self.outputs_revision + 1);
        }
        self.is_destroyed = is_destroy && has_succeeded;
        (self.failures, self.errors) = (if has_succeeded { 0 } else { self.failures + 1 }, report.errors);
    }

    /// For a run that stopped to ask for a location. `refusal` is why it may not have that one.
    pub fn take_in_location(&mut self, found: FoundState, refusal: Option<Problem>, now: DateTime<Utc>) {
        self.runs += 1;
        self.found_location = Some(found.location.clone());
        match refusal {
            Some(refusal) => {
                self.ended_at = Some(now);
                self.failures += 1;
                self.errors = vec![refusal.to_string()];
            }
            None => {
                self.granted_location = Some(found.location);
                self.granted_lineage = Some(found.lineage);
                // The run that was due is still due, whichever delay it had waited for.
                self.ended_at = Some(DateTime::UNIX_EPOCH);
            }
        }
    }

    pub fn archives(&self) -> Vec<&Archive> {
        let inputs = self.wanted.iter().chain(&self.applied).flat_map(|inputs| [&inputs.module, &inputs.variables]);
        inputs
            .chain([&self.environment])
            .chain(&self.unsaved_state)
            .chain(self.held.iter().map(|held| &held.plan))
            .collect()
    }

    /// Its phase, with a reason and a message.
    fn standing(&self, doing: Option<&Doing>, trouble: Option<&str>) -> (Phase, &'static str, String) {
        let working = if self.is_destroying { Phase::Destroying } else { Phase::Applying };
        let is_only_checking =
            self.is_current() && self.errors.is_empty() && self.held.is_none() && !self.is_destroying;
        match (doing.filter(|doing| doing.is_applying || !is_only_checking), &self.held, &self.lock) {
            (Some(doing), ..) => (working, "Running", doing.note.clone()),
            _ if trouble.is_some() => (Phase::Failed, "Failed", trouble.unwrap_or_default().to_owned()),
            (.., Some(StateLock { id, orphaned })) => {
                let whose = if *orphaned {
                    "a runner that was killed; release it"
                } else {
                    "someone else; if they have ended, release it"
                };
                (Phase::Failed, "Locked", format!("its state is locked by {whose} with `towpath unlock {id}`"))
            }
            _ if !self.errors.is_empty() => {
                (Phase::Failed, "Failed", self.errors.join("; ").split_whitespace().collect::<Vec<_>>().join(" "))
            }
            (_, Some(Held { hold, .. }), _) => {
                (working, "Held", format!("its plan {}; to go ahead, run `towpath confirm {}`", hold.reason, hold.id))
            }
            _ if is_only_checking => (Phase::Completed, "Applied", String::new()),
            _ => (working, "Running", String::new()),
        }
    }

    /// All but the names of its Secrets. `trouble` is why no run can start.
    pub fn status(&self, before: &TerraformStatus, doing: Option<&Doing>, trouble: Option<&str>) -> TerraformStatus {
        let (status, reason, message) = self.standing(doing, trouble);
        let held = self.held.as_ref().filter(|_| reason == "Held");
        TerraformStatus {
            status,
            errors: trouble.map(str::to_owned).into_iter().chain(self.errors.iter().cloned()).collect(),
            outputs: self.outputs.as_ref().map(Outputs::public).unwrap_or_default(),
            outputs_revision: self.outputs.as_ref().map(|_| self.outputs_revision),
            commit: self.applied.as_ref().and_then(|applied| applied.commit.clone()),
            resources: self.resources,
            lineage: self.lineage.clone(),
            hold: held.map(|held| held.hold.clone()),
            plan: held.map(|held| held.lines.clone()).unwrap_or_default(),
            lock: self.lock.clone(),
            observed_generation: self.generation,
            conditions: Condition::ready(
                &before.conditions,
                status == Phase::Completed,
                reason,
                &format!("{message:.1000}"),
            ),
            ..TerraformStatus::default()
        }
    }
}

/// A run that is under way, or waits for its turn.
#[derive(Default)]
pub struct Doing {
    pub is_applying: bool,
    pub note: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_environment_starts_a_run_only_for_a_module_with_its_own_backend() {
        let next_after = |environment: Archive, is_in_vault| {
            let mut memory = Memory {
                wanted: Some(Stored::default()),
                applied: Some(Stored::default()),
                is_complete: true,
                ended_at: Some(Utc::now()),
                is_in_vault,
                ..Memory::default()
            };
            memory.set_environment(environment);
            memory.next(&Asked::default(), Utc::now())
        };
        assert_eq!(next_after(Archive::of(b"new"), false), Move::Run(Operation::Apply));
        assert_eq!(next_after(Archive::of(b"new"), true), Move::Wait(None));
        assert_eq!(next_after(Archive::default(), false), Move::Wait(None));
    }

    #[test]
    fn a_confirmed_plan_that_names_the_kubernetes_backend_is_made_again_before_it_is_applied() {
        let held = r#"{"hold": {"id": "1", "reason": ""}, "plan": {"digest": "", "parts": 0}, "lines": []}"#;
        let mut memory = Memory { is_in_vault: true, held: serde_json::from_str(held).unwrap(), ..Memory::default() };
        let confirmed = Asked { confirm: Some("1"), ..Asked::default() };
        assert_eq!(memory.next(&Asked::default(), Utc::now()), Move::Wait(None));
        assert_eq!(memory.next(&confirmed, Utc::now()), Move::Run(Operation::Apply));
        memory.is_in_vault = false;
        assert_eq!(memory.next(&confirmed, Utc::now()), Move::Run(Operation::ApplySaved(Archive::default())));
    }
}
