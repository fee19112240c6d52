//! Asks the server, by dry runs, what would come of an apply, and weighs its refusals.

use serde_json::{Value, json};

use super::contents::Item;
use super::{Change, Planner, Prerequisite, TIME_TO_LIVE, fields, holds};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_core::wording::list;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_kube::{ApiError, Resource};

/// How the API server says that a field cannot change.
const IMMUTABLE: [&str; 6] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "updates to statefulset spec",
    "may not be updated",
];

pub fn is_about_immutability(error: &ApiError) -> bool {
    error.is(422) && IMMUTABLE.iter().any(|words| error.message.contains(words))
}

/// The merge patch, if any, that has to come before the apply.
pub fn preparation(object: &Value, live: &Value, takes_over: bool) -> Option<Value> {
    let mut patch = json!({});
    if let Some(managers) = fields::taken_over(live).filter(|_| takes_over) {
        patch["metadata"]["managedFields"] = managers;
    }
    // The server's default `rollingUpdate` is nobody's, so no apply removes it, and it forbids any other strategy.
    for strategy in ["strategy", "updateStrategy"].into_iter().filter(|_| live.group_kind().group == "apps") {
        let kind = object["spec"][strategy].text("/type");
        if !matches!(kind, "" | "RollingUpdate") && !live["spec"][strategy]["rollingUpdate"].is_null() {
            patch["spec"][strategy] = json!({"type": kind, "rollingUpdate": null});
        }
    }
    // It comes back, as Git now has it, once the Job is seen to have succeeded.
    if live.group_kind().is_job() && !live.at(TIME_TO_LIVE).is_null() {
        patch.set(TIME_TO_LIVE, Value::Null);
    }
    (patch != json!({})).then(|| overlaid(patch, &json!({"metadata": {"resourceVersion": live.resource_version()}})))
}

impl Planner<'_> {
    /// The object as the server would store it.
    pub(super) async fn foresee(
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
            // A custom kind cannot be replaced without one.
            let state = if live.group_kind().is_built_in() && !live.group_kind().is_definition() {
                without_precondition(state)
            } else {
                state
            };
            preparation.get("spec").map_or(state.clone(), |spec| overlaid(state, &json!({"spec": spec})))
        };
        match applied {
            Ok(after) if !self.input.is_preview => Ok(after),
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
        let stake = holds::data_at_stake(id, live)
            .or((!owned.is_empty()).then_some(holds::OWNED_DATA))
            .or(holds::is_marked_to_stay(live).then_some("an object that is marked to stay"));
        if let Some(stake) = stake.filter(|_| !holds::allows_pruning(object)) {
            // What a claim asks for decides whether anything takes the old cluster's place.
            let selector = object["spec"]
                .get("clusterLabels")
                .map(|labels| format!(", for one with {labels}"))
                .unwrap_or_default();
            let subject = Item::subject(&format!("{id} {}{selector}", live.uid()), &owned);
            let mut reason = format!("recreating {id} destroys {stake}{selector}");
            if !owned.is_empty() {
                reason.push_str(&format!(", with {}", Item::names(&owned)));
            }
            let hold = holds::single("recreate", subject, reason);
            change.holds.extend(self.input.service_context.unconfirmed(hold));
        }
        change.note = Some(immutable_fields(&error.message));
        Ok(())
    }

    /// A dry run may fail only because something earlier in the same sync has not happened yet. That is no error.
    pub(super) fn weigh(&self, object: &Value, error: &ApiError) -> Result<Option<String>> {
        let id = object.id();
        let lacks_namespace = error.is(404) && error.message.starts_with("namespaces ");
        let is_made_on_demand = self.input.may_make_namespace(&id.namespace);
        // A sync makes Towpath's own before anything else.
        let is_made = is_made_on_demand || id.namespace == SYSTEM_NAMESPACE;
        if lacks_namespace && !is_made && !self.is_coming(&Prerequisite::Namespace(id.namespace.clone())) {
            let problem = Problem::new(format!("{id} is in a namespace that does not exist"));
            return Err(problem.hint("declare the Namespace, or leave `namespace` out to use the service's"));
        }
        match error.code {
            _ if lacks_namespace => Ok(None),
            _ if self.is_coming(&Prerequisite::Kind(id.kind)) => {
                Ok(Some("not checked, since its definition changes too".to_owned()))
            }
            None | Some(401 | 409) => Err(self.refusal(object, error)),
            _ if error.is_rejection() => Err(self.refusal(object, error)),
            _ => Ok(Some(format!(
                "as things stand, the server would refuse it: {}",
                Redactor::of([object]).text_about(object, &error.message)
            ))),
        }
    }

    fn refusal(&self, object: &Value, error: &ApiError) -> Problem {
        error.about_object(object, &Redactor::of([object]))
    }
}

fn without_precondition(mut object: Value) -> Value {
    object.remove("/metadata/resourceVersion");
    object
}

/// A stand-in for the server's answer: maps merged, all else replaced.
pub fn overlaid(mut live: Value, object: &Value) -> Value {
    if !live.is_object() || !object.is_object() {
        return object.clone();
    }
    for (key, value) in object.entries("") {
        live[key] = overlaid(live[key].take(), value);
    }
    live
}

/// The fields that the server names, without the values that it quotes.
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
