//! The `rollback` task takes the run's version out of the stage, and puts the last good one back.

use super::pin_change::RepositoryView;
use super::{Stop, TaskWorker, stop};
use crate::deploy_command;
use crate::history::{DatedVersion, Effect, StageRecord, Verdict};
use crate::machine::{End, Outcome};
use towpath_config::{Pin, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};

/// Returns the version that replaces the pinned version `bad`, or `None` if dropping the candidate is enough.
pub fn rollback_target(pin: &Pin, stage_record: &StageRecord, bad: &str, id: &ServiceId) -> Result<Option<String>> {
    let by_hand = format!("choose one with {}", deploy_command(&id.service, "VERSION", &id.stage));
    if !pin.runs(bad) {
        return Ok(None);
    }
    if bad == Version::HEAD {
        return Err(
            Problem::new(format!("{id} follows HEAD, so it has no version to roll back")).hint("revert the commit")
        );
    }
    if stage_record.restored.as_deref() == Some(bad) {
        let was_only_tried = pin.has_candidate(bad);
        let problem = Problem::new(format!("a rollback put {bad} into {id}, and a rollback is never rolled back"));
        return if was_only_tried { Ok(None) } else { Err(problem.hint(by_hand)) };
    }
    let none = Problem::new(format!("no version other than {bad} has passed in {id}, so there is none to go back to"));
    stage_record.last_good(pin, bad).map(Some).ok_or(none.hint(by_hand))
}

impl TaskWorker {
    pub(super) async fn roll_back(&self) -> Result<Outcome, Stop> {
        let run = &self.run;
        let bad = &run.version;
        // If the commit was made before a crash, the pin no longer tells whether `bad` was live.
        let mut was_live = match self.task.effect {
            Some(effect) => effect == Effect::RolledBack,
            None => self.stage_record.abandoned.as_ref() != Some(bad),
        };
        let (pin, head, commit) = loop {
            let view = self.read_repository().await?;
            if view.own_commit.is_some() {
                break (view.pin.clone(), view.head(), view.own_commit);
            }
            was_live = view.pin.runs(bad);
            // Even a decision to do nothing must hold against the newest commit.
            let decided = self.restored_pin(&view).await;
            let wanted = decided.as_ref().unwrap_or(&view.pin);
            let subject = if was_live {
                format!("Roll {} back from {bad} to {} in {}", run.service, wanted.summary(), run.stage)
            } else {
                format!("Drop the candidate {} {bad} in {}", run.service, run.stage)
            };
            if let Some(landed) = self.commit(&view, wanted, subject).await? {
                break (decided?, landed.head, landed.commit);
            }
        };
        let effect = if was_live { Effect::RolledBack } else { Effect::Dropped };
        if let Some(version) = &pin.version {
            self.report_pin(effect, version, commit);
        }
        self.await_cluster(&pin, head).await?;
        Ok(Outcome::new(End::With(Verdict::Pass), format!("{bad} is out, and {} is healthy", pin.summary())))
    }

    /// Returns the pin without the run's version, after checking that the restored version still renders.
    async fn restored_pin(&self, view: &RepositoryView) -> Result<Pin, Stop> {
        let pin = &view.pin;
        let bad = &self.run.version;
        if !pin.runs(bad) && !pin.has_candidate(bad) {
            let end = if self.run.triggered_by.is_some() { End::Skipped } else { End::With(Verdict::Fail) };
            return stop(end, format!("there is nothing to roll back: the stage runs {}, not {bad}", pin.summary()));
        }
        let Some(name) = rollback_target(pin, &self.stage_record, bad, &self.run.service_id())? else {
            return Ok(Pin { candidate: None, serves_candidate: false, ..pin.clone() });
        };
        let passed = DatedVersion::find(&self.stage_record.passed, &name).and_then(|pass| pass.version.commit.clone());
        let seen = self.shared.history.tag(&format!("{}-{name}", self.run.service)).await?.map(|seen| seen.commit);
        let restored = Pin { version: Some(Version { name: name.clone(), commit: passed.or(seen) }), ..Pin::default() };
        let rendered = self.render(view, &restored).await;
        rendered.map_err(|problem| problem.about(format!("{name} no longer renders, so nothing was committed")))?;
        Ok(restored)
    }
}
