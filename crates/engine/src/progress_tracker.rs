//! The engine's latest word on each service, for others to wait on.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::watch;

use towpath_core::object::ServiceId;
use towpath_crds::events::ServiceProgress;
use towpath_io::threads::lock;

#[derive(Default)]
pub struct ProgressTracker(Mutex<HashMap<ServiceId, watch::Sender<Option<ServiceProgress>>>>);

impl ProgressTracker {
    pub fn set(&self, standing: ServiceProgress) {
        lock(&self.0).entry(standing.service.clone()).or_default().send_replace(Some(standing));
    }

    pub fn watch(&self, id: &ServiceId) -> watch::Receiver<Option<ServiceProgress>> {
        lock(&self.0).entry(id.clone()).or_default().subscribe()
    }

    pub fn get(&self, id: &ServiceId) -> Option<ServiceProgress> {
        lock(&self.0).get(id)?.borrow().clone()
    }

    pub fn each(&self, mut visit: impl FnMut(&ServiceProgress)) {
        lock(&self.0).values().for_each(|standing| standing.borrow().iter().for_each(&mut visit));
    }

    pub fn forget_stage(&self, stage: &str) {
        lock(&self.0).retain(|id, _| id.stage != stage);
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }
}
