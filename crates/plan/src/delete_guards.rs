//! Cancels the deletes that would harm an object which stays. This runs after `prune.rs` has decided on each object.

use super::{Change, Work, is_prerequisite};
use towpath_core::object::GroupKind;
use towpath_kube::Discovery;

pub fn keep_what_is_still_needed(changes: &mut [Change], discovery: &Discovery) {
    keep_passwords_of_held_volumes(changes);
    keep_secrets_of_held_infrastructure(changes);
    keep_configuration_of_held_workloads(changes);
    // This comes last, because an object that is kept above also keeps its Namespace.
    keep_prerequisites_in_use(changes, discovery);
}

/// A delete without a verb is already under way, and can no longer be cancelled.
fn is_new_delete(change: &Change) -> bool {
    matches!(change.work, Work::Delete { .. }) && change.verb.is_some()
}

/// A held volume is of no use without the password to its data, so what Git could not bring back waits with it.
fn keep_passwords_of_held_volumes(changes: &mut [Change]) {
    keep_while_delete_is_held(changes, GroupKind::is_volume_claim, |change| {
        change.holds.is_empty() && (change.entry.generated || change.entry.is_made_by_a_hook())
    });
}

/// A Terraform module's Secrets stay for as long as the delete of the object that runs the module is held.
fn keep_secrets_of_held_infrastructure(changes: &mut [Change]) {
    keep_while_delete_is_held(changes, GroupKind::is_infrastructure, |change| change.id.kind.is_secret());
}

/// A workload whose update is held still runs with its old ConfigMaps and Secrets.
fn keep_configuration_of_held_workloads(changes: &mut [Change]) {
    let is_held_update = |change: &&Change| {
        matches!(change.work, Work::Apply { .. }) && !change.holds.is_empty() && change.id.kind.is_workload()
    };
    let Some(held) = changes.iter().find(is_held_update).map(|change| change.id.clone()) else { return };
    for change in changes {
        let is_configuration = matches!(change.id.kind.pair(), ("", "ConfigMap" | "Secret"));
        if is_new_delete(change) && change.holds.is_empty() && is_configuration {
            change.keep_while_it_stays(&held);
        }
    }
}

/// While the delete of an object of a certain kind is held, cancels the deletes of the objects that it needs.
fn keep_while_delete_is_held(
    changes: &mut [Change],
    is_of_kind: fn(&GroupKind) -> bool,
    is_needed: fn(&Change) -> bool,
) {
    let held =
        changes.iter().find(|change| is_new_delete(change) && !change.holds.is_empty() && is_of_kind(&change.id.kind));
    let Some(held) = held.map(|change| change.id.clone()) else { return };
    for change in changes {
        if is_new_delete(change) && is_needed(change) {
            change.keep_while_it_stays(&held);
        }
    }
}

/// A Namespace or a custom resource definition is deleted only if everything that the service has in it goes too.
fn keep_prerequisites_in_use(changes: &mut [Change], discovery: &Discovery) {
    let stays = |change: &&Change| {
        // A Secret that is kept for volume claims waits for claims that only the Namespace's delete takes away.
        if change.entry.is_kept_for_claims() {
            return false;
        }
        !change.holds.is_empty()
            || !matches!(change.work, Work::Delete { .. } | Work::Forget | Work::Release { .. } | Work::LeaveToOwner)
    };
    for index in 0..changes.len() {
        let container = &changes[index];
        if !is_new_delete(container) || !container.holds.is_empty() || !is_prerequisite(&container.id.kind) {
            continue;
        }
        if let Some(inside) =
            changes.iter().filter(stays).find(|change| discovery.takes_along(&container.id, &change.id))
        {
            let inside = inside.id.clone();
            changes[index].keep_while_it_stays(&inside);
        }
    }
}
