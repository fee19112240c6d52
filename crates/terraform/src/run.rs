//! One run of Terraform, stored as a Secret. A controller writes the `Job` there, and a runner adds its `Log` and its
//! `Report`. These types are stored, so their serialized names must not change.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Archive, Outputs, ResourceChange, STATE_STORE_NAMESPACE, StateStore, StoredInputs};
use towpath_config::parse_duration;
use towpath_core::object::{Object, encoded};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Hold, ModuleSpec};
use towpath_kube::{Cluster, Query, Resource};

/// The label that holds a run's `RunStep`.
pub(super) const STEP_LABEL: &str = "towpath.dev/step";
/// The prefix of a preview's key. A state's key has no dot, so the two never clash.
pub(super) const PREVIEW_KEY: &str = "preview.";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
const MAX_LOG_BYTES: usize = 200 << 10;

/// How far a run has come.
#[derive(Clone, Copy, PartialEq)]
pub enum RunStep {
    Waiting,
    Running,
    Applying,
    Ended,
}

impl RunStep {
    /// Returns the value of the run's step label.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Applying => "applying",
            Self::Ended => "ended",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    /// Plans, and applies unless that would destroy something.
    Apply,
    /// Applies a plan that was held and has been confirmed.
    ApplySaved(Archive),
    Destroy,
    /// Plans without taking the state's lock, and applies nothing.
    Preview,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The TerraformState's namespace and name.
    pub object: (String, String),
    /// The key in the state store under which the run reads and writes archives.
    pub key: String,
    pub operation: Operation,
    pub inputs: StoredInputs,
    /// A keyed hash of the inputs. It lets a hold's id cover sensitive values without revealing anything about them.
    pub seal: String,
    pub environment: Archive,
    /// The lineage that the state must have. The run fails if the state is gone or has another.
    pub lineage: Option<String>,
    /// The id of a lock to release first.
    pub unlock: Option<String>,
    /// A state that an earlier run could not write to its backend. This run writes it first.
    pub unsaved_state: Option<Archive>,
    pub program: String,
    pub in_pod: bool,
    pub service_account: Option<String>,
    pub timeout: Duration,
    /// Whether the state is from a backup, so that any change is held.
    #[serde(default)]
    pub is_restored: bool,
    /// Where a backend that the module names may keep its state. At any other location, the run stops after `init`.
    #[serde(default)]
    pub granted_location: Option<String>,
    /// Set until the TerraformState has applied resources of its own: the lineage that was at the location when it was
    /// granted. Resources of another lineage also stop the run, since someone may have made them by another address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_lineage: Option<String>,
}

impl Job {
    pub(super) fn is_granted(&self, found: &FoundState) -> bool {
        self.granted_location.as_ref() == Some(&found.location)
    }

    /// Whether the state has resources that were not there when its location was granted.
    pub(super) fn must_ask_about(&self, state: &StateSummary) -> bool {
        state.resources > 0 && self.granted_lineage.as_ref().is_some_and(|granted| *granted != state.lineage)
    }

