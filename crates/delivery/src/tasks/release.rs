//! `release`: makes the candidate the live version, without a moment in which a request meets a Pod that is going.
//!
//! Each step is a commit, and the pin alone says which comes next:
//! 1. the live Services turn to the candidate's Pods,
//! 2. the live workloads, now idle, take the new version,
//! 3. the Services turn back,
//! 4. the candidate goes.
//!
//! Where each would be a pull request, one does it all, and the live workloads roll over as they usually do.

use std::time::Duration;

use super::{Stop, TaskWorker, stop};
use crate::history::Effect;
use crate::machine::{End, Outcome};
use towpath_config::{Pin, Version, parse_duration};

/// For proxies to learn of a Service's new Pods, and for requests to the old ones to end.
const DEFAULT_DRAIN: Duration = Duration::from_secs(5);

impl TaskWorker {
    pub(super) async fn release(&self) -> Result<Outcome, Stop> {
        let drain = self.task.property("drain").map_or(Ok(DEFAULT_DRAIN), |text| parse_duration(&text))?;
        let (version, run) = (self.run.target_version(), &self.run);
        let (mut has_begun, mut has_drained) = (false, false);
        loop {
            let view = self.read_repository().await?;
            let (pin, is_live) = (&view.pin, view.pin.runs(&version.name));
            has_begun |= view.own_commit.is_some();
            match (pin.has_candidate(&version.name), has_begun) {
                (false, true) if is_live => {
                    self.report_pin(Effect::Live, &version, view.own_commit.clone());
                    self.await_cluster(pin, view.head()).await?;
                    return Ok(Outcome::new(End::Neutral, "the candidate is now the live version"));
                }
                (false, _) if is_live || pin.runs(Version::HEAD) => {
                    return Ok(Outcome::new(End::Neutral, "it is live already"));
                }
                (false, _) => {
                    return stop(End::Superseded, format!("it is not the candidate: the stage runs {}", pin.summary()));
                }
                // Once traffic has moved, stopping halfway would be worse than going on.
                (true, false) => self.defer_if_frozen(&view)?,
                (true, true) => {}
            }
            if self.goes_by_pull_request(&view)? {
                let wanted = self.live_pin(pin);
                self.render(&view, &wanted).await?;
                self.commit(&view, &wanted, format!("Release {} {} in {}", run.service, run.version, run.stage))
                    .await?;
                continue;
            }
            self.await_cluster(pin, view.head()).await?;
            let has_just_turned = has_begun && is_live != pin.serves_candidate;
            if has_just_turned && !std::mem::replace(&mut has_drained, true) {
                self.note(format!("letting requests drain for {}", humantime::format_duration(drain)));
                tokio::time::sleep(drain).await;
                continue;
            }
            let (wanted, step) = match (is_live, pin.serves_candidate) {
                (false, false) => (Pin { serves_candidate: true, ..pin.clone() }, "send requests to the candidate"),
                (false, true) => (
                    Pin { candidate: pin.candidate.clone(), serves_candidate: true, ..self.live_pin(pin) },
                    "replace the live Pods",
                ),
                (true, true) => (Pin { serves_candidate: false, ..pin.clone() }, "send requests to the live Pods"),
                (true, false) => (Pin { candidate: None, ..pin.clone() }, "remove the candidate"),
            };
            self.render(&view, &wanted).await?;
            let subject = format!("Release {} {} in {}: {step}", run.service, run.version, run.stage);
            if let Some(landed) = self.commit(&view, &wanted, subject).await? {
                self.report_pin(
                    if wanted.runs(&version.name) { Effect::Live } else { Effect::Candidate },
                    &version,
                    landed.commit,
                );
                self.await_cluster(&wanted, landed.head).await?;
                (has_begun, has_drained) = (true, false);
            }
        }
    }
}
