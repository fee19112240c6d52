//! Compares what Git declares for one service with what is in the cluster, and says what would change.
//!
//! This crate reads from the cluster and sends dry runs, but changes nothing. The engine carries its plans out.
//!
//! Start with `plan` in this file, which turns a `PlanInput` (`input.rs`) into one `Change` (`change.rs`) per object.
//! `object.rs` plans an object that Git declares. `prune.rs` decides whether an object that has left Git is deleted,
//! and `holds.rs` explains how a risky change waits for a person's confirmation.

mod autoscaling;
mod cascade;
mod change;
mod claims;
mod cluster_cache;
mod contents;
mod delete_guards;
pub mod diff;
mod dry_run;
mod fields;
mod free_names;
mod generated;
mod health;
pub mod holds;
mod input;
mod namespace_defaults;
mod object;
pub mod offline;
mod outgoing;
mod ownership;
mod passwords;
mod prune;
mod targets;
mod totals;
mod unavailable_apis;

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use serde::Serialize;

pub use autoscaling::scale_target;
pub use cascade::{Cascades, usually_owns_data};
pub use change::{Change, Work, is_prerequisite};
pub use cluster_cache::{CacheEvent, ClusterCache, Summarizer};
pub use fields::owner;
pub use free_names::is_create_only_conflict;
pub use generated::{keep_generated, share_generated};
pub use health::{Health, assess, explain};
pub use input::{Desired, OtherDeclarer, PlanInput, Prerequisite, Replacement, ServiceContext, SharedHolds};
pub use outgoing::{TIME_TO_LIVE, labelled};
pub use ownership::is_bare_namespace;
pub use passwords::DroppedSecret;
pub use totals::{Totals, count_failures};

use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_crds::events::Verb;
use towpath_crds::{Hold, InventoryEntry, Role};
use towpath_kube::Resource;
use towpath_render::{Action, Declared, Phase, Rendered};
use towpath_terraform::ResourceChange;

const MAX_CONCURRENT_OBJECTS: usize = 16;

/// One service's share of a plan.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePlan {
    pub stage: String,
    /// The name is empty for the stage's own objects.
    pub service: String,
    /// The version that runs now. It is empty for a new service.
    pub live_version: String,
    /// The version that Git asks for. It is empty for a service that is being removed.
    pub version: String,
    #[serde(serialize_with = "change::serialize_visible")]
    pub changes: Vec<Change>,
    /// What Terraform would do. Only a plan that is made for display has these.
    pub resources: Vec<ResourceChange>,
    pub holds: Vec<Hold>,
    pub notes: Vec<String>,
    /// If any of these problems is an error, nothing of the service is changed.
    pub problems: Vec<Problem>,
}

impl ServicePlan {
    pub fn of(id: &ServiceId) -> Self {
        Self { stage: id.stage.clone(), service: id.service.clone(), ..Self::default() }
    }

    pub fn id(&self) -> ServiceId {
        ServiceId::new(&self.stage, &self.service)
    }

    pub fn visible(&self) -> impl Iterator<Item = (Verb, &Change)> {
        self.changes.iter().filter_map(|change| Some((change.verb?, change)))
    }

    /// Returns the plan's own notes, followed by the reason why each object that has left Git is kept.
    pub fn all_notes(&self) -> Vec<&String> {
        let kept = self.changes.iter().filter(|change| matches!(change.work, Work::KeepForNow));
        self.notes.iter().chain(kept.filter_map(|change| change.note.as_ref())).collect()
    }

    pub fn is_worth_showing(&self) -> bool {
        self.has_changes() || !self.problems.is_empty() || !self.all_notes().is_empty()
    }

    pub fn has_errors(&self) -> bool {
        self.problems.iter().any(Problem::is_error)
    }

    pub fn has_changes(&self) -> bool {
        self.visible().next().is_some()
            || !self.resources.is_empty()
            || !self.holds.is_empty()
            || self.live_version != self.version
    }
}

/// Holds what is needed while one service is planned. Most files of this crate add methods to it.
struct Planner<'a> {
    live: &'a ClusterCache,
    input: &'a PlanInput<'a>,
    /// The objects that the service's record lists as its own.
    inventory: HashMap<ObjectId, &'a InventoryEntry>,
    /// The objects that the service's render has now.
    declared: HashSet<ObjectId>,
    /// The service's own Namespaces and custom resource definitions that have yet to be applied.
    prerequisites: BTreeSet<Prerequisite>,
    /// Whether Git asks for what was last applied in full, so that any difference is drift.
    is_repair: bool,
    cascades: Cascades,
}

/// Plans one service. A failure is reported in the plan's `problems`.
pub async fn plan(live: &ClusterCache, input: &PlanInput<'_>) -> ServicePlan {
    let planner = Planner::new(live, input);
    let mut plan = ServicePlan::of(input.id);

    let mut outcomes = Vec::new();
    if let Some((_, rendered)) = input.wanted {
        outcomes = planner.plan_declared(rendered).await;
        planner.add_render_warnings(rendered, &mut plan);
    }
    outcomes.extend(planner.plan_removals().await);
    for outcome in outcomes {
        match outcome {
            Ok(change) => plan.changes.push(change),
            Err(problem) => plan.problems.push(problem),
        }
    }
    plan.changes.sort_by_cached_key(Change::order);

    if let Err(problem) = planner.keep_passwords(&mut plan.changes).await {
        // Delete nothing: once the workloads are gone, nothing says which volume claims a password is for.
        for change in plan.changes.iter_mut().filter(|change| matches!(change.work, Work::Delete { .. })) {
            change.verb = None;
            change.work = Work::Undecided(problem.clone());
        }
    }
    delete_guards::keep_what_is_still_needed(&mut plan.changes, &live.cluster.discovery());
    plan.holds = holds::merged(plan.changes.iter().flat_map(|change| &change.holds));

    match planner.redactor(&plan).await {
        Ok(redactor) => planner.write_diffs_and_mask(&mut plan, &redactor),
        Err(problem) => {
            // Without the secret values, nothing of the plan can be shown safely.
            plan.changes = Vec::new();
            plan.problems = vec![problem];
        }
    }
    plan
}

