//! Plans one declared object.

use serde_json::{Value, json};

use super::ownership::{Claim, is_bare_namespace};
use super::{Change, Foundation, Planner, Work, diff, fields, holds, outgoing};
use crate::cluster::{ApiError, Lookup, Query, Resource};
use crate::events::Verb;
use crate::object::{GroupKind, Object, ObjectId};
use crate::problem::{Problem, Result, list};
use crate::redact::Redactor;
use crate::render::{Action, Declared, Phase};
use crate::resources::{InventoryEntry, Role};

/// How the API server says that a field cannot change.
const IMMUTABLE: [&str; 6] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "updates to statefulset spec",
    "may not be updated",
];

impl Planner<'_> {
    fn declared_objects(&self) -> impl Iterator<Item = &Value> {
        self.subject.wanted.iter().flat_map(|(_, rendered)| &rendered.objects).map(|object| &object.value)
    }

    fn entry_for(&self, object: &Value, role: Role) -> InventoryEntry {
        let id = object.id();
        InventoryEntry {
            api_version: object.api_version().to_owned(),
            expires: role.is_object()
                && id.kind.pair() == ("batch", "Job")
                && !object.at("/spec/ttlSecondsAfterFinished").is_null(),
            role,
            kind: id.kind.kind.clone(),
            namespace: id.namespace.clone(),
            name: id.name.clone(),
            ..self.inventory.get(&id).map(|entry| InventoryEntry::clone(entry)).unwrap_or_default()
        }
    }

    pub(super) async fn plan_action(&self, action: &Action, phase: Phase) -> Result<Change> {
        let object = &action.object.value;
        if let Lookup::Served(resource) = self.live.cluster.catalog().find(object.api_version(), &object.group_kind()) {
            let live = self.live.get(resource, &object.id()).await?;
            self.claim(object, live.as_ref().and_then(fields::owner))
                .map_err(|problem| problem.at(action.object.location()))?;
        }
        let change = Change::new(self.entry_for(object, Role::Hook), Work::Hook(phase));
        Ok(Change { verb: Some(Verb::Run), after: Some(object.clone()), ..change }.noting(phase.to_string()))
    }

    pub(super) async fn plan_object(&self, declared: &Declared) -> Result<Change> {
        let change =
            Change { wave: declared.wave(), ..Change::new(self.entry_for(&declared.value, Role::Object), Work::None) };
        self.compare(declared, change)
            .await
            .map_err(|problem| if problem.is_transient { problem } else { problem.or_at(|| declared.location()) })
    }

    async fn compare(&self, declared: &Declared, mut change: Change) -> Result<Change> {
        let (id, lens) = (change.id.clone(), &self.live.lens);
        let mut catalog = self.live.cluster.catalog();
        let is_coming = self.is_coming(&Foundation::Kind(id.kind.clone()));
        if catalog.exactly(declared.value.api_version(), &id.kind).is_none() && !is_coming {
            catalog = self
                .live
                .cluster
                .discover()
                .await
                .map_err(|error| error.while_trying("ask the cluster for its kinds"))?;
        }
        let Some(resource) = catalog.exactly(declared.value.api_version(), &id.kind) else {
            return self.unserved(declared, change, is_coming, catalog.versions(&id.kind)).await;
        };

        let inputs = self.subject.wanted.map_or("", |(wanted, _)| &wanted.inputs);
        let sent = outgoing::sent_hash(declared, inputs, lens);
        let is_as_sent = !change.entry.sent.is_empty()
            && (self.is_repair || (change.entry.sent == sent && !self.regains_replicas(&declared.value)));
        if is_as_sent && self.rivals(&id).is_empty() {
            let facts = self.live.facts(resource, &id).await?;
            if facts.map_or(change.entry.is_spent(), |facts| facts.hash == change.entry.live) {
                return Ok(change);
            }
        }
        let live = self.live.get(resource, &id).await?;
        let owner = live.as_ref().and_then(fields::owner);
        let claim = self.claim(&declared.value, owner.clone())?;
        if matches!(claim, Claim::Cede) {
            return Ok(Change { work: Work::Cede, ..change });
        } else if is_as_sent && live.as_ref().is_some_and(|live| lens.hash(live) == change.entry.live) {
            return Ok(change);
        } else if is_as_sent && self.subject.resting.contains(&id) {
            return Ok(Change { work: Work::Rest, ..change });
        }

        let mut object = outgoing::labelled(&declared.value, &lens.project, self.subject.id);
        let Some(live) = live else {
            // For a new service the apply itself is the check, since nothing that runs can be left half changed.
            if self.subject.is_preview || (!self.is_repair && !self.subject.record.status.inputs.is_empty()) {
                let verdict = self.live.cluster.apply(resource, &object, true).await;
                change.note = verdict.err().map(|error| self.weigh(&object, &error)).transpose()?.flatten();
            }
            let work = Work::Apply { resource: resource.clone(), object, sent, take_over: None, replaces: None };
            return Ok(Change { verb: Some(Verb::Create), after: Some(declared.value.clone()), work, ..change });
        };
        if live.is_terminating() {
            let change = Change {
                verb: Some(Verb::Create),
                after: Some(declared.value.clone()),
                work: Work::AwaitDeletion,
                ..change
            };
            return Ok(change.noting("once the old one is gone"));
        }

        outgoing::keep_generated(&mut object, declared, &live, !is_as_sent && owner.is_some());
        declared.ignored().for_each(|pointer| outgoing::leave(&mut object, &live, pointer));
        if self.is_autoscaled(&id, &live).await? {
            outgoing::leave(&mut object, &live, "/spec/replicas");
        }
        let is_adoption = owner.is_none() && change.entry.uid != live.uid();
        change.entry.adopted |= !fields::was_written_by_towpath(&live);
        // Git says nothing of a stage's Namespace but its name, so the labels that others gave it stay.
        let managers =
            fields::taken_over(&live).filter(|_| is_adoption && !is_bare_namespace(self.subject.id, &declared.value));
        let take_over = managers.map(
            |managers| json!({"metadata": {"resourceVersion": live.resource_version(), "managedFields": managers}}),
        );

        let (after, replaces) = match self.foresee(resource, &object, take_over.is_some()).await {
            Ok(after) => (after, None),
            Err(error) if error.is(422) && IMMUTABLE.iter().any(|words| error.message.contains(words)) => {
                self.plan_recreation(resource, &mut object, &live, &error, &mut change).await?;
                (object.clone(), Some(live.uid().to_owned()))
            }
            Err(error) => {
                change.note = self.weigh(&object, &error)?;
                (overlaid(live.clone(), &object), None)
            }
        };
        change.verb = match claim {
            _ if replaces.is_some() => Some(Verb::Recreate),
            Claim::From(giver) => {
                change.note = Some(format!("from {giver}"));
                Some(Verb::Move)
            }
            _ if is_adoption => Some(Verb::Adopt),
            _ => (diff::essence(live.clone()) != diff::essence(after.clone())).then_some(Verb::Update),
        };
        if is_as_sent && change.verb == Some(Verb::Update) {
            let culprit =
                fields::displaced(&live, &after).map(|(manager, field)| format!("`{manager}` changed {field}"));
            change.note = culprit.or(change.note);
        }
        let work = Work::Apply {
            resource: resource.clone(),
            object,
            sent,
            take_over: take_over.filter(|_| replaces.is_none()),
            replaces,
        };
        Ok(Change { work, before: Some(live), after: Some(after), ..change })
    }

    /// The object as the server would store it.
    async fn foresee(&self, resource: &Resource, object: &Value, takes_over: bool) -> Result<Value, ApiError> {
        let mut after = self.live.cluster.apply(resource, object, true).await?;
        if !takes_over || !self.subject.is_preview {
            return Ok(after);
        }
        // Some of what goes with the earlier tool comes back as a default, and only the server knows what.
        fields::drop_predecessors_fields(&mut after);
        Ok(self.live.cluster.replace(resource, &after, true).await.unwrap_or(after))
    }

    async fn plan_recreation(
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
        let stake = holds::data_at_stake(id, live)
            .or(holds::is_marked_to_stay(live).then_some("an object that is marked to stay"));
        if let Some(stake) = stake.filter(|_| !holds::is_free_to_go(object)) {
            let hold =
                holds::single("recreate", format!("{id} {}", live.uid()), format!("recreating {id} destroys {stake}"));
            change.holds.extend(self.unconfirmed(hold));
        }
        change.note = Some(immutable_fields(&error.message));
        Ok(())
    }

    /// A dry run may fail only because something earlier in the same sync has not happened yet. That is no error.
    fn weigh(&self, object: &Value, error: &ApiError) -> Result<Option<String>> {
        let id = object.id();
        let lacks_namespace = error.is(404) && error.message.starts_with("namespaces ");
        let is_own_namespace = self.subject.wanted.is_some_and(|(wanted, _)| wanted.namespace == id.namespace);
        if lacks_namespace && !is_own_namespace && !self.is_coming(&Foundation::Namespace(id.namespace.clone())) {
            let problem = Problem::new(format!("{id} is in a namespace that does not exist"));
            return Err(problem.hint("declare the Namespace, or leave `namespace` out to use the service's"));
        }
        match error.code {
            _ if lacks_namespace => Ok(None),
            _ if self.is_coming(&Foundation::Kind(id.kind)) => {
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

    /// Whether this service or another is about to create or change it.
    fn is_coming(&self, foundation: &Foundation) -> bool {
        self.foundations.contains(foundation) || self.subject.surroundings.coming.contains_key(foundation)
    }

    async fn unserved(
        &self,
        declared: &Declared,
        change: Change,
        is_coming: bool,
        versions: &[Resource],
    ) -> Result<Change> {
        let before = match versions.first() {
            Some(resource) => self.live.get(resource, &change.id).await?,
            None => None,
        };
        let verb = Some(if before.is_some() { Verb::Update } else { Verb::Create });
        let after = Some(overlaid(before.clone().unwrap_or_default(), &declared.value));
        let hint = match versions {
            [] => "add its CustomResourceDefinition, or name the service that installs it in `dependsOn`".to_owned(),
            _ => format!("use {}", list(&versions.iter().map(|resource| &resource.api_version).collect::<Vec<_>>(), 3)),
        };
        let GroupKind { kind, .. } = &change.id.kind;
        let problem = Problem::new(format!("the cluster does not serve {kind} in {}", declared.value.api_version()))
            .at(declared.location())
            .hint(hint);
        // An operator from a dependency or an earlier wave may still define it.
        let has_earlier_wave = self
            .subject
            .wanted
            .is_some_and(|(_, rendered)| rendered.objects.iter().any(|other| other.wave() < change.wave));
        let may_arrive = versions.is_empty() && (has_earlier_wave || self.subject.surroundings.gate.is_some());
        let change = Change { verb, before, after, ..change };
        Ok(match self.subject.is_preview {
            true if is_coming => change,
            true if may_arrive => change.noting("not checked, since the cluster does not serve its kind yet"),
            _ => Change { work: Work::Impossible(problem), ..change },
        })
    }

    /// An object that is itself unchanged gets its `replicas` back when the service drops an autoscaler.
    fn regains_replicas(&self, object: &Value) -> bool {
        let is_dropped = |id: &ObjectId| {
            id.kind.group == "autoscaling" && self.declared_objects().all(|declared| declared.id() != *id)
        };
        !object.at("/spec/replicas").is_null() && self.inventory.keys().any(is_dropped)
    }

    async fn is_autoscaled(&self, id: &ObjectId, live: &Value) -> Result<bool> {
        let autoscalers =
            Resource::known("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers", true);
        let scales_it = |object: &Value| {
            let target = object.at("/spec/scaleTargetRef");
            object.text("/kind") == autoscalers.kind
                && object.text("/metadata/namespace") == id.namespace
                && (target.text("/kind"), target.text("/name")) == (&id.kind.kind, &id.name)
        };
        if live.at("/spec/replicas").is_null() {
            return Ok(false);
        } else if self.declared_objects().any(scales_it) {
            return Ok(true);
        }
        match self.live.cluster.list(&autoscalers, &Query::within(&id.namespace)).await {
            // One of the service's own that it no longer declares is on its way out.
            Ok(found) => Ok(found.iter().any(|object| scales_it(object) && !self.inventory.contains_key(&object.id()))),
            Err(error) => Err(error.while_trying(format_args!("look for an autoscaler of {id}"))),
        }
    }
}

/// A stand-in for the server's answer: maps merged, all else replaced.
fn overlaid(mut live: Value, object: &Value) -> Value {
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
