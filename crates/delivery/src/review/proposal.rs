//! Merges a change into its base in memory, and finds the services that differ before and after.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{Base, Review, UndeliveredEdit};
use towpath_config::{self as config, Project, Version};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::{CONFIG_FOLDER, Edits, Merge, Snapshot, is_within};
use towpath_kube::Scope;

/// The stems of the files that configure delivery, and that no render reads.
const DELIVERY_RULE_FILES: [&str; 6] = ["shipyard", "project", "stage", "slo", "sli", "remediation"];

pub struct Proposal {
    pub project: String,
    pub head: Option<String>,
    pub base: Option<Base>,
    pub sides: Result<MergeSides, MergeFailure>,
}

pub enum MergeFailure {
    Conflicts(Vec<String>),
    Invalid(Vec<Problem>),
}

pub struct MergeSides {
    /// The project before the merge. It has no stages if the base does not load.
    pub base: Arc<Project>,
    pub merged: Arc<Project>,
    pub paths: Vec<String>,
    /// The services that the merge adds, changes, moves or removes.
    pub touched: BTreeSet<ServiceId>,
    /// The services whose own files the merge changes.
    pub edited: BTreeSet<String>,
}

impl Proposal {
    /// Merges `head` into `base`, whose branch is `name`. `loaded` is the project of `base`, if that loads. This
    /// blocks.
    pub fn new(name: &str, base: &Snapshot, loaded: Option<Arc<Project>>, head: &Snapshot) -> Result<Self> {
        let commit_of = |snapshot: &Snapshot| snapshot.head_id().map(str::to_owned);
        let sides = match base.merge(head)? {
            Merge::Conflicts(paths) => Err(MergeFailure::Conflicts(paths)),
            Merge::Clean { snapshot, paths } => match (config::load(snapshot), &loaded) {
                (Ok(merged), Some(base)) if merged.name != base.name => {
                    Err(MergeFailure::Invalid(renamed(base, &merged)))
                }
                (Ok(merged), base) => Ok(MergeSides::new(base.clone(), Arc::new(merged), paths)),
                (Err(problems), _) => Err(MergeFailure::Invalid(problems)),
            },
        };
        let project =
            loaded.as_ref().or(sides.as_ref().ok().map(|sides| &sides.merged)).map(|project| project.name.clone());
        let base = Base { name: name.to_owned(), commit: commit_of(base).unwrap_or_default() };
        Ok(Self { project: project.unwrap_or_default(), head: commit_of(head), base: Some(base), sides })
    }

    /// Proposes edits that are in no commit yet. This blocks.
    pub fn of_edits(base: Arc<Project>, edits: &Edits) -> Result<Self> {
        let paths = edits.iter().map(|(path, _)| path.to_owned()).collect();
        let sides = config::load(base.snapshot.edited(edits)?).map_err(MergeFailure::Invalid);
        let sides = sides.map(|merged| MergeSides::new(Some(base.clone()), Arc::new(merged), paths));
        Ok(Self { project: base.name.clone(), head: None, base: None, sides })
    }

    /// Proposes a whole project, as if nothing had been there before.
    pub fn from_nothing(project: Arc<Project>) -> Self {
        let head = project.snapshot.head_id().map(str::to_owned);
        Self { project: project.name.clone(), head, base: None, sides: Ok(MergeSides::new(None, project, Vec::new())) }
    }

    /// Returns a hash that is equal for two proposals whose services would be planned alike, however far the base has
    /// moved between them.
    pub fn key(&self) -> Option<Digest> {
        let sides = self.sides.as_ref().ok()?;
        let mut hasher = Hasher::default();
        hasher.part(self.head.as_ref()?);
        for path in &sides.paths {
            hasher.part(path);
        }
        for project in [&sides.base, &sides.merged] {
            for stage in &project.stages {
                hasher.part(&stage.name).part(stage.cluster.to_string());
            }
            for placement in project.placements.values() {
                if sides.touched.contains(&placement.id) || sides.edited.contains(&placement.id.service) {
                    hasher.part(placement.id.to_string()).part(&placement.version.name).part(placement.digest()?);
                }
            }
        }
        Some(hasher.finish())
    }
}

fn is_delivery_rule(path: &str) -> bool {
    let file_name = path.rsplit('/').next().unwrap_or(path);
    let stem = file_name.strip_suffix(".yaml").or(file_name.strip_suffix(".yml"));
    let is_source = path.split('/').any(|name| config::SOURCE_FOLDERS.contains(&name));
    is_within(path, CONFIG_FOLDER) && !is_source && stem.is_some_and(|stem| DELIVERY_RULE_FILES.contains(&stem))
}

fn renamed(base: &Project, merged: &Project) -> Vec<Problem> {
    let problem =
        Problem::new(format!("this renames the project from {} to {}, which a server refuses", base.name, merged.name));
    problem.at(Location::file(CONFIG_FOLDER)).hint(format!("set `name: {}` in project.yaml", base.name)).into()
}

impl MergeSides {
    fn new(base: Option<Arc<Project>>, merged: Arc<Project>, paths: Vec<String>) -> Self {
        let base = base.unwrap_or_else(|| Arc::new(merged.emptied()));
        let differs = |id: &&ServiceId| match (base.placements.get(id), merged.placements.get(id)) {
            (Some(before), Some(after)) => {
                !before.is_same_as(after) || base.cluster_of(before) != merged.cluster_of(after)
            }
            _ => true,
        };
        let touched = base.placements.keys().chain(merged.placements.keys()).filter(differs).cloned().collect();
        let mut edited = merged.services_with(&paths);
        edited.retain(|service| merged.has_source_among(service, &paths));
        Self { base, merged, paths, touched, edited }
    }

    pub fn is_stage_removed(&self, stage: &str) -> bool {
        !stage.is_empty() && self.merged.stage(stage).is_none()
    }

    /// Fills in the parts of the review that need no render.
    pub(super) fn describe(&self, review: &mut Review, scope: &Scope) {
        let only_in = |one: &Project, other: &Project| {
            let names = one.stages.iter().map(|stage| stage.name.clone());
            names
                .filter(|name| other.stage(name).is_none() && scope.stage.as_ref().is_none_or(|stage| stage == name))
                .collect()
        };
        review.stages_added = only_in(&self.merged, &self.base);
        review.stages_removed = only_in(&self.base, &self.merged);
        review.rules = self.paths.iter().filter(|path| is_delivery_rule(path)).cloned().collect();

        for service in self.edited.iter().filter(|name| scope.service.as_ref().is_none_or(|service| service == *name)) {
            let placed = self
                .merged
                .stages
                .iter()
                .filter_map(|stage| self.merged.placements.get(&ServiceId::new(&stage.name, service)));
            let pins: Vec<_> =
                placed.map(|placement| (placement.id.stage.clone(), placement.version.name.clone())).collect();
            if pins.iter().all(|(_, version)| version != Version::HEAD) {
                review.unreached.push(UndeliveredEdit { service: service.clone(), pins });
            }
        }
        let known: HashSet<&String> = self.base.warnings.iter().map(|warning| &warning.message).collect();
        review.problems =
            self.merged.warnings.iter().filter(|warning| !known.contains(&warning.message)).cloned().collect();
        if review.base.is_some() && self.base.stages.is_empty() {
            review.problems.push(Problem::warning("the base has no project that loads, so everything counts as new"));
        }
    }
}
