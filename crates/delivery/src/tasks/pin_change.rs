//! The steps that every change of a pin takes: render, commit, and wait for the cluster.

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

/// The repository has the desired pin.
pub struct Landed {
    /// The head of the branch at that moment.
    pub head: Option<String>,
    /// The commit that changed the pin, if one was needed.
    pub commit: Option<String>,
}

impl TaskWorker {
    pub(super) async fn read_repository(&self) -> Result<RepositoryView> {
        let project = self.project()?;
        let id = self.run.service_id();
        let line = trailer(&self.task.id);
        let since = self.task.head.clone();
        let merged = lock(&self.pull_request).as_ref().and_then(|pull| pull.merged.clone());
        blocking(move || {
            let pin = Pin::read(&project.snapshot, &id)?;
            let own_commit = project.snapshot.commit_with_line(&line, &since)?;
            Ok(RepositoryView { project, pin, own_commit: merged.or(own_commit) })
        })
        .await?
    }

    /// Renders the service as the stage's cluster would get it under `pin`.
    pub(super) async fn render(&self, view: &RepositoryView, pin: &Pin) -> Result<Rendered> {
        let project = view.project.clone();
        let id = self.run.service_id();
        let wanted = pin.clone();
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

    /// Commits a pin, or proposes it in a pull request. Returns `None` if the task must read the repository again.
    ///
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
        let change = PinChange {
            id: self.run.service_id(),
            project: view.project.clone(),
            expected: view.pin.clone(),
            wanted: wanted.clone(),
            subject,
            why,
            task: self.task.id.clone(),
        };
        if *wanted != view.pin && self.goes_by_pull_request(view)? {
            self.propose(change).await?;
            return Ok(None);
        }
        match self.shared.pins.write(change).await? {
            WriteOutcome::Landed { head, has_committed } => {
                let commit = if has_committed { head.clone() } else { None };
                Ok(Some(Landed { head, commit }))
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
        let mut updates = delivery.progress_tracker.watch(&self.run.service_id());
        let mut latest = delivery.settings.source.latest.clone();
        latest.mark_changed();
        let mut noted = String::new();
        loop {
            if latest.has_changed().unwrap_or(false) {
                latest.mark_unchanged();
                self.stop_if_pin_changed(pin, head.clone()).await?;
            }
            let progress = updates.borrow_and_update().as_ref().and_then(|reported| progress_of(reported, pin));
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
                changed = updates.changed() => changed,
                changed = latest.changed() => changed.map(|()| latest.mark_changed()),
            };
            changed.map_err(|_| stopped("the engine has stopped"))?;
        }
    }

    /// Ends the task as superseded if someone has pinned another version after the commit `since`.
    async fn stop_if_pin_changed(&self, pin: &Pin, since: Option<String>) -> Result<(), Stop> {
        let project = self.project()?;
        let id = self.run.service_id();
        let found = blocking(move || {
            let snapshot = &project.snapshot;
            // A snapshot that lacks the task's commit still has the old pin, which is nobody's change.
            if let Some(head) = &snapshot.head
                && let Some(since) = since
                && snapshot.descent(&head.id, &since).is_known_not_to_descend()
            {
                return None;
            }
            Pin::read(snapshot, &id).ok()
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

/// Returns the engine's progress with `pin`, or `None` while the engine is still at another pin.
fn progress_of(reported: &ServiceProgress, pin: &Pin) -> Option<Progress> {
    let version = pin.version.as_ref()?;
    let is_same_commit = match (&version.commit, &reported.commit) {
        (Some(pinned), Some(applied)) => applied.starts_with(pinned),
        _ => true,
    };
    let candidate = pin.candidate.as_ref().map(|candidate| (candidate.name.clone(), pin.serves_candidate));
    if version.name != reported.version || !is_same_commit || candidate != reported.candidate {
        return None;
    }
    Some(reported.progress.clone())
}
