//! Carries out one service's plan as far as it can go right now.
//!
//! It never waits for health or for a hook. It says what it is waiting for and returns, and the engine plans again
//! when something changes. That is also how it goes on after a crash.

mod apply;
mod expiry;
mod hooks;
mod prune;
mod suspension;

use std::collections::BTreeMap;

pub use expiry::let_finished_jobs_expire;
pub use suspension::SuspensionCheck;

use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::Problem;
use towpath_crds::events::{Event, Listener, Verb};
use towpath_crds::{InventoryEntry, Role};
use towpath_kube::{Cluster, ProjectState, Record, Records};
use towpath_plan::{Change, ClusterCache, PlanInput, Prerequisite, ServicePlan, Work, is_prerequisite};
use towpath_render::Phase;

/// So many objects are applied or deleted between two looks for a new suspension.
const OBJECTS_IN_A_BATCH: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// With a note on anything left for another service.
    Synced(Option<String>),
    /// The cluster has new kinds, a new suspension, or an object that was thought absent, so the rest needs a new plan.
    Replan,
    /// For the cluster.
    Waiting(String),
    /// For another service.
    Blocked(String),
    Held,
    /// Someone keeps changing these objects.
    Contested(Vec<ObjectId>),
    Failed(Vec<Problem>),
}

impl From<Problem> for Outcome {
    fn from(problem: Problem) -> Self {
        Self::Failed(vec![problem])
    }
}

/// `Err` is whatever stops the steps after it.
type Flow = Result<(), Outcome>;

pub struct Syncer<'a> {
    home: &'a Cluster,
    live: &'a ClusterCache,
    subject: &'a PlanInput<'a>,
    listener: &'a Listener,
    /// A hook that failed is run again only when this is set, so that retries back off.
    may_retry_hook: bool,
    suspension_check: SuspensionCheck<'a>,
    newer_project_state: Option<ProjectState>,
    record: Record,
    inventory: BTreeMap<ObjectId, InventoryEntry>,
    repaired: Vec<(ObjectId, Option<String>)>,
}

pub struct Synced {
    pub outcome: Outcome,
    /// Not yet saved in this state.
    pub record: Record,
    /// Whether everything that Git asks for has been applied and run.
    pub is_complete: bool,
    /// Each with who had changed it, if that is known.
    pub repaired: Vec<(ObjectId, Option<String>)>,
    /// The project state, if it has a suspension that the scheduler has not heard of.
    pub newer_project_state: Option<ProjectState>,
}

impl<'a> Syncer<'a> {
    pub fn new(
        home: &'a Cluster,
        live: &'a ClusterCache,
        subject: &'a PlanInput<'a>,
        listener: &'a Listener,
        may_retry_hook: bool,
        suspension_check: SuspensionCheck<'a>,
    ) -> Self {
        let record = subject.record.clone();
        let inventory = record.status.inventory.iter().map(|entry| (entry.id(), entry.clone())).collect();
        Self {
            home,
            live,
            subject,
            listener,
            may_retry_hook,
            suspension_check,
            newer_project_state: None,
            record,
            inventory,
            repaired: Vec::new(),
        }
    }

    pub async fn carry_out(mut self, plan: &ServicePlan) -> Synced {
        let (mut outcome, is_complete) = match self.bring_about(plan).await {
            Ok(()) => {
                let pruned = self.prune(&plan.changes).await;
                let finished = self.run_hooks(Phase::Post).await;
                if finished.is_ok() {
                    self.close_render(&plan.changes);
                }
                let is_complete = finished.is_ok();
                (finished.and(pruned).err().unwrap_or_else(|| rest_of(plan)), is_complete)
            }
            Err(outcome) => (outcome, false),
        };
        self.record.status.inventory = self.inventory.into_values().collect();
        if self.newer_project_state.is_some() {
            outcome = Outcome::Replan;
        }
        Synced {
            outcome,
            record: self.record,
            is_complete,
            repaired: self.repaired,
            newer_project_state: self.newer_project_state,
        }
    }

    /// Everything up to the last wave.
    async fn bring_about(&mut self, plan: &ServicePlan) -> Flow {
        let around = self.subject.service_context;
        if plan.has_errors() {
            return Err(Outcome::Failed(plan.problems.iter().filter(|problem| problem.is_error()).cloned().collect()));
        }
        let applies =
            plan.changes.iter().filter(|change| !change.is_removal() && !matches!(change.work, Work::Hook(_)));
        let (prerequisites, rest): (Vec<&Change>, Vec<&Change>) =
            applies.partition(|change| is_prerequisite(&change.id.kind));
        self.stop_if_suspended().await?;
        self.enlist(&plan.changes).await?;

        self.apply_all(&prerequisites).await?;
        if self.await_definitions(&prerequisites).await? {
            return Err(Outcome::Replan);
        }
        // Only now, since the dependency may itself live in one of those Namespaces.
        if let Some(reason) = &around.gate {
            return Err(Outcome::Blocked(reason.clone()));
        }
        let needs = plan.changes.iter().filter(|change| !change.is_removal() && !matches!(change.work, Work::None));
        if let Some(other) =
            needs.flat_map(|change| Prerequisite::under(&change.id)).find_map(|need| around.coming.get(&need))
        {
            return Err(Outcome::Blocked(format!("waiting for a Namespace or a definition from {other}")));
        }
        if self.subject.wanted.is_some_and(|(_, rendered)| rendered.is_provisional) {
            return Err(Problem::new(
                "Helm cannot render the chart with `lookup`, since the cluster lacks one of its kinds",
            )
            .hint("name the service that defines it in `dependsOn`")
            .into());
        }
        self.run_hooks(Phase::Pre).await?;
        self.apply_waves(&rest).await
    }

