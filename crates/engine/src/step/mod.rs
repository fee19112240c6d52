//! One step for one service: plan, carry out, judge health, and record how it stands.

mod holds;
mod record;
mod standing;
mod terraform;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::earlier_output::render_again;
use super::foresight::Foresight;
use super::targets::is_unclaimed;
use super::unit::{Declaration, has_lost_its_cluster};
use super::{Context, Revision};
use crate::sync::{Outcome, SuspensionCheck, Syncer, let_finished_jobs_expire};
use towpath_config::{ClusterRef, Placement};
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::{HealthState, Hold, Status};
use towpath_kube::{LatestProjectState, ProjectState, Record, Records, Suspension};
use towpath_plan::{self as plan, ClusterCache, Health, PlanInput, ServiceContext, ServicePlan};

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
    pub latest_project_state: Arc<LatestProjectState>,
    pub started: Instant,
    pub duty: Duty,
    pub cluster: ClusterRef,
    pub live: Result<Arc<ClusterCache>>,
    pub placement: Option<Arc<Placement>>,
    pub declaration: Result<Declaration, Vec<Problem>>,
    pub service_context: ServiceContext,
    pub suspension: Option<Suspension>,
    pub resting: HashSet<ObjectId>,
    pub fights: HashMap<ObjectId, String>,
    pub may_retry: bool,
    /// Whether it is the service's first in this run.
    pub is_first: bool,
    /// Whether a preview asks Terraform in any case.
    pub is_examined: bool,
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
    /// The project state, if it has a suspension that the scheduler has not heard of.
    pub newer_project_state: Option<ProjectState>,
}

