//! The steps that every move of a pin takes: render, commit, and wait for the cluster.

use std::sync::Arc;

use super::{Stop, TaskWorker, stop};
use crate::history::{Effect, Verdict};
use crate::machine::{End, Report};
use crate::pins::{PinChange, WriteOutcome, trailer};
use crate::stopped;
use towpath_config::{Pin, Project, Version, first_problem};
use towpath_core::problem::{Problem, Result};
use towpath_crds::events::{Progress, ServiceProgress};
use towpath_engine::Environments;
use towpath_io::threads::{blocking, lock};
use towpath_render::{Environment, Rendered};

/// The repository as a task finds it.
pub struct RepositoryView {
    pub project: Arc<Project>,
    pub pin: Pin,
    /// The last commit that this task has made.
    pub own_commit: Option<String>,
}

impl RepositoryView {
    pub fn head(&self) -> Option<String> {
        self.project.snapshot.head_id().map(str::to_owned)
    }
}

pub struct Landed {
    pub head: Option<String>,
    pub commit: Option<String>,
}

impl TaskWorker {
    pub(super) async fn read_repository(&self) -> Result<RepositoryView> {
        let (project, id, line, since) =
            (self.project()?, self.run.service_id(), trailer(&self.task.id), self.task.head.clone());
        let merged = lock(&self.pull_request).as_ref().and_then(|pull| pull.merged.clone());
        blocking(move || {
            let (pin, own_commit) =
                (Pin::read(&project.snapshot, &id)?, project.snapshot.commit_with_line(&line, &since)?);
            Ok(RepositoryView { project, pin, own_commit: merged.or(own_commit) })
        })
        .await?
    }

    /// As the stage's cluster would have it.
    pub(super) async fn render(&self, view: &RepositoryView, pin: &Pin) -> Result<Rendered> {
        let (project, id, wanted) = (view.project.clone(), self.run.service_id(), pin.clone());
        let placement =
            blocking(move || project.under_pin(project.known_stage(&id.stage)?, &id.service, &wanted)).await??;
        let unpinned =
            || Problem::new("the pin names no version").about(self.run.service_id()).hint("`towpath deploy` pins one");
        let inputs = placement.ok_or_else(unpinned)?.inputs.map_err(first_problem)?;
        let context = &self.shared.context;
        let environment = Environments::new(context).of(&view.project, &self.run.stage, &inputs).await?;
        let environment = Environment { is_upgrade: view.pin.version.is_some(), ..environment };
        context.renderer.render(&inputs, &environment).await.map_err(first_problem)
    }

    /// `None` if the repository has changed, so that the task must look again.
    /// If `wanted` is the pin as it is, this commits nothing, and only checks for such a change.
    pub(super) async fn commit(
        &self,
        view: &RepositoryView,
        wanted: &Pin,
        subject: String,
    ) -> Result<Option<Landed>, Stop> {
        let cause = &self.run.cause;
        let why = format!("Run {}, started by {}: {}", self.run.id, cause.actor, cause.reason)
            .trim_end_matches([':', ' '])
            .to_owned();
        let (project, expected, task) = (view.project.clone(), view.pin.clone(), self.task.id.clone());
        let wanted =
            PinChange { id: self.run.service_id(), project, expected, wanted: wanted.clone(), subject, why, task };
        if wanted.wanted != view.pin && self.goes_by_pull_request(view)? {
            return self.propose(wanted).await.map(|()| None);
        }
        match self.shared.pins.write(wanted).await? {
            WriteOutcome::Landed { head, has_committed } => {
                Ok(Some(Landed { commit: head.clone().filter(|_| has_committed), head }))
            }
            WriteOutcome::Outdated if Arc::ptr_eq(&self.project()?, &view.project) => {
                let problems = self.shared.delivery.settings.source.latest.borrow().problems.clone();
                Err(first_problem(problems).about("the repository's newest commit cannot be used").transient().into())
            }
            WriteOutcome::Outdated => Ok(None),
        }
    }

    pub(super) fn report_pin(&self, effect: Effect, version: &Version, commit: Option<String>) {
        self.report(Report::Pinned { effect, version: version.clone(), commit });
    }

    /// Waits until the cluster runs `pin`, which the repository has had since `head`, and is healthy.
    pub(super) async fn await_cluster(&self, pin: &Pin, head: Option<String>) -> Result<(), Stop> {
        let delivery = &self.shared.delivery;
        let (mut standing, mut latest) =
            (delivery.standings.watch(&self.run.service_id()), delivery.settings.source.latest.clone());
        latest.mark_changed();
        let mut noted = String::new();
        loop {
            if latest.has_changed().unwrap_or(false) {
                latest.mark_unchanged();
                self.stop_if_pin_changed(pin, head.clone()).await?;
            }
            let progress = standing.borrow_and_update().as_ref().and_then(|standing| progress_of(standing, pin));
            let reason = match (progress, latest.borrow().problems.first()) {
                (Some(Progress::Ready), _) => return Ok(()),
                (Some(Progress::Failed(why)), _) => return stop(End::With(Verdict::Fail), why),
                (Some(Progress::Waiting(why)), _) if !why.is_empty() => why,
                (None, Some(problem)) => problem.to_string(),
                _ => "waiting for it to be applied".to_owned(),
            };
            if reason != noted {
                noted.clone_from(&reason);
                self.note(reason);
            }
            let changed = tokio::select! {
                changed = standing.changed() => changed,
                changed = latest.changed() => changed.map(|()| latest.mark_changed()),
            };
            changed.map_err(|_| stopped("the engine has stopped"))?;
        }
    }

    async fn stop_if_pin_changed(&self, pin: &Pin, since: Option<String>) -> Result<(), Stop> {
        let (project, id) = (self.project()?, self.run.service_id());
        let found = blocking(move || {
            let snapshot = &project.snapshot;
            let is_behind = snapshot
                .head
                .as_ref()
                .zip(since)
                .is_some_and(|(head, since)| snapshot.descent(&head.id, &since).is_known_not_to_descend());
            Pin::read(snapshot, &id).ok().filter(|_| !is_behind)
        });
        let names = |pin: &Pin| {
            [&pin.version, &pin.candidate].map(|version| version.as_ref().map(|version| version.name.clone()))
        };
        match found.await?.filter(|found| names(found) != names(pin)) {
            Some(found) => stop(
                End::Superseded,
                format!("someone has changed the pin, and the stage now runs {}", found.summary()),
            ),
            None => Ok(()),
        }
    }
}

/// `None` while the engine is still at another pin.
fn progress_of(standing: &ServiceProgress, pin: &Pin) -> Option<Progress> {
    let version = pin.version.as_ref().filter(|version| version.name == standing.version)?;
    let is_same_commit =
        version.commit.as_ref().zip(standing.commit.as_ref()).is_none_or(|(wanted, seen)| seen.starts_with(wanted));
    let candidate = pin.candidate.as_ref().map(|candidate| (candidate.name.clone(), pin.serves_candidate));
    (is_same_commit && candidate == standing.candidate).then(|| standing.progress.clone())
}
