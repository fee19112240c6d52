//! Turns the engine's holds and repairs into events of the history. Those that belong together become one event.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::history::{Event, EventKind};
use crate::non_empty;
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::wording::list;
use towpath_crds::events::Event as Observation;
use towpath_io::threads::lock;

/// Observations are collected for this long, because one repair has several objects and one hold can span services.
const BATCH_DELAY: Duration = Duration::from_millis(300);
/// The same hold is not announced again within this time.
const HOLD_REPEAT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Observations {
    pending: Mutex<Pending>,
    arrived: Notify,
}

/// The observations that are not yet events. The project's size bounds them, however long the database is down.
#[derive(Default)]
struct Pending {
    repairs: BTreeMap<ServiceId, BTreeSet<ObjectId>>,
    holds: BTreeMap<HoldKey, PendingHold>,
    announced: HashMap<HoldKey, Instant>,
    /// When the oldest pending observation arrived.
    since: Option<Instant>,
}

/// A hold's stage and its id.
type HoldKey = (String, String);

struct PendingHold {
    reason: String,
    services: BTreeSet<String>,
}

impl Observations {
    pub fn add(&self, observation: Observation) {
        let mut pending = lock(&self.pending);
        match observation {
            Observation::Changed { service, object, is_repair: true, .. } => {
                pending.repairs.entry(service).or_default().insert(object);
            }
            Observation::Held { service, hold } => {
                let new = PendingHold { reason: hold.reason, services: BTreeSet::new() };
                pending.holds.entry((service.stage, hold.id)).or_insert(new).services.insert(service.service);
            }
            _ => return,
        }
        pending.since.get_or_insert_with(Instant::now);
        self.arrived.notify_one();
    }

    /// Waits for the next batch of events. Nothing is lost if the future is dropped while it waits.
    pub async fn next(&self) -> Vec<Event> {
        loop {
            let since = lock(&self.pending).since;
            match since {
                Some(since) => break tokio::time::sleep_until(since + BATCH_DELAY).await,
                None => self.arrived.notified().await,
            }
        }
        let Pending { repairs, holds, announced, since } = &mut *lock(&self.pending);
        *since = None;
        announced.retain(|_, time| time.elapsed() < HOLD_REPEAT_INTERVAL);
        let mut events = Vec::new();
        for (key, PendingHold { reason, services }) in std::mem::take(holds) {
            if announced.insert(key.clone(), Instant::now()).is_some() {
                continue;
            }
            let (stage, id) = key;
            let only_service = if services.len() == 1 { services.first() } else { None };
            events.push(Event {
                stage: non_empty(&stage),
                service: only_service.and_then(|service| non_empty(service)),
                ..Event::new(EventKind::HoldWaiting, format!("{reason}; to go ahead, run `towpath confirm {id}`"))
            });
        }
        for (id, objects) in std::mem::take(repairs) {
            events.push(Event {
                stage: non_empty(&id.stage),
                service: non_empty(&id.service),
                ..Event::new(EventKind::DriftRepaired, format!("put back {}", list(&Vec::from_iter(objects), 5)))
            });
        }
        events
    }
}
