//! One step for one service: plan, carry out, judge health, and record how it stands.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use chrono::{SecondsFormat, Utc};

use super::foresight::Foresight;
use super::index::relocation_subject;
use super::unit::Declaration;
use super::{Context, Revision, declare};
use crate::cluster::{Record, Records, Suspension};
use crate::config::{ClusterRef, Placement};
use crate::events::Event;
use crate::object::{ObjectId, ServiceId};
use crate::plan::{self, Health, Live, ServicePlan, Subject, Surroundings};
use crate::problem::{Problem, Result};
use crate::resources::{ClusterRecord, Condition, HealthState, Hold, Role, Status, SyncState};
use crate::sync::{Outcome, Syncer, let_finished_jobs_expire};

const LONGEST_MESSAGE: usize = 1500;

pub enum Duty {
    Sync,
    Preview,
    /// It is outside the command's scope, and only its health matters.
    Observe,
}

pub struct Step {
    pub context: Context,
    pub revision: Revision,
    pub foresight: Arc<Foresight>,
    pub duty: Duty,
    pub cluster: ClusterRef,
    pub live: Result<Arc<Live>>,
    pub placement: Option<Arc<Placement>>,
    pub declaration: Result<Declaration, Vec<Problem>>,
    pub surroundings: Surroundings,
    pub suspension: Option<Suspension>,
    pub resting: HashSet<ObjectId>,
    pub fights: HashMap<ObjectId, String>,
    pub may_retry: bool,
    /// Whether it is the service's first in this run.
    pub is_first: bool,
    pub done: Done,
}

/// Starts as how the service stood, and ends as how it stands.
pub struct Done {
    pub record: Record,
    pub is_unsaved: bool,
    pub outcome: Outcome,
    pub health: Health,
    pub plan: ServicePlan,
    pub repaired: Vec<(ObjectId, Option<String>)>,
    /// The record of what stays on the old cluster, once a move is confirmed.
    pub departed: Option<Record>,
    pub is_removed: bool,
}

impl Done {
    pub fn starting_from(record: Record, is_unsaved: bool) -> Self {
        let plan = ServicePlan::of(&record.spec.id());
        let (outcome, health) = (Outcome::Synced(None), Health::default());
        Self { record, is_unsaved, outcome, health, plan, repaired: Vec::new(), departed: None, is_removed: false }
    }
}

impl Step {
    pub async fn run(mut self) -> Done {
        let before = self.done.record.clone();
        self.done.plan.live_version = before.status.version.clone();
        self.done.plan.version =
            self.placement.as_ref().map(|placement| placement.version.name.clone()).unwrap_or_default();
        self.done.record.spec.version = self.done.plan.version.clone();

        let mut is_unreachable = false;
        self.done.outcome = match self.reached() {
            _ if self.placement.is_none() && before.status.inventory.is_empty() && self.suspension.is_none() => {
                Outcome::Synced(None)
            }
            Ok(live) => {
                let outcome = self.reconcile(&live).await.unwrap_or_else(Outcome::Failed);
                let expiry = self.expire_jobs(&live).await;
                self.judge_health(&live, &before).await;
                expiry.map_or_else(Outcome::from, |()| outcome)
            }
            Err(problem) => {
                is_unreachable = true;
                problem.into()
            }
        };
        self.describe(is_unreachable);
        if matches!(self.duty, Duty::Sync)
            && let Err(problem) = self.store(&before).await
        {
            (self.done.outcome, self.done.is_unsaved) = (problem.into(), true);
            self.describe(false);
        }
        self.done
    }

    fn id(&self) -> ServiceId {
        self.done.record.spec.id()
    }

    fn reached(&self) -> Result<Arc<Live>> {
        let live = self.live.clone()?;
        if self.placement.is_none() && self.done.record.spec.cluster.uid != live.cluster.uid {
            let ServiceId { stage, .. } = self.id();
            return Err(Problem::new(format!("its objects are not on the cluster that is now {}", self.cluster))
                .hint(format!("restore the old kubeconfig, or abandon them with `towpath forget --stage {stage}`")));
        }
        Ok(live)
    }

