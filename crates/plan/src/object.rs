//! Plans one declared object.

use serde_json::Value;

use super::ownership::{Ownership, is_bare_namespace};
use super::verdict::{self, overlaid};
use super::{Change, Planner, Prerequisite, Work, diff, fields, generated, outgoing, targets, vacancies};
use towpath_core::object::{GroupKind, Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::events::Verb;
use towpath_crds::{InventoryEntry, Role};
use towpath_kube::{Lookup, Resource};
use towpath_render::{Action, Declared, Phase};

/// A declared object that may have to be applied.
struct Sending<'a> {
    declared: &'a Declared,
    resource: &'a Resource,
    /// Its hash, for the inventory.
    sent: String,
    /// Whether Git asks for what was sent last time, so that any difference is drift.
    is_as_sent: bool,
    /// Whether only a list, which may be stale, says that it does not exist.
    is_presumed_absent: bool,
}

impl Planner<'_> {
    fn entry_for(&self, object: &Value, role: Role) -> InventoryEntry {
        let id = object.id();
        InventoryEntry {
            api_version: object.api_version().to_owned(),
            time_to_live: object.number(outgoing::TIME_TO_LIVE).filter(|_| role.is_object() && id.kind.is_job()),
            role,
            kind: id.kind.kind.clone(),
            namespace: id.namespace.clone(),
            name: id.name.clone(),
            kept_for_claims: Vec::new(),
            ..self.inventory.get(&id).map(|entry| InventoryEntry::clone(entry)).unwrap_or_default()
        }
    }

    pub(super) async fn plan_action(&self, action: &Action, phase: Phase) -> Result<Change> {
        let (object, mut live) = (&action.object.value, None);
        if let Lookup::Served(resource) = self.live.cluster.discovery().find(object.api_version(), &object.group_kind())
        {
            live = self.live.get(resource, &object.id()).await?;
            self.ownership(object, live.as_ref().and_then(fields::owner))
                .map_err(|problem| problem.at(action.object.location()))?;
        }
        let change = Change::new(self.entry_for(object, Role::Hook), Work::Hook(phase));
        Ok(match targets::why_they_run(object, live.as_ref()) {
            Some(why) => Change { verb: Some(Verb::Run), ..change }.noting(why),
            None => Change { verb: Some(Verb::Run), after: Some(object.clone()), ..change }.noting(phase.to_string()),
        })
    }

    pub(super) async fn plan_object(&self, declared: &Declared) -> Result<Change> {
        let change =
            Change { wave: declared.wave(), ..Change::new(self.entry_for(&declared.value, Role::Object), Work::None) };
        self.compare(declared, change)
            .await
            .map_err(|problem| if problem.is_transient { problem } else { problem.or_at(|| declared.location()) })
    }

    async fn compare(&self, declared: &Declared, mut change: Change) -> Result<Change> {
        let (id, summarizer) = (change.id.clone(), &self.live.summarizer);
        change.entry.generated |= id.kind.is_secret() && !declared.generated.is_empty();
        let is_coming = self.is_coming(&Prerequisite::Kind(id.kind.clone()));
        let (cluster, mut discovery) = (&self.live.cluster, self.live.cluster.discovery());
        if discovery.exactly(declared.value.api_version(), &id.kind).is_none() && !is_coming {
            discovery =
                cluster.discover().await.map_err(|error| error.while_trying("ask the cluster for its kinds"))?;
        }
        let Some(resource) = discovery.exactly(declared.value.api_version(), &id.kind) else {
            return self.unserved(declared, change, is_coming, discovery.versions(&id.kind)).await;
        };

        let inputs = self.subject.wanted.map_or("", |(wanted, _)| &wanted.inputs);
        let sent = outgoing::sent_hash(declared, inputs, summarizer);
        if sent != change.entry.sent
            && !self.subject.has_new_inputs()
            && let Some(problem) = self.unavailable_api_problem()
        {
            return Ok(Change { work: Work::Impossible(problem), ..change });
        }
        let is_as_sent = !change.entry.sent.is_empty()
            && (self.is_repair || (change.entry.sent == sent && !self.may_regain_replicas(&declared.value)));
        if is_as_sent && self.rivals(&id).is_empty() {
            let facts = self.live.facts(resource, &id).await?;
            if facts.map_or(change.entry.spent, |facts| facts.hash == change.entry.live) {
                return Ok(change);
            }
        }
        let is_presumed_absent = self.is_first_sending(&id) && self.live.vacancies.has(cluster, resource, &id).await;
        let live = if is_presumed_absent { None } else { self.live.get(resource, &id).await? };
        let ownership = self.ownership(&declared.value, live.as_ref().and_then(fields::owner))?;
        if matches!(ownership, Ownership::Cede) {
            return Ok(Change { work: Work::Cede, ..change });
        } else if is_as_sent && live.as_ref().is_some_and(|live| summarizer.hash(live) == change.entry.live) {
            return Ok(change);
        } else if is_as_sent && self.subject.resting.contains(&id) {
            return Ok(Change { work: Work::Rest, ..change });
        }

        let sending = Sending { declared, resource, sent, is_as_sent, is_presumed_absent };
        match live {
            None => self.plan_creation(sending, change).await,
            Some(live) if live.is_terminating() => {
                let (verb, after) = (Some(Verb::Create), Some(declared.value.clone()));
                Ok(Change { verb, after, work: Work::AwaitDeletion, ..change }.noting("once the old one is gone"))
            }
            Some(live) => self.plan_update(sending, live, ownership, change).await,
        }
    }

    /// Never true twice, since an identity is put on record before it is applied. No hook may run on a presumption.
    fn is_first_sending(&self, id: &ObjectId) -> bool {
        !self.subject.is_preview
            && self.subject.record.status.inputs.is_empty()
            && self.subject.wanted.is_some_and(|(_, rendered)| rendered.actions.is_empty())
            && !self.inventory.contains_key(id)
            && self.rivals(id).is_empty()
    }

    async fn plan_creation(&self, sending: Sending<'_>, mut change: Change) -> Result<Change> {
        let Sending { declared, resource, sent, is_presumed_absent, .. } = sending;
        let id = &change.id;
        self.refuse_second_state(id)?;
        targets::refuse_move(id, self.inventory.keys().filter(|other| !self.declared.contains(other)))?;
        if self.subject.service_context.spent_jobs.get(id) == Some(&sent) {
            return Ok(Change { entry: InventoryEntry { sent, spent: true, ..change.entry.clone() }, ..change });
        }
        let mut object = outgoing::labelled(&declared.value, &self.live.summarizer.project, self.subject.id);
        if is_presumed_absent {
            vacancies::only_if_vacant(&mut object);
        }
        // For a new service the apply itself is the check, since nothing that runs can be left half changed.
        if self.subject.is_preview || (!self.is_repair && !self.subject.record.status.inputs.is_empty()) {
            let verdict = self.live.cluster.apply(resource, &object, true).await;
            change.note = verdict.err().map(|error| self.weigh(&object, &error)).transpose()?.flatten();
        }
        change.note = change.note.or_else(|| targets::when_it_runs(&object));
        let work = Work::Apply { resource: resource.clone(), object, sent, preparation: None, replaces: None };
        Ok(Change { verb: Some(Verb::Create), after: Some(declared.value.clone()), work, ..change })
    }

    async fn plan_update(
        &self,
        sending: Sending<'_>,
        live: Value,
        ownership: Ownership,
        mut change: Change,
    ) -> Result<Change> {
        let Sending { declared, resource, sent, is_as_sent, .. } = sending;
        let (id, has_owner) = (change.id.clone(), fields::owner(&live).is_some());
        let mut object = outgoing::labelled(&declared.value, &self.live.summarizer.project, self.subject.id);
        let is_new_change = !is_as_sent && has_owner && self.subject.has_new_inputs();
        generated::keep_generated(&mut object, declared, &live, is_new_change);
        declared.ignored().for_each(|pointer| outgoing::leave(&mut object, &live, pointer));
        if self.is_autoscaled(&id, &live).await? {
            outgoing::leave(&mut object, &live, "/spec/replicas");
        }
        let is_adoption = !has_owner && change.entry.uid != live.uid();
        // Where an earlier record is lost or another's, nothing says any more who made it.
        change.entry.adopted |=
            !fields::was_written_by_towpath(&live) || (has_owner && !self.inventory.contains_key(&id));
        // Git says nothing of a stage's Namespace but its name, so the labels that others gave it stay.
        let takes_over =
            (is_adoption || fields::was_prepared(&live)) && !is_bare_namespace(self.subject.id, &declared.value);
        let preparation = verdict::preparation(&object, &live, takes_over);

        let (mut after, replaces) = match self.foresee(resource, &object, &live, preparation.as_ref()).await {
            Ok(after) => (after, None),
            Err(error) if verdict::is_about_immutability(&error) => {
                self.plan_recreation(resource, &mut object, &live, &error, &mut change).await?;
                (object.clone(), Some(live.uid().to_owned()))
            }
            Err(error) => {
                change.note = self.weigh(&object, &error)?;
                (overlaid(live.clone(), &object), None)
            }
        };
        if let Some(seconds) = change.entry.time_to_live.filter(|_| !live.at(outgoing::TIME_TO_LIVE).is_null()) {
            after.set(outgoing::TIME_TO_LIVE, seconds.into());
        }
        if replaces.is_none()
            && let Some(hold) = self.hold_on_update(&live, &after).await?
        {
            change.holds.extend(self.subject.service_context.unconfirmed(hold));
        }
        change.verb = match ownership {
            _ if replaces.is_some() => Some(Verb::Recreate),
            Ownership::From(giver) => {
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
            preparation: preparation.filter(|_| replaces.is_none()),
            replaces,
        };
        Ok(Change { work, before: Some(live), after: Some(after), ..change })
    }

    /// In another namespace it would start from an empty state, and make everything a second time.
    fn refuse_second_state(&self, id: &ObjectId) -> Result<()> {
        let is_left =
            |other: &&ObjectId| other.kind == id.kind && other.name == id.name && !self.declared.contains(other);
        match self.inventory.keys().filter(|_| id.kind.is_terraform_state()).find(is_left) {
            Some(ObjectId { namespace, .. }) => Err(Problem::new(format!(
                "its Terraform state cannot move out of namespace {namespace}"
            ))
            .hint(format!(
                "set `namespace: {namespace}` in the stage's metadata.yaml for it, or remove the service first"
            ))),
            None => Ok(()),
        }
    }

    /// Whether this service or another is about to create or change it.
    pub(super) fn is_coming(&self, prerequisite: &Prerequisite) -> bool {
        let is_towpaths = |kind: &GroupKind| kind.is_infrastructure() && !self.live.cluster.discovery().serves(kind);
        (self.subject.is_preview && matches!(prerequisite, Prerequisite::Kind(kind) if is_towpaths(kind)))
            || self.prerequisites.contains(prerequisite)
            || self.subject.service_context.coming.contains_key(prerequisite)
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
            [] => {
                "add its CustomResourceDefinition, mend the service that has it, or name its installer in `dependsOn`"
                    .to_owned()
            }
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
        let may_arrive = versions.is_empty() && (has_earlier_wave || self.subject.service_context.gate.is_some());
        let change = Change { verb, before, after, ..change };
        Ok(match self.subject.is_preview {
            true if is_coming => change,
            true if may_arrive => change.noting("not checked, since the cluster does not serve its kind yet"),
            _ => Change { work: Work::Impossible(problem), ..change },
        })
    }
}
