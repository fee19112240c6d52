//! Makes sure that nothing is written after someone has suspended it.
//!
//! The scheduler learns of suspensions from a watch, which may lag or stall. So the project state is read again before writing.

use std::time::Duration;

use chrono::Utc;
use tokio::time::Instant;

use super::{Flow, Outcome, Syncer};
use towpath_kube::LatestProjectState;

/// During a long sync of one service, the project state is read again this often.
const MAX_PROJECT_STATE_AGE: Duration = Duration::from_secs(1);

pub struct SuspensionCheck<'a> {
    pub project_state: &'a LatestProjectState,
    /// When the service's turn began. Every suspension from before then is seen.
    pub started: Instant,
}

impl Syncer<'_> {
    /// Stops for any suspension that the plan did not know, since that may also protect an object which it takes over.
    pub(super) async fn stop_if_suspended(&mut self) -> Flow {
        let SuspensionCheck { project_state, started } = self.suspension_check;
        let recently = Instant::now().checked_sub(MAX_PROJECT_STATE_AGE).unwrap_or(started);
        let project_state = project_state.as_of(started.max(recently)).await?;
        let known = &self.input.service_context.suspended;
        if project_state.suspensions(Utc::now()).iter().all(|suspension| known.contains(&suspension.scope)) {
            return Ok(());
        }
        self.newer_project_state = Some(project_state);
        Err(Outcome::Replan)
    }
}
