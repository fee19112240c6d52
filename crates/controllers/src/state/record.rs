//! The controller's record of one TerraformState, and the decisions that follow from it. Nothing here does I/O.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use towpath_core::backoff::Backoff;
use towpath_core::problem::Problem;
use towpath_crds::{Hold, StateLock};
use towpath_terraform::{Archive, FoundState, Job, Operation, Outputs, Report, StoredInputs};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_secs(900));
const MAX_PLAN_LINES: usize = 200;

/// State stores keep this record across releases, so fields are only ever added, and stored names never change.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StateRecord {
    /// The TerraformState's UID. An object that is created again under the same name inherits the other fields.
    pub uid: String,
    /// The generation of the spec that `wanted` is from.
    pub generation: i64,
    /// The inputs that the spec asks for.
    pub wanted: Option<StoredInputs>,
    pub environment: Archive,
    /// The last inputs that may have changed a resource. A destroy uses these.
    pub applied: Option<StoredInputs>,
    /// Whether `applied` was applied in full.
    pub is_complete: bool,
    pub is_destroying: bool,
    pub is_destroyed: bool,

    /// How many runs have been recorded. The run with the next number may be under way.
    pub runs: u64,
    /// The number of the run that `towpath logs` shows, which is the last that did more than find nothing to do.
    pub shown_run: u64,
    pub ended_at: Option<DateTime<Utc>>,
    pub failures: u32,
    pub errors: Vec<String>,
    pub has_died: bool,
    pub lock: Option<StateLock>,
    pub held: Option<HeldPlan>,

    pub lineage: Option<String>,
    /// Whether the state is in the state store, and not in a backend that the module names.
    #[serde(rename = "is_in_vault")]
    pub is_in_state_store: bool,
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

/// Marks a serialized record as restored, so that its next plan is held if it changes anything.
pub fn as_restored(record: &[u8]) -> Option<Vec<u8>> {
    serde_json::to_vec(&StateRecord { is_restored: true, ..serde_json::from_slice(record).ok()? }).ok()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct HeldPlan {
    pub hold: Hold,
    plan: Archive,
    pub lines: Vec<String>,
    /// A saved plan names its backend. This is false for plans of release 0.1.0, which name the `kubernetes` backend for a
    /// state in the state store.
    #[serde(default)]
    has_current_backend: bool,
}

/// What the TerraformState's spec and annotations ask for.
#[derive(Default)]
pub struct Requests<'a> {
    pub confirm: Option<&'a str>,
    pub unlock: Option<&'a str>,
    pub drift_interval: Duration,
    /// Whether a failed first apply is final. It is for a pool's member, which the pool replaces.
    pub gives_up: bool,
    pub skips_backoff: bool,
}

#[derive(Debug, PartialEq)]
pub enum NextStep {
    Run(Operation),
    Wait(Option<Duration>),
    /// No resource is left, so the TerraformState can go.
    Finish,
}

