//! The record of one run of one sequence, for one version in one stage.
//!
//! The doc comments on these types and their fields are published in the API's schema.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Evaluation, TaskKind, Time};
use towpath_config::Version;
use towpath_config::triggers::SequenceId;
use towpath_core::object::ServiceId;
use towpath_core::wording::list;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Warning,
    Fail,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Warning => "warning",
            Self::Fail => "fail",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum RunState {
    #[default]
    Queued,
    Running,
    /// The version has yet to pass in some of the sequences that its triggers name.
    WaitingForUpstream,
    WaitingForApproval,
    /// A pull request that moves its pin is open.
    WaitingForMerge,
    Frozen,
    Paused,
    Finished,
    TimedOut,
    /// Ended by a person, a newer version or the stage's removal. It triggers nothing.
    Aborted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Run {
    pub id: String,
    /// Counts up within the project.
    pub number: i64,
    /// Shared by all runs that one trigger leads to. Keptn's `shkeptncontext`.
    pub context: String,
    pub stage: String,
    pub service: String,
    pub sequence: String,
    pub version: String,
    /// The version's commit.
    pub commit: Option<String>,
    pub state: RunState,
    /// Absent while it is open, if it was aborted, and for the sequence `pin`, which stands for a person's own commit.
    pub result: Option<Verdict>,
    /// What it waits for, or why it ended as it did.
    pub message: String,
    pub cause: Cause,
    /// The run whose end started this one.
    pub triggered_by: Option<String>,
    /// That run's result, or the worst of those that it waited for.
    pub incoming: Option<Verdict>,
    /// Present if its sequence waits for several others.
    pub wait: Option<UpstreamWait>,
    /// Whether a run before it in this stage has deployed the version, which this one goes on to judge or to undo.
    pub follows_deployment: bool,
    pub created: Time,
    pub finished: Option<Time>,
    pub tasks: Vec<Task>,
    /// What the trigger and the tasks so far pass on to outside executors.
    pub data: Map<String, Value>,
    /// Why none of its tasks runs.
    pub skipped: Option<String>,
    pub paused_by: Option<String>,
    /// The suspension that keeps its running task from timing out.
    pub suspension: Option<String>,
    /// When such a suspension last ended. The task's timeout counts from then.
    pub resumed: Option<Time>,
    /// Whether other runs of the service in the stage wait for it.
    pub has_turn: bool,
}

/// A run's wait for the version to pass in several sequences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UpstreamWait {
    pub sequences: Vec<SequenceId>,
    pub state: WaitState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum WaitState {
    Waiting,
    Passed,
    /// One of the sequences did not pass, which aborted the run.
    Failed,
    /// A person started the run in this stage.
    Bypassed,
}

/// Someone who has approved a version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Approver {
    pub name: String,
    /// Their names and addresses in lower case. Those of a token include its maker's.
    pub identities: BTreeSet<String>,
}

impl Approver {
    pub fn is_same_person(&self, other: &Self) -> bool {
        !self.identities.is_disjoint(&other.identities)
    }
}

/// Why a context was started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Cause {
    pub actor: String,
    pub reason: String,
    /// When a person asked for this version. It may then replace what was newer, or rolled back, before that time.
    pub asked: Option<Time>,
    /// The stages where that person may deploy. Elsewhere their request overrides nothing. Absent for all stages.
    pub permitted: Option<Vec<String>>,
    /// By stage: what was pinned at that time.
    pub known: BTreeMap<String, Vec<String>>,
    /// Whether it stays in its stage.
    pub only: bool,
    /// The version's `stages`.
    pub stages: Option<Vec<String>>,
}

