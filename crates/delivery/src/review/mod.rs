//! Works out what merging a change would do to every stage, and reports that on pull requests. `Reviewer::review` makes
//! the plan of one change. `bot.rs` is where a server starts to follow pull requests.

mod bot;
mod comment;
mod compare;
mod follower;
mod live_plan;
pub mod markdown;
mod permission;
mod previews;
mod proposal;
mod rollout;
mod rollout_state;
mod terraform_code;
mod trust;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

pub use bot::PullRequestBot;
pub use comment::Thread;
pub use proposal::Proposal;
pub use trust::Trust;

use self::proposal::MergeFailure;
use self::trust::{Restriction, Restrictions};
use towpath_config::Project;
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_engine::{Context, offline};
use towpath_kube::Scope;
use towpath_plan::{ServicePlan, Totals};
use towpath_render::Renderer;

/// The plan of a change. The terminal's text, the JSON and the pull request's comment are all made from it.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    pub project: String,
    pub commit: Option<String>,
    /// What the change would be merged into. A plan of the repository as it is has no base.
    pub base: Option<Base>,
    /// Whether the plan was made without contacting a cluster.
    pub offline: bool,
    /// The files with merge conflicts. If there are any, nothing was planned.
    pub conflicts: Vec<String>,
    pub stages_added: Vec<String>,
    pub stages_removed: Vec<String>,
    pub pools: Vec<PoolResize>,
    /// The plan of each service that changes, in the shipyard's order of stages.
    pub services: Vec<ServicePlan>,
    /// The services in which the cluster already differs from the base.
    pub drift: Vec<ServicePlan>,
    /// The edited services that no stage runs at the head.
    pub unreached: Vec<UndeliveredEdit>,
    /// The changed files that say how versions are delivered.
    pub rules: Vec<String>,
    /// One sentence for each service that is not planned in full until someone allows this commit.
    pub withheld: Vec<String>,
    /// The problems that belong to no single service.
    pub problems: Vec<Problem>,
    #[serde(skip)]
    pub is_from_fork: bool,
    /// Whether the operator lets people allow their own commits.
    #[serde(skip)]
    pub may_self_allow: bool,
}

#[derive(Clone, Serialize)]
pub struct Base {
    pub name: String,
    pub commit: String,
}

/// A change to a pool's size. Each size is the minimum of ready members and the maximum of members. A new pool has no
/// `from`, and a removed pool has no `to`.
#[derive(Clone, Serialize)]
pub struct PoolResize {
    pub name: String,
    pub from: Option<(i64, i64)>,
    pub to: Option<(i64, i64)>,
}

impl PoolResize {
    /// Describes the change, in words that follow the pool's name in a sentence.
    pub fn change(&self) -> String {
        let size = |(ready, maximum): (i64, i64)| format!("{ready} ready and at most {maximum}");
        match (self.from.map(size), self.to.map(size)) {
            (Some(from), Some(to)) => format!("is resized from {from} to {to}"),
            (None, Some(to)) => format!("is new, with {to}"),
            (_, None) => "is removed".to_owned(),
        }
    }
}

/// An edited service whose edit no stage would run, because no stage follows the head.
#[derive(Clone, Serialize)]
pub struct UndeliveredEdit {
    pub service: String,
    /// The name of each stage that has the service, with the version that it is pinned to.
    pub pins: Vec<(String, String)>,
}

