//! The changes from one render of a service to another, with nothing live to ask.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::{Change, ServicePlan, Work, diff, holds, targets};
use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_crds::events::Verb;
use towpath_crds::{Hold, InventoryEntry};
use towpath_render::{Declared, Phase, Rendered};

/// A hold has its id only once a cluster has said what exactly it would destroy.
pub fn expected_hold(reason: String) -> Hold {
    Hold { id: String::new(), reason, steps: Vec::new() }
}

pub struct Comparison<'a> {
    pub id: &'a ServiceId,
    pub before: &'a Rendered,
    pub after: &'a Rendered,
    pub is_stage_removed: bool,
}

impl Comparison<'_> {
    pub fn changes(&self) -> Vec<Change> {
        let mut redactor = self.before.redactor.clone();
        redactor.extend(&self.after.redactor);
        let mut before: BTreeMap<ObjectId, &Declared> =
            self.before.all().map(|object| (object.value.id(), object)).collect();
        let change = |verb, old: Option<&Declared>, new: Option<&Declared>| {
            let generated: Vec<&String> = old.iter().chain(&new).flat_map(|object| &object.generated).collect();
            let [old_value, new_value] = [old, new].map(|side| side.map(|object| comparable(object, &generated)));
            let entry = new.or(old).map(|object| entry_of(&object.value)).unwrap_or_default();
            let is_noise = targets::is_whole_run(old_value.as_ref(), new_value.as_ref());
            Change {
                verb: Some(verb),
                diff: if is_noise { String::new() } else { diff::between(old_value, new_value, &redactor) },
                ..Change::new(entry, Work::None)
            }
        };
        let is_upgrade = !before.is_empty();
        let mut changes = Vec::new();
        for object in &self.after.objects {
            let old = before.remove(&object.value.id());
            let found = change(if old.is_some() { Verb::Update } else { Verb::Create }, old, Some(object));
            if old.is_none() || !found.diff.is_empty() {
                changes.push(Change { note: targets::when_it_runs(&object.value), ..found });
            }
        }
        for action in &self.after.actions {
            let old = before.remove(&action.object.value.id());
            let phases = [Phase::Pre, Phase::Post].into_iter().filter(|phase| action.runs_in(*phase, is_upgrade));
            let why = targets::why_they_run(&action.object.value, old.map(|old| &old.value));
            let note = |phase: Phase| why.clone().unwrap_or_else(|| phase.to_string());
            changes.extend(phases.map(|phase| change(Verb::Run, old, Some(&action.object)).with_note(note(phase))));
        }
        changes.extend(
            before.into_values().map(|object| self.removal(change(Verb::Delete, Some(object), None), &object.value)),
        );
        changes
    }

    fn removal(&self, change: Change, object: &Value) -> Change {
        if holds::is_marked_to_stay(object) {
            return Change { verb: Some(Verb::Release), diff: String::new(), ..change }
                .with_note("it is marked to stay");
        }
        if self.after.objects.is_empty()
            && let Some(note) = targets::on_removal(object)
        {
            return Change { holds: targets::clobbering(object).map(expected_hold).into_iter().collect(), ..change }
                .with_note(note);
        }
        let is_stages_own = self.is_stage_removed && self.id.is_stage() && change.id.kind.is_namespace();
        let is_exempt = is_stages_own || holds::allows_pruning(object);
        let stake = if is_exempt { None } else { holds::data_at_stake(&change.id, object) };
        let hold = stake.map(|stake| expected_hold(format!("deleting {} destroys {stake}", change.id)));
        Change { holds: hold.into_iter().collect(), ..change }
    }
}

fn entry_of(object: &Value) -> InventoryEntry {
    InventoryEntry {
        api_version: object.api_version().to_owned(),
        kind: object.text("/kind").to_owned(),
        namespace: object.namespace().to_owned(),
        name: object.name().to_owned(),
        ..InventoryEntry::default()
    }
}

/// Without its namespace, which its id has, so that the same change reads the same in every stage.
fn comparable(object: &Declared, generated: &[&String]) -> Value {
    let mut value = object.value.clone();
    for pointer in generated.iter().filter(|pointer| !object.value.at(pointer).is_null()) {
        value.set(pointer, "(generated)".into());
    }
    value.remove("/metadata/namespace");
    value
}

/// What one service drops and another of its stage takes up is not deleted, but changes its owner.
pub fn find_moves(services: &mut [ServicePlan]) {
    let with_verb = |services: &[ServicePlan], verbs: &[Verb]| -> HashMap<(String, ObjectId), ServiceId> {
        let changes =
            services.iter().flat_map(|service| service.visible().map(move |(verb, change)| (service, verb, change)));
        let found = changes.filter(|(_, verb, _)| verbs.contains(verb));
        found.map(|(service, _, change)| ((service.stage.clone(), change.id.clone()), service.id())).collect()
    };
    let givers = with_verb(services, &[Verb::Delete, Verb::Release]);
    let takers = with_verb(services, &[Verb::Create]);
    for ServicePlan { stage, changes, .. } in services {
        changes.retain(|change| {
            change.verb == Some(Verb::Create) || !takers.contains_key(&(stage.clone(), change.id.clone()))
        });
        for change in changes {
            if change.verb == Some(Verb::Create)
                && let Some(giver) = givers.get(&(stage.clone(), change.id.clone()))
            {
                change.verb = Some(Verb::Move);
                change.note = Some(format!("from {giver}"));
            }
        }
    }
}
