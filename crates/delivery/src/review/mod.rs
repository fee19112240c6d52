//! What merging a change would do to every stage, and a server's part in a pull request.

mod aftermath;
mod bot;
mod comment;
mod compare;
mod follower;
pub mod markdown;
mod permission;
mod previews;
mod proposal;
mod states;
mod terraform_code;
mod trust;
mod verdict;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

pub use bot::Bot;
pub use comment::Thread;
pub use proposal::Proposal;
pub use trust::Trust;

use self::proposal::Obstacle;
use self::trust::{Limit, Limits};
use towpath_config::Project;
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_engine::{Context, offline};
use towpath_kube::Scope;
use towpath_plan::{ServicePlan, Totals};
use towpath_render::Renderer;

/// One value for the terminal, for JSON and for a comment.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Review {
    pub project: String,
    pub commit: Option<String>,
    /// Absent for a plan of the repository as it is.
    pub base: Option<Base>,
    /// Whether no cluster was asked.
    pub offline: bool,
    /// With any, nothing else is known.
    pub conflicts: Vec<String>,
    pub stages_added: Vec<String>,
    pub stages_removed: Vec<String>,
    pub pools: Vec<Resize>,
    /// In the shipyard's order.
    pub services: Vec<ServicePlan>,
    /// Where the cluster differs from the base already.
    pub drift: Vec<ServicePlan>,
    /// The edited services that no stage runs at the head.
    pub unreached: Vec<Unreached>,
    /// The changed files that say how versions are delivered.
    pub rules: Vec<String>,
    /// What was not planned, until someone allows this commit.
    pub withheld: Vec<String>,
    /// Those of no one service.
    pub problems: Vec<Problem>,
    #[serde(skip)]
    pub is_from_stranger: bool,
    /// Whether the operator lets people allow their own commits.
    #[serde(skip)]
    pub may_self_allow: bool,
}

#[derive(Clone, Serialize)]
pub struct Base {
    pub name: String,
    pub commit: String,
}

/// Each size is the least number of ready members, and the most members. A new or a removed pool lacks one.
#[derive(Clone, Serialize)]
pub struct Resize {
    pub name: String,
    pub from: Option<(i64, i64)>,
    pub to: Option<(i64, i64)>,
}

impl Resize {
    /// What follows its name in a sentence.
    pub fn change(&self) -> String {
        let size = |(least, most): (i64, i64)| format!("{least} ready and at most {most}");
        match (self.from.map(size), self.to.map(size)) {
            (Some(from), Some(to)) => format!("is resized from {from} to {to}"),
            (_, Some(to)) => format!("is new, with {to}"),
            _ => "is removed".to_owned(),
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Unreached {
    pub service: String,
    /// Each stage with its version.
    pub pins: Vec<(String, String)>,
}

impl Review {
    /// A plan against what is live, with no base.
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

    /// Whether the same review may well come out otherwise in a while.
    pub fn is_unsettled(&self) -> bool {
        !self.drift.is_empty() || self.all_problems().any(|problem| problem.is_transient)
    }

    pub fn awaits_permission(&self) -> bool {
        self.is_from_stranger || !self.withheld.is_empty()
    }
}

pub struct Reviewer {
    pub renderer: Arc<Renderer>,
    /// With none, the review is offline.
    pub context: Option<Context>,
    pub scope: Scope,
    pub trust: Trust,
    /// Else drift is sought only in the services that change.
    pub seeks_all_drift: bool,
}

impl Reviewer {
    /// As a server reviews: against the clusters, with drift sought only in the services that change.
    pub fn online(context: Context, scope: Scope, trust: Trust) -> Self {
        Self { renderer: context.renderer.clone(), context: Some(context), scope, trust, seeks_all_drift: false }
    }

    pub async fn review(&self, proposal: &Proposal) -> Review {
        let context = self.context.as_ref().filter(|_| self.trust != Trust::Stranger);
        let mut review = Review {
            project: proposal.project.clone(),
            commit: proposal.head.clone(),
            base: proposal.base.clone(),
            offline: context.is_none(),
            is_from_stranger: self.trust == Trust::Stranger,
            ..Review::default()
        };
        let sides = match &proposal.sides {
            Ok(sides) => sides,
            Err(Obstacle::Conflicts(paths)) => return Review { conflicts: paths.clone(), ..review },
            Err(Obstacle::Invalid(problems)) => return Review { problems: problems.clone(), ..review },
        };
        sides.describe(&mut review, &self.scope);
        let touched: BTreeSet<ServiceId> = sides.touched.iter().filter(|id| self.scope.covers(id)).cloned().collect();
        let limits = Limits::new(self.trust, sides, &self.renderer).await;
        let reasons = touched.iter().filter_map(|id| Some(format!("{id} {}", limits.on(id).reason()?)));
        review.withheld = reasons.collect();

        let compared = compare::all(&self.renderer, context, sides, &touched, &limits);
        let environment = self.trust.offline_environment();
        let may_render = |placement: &_| limits.new_source(placement).is_none();
        let validated = offline::validate_edits(
            (&self.renderer, &environment),
            sides.merged.clone(),
            sides.paths.clone(),
            may_render,
        );
        let online: BTreeSet<ServiceId> =
            touched.iter().filter(|id| matches!(limits.on(id), Limit::None)).cloned().collect();
        let asked =
            async { Some(verdict::ask(context?, sides, online, self.seeks_all_drift.then_some(&self.scope)).await) };
        let (compared, validated, verdicts) = tokio::join!(compared, validated, asked);

        (review.services, review.pools) = (compared.services, compared.pools);
        review.problems.extend(compared.problems);
        review.problems.extend(validated.unwrap_or_else(Vec::from));
        match verdicts {
            Some(Ok(verdicts)) => verdicts.add_to(&mut review),
            Some(Err(problem)) => review.problems.push(problem),
            None => {}
        }
        review.services.retain(ServicePlan::is_worth_showing);
        let mut said: BTreeSet<Problem> = review.services.iter().flat_map(|service| service.problems.clone()).collect();
        review.problems.retain(|problem| said.insert(problem.clone()));
        review
    }
}
