//! Calls off the deletes that would harm an object which stays.

use super::{Change, Work, is_prerequisite};
use towpath_core::object::GroupKind;
use towpath_kube::Discovery;

/// Containers come last, since what the others keep also keeps its Namespace.
pub fn raise(changes: &mut [Change], discovery: &Discovery) {
    shield_keys(changes);
    shield_modules(changes);
    shield_configuration(changes);
    shield_containers(changes, discovery);
}

/// One with no verb is already being deleted.
fn is_delete(change: &Change) -> bool {
    matches!(change.work, Work::Delete { .. }) && change.verb.is_some()
}

/// A held volume is of no use without the password to its data, so what Git could not bring back waits with it.
fn shield_keys(changes: &mut [Change]) {
    shield(changes, GroupKind::is_volume_claim, |change| {
        change.holds.is_empty() && (change.entry.generated || change.entry.is_made_by_a_hook())
    });
}

/// A module's Secrets stay for as long as what runs it is held.
fn shield_modules(changes: &mut [Change]) {
    shield(changes, GroupKind::is_infrastructure, |change| change.id.kind.is_secret());
}

/// A workload whose update is held still runs with its old ConfigMaps and Secrets.
fn shield_configuration(changes: &mut [Change]) {
    let is_held_update = |change: &&Change| {
        matches!(change.work, Work::Apply { .. }) && !change.holds.is_empty() && change.id.kind.is_workload()
    };
    let Some(held) = changes.iter().find(is_held_update).map(|change| change.id.clone()) else { return };
    for change in changes {
        let is_configuration = matches!(change.id.kind.pair(), ("", "ConfigMap" | "Secret"));
        if is_delete(change) && change.holds.is_empty() && is_configuration {
            change.stay_for(&held);
        }
    }
}

/// While the delete of an object of such a kind is held, calls off the deletes of what it needs.
fn shield(changes: &mut [Change], is_of_kind: fn(&GroupKind) -> bool, is_needed: fn(&Change) -> bool) {
    let held =
        changes.iter().find(|change| is_delete(change) && !change.holds.is_empty() && is_of_kind(&change.id.kind));
    let Some(held) = held.map(|change| change.id.clone()) else { return };
    changes
        .iter_mut()
        .filter(|change| is_delete(change) && is_needed(change))
        .for_each(|change| change.stay_for(&held));
}

/// A Namespace or a definition goes only if everything that the service has in it goes too.
fn shield_containers(changes: &mut [Change], discovery: &Discovery) {
    let stays = |change: &&Change| {
        // Such a Secret waits for claims that only the Namespace's delete takes away.
        if change.entry.is_kept_for_claims() {
            return false;
        }
        !change.holds.is_empty()
            || !matches!(change.work, Work::Delete { .. } | Work::Forget | Work::Release { .. } | Work::Cede)
    };
    for index in 0..changes.len() {
        let container = &changes[index];
        if !is_delete(container) || !container.holds.is_empty() || !is_prerequisite(&container.id.kind) {
            continue;
        }
        if let Some(inside) =
            changes.iter().filter(stays).find(|change| discovery.takes_along(&container.id, &change.id))
        {
            let inside = inside.id.clone();
            changes[index].stay_for(&inside);
        }
    }
}