    async fn reconcile(&mut self, live: &Arc<Live>) -> Result<Outcome, Vec<Problem>> {
        if let Some(suspension) = &self.suspension {
            self.done.plan = ServicePlan { notes: vec![suspension.to_string()], ..ServicePlan::of(&self.id()) };
            return Ok(Outcome::Synced(None));
        } else if matches!(self.duty, Duty::Observe) {
            return Ok(Outcome::Synced(None));
        }
        let declaration = self.declaration.clone()?;
        let is_preview = matches!(self.duty, Duty::Preview);
        if self.done.is_unsaved && !is_preview {
            // What is applied next relies on the inventory being stored.
            Records(&self.context.home).save(&mut self.done.record).await?;
            self.done.is_unsaved = false;
        }
        for entry in
            self.done.record.status.inventory.iter_mut().filter(|_| self.surroundings.holds.mass_prune.is_some())
        {
            entry.in_mass_prune = declaration.drops(entry);
        }
        let hold = self.hold_on_everything(live, &declaration).await?;
        self.done.plan.holds.extend(hold.clone());
        match (&hold, &self.surroundings.gate) {
            _ if is_preview => {}
            (Some(_), _) => return Ok(Outcome::Held),
            (_, Some(reason)) if declaration.foundations.is_empty() => return Ok(Outcome::Blocked(reason.clone())),
            _ => {}
        }
        let status = &self.done.record.status;
        let is_unchanged = declaration.wanted.as_ref().is_some_and(|wanted| wanted.render_key == status.render_key)
            && status.inventory.iter().all(|entry| matches!(entry.role, Role::Object | Role::Hook));
        if is_unchanged && live.drifted(&status.inventory).await?.is_none() {
            self.note_version(&declaration, false);
            return Ok(Outcome::Synced(None));
        }
        self.plan_and_sync(live, &declaration, hold).await
    }

    /// Settles which cluster the record is about, and finds the hold, if any, that stops the whole service.
    async fn hold_on_everything(&mut self, live: &Live, declaration: &Declaration) -> Result<Option<Hold>> {
        let (id, around, record) = (self.id(), &self.surroundings, &mut self.done.record);
        let unconfirmed = |hold: &Hold| !hold.steps.iter().all(|step| around.confirmed.contains(step));
        let mut hold = None;
        if !record.status.inventory.is_empty() && record.spec.cluster.uid != live.cluster.uid {
            let subject = relocation_subject(&id, &record.spec.cluster.uid, &live.cluster.uid);
            let undecided = || Problem::new("its cluster has just changed").hint("try again");
            hold = Some(around.holds.relocation.as_ref().ok_or_else(undecided)?.over(&subject)).filter(unconfirmed);
            if matches!(self.duty, Duty::Sync) {
                if hold.is_some() {
                    return Ok(hold);
                }
                let mut departed = Record::new(record.spec.clone(), record.status.clone());
                departed.spec.departed = true;
                Records(&self.context.home).save(&mut departed).await?;
                self.done.departed = Some(departed);
            }
            record.status = Status::default();
        }
        record.spec.cluster = ClusterRecord {
            kubeconfig_secret: self.cluster.secret().map(str::to_owned),
            uid: live.cluster.uid.clone(),
        };

        let is_changed = declaration.wanted.as_ref().is_some_and(|wanted| wanted.inputs != record.status.inputs);
        let downgrade = declaration.rewind.as_ref().and_then(|rewind| rewind.downgrade.as_ref()).filter(|_| is_changed);
        let rewound = around
            .holds
            .rewind
            .as_ref()
            .zip(downgrade)
            .map(|(shared, downgrade)| shared.over(&format!("{id} {downgrade}")));
        // A later commit on the rewound branch no longer precedes the applied one, and must not end the hold.
        if let Some(wanted) = declaration.wanted.as_ref().filter(|_| rewound.is_some()) {
            record.status.remember_inputs(wanted.inputs.clone());
        }
        Ok(hold.or(rewound.filter(unconfirmed)))
    }

