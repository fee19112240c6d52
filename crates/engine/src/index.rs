//! Facts about all services together: who declares each object, and which holds span several services.
//!
//! The scheduler builds the index anew whenever a declaration changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::replacements::Replacements;
use super::unit::{Unit, UnitId, has_lost_its_cluster};
use towpath_config::Project;
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::wording::{count, list};
use towpath_crds::{ClusterRecord, Role};
use towpath_kube::Record;
use towpath_plan::holds::{self, SharedHold};
use towpath_plan::{Prerequisite, SharedHolds};

// These causes are hashed into the ids of holds, so their text must never change.
const MASS_PRUNE: &str = "mass prune";
const STRAY_STAGE: &str = "stray stage";
const REWIND: &str = "rewind";
const RELOCATION: &str = "relocation";

pub type Units = BTreeMap<UnitId, Unit>;

#[derive(Default)]
pub struct Index {
    /// The units that declare each object, by cluster UID. A unit whose declaration is unknown counts with its inventory.
    pub declarers: HashMap<String, HashMap<ObjectId, Vec<UnitId>>>,
    /// The units that had yet to apply each Namespace or custom resource definition when the index was built.
    pub providers: HashMap<Prerequisite, Vec<UnitId>>,
    /// The units that could not be declared, for example because they do not render.
    pub failed: Vec<UnitId>,
    /// The objects that a declared autoscaler scales, by cluster UID.
    pub autoscaled: HashMap<String, HashSet<ObjectId>>,
    /// The Jobs that have succeeded and may be gone, each with the hash of what was applied, by cluster UID.
    pub spent_jobs: HashMap<String, HashMap<ObjectId, String>>,
    /// For each service, the removed services that depended on it.
    pub removed_dependents: HashMap<String, Vec<UnitId>>,
    pub replacements: Replacements,
    /// The UIDs of the objects that have left Git, and that no other service takes over.
    pub dropped_uids: Arc<HashSet<String>>,
    /// The services from which a generated Secret has left Git.
    pub with_dropped_secrets: Vec<UnitId>,
    by_stage: HashMap<String, SharedHolds>,
    rewind: Option<Arc<SharedHold>>,
}

/// What a stage stands to lose.
#[derive(Default)]
struct Losses {
    objects: usize,
    earlier_mass_prune: HashSet<String>,
    dropped: Vec<String>,
    relocations: Vec<String>,
    destination: String,
}

/// Names one service's move to the cluster with the UID `to`. The text is hashed into a hold's id.
pub fn relocation_subject(record: &Record, to: &str) -> String {
    let ClusterRecord { uid, moves, .. } = &record.spec.cluster;
    format!("{} from {uid} to {to} after {moves} moves", record.spec.id())
}

impl Index {
    /// `cluster_of` gives the UID of the cluster that a unit is meant for, if that has been reached.
    pub fn new<'a>(project: &Project, units: &'a Units, cluster_of: impl Fn(&'a Unit) -> Option<&'a str>) -> Self {
        let mut index = Self { replacements: Replacements::new(units), ..Self::default() };
        for (id, unit) in units {
            let cluster = cluster_of(unit).filter(|cluster| !unit.is_away_from(cluster));
            index.add_declared_objects(id, unit, cluster);
            index.add_unit(id, unit, cluster);
        }
        index.find_dropped(units);
        index.find_holds(project, units, cluster_of);
        index
    }

    /// `cluster` is `None` if the unit's cluster has not been reached, or if its objects are still on another one.
    fn add_declared_objects(&mut self, id: &UnitId, unit: &Unit, cluster: Option<&str>) {
        let declarers = self.declarers.entry(cluster.unwrap_or(&unit.record.spec.cluster.uid).to_owned()).or_default();
        match unit.declared() {
            Some(declared) if cluster.is_some() || declared.wanted.is_none() => {
                for object in declared.ids.iter() {
                    declarers.entry(object.clone()).or_default().push(id.clone());
                }
            }
            _ => {
                for entry in unit.inventory().iter().filter(|entry| entry.role != Role::Leftover) {
                    declarers.entry(entry.id()).or_default().push(id.clone());
                }
            }
        }
    }

    fn add_unit(&mut self, id: &UnitId, unit: &Unit, cluster: Option<&str>) {
        if let Some(cluster) = cluster
            && let Some(declared) = unit.declared()
            && !declared.scale_targets.is_empty()
        {
            self.autoscaled.entry(cluster.to_owned()).or_default().extend(declared.scale_targets.iter().cloned());
        }
        for job in unit.inventory().iter().filter(|entry| entry.spent) {
            let jobs = self.spent_jobs.entry(unit.record.spec.cluster.uid.clone()).or_default();
            jobs.insert(job.id(), job.sent.clone());
        }
        match &unit.declaration {
            Some(Err(_)) => self.failed.push(id.clone()),
            Some(Ok(declared)) => {
                for prerequisite in &declared.prerequisites {
                    self.providers.entry(prerequisite.clone()).or_default().push(id.clone());
                }
            }
            None => {}
        }
        // This goes by the placement, because a unit whose cluster is slow or away has no declaration yet.
        if unit.placement.is_none() {
            for dependency in &unit.record.spec.depends_on {
                self.removed_dependents.entry(dependency.clone()).or_default().push(id.clone());
            }
        }
    }

