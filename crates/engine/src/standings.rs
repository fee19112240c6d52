//! The engine's latest word on each service, for others to wait on.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::watch;

use towpath_core::object::ServiceId;
use towpath_crds::events::Standing;
use towpath_io::threads::lock;

#[derive(Default)]
pub struct Standings(Mutex<HashMap<ServiceId, watch::Sender<Option<Standing>>>>);

impl Standings {
    pub fn set(&self, standing: Standing) {
        lock(&self.0).entry(standing.service.clone()).or_default().send_replace(Some(standing));
    }

    pub fn watch(&self, id: &ServiceId) -> watch::Receiver<Option<Standing>> {
        lock(&self.0).entry(id.clone()).or_default().subscribe()
    }

    pub fn get(&self, id: &ServiceId) -> Option<Standing> {
        lock(&self.0).get(id)?.borrow().clone()
    }

    pub fn each(&self, mut visit: impl FnMut(&Standing)) {
        lock(&self.0).values().for_each(|standing| standing.borrow().iter().for_each(&mut visit));
    }

    pub fn forget_stage(&self, stage: &str) {
        lock(&self.0).retain(|id, _| id.stage != stage);
    }

    pub fn forget_all(&self) {
        lock(&self.0).clear();
    }
}
