//! Keeps a removed service's objects until the services that came with its removal have been applied.
//!
//! A rename looks like one service removed and another added. If the cluster refuses the new one, deleting the old one
//! would turn that failure into an outage.

use std::collections::{BTreeMap, HashMap};

use super::index::Units;
use super::unit::{Unit, UnitId};
use crate::sync::Outcome;
use towpath_config::Project;
use towpath_core::object::ServiceId;
use towpath_core::wording::list;
use towpath_crds::SyncState;
use towpath_plan::{Replacement, ServicePlan, holds};

/// In a record's `replaces`, this stands for every removed service of its stage.
const ANY: &str = "*";
/// Beyond this, each new service would list so many that records grow with the square of the change.
const MAX_NAMED: usize = 50;

fn is_being_removed(id: &UnitId, unit: &Unit) -> bool {
    unit.placement.is_none()
        && id.departed.is_none()
        && !id.service.is_stage()
        && !id.service.is_claim()
        && unit.inventory().iter().any(|entry| !entry.uid.is_empty())
        && !unit.record.status.has_only_kept_secrets()
}

/// Notes in the record of each service in `added` which services are being removed at this moment: those of its stage,
/// and its namesakes in stages that are gone.
pub fn note(project: &Project, units: &mut Units, added: &[UnitId]) {
    let mut by_stage: BTreeMap<String, Vec<String>> = BTreeMap::new();
    let mut in_removed_stages: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (id, _) in units.iter().filter(|(id, unit)| is_being_removed(id, unit)) {
        let ServiceId { stage, service } = id.service.clone();
        if project.stage(&stage).is_some() {
            by_stage.entry(stage).or_default().push(id.service.to_string());
        } else {
            in_removed_stages.entry(service).or_default().push(id.service.to_string());
        }
    }
    for id in added.iter().filter(|id| !id.service.is_stage() && !id.service.is_claim()) {
        let mut replaces = match by_stage.get(&id.service.stage) {
            Some(removed) if removed.len() > MAX_NAMED => vec![ANY.to_owned()],
            removed => removed.cloned().unwrap_or_default(),
        };
        replaces.extend(in_removed_stages.get(&id.service.service).into_iter().flatten().cloned());
        if let Some(unit) = units.get_mut(id) {
            unit.record.status.replaces = replaces;
        }
    }
}

/// The new services, by the removed service that each may replace.
#[derive(Default)]
pub struct Replacements(HashMap<ServiceId, Vec<UnitId>>);

impl Replacements {
    pub fn new(units: &Units) -> Self {
        let mut by_removed: HashMap<ServiceId, Vec<UnitId>> = HashMap::new();
        for (id, unit) in units.iter().filter(|(_, unit)| unit.placement.is_some()) {
            for name in &unit.record.status.replaces {
                let (stage, service) = name.split_once('/').unwrap_or((&id.service.stage, ANY));
                by_removed.entry(ServiceId::new(stage, service)).or_default().push(id.clone());
            }
        }
        Self(by_removed)
    }

    /// What the removal of `unit` has to wait for. `is_passive` tells the services that will be left as they are.
    pub fn awaited_by(
        &self,
        id: &UnitId,
        unit: &Unit,
        units: &Units,
        is_passive: &dyn Fn(&ServiceId) -> bool,
    ) -> Option<Replacement> {
        if !is_being_removed(id, unit) {
            return None;
        }
        let keys = [id.service.clone(), ServiceId::new(&id.service.stage, ANY)];
        let added = keys.iter().filter_map(|key| self.0.get(key)).flatten();
        let mut unapplied = Vec::new();
        // The last one is stepped last, so waiting for that one saves looking again after each of the others.
        for (new_id, new) in added.rev().filter_map(|id| units.get_key_value(id)) {
            if !new.record.status.inputs.is_empty() || is_expected_to_apply(new) {
                continue;
            }
            let was_suspended = new.record.status.sync == SyncState::Suspended && new.plan.is_none();
            let is_untried = was_suspended || matches!(new.outcome, None | Some(Outcome::Replan));
            if is_untried && !is_passive(&new_id.service) {
                return Some(Replacement::Untried(new_id.service.clone()));
            }
            unapplied.push(&new_id.service);
        }
        if unapplied.is_empty() {
            return None;
        }
        unapplied.reverse();
        let reason = format!(
            "{old} was removed when {new} was added, which may be a rename; {old} keeps its objects until {new} has been applied",
            old = id.service,
            new = list(&unapplied, 3)
        );
        Some(Replacement::Held(holds::single("replacement", format!("{} {}", id.service, unit.record.uid), reason)))
    }
}

/// A plan shows where things are heading: a new service that no sync has tried, and that it finds no fault with.
fn is_expected_to_apply(unit: &Unit) -> bool {
    unit.record.uid.is_empty() && unit.plan.as_ref().is_some_and(|plan| !ServicePlan::has_errors(plan))
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_crds::InventoryEntry;

    fn unit(service: &str, uid: &str) -> (UnitId, Unit) {
        let id = ServiceId::new("dev", service);
        let mut record = Unit::blank_record("shop", &id);
        record.status.inventory.push(InventoryEntry { uid: uid.to_owned(), ..InventoryEntry::default() });
        (UnitId::current(&id), Unit::new(record))
    }

    #[test]
    fn only_a_service_with_applied_objects_counts_as_being_removed() {
        let cases = [("web", "uid", true), ("web", "", false), ("", "uid", false), (ServiceId::CLAIM, "uid", false)];
        for (service, uid, expected) in cases {
            let (id, unit) = unit(service, uid);
            assert_eq!(is_being_removed(&id, &unit), expected, "service `{service}`, UID `{uid}`");
        }
    }

    #[test]
    fn a_removal_waits_for_an_untried_replacement_and_is_held_if_that_is_not_applied() {
        let failed = Some(Outcome::Failed(Vec::new()));
        // Each case gives the new service's last outcome, whether it is left as it is, and its applied inputs.
        let cases = [
            (None, false, "", "untried"),
            (Some(Outcome::Replan), false, "", "untried"),
            (None, true, "", "held"),
            (failed.clone(), false, "", "held"),
            (failed, false, "inputs", "free"),
        ];
        for (outcome, is_passive, inputs, expected) in cases {
            let (old_id, old) = unit("old", "uid");
            let (new_id, mut new) = unit("new", "");
            new.outcome = outcome;
            new.record.status.inputs = inputs.to_owned();
            let replacements = Replacements(HashMap::from([(old_id.service.clone(), vec![new_id.clone()])]));
            let units = Units::from([(new_id, new)]);
            let found = match replacements.awaited_by(&old_id, &old, &units, &|_| is_passive) {
                Some(Replacement::Untried(_)) => "untried",
                Some(Replacement::Held(_)) => "held",
                None => "free",
            };
            assert_eq!(found, expected);
        }
    }
}