    fn find_dropped(&mut self, units: &Units) {
        let mut uids = HashSet::new();
        for (id, unit) in units {
            let declarers = self.declarers.get(&unit.record.spec.cluster.uid);
            let mut has_secret = false;
            for entry in unit.dropped() {
                has_secret |= entry.is_generated_secret();
                if !declarers.is_some_and(|declarers| declarers.contains_key(&entry.id())) {
                    uids.insert(entry.uid.clone());
                }
            }
            if has_secret {
                self.with_dropped_secrets.push(id.clone());
            }
        }
        self.dropped_uids = Arc::new(uids);
    }

    fn find_holds<'a>(
        &mut self,
        project: &Project,
        units: &'a Units,
        cluster_of: impl Fn(&'a Unit) -> Option<&'a str>,
    ) {
        let mut stages: BTreeMap<&str, Losses> = BTreeMap::new();
        let mut rewound = Vec::new();
        let mut downgraded = Vec::new();
        for (id, unit) in units.iter().filter(|(id, _)| id.departed.is_none()) {
            let losses = stages.entry(&id.service.stage).or_default();
            losses.earlier_mass_prune.extend(unit.record.status.mass_prune.iter().cloned());
            let from = &unit.record.spec.cluster.uid;
            losses.objects += unit.inventory().iter().filter(|entry| !entry.uid.is_empty()).count();
            if let Some(to) = cluster_of(unit).filter(|to| unit.placement.is_some() && unit.is_away_from(to)) {
                if !has_lost_its_cluster(&unit.record, &unit.cluster, to) {
                    losses.relocations.push(relocation_subject(&unit.record, to));
                }
                losses.destination = unit.cluster.to_string();
                continue;
            }
            let is_declared_elsewhere =
                |object: &ObjectId| self.declarers.get(from).is_some_and(|declarers| declarers.contains_key(object));
            let dropped: Vec<String> =
                unit.dropped().filter(|entry| !is_declared_elsewhere(&entry.id())).map(holds::subject_of).collect();
            if let Some(rewind) = unit.declared().and_then(|declared| declared.rewind.as_ref()) {
                rewound.extend(dropped.iter().cloned());
                if let Some(downgrade) = &rewind.downgrade
                    && unit.has_unapplied_inputs()
                {
                    rewound.push(format!("{} {downgrade}", id.service));
                    downgraded.push(&id.service);
                }
            }
            losses.dropped.extend(dropped);
        }
        self.rewind = rewind_hold(rewound, &downgraded).map(Arc::new);
        self.by_stage =
            stages.into_iter().map(|(stage, losses)| (stage.to_owned(), stage_holds(project, stage, losses))).collect();
    }

    /// Returns the holds that span several services and concern this unit.
    pub fn holds(&self, id: &UnitId, unit: &Unit) -> SharedHolds {
        let of_stage = match self.by_stage.get(&id.service.stage) {
            Some(holds) if id.departed.is_none() => holds.clone(),
            _ => SharedHolds::default(),
        };
        let is_rewound = unit.declared().is_some_and(|declared| declared.rewind.is_some());
        let rewind = if is_rewound { self.rewind.clone() } else { None };
        SharedHolds { rewind, ..of_stage }
    }
}

/// `subjects` has one entry for each object that would be deleted, and one for each service in `downgraded`.
fn rewind_hold(subjects: Vec<String>, downgraded: &[&ServiceId]) -> Option<SharedHold> {
    let mut effects = Vec::new();
    if !downgraded.is_empty() {
        effects.push(format!("take {} back to an older version", list(downgraded, 3)));
    }
    if subjects.len() > downgraded.len() {
        effects.push(format!("delete {}", count(subjects.len() - downgraded.len(), "object")));
    }
    let reason = format!(
        "this commit does not descend from the one last applied (a rewound branch, or another repository), and would {}",
        effects.join(" and ")
    );
    SharedHold::new(REWIND, subjects, reason)
}

fn stage_holds(project: &Project, stage: &str, losses: Losses) -> SharedHolds {
    let Losses { objects, earlier_mass_prune, dropped, relocations, destination } = losses;
    let was_mass_prune = dropped.iter().any(|subject| earlier_mass_prune.contains(&holds::step(MASS_PRUNE, subject)));
    let mut shared = SharedHolds::default();
    if project.stray_stages.contains(stage) {
        let reason = format!(
            "stage {stage} is gone from the shipyard but its folder remains, which looks like a typo; removing it deletes {}",
            count(dropped.len(), "object")
        );
        shared.stray_stage = SharedHold::new(STRAY_STAGE, dropped, reason).map(Arc::new);
    } else if let Some(stray) = project.stray_stages.first()
        && project.stage(stage).is_some_and(|stage| !stage.has_folder)
    {
        let reason = format!(
            "stage {stage} has no folder while stages/{stray} is no stage's, which looks like a typo; emptying it deletes {}",
            count(dropped.len(), "object")
        );
        shared.stray_stage = SharedHold::new(STRAY_STAGE, dropped, reason).map(Arc::new);
    } else if project.stage(stage).is_some() && holds::is_mass_prune(dropped.len(), objects, was_mass_prune) {
        let reason = format!("this would delete {} of the {objects} objects of stage {stage}", dropped.len());
        shared.mass_prune = SharedHold::new(MASS_PRUNE, dropped, reason).map(Arc::new);
    }
    let reason = format!(
        "stage {stage} now points at {destination}, which is not where it runs; it would be deployed there and removed from the old one"
    );
    shared.relocation = SharedHold::new(RELOCATION, relocations, reason).map(Arc::new);
    shared
}
