//! The state machine together with the project and its tags. Requests are checked here, and become the machine's runs.

mod answers;
mod impacts;
mod repository;
mod rollbacks;
mod rules;
mod start;
mod tags;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use impacts::Impact;
pub use start::Order;

use self::rules::ProjectRules;
use super::machine::{Machine, uuid};
use crate::history::{Changes, Event, Run, SeenTag, Time};
use towpath_config::{Pin, Project, Version};
use towpath_core::digest::random_hex;
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_kube::Scope;

const MAX_EXECUTOR_TASKS: usize = 1000;

pub struct DeliveryState {
    pub(super) machine: Machine,
    rules: ProjectRules,
    scope: Scope,
    tags: BTreeMap<String, SeenTag>,
    /// The last commit that was searched for pins that people have edited.
    head: Option<String>,
    /// What must be stored beside the machine's own changes.
    unsaved: Changes,
}

impl DeliveryState {
    /// Builds the state from the stored history.
    ///
    /// A new or restored history has not begun. It treats the tags of `first` as old, and aborts its open runs.
    pub(super) fn new(stored: Changes, first: Arc<Project>, scope: Scope, now: Time) -> Self {
        let mut state = Self {
            machine: Machine::new(
                stored.runs,
                stored.stage_records,
                stored.events.first().map_or(0, |event| event.number),
                now,
            ),
            rules: ProjectRules { project: first.clone(), executors: stored.executors },
            scope,
            tags: stored.tags,
            head: stored.head,
            unsaved: Changes { has_begun: !stored.has_begun, ..Changes::default() },
        };
        let mut tag_changes = tags::compare(&state.tags, None, &first.snapshot);
        if !stored.has_begun {
            tag_changes.new_versions.clear();
            let open: Vec<i64> = state.machine.open_runs().map(|run| run.number).collect();
            for number in open {
                state.machine.abort_run(number, "it was open in a backup, and may have ended since".to_owned());
            }
        }
        state.machine.add_missing_waits(&state.rules);
        state.record_manual_pin_changes();
        state.apply_tag_changes(tag_changes);
        state
    }

    pub(super) fn advance(&mut self) {
        self.machine.advance(&self.rules);
    }

    pub(super) fn next_wakeup(&self) -> Option<Time> {
        self.machine.next_wakeup(&self.rules)
    }

    pub(super) fn take_changes(&mut self) -> Changes {
        let Changes { tags, has_begun, executors, head, .. } = std::mem::take(&mut self.unsaved);
        Changes { tags, has_begun, executors, head, ..self.machine.take_changes() }
    }

    pub fn project(&self) -> &Project {
        &self.rules.project
    }

    pub fn open_runs(&self) -> impl Iterator<Item = &Run> {
        self.machine.open_runs()
    }

    pub fn record(&mut self, event: Event) {
        self.machine.record(event);
    }

    /// Remembers that an outside executor has polled for tasks of this name.
    pub fn note_executor(&mut self, task: &str) {
        if self.rules.executors.len() < MAX_EXECUTOR_TASKS && self.rules.executors.insert(task.to_owned()) {
            self.unsaved.executors.insert(task.to_owned());
        }
    }

    /// Resolves a version to the commit that its tag had when it was first seen. If the repository has lost that
    /// commit, the tag's current commit is used.
    pub fn version(&self, service: &str, name: &str) -> Result<Version> {
        let snapshot = &self.project().snapshot;
        let tag = format!("{service}-{name}");
        snapshot.check_tag(&tag)?;
        let seen = self.tags.get(&tag).filter(|seen| seen.service == service);
        match seen.and_then(|seen| snapshot.commit(&seen.commit)) {
            Some(commit) => Ok(Version { name: name.to_owned(), commit: Some(commit) }),
            None => self.project().known_service(service).and_then(|()| Version::tagged(snapshot, service, name)),
        }
    }

    /// Returns the service's pin in the stage, and the pin's candidate or else its version.
    fn pin(&self, stage: &str, service: &str) -> Result<(Pin, Version)> {
        self.project().known_stage(stage)?;
        self.project().known_service(service)?;
        let id = ServiceId::new(stage, service);
        let pin = Pin::read(&self.project().snapshot, &id)?;
        let absent =
            || Problem::new(format!("{service} is not in stage {stage}")).hint("`towpath deploy` puts it there");
        let mut version = pin.candidate.clone().or(pin.version.clone()).ok_or_else(absent)?;
        version.commit =
            version.commit.or_else(|| Version::tagged(&self.project().snapshot, service, &version.name).ok()?.commit);
        Ok((pin, version))
    }

    fn runs(&self, numbers: &[i64]) -> Vec<Run> {
        numbers.iter().filter_map(|number| self.machine.run(*number).cloned()).collect()
    }
}

/// Makes a random id for the runs that one request leads to.
fn new_context() -> Result<String> {
    Ok(uuid(&[&random_hex(16)?]))
}
