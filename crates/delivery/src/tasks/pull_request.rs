//! Moves a pin by a pull request, in a stage that asks for that.

use std::time::Duration;

use tokio::time::Instant;

use super::pin_change::RepositoryView;
use super::{Stop, TaskWorker, stop};
use crate::history::{Evaluation, PullRequest, Run, RunFilter, Target, Verdict};
use crate::machine::{End, Report};
use crate::pins::PinChange;
use crate::review::markdown::text::{cell, code};
use crate::review::{Proposal, Reviewer, Trust, markdown};
use crate::{pins, pull_requests, stopped};
use towpath_config::{Pin, Promotion};
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{clipped, figure};
use towpath_forge::{LONGEST_TEXT, OpenPulls, Pull, PullState};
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
        Ok(Promotion::PullRequest == if self.task.name == "rollback" { stage.rollback } else { stage.promotion })
    }

    fn pulls(&self) -> Result<&OpenPulls> {
        self.shared.delivery.settings.pulls.as_deref().ok_or_else(|| {
            Problem::new(format!("stage {} asks for a pull request, and this server has no forge", self.run.stage))
                .hint("name one with --forge or the config's `forge`, or set `promotion: commit`")
        })
    }

    /// Afterwards the task must look again: the pull request is merged, or the repository had moved on.
    pub(super) async fn propose(&self, wanted: PinChange) -> Result<(), Stop> {
        let (pulls, source) = (self.pulls()?, &self.shared.delivery.settings.source);
        let (from, to, title) = (wanted.expected.summary(), wanted.wanted.summary(), title(&wanted.subject));
        let base = source.refresh().await.project.unwrap_or(wanted.project.clone());
        if self.read_repository().await?.pin != wanted.expected {
            return Ok(());
        } else if lock(&self.pull_request).is_some() {
            return stop(End::Superseded, format!("someone has changed the pin to {from}"));
        }
        let target = base.snapshot.followed_branch()?.to_owned();
        let branch = pull_requests::branch(&base.name, &self.run, self.run.running_index().unwrap_or(0));
        let (origin, names) = (source.origin.clone(), (branch.clone(), target.clone()));
        let proposal = blocking(move || {
            let mut draft = Draft { message: pins::message(&[&wanted]), ..Draft::default() };
            wanted.add_to(&mut draft, &base.snapshot)?;
            let commit = origin.branch_off(&base.snapshot, &names.0, &draft, &Author::named("Towpath"))?;
            Proposal::new(&names.1, &base.snapshot, Some(base.clone()), &base.snapshot.at_commit(&commit)?)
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
        let closing = if self.task.name == "rollback" { "leaves it in place" } else { "rejects it" };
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
        let evaluated =
            |run: &Run| Some(evaluation(&run.stage, run.tasks.iter().rev().find_map(|task| task.evaluation.as_ref())?));
        text += &runs.iter().find_map(evaluated).unwrap_or_else(|| "No stage has evaluated this version.\n".to_owned());
        let reviewer = Reviewer::online(self.shared.context.clone(), Scope::default(), Trust::Allowed);
        let plan = markdown::render(&reviewer.review(proposal).await, LONGEST_TEXT.saturating_sub(text.len() + 1));
        Ok(format!("{text}\n{plan}"))
    }

    /// It returns at once unless the task has a pull request that is open.
    pub(super) async fn await_merge(&self) -> Result<(), Stop> {
        let Some(own) = lock(&self.pull_request).clone().filter(|pull| pull.merged.is_none()) else { return Ok(()) };
        let (pulls, source) = (self.pulls()?, &self.shared.delivery.settings.source);
        let (mut listing, mut latest) = (pulls.watch(), source.latest.clone());
        loop {
            latest.mark_unchanged();
            let is_listed = listing.borrow_and_update().as_ref().is_some_and(|open| open.contains_key(&own.number));
            let (project, id) = (self.project()?, self.run.service_id());
            let head = project.snapshot.head_id().map(str::to_owned);
            let pinned = blocking(move || Pin::read(&project.snapshot, &id))
                .await?
                .map_or(own.from.clone(), |pin| pin.summary());
            if !is_listed || pinned != own.from {
                // However long the forge fails, the pull request is still there to be merged.
                let mut pull = pulls.forge.pull(own.number).await.map_err(Problem::transient)?;
                for _ in 0..MAX_MERGE_POLLS {
                    if pinned == own.to && pull.as_ref().is_some_and(|pull| pull.state == PullState::Open) {
                        tokio::time::sleep(Duration::from_millis(500)).await;
                        pull = pulls.forge.pull(own.number).await.map_err(Problem::transient)?;
                    }
                }
                let (state, branch) =
                    pull.map_or((PullState::Closed, None), |pull| (pull.state, Some(pull.head_branch)));
                let merged = match &state {
                    PullState::Merged { commit, by } => {
                        Some((self.await_commit(commit, &own).await?, Some(by.clone())))
                    }
                    _ if pinned == own.to => head.map(|head| (head, None)),
                    _ => None,
                };
                if let Some(branch) = branch.filter(|branch| state != PullState::Open && !branch.is_empty()) {
                    pulls.forge.try_to_delete_branch(&branch).await;
                }
                match (merged, state) {
                    (Some((commit, by)), _) => {
                        self.note_pull_request(PullRequest { merged: Some(commit), ..own }, by);
                        return Ok(());
                    }
                    (_, PullState::Closed) => {
                        return stop(End::With(Verdict::Fail), format!("rejected: {} was closed", own.url));
                    }
                    _ if pinned != own.from => {
                        return stop(End::Superseded, format!("someone has changed the pin to {pinned}"));
                    }
                    _ => {}
                }
            }
            tokio::select! {
                Ok(()) = listing.changed() => {}
                Ok(()) = latest.changed() => {}
                else => return Err(stopped("the repository is no longer followed").into()),
            }
        }
    }

    /// Waits until the project that is in force has the merge, or else the pin that the merge brought.
    async fn await_commit(&self, commit: &str, pull: &PullRequest) -> Result<String> {
        let (started, mut backoff) =
            (Instant::now(), Backoff::new(Duration::from_millis(250), Duration::from_secs(15)));
        loop {
            let latest = self.shared.delivery.settings.source.refresh().await;
            let (project, does_load) = (latest.project, latest.problems.is_empty());
            let (merge, id, wanted) = (commit.to_owned(), self.run.service_id(), pull.to.clone());
            let found = blocking(move || {
                let snapshot = &project.as_ref()?.snapshot;
                let head = snapshot.head_id()?.to_owned();
                if merge.is_empty() {
                    Some(head)
                } else if snapshot.descent(&head, &merge) == Ancestry::Descends {
                    Some(merge)
                } else {
                    Pin::read(snapshot, &id).is_ok_and(|pin| pin.summary() == wanted).then_some(head)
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

/// For a merged pull request that the project lacks. A head that does not load may have it, so that has no limit.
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

/// A version can hold an `@` or a `#`, which a forge would take for a mention or a link.
fn title(subject: &str) -> String {
    clipped(subject, 200).replace('@', "@\u{200b}").replace('#', "#\u{200b}")
}

fn evaluation(stage: &str, evaluation: &Evaluation) -> String {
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
