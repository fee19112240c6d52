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
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// The services' statuses, by the name of their record.
type Statuses = HashMap<String, Arc<ServiceStatus>>;

#[derive(Default)]
pub struct StatusWatch(watch::Sender<Known>);

#[derive(Default)]
struct Known {
    statuses: Statuses,
    /// Takes the place of `statuses` once the list that is under way is whole.
    relisted: Option<Statuses>,
    project_state: ProjectState,
    is_current: bool,
}

pub struct StatusSnapshot {
    /// The statuses as they are recorded, which may not reflect the suspensions yet.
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
    fn handle_event(&mut self, seen: WatchEvent) {
        let statuses = self.relisted.as_mut().unwrap_or(&mut self.statuses);
        match seen {
            WatchEvent::Present(record) => _ = statuses.insert(record.name().to_owned(), status_of(record)),
            WatchEvent::Gone(record) => _ = statuses.remove(record.name()),
            WatchEvent::Listing => self.relisted = Some(Statuses::new()),
            WatchEvent::Listed { .. } => {
                self.statuses = self.relisted.take().unwrap_or_default();
                self.is_current = true;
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
        let on_record = |seen| self.0.send_modify(|known| known.handle_event(seen));
        let on_project_state = |seen| match seen {
            WatchEvent::Present(project_state) => {
                self.0.send_modify(|known| known.project_state = ProjectState::of_object(&project_state))
            }
            WatchEvent::Gone(_) => self.0.send_modify(|known| known.project_state = ProjectState::default()),
            WatchEvent::Listing | WatchEvent::Listed { .. } | WatchEvent::Interrupted => {}
        };
        let records = Records::resource();
        let of_project = Records::query(Some(project));
        let project_states = ProjectState::resource();
        let own = ProjectState::query(project);
        tokio::join!(
            home.follow(&records, &of_project, None, on_record),
            home.follow(&project_states, &own, None, on_project_state)
        );
    }

    pub async fn read(&self) -> StatusSnapshot {
        let _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, self.0.subscribe().wait_for(|known| known.is_current)).await;
        let known = self.0.borrow();
        StatusSnapshot {
            services: known.statuses.values().cloned().collect(),
            suspensions: known.project_state.suspensions(Utc::now()),
            previews: known.project_state.previews().map(|term| preview_stage(term.pull_request)).collect(),
            is_current: known.is_current,
        }
    }
}
