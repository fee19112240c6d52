//! Plans one object that Git declares: whether it is created, updated, recreated, adopted or left as it is.

use serde_json::Value;

use super::dry_run::{self, overlaid};
use super::ownership::{Ownership, is_bare_namespace};
use super::{Change, Planner, Prerequisite, Work, diff, fields, free_names, generated, outgoing, targets};
use towpath_core::object::{GroupKind, Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_crds::events::Verb;
use towpath_crds::{InventoryEntry, Role};
use towpath_kube::{Lookup, Resource};
use towpath_render::{Action, Declared, Phase};

/// A declared object that may have to be applied.
struct ApplyCandidate<'a> {
    declared: &'a Declared,
    resource: &'a Resource,
    /// The hash of the declared object, for the inventory.
    sent: String,
    /// Whether Git asks for what was sent last time, so that any difference is drift.
    is_as_sent: bool,
    /// Whether only a list, which may be stale, says that the object does not exist.
    is_presumed_absent: bool,
}

impl Planner<'_> {
    fn entry_for(&self, object: &Value, role: Role) -> InventoryEntry {
        let id = object.id();
        let is_plain_job = role.is_object() && id.kind.is_job();
        InventoryEntry {
            api_version: object.api_version().to_owned(),
            time_to_live: if is_plain_job { object.number(outgoing::TIME_TO_LIVE) } else { None },
            role,
            kind: id.kind.kind.clone(),
            namespace: id.namespace.clone(),
            name: id.name.clone(),
            kept_for_claims: Vec::new(),
            ..self.inventory.get(&id).map(|entry| InventoryEntry::clone(entry)).unwrap_or_default()
        }
    }

    pub(super) async fn plan_action(&self, action: &Action, phase: Phase) -> Result<Change> {
        let object = &action.object.value;
        let mut live = None;
        if let Lookup::Served(resource) = self.live.cluster.discovery().find(object.api_version(), &object.group_kind())
        {
            live = self.live.get(resource, &object.id()).await?;
            self.ownership(object, live.as_ref().and_then(fields::owner))
                .map_err(|problem| problem.at(action.object.location()))?;
        }
        let change = Change::new(self.entry_for(object, Role::Hook), Work::Hook(phase));
        Ok(match targets::why_they_run(object, live.as_ref()) {
            Some(why) => Change { verb: Some(Verb::Run), ..change }.with_note(why),
            None => {
                Change { verb: Some(Verb::Run), after: Some(object.clone()), ..change }.with_note(phase.to_string())
            }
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
        let id = change.id.clone();
        let summarizer = &self.live.summarizer;
        change.entry.generated |= id.kind.is_secret() && !declared.generated.is_empty();
        let is_coming = self.is_coming(&Prerequisite::Kind(id.kind.clone()));
        let cluster = &self.live.cluster;
        let mut discovery = cluster.discovery();
        if discovery.exactly(declared.value.api_version(), &id.kind).is_none() && !is_coming {
            discovery =
                cluster.discover().await.map_err(|error| error.while_trying("ask the cluster for its kinds"))?;
        }
        let Some(resource) = discovery.exactly(declared.value.api_version(), &id.kind) else {
            return self.plan_unserved_kind(declared, change, is_coming, discovery.versions(&id.kind)).await;
        };

        let inputs = self.input.wanted.map_or("", |(wanted, _)| &wanted.inputs);
        let sent = outgoing::sent_hash(declared, inputs, summarizer);
        if sent != change.entry.sent
            && !self.input.has_new_inputs()
            && let Some(problem) = self.unavailable_api_problem()
        {
            return Ok(Change { work: Work::Impossible(problem), ..change });
        }
        let is_as_sent = !change.entry.sent.is_empty()
            && (self.is_repair || (change.entry.sent == sent && !self.may_regain_replicas(&declared.value)));
        // The cache alone can show that nothing has changed, which saves a request.
        if is_as_sent && self.other_declarers(&id).is_empty() {
            let facts = self.live.facts(resource, &id).await?;
            if facts.map_or(change.entry.spent, |facts| facts.hash == change.entry.live) {
                return Ok(change);
            }
        }
        let is_presumed_absent = self.is_first_apply(&id) && self.live.free_names.is_free(cluster, resource, &id).await;
        let live = if is_presumed_absent { None } else { self.live.get(resource, &id).await? };
        let ownership = self.ownership(&declared.value, live.as_ref().and_then(fields::owner))?;
        if matches!(ownership, Ownership::BelongsToOther) {
            return Ok(Change { work: Work::LeaveToOwner, ..change });
        } else if is_as_sent && live.as_ref().is_some_and(|live| summarizer.hash(live) == change.entry.live) {
            return Ok(change);
        } else if is_as_sent && self.input.backed_off.contains(&id) {
            return Ok(Change { work: Work::BackOff, ..change });
        }

        let candidate = ApplyCandidate { declared, resource, sent, is_as_sent, is_presumed_absent };
        match live {
            None => self.plan_creation(candidate, change).await,
            Some(live) if live.is_terminating() => {
                let verb = Some(Verb::Create);
                let after = Some(declared.value.clone());
                Ok(Change { verb, after, work: Work::AwaitDeletion, ..change }.with_note("once the old one is gone"))
            }
            Some(live) => self.plan_update(candidate, live, ownership, change).await,
        }
    }

    /// Whether this is the first attempt to apply an object of a new service, so that it may be presumed absent.
    ///
    /// This is never true twice, since an object enters the inventory before it is applied. It is false for a
    /// service with hooks, because no hook may run on a presumption.
    fn is_first_apply(&self, id: &ObjectId) -> bool {
        !self.input.is_plan_only
            && self.input.record.status.inputs.is_empty()
            && self.input.wanted.is_some_and(|(_, rendered)| rendered.actions.is_empty())
            && !self.inventory.contains_key(id)
            && self.other_declarers(id).is_empty()
    }

    async fn plan_creation(&self, candidate: ApplyCandidate<'_>, mut change: Change) -> Result<Change> {
        let ApplyCandidate { declared, resource, sent, is_presumed_absent, .. } = candidate;
        let id = &change.id;
        self.refuse_second_state(id)?;
        targets::refuse_move(id, self.inventory.keys().filter(|other| !self.declared.contains(other)))?;
        if self.input.service_context.spent_jobs.get(id) == Some(&sent) {
            return Ok(Change { entry: InventoryEntry { sent, spent: true, ..change.entry.clone() }, ..change });
        }
        let mut object = outgoing::labelled(&declared.value, &self.live.summarizer.project, self.input.id);
        if is_presumed_absent {
            free_names::make_create_only(&mut object);
        }
        // For a new service the apply itself is the check, since nothing that runs can be left half changed.
        if self.input.is_plan_only || (!self.is_repair && !self.input.record.status.inputs.is_empty()) {
            let answer = self.live.cluster.apply(resource, &object, true).await;
            change.note = match answer {
                Ok(_) => None,
                Err(error) => self.judge_dry_run_error(&object, &error)?,
            };
        }
        change.note = change.note.or_else(|| targets::when_it_runs(&object));
        let work = Work::Apply { resource: resource.clone(), object, sent, preparation: None, replaces: None };
        Ok(Change { verb: Some(Verb::Create), after: Some(declared.value.clone()), work, ..change })
    }

    async fn plan_update(
        &self,
        candidate: ApplyCandidate<'_>,
        live: Value,
        ownership: Ownership,
        mut change: Change,
    ) -> Result<Change> {
        let ApplyCandidate { declared, resource, sent, is_as_sent, .. } = candidate;
        let id = change.id.clone();
        let has_owner = fields::owner(&live).is_some();
        let mut object = outgoing::labelled(&declared.value, &self.live.summarizer.project, self.input.id);
        let is_new_change = !is_as_sent && has_owner && self.input.has_new_inputs();
        generated::keep_generated(&mut object, declared, &live, is_new_change);
        for pointer in declared.ignored() {
            outgoing::leave(&mut object, &live, pointer);
        }
        if self.is_autoscaled(&id, &live).await? {
            outgoing::leave(&mut object, &live, "/spec/replicas");
        }
        let is_adoption = !has_owner && change.entry.uid != live.uid();
        // If the earlier record is lost or is another service's, nothing says who created the object. It then counts
        // as adopted.
        change.entry.adopted |=
            !fields::was_written_by_towpath(&live) || (has_owner && !self.inventory.contains_key(&id));
        // Git says nothing of a stage's Namespace but its name, so the labels that others gave it stay.
        let takes_over =
            (is_adoption || fields::was_prepared(&live)) && !is_bare_namespace(self.input.id, &declared.value);
        let preparation = dry_run::preparation(&object, &live, takes_over);

        let (mut after, replaces) = match self.dry_run_update(resource, &object, &live, preparation.as_ref()).await {
            Ok(after) => (after, None),
            Err(error) if dry_run::is_about_immutability(&error) => {
                self.plan_recreation(resource, &mut object, &live, &error, &mut change).await?;
                (object.clone(), Some(live.uid().to_owned()))
            }
            Err(error) => {
                change.note = self.judge_dry_run_error(&object, &error)?;
                (overlaid(live.clone(), &object), None)
            }
        };
        if let Some(seconds) = change.entry.time_to_live
            && !live.at(outgoing::TIME_TO_LIVE).is_null()
        {
            after.set(outgoing::TIME_TO_LIVE, seconds.into());
        }
        if replaces.is_none()
            && let Some(hold) = self.hold_on_update(&live, &after).await?
        {
            change.holds.extend(self.input.service_context.unconfirmed(hold));
        }
        change.verb = if replaces.is_some() {
            Some(Verb::Recreate)
        } else if let Ownership::MovesFrom(giver) = ownership {
            change.note = Some(format!("from {giver}"));
            Some(Verb::Move)
        } else if is_adoption {
            Some(Verb::Adopt)
        } else if diff::essence(live.clone()) != diff::essence(after.clone()) {
            Some(Verb::Update)
        } else {
            None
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
            preparation: if replaces.is_none() { preparation } else { None },
            replaces,
        };
        Ok(Change { work, before: Some(live), after: Some(after), ..change })
    }

    /// Refuses to move a TerraformState to another namespace. There it would start from an empty state, and create
    /// every resource a second time.
    fn refuse_second_state(&self, id: &ObjectId) -> Result<()> {
        if !id.kind.is_terraform_state() {
            return Ok(());
        }
        let is_left =
            |other: &&ObjectId| other.kind == id.kind && other.name == id.name && !self.declared.contains(other);
        match self.inventory.keys().find(is_left) {
            Some(ObjectId { namespace, .. }) => Err(Problem::new(format!(
                "its Terraform state cannot move out of namespace {namespace}"
            ))
            .hint(format!(
                "set `namespace: {namespace}` in the stage's metadata.yaml for it, or remove the service first"
            ))),
            None => Ok(()),
        }
    }

    /// Whether this service or another is about to create or change the prerequisite.
    pub(super) fn is_coming(&self, prerequisite: &Prerequisite) -> bool {
        let is_towpaths = |kind: &GroupKind| kind.is_infrastructure() && !self.live.cluster.discovery().serves(kind);
        (self.input.is_plan_only && matches!(prerequisite, Prerequisite::Kind(kind) if is_towpaths(kind)))
            || self.prerequisites.contains(prerequisite)
            || self.input.service_context.pending_prerequisites.contains_key(prerequisite)
    }

    /// Plans an object whose kind the cluster does not serve in the declared API version.
    async fn plan_unserved_kind(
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
            .input
            .wanted
            .is_some_and(|(_, rendered)| rendered.objects.iter().any(|other| other.wave() < change.wave));
        let may_arrive = versions.is_empty() && (has_earlier_wave || self.input.service_context.wait_reason.is_some());
        let change = Change { verb, before, after, ..change };
        if self.input.is_plan_only && is_coming {
            return Ok(change);
        }
        if self.input.is_plan_only && may_arrive {
            return Ok(change.with_note("not checked, since the cluster does not serve its kind yet"));
        }
        Ok(Change { work: Work::Impossible(problem), ..change })
    }
}
