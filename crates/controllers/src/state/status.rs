//! Turns the record of a TerraformState into its status.

use super::record::{HeldPlan, StateRecord};
use towpath_crds::{Condition, Phase, StateLock, TerraformStatus};
use towpath_terraform::Outputs;

/// A run that is under way, or waits for its turn.
#[derive(Default)]
pub struct Activity {
    pub is_applying: bool,
    pub note: String,
}

/// The one thing that the `Ready` condition reports.
enum Situation<'a> {
    /// The text says what the run is doing, and may be empty.
    Running(&'a str),
    Failed(String),
    Locked(&'a StateLock),
    Held(&'a HeldPlan),
    Applied,
}

impl Situation<'_> {
    fn reason(&self) -> &'static str {
        match self {
            Self::Running(_) => "Running",
            Self::Failed(_) => "Failed",
            Self::Locked(_) => "Locked",
            Self::Held(_) => "Held",
            Self::Applied => "Applied",
        }
    }

    fn message(&self) -> String {
        match self {
            Self::Running(note) => (*note).to_owned(),
            Self::Failed(message) => message.clone(),
            Self::Locked(StateLock { id, orphaned }) => {
                let whose = if *orphaned {
                    "a runner that was killed; release it"
                } else {
                    "someone else; if they have ended, release it"
                };
                format!("its state is locked by {whose} with `towpath unlock {id}`")
            }
            Self::Held(HeldPlan { hold, .. }) => {
                format!("its plan {}; to go ahead, run `towpath confirm {}`", hold.reason, hold.id)
            }
            Self::Applied => String::new(),
        }
    }
}

impl StateRecord {
    fn situation<'a>(&'a self, activity: Option<&'a Activity>, blocker: Option<&str>) -> Situation<'a> {
        let is_up_to_date = self.is_current() && self.errors.is_empty() && self.held.is_none() && !self.is_destroying;
        // A drift check does not show in the status until it applies something.
        if let Some(activity) = activity
            && (activity.is_applying || !is_up_to_date)
        {
            return Situation::Running(&activity.note);
        }
        if let Some(blocker) = blocker {
            return Situation::Failed(blocker.to_owned());
        }
        if let Some(lock) = &self.lock {
            return Situation::Locked(lock);
        }
        if !self.errors.is_empty() {
            return Situation::Failed(self.errors.join("; ").split_whitespace().collect::<Vec<_>>().join(" "));
        }
        if let Some(held) = &self.held {
            return Situation::Held(held);
        }
        if is_up_to_date { Situation::Applied } else { Situation::Running("") }
    }

    /// Returns the status, without the names of Secrets. `blocker` says why no run can start.
    pub fn status(
        &self,
        before: &TerraformStatus,
        activity: Option<&Activity>,
        blocker: Option<&str>,
    ) -> TerraformStatus {
        let situation = self.situation(activity, blocker);
        let phase = match situation {
            Situation::Applied => Phase::Completed,
            Situation::Failed(_) | Situation::Locked(_) => Phase::Failed,
            Situation::Running(_) | Situation::Held(_) if self.is_destroying => Phase::Destroying,
            Situation::Running(_) | Situation::Held(_) => Phase::Applying,
        };
        let held = match situation {
            Situation::Held(held) => Some(held),
            _ => None,
        };
        let message = format!("{:.1000}", situation.message());
        TerraformStatus {
            status: phase,
            errors: blocker.map(str::to_owned).into_iter().chain(self.errors.iter().cloned()).collect(),
            outputs: self.outputs.as_ref().map(Outputs::public).unwrap_or_default(),
            outputs_revision: self.outputs.as_ref().map(|_| self.outputs_revision),
            commit: self.applied.as_ref().and_then(|applied| applied.commit.clone()),
            resources: self.resources,
            lineage: self.lineage.clone(),
            hold: held.map(|held| held.hold.clone()),
            plan: held.map(|held| held.lines.clone()).unwrap_or_default(),
            lock: self.lock.clone(),
            observed_generation: self.generation,
            conditions: Condition::ready(&before.conditions, phase == Phase::Completed, situation.reason(), &message),
            ..TerraformStatus::default()
        }
    }
}
