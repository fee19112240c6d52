//! Plans a pull request again when its head, its base or the trust in it has changed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Follower;
use crate::review::bot::FollowerContext;
use crate::review::{Proposal, Review, Reviewer, Thread, Trust};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_forge::{Check, CheckState, Pull};
use towpath_git::Snapshot;
use towpath_io::threads::blocking;

/// The delay before planning again after an unreachable cluster or after drift. Drift is usually a base that is still
/// being applied.
const REPLAN_BACKOFF: Backoff = Backoff::new(Duration::from_secs(3), Duration::from_secs(3600));

pub struct CurrentPlan {
    pub base: Arc<Project>,
    pub proposal: Arc<Proposal>,
    trust: Trust,
    pub review: Review,
    pub text: String,
    pub replan_at: Option<Instant>,
    replan_count: u32,
}

impl Follower {
    pub(super) async fn plan(&mut self, pull: &Pull, trust: Trust) -> Result<()> {
        let base = self.base()?;
        let is_current = |planned: &&CurrentPlan| {
            planned.proposal.head.as_ref() == Some(&pull.head)
                && planned.trust == trust
                && planned.replan_at.is_none_or(|time| Instant::now() < time)
        };
        let before = self.planned.as_ref().filter(is_current);
        if before.is_some_and(|planned| Arc::ptr_eq(&planned.base, &base)) {
            return Ok(());
        }
        let _guard = self.shared.plans.acquire().await;
        let (fetched_head, proposal) = fetch(&self.shared, pull, &base, self.fetched_head.take()).await?;
        self.fetched_head = Some(fetched_head);

        let is_alike = |planned: &&CurrentPlan| proposal.key().is_some_and(|key| planned.proposal.key() == Some(key));
        let (review, replan_at, replan_count) = match before.filter(is_alike) {
            Some(planned) => (
                Review { base: proposal.base.clone(), ..planned.review.clone() },
                planned.replan_at,
                planned.replan_count,
            ),
            None => {
                let reviewer = Reviewer::online(self.shared.context.clone(), self.shared.scope.clone(), trust);
                let may_self_allow = self.shared.pulls.forge.may_self_allow;
                let review = Review { may_self_allow, ..reviewer.review(&proposal).await };
                let earlier = self.planned.as_ref().filter(|planned| planned.proposal.head == proposal.head);
                let replan_count = earlier.map_or(0, |planned| planned.replan_count);
                let replan_at =
                    review.may_change_on_retry().then(|| Instant::now() + REPLAN_BACKOFF.delay(replan_count));
                (review, replan_at, replan_at.map_or(0, |_| replan_count + 1))
            }
        };
        let (text, review) = blocking(move || (Thread::plan_text(&review), review)).await?;
        self.planned = Some(CurrentPlan { base, proposal, trust, review, text, replan_at, replan_count });
        self.preview = None;
        Ok(())
    }
}

/// Fetches the pull request's head, and merges it into `base`. If `fetched_head` is at that head already, nothing is fetched.
async fn fetch(
    shared: &FollowerContext,
    pull: &Pull,
    base: &Arc<Project>,
    fetched_head: Option<Snapshot>,
) -> Result<(Snapshot, Arc<Proposal>)> {
    let origin = shared.source.origin.clone();
    let pulls = shared.pulls.clone();
    let branch = shared.branch.clone();
    let reference = pulls.forge.head_ref(pull.number);
    let head = pull.head.clone();
    let base = base.clone();
    blocking(move || {
        let is_at_head = |fetched_head: &Snapshot| fetched_head.head_id() == Some(head.as_str());
        let fetched_head = fetched_head
            .filter(is_at_head)
            .map_or_else(|| origin.fetch_into_temporary_repository(&base.snapshot, &reference), Ok)?;
        if !is_at_head(&fetched_head) {
            // The listing may be from before a push.
            pulls.hint();
            return Err(Problem::new(format!("{reference} is not at the commit that the forge names")).transient());
        }
        let proposal = Proposal::new(&branch, &base.snapshot, Some(base.clone()), &fetched_head)?;
        Ok((fetched_head, Arc::new(proposal)))
    })
    .await?
}

impl CurrentPlan {
    pub fn touched(&self) -> BTreeSet<ServiceId> {
        self.proposal.sides.iter().flat_map(|sides| sides.touched.iter().cloned()).collect()
    }

    pub fn check(&self) -> Check {
        let review = &self.review;
        let error = review
            .all_problems()
            .filter(|problem| problem.is_error())
            .min_by_key(|problem| (problem.is_transient, problem.location.is_none()));
        let (state, description) = if !review.conflicts.is_empty() {
            (CheckState::Failure, format!("It conflicts with its base in {}", list(&review.conflicts, 3)))
        } else if let Some(problem) = error {
            let state = if problem.is_transient { CheckState::Pending } else { CheckState::Failure };
            (state, problem.to_string())
        } else if let Some(withheld) = review.withheld.first() {
            (CheckState::Pending, format!("Until someone allows this commit, {withheld}"))
        } else if review.has_changes() {
            (CheckState::Success, review.totals().to_string())
        } else {
            (CheckState::Success, "No stage changes".to_owned())
        };
        Check { name: format!("towpath/{}", self.base.name), state, description }
    }
}
