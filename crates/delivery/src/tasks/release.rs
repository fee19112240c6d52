//! The `release` task makes the candidate the live version, without ever sending a request to a terminating Pod.
//!
//! Each `ReleaseStep` is one commit, and the pin alone says which step comes next. In a stage that promotes by pull
//! request, one pull request does it all, and the live workloads roll over as they usually do.

use std::time::Duration;

use super::{Stop, TaskWorker, stop};
use crate::history::Effect;
use crate::machine::{End, Outcome};
use towpath_config::{Pin, Version, parse_duration};

/// The time for proxies to learn of a Service's new Pods, and for requests to the old Pods to end.
const DEFAULT_DRAIN: Duration = Duration::from_secs(5);

/// The steps of a blue/green release, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ReleaseStep {
    SendRequestsToCandidate,
    ReplaceLivePods,
    SendRequestsToLive,
    RemoveCandidate,
}

impl ReleaseStep {
    /// Returns the next step for a pin that has `version` as its candidate.
    fn next(pin: &Pin, version: &str) -> Self {
        if !pin.runs(version) {
            if pin.serves_candidate { Self::ReplaceLivePods } else { Self::SendRequestsToCandidate }
        } else if pin.serves_candidate {
            Self::SendRequestsToLive
        } else {
            Self::RemoveCandidate
        }
    }

    /// Whether the step ends Pods that served requests until the step before, so that those requests must drain first.
    fn needs_drain(self) -> bool {
        matches!(self, Self::ReplaceLivePods | Self::RemoveCandidate)
    }

    fn description(self) -> &'static str {
        match self {
            Self::SendRequestsToCandidate => "send requests to the candidate",
            Self::ReplaceLivePods => "replace the live Pods",
            Self::SendRequestsToLive => "send requests to the live Pods",
            Self::RemoveCandidate => "remove the candidate",
        }
    }
}

impl TaskWorker {
    pub(super) async fn release(&self) -> Result<Outcome, Stop> {
        let drain = self.task.property("drain").map_or(Ok(DEFAULT_DRAIN), |text| parse_duration(&text))?;
        let run = &self.run;
        let version = run.target_version();
        let subject = format!("Release {} {} in {}", run.service, run.version, run.stage);
        let mut has_begun = false;
        let mut has_drained = false;
        loop {
            let view = self.read_repository().await?;
            let pin = &view.pin;
            has_begun |= view.own_commit.is_some();
            if !pin.has_candidate(&version.name) {
                let is_live = pin.runs(&version.name);
                if is_live && has_begun {
                    self.report_pin(Effect::Live, &version, view.own_commit.clone());
                    self.await_cluster(pin, view.head()).await?;
                    return Ok(Outcome::new(End::Neutral, "the candidate is now the live version"));
                }
                if is_live || pin.runs(Version::HEAD) {
                    return Ok(Outcome::new(End::Neutral, "it is live already"));
                }
                return stop(End::Superseded, format!("it is not the candidate: the stage runs {}", pin.summary()));
            }
            // Once traffic has moved, stopping halfway for a freeze would be worse than going on.
            if !has_begun {
                self.defer_if_frozen(&view)?;
            }
            if self.goes_by_pull_request(&view)? {
                let desired = self.live_pin(pin);
                self.render(&view, &desired).await?;
                self.commit(&view, &desired, subject.clone()).await?;
                continue;
            }

            self.await_cluster(pin, view.head()).await?;
            let step = ReleaseStep::next(pin, &version.name);
            if has_begun && step.needs_drain() && !has_drained {
                has_drained = true;
                self.note(format!("letting requests drain for {}", humantime::format_duration(drain)));
                tokio::time::sleep(drain).await;
                continue;
            }
            let desired = self.pin_after(step, pin);
            self.render(&view, &desired).await?;
            if let Some(landed) = self.commit(&view, &desired, format!("{subject}: {}", step.description())).await? {
                let effect = if desired.runs(&version.name) { Effect::Live } else { Effect::Candidate };
                self.report_pin(effect, &version, landed.commit);
                self.await_cluster(&desired, landed.head).await?;
                has_begun = true;
                has_drained = false;
            }
        }
    }

    fn pin_after(&self, step: ReleaseStep, pin: &Pin) -> Pin {
        match step {
            ReleaseStep::SendRequestsToCandidate => Pin { serves_candidate: true, ..pin.clone() },
            ReleaseStep::ReplaceLivePods => {
                Pin { candidate: pin.candidate.clone(), serves_candidate: true, ..self.live_pin(pin) }
            }
            ReleaseStep::SendRequestsToLive => Pin { serves_candidate: false, ..pin.clone() },
            ReleaseStep::RemoveCandidate => Pin { candidate: None, ..pin.clone() },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pin_says_which_step_comes_next() {
        let version = |name: &str| Some(Version { name: name.to_owned(), commit: None });
        for (live, serves_candidate, step) in [
            ("1", false, ReleaseStep::SendRequestsToCandidate),
            ("1", true, ReleaseStep::ReplaceLivePods),
            ("2", true, ReleaseStep::SendRequestsToLive),
            ("2", false, ReleaseStep::RemoveCandidate),
        ] {
            let pin = Pin { version: version(live), candidate: version("2"), serves_candidate, ..Pin::default() };
            assert_eq!(ReleaseStep::next(&pin, "2"), step);
        }
    }
}
