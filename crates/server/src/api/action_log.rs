//! Records people's actions in the history, without making their requests wait for a database that is down.

use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use towpath_delivery::history::{Event, Time, format_time};
use towpath_delivery::{Delivery, DeliveryState};

const MAX_WAITING: usize = 1000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// An event has the time at which it is stored. After this delay its message also says when it happened.
const NOTABLE_DELAY: TimeDelta = TimeDelta::seconds(10);

struct Waiting {
    event: Event,
    happened: Time,
    stored: oneshot::Sender<()>,
}

pub struct ActionLog {
    queue: mpsc::Sender<Waiting>,
    _writer: AbortOnDropHandle<()>,
}

impl ActionLog {
    pub fn start(delivery: Arc<Delivery>) -> Self {
        let (queue, waiting) = mpsc::channel(MAX_WAITING);
        Self { queue, _writer: AbortOnDropHandle::new(tokio::spawn(store_in_order(delivery, waiting))) }
    }

    /// An event that cannot be stored now waits in memory, and goes to the server's log in case the server stops.
    ///
    /// The request waits for up to `timeout`, so that the history usually shows its action as soon as it is answered.
    pub async fn record(&self, event: Event, timeout: Duration) {
        let message = event.message.replace(char::is_control, " ");
        let (stored, is_stored) = oneshot::channel();
        if self.queue.try_send(Waiting { event, happened: Utc::now(), stored }).is_err() {
            tracing::warn!("too many actions wait for the database, so this one is not in the history: {message}");
        } else if tokio::time::timeout(timeout, is_stored).await.is_err() {
            tracing::warn!("this action is not in the history yet: {message}");
        }
    }
}

async fn store_in_order(delivery: Arc<Delivery>, mut queue: mpsc::Receiver<Waiting>) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, MAX_WAITING).await > 0 {
        while !try_to_store(&delivery, &batch).await {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        for waiting in batch.drain(..) {
            let _ = waiting.stored.send(());
        }
    }
}

async fn try_to_store(delivery: &Delivery, batch: &[Waiting]) -> bool {
    let events: Vec<(Event, Time)> = batch.iter().map(|waiting| (waiting.event.clone(), waiting.happened)).collect();
    let record = move |state: &mut DeliveryState| {
        for (mut event, happened) in events {
            if Utc::now() - happened > NOTABLE_DELAY {
                event.message += &format!(" (done at {})", format_time(happened));
            }
            state.record(event);
        }
        Ok(())
    };
    delivery.ask(record).await.is_ok()
}
