//! The events that the engine reports. The command line prints them, and the server logs them.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::{HealthState, Hold, SyncState};
use towpath_core::digest::Digest;
use towpath_core::object::{ObjectId, ServiceId};

/// What a change does to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Create,
    Update,
    /// Take the object over from another tool.
    Adopt,
    /// Take the object over from another service.
    Move,
    Recreate,
    Delete,
    /// Stop managing it, and leave it in place.
    Release,
    /// Start it as a hook.
    Run,
}

impl Verb {
    pub fn done(self) -> &'static str {
        match self {
            Self::Create => "created",
            Self::Update => "updated",
            Self::Adopt => "adopted",
            Self::Move => "moved",
            Self::Recreate => "recreated",
            Self::Delete => "deleted",
            Self::Release => "released",
            Self::Run => "started",
        }
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug)]
pub enum Event {
    Changed {
        service: ServiceId,
        verb: Verb,
        object: ObjectId,
        is_repair: bool,
    },
    /// A service's state differs from what was last recorded, or is not well at the start of a run.
    State {
        service: ServiceId,
        sync: SyncState,
        health: HealthState,
        message: String,
    },
    /// A hold that the service's record did not have before.
    Held {
        service: ServiceId,
        hold: Hold,
    },
    /// This follows each reconciliation of a service that is placed.
    Stepped(Box<ServiceProgress>),
    Progress {
        done: usize,
        total: usize,
    },
}

/// How far a service is with the pin that the engine last saw.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceProgress {
    pub service: ServiceId,
    pub version: String,
    pub commit: Option<String>,
    /// This is the candidate's name, and whether the live Services lead to it.
    pub candidate: Option<(String, bool)>,
    pub progress: Progress,
    /// This is the hash of the files that the engine worked from, if they could be read.
    pub inputs: Option<Digest>,
    /// These three are as `status` shows them.
    pub sync: SyncState,
    pub health: HealthState,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// It is applied and healthy. While a candidate is on trial, only the candidate has to be.
    Ready,
    Waiting(String),
    /// Waiting will not help.
    Failed(String),
}

pub type Listener = Arc<dyn Fn(Event) + Send + Sync>;
