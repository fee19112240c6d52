//! `rollback`: takes the run's version out of the stage, and puts the last good one back.

use super::moving::Scene;
use super::{Job, Stop, stop};
use crate::deploy_command;
use crate::history::{Effect, Lane, Stamp, Verdict};
use crate::machine::{End, Outcome};
use towpath_config::{Pin, Version};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};

/// The version to return to from `bad`, which the pin has. `None` where dropping the candidate is enough.
pub fn way_back(pin: &Pin, lane: &Lane, bad: &str, id: &ServiceId) -> Result<Option<String>> {
    let by_hand = format!("choose one with {}", deploy_command(&id.service, "VERSION", &id.stage));
    if !pin.runs(bad) {
        return Ok(None);
    } else if bad == Version::HEAD {
        return Err(
            Problem::new(format!("{id} follows HEAD, so it has no version to roll back")).hint("revert the commit")
        );
    } else if lane.restored.as_deref() == Some(bad) {
        let was_only_tried = pin.has_candidate(bad);
        let problem = Problem::new(format!("a rollback put {bad} into {id}, and a rollback is never rolled back"));
        return if was_only_tried { Ok(None) } else { Err(problem.hint(by_hand)) };
    }
    let none = Problem::new(format!("no version other than {bad} has passed in {id}, so there is none to go back to"));
    lane.last_good(pin, bad).map(Some).ok_or(none.hint(by_hand))
}

impl Job {
    pub(super) async fn roll_back(&self) -> Result<Outcome, Stop> {
        let (run, bad) = (&self.run, &self.run.version);
        // If the commit was made before a crash, the pin no longer tells whether `bad` was live.
        let mut was_live = self
            .task
            .effect
            .map_or_else(|| self.lane.abandoned.as_ref() != Some(bad), |effect| effect == Effect::RolledBack);
        let (pin, head, commit) = loop {
            let scene = self.look().await?;
            if scene.own_commit.is_some() {
                break (scene.pin.clone(), scene.head(), scene.own_commit);
            }
            was_live = scene.pin.runs(bad);
            // Even a decision to do nothing must hold against the newest commit.
            let decided = self.restored_pin(&scene).await;
            let wanted = decided.as_ref().unwrap_or(&scene.pin);
            let subject = match scene.pin.runs(bad) {
                true => format!("Roll {} back from {bad} to {} in {}", run.service, wanted.summary(), run.stage),
                false => format!("Drop the candidate {} {bad} in {}", run.service, run.stage),
            };
            if let Some(landed) = self.commit(&scene, wanted, subject).await? {
                break (decided?, landed.head, landed.commit);
            }
        };
        let effect = if was_live { Effect::RolledBack } else { Effect::Dropped };
        pin.version.iter().for_each(|version| self.report_pin(effect, version, commit.clone()));
        self.await_cluster(&pin, head).await?;
        Ok(Outcome::new(End::With(Verdict::Pass), format!("{bad} is out, and {} is healthy", pin.summary())))
    }

    async fn restored_pin(&self, scene: &Scene) -> Result<Pin, Stop> {
        let (pin, bad) = (&scene.pin, &self.run.version);
        if !pin.runs(bad) && !pin.has_candidate(bad) {
            let end = if self.run.triggered_by.is_some() { End::Skipped } else { End::With(Verdict::Fail) };
            return stop(end, format!("there is nothing to roll back: the stage runs {}, not {bad}", pin.summary()));
        }
        let Some(name) = way_back(pin, &self.lane, bad, &self.run.lane())? else {
            return Ok(Pin { candidate: None, serves_candidate: false, ..pin.clone() });
        };
        let passed = Stamp::find(&self.lane.passed, &name).and_then(|stamp| stamp.version.commit.clone());
        let seen = self.workshop.history.tag(&format!("{}-{name}", self.run.service)).await?.map(|seen| seen.commit);
        let restored = Pin { version: Some(Version { name: name.clone(), commit: passed.or(seen) }), ..Pin::default() };
        let rendered = self.render(scene, &restored).await;
        rendered.map_err(|problem| problem.about(format!("{name} no longer renders, so nothing was committed")))?;
        Ok(restored)
    }
}
