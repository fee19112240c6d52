//! Starts a task for each pull request, which follows it from when it is opened until its merge has reached every
//! stage.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::follower::Follower;
use super::previews::Previews;
use crate::history::{Database, History};
use towpath_config::Project;
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result};
use towpath_engine::{Context, ProgressTracker, Source};
use towpath_forge::OpenPulls;
use towpath_io::threads::blocking;
use towpath_kube::Scope;

/// Plans of pull requests are limited so that reconciling keeps most of the machine.
const MAX_CONCURRENT_PLANS: usize = 3;

pub struct PullRequestBot {
    pub source: Source,
    pub database: Database,
    pub progress_tracker: Arc<ProgressTracker>,
    pub scope: Scope,
    /// The forge's open pull requests. Without a forge, the bot only removes the previews that expire.
    pub pulls: Option<Arc<OpenPulls>>,
}

/// The connections and settings that the followers of all pull requests share.
pub struct FollowerContext {
    pub context: Context,
    pub source: Source,
    pub progress_tracker: Arc<ProgressTracker>,
    pub scope: Scope,
    pub pulls: Arc<OpenPulls>,
    pub history: History,
    pub previews: Arc<Previews>,
    pub project: String,
    pub branch: String,
    pub plans: Semaphore,
}

impl PullRequestBot {
    /// Runs for ever. Dropping the future stops all work, which is as safe as a crash.
    pub async fn run(&self, context: Context, first: Arc<Project>) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
        loop {
            let Err(problem) = self.serve(&context, &first).await;
            tracing::error!("pull requests wait: {problem}");
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn serve(&self, context: &Context, first: &Arc<Project>) -> Result<Infallible> {
        let previews = Arc::new(Previews::resume(context.clone(), self.progress_tracker.clone(), first.clone()).await?);
        let Some(pulls) = self.pulls.clone() else { return std::future::pending().await };
        let origin = self.source.origin.clone();
        blocking(move || origin.remove_temporary_repositories()).await?;
        let shared = Arc::new(FollowerContext {
            context: context.clone(),
            source: self.source.clone(),
            progress_tracker: self.progress_tracker.clone(),
            scope: self.scope.clone(),
            history: History::new(&self.database, &first.name),
            project: first.name.clone(),
            branch: first.snapshot.followed_branch()?.to_owned(),
            plans: Semaphore::new(MAX_CONCURRENT_PLANS),
            previews,
            pulls,
        });
        tokio::select! {
            () = shared.pulls.poll(&shared.branch) => {}
            () = follow_all(&shared) => {}
        }
        Err(Problem::new("the pull requests are no longer followed").hint("if this repeats, restart the server"))
    }
}

async fn follow_all(shared: &Arc<FollowerContext>) {
    let mut listing = shared.pulls.watch();
    let mut followers = JoinSet::new();
    let mut followed = HashSet::new();
    let mut has_read_history = false;
    while listing.changed().await.is_ok() {
        let mut numbers: Vec<u64> =
            listing.borrow_and_update().iter().flat_map(|pulls| pulls.keys().copied()).collect();
        // Pull requests that were followed before a restart may have closed while the server was down. If the database
        // is unreachable, the open ones are still served.
        if !has_read_history {
            match shared.history.followed_pulls().await {
                Ok(earlier) => {
                    numbers.extend(earlier);
                    has_read_history = true;
                }
                Err(problem) => tracing::warn!("{problem}"),
            }
            numbers.extend(shared.previews.numbers());
        }
        while let Some(ended) = followers.try_join_next() {
            if let Ok(number) = ended {
                followed.remove(&number);
            }
        }
        for number in numbers {
            if followed.insert(number) {
                followers.spawn(Follower::new(shared.clone(), number).run());
            }
        }
    }
}
