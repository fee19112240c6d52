//! Caches what each object's module and Secrets resolved to, so that not every reconcile fetches a repository.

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

struct Entry<T> {
    /// The object's UID and generation.
    of: (String, i64),
    secrets: Vec<String>,
    /// `None` once one of its Secrets has changed.
    valid_until: Option<Instant>,
    /// `None` until that generation has been resolved for the first time.
    found: Option<T>,
}

pub struct SpecCache<T> {
    /// How long an entry stays valid.
    interval: Duration,
    all: Mutex<HashMap<Name, Entry<T>>>,
}

fn version_of(object: &Value) -> (String, i64) {
    (object.uid().to_owned(), object.generation())
}

impl<T: Clone> SpecCache<T> {
    pub fn new(interval: Duration) -> Self {
        Self { interval, all: Mutex::default() }
    }

    /// Returns what this generation of the object last resolved to, however long ago.
    pub fn last(&self, object: &Value) -> Option<T> {
        lock(&self.all).get(&name_of(object)).filter(|entry| entry.of == version_of(object))?.found.clone()
    }

    /// Returns the cached value if it is still valid, or else the result of `read`, with how long it will stay valid.
    pub async fn get(&self, object: &Value, read: impl Future<Output = T>) -> (T, Duration) {
        let name = name_of(object);
        let now = Instant::now();
        let last = self.last(object);
        let valid_until = lock(&self.all).get(&name).and_then(|entry| entry.valid_until).filter(|time| *time > now);
        if let Some(found) = &last
            && let Some(time) = valid_until
        {
            return (found.clone(), time - now);
        }
        let spec: ModuleSpec = object.part("/spec");
        let secrets = spec.into_secrets().chain([Outputs::secret_name(object.name())]).collect();
        // The entry is inserted before the read, so that a Secret that changes meanwhile is not missed.
        let entry = Entry { of: version_of(object), secrets, valid_until: Some(now + self.interval), found: last };
        lock(&self.all).insert(name.clone(), entry);
        let found = read.await;
        lock(&self.all).entry(name).and_modify(|entry| entry.found = Some(found.clone()));
        (found, self.interval)
    }

    /// Invalidates the entries of the objects that use this Secret, and returns those objects' names.
    pub fn invalidate_readers_of(&self, (namespace, secret): &Name) -> Vec<Name> {
        let mut all = lock(&self.all);
        let readers = all.iter_mut().filter(|(name, entry)| name.0 == *namespace && entry.secrets.contains(secret));
        let mut names = Vec::new();
        for (name, entry) in readers {
            entry.valid_until = None;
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
