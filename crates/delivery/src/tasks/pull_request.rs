//! Changes a pin through a pull request, in a stage that requires one.

use std::time::Duration;

use tokio::time::Instant;

use super::pin_change::RepositoryView;
use super::{Stop, TaskWorker, stop};
use crate::history::{Evaluation, PullRequest, Run, RunFilter, Target, TaskKind, Verdict};
use crate::machine::{End, Report};
use crate::pins::PinChange;
use crate::review::markdown::text::{cell, code};
use crate::review::{Proposal, Reviewer, Trust, markdown};
use crate::{pins, pull_requests, stopped};
use towpath_config::{Pin, Promotion};
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{clipped, figure};
use towpath_forge::{MAX_FORGE_TEXT_BYTES, OpenPulls, Pull, PullState};
use towpath_git::{Ancestry, Author, Draft};
use towpath_io::threads::{blocking, lock};
use towpath_kube::Scope;

const MAX_OBJECTIVES: usize = 30;
/// A forge moves the branch a moment before it calls the pull request merged.
const MAX_MERGE_POLLS: usize = 10;
/// A mirror may lag behind its forge, but a merge that a forced push has taken away never arrives.
const MERGE_ARRIVAL_TIMEOUT: Duration = Duration::from_secs(600);

impl TaskWorker {
    pub(super) fn goes_by_pull_request(&self, view: &RepositoryView) -> Result<bool> {
        let stage = view.project.known_stage(&self.run.stage)?;
        let promotion = if self.task.kind() == TaskKind::Rollback { stage.rollback } else { stage.promotion };
        Ok(promotion == Promotion::PullRequest)
    }

    fn pulls(&self) -> Result<&OpenPulls> {
        self.shared.delivery.settings.pulls.as_deref().ok_or_else(|| {
            Problem::new(format!("stage {} asks for a pull request, and this server has no forge", self.run.stage))
                .hint("name one with --forge or the config's `forge`, or set `promotion: commit`")
        })
    }

    /// Opens a pull request and waits for its merge, unless the pin has changed meanwhile. Either way, the task must
    /// read the repository again afterwards.
    pub(super) async fn propose(&self, wanted: PinChange) -> Result<(), Stop> {
        let pulls = self.pulls()?;
        let source = &self.shared.delivery.settings.source;
        let from = wanted.expected.summary();
        let to = wanted.wanted.summary();
        let title = title(&wanted.subject);
        let base = source.refresh().await.project.unwrap_or(wanted.project.clone());
        if self.read_repository().await?.pin != wanted.expected {
            return Ok(());
        }
        if lock(&self.pull_request).is_some() {
            return stop(End::Superseded, format!("someone has changed the pin to {from}"));
        }
        let target = base.snapshot.followed_branch()?.to_owned();
        let branch = pull_requests::branch(&base.name, &self.run, self.run.running_index().unwrap_or(0));
        let origin = source.origin.clone();
        let head_branch = branch.clone();
        let base_branch = target.clone();
        let proposal = blocking(move || {
            let mut draft = Draft { message: pins::message(&[&wanted]), ..Draft::default() };
            wanted.add_to(&mut draft, &base.snapshot)?;
            let commit = origin.branch_off(&base.snapshot, &head_branch, &draft, &Author::named("Towpath"))?;
            Proposal::new(&base_branch, &base.snapshot, Some(base.clone()), &base.snapshot.at_commit(&commit)?)
        });
        let body = self.description(&proposal.await??).await?;
        let Pull { number, url, .. } = pulls.forge.open_pull((&branch, &target), &title, &body).await?;
        self.note_pull_request(PullRequest { number, url, from, to, merged: None }, None);
        pulls.hint();
        self.await_merge().await
    }

    fn note_pull_request(&self, pull: PullRequest, by: Option<String>) {
        *lock(&self.pull_request) = Some(pull.clone());
        self.report(Report::PullRequest(pull, by));
    }

