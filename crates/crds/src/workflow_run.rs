//! One run of a set of steps.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Condition, PackedModule, Selector};
use towpath_core::object::Object;

/// Set on the runs that a server has a record of before they exist.
pub const RUN_ID_LABEL: &str = "towpath.dev/run-id";
/// Each new value starts a run that is `onRequest`.
pub const START_ANNOTATION: &str = "towpath.dev/start";
/// Which script targets a run stands for.
pub const TARGETS_ANNOTATION: &str = "towpath.dev/targets";
/// Held by the controller until all that it made is gone.
pub const CLEANUP_FINALIZER: &str = "towpath.dev/cleanup";
/// Until this time a command controls the run itself, and a server leaves it alone.
pub const ATTENDED_ANNOTATION: &str = "towpath.dev/attended-until";
/// Starts each line of a log that is a part of the artifacts, in base64.
pub const ARTIFACT_MARK: &str = "::towpath-artifacts::";

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "towpath.dev", version = "v1alpha1", kind = "WorkflowRun", namespaced, shortname = "twr")]
#[kube(status = "WorkflowStatus", category = "towpath")]
#[kube(doc = "One run of a set of steps. Deleting it cancels them.")]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message"}"#)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkflowRunSpec {
    pub steps: Vec<Step>,
    /// Variables for every step.
    pub env: BTreeMap<String, String>,
    /// The steps' service account. With none, they get no token.
    pub service_account_name: Option<String>,
    /// How long all steps may take together. By default, 30m.
    pub timeout: Option<String>,
    /// Takes an environment from a pool with these labels, for as long as it runs.
    pub claim: Option<Selector>,
    /// By default, the server's.
    pub executor: Option<ExecutorKind>,
    /// Of the workflow that it was made from.
    pub workflow_hash: Option<String>,
    /// Written by Towpath: the files that the steps can read.
    pub files: Option<PackedModule>,
    /// Only for a run in towpath-system. By default, the steps run in the run's own namespace.
    pub target: Option<RunTarget>,
    /// It runs only when its annotation `towpath.dev/start` gets a new value.
    pub on_request: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Step {
    /// Up to 24 lower-case letters, digits and hyphens.
    pub name: String,
    /// By default, Towpath's runner, which has a shell, Helm and kubectl.
    pub image: Option<String>,
    /// Replaces the image's entry point.
    pub command: Vec<String>,
    /// In place of a command. With no `#!` line, `sh -e` runs it.
    pub script: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Secrets of the namespace that it runs in, as variables. Their values are masked in the logs.
    pub secrets: Vec<StepSecret>,
    /// The steps that must succeed first. If no step has this, they run one after another.
    pub depends_on: Option<Vec<String>>,
    /// For each attempt, with the wait for a node and the image.
    pub timeout: Option<String>,
    /// How many more attempts it gets, up to 10.
    pub retries: Option<u32>,
    pub resources: StepResources,
    /// With any but 0, the Pod meets the `restricted` security standard.
    pub run_as_user: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StepSecret {
    pub name: String,
    /// By default, all.
    pub key: Option<String>,
    /// The variable for that key. By default, the key itself.
    pub env: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StepResources {
    pub requests: BTreeMap<String, String>,
    pub limits: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ExecutorKind {
    #[default]
    Pods,
    Tekton,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RunTarget {
    pub namespace: String,
    /// By default, the cluster that holds the run.
    pub kubeconfig_secret: Option<String>,
    /// Gives the steps an account of their own, with the role `admin` in that namespace, while they run.
    pub as_admin: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RunPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Skipped,
}

impl RunPhase {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkflowStatus {
    /// It ends only once the logs are archived, and all that was made is deleted.
    pub phase: RunPhase,
    /// The phase that it will end in, once that is known.
    pub outcome: Option<RunPhase>,
    /// What it waits for, or why it failed.
    pub message: String,
    /// What keeps the controller from going on, while that lasts.
    pub trouble: Option<String>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    /// The value of `towpath.dev/start` that this is about.
    pub request: Option<String>,
    pub executor: Option<ExecutorKind>,
    pub target: RunTarget,
    /// Starts the name of all that is made for it, and is their label `towpath.dev/workflow-run`.
    pub prefix: String,
    pub pipeline_run: Option<String>,
    pub steps: Vec<StepStatus>,
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StepStatus {
    pub name: String,
    pub phase: RunPhase,
    pub attempts: Vec<StepAttempt>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct StepAttempt {
    pub pod: String,
    pub phase: RunPhase,
    /// What it waits for, or why it failed.
    pub message: String,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub exit_code: Option<i64>,
    pub outputs: BTreeMap<String, String>,
    /// Where its log is archived.
    pub log: Option<String>,
    /// Where its artifacts are, as a .tar.gz.
    pub artifacts: Option<String>,
}

impl WorkflowStatus {
    /// Reads a run's status. The status of an earlier request says nothing of this one, so it reads as the default.
    pub fn of(run: &Value) -> Self {
        let status: Self = run.part("/status");
        let is_outdated = request_of(run).is_some_and(|request| status.request.as_deref() != Some(request));
        if is_outdated && (status.phase.has_ended() || status.started_at.is_none()) { Self::default() } else { status }
    }

    pub fn attempts(&self) -> impl Iterator<Item = &StepAttempt> {
        self.steps.iter().flat_map(|step| &step.attempts)
    }

    pub fn explanation(&self) -> &str {
        self.trouble.as_deref().unwrap_or(&self.message)
    }
}

pub fn is_on_request(run: &Value) -> bool {
    run.group_kind().is_workflow_run() && run["spec"]["onRequest"] == true
}

pub fn request_of(run: &Value) -> Option<&str> {
    run.annotation(START_ANNOTATION).filter(|request| !request.is_empty() && is_on_request(run))
}

impl WorkflowRunSpec {
    /// Returns the indices of the steps that the step at `index` waits for.
    pub fn needs(&self, index: usize) -> Vec<usize> {
        if self.steps.iter().all(|step| step.depends_on.is_none()) {
            return index.checked_sub(1).into_iter().collect();
        }
        let names = self.steps.get(index).into_iter().flat_map(|step| step.depends_on.iter().flatten());
        names.filter_map(|name| self.steps.iter().position(|step| step.name == *name)).collect()
    }

    /// Returns the steps that the step at `index` waits for, directly or through others.
    pub fn all_needs(&self, index: usize) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let mut pending = self.needs(index);
        while let Some(next) = pending.pop() {
            if found.insert(next) {
                pending.extend(self.needs(next));
            }
        }
        found
    }

    /// Serializes the spec as `compact` would, but keeps the two fields that mean something when they are empty.
    pub fn to_json(&self) -> Value {
        let mut value = super::compact(self);
        for (index, _) in
            self.steps.iter().enumerate().filter(|(_, step)| step.depends_on.as_ref().is_some_and(Vec::is_empty))
        {
            value.set(&format!("/steps/{index}/dependsOn"), json!([]));
        }
        if self.claim.as_ref().is_some_and(|claim| *claim == Selector::default()) {
            value.set("/claim", json!({}));
        }
        value
    }
}

/// `drain-time` is `DRAIN_TIME`.
pub fn variable_name(name: &str) -> String {
    name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}
