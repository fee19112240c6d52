//! Keeps each service's latest progress, so that other parts of the server can wait for it to change.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::watch;

use towpath_core::object::ServiceId;
use towpath_crds::events::ServiceProgress;
use towpath_io::threads::lock;

#[derive(Default)]
pub struct ProgressTracker(Mutex<HashMap<ServiceId, watch::Sender<Option<ServiceProgress>>>>);

impl ProgressTracker {
    pub fn set(&self, progress: ServiceProgress) {
        lock(&self.0).entry(progress.service.clone()).or_default().send_replace(Some(progress));
    }

    pub fn watch(&self, id: &ServiceId) -> watch::Receiver<Option<ServiceProgress>> {
        lock(&self.0).entry(id.clone()).or_default().subscribe()
    }

    pub fn get(&self, id: &ServiceId) -> Option<ServiceProgress> {
        lock(&self.0).get(id)?.borrow().clone()
    }

    pub fn each(&self, mut visit: impl FnMut(&ServiceProgress)) {
        for sender in lock(&self.0).values() {
            if let Some(progress) = &*sender.borrow() {
                visit(progress);
            }
        }
    }

    pub fn forget_stage(&self, stage: &str) {
        lock(&self.0).retain(|id, _| id.stage != stage);
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }
}
