//! Reads a project's ledger for those who must not miss a suspension. A watch can stall without any sign of it.

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Cluster, Ledger};
use towpath_core::problem::Result;

pub struct LatestLedger {
    home: Cluster,
    project: String,
    /// The last answer, with the time at which it was requested.
    last: Mutex<Option<(Instant, Ledger)>>,
}

impl LatestLedger {
    pub fn new(home: &Cluster, project: &str) -> Self {
        Self { home: home.with_own_queue(), project: project.to_owned(), last: Mutex::default() }
    }

    /// Returns a ledger that has every write from before `time`. Callers who ask together share one request.
    pub async fn as_of(&self, time: Instant) -> Result<Ledger> {
        let mut last = self.last.lock().await;
        if let Some((requested, ledger)) = &*last
            && *requested >= time
        {
            return Ok(ledger.clone());
        }
        let requested = Instant::now();
        let ledger = Ledger::read(&self.home, &self.project).await?;
        *last = Some((requested, ledger.clone()));
        Ok(ledger)
    }
}
