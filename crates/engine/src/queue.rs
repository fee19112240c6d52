//! The services that wait for a step on one cluster: first come, first served, so that none is passed over for ever.

use std::collections::{HashSet, VecDeque};

use super::unit::UnitId;

#[derive(Default)]
pub struct Queue {
    /// It may still have some that were removed.
    order: VecDeque<UnitId>,
    members: HashSet<UnitId>,
}

impl Queue {
    /// One that is waiting already keeps its place.
    pub fn push(&mut self, id: UnitId) {
        if self.members.insert(id.clone()) {
            self.order.push_back(id);
        }
    }

    pub fn pop(&mut self) -> Option<UnitId> {
        std::iter::from_fn(|| self.order.pop_front()).find(|id| self.members.remove(id))
    }

    pub fn remove(&mut self, id: &UnitId) {
        self.members.remove(id);
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_core::object::ServiceId;

    #[test]
    fn a_service_that_comes_back_goes_behind_those_that_are_waiting() {
        let id = |name| UnitId::current(&ServiceId::new("dev", name));
        let mut queue = Queue::default();
        for name in ["a", "z", "gone", "m", "z"] {
            queue.push(id(name));
        }
        queue.remove(&id("gone"));
        assert_eq!(queue.pop(), Some(id("a")));
        queue.push(id("a"));
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), ["z", "m", "a"].map(id));
        assert!(queue.is_empty());
    }
}