    async fn description(&self, proposal: &Proposal) -> Result<String> {
        let Run { service, version, stage, id, cause, .. } = &self.run;
        let closing = if self.task.kind() == TaskKind::Rollback { "leaves it in place" } else { "rejects it" };
        let mut text = format!(
            "Run {} for {} {} in {} goes on when this is merged. Closing this {closing}.\n\nStarted by {}: {}\n\n",
            code(id),
            code(service),
            code(version),
            code(stage),
            code(&cause.actor),
            code(&cause.reason),
        );
        let filter =
            RunFilter { service: Some(service.clone()), version: Some(version.clone()), ..RunFilter::default() };
        let runs = self.shared.history.runs(&filter, None, 100).await?;
        let evaluated = |run: &Run| {
            Some(evaluation_table(&run.stage, run.tasks.iter().rev().find_map(|task| task.evaluation.as_ref())?))
        };
        text += &runs.iter().find_map(evaluated).unwrap_or_else(|| "No stage has evaluated this version.\n".to_owned());
        let reviewer = Reviewer::online(self.shared.context.clone(), Scope::default(), Trust::Allowed);
        let plan =
            markdown::render(&reviewer.review(proposal).await, MAX_FORGE_TEXT_BYTES.saturating_sub(text.len() + 1));
        Ok(format!("{text}\n{plan}"))
    }

    /// Waits until the task's pull request is merged. Returns at once if the task has no open pull request.
    pub(super) async fn await_merge(&self) -> Result<(), Stop> {
        let Some(own) = lock(&self.pull_request).clone().filter(|pull| pull.merged.is_none()) else { return Ok(()) };
        let pulls = self.pulls()?;
        let mut listing = pulls.watch();
        let mut latest = self.shared.delivery.settings.source.latest.clone();
        loop {
            latest.mark_unchanged();
            let is_listed = listing.borrow_and_update().as_ref().is_some_and(|open| open.contains_key(&own.number));
            let project = self.project()?;
            let id = self.run.service_id();
            let head = project.snapshot.head_id().map(str::to_owned);
            let pinned = blocking(move || Pin::read(&project.snapshot, &id))
                .await?
                .map_or(own.from.clone(), |pin| pin.summary());
            let may_have_ended = !is_listed || pinned != own.from;
            if may_have_ended && self.check_merge(&own, &pinned, head).await? {
                return Ok(());
            }
            tokio::select! {
                Ok(()) = listing.changed() => {}
                Ok(()) = latest.changed() => {}
                else => return Err(stopped("the repository is no longer followed").into()),
            }
        }
    }

    /// Asks the forge what became of the pull request, and returns whether it is merged. `pinned` describes the pin at
    /// `head`. The task ends if the pull request was closed, or if someone has pinned something else.
    async fn check_merge(&self, own: &PullRequest, pinned: &str, head: Option<String>) -> Result<bool, Stop> {
        let forge = &self.pulls()?.forge;
        // Every error counts as transient: however long the forge fails, the pull request can still be merged.
        let mut pull = forge.pull(own.number).await.map_err(Problem::transient)?;
        for _ in 0..MAX_MERGE_POLLS {
            if pinned != own.to || pull.as_ref().is_none_or(|pull| pull.state != PullState::Open) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
            pull = forge.pull(own.number).await.map_err(Problem::transient)?;
        }
        let (state, branch) = match pull {
            Some(pull) => (pull.state, pull.head_branch),
            None => (PullState::Closed, String::new()),
        };
        let merge = match &state {
            PullState::Merged { commit, by } => Some((self.await_commit(commit, own).await?, Some(by.clone()))),
            _ if pinned == own.to => head.map(|head| (head, None)),
            _ => None,
        };
        if state != PullState::Open && !branch.is_empty() {
            forge.try_to_delete_branch(&branch).await;
        }
        if let Some((commit, merged_by)) = merge {
            self.note_pull_request(PullRequest { merged: Some(commit), ..own.clone() }, merged_by);
            return Ok(true);
        }
        if state == PullState::Closed {
            return stop(End::With(Verdict::Fail), format!("rejected: {} was closed", own.url));
        }
        if pinned != own.from {
            return stop(End::Superseded, format!("someone has changed the pin to {pinned}"));
        }
        Ok(false)
    }

