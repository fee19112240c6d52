//! Follows one pull request, and keeps its comment, its commit status and its preview up to date.

mod planning;
mod preview;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::planning::CurrentPlan;
use super::bot::FollowerContext;
use super::markdown::text::code;
use super::previews::Phase;
use super::rollout::{MergeRollout, give_up};
use super::{Thread, Trust};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_forge::{Check, Listing, Pull, PullState};
use towpath_git::Snapshot;

/// How long after a merge the comment still tracks its rollout.
const ROLLOUT_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

pub struct Follower {
    shared: Arc<FollowerContext>,
    number: u64,
    thread: Thread,
    /// The pull request's head, as it was last fetched.
    fetched_head: Option<Snapshot>,
    planned: Option<CurrentPlan>,
    /// The commit whose trust was last determined, with that trust.
    trust: Option<(String, Trust)>,
    /// The pull request's `updated` in the last two listings. Forges count it in seconds, so a comment can arrive
    /// without changing it.
    seen: [String; 2],
    posted_check: Option<(String, Check)>,
    /// The changed services, as they were last written to the history.
    recorded: Option<BTreeSet<ServiceId>>,
    /// The project that the preview was last given, or the reason why there is none.
    preview: Option<Result<Arc<Project>>>,
    /// When the pull request was first seen merged. Timeouts count from here, however often a step fails.
    merged: Option<Instant>,
}

impl Follower {
    pub fn new(shared: Arc<FollowerContext>, number: u64) -> Self {
        let thread = Thread::new(number, &format!("server {} {}", shared.project, shared.scope.key()));
        Self {
            shared,
            number,
            thread,
            fetched_head: None,
            planned: None,
            trust: None,
            seen: Default::default(),
            posted_check: None,
            recorded: None,
            preview: None,
            merged: None,
        }
    }

