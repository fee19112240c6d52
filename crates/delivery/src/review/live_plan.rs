//! Plans a change against the live clusters and Terraform, and finds where they already differ from its base.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Review;
use super::proposal::MergeSides;
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::events::Verb;
use towpath_engine::{Context, Planner, Selection};
use towpath_kube::Scope;
use towpath_plan::{Change, ServicePlan, Work};

#[derive(Default)]
pub struct LivePlans {
    /// The plans that lead from the live objects to the merge result.
    merged: Vec<ServicePlan>,
    /// The plans that lead from the live objects to the base. Whatever they change is drift.
    base: Vec<ServicePlan>,
    examined_services: BTreeSet<ServiceId>,
}

/// Plans the `examined_services` services. It looks for drift in the scope `drift_scope` if there is one, and otherwise only in those
/// services.
pub async fn plan(
    context: &Context,
    sides: &MergeSides,
    examined_services: BTreeSet<ServiceId>,
    drift_scope: Option<&Scope>,
) -> Result<LivePlans> {
    if examined_services.is_empty() && drift_scope.is_none() {
        return Ok(LivePlans::default());
    }
    let planner = Planner::new(context.clone(), &sides.merged.name).await?;
    // The API server can validate an object only if the plan knows that its namespace will be created, so each stage's
    // own objects are planned too.
    let stages = examined_services.iter().map(|id| ServiceId::new(&id.stage, ""));
    let stages: BTreeSet<ServiceId> = stages.filter(|id| !sides.touched.contains(id)).collect();
    let of_merged = Selection {
        only: Some(&examined_services | &stages),
        examined: examined_services.clone(),
        ..Selection::default()
    };
    let of_base = drift_scope.map_or_else(
        || of_merged.clone(),
        |scope| Selection { examined: examined_services.clone(), ..scope.clone().into() },
    );
    let base = async {
        if sides.base.stages.is_empty() { Ok(Vec::new()) } else { planner.plan(sides.base.clone(), of_base).await }
    };
    let (merged, base) = tokio::try_join!(planner.plan(sides.merged.clone(), of_merged), base)?;
    Ok(LivePlans { merged, base, examined_services })
}

impl LivePlans {
    pub fn add_to(mut self, review: &mut Review) {
        self.base
            .retain(|drift| !drift.has_errors() && (drift.visible().next().is_some() || !drift.resources.is_empty()));
        let drifts: HashMap<ServiceId, &ServicePlan> = self.base.iter().map(|drift| (drift.id(), drift)).collect();
        let mut live_plans: HashMap<ServiceId, ServicePlan> =
            self.merged.into_iter().map(|plan| (plan.id(), plan)).collect();
        for service in review
            .services
            .iter_mut()
            .filter(|service| !service.has_errors() && self.examined_services.contains(&service.id()))
        {
            // A service with no live plan has neither a record nor a placement, so nothing of it is live.
            let live_plan = live_plans.remove(&service.id()).unwrap_or_default();
            apply_live_plan(service, live_plan, drifts.get(&service.id()).copied().unwrap_or(&ServicePlan::default()));
        }
        review.drift = self.base;
    }
}

/// Adds a service's live plan to its offline plan. The diffs stay those from the base to the merge result. Verbs, holds
/// and Terraform's changes come from the live plan.
fn apply_live_plan(service: &mut ServicePlan, live_plan: ServicePlan, drift: &ServicePlan) {
    let was_planned = !live_plan.has_errors() && (live_plan.notes.is_empty() || !live_plan.changes.is_empty());
    service.problems.extend(live_plan.problems.into_iter().filter(|problem| problem.is_error()));
    service.notes.extend(live_plan.notes);
    if !was_planned {
        return;
    }
    let mut live: HashMap<ObjectId, Change> =
        live_plan.changes.into_iter().map(|change| (change.id.clone(), change)).collect();
    for change in service.changes.iter_mut().filter(|change| change.verb != Some(Verb::Run)) {
        change.holds.clear();
        let Some(found) = live.remove(&change.id) else { continue };
        match (found.verb, &found.work) {
            (Some(Verb::Recreate | Verb::Adopt | Verb::Move | Verb::Release), _) => change.verb = found.verb,
            (None, Work::KeepForNow) => {
                change.verb = None;
                change.work = Work::KeepForNow;
            }
            _ => {}
        }
        change.holds = found.holds;
        change.note = found.note.or(change.note.take());
    }
    // A deletion that has been waiting for this change happens with it, although no changed file names the object.
    let drifted: HashSet<(Verb, &ObjectId)> = drift.visible().map(|(verb, change)| (verb, &change.id)).collect();
    let is_lost = |change: &Change| {
        change
            .verb
            .is_some_and(|verb| matches!(verb, Verb::Delete | Verb::Recreate) && !drifted.contains(&(verb, &change.id)))
    };
    let mut lost: Vec<Change> = live.into_values().filter(is_lost).collect();
    lost.sort_by(|one, other| one.id.cmp(&other.id));
    service.changes.extend(lost);
    service.holds =
        live_plan.holds.into_iter().filter(|hold| drift.holds.iter().all(|known| known.id != hold.id)).collect();
    service.resources = live_plan.resources.into_iter().filter(|change| !drift.resources.contains(change)).collect();
}
