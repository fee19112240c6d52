//! Keeps two TerraformStates from using one state in a backend that their modules name.
//!
//! Only `init` can tell where such a backend keeps its state. So a run stops after `init` unless it has been granted
//! that location, and a location is granted to one TerraformState only. Two addresses can still lead to one state, so
//! a TerraformState is also refused a state that it has never applied to if another holds that state's lineage.

use std::fmt::Display;

use serde_json::Value;

use super::record::StateRecord;
use crate::service_of;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_kube::{Cluster, Query, Resource};
use towpath_terraform::{FoundState, StateStore};

/// Whether the TerraformState with the record `other` uses the location that a run has found.
fn uses(other: &StateRecord, found: &FoundState) -> bool {
    if other.granted_location.is_some() {
        return other.granted_location.as_ref() == Some(&found.location);
    }
    // A state that was applied before locations were granted is known by its lineage. A copy of a state has the same
    // lineage, so that counts only until a run shows that it is somewhere else.
    let may_be_there = other.found_location.as_ref().is_none_or(|location| *location == found.location);
    !other.is_in_state_store
        && other.applied.is_some()
        && other.lineage.as_ref() == Some(&found.lineage)
        && may_be_there
}

/// How another TerraformState stands in the way of a state that a run has found.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Conflict {
    SameLocation,
    /// The addresses differ, but the state is the other's own or a copy of it.
    SameLineage,
}

fn conflict(own: &StateRecord, other: &StateRecord, found: &FoundState) -> Option<Conflict> {
    if uses(other, found) {
        return Some(Conflict::SameLocation);
    }
    let is_new_to_state = own.applied_lineage() != Some(&found.lineage);
    let other_has_a_state = other.applied.is_some() || other.granted_location.is_some() || other.is_in_state_store;
    if is_new_to_state && other_has_a_state && other.lineage.as_ref() == Some(&found.lineage) {
        return Some(Conflict::SameLineage);
    }
    None
}

/// Returns the location on which a preview of this TerraformState may plan without a check for other users.
pub async fn granted_location(home: &Cluster, state: &Value) -> Result<Option<String>> {
    let key = StateStore::key_of(state.namespace(), state.name());
    let state_store = StateStore { home, namespace: &StateStore::namespace_of(state), key: &key };
    match state_store.read_record::<StateRecord>().await? {
        Some((record, _)) if record.applied_lineage().is_some() => Ok(record.granted_location),
        _ => Ok(None),
    }
}

/// Returns why `state` may not use what its run has found, if another TerraformState uses that.
/// `state_stores` selects the state stores to look in.
pub async fn find_other_user(
    home: &Cluster,
    state_stores: Query,
    state: &Value,
    found: &FoundState,
) -> Result<Option<Problem>> {
    let own_key = StateStore::key_of(state.namespace(), state.name());
    let records = StateStore::records::<StateRecord>(home, state_stores).await?;
    let (own, others): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|(_, record)| StateStore::key_in(record) == Some(&own_key));
    let own_store = StateStore::namespace_of(state);
    let own = own.into_iter().find(|(_, record)| record.namespace() == own_store).unwrap_or_default().0;
    let first_conflict = others.iter().find_map(|(other, record)| Some((conflict(&own, other, found)?, record)));
    let Some((conflict, record)) = first_conflict else { return Ok(None) };

    let states = home.objects(Resource::terraform_states()).list(&Query::default()).await?;
    let owner = states
        .iter()
        .find(|other| StateStore::key_in(record) == Some(&StateStore::key_of(other.namespace(), other.name())));
    Ok(Some(refusal(state, found, conflict, owner, record)))
}

/// Explains a conflict. `owner` is the other TerraformState, if it still exists, and `record` is its record.
fn refusal(state: &Value, found: &FoundState, conflict: Conflict, owner: Option<&Value>, record: &Value) -> Problem {
    let user = match owner {
        Some(owner) => match service_of(owner) {
            Some((project, service)) => format!("{service} of project {project}"),
            None => owner.id().to_string(),
        },
        None => "a TerraformState that was deleted but not destroyed".to_owned(),
    };
    let problem = found_state_in_use(found, user);
    if state.is_terminating() {
        let namespace = state.namespace();
        let name = state.name();
        let state_store = StateStore::namespace_of(state);
        let own_record = StateStore::record_name_of(&StateStore::key_of(namespace, name));
        return problem.hint(format!(
            "destroying it would destroy that user's resources; to remove it and destroy nothing, run \
             `kubectl -n {namespace} patch terraformstate {name} --type merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'` \
             and then `kubectl -n {state_store} delete secret {own_record}`"
        ));
    }
    match owner {
        None => problem.hint(format!(
            "give each service and stage a state of its own, or take that state over with `kubectl -n {} delete secret {}`",
            record.namespace(),
            record.name()
        )),
        Some(owner) if owner.is_terminating() => problem.hint(
            "that user is being deleted; wait until it has gone, or give this service or stage a state of its own",
        ),
        Some(_) if conflict == Conflict::SameLineage => problem.hint(
            "the addresses differ, but both states have one lineage; give each service and stage a state of its own, \
             or, if this state is a deliberate copy, change the `lineage` in the copy",
        ),
        Some(_) => problem,
    }
}

