//! Reads a project's state straight from the API server, for callers that must not miss a suspension. A watch would not
//! do, because it can stall without any sign.

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::{Cluster, ProjectState};
use towpath_core::problem::Result;

pub struct LatestProjectState {
    home: Cluster,
    project: String,
    /// This is the last answer, with the time at which it was requested.
    last: Mutex<Option<(Instant, ProjectState)>>,
}

impl LatestProjectState {
    pub fn new(home: &Cluster, project: &str) -> Self {
        Self { home: home.with_own_queue(), project: project.to_owned(), last: Mutex::default() }
    }

    /// Returns a project state that has every write from before `time`. Callers who ask together share one request.
    pub async fn as_of(&self, time: Instant) -> Result<ProjectState> {
        let mut last = self.last.lock().await;
        if let Some((requested, project_state)) = &*last
            && *requested >= time
        {
            return Ok(project_state.clone());
        }
        let requested = Instant::now();
        let project_state = ProjectState::read(&self.home, &self.project).await?;
        *last = Some((requested, project_state.clone()));
        Ok(project_state)
    }
}
