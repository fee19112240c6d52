//! Asks the API server, by dry runs, what an apply would do, and judges which of its refusals are errors.

use serde_json::{Value, json};

use super::contents::LostObject;
use super::{Change, Planner, Prerequisite, TIME_TO_LIVE, fields, holds};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::wording::list;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_kube::{ApiError, Resource};

/// The API server has no error code for a field that cannot change, so its messages are searched for these phrases.
const IMMUTABILITY_PHRASES: [&str; 6] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "updates to statefulset spec",
    "may not be updated",
];

pub fn is_about_immutability(error: &ApiError) -> bool {
    error.is(422) && IMMUTABILITY_PHRASES.iter().any(|words| error.message.contains(words))
}

/// Returns the merge patch that has to be sent before the apply, if one is needed.
pub fn preparation(object: &Value, live: &Value, takes_over: bool) -> Option<Value> {
    let mut patch = json!({});
    if takes_over && let Some(managers) = fields::taken_over(live) {
        patch["metadata"]["managedFields"] = managers;
    }
    // The server's default `rollingUpdate` is nobody's, so no apply removes it, and it forbids any other strategy.
    if live.group_kind().group == "apps" {
        for strategy in ["strategy", "updateStrategy"] {
            let kind = object["spec"][strategy].text("/type");
            if !matches!(kind, "" | "RollingUpdate") && !live["spec"][strategy]["rollingUpdate"].is_null() {
                patch["spec"][strategy] = json!({"type": kind, "rollingUpdate": null});
            }
        }
    }
    // A Job's time to live is set again, as Git now has it, once the Job is seen to have succeeded.
    if live.group_kind().is_job() && !live.at(TIME_TO_LIVE).is_null() {
        patch.set(TIME_TO_LIVE, Value::Null);
    }
    if patch == json!({}) {
        return None;
    }
    Some(overlaid(patch, &json!({"metadata": {"resourceVersion": live.resource_version()}})))
}

impl Planner<'_> {
    /// Returns the object as the server would store it after the preparation and the apply.
    pub(super) async fn dry_run_update(
        &self,
        resource: &Resource,
        object: &Value,
        live: &Value,
        preparation: Option<&Value>,
    ) -> Result<Value, ApiError> {
        // A controller's status update in between must not fail a dry run, which changes nothing.
        let object = &without_precondition(object.clone());
        let applied = self.live.cluster.apply(resource, object, true).await;
        let Some(preparation) = preparation else { return applied };
        // A dry run cannot build on another, so the preparation is played here, and the server judges the result.
        let prepare = |mut state: Value| {
            if !preparation.at("/metadata/managedFields").is_null() {
                fields::drop_predecessors_fields(&mut state);
            }
            // A custom resource or a definition cannot be replaced without a resource version.
            let state = if live.group_kind().is_built_in() && !live.group_kind().is_definition() {
                without_precondition(state)
            } else {
                state
            };
            preparation.get("spec").map_or(state.clone(), |spec| overlaid(state, &json!({"spec": spec})))
        };
        match applied {
            Ok(after) if !self.input.is_plan_only => Ok(after),
            Ok(after) => {
                let after = prepare(after);
                Ok(self.live.cluster.replace(resource, &after, true).await.unwrap_or(after))
            }
            Err(error) if error.is(422) => {
                self.live.cluster.replace(resource, &overlaid(prepare(live.clone()), object), true).await
            }
            refused => refused,
        }
    }

    /// Plans deleting an object and creating it anew, after the server has refused to change an immutable field.
    pub(super) async fn plan_recreation(
        &self,
        resource: &Resource,
        object: &mut Value,
        live: &Value,
        error: &ApiError,
        change: &mut Change,
    ) -> Result<()> {
        let id = &change.id;
        if object.annotation("towpath.dev/recreate") != Some("true") {
            let problem =
                Problem::new(format!("{id} cannot be changed in place: {}", immutable_fields(&error.message)));
            return Err(problem.hint(
                "undo the change, or annotate it with `towpath.dev/recreate: \"true\"` to delete it and make it anew",
            ));
        }
        object.remove("/metadata/resourceVersion");
        // The server validates before it notices that the name is taken, so the old one goes only for a good new one.
        match self.live.cluster.create(resource, object, true).await {
            Err(error) if error.is_rejection() && !error.message.contains("already allocated") => {
                return Err(self.refusal(object, &error));
            }
            _ => {}
        }
        let owned = self.cascades.of(&self.live.cluster, live, &self.input.service_context.dropped_uids).await?;
        let mut stake = holds::data_at_stake(id, live);
        if stake.is_none() && !owned.is_empty() {
            stake = Some(holds::OWNED_DATA);
        }
        if stake.is_none() && holds::is_marked_to_stay(live) {
            stake = Some("an object that is marked to stay");
        }
        if let Some(stake) = stake
            && !holds::allows_pruning(object)
        {
            // The labels that a cluster claim asks for decide whether anything takes the old cluster's place.
            let selector = object["spec"]
                .get("clusterLabels")
                .map(|labels| format!(", for one with {labels}"))
                .unwrap_or_default();
            let subject = LostObject::subject(&format!("{id} {}{selector}", live.uid()), &owned);
            let mut reason = format!("recreating {id} destroys {stake}{selector}");
            if !owned.is_empty() {
                reason.push_str(&format!(", with {}", LostObject::names(&owned)));
            }
            let hold = holds::single("recreate", subject, reason);
            change.holds.extend(self.input.service_context.unconfirmed(hold));
        }
        change.note = Some(immutable_fields(&error.message));
        Ok(())
    }

    /// Returns an error if the apply would fail too, and otherwise perhaps a note for the plan. A dry run may fail
    /// only because something earlier in the same sync has not happened yet.
    pub(super) fn judge_dry_run_error(&self, object: &Value, error: &ApiError) -> Result<Option<String>> {
        let id = object.id();
        let lacks_namespace = error.is(404) && error.message.starts_with("namespaces ");
        let is_made_on_demand = self.input.may_make_namespace(&id.namespace);
        // A sync creates Towpath's own namespace before anything else.
        let is_made = is_made_on_demand || id.namespace == SYSTEM_NAMESPACE;
        if lacks_namespace && !is_made && !self.is_coming(&Prerequisite::Namespace(id.namespace.clone())) {
            let problem = Problem::new(format!("{id} is in a namespace that does not exist"));
            return Err(problem.hint("declare the Namespace, or leave `namespace` out to use the service's"));
        }
        if lacks_namespace {
            return Ok(None);
        }
        if self.is_coming(&Prerequisite::Kind(id.kind)) {
            return Ok(Some("not checked, since its definition changes too".to_owned()));
        }
        if matches!(error.code, None | Some(401 | 409)) || error.is_rejection() {
            return Err(self.refusal(object, error));
        }
        let message = Redactor::of([object]).text_about(object, &error.message);
        Ok(Some(format!("as things stand, the server would refuse it: {message}")))
    }

    fn refusal(&self, object: &Value, error: &ApiError) -> Problem {
        error.about_object(object, &Redactor::of([object]))
    }
}

