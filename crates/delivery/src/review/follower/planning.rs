//! Plans a pull request anew when it, its base or the trust in it has changed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Follower;
use crate::review::bot::Shared;
use crate::review::{Proposal, Review, Reviewer, Thread, Trust};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_forge::{Check, CheckState, Pull};
use towpath_git::Snapshot;
use towpath_io::threads::blocking;

/// When to plan again after a cluster was away, or after drift, which is usually a base that is still being applied.
const AGAIN: Backoff = Backoff::new(Duration::from_secs(3), Duration::from_secs(3600));

pub struct Planned {
    pub base: Arc<Project>,
    pub proposal: Arc<Proposal>,
    trust: Trust,
    pub review: Review,
    pub text: String,
    pub again_at: Option<Instant>,
    rounds: u32,
}

impl Follower {
    pub(super) async fn plan(&mut self, pull: &Pull, trust: Trust) -> Result<()> {
        let base = self.base()?;
        let is_current = |planned: &&Planned| {
            (planned.proposal.head.as_ref(), planned.trust) == (Some(&pull.head), trust)
                && planned.again_at.is_none_or(|time| Instant::now() < time)
        };
        let before = self.planned.as_ref().filter(is_current);
        if before.is_some_and(|planned| Arc::ptr_eq(&planned.base, &base)) {
            return Ok(());
        }
        let _turn = self.shared.plans.acquire().await;
        let (copy, proposal) = fetch(&self.shared, pull, &base, self.copy.take()).await?;
        self.copy = Some(copy);

        let is_alike = |planned: &&Planned| proposal.key().is_some_and(|key| planned.proposal.key() == Some(key));
        let (review, again_at, rounds) = match before.filter(is_alike) {
            Some(planned) => {
                (Review { base: proposal.base.clone(), ..planned.review.clone() }, planned.again_at, planned.rounds)
            }
            None => {
                let reviewer = Reviewer::online(self.shared.context.clone(), self.shared.scope.clone(), trust);
                let may_self_allow = self.shared.pulls.forge.may_self_allow;
                let review = Review { may_self_allow, ..reviewer.review(&proposal).await };
                let earlier = self.planned.as_ref().filter(|planned| planned.proposal.head == proposal.head);
                let rounds = earlier.map_or(0, |planned| planned.rounds);
                let again_at = review.is_unsettled().then(|| Instant::now() + AGAIN.delay(rounds));
                (review, again_at, again_at.map_or(0, |_| rounds + 1))
            }
        };
        let (text, review) = blocking(move || (Thread::plan_text(&review), review)).await?;
        (self.planned, self.preview) = (Some(Planned { base, proposal, trust, review, text, again_at, rounds }), None);
        Ok(())
    }
}

/// The pull request's head, and what merging it into `base` makes. `copy` saves the fetch if it is at that head.
async fn fetch(
    shared: &Shared,
    pull: &Pull,
    base: &Arc<Project>,
    copy: Option<Snapshot>,
) -> Result<(Snapshot, Arc<Proposal>)> {
    let (origin, pulls, branch) = (shared.source.origin.clone(), shared.pulls.clone(), shared.branch.clone());
    let (reference, head, base) = (pulls.forge.head_ref(pull.number), pull.head.clone(), base.clone());
    blocking(move || {
        let is_at_head = |copy: &Snapshot| copy.head_id() == Some(head.as_str());
        let copy = copy.filter(is_at_head).map_or_else(|| origin.fetch_aside(&base.snapshot, &reference), Ok)?;
        if !is_at_head(&copy) {
            // The listing may be from before a push.
            pulls.hint();
            return Err(Problem::new(format!("{reference} is not at the commit that the forge names")).transient());
        }
        let proposal = Proposal::new(&branch, &base.snapshot, Some(base.clone()), &copy)?;
        Ok((copy, Arc::new(proposal)))
    })
    .await?
}

impl Planned {
    pub fn touched(&self) -> BTreeSet<ServiceId> {
        self.proposal.sides.iter().flat_map(|sides| sides.touched.iter().cloned()).collect()
    }

    pub fn check(&self) -> Check {
        let review = &self.review;
        let error = review
            .all_problems()
            .filter(|problem| problem.is_error())
            .min_by_key(|problem| (problem.is_transient, problem.location.is_none()));
        let (state, description) = match (error, review.withheld.first()) {
            _ if !review.conflicts.is_empty() => {
                (CheckState::Failure, format!("It conflicts with its base in {}", list(&review.conflicts, 3)))
            }
            (Some(problem), _) if problem.is_transient => (CheckState::Pending, problem.to_string()),
            (Some(problem), _) => (CheckState::Failure, problem.to_string()),
            (_, Some(withheld)) => (CheckState::Pending, format!("Until someone allows this commit, {withheld}")),
            _ if review.has_changes() => (CheckState::Success, review.totals().to_string()),
            _ => (CheckState::Success, "No stage changes".to_owned()),
        };
        Check { name: format!("towpath/{}", self.base.name), state, description }
    }
}
