//! Keeps a stage on the commit that it has applied when someone moves the tag of its version.
//!
//! Delivery records that commit in the pin, as `resolved`. A pin written by hand has none, so the project is loaded
//! again as if it had the one from the cluster's record.

use std::sync::Arc;

use super::{Pin, Project, Version, first_problem, load};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_git::Edits;

impl Project {
    /// Returns whether the stage's pin names the version that was applied, and yet leads to another commit.
    pub fn has_other_commit_for(&self, id: &ServiceId, applied: &Version) -> bool {
        self.placements.get(id).is_some_and(|placement| {
            let Version { name, commit } = &placement.version;
            *name == applied.name && commit.is_some() && *commit != applied.commit
        })
    }

    /// Loads the project again with each of these services at the commit that was applied, unless its pin names a
    /// commit itself. It returns `None` if that changes nothing.
    pub fn with_applied_commits(&self, applied: Vec<(ServiceId, Version)>) -> Result<Option<Self>> {
        let mut edits = Edits::default();
        let mut lost = Vec::new();
        for (id, version) in applied {
            let pin = Pin::read(&self.snapshot, &id)?;
            let Some(commit) = &version.commit else { continue };
            if pin.version.as_ref().is_none_or(|pinned| pinned.commit.is_some()) {
                continue;
            }
            if self.snapshot.commit(commit).is_none() {
                lost.push((id.clone(), self.lost_commit(&id, commit)));
            }
            edits.extend(Pin { version: Some(version), ..pin }.edits(&self.snapshot, &id)?);
        }
        if edits.is_empty() {
            return Ok(None);
        }
        let mut project = load(self.snapshot.edited(&edits)?).map_err(first_problem)?;
        for (id, problem) in lost {
            if let Some(placement) = project.placements.get_mut(&id) {
                Arc::make_mut(placement).inputs = Err(vec![problem]);
            }
        }
        Ok(Some(project))
    }

    fn lost_commit(&self, id: &ServiceId, applied: &str) -> Problem {
        let tagged = self.placements.get(id).map(|placement| placement.version.clone()).unwrap_or_default();
        let name = tagged.name;
        let commit = tagged.commit.unwrap_or_default();
        Problem::new(format!(
            "the tag {}-{name} has moved to {commit:.10}, and the repository lacks the commit {applied:.10} that the stage runs",
            id.service
        ))
        .hint(format!("put the tag back, or add `resolved: {name}@{commit:.10}` to the stage's pin to follow it"))
    }
}