impl Cause {
    pub fn skips(&self, stage: &str) -> bool {
        self.stages.as_ref().is_some_and(|stages| !stages.iter().any(|name| name == stage))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum TaskState {
    #[default]
    Pending,
    Running,
    Finished,
    Skipped,
    TimedOut,
    Aborted,
}

/// What a task has done to the stage's pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    Candidate,
    Live,
    RolledBack,
    /// The candidate is out, and the live version untouched.
    Dropped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Task {
    /// Also the id of its `triggered` event, and the trailer of its commits.
    pub id: String,
    pub name: String,
    pub properties: Map<String, Value>,
    pub triggered_after: Option<String>,
    /// When that delay ends, once it has begun; or when an evaluation's window does.
    pub not_before: Option<Time>,
    pub state: TaskState,
    pub result: Option<Verdict>,
    pub message: String,
    pub started: Option<Time>,
    pub finished: Option<Time>,
    /// Who approved, rejected or merged.
    pub actor: Option<String>,
    /// Who gave the first approval, where two are needed.
    pub first_approver: Option<Approver>,
    /// The branch head when it started.
    pub head: String,
    /// The last commit that it made.
    pub commit: Option<String>,
    pub effect: Option<Effect>,
    pub evaluation: Option<Evaluation>,
    /// By which it moves the pin, in a stage that asks for that.
    pub pull_request: Option<PullRequest>,
    /// Whether the repository has a workflow, a one-off or a remediation for it, so that no outside executor is asked.
    pub is_declared: bool,
    /// The id of its workflow's run.
    pub workflow: Option<String>,
    /// The outside executors that have started it.
    pub executors: BTreeSet<String>,
    /// The results of those that have finished.
    pub answers: BTreeMap<String, Verdict>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PullRequest {
    pub number: u64,
    pub url: String,
    /// What the stage ran when it was opened, and what it would run.
    pub from: String,
    pub to: String,
    /// The commit, once it is merged.
    pub merged: Option<String>,
}

impl Run {
    pub fn service_id(&self) -> ServiceId {
        ServiceId::new(&self.stage, &self.service)
    }

    /// Returns the version that the run delivers, judges or rolls back.
    pub fn target_version(&self) -> Version {
        Version { name: self.version.clone(), commit: self.commit.clone() }
    }

    pub fn sequence_id(&self) -> SequenceId {
        SequenceId::new(&self.stage, &self.sequence)
    }

    /// Returns when a person requested the version, if that person may deploy to this stage.
    pub fn requested_at(&self) -> Option<Time> {
        let is_permitted = self.cause.permitted.as_ref().is_none_or(|stages| stages.contains(&self.stage));
        if is_permitted { self.cause.asked } else { None }
    }

    pub fn wait_state(&self) -> Option<WaitState> {
        self.wait.as_ref().map(|wait| wait.state)
    }

    /// Says which wait a person has bypassed, if they have.
    pub fn bypass_note(&self) -> Option<String> {
        let wait = self.wait.as_ref().filter(|wait| wait.state == WaitState::Bypassed)?;
        Some(format!("bypassed the wait for {}", list(&wait.sequences, 8)))
    }

    /// Returns the tasks that a selector may name: the last one with a result, and those that were skipped after it.
    pub fn last_tasks(&self) -> Vec<String> {
        let from = self.tasks.iter().rposition(|task| task.result.is_some()).unwrap_or(0);
        let ended = self.tasks.iter().skip(from).filter(|task| task.state != TaskState::Pending);
        ended.map(|task| task.name.clone()).collect()
    }

    /// Returns the run's message without anything that may come from a log, so that other stages and Git may see it.
    pub fn public_message(&self) -> String {
        let last = self.tasks.iter().rfind(|task| task.result.is_some());
        match (last, self.result) {
            (Some(task), Some(result)) if task.may_quote_logs() && !self.message.is_empty() => {
                let ending = match result {
                    _ if task.state == TaskState::TimedOut => "timed out",
                    Verdict::Fail => "failed",
                    Verdict::Warning => "ended with a warning",
                    Verdict::Pass => "passed",
                };
                format!("{} {ending}", task.name)
            }
            _ => self.message.clone(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.finished.is_none()
    }

    pub fn has_task(&self, kind: TaskKind) -> bool {
        self.tasks.iter().any(|task| task.kind() == kind)
    }

    pub fn unfinished_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.iter().filter(|task| task.is_unfinished())
    }

    pub fn is_rollback(&self) -> bool {
        self.has_task(TaskKind::Rollback) && !self.has_task(TaskKind::Deployment)
    }

    pub fn has_effect(&self, effect: Effect) -> bool {
        self.tasks.iter().any(|task| task.effect == Some(effect))
    }

    pub fn has_deployed(&self) -> bool {
        self.follows_deployment || self.has_effect(Effect::Live) || self.has_effect(Effect::Candidate)
    }

    /// Whether the run has rolled its version back, or dropped it as the candidate.
    pub fn has_gone_back(&self) -> bool {
        self.has_effect(Effect::RolledBack) || self.has_effect(Effect::Dropped)
    }

    pub fn running_task(&self) -> Option<&Task> {
        self.tasks.iter().find(|task| task.state == TaskState::Running)
    }

    pub fn running_index(&self) -> Option<usize> {
        self.tasks.iter().position(|task| task.state == TaskState::Running)
    }

    /// Returns the result of the last task that has one, or else that of the triggering run.
    pub fn result_so_far(&self) -> Option<Verdict> {
        self.tasks.iter().rev().find_map(|task| task.result).or(self.incoming)
    }
}

impl Task {
    pub fn kind(&self) -> TaskKind {
        TaskKind::from_name(&self.name)
    }

    pub fn is_unfinished(&self) -> bool {
        matches!(self.state, TaskState::Pending | TaskState::Running)
    }

    /// Whether the task's message may hold what a Pod, a workflow, Terraform or an executor has said.
    pub fn may_quote_logs(&self) -> bool {
        let is_worded_by_towpath = matches!(self.kind(), TaskKind::Approval | TaskKind::Evaluation)
            || matches!(self.state, TaskState::Skipped | TaskState::Aborted);
        !is_worded_by_towpath
    }

    pub fn awaits_merge(&self) -> bool {
        self.pull_request.as_ref().is_some_and(|pull| pull.merged.is_none())
    }

    /// Returns a property that is a number or a non-empty string, as text.
    pub fn property(&self, key: &str) -> Option<String> {
        match self.properties.get(key)? {
            Value::String(text) => crate::non_empty(text),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        }
    }
}