impl Review {
    /// Wraps a plan that compares the repository with the cluster, and so has no base.
    pub fn of_plan(project: &Project, mut services: Vec<ServicePlan>) -> Self {
        services.retain(ServicePlan::is_worth_showing);
        let commit = project.snapshot.head_id().map(str::to_owned);
        Self { project: project.name.clone(), commit, services, ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        Totals::of(&self.services)
    }

    pub fn has_changes(&self) -> bool {
        self.totals().has_changes || !self.stages_added.is_empty() || !self.stages_removed.is_empty()
    }

    pub fn all_problems(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().chain(self.services.iter().flat_map(|service| &service.problems))
    }

    pub fn has_failed(&self) -> bool {
        !self.conflicts.is_empty() || self.all_problems().any(Problem::is_error)
    }

    /// Whether planning again later may give another result, because of drift or a transient error.
    pub fn may_change_on_retry(&self) -> bool {
        !self.drift.is_empty() || self.all_problems().any(|problem| problem.is_transient)
    }

    /// Removes each general problem that is listed twice, or that a service reports too.
    fn remove_repeated_problems(&mut self) {
        let mut seen: BTreeSet<Problem> = self.services.iter().flat_map(|service| service.problems.clone()).collect();
        self.problems.retain(|problem| seen.insert(problem.clone()));
    }

    pub fn awaits_permission(&self) -> bool {
        self.is_from_fork || !self.withheld.is_empty()
    }
}

pub struct Reviewer {
    pub renderer: Arc<Renderer>,
    /// The connection to the clusters. Without it, the review is offline.
    pub context: Option<Context>,
    pub scope: Scope,
    pub trust: Trust,
    /// Whether to look for drift in the whole scope, rather than only in the services that change.
    pub checks_all_drift: bool,
}

impl Reviewer {
    /// Makes the reviewer that a server uses. It contacts the clusters, and looks for drift only in the services that
    /// change.
    pub fn online(context: Context, scope: Scope, trust: Trust) -> Self {
        Self { renderer: context.renderer.clone(), context: Some(context), scope, trust, checks_all_drift: false }
    }

    pub async fn review(&self, proposal: &Proposal) -> Review {
        let context = if self.trust == Trust::Fork { None } else { self.context.as_ref() };
        let mut review = Review {
            project: proposal.project.clone(),
            commit: proposal.head.clone(),
            base: proposal.base.clone(),
            offline: context.is_none(),
            is_from_fork: self.trust == Trust::Fork,
            ..Review::default()
        };
        let sides = match &proposal.sides {
            Ok(sides) => sides,
            Err(MergeFailure::Conflicts(paths)) => return Review { conflicts: paths.clone(), ..review },
            Err(MergeFailure::Invalid(problems)) => return Review { problems: problems.clone(), ..review },
        };
        sides.describe(&mut review, &self.scope);
        let touched: BTreeSet<ServiceId> = sides.touched.iter().filter(|id| self.scope.covers(id)).cloned().collect();
        let restrictions = Restrictions::new(self.trust, sides, &self.renderer).await;
        for id in &touched {
            if let Some(reason) = restrictions.on(id).reason() {
                review.withheld.push(format!("{id} {reason}"));
            }
        }

        let compared = compare::all(&self.renderer, context, sides, &touched, &restrictions);
        let environment = self.trust.offline_environment();
        let may_render = |placement: &_| restrictions.new_source(placement).is_none();
        let validated = offline::validate_edits(
            (&self.renderer, &environment),
            sides.merged.clone(),
            sides.paths.clone(),
            may_render,
        );
        let online: BTreeSet<ServiceId> =
            touched.iter().filter(|id| matches!(restrictions.on(id), Restriction::None)).cloned().collect();
        let drift_scope = self.checks_all_drift.then_some(&self.scope);
        let planned_live = async { Some(live_plan::plan(context?, sides, online, drift_scope).await) };
        let (compared, validated, live_plans) = tokio::join!(compared, validated, planned_live);

        review.services = compared.services;
        review.pools = compared.pools;
        review.problems.extend(compared.problems);
        review.problems.extend(validated.unwrap_or_else(Vec::from));
        match live_plans {
            Some(Ok(live_plans)) => live_plans.add_to(&mut review),
            Some(Err(problem)) => review.problems.push(problem),
            None => {}
        }
        review.services.retain(ServicePlan::is_worth_showing);
        review.remove_repeated_problems();
        review
    }
}