impl StateRecord {
    pub fn want(&mut self, inputs: StoredInputs) {
        if !self.wanted.as_ref().is_some_and(|wanted| wanted.is_same_as(&inputs)) {
            self.reset_failures();
            // Whoever changes a spec whose destroy has failed means to fix that destroy.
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
        let has_own_backend = self.granted_location.is_some() || (self.applied.is_some() && !self.is_in_state_store);
        if has_own_backend {
            self.is_complete = false;
            self.held = None;
        }
    }

    /// Forgets failures and a held plan, since they were about other inputs or another object.
    pub fn reset_failures(&mut self) {
        self.is_complete &= self.errors.is_empty() && self.held.is_none();
        self.failures = 0;
        self.held = None;
        self.errors = Vec::new();
    }

    /// Whether the wanted inputs have been applied in full.
    pub fn is_current(&self) -> bool {
        match (&self.applied, &self.wanted) {
            (Some(applied), Some(wanted)) => self.is_complete && applied.is_same_as(wanted),
            _ => false,
        }
    }

    /// A state in the module's own backend that no run has changed is somebody else's, and is not destroyed.
    fn has_something_to_destroy(&self) -> bool {
        !self.is_destroyed && (self.applied.is_some() || (self.lineage.is_some() && self.is_in_state_store))
    }

    pub fn inputs_for(&self, operation: &Operation) -> Option<&StoredInputs> {
        match operation {
            Operation::Destroy => self.applied.as_ref().or(self.wanted.as_ref()),
            _ => self.wanted.as_ref(),
        }
    }

    /// Decides what to do next, given that no run is under way.
    pub fn next(&self, requests: &Requests, now: DateTime<Utc>) -> NextStep {
        if self.is_destroying && !self.has_something_to_destroy() {
            return NextStep::Finish;
        }
        if self.failures > 0 {
            return self.next_after_failure(requests, now);
        }
        if self.is_destroying {
            return NextStep::Run(Operation::Destroy);
        }
        match &self.held {
            Some(held) if requests.confirm == Some(&held.hold.id) => {
                if held.has_current_backend || !self.is_in_state_store {
                    NextStep::Run(Operation::ApplySaved(held.plan.clone()))
                } else {
                    // The same plan gets the same id, so the confirmation covers the plan that this run saves.
                    NextStep::Run(Operation::Apply)
                }
            }
            None if !self.is_current() => NextStep::Run(Operation::Apply),
            _ if requests.drift_interval.is_zero() => NextStep::Wait(None),
            _ => self.run_after(requests.drift_interval, now),
        }
    }

    fn next_after_failure(&self, requests: &Requests, now: DateTime<Utc>) -> NextStep {
        if requests.gives_up && !self.is_destroying && self.outputs.is_none() {
            return NextStep::Wait(None);
        }
        let may_unlock = self.lock.as_ref().is_some_and(|lock| requests.unlock == Some(&lock.id));
        let delay =
            if may_unlock || requests.skips_backoff { Duration::ZERO } else { RETRY_BACKOFF.delay(self.failures - 1) };
        self.run_after(delay, now)
    }

    /// Starts a run once `delay` has passed since the last run ended.
    fn run_after(&self, delay: Duration, now: DateTime<Utc>) -> NextStep {
        let waited = self.ended_at.and_then(|ended| (now - ended).to_std().ok()).unwrap_or_default();
        if waited < delay {
            return NextStep::Wait(Some(delay - waited));
        }
        NextStep::Run(if self.is_destroying { Operation::Destroy } else { Operation::Apply })
    }

    /// Updates the record with the report of a run that has ended.
    pub fn record_report(&mut self, job: &Job, report: Report, now: DateTime<Utc>) {
        let has_succeeded = report.errors.is_empty();
        let is_destroy = job.operation == Operation::Destroy;
        self.runs += 1;
        self.ended_at = Some(now);
        if self.is_worth_showing(&report) {
            self.shown_run = self.runs;
        }

        if let Some(state) = &report.state {
            self.resources = state.resources;
            self.is_in_state_store = state.is_in_state_store;
            self.unsaved_state = None;
            self.lineage = (state.resources > 0).then(|| state.lineage.clone());
            if state.is_in_state_store {
                self.granted_location = None;
            }
        }
        if report.unsaved_state.is_some() {
            self.unsaved_state = report.unsaved_state;
        }
        self.lock = report.lock.map(|id| {
            let was_orphaned = self.lock.as_ref().is_some_and(|lock| lock.id == id && lock.orphaned);
            StateLock { orphaned: was_orphaned || self.has_died, id }
        });
        self.has_died = report.has_died || (self.has_died && report.state.is_none() && self.lock.is_none());

        self.held = match (report.hold, report.saved_plan) {
            (Some(hold), Some(plan)) => {
                let lines = report.changes.iter().take(MAX_PLAN_LINES).map(ToString::to_string).collect();
                Some(HeldPlan { hold, plan, lines, has_current_backend: true })
            }
            _ => None,
        };
        if report.has_applied || (has_succeeded && self.held.is_none()) {
            self.applied = Some(job.inputs.clone());
            self.is_complete = has_succeeded && !is_destroy;
            self.is_restored &= !job.is_restored;
        }
        if !is_destroy && report.outputs.is_some() && report.outputs != self.outputs {
            self.outputs = report.outputs;
            self.outputs_revision += 1;
        }
        self.is_destroyed = is_destroy && has_succeeded;
        self.failures = if has_succeeded { 0 } else { self.failures + 1 };
        self.errors = report.errors;
    }

    /// Whether `towpath logs` should show this run in place of the one that it shows now.
    fn is_worth_showing(&self, report: &Report) -> bool {
        // Only a killed run's log tells what it created, so the runs that fail on its lock do not replace it.
        let met_orphaned_lock =
            report.lock.is_some() && (self.has_died || self.lock.as_ref().is_some_and(|lock| lock.orphaned));
        let has_new_error = !report.errors.is_empty() && !met_orphaned_lock;
        has_new_error || report.has_applied || !report.changes.is_empty() || self.shown_run == 0
    }

    /// Records a run that stopped to ask for a location. `refusal` says why it may not have that location.
    pub fn record_location(&mut self, found: FoundState, refusal: Option<Problem>, now: DateTime<Utc>) {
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

    /// Returns the archives that the record refers to, which must stay in the state store.
    pub fn archives(&self) -> Vec<&Archive> {
        let inputs = self.wanted.iter().chain(&self.applied).flat_map(|inputs| [&inputs.module, &inputs.variables]);
        inputs
            .chain([&self.environment])
            .chain(&self.unsaved_state)
            .chain(self.held.iter().map(|held| &held.plan))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_its_stored_names() {
        let record: StateRecord = serde_json::from_str(r#"{"is_in_vault": true}"#).unwrap();
        assert!(record.is_in_state_store);
        assert_eq!(serde_json::to_value(&record).unwrap()["is_in_vault"], true);
    }

    #[test]
    fn a_new_environment_starts_a_run_only_for_a_module_with_its_own_backend() {
        let next_after = |environment: Archive, is_in_state_store| {
            let mut record = StateRecord {
                wanted: Some(StoredInputs::default()),
                applied: Some(StoredInputs::default()),
                is_complete: true,
                ended_at: Some(Utc::now()),
                is_in_state_store,
                ..StateRecord::default()
            };
            record.set_environment(environment);
            record.next(&Requests::default(), Utc::now())
        };
        assert_eq!(next_after(Archive::of(b"new"), false), NextStep::Run(Operation::Apply));
        assert_eq!(next_after(Archive::of(b"new"), true), NextStep::Wait(None));
        assert_eq!(next_after(Archive::default(), false), NextStep::Wait(None));
    }

    #[test]
    fn a_confirmed_plan_that_names_the_kubernetes_backend_is_made_again_before_it_is_applied() {
        let held = r#"{"hold": {"id": "1", "reason": ""}, "plan": {"digest": "", "parts": 0}, "lines": []}"#;
        let mut record = StateRecord {
            is_in_state_store: true,
            held: serde_json::from_str(held).unwrap(),
            ..StateRecord::default()
        };
        let confirmed = Requests { confirm: Some("1"), ..Requests::default() };
        assert_eq!(record.next(&Requests::default(), Utc::now()), NextStep::Wait(None));
        assert_eq!(record.next(&confirmed, Utc::now()), NextStep::Run(Operation::Apply));
        record.is_in_state_store = false;
        assert_eq!(record.next(&confirmed, Utc::now()), NextStep::Run(Operation::ApplySaved(Archive::default())));
    }
}
