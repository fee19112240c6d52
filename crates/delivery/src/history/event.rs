//! One thing that happened in a project, for the stream of events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Run, Time};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Event {
    /// Counts up within the project.
    pub number: i64,
    pub time: Time,
    /// One of `action`, `run.created`, `run.joined`, `run.paused`, `run.resumed`, `run.frozen`, `run.finished`,
    /// `task.started`, `task.finished`, `approval.waiting`, `pin.moved`, `tag.moved`, `tag.deleted`,
    /// `version.published`, `shipyard.updated`, `pull-request.waiting`, `gate.failed`, `rollback.finished`,
    /// `hold.waiting`, `hold.confirmed`, `sync.suspended`, `sync.resumed`, `shipyard.proposed`, `drift.repaired`,
    /// `run.bypassed` and `rollback.waiting`. More may follow.
    #[serde(rename = "type")]
    pub kind: String,
    pub stage: Option<String>,
    pub service: Option<String>,
    pub version: Option<String>,
    pub run: Option<String>,
    pub context: Option<String>,
    /// Who asked, for the type `action`.
    pub actor: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy)]
pub enum EventKind {
    Action,
    RunCreated,
    RunJoined,
    RunPaused,
    RunResumed,
    RunFrozen,
    RunBypassed,
    RunFinished,
    TaskStarted,
    TaskFinished,
    ApprovalWaiting,
    PinMoved,
    TagMoved,
    TagDeleted,
    VersionPublished,
    ShipyardUpdated,
    PullRequestWaiting,
    GateFailed,
    RollbackWaiting,
    RollbackFinished,
    HoldWaiting,
    HoldConfirmed,
    Suspended,
    Resumed,
    ShipyardProposed,
    DriftRepaired,
}

impl EventKind {
    fn name(self) -> &'static str {
        match self {
            Self::Action => "action",
            Self::RunCreated => "run.created",
            Self::RunJoined => "run.joined",
            Self::RunPaused => "run.paused",
            Self::RunResumed => "run.resumed",
            Self::RunFrozen => "run.frozen",
            Self::RunBypassed => "run.bypassed",
            Self::RunFinished => "run.finished",
            Self::TaskStarted => "task.started",
            Self::TaskFinished => "task.finished",
            Self::ApprovalWaiting => "approval.waiting",
            Self::PinMoved => "pin.moved",
            Self::TagMoved => "tag.moved",
            Self::TagDeleted => "tag.deleted",
            Self::VersionPublished => "version.published",
            Self::ShipyardUpdated => "shipyard.updated",
            Self::PullRequestWaiting => "pull-request.waiting",
            Self::GateFailed => "gate.failed",
            Self::RollbackWaiting => "rollback.waiting",
            Self::RollbackFinished => "rollback.finished",
            Self::HoldWaiting => "hold.waiting",
            Self::HoldConfirmed => "hold.confirmed",
            Self::Suspended => "sync.suspended",
            Self::Resumed => "sync.resumed",
            Self::ShipyardProposed => "shipyard.proposed",
            Self::DriftRepaired => "drift.repaired",
        }
    }
}

impl Event {
    pub fn new(kind: EventKind, message: String) -> Self {
        Self { kind: kind.name().to_owned(), message, ..Self::default() }
    }

    pub fn is_any(&self, kinds: &[EventKind]) -> bool {
        kinds.iter().any(|kind| kind.name() == self.kind)
    }

    pub fn of_version(self, service: &str, version: &str) -> Self {
        Self { service: Some(service.to_owned()), version: Some(version.to_owned()), ..self }
    }

    pub fn of_run(self, run: &Run) -> Self {
        let stage = Some(run.stage.clone());
        let context = Some(run.context.clone());
        Self { stage, context, run: Some(run.id.clone()), ..self.of_version(&run.service, &run.version) }
    }
}
