//! Has each pull request followed, from when it is opened until its merge has reached every stage.

use std::collections::{BTreeSet, HashSet};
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

/// So that the cluster's own reconciling keeps most of the machine.
const PLANS_AT_ONCE: usize = 3;

pub struct Bot {
    pub source: Source,
    pub database: Database,
    pub standings: Arc<ProgressTracker>,
    pub scope: Scope,
    /// With none, it only removes the previews whose time runs out.
    pub pulls: Option<Arc<OpenPulls>>,
}

/// What all followers share.
pub struct Shared {
    pub context: Context,
    pub source: Source,
    pub standings: Arc<ProgressTracker>,
    pub scope: Scope,
    pub pulls: Arc<OpenPulls>,
    pub history: History,
    pub previews: Arc<Previews>,
    pub project: String,
    pub branch: String,
    pub plans: Semaphore,
}

impl Bot {
    /// Never returns. Dropping it stops all work, which is as safe as a crash.
    pub async fn run(&self, context: Context, first: Arc<Project>) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
        loop {
            let Err(problem) = self.serve(&context, &first).await;
            tracing::error!("pull requests wait: {problem}");
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn serve(&self, context: &Context, first: &Arc<Project>) -> Result<Infallible> {
        let previews = Arc::new(Previews::resume(context.clone(), self.standings.clone(), first.clone()).await?);
        let Some(pulls) = self.pulls.clone() else { return std::future::pending().await };
        let origin = self.source.origin.clone();
        blocking(move || origin.clear_aside()).await?;
        let shared = Arc::new(Shared {
            context: context.clone(),
            source: self.source.clone(),
            standings: self.standings.clone(),
            scope: self.scope.clone(),
            history: History::new(&self.database, &first.name),
            project: first.name.clone(),
            branch: first.snapshot.followed_branch()?.to_owned(),
            plans: Semaphore::new(PLANS_AT_ONCE),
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

async fn follow_all(shared: &Arc<Shared>) {
    let (mut listing, mut followers, mut followed) = (shared.pulls.watch(), JoinSet::new(), HashSet::new());
    // These may have closed while the server was down. Without the database, the others are still served.
    let mut from_before: Option<BTreeSet<u64>> = None;
    while listing.changed().await.is_ok() {
        let mut numbers: Vec<u64> =
            listing.borrow_and_update().iter().flat_map(|pulls| pulls.keys().copied()).collect();
        if from_before.is_none() {
            from_before = shared.history.followed_pulls().await.inspect_err(|problem| tracing::warn!("{problem}")).ok();
            numbers.extend(from_before.iter().flatten().copied().chain(shared.previews.numbers()));
        }
        while let Some(ended) = followers.try_join_next() {
            ended.iter().for_each(|number| _ = followed.remove(number));
        }
        for number in numbers.into_iter().filter(|number| followed.insert(*number)) {
            followers.spawn(Follower::new(shared.clone(), number).run());
        }
    }
}
