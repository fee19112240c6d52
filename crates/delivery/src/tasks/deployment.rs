//! The `deployment` task pins the version as live or as the candidate, and waits for it to be healthy.

use std::cmp::Ordering;

use chrono::Utc;
use serde_json::{Value, json};

use super::pin_change::{Landed, RepositoryView};
use super::{Stop, TaskWorker, stop};
use crate::deploy_command;
use crate::history::{Effect, Verdict};
use crate::machine::{End, Outcome};
use towpath_config::{Pin, Version};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::blocking;
use towpath_render::{Rendered, is_candidate};

impl TaskWorker {
    pub(super) async fn deploy(&self) -> Result<Outcome, Stop> {
        let strategy = self
            .task
            .property("deploymentstrategy")
            .or(self.task.property("strategy"))
            .unwrap_or_else(|| "direct".to_owned());
        let is_blue_green = match strategy.as_str() {
            "direct" | "user_managed" => false,
            "blue_green_service" => true,
            other => Err(Problem::new(format!("`{other}` is not a deployment strategy"))
                .hint("write direct or blue_green_service"))?,
        };
        let run = &self.run;
        let version = run.target_version();
        let (pin, rendered, Landed { head, commit }) = loop {
            let view = self.read_repository().await?;
            let is_in_place =
                if is_blue_green { view.pin.has_candidate(&version.name) } else { view.pin.runs(&version.name) };
            let wanted = match &view.own_commit {
                Some(_) if !is_in_place => {
                    return stop(End::Superseded, format!("someone has changed the pin to {}", view.pin.summary()));
                }
                None if !view.pin.runs(Version::HEAD) => self.next_pin(&view, is_blue_green).await?,
                _ => view.pin.clone(),
            };
            self.note("rendering".to_owned());
            let rendered = self
                .render(&view, &wanted)
                .await
                .map_err(|problem| problem.about("it does not render, so nothing was committed"))?;
            let subject = if is_blue_green {
                format!("Try {} {} in {}", run.service, run.version, run.stage)
            } else {
                format!("Deploy {} {} to {}", run.service, run.version, run.stage)
            };
            if let Some(landed) = self.commit(&view, &wanted, subject).await? {
                break (wanted, rendered, Landed { commit: landed.commit.or(view.own_commit), ..landed });
            }
        };
        let is_at_head = pin.runs(Version::HEAD);
        let has_candidate = is_blue_green && !is_at_head;
        if !is_at_head {
            self.report_pin(if has_candidate { Effect::Candidate } else { Effect::Live }, &version, commit);
        }
        self.await_cluster(&pin, head).await?;
        let message = if is_at_head {
            "the stage follows HEAD, so its pin stays as it is"
        } else if has_candidate {
            "the candidate is healthy"
        } else {
            "it is healthy"
        };
        let names = [if has_candidate { "canary" } else { "direct" }];
        let data = json!({
            "deploymentstrategy": strategy,
            "deploymentNames": names,
            "deploymentURIsLocal": addresses(&rendered, has_candidate),
            "deploymentURIsPublic": [],
        });
        Ok(Outcome { data, ..Outcome::new(End::With(Verdict::Pass), message) })
    }

    /// Returns the pin to commit, unless the stage is frozen or has a newer version.
    async fn next_pin(&self, view: &RepositoryView, is_blue_green: bool) -> Result<Pin, Stop> {
        self.defer_if_frozen(view)?;
        let pin = &view.pin;
        let version = self.run.target_version();
        if let Some(newer) = self.newer_in_place(view).await? {
            let again = deploy_command(&self.run.service, &version.name, &self.run.stage);
            return stop(End::Superseded, format!("the stage has the newer {newer}; {again} deploys this one anyway"));
        }
        if !is_blue_green {
            return Ok(self.live_pin(pin));
        }
        if pin.version.is_some() {
            return Ok(Pin { candidate: Some(version), serves_candidate: false, ..pin.clone() });
        }
        // A stage's first version is live at once. It is also the candidate, because the later tasks expect one.
        Ok(Pin { candidate: Some(version), ..self.live_pin(pin) })
    }

    pub(super) fn defer_if_frozen(&self, view: &RepositoryView) -> Result<(), Stop> {
        let is_frozen = view.project.known_stage(&self.run.stage)?.freeze(Utc::now()).is_some();
        if is_frozen && !self.run.is_rollback() { stop(End::Deferred, "") } else { Ok(()) }
    }

    /// Returns the pin with this run's version live, and with the version to roll back to as `previous`.
    pub(super) fn live_pin(&self, pin: &Pin) -> Pin {
        let replaced = pin
            .version
            .as_ref()
            .map(|version| &version.name)
            .filter(|name| **name != self.run.version && self.stage_record.is_good(name));
        let previous = replaced.cloned().or_else(|| self.stage_record.last_good(pin, &self.run.version));
        Pin { version: Some(self.run.target_version()), previous, ..Pin::default() }
    }

    /// Returns a newer version that is pinned. A version that the requester knew of does not count, and neither does a
    /// candidate that has failed.
    async fn newer_in_place(&self, view: &RepositoryView) -> Result<Option<String>> {
        let mut known = self.run.cause.known.get(&self.run.stage).cloned().unwrap_or_default();
        if let Some(abandoned) = &self.stage_record.abandoned
            && !view.pin.runs(abandoned)
        {
            known.push(abandoned.clone());
        }
        known.push(self.run.version.clone());
        let project = view.project.clone();
        let pin = view.pin.clone();
        let service = self.run.service.clone();
        let own = self.run.target_version();
        blocking(move || {
            let resolved = |version: Version| match version.commit {
                Some(_) => version,
                None => Version::tagged(&project.snapshot, &service, &version.name).unwrap_or(version),
            };
            let mut in_place = pin.version.into_iter().chain(pin.candidate).map(resolved);
            in_place
                .find(|other| {
                    !known.contains(&other.name) && other.order(&own, &project.snapshot) == Some(Ordering::Greater)
                })
                .map(|other| other.name)
        })
        .await
    }
}

/// Returns the URLs at which tests reach the version from inside the cluster.
fn addresses(rendered: &Rendered, of_candidate: bool) -> Vec<String> {
    let services = rendered
        .objects
        .iter()
        .map(|object| &object.value)
        .filter(|object| object.group_kind().pair() == ("", "Service"));
    let address = |service: &Value| {
        Some(format!(
            "http://{}.{}:{}",
            service.name(),
            service.text("/metadata/namespace"),
            service.number("/spec/ports/0/port")?
        ))
    };
    services.filter(|service| !of_candidate || is_candidate(service.name())).filter_map(address).take(20).collect()
}