    pub fn timeout_of(spec: &ModuleSpec) -> Duration {
        spec.timeout
            .as_deref()
            .and_then(|text| parse_duration(text).ok())
            .filter(|timeout| !timeout.is_zero())
            .unwrap_or(DEFAULT_TIMEOUT)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The list is empty if the run succeeded.
    pub errors: Vec<String>,
    /// The id of the lock that blocked the run.
    pub lock: Option<String>,
    pub changes: Vec<ResourceChange>,
    pub hold: Option<Hold>,
    pub saved_plan: Option<Archive>,
    /// Whether the run may have changed any resource.
    pub has_applied: bool,
    /// Whether the runner ended without writing a report.
    pub has_died: bool,
    pub outputs: Option<Outputs>,
    pub state: Option<StateSummary>,
    /// The new state, if it could not be written to its backend.
    pub unsaved_state: Option<Archive>,
    /// Set if the run stopped before planning, because it has not been granted the state that it found.
    pub found: Option<FoundState>,
}

/// A state in a backend that the module names.
#[derive(Clone, Serialize, Deserialize)]
pub struct FoundState {
    /// The kind of backend, such as `s3`.
    #[serde(default)]
    pub backend: String,
    pub location: String,
    /// The lineage is empty if there is no state yet.
    pub lineage: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StateSummary {
    pub lineage: String,
    pub resources: u64,
    #[serde(rename = "is_in_vault")]
    pub is_in_state_store: bool,
}

impl Report {
    pub fn failed(problem: &Problem) -> Self {
        Self { errors: vec![problem.to_string()], ..Self::default() }
    }
}

/// The end of what a run printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Log {
    /// How many bytes have been dropped from before `text`.
    pub start: usize,
    pub text: String,
}

impl Log {
    pub fn add(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
        if self.text.len() > MAX_LOG_BYTES {
            let cut = self.text.ceil_char_boundary(self.text.len() - MAX_LOG_BYTES / 2);
            self.text.drain(..cut);
            self.start += cut;
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Heartbeat {
    pub process: String,
    pub at: DateTime<Utc>,
}

pub struct Run {
    pub secret: Value,
    pub job: Job,
}

impl Run {
    pub fn name(key: &str, number: u64) -> String {
        format!("run.{key}.{number}")
    }

    /// Selects the runs whose step label has one of the comma-separated values in `steps`.
    pub fn query(state_store: &str, steps: &str) -> Query {
        Query::within(state_store).labelled(format!("{STEP_LABEL} in ({steps})"))
    }

    pub fn is_preview(secret: &Value) -> bool {
        secret.name().starts_with(&format!("run.{PREVIEW_KEY}"))
    }

    pub fn of(secret: Value) -> Option<Self> {
        let mut job: Job = serde_json::from_slice(secret.secret_data().get("job")?).ok()?;
        // A module can write this Secret, so its `in_pod` is not trusted. A tenant's module never runs on this machine.
        job.in_pod |= secret.namespace() != STATE_STORE_NAMESPACE;
        Some(Self { job, secret })
    }

    pub async fn read(home: &Cluster, state_store: &str, name: &str) -> Result<Option<Self>> {
        let unreadable =
            || Problem::new(format!("cannot read the run {name}")).hint("give the runner the image of this Towpath");
        match home.objects(Resource::secrets()).get(state_store, name).await? {
            Some(secret) => Self::of(secret).map(Some).ok_or_else(unreadable),
            None => Ok(None),
        }
    }

    pub async fn create(state_store: StateStore<'_>, number: u64, job: Job) -> Result<Self> {
        let mut secret = state_store
            .secret(&Self::name(state_store.key, number), [("job", json!(job).to_string().as_bytes())].into());
        secret.set_metadata("labels", STEP_LABEL, RunStep::Waiting.as_str());
        let taken = || Problem::new(format!("{} exists already", secret.id())).hint("try again").transient();
        Ok(Self { secret: state_store.secrets().create(&secret).await?.ok_or_else(taken)?, job })
    }

    fn field<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(self.secret.secret_data().get(name)?).ok()
    }

    pub fn report(&self) -> Option<Report> {
        self.field("report")
    }

    pub fn log(&self) -> Log {
        self.field("log").unwrap_or_default()
    }

    pub(super) fn heartbeat(&self) -> Option<Heartbeat> {
        self.field("runner")
    }

    /// Whether this is the Secret of a run that has no report yet.
    pub fn is_under_way(secret: &Value) -> bool {
        secret.label(STEP_LABEL).is_some_and(|step| step != RunStep::Ended.as_str())
    }

    pub fn is_applying(&self) -> bool {
        self.secret.label(STEP_LABEL) == Some(RunStep::Applying.as_str())
    }

    /// Builds a merge patch for a run's Secret that sets its step and these fields.
    pub(super) fn patch(step: RunStep, fields: &[(&str, Value)]) -> Value {
        let data = encoded(fields.iter().map(|(name, value)| (name, value.to_string())));
        json!({"metadata": {"labels": {STEP_LABEL: step.as_str()}}, "data": data})
    }

    /// Writes the report on behalf of a runner that cannot. This fails if the runner has written since the run was read.
    pub async fn give_up(&self, home: &Cluster, report: &Report) -> Result<()> {
        let patch = Self::patch(RunStep::Ended, &[("report", json!(report))]);
        home.objects(Resource::secrets()).patch_as_read(&self.secret, patch).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_summary_keeps_its_stored_names() {
        assert_eq!(json!(StateSummary::default()), json!({"lineage": "", "resources": 0, "is_in_vault": false}));
    }
}