impl Done {
    pub fn starting_from(record: Record, is_unsaved: bool) -> Self {
        let plan = ServicePlan::of(&record.spec.id());
        let (outcome, health) = (Outcome::Synced(None), Health::default());
        Self {
            record,
            is_unsaved,
            outcome,
            health,
            plan,
            repaired: Vec::new(),
            departed: None,
            is_removed: false,
            newer_project_state: None,
        }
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
                self.forget_all_but_kept_secrets();
                let expiry = self.expire_jobs(&live).await;
                self.judge_health(&live, &before).await;
                let outcome = expiry.map_or_else(Outcome::from, |()| outcome);
                match self.done.health.hold.clone().filter(|_| self.suspension.is_none()) {
                    Some(hold) if matches!(outcome, Outcome::Synced(_) | Outcome::Held) => {
                        self.done.plan.holds.push(hold);
                        Outcome::Held
                    }
                    _ => outcome,
                }
            }
            Err(problem) if is_unclaimed(&problem) && self.placement.is_some() => {
                self.done.plan.notes.push("it is deployed once its stage has claimed a cluster".to_owned());
                Outcome::Blocked(problem.message)
            }
            Err(problem) => {
                is_unreachable = true;
                problem.into()
            }
        };
        self.write_notes();
        self.describe(is_unreachable);
        if matches!(self.duty, Duty::Sync)
            && let Err(problem) = self.store(&before).await
        {
            (self.done.outcome, self.done.is_unsaved) = (problem.into(), true);
            self.describe(false);
        }
        if matches!(self.duty, Duty::Sync) {
            self.announce_standing().await;
        }
        self.done
    }

    fn id(&self) -> ServiceId {
        self.done.record.spec.id()
    }

    /// A removed service that comes back is installed anew, hooks included, even if a Secret has stayed for it.
    fn forget_all_but_kept_secrets(&mut self) {
        let status = &mut self.done.record.status;
        if self.placement.is_none() && status.has_only_kept_secrets() {
            let Status { inventory, conditions, .. } = std::mem::take(status);
            *status = Status { inventory, conditions, ..Status::default() };
        }
    }

    fn reached(&self) -> Result<Arc<ClusterCache>> {
        let live = self.live.clone()?;
        let record = &self.done.record;
        if self.placement.is_none()
            && record.spec.cluster.uid != live.cluster.uid
            && !has_lost_its_cluster(record, &self.cluster, &live.cluster.uid)
        {
            let ServiceId { stage, .. } = self.id();
            return Err(Problem::new(format!("its objects are not on the cluster that is now {}", self.cluster))
                .hint(format!("restore the old kubeconfig, or abandon them with `towpath forget --stage {stage}`")));
        }
        Ok(live)
    }

    async fn reconcile(&mut self, live: &Arc<ClusterCache>) -> Result<Outcome, Vec<Problem>> {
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
        let hold = self.settle_cluster(live).await?.or_else(|| self.downgrade_hold(&declaration));
        let hold = hold.or_else(|| self.rename_hold());
        let hold = match hold {
            None => self.pinned_module_hold(&declaration).await?,
            hold => hold,
        };
        self.done.plan.holds.extend(hold.clone());
        let lacks_outputs =
            declaration.lacks_outputs_of.as_ref().map(|other| format!("waiting for the outputs of {other}"));
        match (&hold, &self.service_context.gate) {
            _ if is_preview => {}
            (Some(_), _) => return Ok(Outcome::Held),
            (_, gate) if lacks_outputs.is_some() => {
                return Ok(Outcome::Blocked(gate.clone().or(lacks_outputs).unwrap_or_default()));
            }
            (_, Some(reason)) if declaration.prerequisites.is_empty() => return Ok(Outcome::Blocked(reason.clone())),
            _ => {}
        }
        let mut is_unchanged = false;
        if let Some(wanted) = &declaration.wanted
            && wanted.is_applied(&self.done.record.status)
        {
            // The two keys differ if an API has come or gone that the chart does not ask about.
            self.done.record.status.render_key.clone_from(&wanted.render_key);
            is_unchanged = self.done.record.status.has_only_its_own();
        }
        let status = &self.done.record.status;
        let has_work_left = is_preview
            && self.is_terraform()
            && (self.is_examined || !live.health(status.applied(), false).await?.is_good());
        if is_unchanged && !has_work_left && live.drifted(&status.inventory).await?.is_none() {
            self.note_version(&declaration, false);
            return Ok(Outcome::Synced(None));
        }
        self.plan_and_sync(live, &declaration, hold).await
    }

    async fn plan_and_sync(
        &mut self,
        live: &Arc<ClusterCache>,
        declaration: &Declaration,
        hold: Option<Hold>,
    ) -> Result<Outcome, Vec<Problem>> {
        let inputs = self.placement.as_ref().and_then(|placement| placement.inputs.as_ref().ok());
        let mut rendered = match (&declaration.rendered, inputs.zip(declaration.wanted.as_ref())) {
            (None, Some((inputs, wanted))) => Some(Arc::new(
                render_again(&self.context, live, &self.revision.project, inputs, wanted, &self.done.record.status)
                    .await?,
            )),
            (rendered, _) => rendered.clone(),
        };
        if let Some(rendered) =
            rendered.as_mut().filter(|rendered| rendered.all().any(|object| !object.generated.is_empty()))
        {
            plan::share_generated(live, Arc::make_mut(rendered), &self.service_context.dropped_secrets).await?;
        }
        let (id, record) = (self.id(), self.done.record.clone());
        let at_head =
            self.foresight.declarers(&self.context, live, &id.stage, self.objects_in_question(declaration)).await?;
        let subject = PlanInput {
            id: &id,
            record: &record,
            wanted: declaration.wanted.as_ref().zip(rendered.as_deref()),
            service_context: &self.service_context,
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
            if let Some(rendered) = &rendered {
                self.preview_terraform(declaration, rendered, &mut plan).await?;
            }
            self.done.plan = plan;
            return Ok(Outcome::Synced(None));
        }
        let check = SuspensionCheck { project_state: &self.latest_project_state, started: self.started };
        let syncer = Syncer::new(&self.context.home, live, &subject, &self.context.listener, self.may_retry, check);
        let synced = syncer.carry_out(&plan).await;
        self.done.newer_project_state = synced.newer_project_state;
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
        for (object, rivals) in
            self.service_context.rivals.iter().filter(|(object, _)| declaration.ids.contains(object))
        {
            let neighbours = rivals.iter().filter(|rival| rival.service.stage == id.stage && !rival.gives_way);
            for rival in neighbours.filter(|_| declaration.bare_namespace.as_ref() != Some(object)) {
                objects.entry(object.clone()).or_default().extend([rival.service.service.clone(), id.service.clone()]);
            }
        }
        let dropped =
            self.done.record.status.inventory.iter().filter(|entry| declaration.drops(entry)).map(|entry| entry.id());
        let dropped = dropped.filter(|object| !self.service_context.rivals.contains_key(object));
        objects.extend(dropped.filter(|_| !self.done.record.spec.departed).map(|object| (object, BTreeSet::new())));
        objects
    }

    async fn expire_jobs(&mut self, live: &ClusterCache) -> Result<()> {
        let is_acting = matches!(self.duty, Duty::Sync)
            && self.suspension.is_none()
            && self.done.newer_project_state.is_none()
            && self.done.record.spec.cluster.uid == live.cluster.uid;
        if is_acting { let_finished_jobs_expire(&self.context.home, live, &mut self.done.record).await } else { Ok(()) }
    }

    async fn judge_health(&mut self, live: &ClusterCache, before: &Record) {
        let record = &self.done.record;
        if matches!(self.duty, Duty::Preview) || record.spec.cluster.uid != live.cluster.uid {
            return;
        }
        let applied = record.status.applied();
        self.done.health = match applied.is_empty() && record.status.inputs.is_empty() {
            true if self.placement.is_none() && record.status.has_only_kept_secrets() => Health::healthy(),
            true => Health::new(HealthState::Missing, "nothing of it is applied"),
            // Pods have nothing to tell in the moment that their workload was applied.
            false => live.health(applied, before.status.inventory == record.status.inventory).await.unwrap_or_default(),
        };
    }
}
