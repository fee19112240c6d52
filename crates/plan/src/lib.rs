//! Compares what is wanted with what is live, and says what would change. It writes nothing but dry runs.
//!
//! Start with `plan` in this file. `prune.rs` decides whether an object that has left Git is deleted.

mod autoscaling;
mod cascade;
mod change;
mod claims;
mod contents;
pub mod diff;
mod fields;
mod generated;
mod health;
pub mod holds;
mod live;
mod namespace_defaults;
mod object;
pub mod offline;
mod outgoing;
mod ownership;
mod passwords;
mod prune;
mod shields;
mod subject;
mod targets;
mod totals;
mod unavailable_apis;
mod vacancies;
mod verdict;

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use serde::Serialize;

pub use autoscaling::scale_target;
pub use cascade::{Cascades, usually_owns_data};
pub use change::{Change, Work, is_prerequisite};
pub use fields::owner;
pub use generated::{keep_generated, share_generated};
pub use health::{Health, assess, explain};
pub use live::{CacheEvent, ClusterCache, Summarizer};
pub use outgoing::{TIME_TO_LIVE, labelled};
pub use ownership::is_bare_namespace;
pub use passwords::DroppedSecret;
pub use subject::{Desired, OtherDeclarer, PlanInput, Prerequisite, Replacement, ServiceContext, SharedHolds};
pub use totals::{Totals, count_failures};
pub use vacancies::was_not_vacant;

