//! How a set of services stands, in a comment's words.

use std::collections::BTreeMap;

use super::markdown::text::code;
use towpath_config::Placement;
use towpath_core::object::ServiceId;
use towpath_core::wording::clipped;
use towpath_core::wording::list;
use towpath_crds::{HealthState, SyncState};
use towpath_engine::ProgressTracker;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Failed(String),
    Held(String),
    Waiting(String),
    /// A later commit has changed it again before it got there.
    Overtaken,
    Removed,
    Healthy,
}

impl State {
    pub fn of(placement: &Placement, standings: &ProgressTracker) -> Self {
        let inputs = match &placement.inputs {
            Ok(inputs) => inputs,
            Err(problems) => return Self::Failed(towpath_config::first_problem(problems.clone()).to_string()),
        };
        let candidate =
            inputs.candidate.as_ref().map(|candidate| (candidate.version.name.clone(), candidate.is_serving));
        let standing = standings.get(&placement.id).filter(|standing| {
            (standing.inputs, &standing.version, &standing.candidate)
                == (Some(inputs.digest), &placement.version.name, &candidate)
        });
        standing.map_or(Self::Waiting(String::new()), |standing| {
            Self::of_status(standing.sync, standing.health, standing.message)
        })
    }

    pub fn of_status(sync: SyncState, health: HealthState, message: String) -> Self {
        match (sync, health) {
            (SyncState::Failed | SyncState::Unreachable, _) | (SyncState::Synced, HealthState::Degraded) => {
                Self::Failed(message)
            }
            (SyncState::Held, _) => Self::Held(message),
            (SyncState::Synced, HealthState::Healthy | HealthState::Suspended) => Self::Healthy,
            (SyncState::Suspended | SyncState::Drifted, _) => Self::Waiting(message),
            // Its message changes with every Pod, and each would be an edit of the comment.
            _ => Self::Waiting(String::new()),
        }
    }

    pub fn is_final(&self) -> bool {
        matches!(self, Self::Overtaken | Self::Removed | Self::Healthy)
    }

    fn words(&self) -> String {
        let (word, why) = match self {
            Self::Failed(why) => ("**failed**", why.as_str()),
            Self::Held(why) => ("**held**", why.as_str()),
            Self::Waiting(why) => ("on its way", why.as_str()),
            Self::Overtaken => ("changed again by a later commit", ""),
            Self::Removed => ("removed", ""),
            Self::Healthy => ("applied and healthy", ""),
        };
        if why.is_empty() { word.to_owned() } else { format!("{word}: {}", code(clipped(why, 300))) }
    }
}

/// A line for each stage and state, the worst of each stage first, in at most `room` bytes.
pub fn lines(states: &BTreeMap<ServiceId, State>, rank: impl Fn(&str) -> usize, room: usize) -> String {
    let mut groups: BTreeMap<(usize, &str, &State), Vec<String>> = BTreeMap::new();
    for (id, state) in states {
        let name = if id.is_stage() { "its own objects".to_owned() } else { code(&id.service) };
        groups.entry((rank(&id.stage), &id.stage, state)).or_default().push(name);
    }
    let mut text = String::new();
    for (index, ((_, stage, state), names)) in groups.iter().enumerate() {
        let place = if stage.is_empty() { "Pools".to_owned() } else { format!("Stage {}", code(stage)) };
        let line = format!("- {place}, {}: {}\n", list(names, 5), state.words());
        if text.len() + line.len() + 100 > room {
            return text + &format!("- `towpath status` has the other {}.\n", groups.len() - index);
        }
        text += &line;
    }
    text
}
