//! Makes sure that nothing is written after someone has suspended it.
//!
//! The scheduler learns of suspensions from a watch, which may lag or stall. So the ledger is read again before writing.

use std::time::Duration;

use chrono::Utc;
use tokio::time::Instant;

use super::{Flow, Outcome, Syncer};
use towpath_kube::LatestLedger;

/// During a long sync of one service, the ledger is read again this often.
const MAX_LEDGER_AGE: Duration = Duration::from_secs(1);

pub struct SuspensionCheck<'a> {
    pub ledger: &'a LatestLedger,
    /// When the service's turn began. Every suspension from before then is seen.
    pub started: Instant,
}

impl Syncer<'_> {
    /// Stops for any suspension that the plan did not know, since that may also protect an object which it takes over.
    pub(super) async fn stop_if_suspended(&mut self) -> Flow {
        let SuspensionCheck { ledger, started } = self.suspension_check;
        let recently = Instant::now().checked_sub(MAX_LEDGER_AGE).unwrap_or(started);
        let ledger = ledger.as_of(started.max(recently)).await?;
        let known = &self.subject.surroundings.suspended;
        if ledger.suspensions(Utc::now()).iter().all(|suspension| known.contains(&suspension.scope)) {
            return Ok(());
        }
        self.newer_ledger = Some(ledger);
        Err(Outcome::Replan)
    }
}
