//! Turns a snapshot into a typed, validated project. It reads nothing but the snapshot.
//!
//! A problem reaches no further than it must: a bad shipyard stops the project, a bad `stage.yaml` its stage, and
//! anything else one service in one stage.

mod chart;
mod dependencies;
mod inputs;
mod kustomization;
mod load;
mod names;
mod placement;
mod settings;
mod shipyard;
mod unread;
mod version;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use chart::{Chart, RemoteChart};
pub use inputs::{Inputs, Patch, Source, SourceFile};
pub use kustomization::Kustomization;
pub use load::{load, load_for_checking};
pub use names::to_label;
pub use placement::Placement;
pub use settings::{HealthRule, ProjectFile, ServiceFile, StageFile, StagedServiceFile};
pub use shipyard::Shipyard;
pub use unread::unread_files;
pub use version::Version;

use crate::git::Snapshot;
use crate::object::ServiceId;
use crate::problem::Problem;

pub struct Project {
    pub name: String,
    pub snapshot: Snapshot,
    pub health_rules: Arc<[HealthRule]>,
    /// In the shipyard's order.
    pub stages: Vec<Stage>,
    /// Folders under `stages/` that the shipyard does not name.
    pub stray_stages: BTreeSet<String>,
    /// The services at the head.
    pub services: BTreeSet<String>,
    /// What should run where, each stage's own objects included.
    pub placements: BTreeMap<ServiceId, Arc<Placement>>,
    pub warnings: Vec<Problem>,
}

pub struct Stage {
    project: String,
    pub name: String,
    pub namespace: String,
    pub cluster: ClusterRef,
    pub has_folder: bool,
    /// If there are any, nothing is known about the stage, and all of it stays as it is.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ClusterRef {
    /// The one that Towpath itself uses.
    #[default]
    Home,
    Secret(String),
}

impl ClusterRef {
    pub fn of_secret(secret: Option<&str>) -> Self {
        secret.map_or(Self::Home, |name| Self::Secret(name.to_owned()))
    }

    pub fn secret(&self) -> Option<&str> {
        if let Self::Secret(name) = self { Some(name) } else { None }
    }
}

impl std::fmt::Display for ClusterRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Home => f.write_str("Towpath's own cluster"),
            Self::Secret(name) => write!(f, "cluster {name}"),
        }
    }
}

impl Project {
    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.stages.iter().find(|stage| stage.name == name)
    }

    /// Whether the two would be reconciled alike.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let outline = |project: &Self| {
            let stages: Vec<_> =
                project.stages.iter().map(|stage| (stage.name.clone(), stage.cluster.clone())).collect();
            (
                project.name.clone(),
                project.snapshot.head.clone(),
                project.health_rules.clone(),
                stages,
                project.stray_stages.clone(),
            )
        };
        outline(self) == outline(other)
            && self.services == other.services
            && self.placements.keys().eq(other.placements.keys())
            && self.placements.values().zip(other.placements.values()).all(|(one, other)| one.is_same_as(other))
    }

    /// For sorting in the shipyard's order, with stages that it lacks last.
    pub fn stage_rank(&self, name: &str) -> usize {
        self.stages.iter().position(|stage| stage.name == name).unwrap_or(usize::MAX)
    }

    /// What `service` would be in `stage` if it followed the head; `None` if its `stages` keep it out of there.
    pub fn at_head(&self, stage: &Stage, service: &str) -> Option<Placement> {
        placement::at_head(&self.snapshot, stage, service)
    }
}
