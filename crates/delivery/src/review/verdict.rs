//! What the clusters and Terraform say to a change, and where they differ from its base already.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Review;
use super::proposal::Sides;
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::problem::Result;
use towpath_crds::events::Verb;
use towpath_engine::{Context, Planner, Selection};
use towpath_kube::Scope;
use towpath_plan::{Change, ServicePlan, Work};

#[derive(Default)]
pub struct Verdicts {
    /// From what is live to the merge result.
    merged: Vec<ServicePlan>,
    /// From what is live to the base, which is drift.
    base: Vec<ServicePlan>,
    asked: BTreeSet<ServiceId>,
}

/// With `drift_in`, drift is sought there, and else only in `asked`.
pub async fn ask(
    context: &Context,
    sides: &Sides,
    asked: BTreeSet<ServiceId>,
    drift_in: Option<&Scope>,
) -> Result<Verdicts> {
    if asked.is_empty() && drift_in.is_none() {
        return Ok(Verdicts::default());
    }
    let planner = Planner::new(context.clone(), &sides.merged.name).await?;
    // The server can judge an object only if it knows that its namespace is coming.
    let stages = asked.iter().map(|id| ServiceId::new(&id.stage, ""));
    let stages: BTreeSet<ServiceId> = stages.filter(|id| !sides.touched.contains(id)).collect();
    let of_merged = Selection { only: Some(&asked | &stages), examined: asked.clone(), ..Selection::default() };
    let of_base = drift_in
        .map_or_else(|| of_merged.clone(), |scope| Selection { examined: asked.clone(), ..scope.clone().into() });
    let base = async {
        if sides.base.stages.is_empty() { Ok(Vec::new()) } else { planner.plan(sides.base.clone(), of_base).await }
    };
    let (merged, base) = tokio::try_join!(planner.plan(sides.merged.clone(), of_merged), base)?;
    Ok(Verdicts { merged, base, asked })
}

impl Verdicts {
    pub fn add_to(mut self, review: &mut Review) {
        self.base
            .retain(|drift| !drift.has_errors() && (drift.visible().next().is_some() || !drift.resources.is_empty()));
        let drifts: HashMap<ServiceId, &ServicePlan> = self.base.iter().map(|drift| (drift.id(), drift)).collect();
        let mut verdicts: HashMap<ServiceId, ServicePlan> =
            self.merged.into_iter().map(|plan| (plan.id(), plan)).collect();
        for service in
            review.services.iter_mut().filter(|service| !service.has_errors() && self.asked.contains(&service.id()))
        {
            // With no record and no placement, nothing of it is live.
            let verdict = verdicts.remove(&service.id()).unwrap_or_default();
            judge(service, verdict, drifts.get(&service.id()).copied().unwrap_or(&ServicePlan::default()));
        }
        review.drift = self.base;
    }
}

/// The diffs stay those from the base to the merge result. All else is the cluster's word.
fn judge(service: &mut ServicePlan, verdict: ServicePlan, drift: &ServicePlan) {
    let was_judged = !verdict.has_errors() && (verdict.notes.is_empty() || !verdict.changes.is_empty());
    service.problems.extend(verdict.problems.into_iter().filter(|problem| problem.is_error()));
    service.notes.extend(verdict.notes);
    if !was_judged {
        return;
    }
    let mut live: HashMap<ObjectId, Change> =
        verdict.changes.into_iter().map(|change| (change.id.clone(), change)).collect();
    for change in service.changes.iter_mut().filter(|change| change.verb != Some(Verb::Run)) {
        change.holds.clear();
        let Some(found) = live.remove(&change.id) else { continue };
        match (found.verb, &found.work) {
            (Some(Verb::Recreate | Verb::Adopt | Verb::Move | Verb::Release), _) => change.verb = found.verb,
            (None, Work::Linger) => (change.verb, change.work) = (None, Work::Linger),
            _ => {}
        }
        (change.holds, change.note) = (found.holds, found.note.or(change.note.take()));
    }
    // What has waited for this change goes with it, though no file of the change names it.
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
        verdict.holds.into_iter().filter(|hold| drift.holds.iter().all(|known| known.id != hold.id)).collect();
    service.resources = verdict.resources.into_iter().filter(|change| !drift.resources.contains(change)).collect();
}
