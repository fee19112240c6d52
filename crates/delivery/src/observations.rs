//! Turns the engine's holds and repairs into events of the history, one for what belongs together.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::history::{Event, EventKind};
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::wording::list;
use towpath_crds::events::Event as Observation;
use towpath_io::threads::lock;

/// One repair is several objects, and one hold can span many services.
const BATCH_DELAY: Duration = Duration::from_millis(300);
const HOLD_REPEAT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Observations {
    pending: Mutex<Pending>,
    arrived: Notify,
}

/// It is bounded by the project's size, however long the database is away.
#[derive(Default)]
struct Pending {
    repairs: BTreeMap<ServiceId, BTreeSet<ObjectId>>,
    /// By stage and id: the reason, and the services.
    holds: BTreeMap<(String, String), (String, BTreeSet<String>)>,
    told: HashMap<(String, String), Instant>,
    since: Option<Instant>,
}

impl Observations {
    pub fn add(&self, observation: Observation) {
        let mut pending = lock(&self.pending);
        match observation {
            Observation::Changed { service, object, is_repair: true, .. } => {
                _ = pending.repairs.entry(service).or_default().insert(object)
            }
            Observation::Held { service, hold } => {
                _ = pending
                    .holds
                    .entry((service.stage, hold.id))
                    .or_insert((hold.reason, BTreeSet::new()))
                    .1
                    .insert(service.service)
            }
            _ => return,
        }
        pending.since.get_or_insert_with(Instant::now);
        self.arrived.notify_one();
    }

    /// Nothing is lost if this is dropped while it waits.
    pub async fn next(&self) -> Vec<Event> {
        loop {
            let since = lock(&self.pending).since;
            match since {
                Some(since) => break tokio::time::sleep_until(since + BATCH_DELAY).await,
                None => self.arrived.notified().await,
            }
        }
        let Pending { repairs, holds, told, since } = &mut *lock(&self.pending);
        *since = None;
        told.retain(|_, time| time.elapsed() < HOLD_REPEAT_INTERVAL);
        let named = |name: String| Some(name).filter(|name| !name.is_empty());
        let holds =
            std::mem::take(holds).into_iter().filter(|(key, _)| told.insert(key.clone(), Instant::now()).is_none());
        let holds = holds.map(|((stage, id), (reason, mut services))| Event {
            stage: named(stage),
            service: services.pop_first().filter(|_| services.is_empty()).and_then(named),
            ..Event::new(EventKind::HoldWaiting, format!("{reason}; to go ahead, run `towpath confirm {id}`"))
        });
        let repairs = std::mem::take(repairs).into_iter().map(|(id, objects)| Event {
            stage: named(id.stage),
            service: named(id.service),
            ..Event::new(EventKind::DriftRepaired, format!("put back {}", list(&Vec::from_iter(objects), 5)))
        });
        holds.chain(repairs).collect()
    }
}
