//! The pull requests that are open against one branch, polled once for all who need them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::{Forge, Pull};

/// However short the repository's interval, or however many webhooks come.
const SHORTEST_GAP: Duration = Duration::from_millis(200);

/// By number. `None` until the first listing.
pub type Listing = Option<Arc<BTreeMap<u64, Pull>>>;

pub struct OpenPulls {
    pub forge: Arc<Forge>,
    interval: Duration,
    listing: watch::Sender<Listing>,
    hint: Notify,
}

impl OpenPulls {
    pub fn new(forge: Arc<Forge>, interval: Duration) -> Arc<Self> {
        Arc::new(Self { forge, interval, listing: watch::Sender::new(None), hint: Notify::new() })
    }

    /// It changes with every listing, whether that differs or not.
    pub fn watch(&self) -> watch::Receiver<Listing> {
        self.listing.subscribe()
    }

    /// Hints that come together share one listing.
    pub fn hint(&self) {
        self.hint.notify_one();
    }

    /// Never returns.
    pub async fn poll(&self, base: &str) {
        let mut said = None;
        loop {
            match self.forge.open_pulls(base).await {
                Ok(pulls) => {
                    self.listing
                        .send_replace(Some(Arc::new(pulls.into_iter().map(|pull| (pull.number, pull)).collect())));
                    said = None;
                }
                Err(problem) if said.replace(problem.clone()).as_ref() != Some(&problem) => {
                    tracing::error!("{problem}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(SHORTEST_GAP).await;
            let _ = tokio::time::timeout(self.interval.saturating_sub(SHORTEST_GAP), self.hint.notified()).await;
        }
    }
}
