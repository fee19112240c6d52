//! Reads the project's suspensions, which stop the timeouts of tasks.
//!
//! It polls, since a watch can stall unnoticed, and a suspension that is missed would cost a rollback.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::history::Time;
use towpath_io::threads::lock;
use towpath_kube::{Cluster, ProjectState, Suspension};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SuspensionPoller {
    home: Arc<Cluster>,
    project: String,
    /// The suspensions that were last read.
    pub known: watch::Sender<Vec<Suspension>>,
    /// When that read began, so that a slower and older one does not replace it.
    read_at: Mutex<Instant>,
    /// Whether any task has a timeout to stop. Otherwise nothing is read.
    pub is_needed: watch::Sender<bool>,
}

impl SuspensionPoller {
    pub fn new(home: Arc<Cluster>, project: &str) -> Self {
        Self {
            home,
            project: project.to_owned(),
            known: watch::Sender::default(),
            read_at: Mutex::new(Instant::now()),
            is_needed: watch::Sender::new(false),
        }
    }

    /// Polls for as long as the future is kept.
    pub async fn poll(self: Arc<Self>) {
        let mut is_needed = self.is_needed.subscribe();
        while is_needed.wait_for(|is_needed| *is_needed).await.is_ok() {
            self.read().await;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Reads the suspensions now. If the cluster does not answer, those that were known stay in force.
    pub async fn read(&self) {
        let started = Instant::now();
        let Ok(Ok(project_state)) =
            tokio::time::timeout(READ_TIMEOUT, ProjectState::read(&self.home, &self.project)).await
        else {
            tracing::debug!("the suspensions cannot be read");
            return;
        };
        let found = project_state.suspensions(chrono::Utc::now());
        let mut read_at = lock(&self.read_at);
        if started >= *read_at {
            *read_at = started;
            if *self.known.borrow() != found {
                self.known.send_replace(found);
            }
        }
    }

    pub fn in_force(&self, now: Time) -> Vec<Suspension> {
        let mut suspensions = self.known.borrow().clone();
        suspensions.retain(|suspension| suspension.until.is_none_or(|end| end > now));
        suspensions
    }
}