    async fn plan_and_sync(
        &mut self,
        live: &Arc<Live>,
        declaration: &Declaration,
        hold: Option<Hold>,
    ) -> Result<Outcome, Vec<Problem>> {
        let inputs = self.placement.as_ref().and_then(|placement| placement.inputs.as_ref().ok());
        let mut rendered = match (&declaration.rendered, inputs.zip(declaration.wanted.as_ref())) {
            (None, Some((inputs, wanted))) => {
                Some(Arc::new(declare::render(&self.context, live, inputs, wanted.is_upgrade).await?))
            }
            (rendered, _) => rendered.clone(),
        };
        if let Some(rendered) =
            rendered.as_mut().filter(|rendered| rendered.all().any(|object| !object.generated.is_empty()))
        {
            plan::share_generated(live, Arc::make_mut(rendered)).await?;
        }
        let (id, record) = (self.id(), self.done.record.clone());
        let at_head =
            self.foresight.declarers(&self.context, live, &id.stage, self.objects_in_question(declaration)).await?;
        let subject = Subject {
            id: &id,
            record: &record,
            wanted: declaration.wanted.as_ref().zip(rendered.as_deref()),
            surroundings: &self.surroundings,
            at_head: &at_head,
            resting: &self.resting,
            is_preview: matches!(self.duty, Duty::Preview),
        };
        let mut plan = plan::plan(live, &subject).await;
        (plan.live_version, plan.version) = (self.done.plan.live_version.clone(), self.done.plan.version.clone());
        if let Some(hold) = hold {
            plan.changes.iter_mut().for_each(|change| change.holds.push(hold.clone()));
            plan.holds = plan::holds::merged(plan.holds.iter().chain([&hold]));
        }
        if subject.is_preview {
            self.done.plan = plan;
            return Ok(Outcome::Synced(None));
        }
        let synced = Syncer::new(&self.context.home, live, &subject, &self.context.listener, self.may_retry)
            .carry_out(&plan)
            .await;
        (self.done.record, self.done.repaired, self.done.plan.holds) = (synced.record, synced.repaired, plan.holds);
        if synced.is_complete {
            self.note_version(declaration, !subject.is_repair());
        }
        Ok(synced.outcome)
    }

    /// What it drops or shares, each with the services of its stage that declare it.
    fn objects_in_question(&self, declaration: &Declaration) -> BTreeMap<ObjectId, BTreeSet<String>> {
        let id = self.id();
        let mut objects: BTreeMap<ObjectId, BTreeSet<String>> = BTreeMap::new();
        for (object, rivals) in self.surroundings.rivals.iter().filter(|(object, _)| declaration.ids.contains(object)) {
            let neighbours = rivals.iter().filter(|rival| rival.service.stage == id.stage && !rival.gives_way);
            for rival in neighbours.filter(|_| declaration.bare_namespace.as_ref() != Some(object)) {
                objects.entry(object.clone()).or_default().extend([rival.service.service.clone(), id.service.clone()]);
            }
        }
        let dropped =
            self.done.record.status.inventory.iter().filter(|entry| declaration.drops(entry)).map(|entry| entry.id());
        let dropped = dropped.filter(|object| !self.surroundings.rivals.contains_key(object));
        objects.extend(dropped.filter(|_| !self.done.record.spec.departed).map(|object| (object, BTreeSet::new())));
        objects
    }

    /// Commits are noted only when something was applied, so that an unrelated push causes no write.
    fn note_version(&mut self, declaration: &Declaration, was_applied: bool) {
        let (Some(placement), record) = (&self.placement, &mut self.done.record) else { return };
        let (status, head) = (&mut record.status, self.revision.head());
        let is_new = was_applied
            || self.revision.is_rewound()
            || status.version != placement.version.name
            || status.head.is_empty();
        if is_new || placement.version.commit.is_some() {
            placement.version.commit.as_deref().unwrap_or(head).clone_into(&mut status.commit);
        }
        // While deletions from a rewound head are outstanding, the old head is what keeps them held.
        let is_outstanding =
            declaration.rewind.is_some() && status.inventory.iter().any(|entry| entry.role == Role::Leftover);
        if (is_new || declaration.rewind.is_some()) && !is_outstanding {
            head.clone_into(&mut status.head);
        }
        status.version = placement.version.name.clone();
        record.spec.depends_on = placement.dependencies().map(ToString::to_string).collect();
    }

