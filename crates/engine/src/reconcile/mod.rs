//! Reconciles one service once: plans it, carries the plan out, judges its health, and records the result.

mod holds;
mod progress;
mod record;
mod terraform;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::earlier_output::render_again;
use super::head_declarations::HeadDeclarations;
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReconcileMode {
    /// The plan is carried out, and the service's record is saved.
    Sync,
    /// The plan is only made for display.
    Plan,
    /// The service is outside the command's scope, and only its health matters.
    Observe,
}

/// Everything that one reconcile needs. It owns its data, since it runs as a task apart from the scheduler.
pub struct Reconcile {
    pub context: Context,
    pub revision: Revision,
    pub head_declarations: Arc<HeadDeclarations>,
    pub latest_project_state: Arc<LatestProjectState>,
    pub started: Instant,
    pub mode: ReconcileMode,
    pub cluster: ClusterRef,
    pub live: Result<Arc<ClusterCache>>,
    pub placement: Option<Arc<Placement>>,
    pub declaration: Result<Declaration, Vec<Problem>>,
    pub service_context: ServiceContext,
    pub suspension: Option<Suspension>,
    /// The objects that someone keeps changing, and that are not repaired this time.
    pub backed_off: HashSet<ObjectId>,
    /// What to tell people about each of those objects.
    pub drift_explanations: HashMap<ObjectId, String>,
    pub may_retry: bool,
    /// Whether this is the service's first reconcile in this run.
    pub is_first: bool,
    /// Whether a plan runs Terraform even if the service is unchanged and healthy.
    pub is_examined: bool,
    pub result: ReconcileResult,
}

/// The service's state. It starts as the state before the reconcile, and is updated as the reconcile goes on.
pub struct ReconcileResult {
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

impl ReconcileResult {
    pub fn starting_from(record: Record, is_unsaved: bool) -> Self {
        let plan = ServicePlan::of(&record.spec.id());
        Self {
            record,
            is_unsaved,
            outcome: Outcome::Synced(None),
            health: Health::default(),
            plan,
            repaired: Vec::new(),
            departed: None,
            is_removed: false,
            newer_project_state: None,
        }
    }
}

impl Reconcile {
    pub async fn run(mut self) -> ReconcileResult {
        let before = self.result.record.clone();
        self.result.plan.live_version = before.status.version.clone();
        self.result.plan.version =
            self.placement.as_ref().map(|placement| placement.version.name.clone()).unwrap_or_default();
        self.result.record.spec.version = self.result.plan.version.clone();

        let mut is_unreachable = false;
        self.result.outcome = match self.reached() {
            _ if self.placement.is_none() && before.status.inventory.is_empty() && self.suspension.is_none() => {
                Outcome::Synced(None)
            }
            Ok(live) => self.reconcile_and_judge(&live, &before).await,
            Err(problem) if is_unclaimed(&problem) && self.placement.is_some() => {
                self.result.plan.notes.push("it is deployed once its stage has claimed a cluster".to_owned());
                Outcome::Blocked(problem.message)
            }
            Err(problem) => {
                is_unreachable = true;
                problem.into()
            }
        };
        self.write_notes();
        self.update_status(is_unreachable);
        if self.mode == ReconcileMode::Sync {
            if let Err(problem) = self.store(&before).await {
                self.result.outcome = problem.into();
                self.result.is_unsaved = true;
                self.update_status(false);
            }
            self.announce_progress().await;
        }
        self.result
    }

    async fn reconcile_and_judge(&mut self, live: &Arc<ClusterCache>, before: &Record) -> Outcome {
        let mut outcome = self.reconcile(live).await.unwrap_or_else(Outcome::Failed);
        self.forget_all_but_kept_secrets();
        if let Err(problem) = self.expire_jobs(live).await {
            outcome = problem.into();
        }
        self.judge_health(live, before).await;

        // Judging health can find a hold too, such as that of a Terraform plan which waits for confirmation.
        if let Some(hold) = &self.result.health.hold
            && self.suspension.is_none()
            && matches!(outcome, Outcome::Synced(_) | Outcome::Held)
        {
            self.result.plan.holds.push(hold.clone());
            return Outcome::Held;
        }
        outcome
    }

