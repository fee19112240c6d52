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

/// This many objects are applied or deleted between two checks for a new suspension.
const BATCH_SIZE: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Everything that can be done is done. The note says why some object that has left Git is kept.
    Synced(Option<String>),
    /// The cluster has new kinds, a new suspension, or an object that was thought absent, so the rest needs a new plan.
    Replan,
    /// The service waits for something in the cluster, such as a hook or a wave's health.
    Waiting(String),
    /// The service waits for another service.
    Blocked(String),
    /// Some change waits for a person to confirm its hold.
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

/// The result of one phase of a sync. An `Err` holds the outcome that stops the later phases.
type Flow = Result<(), Outcome>;

pub struct Syncer<'a> {
    home: &'a Cluster,
    live: &'a ClusterCache,
    input: &'a PlanInput<'a>,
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
    /// The updated record, which the caller has yet to save.
    pub record: Record,
    /// Whether everything that Git asks for has been applied and run.
    pub is_complete: bool,
    /// The objects whose drift was repaired, each with a note on who had changed it, if that is known.
    pub repaired: Vec<(ObjectId, Option<String>)>,
    /// The project state, if it has a suspension that the scheduler has not heard of.
    pub newer_project_state: Option<ProjectState>,
}

impl<'a> Syncer<'a> {
    pub fn new(
        home: &'a Cluster,
        live: &'a ClusterCache,
        input: &'a PlanInput<'a>,
        listener: &'a Listener,
        may_retry_hook: bool,
        suspension_check: SuspensionCheck<'a>,
    ) -> Self {
        let record = input.record.clone();
        let inventory = record.status.inventory.iter().map(|entry| (entry.id(), entry.clone())).collect();
        Self {
            home,
            live,
            input,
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
        let mut is_complete = false;
        let mut outcome = match self.apply_declared(plan).await {
            // Nothing is pruned unless every apply that is not held has succeeded.
            Err(stop) => stop,
            Ok(()) => {
                let pruning = self.prune(&plan.changes).await;
                let post_hooks = self.run_hooks(Phase::Post).await;
                if post_hooks.is_ok() {
                    self.record_render_as_applied(&plan.changes);
                    is_complete = true;
                }
                match post_hooks.and(pruning) {
                    Ok(()) => final_outcome(plan),
                    Err(stop) => stop,
                }
            }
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

    /// Applies the prerequisites, runs the pre-hooks, and applies the waves.
    async fn apply_declared(&mut self, plan: &ServicePlan) -> Flow {
        let context = self.input.service_context;
        if plan.has_errors() {
            return Err(Outcome::Failed(plan.problems.iter().filter(|problem| problem.is_error()).cloned().collect()));
        }
        let applies =
            plan.changes.iter().filter(|change| !change.is_removal() && !matches!(change.work, Work::Hook(_)));
        let (prerequisites, rest): (Vec<&Change>, Vec<&Change>) =
            applies.partition(|change| is_prerequisite(&change.id.kind));
        self.stop_if_suspended().await?;
        self.record_before_applying(&plan.changes).await?;

        self.apply_all(&prerequisites).await?;
        if self.await_definitions(&prerequisites).await? {
            return Err(Outcome::Replan);
        }
        // Dependencies are waited for only now, since one may itself live in a Namespace that was just applied.
        if let Some(reason) = &context.wait_reason {
            return Err(Outcome::Blocked(reason.clone()));
        }
        let needs = plan.changes.iter().filter(|change| !change.is_removal() && !matches!(change.work, Work::None));
        if let Some(other) = needs
            .flat_map(|change| Prerequisite::under(&change.id))
            .find_map(|need| context.pending_prerequisites.get(&need))
        {
            return Err(Outcome::Blocked(format!("waiting for a Namespace or a definition from {other}")));
        }
        if self.input.wanted.is_some_and(|(_, rendered)| rendered.is_provisional) {
            return Err(Problem::new(
                "Helm cannot render the chart with `lookup`, since the cluster lacks one of its kinds",
            )
            .hint("name the service that defines it in `dependsOn`")
            .into());
        }
        self.run_hooks(Phase::Pre).await?;
        self.apply_waves(&rest).await
    }

    /// Saves new objects in the inventory before they are created, so that a crash orphans nothing.
    async fn record_before_applying(&mut self, changes: &[Change]) -> Flow {
        let mut has_new = false;
        for change in changes.iter().filter(|change| !change.is_removal()) {
            let entry = match change.work {
                Work::LeaveToOwner => InventoryEntry {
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
        if !self.input.is_repair() {
            status.render_key.clear();
        }
        if let Some((wanted, _)) = self.input.wanted {
            // Once other inputs are under way, going back to the last ones is a change too, with all its hooks.
            status.actions.retain(|_, inputs| *inputs == wanted.inputs);
            status.upgraded = wanted.is_upgrade;
        }
        if has_new && let Some(hold) = &self.input.service_context.holds.mass_prune {
            status.mass_prune.clone_from(&hold.sample);
        }
        if has_new || has_new_claims { self.save().await } else { Ok(()) }
    }

    async fn save(&mut self) -> Flow {
        self.record.status.inventory = self.inventory.values().cloned().collect();
        Ok(Records(self.home).save(&mut self.record).await?)
    }

    /// Records that the inventory now says what this render declares, so that the service need not be rendered again.
    fn record_render_as_applied(&mut self, changes: &[Change]) {
        let Some((wanted, rendered)) = self.input.wanted else { return };
        // A chart that asks about an unavailable API may have left objects out, so its render is not relied on.
        let is_trusted = rendered.unavailable_groups.is_empty();
        if is_trusted {
            for change in changes.iter().filter(|change| change.is_removal()) {
                if let Some(entry) = self.inventory.get_mut(&change.id) {
                    entry.role = Role::Leftover;
                }
            }
        }
        for action in &rendered.actions {
            if let Some(entry) = self.inventory.get_mut(&action.object.value.id()) {
                entry.role = Role::Hook;
            }
        }
        let status = &mut self.record.status;
        status.failed_hook.clear();
        let is_an_apply_held = changes.iter().any(|change| !change.is_removal() && !change.holds.is_empty());
        if !is_an_apply_held {
            let replaced = std::mem::replace(&mut status.inputs, wanted.inputs.clone());
            status.remember_inputs(replaced);
            status.replaces.clear();
            if is_trusted {
                wanted.render_key.clone_into(&mut status.render_key);
                wanted.narrow_render_key.clone_into(&mut status.narrow_render_key);
            } else if !self.input.is_repair() {
                status.render_key = render_key_during_outage(&wanted.render_key);
                status.narrow_render_key.clear();
            }
        }
    }

    fn announce(&self, verb: Verb, object: &ObjectId) {
        let is_repair = self.input.is_repair() && matches!(verb, Verb::Create | Verb::Update | Verb::Recreate);
        (self.listener)(Event::Changed { service: self.input.id.clone(), verb, object: object.clone(), is_repair });
    }
}

/// Returns the render key to store for a render that was applied while an API that its chart asks about was down.
///
/// No render has this key, so the chart is rendered again until its APIs answer. An empty key would do that too, but
/// would also mean that a change from Git is still under way. The key is stored in records, so its form must stay.
fn render_key_during_outage(render_key: &str) -> String {
    format!("{render_key}-during-an-outage")
}

/// Returns the outcome of a sync that nothing has stopped.
fn final_outcome(plan: &ServicePlan) -> Outcome {
    let contested: Vec<ObjectId> = plan
        .changes
        .iter()
        .filter(|change| matches!(change.work, Work::BackOff))
        .map(|change| change.id.clone())
        .collect();
    if !plan.holds.is_empty() {
        Outcome::Held
    } else if !contested.is_empty() {
        Outcome::Contested(contested)
    } else {
        Outcome::Synced(note_on_what_stays(plan))
    }
}

/// Names every Secret that is kept for volume claims, and the first other object that stays.
fn note_on_what_stays(plan: &ServicePlan) -> Option<String> {
    let staying = plan.changes.iter().filter(|change| matches!(change.work, Work::KeepForNow));
    let (secrets, others): (Vec<&Change>, Vec<&Change>) = staying.partition(|change| change.entry.is_kept_for_claims());
    let notes: Vec<&str> = others.iter().take(1).chain(&secrets).filter_map(|change| change.note.as_deref()).collect();
    if notes.is_empty() { None } else { Some(notes.join("; ")) }
}

/// Combines the reasons to stop into one: all failures if there are any, and otherwise the first wait.
fn most_serious(stops: Vec<Outcome>) -> Flow {
    let mut problems = Vec::new();
    let mut first_wait = None;
    for stop in stops {
        match stop {
            Outcome::Failed(more) => problems.extend(more),
            wait => first_wait = first_wait.or(Some(wait)),
        }
    }
    if problems.is_empty() { first_wait.map_or(Ok(()), Err) } else { Err(Outcome::Failed(problems)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_render_key_of_an_outage_keeps_its_stored_form() {
        assert_eq!(render_key_during_outage("abc"), "abc-during-an-outage");
    }

    #[test]
    fn failures_outrank_waits_and_the_first_wait_outranks_later_ones() {
        let wait = |reason: &str| Outcome::Waiting(reason.to_owned());
        let failure = |message: &str| Outcome::from(Problem::new(message));
        assert_eq!(most_serious(Vec::new()), Ok(()));
        assert_eq!(most_serious(vec![wait("a"), wait("b")]), Err(wait("a")));
        let both = Outcome::Failed(vec![Problem::new("x"), Problem::new("y")]);
        assert_eq!(most_serious(vec![wait("a"), failure("x"), failure("y")]), Err(both));
    }
}
