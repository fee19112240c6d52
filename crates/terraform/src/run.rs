//! One run, as the Secret that its starter and its runner share.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Archive, Outputs, ResourceChange, STATE_STORE_NAMESPACE, StateStore, Stored};
use towpath_config::parse_duration;
use towpath_core::object::{Object, encoded};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{Hold, ModuleSpec};
use towpath_kube::{Cluster, Query, Resource};

/// `waiting`, `running`, `applying` or `ended`.
pub(super) const STEP_LABEL: &str = "towpath.dev/step";
/// Starts the key of a preview. That of a state has no dot.
pub(super) const PREVIEW_KEY: &str = "preview.";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
const LONGEST_LOG: usize = 200 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    /// Plans, and applies unless that would destroy something.
    Apply,
    ApplySaved(Archive),
    Destroy,
    /// Plans, with no lock.
    Preview,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The TerraformState's namespace and name.
    pub object: (String, String),
    /// Whose archives it reads and writes.
    pub key: String,
    pub operation: Operation,
    pub inputs: Stored,
    /// A keyed hash of them, so that a hold's id covers the values that it hides and tells nothing about them.
    pub seal: String,
    pub environment: Archive,
    /// What the state must have.
    pub lineage: Option<String>,
    /// The id of a lock to release first.
    pub unlock: Option<String>,
    /// A state that an earlier run could not write, to write first.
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
    pub(super) fn must_ask_about(&self, state: &StateFacts) -> bool {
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
    /// Empty if it succeeded.
    pub errors: Vec<String>,
    /// The id of the lock that was in its way.
    pub lock: Option<String>,
    pub changes: Vec<ResourceChange>,
    pub hold: Option<Hold>,
    pub saved_plan: Option<Archive>,
    /// Whether it may have changed anything.
    pub has_applied: bool,
    /// Whether its runner ended without a word.
    pub has_died: bool,
    pub outputs: Option<Outputs>,
    pub state: Option<StateFacts>,
    /// The state, where it could not be written to its backend.
    pub unsaved_state: Option<Archive>,
    /// Set if it stopped before planning, because its state is at a location that it has not been granted.
    pub found: Option<FoundState>,
}

/// A state in a backend that the module names.
#[derive(Clone, Serialize, Deserialize)]
pub struct FoundState {
    /// The kind of backend, such as `s3`.
    #[serde(default)]
    pub backend: String,
    pub location: String,
    /// Empty if there is no state yet.
    pub lineage: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StateFacts {
    pub lineage: String,
    pub resources: u64,
    pub is_in_vault: bool,
}

impl Report {
    pub fn failed(problem: &Problem) -> Self {
        Self { errors: vec![problem.to_string()], ..Self::default() }
    }
}

/// The end of what a run printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Log {
    /// How many bytes came before it.
    pub start: usize,
    pub text: String,
}

impl Log {
    pub fn add(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
        if self.text.len() > LONGEST_LOG {
            let cut = self.text.ceil_char_boundary(self.text.len() - LONGEST_LOG / 2);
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

    /// Those that have come as far as one of these steps.
    pub fn query(state_store: &str, steps: &str) -> Query {
        Query::within(state_store).labelled(format!("{STEP_LABEL} in ({steps})"))
    }

    pub fn is_preview(secret: &Value) -> bool {
        secret.name().starts_with(&format!("run.{PREVIEW_KEY}"))
    }

    pub fn of(secret: Value) -> Option<Self> {
        let mut job: Job = serde_json::from_slice(secret.secret_data().get("job")?).ok()?;
        // A module can write this Secret, and a tenant's never runs on this machine.
        job.in_pod |= secret.namespace() != STATE_STORE_NAMESPACE;
        Some(Self { job, secret })
    }

    pub async fn read(home: &Cluster, state_store: &str, name: &str) -> Result<Option<Self>> {
        let unreadable =
            || Problem::new(format!("cannot read the run {name}")).hint("give the runner the image of this Towpath");
        home.objects(Resource::secrets())
            .get(state_store, name)
            .await?
            .map(|secret| Self::of(secret).ok_or_else(unreadable))
            .transpose()
    }

    pub async fn create(state_store: StateStore<'_>, number: u64, job: Job) -> Result<Self> {
        let mut secret = state_store
            .secret(&Self::name(state_store.key, number), [("job", json!(job).to_string().as_bytes())].into());
        secret.set_metadata("labels", STEP_LABEL, "waiting");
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
        secret.label(STEP_LABEL).is_some_and(|step| step != "ended")
    }

    pub fn is_applying(&self) -> bool {
        self.secret.label(STEP_LABEL) == Some("applying")
    }

    pub(super) fn patch(step: &str, fields: &[(&str, Value)]) -> Value {
        json!({"metadata": {"labels": {STEP_LABEL: step}}, "data": encoded(fields.iter().map(|(name, value)| (name, value.to_string())))})
    }

    /// Ends it for a runner that cannot, unless that has written since this was read.
    pub async fn give_up(&self, home: &Cluster, report: &Report) -> Result<()> {
        home.objects(Resource::secrets())
            .patch_as_read(&self.secret, Self::patch("ended", &[("report", json!(report))]))
            .await
            .map(drop)
    }
}
