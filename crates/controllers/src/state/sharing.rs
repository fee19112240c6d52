//! Keeps two TerraformStates from using one state in a backend that their modules name.
//!
//! Only `init` can tell where such a backend keeps its state. So a run stops after `init` unless it has been granted
//! that location, and a location is granted to one TerraformState only.

use serde_json::Value;

use super::memory::Memory;
use crate::service_of;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_kube::{Cluster, Query, Resource};
use towpath_terraform::{FoundState, StateStore};

/// Whether the state that `other` remembers is the one that a run has found.
fn uses(other: &Memory, found: &FoundState) -> bool {
    if other.granted_location.is_some() {
        return other.granted_location.as_ref() == Some(&found.location);
    }
    // One that was applied before locations were granted is known by its lineage. A copy of a state has the same
    // lineage, so that counts only until a run shows that it is somewhere else.
    let may_be_there = other.found_location.as_ref().is_none_or(|location| *location == found.location);
    !other.is_in_vault && other.applied.is_some() && other.lineage.as_ref() == Some(&found.lineage) && may_be_there
}

/// The location that has been granted to this TerraformState, if any.
pub async fn granted_location(home: &Cluster, state: &Value) -> Result<Option<String>> {
    let key = StateStore::key_of(state.namespace(), state.name());
    let state_store = StateStore { home, namespace: &StateStore::namespace_of(state), key: &key };
    Ok(state_store.read_record::<Memory>().await?.and_then(|(memory, _)| memory.granted_location))
}

/// Why `state` may not use what its run has found, if another does. `state_stores` selects the state stores to look in.
pub async fn find_other_user(
    home: &Cluster,
    state_stores: Query,
    state: &Value,
    found: &FoundState,
) -> Result<Option<Problem>> {
    let own_key = StateStore::key_of(state.namespace(), state.name());
    let records = StateStore::records::<Memory>(home, state_stores).await?;
    let is_other_user =
        |(memory, record): &&(Memory, Value)| StateStore::key_in(record) != Some(&own_key) && uses(memory, found);
    let Some((_, record)) = records.iter().find(is_other_user) else { return Ok(None) };

    let states = home.objects(Resource::terraform_states()).list(&Query::default()).await?;
    let owner = states
        .iter()
        .find(|other| StateStore::key_in(record) == Some(&StateStore::key_of(other.namespace(), other.name())));
    Ok(Some(match owner {
        Some(owner) => match service_of(owner) {
            Some((project, service)) => state_in_use(format_args!("{service} of project {project}")),
            None => state_in_use(owner.id()),
        },
        None => state_in_use("a TerraformState that was deleted but not destroyed").hint(format!(
            "give each a state of its own, or take that state over with `kubectl -n {} delete secret {}`",
            record.namespace(),
            record.name()
        )),
    }))
}

pub fn state_in_use(user: impl std::fmt::Display) -> Problem {
    Problem::new(format!("its backend resolves to a state that is already in use by {user}, so nothing is planned")).hint(
        "remove the module's `backend` block, or give each a state of its own with `TF_WORKSPACE` or `TF_CLI_ARGS_init` in `environmentSecrets`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_terraform::Stored;

    #[test]
    fn a_state_is_in_use_by_its_grant_or_else_by_its_lineage() {
        let found = FoundState { location: "here".to_owned(), lineage: "first".to_owned() };
        let text = |text: &str| Some(text.to_owned());
        let applied = Memory { applied: Some(Stored::default()), lineage: text("first"), ..Memory::default() };

        assert!(uses(&Memory { granted_location: text("here"), ..Memory::default() }, &found));
        assert!(!uses(&Memory { granted_location: text("there"), ..applied.clone() }, &found));
        assert!(uses(&applied, &found));
        assert!(uses(&Memory { found_location: text("here"), ..applied.clone() }, &found));
        assert!(!uses(&Memory { found_location: text("there"), ..applied.clone() }, &found));
        assert!(!uses(&Memory { lineage: text("second"), ..applied }, &found));
        let refused = Memory { found_location: text("here"), ..Memory::default() };
        assert!(!uses(&refused, &found));
    }
}