/// Returns the name under which a record keeps an action's last success.
pub fn action_name(action: &Action, phase: Phase) -> String {
    format!("{phase} {}", action.object.value.id())
}

impl<'a> Planner<'a> {
    fn new(live: &'a ClusterCache, input: &'a PlanInput<'a>) -> Self {
        let entries = &input.record.status.inventory;
        let prerequisites = match input.wanted {
            Some((desired, rendered)) => Prerequisite::unapplied(rendered, desired, entries, &live.summarizer),
            None => BTreeSet::new(),
        };
        Self {
            live,
            input,
            inventory: entries.iter().map(|entry| (entry.id(), entry)).collect(),
            declared: input.wanted.iter().flat_map(|(_, rendered)| rendered.ids()).collect(),
            prerequisites,
            is_repair: input.is_repair(),
            cascades: Cascades::default(),
        }
    }

    /// Plans the render's objects, the hooks that are due, and the objects that the chart creates only once.
    async fn plan_declared(&self, rendered: &Rendered) -> Vec<Result<Change>> {
        // Helm's `lookup` can make a chart render other objects than last time. Only a change in Git may act on
        // that, so a repair looks only at the objects that were declared before.
        let was_declared = |object: &&Declared| {
            self.inventory.get(&object.value.id()).is_some_and(|entry| entry.role != Role::Leftover)
        };
        let objects = rendered.objects.iter().filter(|object| !self.is_repair || was_declared(object));
        let pending: Vec<_> = objects.map(|object| self.plan_object(object)).collect();
        let mut outcomes: Vec<_> = stream::iter(pending).buffered(MAX_CONCURRENT_OBJECTS).collect().await;

        for phase in [Phase::Pre, Phase::Post] {
            for action in self.input.due_actions(phase) {
                outcomes.push(self.plan_action(action, phase).await);
            }
        }
        for entry in rendered.made_once.iter().filter_map(|id| self.inventory.get(id)) {
            let entry =
                InventoryEntry { role: Role::Object, kept_for_claims: Vec::new(), ..InventoryEntry::clone(entry) };
            outcomes.push(Ok(Change::new(entry, Work::None)));
        }
        outcomes
    }

    fn add_render_warnings(&self, rendered: &Rendered, plan: &mut ServicePlan) {
        if self.input.has_new_inputs() {
            plan.problems.extend(self.unavailable_api_problem());
        }
        plan.problems.extend(rendered.warnings.iter().cloned());
        if rendered.is_provisional {
            plan.notes.push(
                "`lookup` finds nothing until the chart's kinds exist, so the sync may differ from this".to_owned(),
            );
        }
    }

    /// Plans the inventory's objects that the render lacks. Nothing outside the inventory is considered for pruning.
    async fn plan_removals(&self) -> Vec<Result<Change>> {
        // A repair starts no new removal. It only goes on with those that an earlier change in Git left unfinished.
        let is_dropped = |entry: &&InventoryEntry| {
            (!self.is_repair || entry.role == Role::Leftover) && !self.declared.contains(&entry.id())
        };
        let dropped = self.input.record.status.inventory.iter().filter(is_dropped);
        let pending: Vec<_> = dropped.map(|entry| self.plan_removal(entry)).collect();
        stream::iter(pending).buffered(MAX_CONCURRENT_OBJECTS).collect().await
    }

    /// Collects the values to mask: those of the service's Secrets as rendered and, where diffs will show live
    /// objects, as they are in the cluster.
    async fn redactor(&self, plan: &ServicePlan) -> Result<Redactor> {
        let mut redactor = self.input.wanted.map(|(_, rendered)| rendered.redactor.clone()).unwrap_or_default();
        for live in plan.changes.iter().filter_map(|change| change.before.as_ref()) {
            redactor.learn_object(live);
        }
        if self.input.is_plan_only && plan.visible().any(|(_, change)| change.before.is_some()) {
            for id in self.inventory.keys().filter(|id| id.kind.is_secret()) {
                if let Some(secret) = self.live.get(&Resource::secrets(), id).await? {
                    redactor.learn_object(&secret);
                }
            }
        }
        Ok(redactor)
    }

    /// Replaces the objects that each change carries by their diff, and masks secrets in all of the plan's text.
    fn write_diffs_and_mask(&self, plan: &mut ServicePlan, redactor: &Redactor) {
        for change in &mut plan.changes {
            let before = change.before.take();
            let after = change.after.take();
            if self.input.is_plan_only
                && change.verb.is_some()
                && !targets::is_whole_run(before.as_ref(), after.as_ref())
            {
                change.diff = diff::between(before, after, redactor);
            }
            change.note = change.note.take().map(|note| redactor.text(&note));
            if let Work::Impossible(problem) = &change.work
                && self.input.is_plan_only
            {
                plan.problems.push(problem.clone());
            }
        }
        plan.problems =
            std::mem::take(&mut plan.problems).into_iter().map(|problem| redactor.problem(problem)).collect();
    }
}
