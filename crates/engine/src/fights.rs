//! Notices an object that someone changes back as often as it is repaired, and backs off from it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use towpath_core::backoff::Backoff;
use towpath_core::object::ObjectId;

/// So many repairs, each soon after the last, make a fight.
const REPAIRS: u32 = 5;
const SOON: Duration = Duration::from_secs(30);
const RESTS: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(600));

#[derive(Default)]
pub struct Fights(HashMap<ObjectId, Fight>);

struct Fight {
    repairs: u32,
    rests_until: Instant,
    culprit: Option<String>,
}

impl Fights {
    pub fn note_repair(&mut self, id: ObjectId, culprit: Option<String>, now: Instant) {
        self.0.retain(|_, fight| now < fight.rests_until + SOON);
        let fight = self.0.entry(id).or_insert(Fight { repairs: 0, rests_until: now, culprit: None });
        fight.repairs += 1;
        let rest = fight.repairs.checked_sub(REPAIRS).map(|rounds| RESTS.delay(rounds));
        (fight.rests_until, fight.culprit) = (now + rest.unwrap_or_default(), culprit);
    }

    pub fn resting(&self, now: Instant) -> HashSet<ObjectId> {
        self.0.iter().filter(|(_, fight)| fight.rests_until > now).map(|(id, _)| id.clone()).collect()
    }

    pub fn next_round(&self, now: Instant) -> Option<Instant> {
        self.0.values().map(|fight| fight.rests_until).filter(|until| *until > now).min()
    }

    /// For each object in a fight, what to tell people.
    pub fn explanations(&self) -> HashMap<ObjectId, String> {
        let explain = |(id, fight): (&ObjectId, &Fight)| {
            let what = fight.culprit.as_deref().unwrap_or("someone changed or deleted it");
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
    fn only_repairs_in_quick_succession_lead_to_ever_longer_rests() {
        let (id, mut now, mut fights) = (ObjectId::namespace("a"), Instant::now(), Fights::default());
        for _ in 0..20 {
            now += SOON * 2;
            fights.note_repair(id.clone(), None, now);
            assert!(fights.resting(now).is_empty());
        }
        (1..REPAIRS).for_each(|_| fights.note_repair(id.clone(), None, now));
        assert_eq!(fights.next_round(now), Some(now + Duration::from_secs(10)));
        now += Duration::from_secs(10);
        fights.note_repair(id.clone(), None, now);
        assert_eq!(fights.next_round(now), Some(now + Duration::from_secs(20)));
    }
}
