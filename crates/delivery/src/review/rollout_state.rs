//! Describes how far each service of a merge or a preview has got, for the pull request's comment.

use std::collections::BTreeMap;

use super::markdown::text::code;
use towpath_config::Placement;
use towpath_core::object::ServiceId;
use towpath_core::wording::clipped;
use towpath_core::wording::list;
use towpath_crds::{HealthState, SyncState};
use towpath_engine::ProgressTracker;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RolloutState {
    Failed(String),
    Held(String),
    Waiting(String),
    /// A later commit changed the service again before this change was rolled out.
    Superseded,
    Removed,
    Healthy,
}

impl RolloutState {
    pub fn of(placement: &Placement, tracker: &ProgressTracker) -> Self {
        let inputs = match &placement.inputs {
            Ok(inputs) => inputs,
            Err(problems) => return Self::Failed(towpath_config::first_problem(problems.clone()).to_string()),
        };
        let candidate =
            inputs.candidate.as_ref().map(|candidate| (candidate.version.name.clone(), candidate.is_serving));
        let Some(progress) = tracker.get(&placement.id) else { return Self::Waiting(String::new()) };
        let is_current = progress.inputs == Some(inputs.digest)
            && progress.version == placement.version.name
            && progress.candidate == candidate;
        if !is_current {
            return Self::Waiting(String::new());
        }
        Self::of_status(progress.sync, progress.health, progress.message)
    }

    pub fn of_status(sync: SyncState, health: HealthState, message: String) -> Self {
        match (sync, health) {
            (SyncState::Failed | SyncState::Unreachable, _) | (SyncState::Synced, HealthState::Degraded) => {
                Self::Failed(message)
            }
            (SyncState::Held, _) => Self::Held(message),
            (SyncState::Synced, HealthState::Healthy | HealthState::Suspended) => Self::Healthy,
            (SyncState::Suspended | SyncState::Drifted, _) => Self::Waiting(message),
            // The message is dropped because it changes with every Pod, and each change would edit the comment.
            _ => Self::Waiting(String::new()),
        }
    }

    pub fn is_final(&self) -> bool {
        matches!(self, Self::Superseded | Self::Removed | Self::Healthy)
    }

    fn words(&self) -> String {
        let (word, why) = match self {
            Self::Failed(why) => ("**failed**", why.as_str()),
            Self::Held(why) => ("**held**", why.as_str()),
            Self::Waiting(why) => ("on its way", why.as_str()),
            Self::Superseded => ("changed again by a later commit", ""),
            Self::Removed => ("removed", ""),
            Self::Healthy => ("applied and healthy", ""),
        };
        if why.is_empty() { word.to_owned() } else { format!("{word}: {}", code(clipped(why, 300))) }
    }
}

/// Writes a line for each stage and state, in at most `max_bytes`. Stages are ordered by `rank`, and the worst state of
/// each comes first.
pub fn lines(states: &BTreeMap<ServiceId, RolloutState>, rank: impl Fn(&str) -> usize, max_bytes: usize) -> String {
    let mut groups: BTreeMap<(usize, &str, &RolloutState), Vec<String>> = BTreeMap::new();
    for (id, state) in states {
        let name = if id.is_stage() { "its own objects".to_owned() } else { code(&id.service) };
        groups.entry((rank(&id.stage), &id.stage, state)).or_default().push(name);
    }
    let mut text = String::new();
    for (index, ((_, stage, state), names)) in groups.iter().enumerate() {
        let place = if stage.is_empty() { "Pools".to_owned() } else { format!("Stage {}", code(stage)) };
        let line = format!("- {place}, {}: {}\n", list(names, 5), state.words());
        if text.len() + line.len() + 100 > max_bytes {
            return text + &format!("- `towpath status` has the other {}.\n", groups.len() - index);
        }
        text += &line;
    }
    text
}