    fn id(&self) -> ServiceId {
        self.result.record.spec.id()
    }

    /// A removed service that comes back is installed anew, hooks included, even if a Secret has stayed for it.
    fn forget_all_but_kept_secrets(&mut self) {
        let status = &mut self.result.record.status;
        if self.placement.is_none() && status.has_only_kept_secrets() {
            let Status { inventory, conditions, .. } = std::mem::take(status);
            *status = Status { inventory, conditions, ..Status::default() };
        }
    }

    /// Returns the service's cluster. A removed service is refused any other cluster than the one that has its objects.
    fn reached(&self) -> Result<Arc<ClusterCache>> {
        let live = self.live.clone()?;
        let record = &self.result.record;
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
            self.result.plan = ServicePlan { notes: vec![suspension.to_string()], ..ServicePlan::of(&self.id()) };
            return Ok(Outcome::Synced(None));
        } else if matches!(self.mode, ReconcileMode::Observe) {
            return Ok(Outcome::Synced(None));
        }
        let declaration = self.declaration.clone()?;
        let is_plan_only = matches!(self.mode, ReconcileMode::Plan);
        if self.result.is_unsaved && !is_plan_only {
            // What is applied next relies on the inventory being stored.
            Records(&self.context.home).save(&mut self.result.record).await?;
            self.result.is_unsaved = false;
        }
        let hold = self.hold_on_whole_service(live, &declaration).await?;
        self.result.plan.holds.extend(hold.clone());
        if !is_plan_only {
            if hold.is_some() {
                return Ok(Outcome::Held);
            }
            if let Some(reason) = self.reason_to_block(&declaration) {
                return Ok(Outcome::Blocked(reason));
            }
        }

        // A service that Git has not changed and that has not drifted needs no render and no plan.
        let mut is_unchanged = false;
        if let Some(wanted) = &declaration.wanted
            && wanted.is_applied(&self.result.record.status)
        {
            // The two keys differ if an API has come or gone that the chart does not ask about.
            self.result.record.status.render_key.clone_from(&wanted.render_key);
            is_unchanged = self.result.record.status.has_only_its_own();
        }
        let status = &self.result.record.status;
        let has_work_left = is_plan_only
            && self.is_terraform()
            && (self.is_examined || !live.health(status.applied(), false).await?.is_good());
        if is_unchanged && !has_work_left && live.drifted(&status.inventory).await?.is_none() {
            self.note_version(&declaration, false);
            return Ok(Outcome::Synced(None));
        }
        self.plan_and_sync(live, &declaration, hold).await
    }

    /// Says which other service must go first, if this one can apply nothing until then.
    fn reason_to_block(&self, declaration: &Declaration) -> Option<String> {
        let dependency_wait = &self.service_context.wait_reason;
        if let Some(other) = &declaration.lacks_outputs_of {
            return Some(dependency_wait.clone().unwrap_or_else(|| format!("waiting for the outputs of {other}")));
        }
        // Namespaces and custom resource definitions are applied even before the dependencies, which may need them.
        if declaration.prerequisites.is_empty() { dependency_wait.clone() } else { None }
    }

