//! Facts about all services together, made anew whenever a declaration changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::replacements::Replacements;
use super::unit::{Unit, UnitId, has_lost_its_cluster};
use towpath_config::Project;
use towpath_core::object::ObjectId;
use towpath_core::wording::{count, list};
use towpath_crds::{ClusterRecord, Role};
use towpath_kube::Record;
use towpath_plan::holds::{self, Shared};
use towpath_plan::{Prerequisite, SharedHolds};

const MASS_PRUNE: &str = "mass prune";

pub type Units = BTreeMap<UnitId, Unit>;

#[derive(Default)]
pub struct Index {
    /// By cluster UID: who declares each object. A service whose declaration is unknown counts with its inventory.
    pub claims: HashMap<String, HashMap<ObjectId, Vec<UnitId>>>,
    /// Who had each Namespace or definition yet to apply.
    pub founders: HashMap<Prerequisite, Vec<UnitId>>,
    pub failed: Vec<UnitId>,
    /// By cluster UID: what a declared autoscaler scales.
    pub autoscaled: HashMap<String, HashSet<ObjectId>>,
    /// By cluster UID: the Jobs that have succeeded and may be gone, with the hash of what was sent.
    pub spent_jobs: HashMap<String, HashMap<ObjectId, String>>,
    /// For a service, the removed ones that depended on it.
    pub removed_dependents: HashMap<String, Vec<UnitId>>,
    pub replacements: Replacements,
    /// The UIDs of the objects that have left Git, and that no other service takes over.
    pub dropped_uids: Arc<HashSet<String>>,
    /// The services from which a generated Secret has left Git.
    pub with_dropped_secrets: Vec<UnitId>,
    by_stage: HashMap<String, SharedHolds>,
    rewind: Option<Arc<Shared>>,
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
            let claims = index.claims.entry(cluster.unwrap_or(&unit.record.spec.cluster.uid).to_owned()).or_default();
            let mut claim = |object: ObjectId| claims.entry(object).or_default().push(id.clone());
            match unit.declared().filter(|declared| cluster.is_some() || declared.wanted.is_none()) {
                Some(declared) => declared.ids.iter().cloned().for_each(claim),
                None => unit
                    .inventory()
                    .iter()
                    .filter(|entry| entry.role != Role::Leftover)
                    .for_each(|entry| claim(entry.id())),
            }
            if let Some((cluster, declared)) =
                cluster.zip(unit.declared()).filter(|(_, declared)| !declared.scale_targets.is_empty())
            {
                index.autoscaled.entry(cluster.to_owned()).or_default().extend(declared.scale_targets.iter().cloned());
            }
            for job in unit.inventory().iter().filter(|entry| entry.spent) {
                index
                    .spent_jobs
                    .entry(unit.record.spec.cluster.uid.clone())
                    .or_default()
                    .insert(job.id(), job.sent.clone());
            }
            match &unit.declaration {
                Some(Err(_)) => index.failed.push(id.clone()),
                Some(Ok(declared)) if !declared.prerequisites.is_empty() => {
                    for prerequisite in &declared.prerequisites {
                        index.founders.entry(prerequisite.clone()).or_default().push(id.clone());
                    }
                }
                _ => {}
            }
            // Not by its declaration, which one whose cluster is slow or away does not have yet.
            for dependency in unit.record.spec.depends_on.iter().filter(|_| unit.placement.is_none()) {
                index.removed_dependents.entry(dependency.clone()).or_default().push(id.clone());
            }
        }
        index.find_dropped(units);
        index.find_holds(project, units, cluster_of);
        index
    }

    fn find_dropped(&mut self, units: &Units) {
        let mut uids = HashSet::new();
        for (id, unit) in units {
            let claims = self.claims.get(&unit.record.spec.cluster.uid);
            let mut has_secret = false;
            for entry in unit.dropped() {
                has_secret |= entry.is_generated_secret();
                if !claims.is_some_and(|claims| claims.contains_key(&entry.id())) {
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
        let (mut rewound, mut downgraded) = (Vec::new(), Vec::new());
        for (id, unit) in units.iter().filter(|(id, _)| id.departed.is_none()) {
            let losses = stages.entry(&id.service.stage).or_default();
            losses.earlier_mass_prune.extend(unit.record.status.mass_prune.iter().cloned());
            let from = &unit.record.spec.cluster.uid;
            losses.objects += unit.inventory().iter().filter(|entry| !entry.uid.is_empty()).count();
            if let Some(to) = cluster_of(unit).filter(|to| unit.placement.is_some() && unit.is_away_from(to)) {
                let is_move = !has_lost_its_cluster(&unit.record, &unit.cluster, to);
                losses.relocations.extend(is_move.then(|| relocation_subject(&unit.record, to)));
                losses.destination = unit.cluster.to_string();
                continue;
            }
            let is_claimed =
                |object: &ObjectId| self.claims.get(from).is_some_and(|claims| claims.contains_key(object));
            let dropped: Vec<String> =
                unit.dropped().filter(|entry| !is_claimed(&entry.id())).map(holds::subject_of).collect();
            if let Some(rewind) = unit.declared().and_then(|declared| declared.rewind.as_ref()) {
                rewound.extend(dropped.iter().cloned());
                if let Some(downgrade) = rewind.downgrade.as_ref().filter(|_| unit.has_unapplied_inputs()) {
                    rewound.push(format!("{} {downgrade}", id.service));
                    downgraded.push(&id.service);
                }
            }
            losses.dropped.extend(dropped);
        }
        let effects = [
            (!downgraded.is_empty()).then(|| format!("take {} back to an older version", list(&downgraded, 3))),
            (rewound.len() > downgraded.len())
                .then(|| format!("delete {}", count(rewound.len() - downgraded.len(), "object"))),
        ];
        let reason = format!(
            "this commit does not descend from the one last applied (a rewound branch, or another repository), and would {}",
            effects.into_iter().flatten().collect::<Vec<_>>().join(" and ")
        );
        self.rewind = Shared::new("rewind", rewound, reason).map(Arc::new);
        self.by_stage =
            stages.into_iter().map(|(stage, losses)| (stage.to_owned(), stage_holds(project, stage, losses))).collect();
    }

    pub fn holds(&self, id: &UnitId, unit: &Unit) -> SharedHolds {
        let of_stage =
            self.by_stage.get(&id.service.stage).filter(|_| id.departed.is_none()).cloned().unwrap_or_default();
        let is_rewound = unit.declared().is_some_and(|declared| declared.rewind.is_some());
        SharedHolds { rewind: self.rewind.clone().filter(|_| is_rewound), ..of_stage }
    }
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
        shared.stray_stage = Shared::new("stray stage", dropped, reason).map(Arc::new);
    } else if let Some(stray) =
        project.stray_stages.first().filter(|_| project.stage(stage).is_some_and(|stage| !stage.has_folder))
    {
        let reason = format!(
            "stage {stage} has no folder while stages/{stray} is no stage's, which looks like a typo; emptying it deletes {}",
            count(dropped.len(), "object")
        );
        shared.stray_stage = Shared::new("stray stage", dropped, reason).map(Arc::new);
    } else if project.stage(stage).is_some() && holds::is_mass_prune(dropped.len(), objects, was_mass_prune) {
        let reason = format!("this would delete {} of the {objects} objects of stage {stage}", dropped.len());
        shared.mass_prune = Shared::new(MASS_PRUNE, dropped, reason).map(Arc::new);
    }
    let reason = format!(
        "stage {stage} now points at {destination}, which is not where it runs; it would be deployed there and removed from the old one"
    );
    shared.relocation = Shared::new("relocation", relocations, reason).map(Arc::new);
    shared
}
