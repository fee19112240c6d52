//! Answers the machine's questions from the project that is in force.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::history::{Run, Task, TaskKind, Time};
use crate::machine::Rules;
use crate::tasks;
use towpath_config::{Project, Shipyard, Version};
use towpath_core::object::ServiceId;

pub struct ProjectRules {
    pub project: Arc<Project>,
    /// The tasks that some outside executor has polled for.
    pub executors: BTreeSet<String>,
}

impl Rules for ProjectRules {
    fn shipyard(&self) -> &Shipyard {
        &self.project.shipyard
    }

    fn head(&self) -> &str {
        self.project.snapshot.head_id().unwrap_or("")
    }

    fn freeze(&self, stage: &str, now: Time) -> Option<(Time, String)> {
        let (end, reason) = self.project.stage(stage)?.freeze(now)?;
        Some((end, reason.map(|reason| format!(": {reason}")).unwrap_or_default()))
    }

    fn order(&self, one: &Version, other: &Version) -> Option<Ordering> {
        one.order(other, &self.project.snapshot)
    }

    fn pinned(&self, id: &ServiceId) -> Option<Vec<String>> {
        let Some(placement) = self.project.placements.get(id) else { return Some(Vec::new()) };
        let candidate = placement.inputs.as_ref().ok()?.candidate.as_ref().map(|candidate| &candidate.version);
        Some(std::iter::once(&placement.version).chain(candidate).map(|version| version.name.clone()).collect())
    }

    fn declares(&self, run: &Run, task: &Task) -> bool {
        tasks::is_declared(&self.project, run, task)
    }

    fn has_executor(&self, task: &str) -> bool {
        let has_polled = self.executors.contains(task);
        match &self.project.executors {
            // Leaving `test` out of the list is how a project retires its executor.
            Some(listed) => {
                listed.iter().any(|name| name == task) || (has_polled && TaskKind::from_name(task) != TaskKind::Test)
            }
            None => has_polled,
        }
    }
}