use towpath_core::object::{Object, ObjectId, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::Redactor;
use towpath_crds::events::Verb;
use towpath_crds::{Hold, InventoryEntry, Role};
use towpath_kube::Resource;
use towpath_render::{Action, Declared, Phase};
use towpath_terraform::ResourceChange;

const OBJECTS_AT_ONCE: usize = 16;

/// One service's share of a plan.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePlan {
    pub stage: String,
    /// Empty for the stage's own objects.
    pub service: String,
    /// Empty where the service is new.
    pub live_version: String,
    /// Empty where it is being removed.
    pub version: String,
    #[serde(serialize_with = "change::serialize_visible")]
    pub changes: Vec<Change>,
    /// What Terraform would do. Only previews have any.
    pub resources: Vec<ResourceChange>,
    pub holds: Vec<Hold>,
    pub notes: Vec<String>,
    /// If any is an error, nothing of the service is changed.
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

    /// Its own, and why each object stays that Git no longer has.
    pub fn all_notes(&self) -> Vec<&String> {
        let lingering = self.changes.iter().filter(|change| matches!(change.work, Work::Linger));
        self.notes.iter().chain(lingering.filter_map(|change| change.note.as_ref())).collect()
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

struct Planner<'a> {
    live: &'a ClusterCache,
    subject: &'a PlanInput<'a>,
    inventory: HashMap<ObjectId, &'a InventoryEntry>,
    declared: HashSet<ObjectId>,
    /// The service's own that are still to be applied.
    prerequisites: BTreeSet<Prerequisite>,
    /// Whether Git asks for what was last applied in full, so that any difference is drift.
    is_repair: bool,
    cascades: Cascades,
}

pub async fn plan(live: &ClusterCache, subject: &PlanInput<'_>) -> ServicePlan {
    let status = &subject.record.status;
    let inventory = status.inventory.iter().map(|entry| (entry.id(), entry)).collect();
    let prerequisites = subject
        .wanted
        .map(|(wanted, rendered)| Prerequisite::unapplied(rendered, wanted, &status.inventory, &live.summarizer));
    let declared = subject.wanted.iter().flat_map(|(_, rendered)| rendered.ids()).collect();
    let planner = Planner {
        live,
        subject,
        inventory,
        declared,
        prerequisites: prerequisites.unwrap_or_default(),
        is_repair: subject.is_repair(),
        cascades: Cascades::default(),
    };
    let mut plan = ServicePlan::of(subject.id);

    let mut outcomes = Vec::new();
    if let Some((_, rendered)) = subject.wanted {
        // `lookup` can make a chart render other objects than last time. Only a change in Git may act on that.
        let was_declared = |object: &&Declared| {
            planner.inventory.get(&object.value.id()).is_some_and(|entry| entry.role != Role::Leftover)
        };
        let objects = rendered.objects.iter().filter(|object| !planner.is_repair || was_declared(object));
        let objects: Vec<_> = objects.map(|object| planner.plan_object(object)).collect();
        outcomes.extend(stream::iter(objects).buffered(OBJECTS_AT_ONCE).collect::<Vec<_>>().await);
        for phase in [Phase::Pre, Phase::Post] {
            for action in subject.due_actions(phase) {
                outcomes.push(planner.plan_action(action, phase).await);
            }
        }
        for entry in rendered.made_once.iter().filter_map(|id| planner.inventory.get(id)) {
            let entry =
                InventoryEntry { role: Role::Object, kept_for_claims: Vec::new(), ..InventoryEntry::clone(entry) };
            outcomes.push(Ok(Change::new(entry, Work::None)));
        }
        if subject.has_new_inputs() {
            plan.problems.extend(planner.unavailable_api_problem());
        }
        plan.problems.extend(rendered.warnings.iter().cloned());
        if rendered.is_provisional {
            plan.notes.push(
                "`lookup` finds nothing until the chart's kinds exist, so the sync may differ from this".to_owned(),
            );
        }
    }
    let is_dropped = |entry: &&InventoryEntry| {
        (!planner.is_repair || entry.role == Role::Leftover) && !planner.declared.contains(&entry.id())
    };
    let dropped: Vec<_> = status.inventory.iter().filter(is_dropped).map(|entry| planner.plan_removal(entry)).collect();
    outcomes.extend(stream::iter(dropped).buffered(OBJECTS_AT_ONCE).collect::<Vec<_>>().await);
    for outcome in outcomes {
        match outcome {
            Ok(change) => plan.changes.push(change),
            Err(problem) => plan.problems.push(problem),
        }
    }
    plan.changes.sort_by_cached_key(Change::order);
    if let Err(problem) = planner.keep_passwords(&mut plan.changes).await {
        // Once the workloads are deleted, nothing says any more which claims a password is for.
        for change in plan.changes.iter_mut().filter(|change| matches!(change.work, Work::Delete { .. })) {
            change.verb = None;
            change.work = Work::Undecided(problem.clone());
        }
    }
    shields::raise(&mut plan.changes, &live.cluster.discovery());
    plan.holds = holds::merged(plan.changes.iter().flat_map(|change| &change.holds));
    match planner.secrets(&plan).await {
        Ok(redactor) => planner.mask(&mut plan, &redactor),
        Err(problem) => (plan.changes, plan.problems) = (Vec::new(), vec![problem]),
    }
    plan
}

/// The name under which a record keeps an action's last success.
pub fn action_name(action: &Action, phase: Phase) -> String {
    format!("{phase} {}", action.object.value.id())
}

impl Planner<'_> {
    /// The values of the service's Secrets as rendered and, where diffs will show live objects, as they are live.
    async fn secrets(&self, plan: &ServicePlan) -> Result<Redactor> {
        let mut redactor = self.subject.wanted.map(|(_, rendered)| rendered.redactor.clone()).unwrap_or_default();
        plan.changes.iter().filter_map(|change| change.before.as_ref()).for_each(|live| redactor.learn_object(live));
        if self.subject.is_preview && plan.visible().any(|(_, change)| change.before.is_some()) {
            for id in self.inventory.keys().filter(|id| id.kind.is_secret()) {
                self.live.get(&Resource::secrets(), id).await?.iter().for_each(|live| redactor.learn_object(live));
            }
        }
        Ok(redactor)
    }

    /// Turns the objects that each change carries into its diff, and lets go of them.
    fn mask(&self, plan: &mut ServicePlan, redactor: &Redactor) {
        for change in &mut plan.changes {
            let (before, after) = (change.before.take(), change.after.take());
            if self.subject.is_preview
                && change.verb.is_some()
                && !targets::is_whole_run(before.as_ref(), after.as_ref())
            {
                change.diff = diff::between(before, after, redactor);
            }
            change.note = change.note.take().map(|note| redactor.text(&note));
            if let Work::Impossible(problem) = &change.work
                && self.subject.is_preview
            {
                plan.problems.push(problem.clone());
            }
        }
        plan.problems =
            std::mem::take(&mut plan.problems).into_iter().map(|problem| redactor.problem(problem)).collect();
    }
}