    async fn plan_and_sync(
        &mut self,
        live: &Arc<ClusterCache>,
        declaration: &Declaration,
        hold: Option<Hold>,
    ) -> Result<Outcome, Vec<Problem>> {
        let inputs = self.placement.as_ref().and_then(|placement| placement.inputs.as_ref().ok());
        let mut rendered = declaration.rendered.clone();
        if rendered.is_none()
            && let Some(inputs) = inputs
            && let Some(desired) = &declaration.wanted
        {
            let status = &self.result.record.status;
            let render = render_again(&self.context, live, &self.revision.project, inputs, desired, status).await?;
            rendered = Some(Arc::new(render));
        }
        if let Some(rendered) =
            rendered.as_mut().filter(|rendered| rendered.all().any(|object| !object.generated.is_empty()))
        {
            plan::share_generated(live, Arc::make_mut(rendered), &self.service_context.dropped_secrets).await?;
        }
        let id = self.id();
        let record = self.result.record.clone();
        let at_head = self
            .head_declarations
            .declarers(&self.context, live, &id.stage, self.objects_in_question(declaration))
            .await?;
        let input = PlanInput {
            id: &id,
            record: &record,
            wanted: declaration.wanted.as_ref().zip(rendered.as_deref()),
            service_context: &self.service_context,
            at_head: &at_head,
            backed_off: &self.backed_off,
            is_plan_only: matches!(self.mode, ReconcileMode::Plan),
        };
        let mut plan = plan::plan(live, &input).await;
        plan.live_version = self.result.plan.live_version.clone();
        plan.version = self.result.plan.version.clone();
        if let Some(hold) = hold {
            for change in &mut plan.changes {
                change.holds.push(hold.clone());
            }
            plan.holds = plan::holds::merged(plan.holds.iter().chain([&hold]));
        }
        if input.is_plan_only {
            if let Some(rendered) = &rendered {
                self.preview_terraform(declaration, rendered, &mut plan).await?;
            }
            self.result.plan = plan;
            return Ok(Outcome::Synced(None));
        }
        let check = SuspensionCheck { project_state: &self.latest_project_state, started: self.started };
        let syncer = Syncer::new(&self.context.home, live, &input, &self.context.listener, self.may_retry, check);
        let synced = syncer.carry_out(&plan).await;
        self.result.newer_project_state = synced.newer_project_state;
        self.result.record = synced.record;
        self.result.repaired = synced.repaired;
        self.result.plan.holds = plan.holds;
        if synced.is_complete {
            self.note_version(declaration, !input.is_repair());
        }
        Ok(synced.outcome)
    }

    /// Lists the objects that may be moving between services: those that this service drops or shares. Each comes
    /// with the services of this stage that declare it.
    fn objects_in_question(&self, declaration: &Declaration) -> BTreeMap<ObjectId, BTreeSet<String>> {
        let id = self.id();
        let mut objects: BTreeMap<ObjectId, BTreeSet<String>> = BTreeMap::new();
        for (object, declarers) in &self.service_context.other_declarers {
            if !declaration.ids.contains(object) || declaration.bare_namespace.as_ref() == Some(object) {
                continue;
            }
            for other in declarers.iter().filter(|other| other.service.stage == id.stage && !other.only_needs_namespace)
            {
                objects.entry(object.clone()).or_default().extend([other.service.service.clone(), id.service.clone()]);
            }
        }
        if self.result.record.spec.departed {
            return objects;
        }
        for entry in self.result.record.status.inventory.iter().filter(|entry| declaration.drops(entry)) {
            let object = entry.id();
            if !self.service_context.other_declarers.contains_key(&object) {
                objects.insert(object, BTreeSet::new());
            }
        }
        objects
    }

    async fn expire_jobs(&mut self, live: &ClusterCache) -> Result<()> {
        let is_acting = matches!(self.mode, ReconcileMode::Sync)
            && self.suspension.is_none()
            && self.result.newer_project_state.is_none()
            && self.result.record.spec.cluster.uid == live.cluster.uid;
        if is_acting {
            let_finished_jobs_expire(&self.context.home, live, &mut self.result.record).await
        } else {
            Ok(())
        }
    }

    async fn judge_health(&mut self, live: &ClusterCache, before: &Record) {
        let record = &self.result.record;
        if matches!(self.mode, ReconcileMode::Plan) || record.spec.cluster.uid != live.cluster.uid {
            return;
        }
        let applied = record.status.applied();
        let was_never_applied = applied.is_empty() && record.status.inputs.is_empty();
        self.result.health = if !was_never_applied {
            // Pods have nothing to tell in the moment that their workload was applied.
            let looks_at_pods = before.status.inventory == record.status.inventory;
            live.health(applied, looks_at_pods).await.unwrap_or_default()
        } else if self.placement.is_none() && record.status.has_only_kept_secrets() {
            Health::healthy()
        } else {
            Health::new(HealthState::Missing, "nothing of it is applied")
        };
    }
}
