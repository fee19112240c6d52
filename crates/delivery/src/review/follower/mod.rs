//! Looks after one pull request: its comment, its commit status and its preview.

mod planning;
mod preview;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::planning::Planned;
use super::aftermath::{Aftermath, give_up};
use super::bot::Shared;
use super::markdown::text::code;
use super::previews::Phase;
use super::{Thread, Trust};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_forge::{Check, Listing, Pull, PullState};
use towpath_git::Snapshot;

/// How long after a merge its outcome is still brought up to date.
const LONGEST_AFTERMATH: Duration = Duration::from_secs(24 * 3600);
const GLANCES: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

pub struct Follower {
    shared: Arc<Shared>,
    number: u64,
    thread: Thread,
    /// The pull request's head.
    copy: Option<Snapshot>,
    planned: Option<Planned>,
    /// With the commit that it is for.
    trust: Option<(String, Trust)>,
    /// `updated` at the last two looks. Forges count it in seconds, so a comment can arrive and leave it as it was.
    seen: [String; 2],
    posted_check: Option<(String, Check)>,
    /// The services that it changes, as the history has them.
    recorded: Option<BTreeSet<ServiceId>>,
    /// The project that its preview was last given, or why there is none.
    preview: Option<Result<Arc<Project>>>,
    /// When it was first seen merged. The limits count from here, however often a step fails.
    merged: Option<Instant>,
}

impl Follower {
    pub fn new(shared: Arc<Shared>, number: u64) -> Self {
        let thread = Thread::new(number, &format!("server {} {}", shared.project, shared.scope.key()));
        Self {
            shared,
            number,
            thread,
            copy: None,
            planned: None,
            trust: None,
            seen: Default::default(),
            posted_check: None,
            recorded: None,
            preview: None,
            merged: None,
        }
    }

    /// Returns its number once there is nothing more to do.
    pub async fn run(mut self) -> u64 {
        let (mut backoff, mut said) = (Backoff::new(Duration::from_millis(250), Duration::from_secs(120)), None);
        let mut listing = self.shared.pulls.watch();
        loop {
            let started = Instant::now();
            let Err(problem) = self.follow().await else { return self.number };
            if started.elapsed() > Duration::from_secs(300) {
                backoff.reset();
            }
            if said.replace(problem.clone()).as_ref() != Some(&problem) {
                tracing::warn!(pull_request = self.number, "{problem}");
            }
            // A new commit, a new label or its closing need not wait for the end of the delay.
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
        let (mut listing, mut latest) = (self.shared.pulls.watch(), self.shared.source.latest.clone());
        let (mut glances, mut is_listing_new, mut last) = (GLANCES, true, None);
        loop {
            latest.mark_unchanged();
            listing.mark_unchanged();
            let pull = match self.listed().or(last.take().filter(|_| !is_listing_new)) {
                Some(pull) => pull,
                None => match self.shared.pulls.forge.pull(self.number).await? {
                    Some(pull) if pull.state == PullState::Open && pull.base_branch == self.shared.branch => pull,
                    ended => return self.end(ended).await,
                },
            };
            let is_in_motion = self.tend(&pull, is_listing_new).await?;
            last = Some(pull);
            if !is_in_motion {
                glances.reset();
            }
            let due = self
                .planned
                .as_ref()
                .and_then(|planned| planned.again_at)
                .map(|time| time.saturating_duration_since(Instant::now()));
            let pause = due
                .into_iter()
                .chain(is_in_motion.then(|| glances.next_delay()))
                .min()
                .unwrap_or(Duration::from_secs(60));
            is_listing_new = tokio::select! {
                _ = listing.changed() => true,
                _ = latest.changed() => false,
                () = tokio::time::sleep(pause) => false,
            };
        }
    }

    /// Brings the comment, the status and the preview up to date. True if the preview is about to change by itself.
    async fn tend(&mut self, pull: &Pull, is_listing_new: bool) -> Result<bool> {
        let forge = self.shared.pulls.forge.clone();

        let awaits_permission = self.planned.as_ref().is_some_and(|planned| planned.review.awaits_permission())
            || self.does_preview_await_permission();
        let may_have_news = is_listing_new && awaits_permission && self.seen.iter().any(|seen| *seen != pull.updated);
        let trust = match self.trust.as_ref().filter(|(head, _)| *head == pull.head && !may_have_news) {
            Some((_, trust)) => *trust,
            None => {
                self.thread.forget_comments();
                match self.thread.trust_in(&forge, pull).await {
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

        self.release_unless_wanted(pull)?;
        self.plan(pull, trust).await?;
        let (news, is_in_motion) = self.tend_preview(pull, trust).await?;
        let Some(planned) = &self.planned else { return Ok(is_in_motion) };
        let posted = self.thread.post(&forge, &(self.warning_of_broken_base() + &news), Some(&planned.text)).await;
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
        posted.map(|()| is_in_motion)
    }

    /// It was merged, closed, deleted or pointed at another branch.
    async fn end(&mut self, pull: Option<Pull>) -> Result<()> {
        let (shared, had_preview) =
            (self.shared.clone(), !matches!(self.shared.previews.phase(self.number), Phase::Absent));
        shared.previews.release(self.number);
        (self.copy, self.planned, self.preview, self.recorded) = (None, None, None, None);
        let forge = &shared.pulls.forge;
        match pull.map(|pull| (pull.base_branch == shared.branch, pull.state)) {
            Some((true, PullState::Merged { commit, .. })) => {
                let merged = *self.merged.get_or_insert_with(Instant::now);
                if let Err(problem) = self.follow_merge(commit, merged).await {
                    if merged.elapsed() < LONGEST_AFTERMATH {
                        return Err(problem);
                    }
                    tracing::warn!(pull_request = self.number, "gave up following its merge after a day: {problem}");
                }
            }
            Some((true, _)) if had_preview => {
                self.thread.post(forge, "It is closed, which ends its preview.\n", None).await?
            }
            Some((false, _)) => {
                self.thread.post(forge, "Its base branch is now another, so this plan no longer holds.\n", None).await?
            }
            _ => {}
        }
        shared.history.follow_pull(self.number, None).await
    }

    async fn follow_merge(&mut self, commit: String, merged: Instant) -> Result<()> {
        let shared = self.shared.clone();
        let (forge, touched) = (&shared.pulls.forge, shared.history.services_of_pull(self.number).await?);
        shared.source.refresh().await;
        let (base, mut glances) = (self.base()?, GLANCES);
        let mut aftermath = match Aftermath::new(base, commit, touched).await {
            Ok(aftermath) => aftermath,
            Err(problem) => {
                let news = give_up(problem, merged.elapsed())?;
                return self.thread.post(forge, &news, None).await;
            }
        };
        loop {
            let news = aftermath.look(&shared, &*self.base()?).await?;
            self.thread.post(forge, &news, None).await?;
            if aftermath.is_over() || merged.elapsed() > LONGEST_AFTERMATH {
                return Ok(());
            }
            tokio::time::sleep(glances.next_delay()).await;
        }
    }
}
