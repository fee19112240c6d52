//! The pull requests that are open against one branch, polled once for all who need them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::{Forge, Pull};

/// Polls are at least this far apart, however short the repository's interval is and however many webhooks come.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Holds the open pull requests by number. It is `None` until the first listing.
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

    /// Returns a receiver that is woken by every listing, whether that differs from the last or not.
    pub fn watch(&self) -> watch::Receiver<Listing> {
        self.listing.subscribe()
    }

    /// Requests a poll soon. Requests that come together share one listing.
    pub fn hint(&self) {
        self.hint.notify_one();
    }

    /// Polls the pull requests against `base`, and never returns.
    pub async fn poll(&self, base: &str) {
        let mut last_logged = None;
        loop {
            match self.forge.open_pulls(base).await {
                Ok(pulls) => {
                    self.listing
                        .send_replace(Some(Arc::new(pulls.into_iter().map(|pull| (pull.number, pull)).collect())));
                    last_logged = None;
                }
                Err(problem) => {
                    if last_logged.as_ref() != Some(&problem) {
                        tracing::error!("{problem}");
                    }
                    last_logged = Some(problem);
                }
            }
            tokio::time::sleep(MIN_POLL_INTERVAL).await;
            let _ = tokio::time::timeout(self.interval.saturating_sub(MIN_POLL_INTERVAL), self.hint.notified()).await;
        }
    }
}
