//! Finds the pins that people have changed in their own commits, for the history.

use super::pins::trailer;
use towpath_config::Pin;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_git::{CONFIG_FOLDER, Snapshot};

pub struct ManualPinChange {
    pub id: ServiceId,
    pub before: Pin,
    pub after: Pin,
    pub commit: String,
    pub author: String,
    pub subject: String,
}

/// Returns the changes after `commit`, oldest first. They may include a merged promotion, since a merge need not keep
/// the task's trailer.
pub fn since(snapshot: &Snapshot, commit: &str) -> Result<Vec<ManualPinChange>> {
    let mut found = Vec::new();
    for step in snapshot.steps_since(commit)? {
        let is_by_a_task = step.message.lines().any(|line| line.starts_with(&trailer("")));
        if is_by_a_task {
            continue;
        }
        let mut ids: Vec<ServiceId> = step.paths.iter().filter_map(|path| service_of_pin_file(path)).collect();
        ids.dedup();
        for id in ids {
            let before = Pin::at(snapshot, Some(&step.parent), &id).unwrap_or_default();
            if let Ok(after) = Pin::at(snapshot, Some(&step.commit), &id)
                && after.summary() != before.summary()
            {
                let subject = step.message.lines().next().unwrap_or("").chars().take(200).collect();
                found.push(ManualPinChange {
                    id,
                    before,
                    after,
                    commit: step.commit.clone(),
                    author: step.author.clone(),
                    subject,
                });
            }
        }
    }
    Ok(found)
}

fn service_of_pin_file(path: &str) -> Option<ServiceId> {
    match path.split('/').collect::<Vec<_>>()[..] {
        [CONFIG_FOLDER, "stages", stage, service, "metadata.yaml" | "metadata.yml"] => {
            Some(ServiceId::new(stage, service))
        }
        _ => None,
    }
}
