//! Records which paths some work has read at the head, so that the work is not repeated for a head where they are
//! unchanged.

use std::sync::{Arc, Mutex};

use super::Snapshot;
use super::tree::{Found, is_within};
use towpath_core::problem::Result;
use towpath_io::threads::lock;

/// A copy of a snapshot that notes its lookups, for one piece of work after another.
pub struct ReadRecorder {
    pub(super) snapshot: Snapshot,
    pub(super) read_set: Arc<Mutex<ReadSet>>,
}

impl ReadRecorder {
    /// Runs `work`, and returns its result with the paths that it looked up at the head.
    pub fn trace<T>(&mut self, work: impl FnOnce(&Snapshot) -> T) -> (T, ReadSet) {
        let result = work(&self.snapshot);
        (result, std::mem::take(&mut *lock(&self.read_set)))
    }
}

#[derive(Default)]
pub struct ReadSet {
    lookups: Vec<(String, Option<Found>)>,
    has_failed: bool,
}

impl ReadSet {
    pub(super) fn note(&mut self, path: &str, found: &Result<Option<Found>>) {
        match found {
            Err(_) => self.has_failed = true,
            // A recorded folder covers everything in it, except the root, which is read apart from `.keptn`. The newest
            // lookups are the likeliest to match.
            Ok(_) if self.lookups.iter().rev().any(|(known, _)| !known.is_empty() && is_within(path, known)) => {}
            Ok(found) => self.lookups.push((path.to_owned(), found.clone())),
        }
    }

    /// Returns whether each recorded lookup would give the same answer in `snapshot`.
    pub fn holds_in(&self, snapshot: &Snapshot) -> bool {
        let is_same = |(path, found): &(String, _)| snapshot.find(None, path).is_ok_and(|now| now == *found);
        !self.has_failed && self.lookups.iter().all(is_same)
    }
}