fn without_precondition(mut object: Value) -> Value {
    object.remove("/metadata/resourceVersion");
    object
}

/// Approximates the result of an apply without the server: maps are merged, and everything else is replaced.
pub fn overlaid(mut live: Value, object: &Value) -> Value {
    if !live.is_object() || !object.is_object() {
        return object.clone();
    }
    for (key, value) in object.entries("") {
        live[key] = overlaid(live[key].take(), value);
    }
    live
}

/// Describes the fields that the server's message names, without the values that it quotes.
fn immutable_fields(message: &str) -> String {
    let causes = message.split_once("is invalid: ").map_or(message, |(_, causes)| causes);
    let pieces: Vec<&str> = causes.split(": ").collect();
    let named = pieces.windows(2).filter(|pair| matches!(pair[1], "Invalid value" | "Forbidden"));
    let mut fields: Vec<&str> = named.filter_map(|pair| pair[0].trim_start_matches('[').rsplit(' ').next()).collect();
    fields.dedup();
    match fields.as_slice() {
        [] => "a field of it is immutable".to_owned(),
        ["spec"] => "most of its spec is immutable".to_owned(),
        fields => format!("{} is immutable", list(fields, 4)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_422_with_one_of_the_servers_phrases_is_about_immutability() {
        let cases = [
            (422, "spec.selector: Invalid value: {}: field is immutable", true),
            (422, "spec: Forbidden: updates to statefulset spec for other fields are forbidden", true),
            (422, "spec.replicas: Invalid value: -1: must be greater than or equal to 0", false),
            (403, "field is immutable", false),
        ];
        for (code, message, expected) in cases {
            let mut error = ApiError::unanswered(message.to_owned());
            error.code = Some(code);
            assert_eq!(is_about_immutability(&error), expected, "{code} {message}");
        }
    }

    #[test]
    fn immutable_fields_are_named_without_their_values() {
        let cases = [
            (
                "Service \"a\" is invalid: spec.clusterIP: Invalid value: \"x\": immutable",
                "spec.clusterIP is immutable",
            ),
            ("StatefulSet \"a\" is invalid: spec: Forbidden: updates are forbidden", "most of its spec is immutable"),
            ("it cannot change", "a field of it is immutable"),
        ];
        for (message, expected) in cases {
            assert_eq!(immutable_fields(message), expected);
        }
    }
}