    /// Follows the pull request, retrying after errors. Returns its number once there is nothing more to do.
    pub async fn run(mut self) -> u64 {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(120));
        let mut last_logged = None;
        let mut listing = self.shared.pulls.watch();
        loop {
            let started = Instant::now();
            let Err(problem) = self.follow().await else { return self.number };
            if started.elapsed() > Duration::from_secs(300) {
                backoff.reset();
            }
            if last_logged.as_ref() != Some(&problem) {
                tracing::warn!(pull_request = self.number, "{problem}");
                last_logged = Some(problem);
            }
            // The delay ends early if the pull request gets a new commit or label, or is closed.
            let failed = self.listed();
            let is_other =
                |pulls: &Listing| pulls.as_ref().and_then(|pulls| pulls.get(&self.number)) != failed.as_ref();
            let _ = tokio::time::timeout(backoff.next_delay(), async { drop(listing.wait_for(is_other).await) }).await;
        }
    }

    fn listed(&self) -> Option<Pull> {
        self.shared.pulls.watch().borrow().as_ref()?.get(&self.number).cloned()
    }

    fn base(&self) -> Result<Arc<Project>> {
        self.shared.source.newest_project()
    }

    fn warning_of_broken_base(&self) -> String {
        let latest = self.shared.source.latest.borrow();
        latest.problems.iter().find(|problem| problem.location.is_some()).map_or_else(String::new, |problem| {
            format!(
                "**The base branch does not load:** {}. This plan is against its last commit that did.\n\n",
                code(problem)
            )
        })
    }

    async fn follow(&mut self) -> Result<()> {
        let mut listing = self.shared.pulls.watch();
        let mut latest = self.shared.source.latest.clone();
        let mut poll_backoff = POLL_BACKOFF;
        let mut is_listing_new = true;
        let mut last = None;
        loop {
            latest.mark_unchanged();
            listing.mark_unchanged();
            if is_listing_new {
                last = None;
            }
            let pull = match self.listed().or(last.take()) {
                Some(pull) => pull,
                None => match self.shared.pulls.forge.pull(self.number).await? {
                    Some(pull) if pull.state == PullState::Open && pull.base_branch == self.shared.branch => pull,
                    ended => return self.end(ended).await,
                },
            };
            let is_changing = self.update(&pull, is_listing_new).await?;
            last = Some(pull);
            let replan_at = self.planned.as_ref().and_then(|planned| planned.replan_at);
            let until_replan = replan_at.map(|time| time.saturating_duration_since(Instant::now()));
            let pause = if is_changing {
                poll_backoff.next_delay().min(until_replan.unwrap_or(Duration::MAX))
            } else {
                poll_backoff.reset();
                until_replan.unwrap_or(Duration::from_secs(60))
            };
            is_listing_new = tokio::select! {
                _ = listing.changed() => true,
                _ = latest.changed() => false,
                () = tokio::time::sleep(pause) => false,
            };
        }
    }

    /// Brings the comment, the status and the preview up to date. Returns true if the preview is still changing, and so
    /// must be polled.
    async fn update(&mut self, pull: &Pull, is_listing_new: bool) -> Result<bool> {
        let forge = self.shared.pulls.forge.clone();

        let trust = self.update_trust(pull, is_listing_new).await?;

        self.release_unless_wanted(pull)?;
        self.plan(pull, trust).await?;
        let (status_text, is_changing) = self.update_preview(pull, trust).await?;
        let Some(planned) = &self.planned else { return Ok(is_changing) };
        let posted =
            self.thread.post(&forge, &(self.warning_of_broken_base() + &status_text), Some(&planned.text)).await;
        let check = (pull.head.clone(), planned.check());
        if self.posted_check.as_ref() != Some(&check) {
            forge.set_status(pull, &check.1).await?;
            self.posted_check = Some(check);
        }
        let touched = planned.touched();
        if self.recorded.as_ref() != Some(&touched) {
            self.shared.history.follow_pull(self.number, Some(&touched)).await?;
            self.recorded = Some(touched);
        }
        posted.map(|()| is_changing)
    }

    /// Returns the trust in the head commit. It reads the comments again only for a new commit, or if a permission is
    /// awaited and may have arrived.
    async fn update_trust(&mut self, pull: &Pull, is_listing_new: bool) -> Result<Trust> {
        let awaits_permission = self.planned.as_ref().is_some_and(|planned| planned.review.awaits_permission())
            || self.does_preview_await_permission();
        let may_be_allowed_now =
            is_listing_new && awaits_permission && self.seen.iter().any(|seen| *seen != pull.updated);
        let trust = match &self.trust {
            Some((head, trust)) if *head == pull.head && !may_be_allowed_now => *trust,
            _ => {
                self.thread.forget_comments();
                match self.thread.trust_in(&self.shared.pulls.forge, pull).await {
                    Err(problem) if !problem.is_transient => {
                        tracing::warn!(pull_request = self.number, "{problem}");
                        Trust::by_default(pull)
                    }
                    trust => trust?,
                }
            }
        };
        self.trust = Some((pull.head.clone(), trust));
        if is_listing_new {
            self.seen = [pull.updated.clone(), std::mem::take(&mut self.seen[0])];
        }
        Ok(trust)
    }

    /// Finishes with a pull request that was merged, closed, deleted or pointed at another branch.
    async fn end(&mut self, pull: Option<Pull>) -> Result<()> {
        let shared = self.shared.clone();
        let had_preview = !matches!(shared.previews.phase(self.number), Phase::Absent);
        shared.previews.release(self.number);
        self.fetched_head = None;
        self.planned = None;
        self.preview = None;
        self.recorded = None;
        let forge = &shared.pulls.forge;
        match pull {
            Some(pull) if pull.base_branch != shared.branch => {
                self.thread.post(forge, "Its base branch is now another, so this plan no longer holds.\n", None).await?
            }
            Some(Pull { state: PullState::Merged { commit, .. }, .. }) => {
                let merged = *self.merged.get_or_insert_with(Instant::now);
                if let Err(problem) = self.follow_merge(commit, merged).await {
                    if merged.elapsed() < ROLLOUT_TIMEOUT {
                        return Err(problem);
                    }
                    tracing::warn!(pull_request = self.number, "gave up following its merge after a day: {problem}");
                }
            }
            Some(_) if had_preview => self.thread.post(forge, "It is closed, which ends its preview.\n", None).await?,
            _ => {}
        }
        shared.history.follow_pull(self.number, None).await
    }

    async fn follow_merge(&mut self, commit: String, merged: Instant) -> Result<()> {
        let shared = self.shared.clone();
        let forge = &shared.pulls.forge;
        let touched = shared.history.services_of_pull(self.number).await?;
        shared.source.refresh().await;
        let base = self.base()?;
        let mut poll_backoff = POLL_BACKOFF;
        let mut rollout = match MergeRollout::new(base, commit, touched).await {
            Ok(rollout) => rollout,
            Err(problem) => {
                let status_text = give_up(problem, merged.elapsed())?;
                return self.thread.post(forge, &status_text, None).await;
            }
        };
        loop {
            let status_text = rollout.update(&shared, &*self.base()?).await?;
            self.thread.post(forge, &status_text, None).await?;
            if rollout.is_over() || merged.elapsed() > ROLLOUT_TIMEOUT {
                return Ok(());
            }
            tokio::time::sleep(poll_backoff.next_delay()).await;
        }
    }
}