/// The error for a state that `user` already uses. It names the kind of backend.
pub fn found_state_in_use(found: &FoundState, user: impl Display) -> Problem {
    if found.backend.is_empty() {
        return state_in_use(user);
    }
    in_use(&format!("`{}` backend", found.backend), user)
}

/// The error for a state that `user` already uses, where the kind of backend is not known.
fn state_in_use(user: impl Display) -> Problem {
    in_use("backend", user)
}

fn in_use(backend: &str, user: impl Display) -> Problem {
    Problem::new(format!("its {backend} resolves to a state that is already in use by {user}, so nothing is planned")).hint(
        "remove the module's `backend` block, or give each service and stage a state of its own with `TF_WORKSPACE` or `TF_CLI_ARGS_init` in `environmentSecrets`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;
    use towpath_terraform::StoredInputs;

    fn found() -> FoundState {
        FoundState { backend: "pg".to_owned(), location: "here".to_owned(), lineage: "first".to_owned() }
    }

    #[test]
    fn a_newcomer_is_refused_a_lineage_that_another_holds_at_any_address() {
        let holder = StateRecord {
            applied: Some(StoredInputs::default()),
            lineage: Some("first".to_owned()),
            granted_location: Some("there".to_owned()),
            ..StateRecord::default()
        };
        let newcomer = StateRecord::default();
        assert_eq!(conflict(&newcomer, &holder, &found()), Some(Conflict::SameLineage));
        let has_only_planned = StateRecord { applied: None, ..holder.clone() };
        assert_eq!(conflict(&has_only_planned, &holder, &found()), Some(Conflict::SameLineage));
        assert_eq!(has_only_planned.lineage_to_check(), Some(String::new()));

        // A TerraformState may move its own state, and a copy with a new lineage is nobody's.
        assert_eq!(conflict(&holder, &holder, &found()), None);
        assert_eq!(holder.lineage_to_check(), None);
        assert_eq!(conflict(&newcomer, &holder, &FoundState { lineage: "copy".to_owned(), ..found() }), None);
        assert_eq!(conflict(&newcomer, &newcomer, &FoundState { lineage: String::new(), ..found() }), None);
    }

    #[test]
    fn a_refusal_names_the_backend_and_has_a_hint_for_each_case() {
        let live = json!({"kind": "TerraformState", "metadata": {"namespace": "dev", "name": "db"}});
        let mut terminating = live.clone();
        terminating["metadata"]["deletionTimestamp"] = json!("2026-01-01T00:00:00Z");
        let text = |state, conflict, owner| refusal(state, &found(), conflict, owner, &Value::Null).to_string();

        assert!(text(&live, Conflict::SameLocation, Some(&live)).contains("its `pg` backend"));
        assert!(text(&live, Conflict::SameLineage, Some(&live)).contains("deliberate copy"));
        assert!(text(&live, Conflict::SameLocation, None).contains("take that state over"));
        assert!(text(&live, Conflict::SameLocation, Some(&terminating)).contains("wait until it has gone"));
        assert!(text(&terminating, Conflict::SameLocation, Some(&live)).contains("-n dev patch terraformstate db"));
    }

    #[test]
    fn a_state_is_in_use_by_its_grant_or_else_by_its_lineage() {
        let found = found();
        let text = |text: &str| Some(text.to_owned());
        let applied =
            StateRecord { applied: Some(StoredInputs::default()), lineage: text("first"), ..StateRecord::default() };

        assert!(uses(&StateRecord { granted_location: text("here"), ..StateRecord::default() }, &found));
        assert!(!uses(&StateRecord { granted_location: text("there"), ..applied.clone() }, &found));
        assert!(uses(&applied, &found));
        assert!(uses(&StateRecord { found_location: text("here"), ..applied.clone() }, &found));
        assert!(!uses(&StateRecord { found_location: text("there"), ..applied.clone() }, &found));
        assert!(!uses(&StateRecord { lineage: text("second"), ..applied }, &found));
        let refused = StateRecord { found_location: text("here"), ..StateRecord::default() };
        assert!(!uses(&refused, &found));
    }
}