    /// Puts new identities on record before they exist, so that a crash orphans nothing.
    async fn enlist(&mut self, changes: &[Change]) -> Flow {
        let mut has_new = false;
        for change in changes.iter().filter(|change| !change.is_removal()) {
            let entry = match change.work {
                Work::Cede => InventoryEntry {
                    role: Role::Ceded,
                    uid: String::new(),
                    sent: String::new(),
                    live: String::new(),
                    ..change.entry.clone()
                },
                Work::Hook(_) => InventoryEntry { sent: String::new(), live: String::new(), ..change.entry.clone() },
                _ => change.entry.clone(),
            };
            has_new |= self.inventory.insert(change.id.clone(), entry).is_none();
        }
        let mut has_new_claims = false;
        for change in changes.iter().filter(|change| change.is_removal() && change.entry.is_kept_for_claims()) {
            // The workloads that name these claims are about to be deleted.
            let before = self.inventory.insert(change.id.clone(), change.entry.clone());
            has_new_claims |= before.as_ref() != Some(&change.entry);
        }
        let status = &mut self.record.status;
        // With the key gone, the inventory no longer stands for any render, should that render come back.
        if !self.subject.is_repair() {
            status.render_key.clear();
        }
        if let Some((wanted, _)) = self.subject.wanted {
            // Once other inputs are under way, going back to the last ones is a change too, with all its hooks.
            status.actions.retain(|_, inputs| *inputs == wanted.inputs);
            status.upgraded = wanted.is_upgrade;
        }
        if let Some(hold) = self.subject.service_context.holds.mass_prune.as_ref().filter(|_| has_new) {
            status.mass_prune.clone_from(&hold.sample);
        }
        if has_new || has_new_claims { self.save().await } else { Ok(()) }
    }

    async fn save(&mut self) -> Flow {
        self.record.status.inventory = self.inventory.values().cloned().collect();
        Ok(Records(self.home).save(&mut self.record).await?)
    }

    /// From here on the inventory says what this render declares, so it need not be rendered again.
    fn close_render(&mut self, changes: &[Change]) {
        let Some((wanted, rendered)) = self.subject.wanted else { return };
        let is_trusted = rendered.unavailable_groups.is_empty();
        if is_trusted {
            for change in changes.iter().filter(|change| change.is_removal()) {
                self.inventory.entry(change.id.clone()).and_modify(|entry| entry.role = Role::Leftover);
            }
        }
        let status = &mut self.record.status;
        for action in &rendered.actions {
            self.inventory.entry(action.object.value.id()).and_modify(|entry| entry.role = Role::Hook);
        }
        status.failed_hook.clear();
        if !changes.iter().any(|change| !change.is_removal() && !change.holds.is_empty()) {
            let replaced = std::mem::replace(&mut status.inputs, wanted.inputs.clone());
            status.remember_inputs(replaced);
            status.replaces.clear();
            if is_trusted {
                wanted.render_key.clone_into(&mut status.render_key);
                wanted.narrow_render_key.clone_into(&mut status.narrow_render_key);
            } else if !self.subject.is_repair() {
                // No render has this key, so the chart is rendered again until its APIs answer.
                status.render_key = format!("{}-during-an-outage", wanted.render_key);
                status.narrow_render_key.clear();
            }
        }
    }

    fn announce(&self, verb: Verb, object: &ObjectId) {
        let is_repair = self.subject.is_repair() && matches!(verb, Verb::Create | Verb::Update | Verb::Recreate);
        (self.listener)(Event::Changed { service: self.subject.id.clone(), verb, object: object.clone(), is_repair });
    }
}

/// How things stand once all that could be done is done.
fn rest_of(plan: &ServicePlan) -> Outcome {
    let contested: Vec<ObjectId> = plan
        .changes
        .iter()
        .filter(|change| matches!(change.work, Work::Rest))
        .map(|change| change.id.clone())
        .collect();
    match (plan.holds.is_empty(), contested.is_empty()) {
        (false, _) => Outcome::Held,
        (_, false) => Outcome::Contested(contested),
        _ => Outcome::Synced(note_on_what_stays(plan)),
    }
}

/// Names every Secret that is kept for volume claims, and the first other object that stays.
fn note_on_what_stays(plan: &ServicePlan) -> Option<String> {
    let staying = plan.changes.iter().filter(|change| matches!(change.work, Work::Linger));
    let (secrets, others): (Vec<&Change>, Vec<&Change>) = staying.partition(|change| change.entry.is_kept_for_claims());
    let notes: Vec<&str> = others.iter().take(1).chain(&secrets).filter_map(|change| change.note.as_deref()).collect();
    if notes.is_empty() { None } else { Some(notes.join("; ")) }
}

/// Failures first, then the first wait.
fn worst(stops: Vec<Outcome>) -> Flow {
    let (mut problems, mut first_wait) = (Vec::new(), None);
    for stop in stops {
        match stop {
            Outcome::Failed(more) => problems.extend(more),
            wait => first_wait = first_wait.or(Some(wait)),
        }
    }
    if problems.is_empty() { first_wait.map_or(Ok(()), Err) } else { Err(Outcome::Failed(problems)) }
}