    /// Waits until the project that is in force has the merge, or else the pin that the merge brought.
    async fn await_commit(&self, commit: &str, pull: &PullRequest) -> Result<String> {
        let started = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(15));
        loop {
            let latest = self.shared.delivery.settings.source.refresh().await;
            let project = latest.project;
            let does_load = latest.problems.is_empty();
            let merge = commit.to_owned();
            let id = self.run.service_id();
            let wanted = pull.to.clone();
            let found = blocking(move || {
                let snapshot = &project.as_ref()?.snapshot;
                let head = snapshot.head_id()?.to_owned();
                if merge.is_empty() {
                    Some(head)
                } else if snapshot.descent(&head, &merge) == Ancestry::Descends {
                    Some(merge)
                } else if Pin::read(snapshot, &id).is_ok_and(|pin| pin.summary() == wanted) {
                    Some(head)
                } else {
                    None
                }
            });
            if let Some(found) = found.await? {
                return Ok(found);
            }
            self.note(reason_to_wait(&pull.url, does_load, started.elapsed())?);
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }
}

/// Says why the task still waits for a merge that the project lacks, or gives up. A head that does not load may have
/// the merge, so that wait has no limit.
fn reason_to_wait(url: &str, does_load: bool, waited: Duration) -> Result<String> {
    if !does_load {
        let problem = Problem::new("its pull request is merged, and no commit that loads has that yet");
        Err(problem.hint("if this lasts, run `towpath validate` on the branch").transient())
    } else if waited < MERGE_ARRIVAL_TIMEOUT {
        Ok("its pull request is merged, and the branch does not have that yet".to_owned())
    } else {
        let problem =
            Problem::new(format!("{url} is merged, but after 10 minutes the branch has neither that nor its pin"));
        Err(problem.hint("a forced push may have removed it; if it is still wanted, ask for it again"))
    }
}

/// Makes a pull request's title. A version can hold an `@` or a `#`, which a forge would take for a mention or a link.
fn title(subject: &str) -> String {
    clipped(subject, 200).replace('@', "@\u{200b}").replace('#', "#\u{200b}")
}

fn evaluation_table(stage: &str, evaluation: &Evaluation) -> String {
    let Evaluation { result, score, pass_score, objectives, .. } = evaluation;
    let mut text = format!(
        "### Evaluation in {}: {result}\n\nThe score is {score:.0}%, and {pass_score}% passes.\n\n| Objective | Value | Passes if | Result |\n|---|---|---|---|\n",
        code(stage)
    );
    for objective in objectives.iter().take(MAX_OBJECTIVES) {
        let criteria = Target::describe(&objective.pass).unwrap_or_default();
        let [name, criteria] = [objective.title(), criteria.as_str()].map(|text| cell(clipped(text, 100)));
        let value = objective.value.map_or("none".to_owned(), figure);
        text += &format!("| {name} | {value} | {criteria} | {} |\n", objective.result.map_or("info", Verdict::as_str));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_is_given_up_only_when_a_head_that_loads_has_long_lacked_it() {
        let judge =
            |does_load, waited| reason_to_wait("pull/1", does_load, waited).map_err(|problem| problem.is_transient);
        assert!(judge(true, Duration::ZERO).is_ok());
        assert_eq!(judge(false, MERGE_ARRIVAL_TIMEOUT), Err(true));
        assert_eq!(judge(true, MERGE_ARRIVAL_TIMEOUT), Err(false));
    }
}