    async fn expire_jobs(&mut self, live: &Live) -> Result<()> {
        let is_acting = matches!(self.duty, Duty::Sync)
            && self.suspension.is_none()
            && self.done.record.spec.cluster.uid == live.cluster.uid;
        if is_acting { let_finished_jobs_expire(&self.context.home, live, &mut self.done.record).await } else { Ok(()) }
    }

    async fn judge_health(&mut self, live: &Live, before: &Record) {
        let record = &self.done.record;
        if matches!(self.duty, Duty::Preview) || record.spec.cluster.uid != live.cluster.uid {
            return;
        }
        let applied: Vec<_> =
            record.status.inventory.iter().filter(|entry| entry.role.is_object() && !entry.uid.is_empty()).collect();
        self.done.health = match applied.is_empty() && record.status.inputs.is_empty() {
            true => Health::new(HealthState::Missing, "nothing of it is applied"),
            // Pods have nothing to tell in the moment that their workload was applied.
            false => live.health(applied, before.status.inventory == record.status.inventory).await.unwrap_or_default(),
        };
    }

    fn describe(&mut self, is_unreachable: bool) {
        let Done { record, outcome, health, plan, .. } = &mut self.done;
        let (sync, reason) = match (&*outcome, &self.suspension) {
            (Outcome::Failed(problems), _) => {
                let first = problems.first().map(ToString::to_string).unwrap_or_default();
                let more =
                    if problems.len() > 1 { format!(" (and {} more)", problems.len() - 1) } else { String::new() };
                plan.problems = problems.clone();
                (if is_unreachable { SyncState::Unreachable } else { SyncState::Failed }, first + &more)
            }
            (_, Some(suspension)) => (SyncState::Suspended, suspension.to_string()),
            (Outcome::Synced(note), _) => (
                SyncState::Synced,
                Some(health.message.clone()).filter(|why| !why.is_empty()).or(note.clone()).unwrap_or_default(),
            ),
            (Outcome::Replan, _) => (SyncState::Syncing, String::new()),
            (Outcome::Waiting(reason) | Outcome::Blocked(reason), _) => (SyncState::Waiting, reason.clone()),
            (Outcome::Held, _) => (
                SyncState::Held,
                plan.holds
                    .iter()
                    .map(|hold| format!("hold {}: {}", hold.id, hold.reason))
                    .collect::<Vec<_>>()
                    .join("; "),
            ),
            (Outcome::Contested(objects), _) => {
                (SyncState::Drifted, objects.iter().find_map(|id| self.fights.get(id)).cloned().unwrap_or_default())
            }
        };
        let status = &mut record.status;
        (status.sync, status.health, status.holds) = (sync, health.state, plan.holds.clone());
        status.message = reason.chars().take(LONGEST_MESSAGE).collect();
        set_ready(status);
    }

    async fn store(&mut self, before: &Record) -> Result<()> {
        let (records, done) = (Records(&self.context.home), &mut self.done);
        if self.placement.is_none() && done.record.status.inventory.is_empty() && self.suspension.is_none() {
            records.delete(&done.record).await?;
            done.is_removed = true;
            return Ok(());
        }
        if done.is_unsaved || done.record != *before || done.record.uid.is_empty() {
            records.save(&mut done.record).await?;
            done.is_unsaved = false;
        }
        let Status { sync, health, message, .. } = done.record.status.clone();
        let is_old_trouble = self.is_first && !message.is_empty();
        if is_old_trouble
            || (sync, health, &message) != (before.status.sync, before.status.health, &before.status.message)
        {
            (self.context.listener)(Event::State { service: done.record.spec.id(), sync, health, message });
        }
        Ok(())
    }
}

fn set_ready(status: &mut Status) {
    let is_ready = status.sync == SyncState::Synced && status.health == HealthState::Healthy;
    let ready = if is_ready { "True" } else { "False" };
    let since = status
        .conditions
        .first()
        .filter(|condition| condition.status == ready)
        .map(|condition| condition.last_transition_time.clone());
    status.conditions = vec![Condition {
        kind: "Ready".to_owned(),
        status: ready.to_owned(),
        reason: if status.sync == SyncState::Synced { status.health.to_string() } else { status.sync.to_string() },
        message: status.message.clone(),
        last_transition_time: since.unwrap_or_else(|| Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true)),
    }];
}
