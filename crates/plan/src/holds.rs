//! A hold stops a change that could lose data until a person confirms it. This file makes holds and their ids.
//!
//! A hold has a cause, such as "delete", and one subject for each thing that would be destroyed. A step is the hash of
//! the cause and one subject, and the hold's id is the hash of the cause and all subjects. Confirming a hold confirms
//! its steps, so it cannot let anything else through.
//!
//! Ids and steps are stored in the cluster, so the text of a cause or a subject must never change.

use std::collections::BTreeMap;

use serde_json::Value;

use towpath_core::digest::Hasher;
use towpath_core::object::{Object, ObjectId};
use towpath_crds::{Hold, InventoryEntry, SYSTEM_NAMESPACE};
use towpath_terraform::StateStore;

pub const MASS_PRUNE_OVER: usize = 20;
/// What is at stake with an object that holds no data itself, but owns objects that do.
pub const OWNED_DATA: &str = "the data that it owns";

/// One hold over steps of several services, each of which records its own.
#[derive(Debug, PartialEq)]
pub struct SharedHold {
    pub id: String,
    pub reason: String,
    /// The first few of its steps. They identify the same mass prune later, even if some of its objects have gone.
    pub sample: Vec<String>,
    cause: &'static str,
}

impl SharedHold {
    /// `subjects` name everything that the hold covers. `None` if that is nothing.
    pub fn new(cause: &'static str, mut subjects: Vec<String>, reason: String) -> Option<Self> {
        subjects.sort();
        let sample = subjects.iter().take(MASS_PRUNE_OVER).map(|subject| step(cause, subject)).collect();
        (!subjects.is_empty()).then(|| Self { id: hash(cause, &subjects, 10), reason, sample, cause })
    }

    pub fn over(&self, subject: &str) -> Hold {
        Hold { id: self.id.clone(), reason: self.reason.clone(), steps: vec![step(self.cause, subject)] }
    }
}

/// A hold of one step.
pub fn single(cause: &'static str, subject: String, reason: String) -> Hold {
    Hold { id: hash(cause, &[&subject], 10), reason, steps: vec![step(cause, &subject)] }
}

pub fn step(cause: &str, subject: &str) -> String {
    hash(cause, &[subject], 16)
}

fn hash(cause: &str, subjects: &[impl AsRef<[u8]>], characters: usize) -> String {
    subjects
        .iter()
        .fold(Hasher::default().part(cause), |hasher, subject| hasher.part(subject))
        .finish()
        .short(characters)
}

/// Names one object for as long as it exists: one made again under its name is another.
pub fn subject_of(entry: &InventoryEntry) -> String {
    format!("{} {}", entry.id(), entry.uid)
}

pub fn merged<'a>(holds: impl Iterator<Item = &'a Hold>) -> Vec<Hold> {
    let mut by_id: BTreeMap<&str, Hold> = BTreeMap::new();
    for hold in holds {
        by_id
            .entry(&hold.id)
            .and_modify(|known| known.steps.extend(hold.steps.iter().cloned()))
            .or_insert_with(|| hold.clone());
    }
    by_id.into_values().collect()
}

/// A prune is a mass prune if it is large and takes most of its stage. With `was_held` it remains one while the
/// stage grows, as happens when the same commit adds the replacements.
pub fn is_mass_prune(pruned: usize, in_stage: usize, was_held: bool) -> bool {
    pruned > MASS_PRUNE_OVER && (was_held || pruned * 2 > in_stage)
}

/// What deleting this object would destroy with it, if that is more than the object.
pub fn data_at_stake(id: &ObjectId, live: &Value) -> Option<&'static str> {
    match id.kind.pair() {
        ("", "Namespace") => Some("everything in it"),
        ("", "PersistentVolumeClaim" | "PersistentVolume") => Some("the data on its volume"),
        ("apps", "StatefulSet") if live.text("/spec/persistentVolumeClaimRetentionPolicy/whenDeleted") == "Delete" => {
            Some("its volume claims")
        }
        ("towpath.dev", "TerraformState") => Some("every resource that Terraform has made for it"),
        ("towpath.dev", "ClusterClass") if live.number("/status/assigned") > Some(0) => {
            Some("its idle members now, and its claimed ones when they are released")
        }
        ("towpath.dev", "ClusterClaim") if live["status"]["terraformState"].is_object() => {
            Some("the cluster that it was given")
        }
        _ if id.kind.is_definition() => Some("every object of its kind"),
        _ if has_argo_option(live, ["Prune=confirm", "Delete=confirm"]) => Some("an object that asks for confirmation"),
        _ => None,
    }
}

fn has_argo_option(object: &Value, wanted: [&str; 2]) -> bool {
    object
        .annotation("argocd.argoproj.io/sync-options")
        .unwrap_or("")
        .split(',')
        .any(|option| wanted.contains(&option.trim()))
}

/// Whether the object must never be pruned, by Towpath's annotation or by that of Helm, Argo CD or Flux.
pub fn is_marked_to_stay(object: &Value) -> bool {
    let flux = "kustomize.toolkit.fluxcd.io/prune";
    object.annotation("towpath.dev/prune") == Some("never")
        || is_towpaths_own(object)
        || object.annotation("helm.sh/resource-policy").is_some_and(|policy| policy.trim().eq_ignore_ascii_case("keep"))
        || has_argo_option(object, ["Prune=false", "Delete=false"])
        || [object.annotation(flux), object.label(flux)]
            .into_iter()
            .flatten()
            .any(|value| value.eq_ignore_ascii_case("disabled"))
}

/// Deleting one of these would take claims, states or their records along, and so destroy infrastructure.
fn is_towpaths_own(object: &Value) -> bool {
    let kind = object.group_kind();
    (kind.is_namespace() && (object.name() == SYSTEM_NAMESPACE || StateStore::is_namespace(object.name())))
        || (kind.is_definition() && object.name().split_once('.').is_some_and(|(_, group)| group == "towpath.dev"))
}

/// Whether the object's annotation allows deleting it without the holds on data loss and on mass prunes.
pub fn allows_pruning(object: &Value) -> bool {
    object.annotation("towpath.dev/prune") == Some("allow")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prune_is_massive_only_when_both_large_and_most_of_the_stage() {
        assert!(is_mass_prune(21, 41, false));
        assert!(!is_mass_prune(20, 20, false));
        assert!(!is_mass_prune(21, 42, false));
    }

    #[test]
    fn towpaths_own_namespaces_and_definitions_always_stay() {
        let namespace = |name| serde_json::json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        assert!(
            [SYSTEM_NAMESPACE, "towpath-terraform", "towpath-terraform-shop"]
                .map(namespace)
                .iter()
                .all(is_marked_to_stay)
        );
        assert!(towpath_crds::definitions().iter().all(is_marked_to_stay));
        assert!(!is_marked_to_stay(&namespace("towpath")));
    }

    #[test]
    fn an_id_follows_what_is_at_stake_and_not_its_order() {
        let id = |subjects: &[&str]| {
            SharedHold::new("prune", subjects.iter().map(|s| s.to_string()).collect(), String::new()).unwrap().id
        };
        assert_eq!(id(&["a", "b"]), id(&["b", "a"]));
        assert_ne!(id(&["a", "b"]), id(&["a", "b", "c"]));
    }
}
