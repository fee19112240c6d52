//! A project's statuses and its project state, kept in memory by watches, since listing thousands of records takes seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use serde_json::Value;
use tokio::sync::watch;

use super::status::ServiceStatus;
use towpath_config::preview_stage;
use towpath_core::object::Object;
use towpath_kube::{Cluster, ProjectState, Record, Records, Suspension, WatchEvent};

/// How long a reader waits for the first list.
const PATIENCE: Duration = Duration::from_secs(2);

/// By the record's name.
type Statuses = HashMap<String, Arc<ServiceStatus>>;

#[derive(Default)]
pub struct StatusWatch(watch::Sender<Known>);

#[derive(Default)]
struct Known {
    statuses: Statuses,
    /// Takes the place of `statuses` once the list that is under way is whole.
    coming: Option<Statuses>,
    project_state: ProjectState,
    is_current: bool,
}

pub struct Reading {
    /// As recorded, so without regard to the suspensions.
    pub services: Vec<Arc<ServiceStatus>>,
    pub suspensions: Vec<Suspension>,
    /// The stages that are previews of pull requests.
    pub previews: Vec<String>,
    /// False while the cluster is not being watched.
    pub is_current: bool,
}

fn status_of(mut record: Value) -> Arc<ServiceStatus> {
    record.remove("/status/inventory");
    Arc::new(ServiceStatus::of(&Record::new(record.part("/spec"), record.part("/status"))))
}

impl Known {
    fn take_in(&mut self, seen: WatchEvent) {
        let statuses = self.coming.as_mut().unwrap_or(&mut self.statuses);
        match seen {
            WatchEvent::Present(record) => _ = statuses.insert(record.name().to_owned(), status_of(record)),
            WatchEvent::Gone(record) => _ = statuses.remove(record.name()),
            WatchEvent::Listing => self.coming = Some(Statuses::new()),
            WatchEvent::Listed { .. } => {
                (self.statuses, self.is_current) = (self.coming.take().unwrap_or_default(), true)
            }
            WatchEvent::Interrupted => self.is_current = false,
        }
    }
}

struct Following<'a>(&'a StatusWatch);

impl Drop for Following<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|known| known.is_current = false);
    }
}

impl StatusWatch {
    /// Never returns.
    pub async fn follow(&self, home: &Cluster, project: &str) {
        let _following = Following(self);
        let on_record = |seen| self.0.send_modify(|known| known.take_in(seen));
        let on_project_state = |seen| match seen {
            WatchEvent::Present(project_state) => {
                self.0.send_modify(|known| known.project_state = ProjectState::of_object(&project_state))
            }
            WatchEvent::Gone(_) => self.0.send_modify(|known| known.project_state = ProjectState::default()),
            WatchEvent::Listing | WatchEvent::Listed { .. } | WatchEvent::Interrupted => {}
        };
        let (records, of_project) = (Records::resource(), Records::query(Some(project)));
        let (project_states, own) = (ProjectState::resource(), ProjectState::query(project));
        tokio::join!(
            home.follow(&records, &of_project, None, on_record),
            home.follow(&project_states, &own, None, on_project_state)
        );
    }

    pub async fn read(&self) -> Reading {
        let _ = tokio::time::timeout(PATIENCE, self.0.subscribe().wait_for(|known| known.is_current)).await;
        let known = self.0.borrow();
        Reading {
            services: known.statuses.values().cloned().collect(),
            suspensions: known.project_state.suspensions(Utc::now()),
            previews: known.project_state.previews().map(|term| preview_stage(term.pull_request)).collect(),
            is_current: known.is_current,
        }
    }
}
