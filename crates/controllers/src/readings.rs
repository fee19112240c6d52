//! Remembers when each object's module and Secrets were last read, so that not every look fetches a repository.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::{Name, name_of};
use towpath_core::object::Object;
use towpath_crds::ModuleSpec;
use towpath_io::threads::lock;
use towpath_terraform::Outputs;

struct Reading<T> {
    /// The object's UID and generation.
    of: (String, i64),
    secrets: Vec<String>,
    /// `None` once one of its Secrets has changed.
    good_until: Option<Instant>,
    /// `None` until the first reading of that generation ends.
    found: Option<T>,
}

pub struct Readings<T> {
    /// How long a reading is good for.
    interval: Duration,
    all: Mutex<HashMap<Name, Reading<T>>>,
}

fn version_of(object: &Value) -> (String, i64) {
    (object.uid().to_owned(), object.generation())
}

impl<T: Clone> Readings<T> {
    pub fn new(interval: Duration) -> Self {
        Self { interval, all: Mutex::default() }
    }

    /// What was last found for this spec, however long ago.
    pub fn last(&self, object: &Value) -> Option<T> {
        lock(&self.all).get(&name_of(object)).filter(|reading| reading.of == version_of(object))?.found.clone()
    }

    /// The last one if it is still good, and else a new one, with how long it will be good for.
    pub async fn get(&self, object: &Value, read: impl Future<Output = T>) -> (T, Duration) {
        let (name, now, last) = (name_of(object), Instant::now(), self.last(object));
        let good_until = lock(&self.all).get(&name).and_then(|reading| reading.good_until).filter(|time| *time > now);
        if let Some((found, time)) = last.clone().zip(good_until) {
            return (found, time - now);
        }
        let spec: ModuleSpec = object.part("/spec");
        let secrets = spec.into_secrets().chain([Outputs::secret_name(object.name())]).collect();
        // Noted first, so that a Secret that changes meanwhile is not missed.
        let reading = Reading { of: version_of(object), secrets, good_until: Some(now + self.interval), found: last };
        lock(&self.all).insert(name.clone(), reading);
        let found = read.await;
        lock(&self.all).entry(name).and_modify(|reading| reading.found = Some(found.clone()));
        (found, self.interval)
    }

    /// Outdates those that concern this Secret, and returns them.
    pub fn outdate_readers_of(&self, (namespace, secret): &Name) -> Vec<Name> {
        let mut all = lock(&self.all);
        let readers = all.iter_mut().filter(|(name, reading)| name.0 == *namespace && reading.secrets.contains(secret));
        let mut names = Vec::new();
        for (name, reading) in readers {
            reading.good_until = None;
            names.push(name.clone());
        }
        names
    }

    pub fn knows(&self, name: &Name) -> bool {
        lock(&self.all).contains_key(name)
    }

    pub fn forget(&self, name: &Name) {
        lock(&self.all).remove(name);
    }
}
