//! Notices an object that someone changes back as often as it is repaired, and backs off from it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use towpath_core::backoff::Backoff;
use towpath_core::object::ObjectId;

/// The backoff starts with this many repairs, each within `REPAIR_WINDOW` of the last.
const REPAIRS_BEFORE_BACKOFF: u32 = 5;
const REPAIR_WINDOW: Duration = Duration::from_secs(30);
const DELAYS: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));

#[derive(Default)]
pub struct DriftBackoff(HashMap<ObjectId, RepairHistory>);

struct RepairHistory {
    repairs: u32,
    /// The object is not repaired again before this time.
    next_repair: Instant,
    /// Says who last changed the object, if that is known.
    culprit: Option<String>,
}

impl DriftBackoff {
    pub fn note_repair(&mut self, id: ObjectId, culprit: Option<String>, now: Instant) {
        self.0.retain(|_, history| now < history.next_repair + REPAIR_WINDOW);
        let history = self.0.entry(id).or_insert(RepairHistory { repairs: 0, next_repair: now, culprit: None });
        history.repairs += 1;
        let delay = history.repairs.checked_sub(REPAIRS_BEFORE_BACKOFF).map(|rounds| DELAYS.delay(rounds));
        history.next_repair = now + delay.unwrap_or_default();
        history.culprit = culprit;
    }

    /// Returns the objects that must not be repaired right now.
    pub fn backed_off(&self, now: Instant) -> HashSet<ObjectId> {
        self.0.iter().filter(|(_, history)| history.next_repair > now).map(|(id, _)| id.clone()).collect()
    }

    pub fn next_repair_time(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|history| history.next_repair).filter(|time| *time > now).min()
    }

    /// Returns, for each recently repaired object, what to tell people if its repairs back off.
    pub fn explanations(&self) -> HashMap<ObjectId, String> {
        let explain = |(id, history): (&ObjectId, &RepairHistory)| {
            let what = history.culprit.as_deref().unwrap_or("someone changed or deleted it");
            (
                id.clone(),
                format!(
                    "{id}: {what} after each repair, so repairs back off; stop that, or list the field in `towpath.dev/ignore`"
                ),
            )
        };
        self.0.iter().map(explain).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repairs_in_quick_succession_lead_to_ever_longer_delays() {
        let id = ObjectId::namespace("a");
        let mut now = Instant::now();
        let mut backoff = DriftBackoff::default();
        for _ in 0..20 {
            now += REPAIR_WINDOW * 2;
            backoff.note_repair(id.clone(), None, now);
            assert!(backoff.backed_off(now).is_empty());
        }
        for _ in 1..REPAIRS_BEFORE_BACKOFF {
            backoff.note_repair(id.clone(), None, now);
        }
        assert_eq!(backoff.next_repair_time(now), Some(now + Duration::from_secs(10)));
        now += Duration::from_secs(10);
        backoff.note_repair(id.clone(), None, now);
        assert_eq!(backoff.next_repair_time(now), Some(now + Duration::from_secs(20)));
    }
}
