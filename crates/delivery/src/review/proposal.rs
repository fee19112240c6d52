//! A change beside its base: the project before and after the merge, and where the two differ.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::{Base, Review, Unreached};
use towpath_config::{self as config, Project, Version};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Location, Problem, Result};
use towpath_git::{CONFIG_FOLDER, Edits, Merge, Snapshot, is_within};
use towpath_kube::Scope;

/// The names, less their endings, of the files that no render reads and delivery does.
const RULES: [&str; 6] = ["shipyard", "project", "stage", "slo", "sli", "remediation"];

pub struct Proposal {
    pub project: String,
    pub head: Option<String>,
    pub base: Option<Base>,
    pub sides: Result<Sides, Obstacle>,
}

pub enum Obstacle {
    Conflicts(Vec<String>),
    Invalid(Vec<Problem>),
}

pub struct Sides {
    /// With no stage if the base does not load.
    pub base: Arc<Project>,
    pub merged: Arc<Project>,
    pub paths: Vec<String>,
    /// The services that the merge adds, changes, moves or removes.
    pub touched: BTreeSet<ServiceId>,
    /// Those whose own files it changes.
    pub edited: BTreeSet<String>,
}

impl Proposal {
    /// `loaded` is the project of `base`, if that loads. This blocks.
    pub fn new(name: &str, base: &Snapshot, loaded: Option<Arc<Project>>, head: &Snapshot) -> Result<Self> {
        let commit_of = |snapshot: &Snapshot| snapshot.head_id().map(str::to_owned);
        let sides = match base.merge(head)? {
            Merge::Conflicts(paths) => Err(Obstacle::Conflicts(paths)),
            Merge::Clean { snapshot, paths } => match (config::load(snapshot), &loaded) {
                (Ok(merged), Some(base)) if merged.name != base.name => Err(Obstacle::Invalid(renamed(base, &merged))),
                (Ok(merged), base) => Ok(Sides::new(base.clone(), Arc::new(merged), paths)),
                (Err(problems), _) => Err(Obstacle::Invalid(problems)),
            },
        };
        let project =
            loaded.as_ref().or(sides.as_ref().ok().map(|sides| &sides.merged)).map(|project| project.name.clone());
        let base = Base { name: name.to_owned(), commit: commit_of(base).unwrap_or_default() };
        Ok(Self { project: project.unwrap_or_default(), head: commit_of(head), base: Some(base), sides })
    }

    /// For edits that are in no commit yet. This blocks.
    pub fn of_edits(base: Arc<Project>, edits: &Edits) -> Result<Self> {
        let paths = edits.iter().map(|(path, _)| path.to_owned()).collect();
        let sides = config::load(base.snapshot.edited(edits)?).map_err(Obstacle::Invalid);
        let sides = sides.map(|merged| Sides::new(Some(base.clone()), Arc::new(merged), paths));
        Ok(Self { project: base.name.clone(), head: None, base: None, sides })
    }

    /// As if nothing had been there before.
    pub fn from_nothing(project: Arc<Project>) -> Self {
        let head = project.snapshot.head_id().map(str::to_owned);
        Self { project: project.name.clone(), head, base: None, sides: Ok(Sides::new(None, project, Vec::new())) }
    }

    /// Equal for two proposals whose services would be planned alike, however far the base has moved between them.
    pub fn key(&self) -> Option<Digest> {
        let (sides, mut hasher) = (self.sides.as_ref().ok()?, Hasher::default());
        hasher.part(self.head.as_ref()?);
        sides.paths.iter().for_each(|path| _ = hasher.part(path));
        for project in [&sides.base, &sides.merged] {
            project.stages.iter().for_each(|stage| _ = hasher.part(&stage.name).part(stage.cluster.to_string()));
            let placements = project.placements.values();
            for placement in
                placements.filter(|found| sides.touched.contains(&found.id) || sides.edited.contains(&found.id.service))
            {
                hasher.part(placement.id.to_string()).part(&placement.version.name).part(placement.digest()?);
            }
        }
        Some(hasher.finish())
    }
}

fn renamed(base: &Project, merged: &Project) -> Vec<Problem> {
    let problem =
        Problem::new(format!("this renames the project from {} to {}, which a server refuses", base.name, merged.name));
    problem.at(Location::file(CONFIG_FOLDER)).hint(format!("set `name: {}` in project.yaml", base.name)).into()
}

impl Sides {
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

    /// Fills in what takes no render.
    pub(super) fn describe(&self, review: &mut Review, scope: &Scope) {
        let only_in = |one: &Project, other: &Project| {
            let names = one.stages.iter().map(|stage| stage.name.clone());
            names
                .filter(|name| other.stage(name).is_none() && scope.stage.as_ref().is_none_or(|stage| stage == name))
                .collect()
        };
        (review.stages_added, review.stages_removed) =
            (only_in(&self.merged, &self.base), only_in(&self.base, &self.merged));
        let is_rule = |path: &&String| {
            let stem =
                path.rsplit('/').next().and_then(|name| name.strip_suffix(".yaml").or(name.strip_suffix(".yml")));
            let is_source = path.split('/').any(|name| config::SOURCE_FOLDERS.contains(&name));
            is_within(path, CONFIG_FOLDER) && !is_source && stem.is_some_and(|stem| RULES.contains(&stem))
        };
        review.rules = self.paths.iter().filter(is_rule).cloned().collect();

        for service in self.edited.iter().filter(|name| scope.service.as_ref().is_none_or(|service| service == *name)) {
            let placed = self
                .merged
                .stages
                .iter()
                .filter_map(|stage| self.merged.placements.get(&ServiceId::new(&stage.name, service)));
            let pins: Vec<_> =
                placed.map(|placement| (placement.id.stage.clone(), placement.version.name.clone())).collect();
            if pins.iter().all(|(_, version)| version != Version::HEAD) {
                review.unreached.push(Unreached { service: service.clone(), pins });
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
