//! Keeps a connection to each cluster that a stage is on. Each has its own task, so none can delay another.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::Context;
use super::queue::Queue;
use super::unit::UnitId;
use towpath_config::ClusterRef;
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Reason, Result};
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_kube::{Access, Cluster, Discovery, Resource, read_kubeconfig};
use towpath_plan::ClusterCache;

/// How often a kubeconfig is read again, and the cluster asked for its kinds.
const PROBE_INTERVAL: Duration = Duration::from_secs(15);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

/// The scheduler's connection to one cluster, and its bookkeeping for the units on that cluster.
pub struct Target {
    /// This is `None` until the first attempt to connect has ended.
    pub live: Option<Result<Arc<ClusterCache>>>,
    /// The kinds that the cluster served when its units were declared.
    pub discovery: Arc<Discovery>,
    /// The units whose declarations are out of date.
    pub undeclared: HashSet<UnitId>,
    /// The number of reconciles that are running on this cluster.
    pub busy: usize,
    /// The units that wait only for `busy` to drop.
    pub queue: Queue,
    /// The units that are not fully synced, so that their next reconcile depends on their `ServiceContext`.
    pub unfinished: BTreeSet<UnitId>,
    /// How many reconciles have ended since the contexts of the unfinished units were last checked for changes.
    pub reconciles_since_check: usize,
    probe_now: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Target {
    pub fn open(
        context: Context,
        cluster: ClusterRef,
        report: impl Fn(Result<Arc<Cluster>>) + Send + Sync + 'static,
    ) -> Self {
        let probe_now = Arc::new(Notify::new());
        let task = AbortOnDropHandle::new(tokio::spawn(keep_connected(context, cluster, probe_now.clone(), report)));
        Self {
            live: None,
            discovery: Arc::default(),
            undeclared: HashSet::new(),
            busy: 0,
            queue: Queue::default(),
            unfinished: BTreeSet::new(),
            reconciles_since_check: 0,
            probe_now,
            _task: task,
        }
    }

    /// Starts over with the connection of a target that has just been opened.
    pub fn reconnect(&mut self, fresh: Self) {
        self.live = None;
        self.probe_now = fresh.probe_now;
        self._task = fresh._task;
    }

    pub fn drop_unit(&mut self, id: &UnitId) {
        self.undeclared.remove(id);
        self.queue.remove(id);
        self.unfinished.remove(id);
    }

    pub fn reached(&self) -> Option<&Arc<ClusterCache>> {
        self.live.as_ref()?.as_ref().ok()
    }

    pub fn probe(&self) {
        self.probe_now.notify_one();
    }
}

pub fn is_unclaimed(problem: &Problem) -> bool {
    problem.reason == Some(Reason::Unclaimed)
}

pub async fn connect(home: &Arc<Cluster>, cluster: &ClusterRef, allow_exec_plugins: bool) -> Result<Arc<Cluster>> {
    let Some(secret) = cluster.secret() else { return home.reach(None, allow_exec_plugins).await };
    if cluster.is_claimed() && home.objects(Resource::secrets()).get(SYSTEM_NAMESPACE, secret).await?.is_none() {
        let problem = Problem::new("waiting for its stage to claim a cluster").hint("`towpath status` says why");
        return Err(problem.because(Reason::Unclaimed).transient());
    }
    home.reach(Some(secret), allow_exec_plugins).await.map_err(|problem| problem.about(cluster))
}

async fn keep_connected(
    context: Context,
    name: ClusterRef,
    probe_now: Arc<Notify>,
    report: impl Fn(Result<Arc<Cluster>>),
) {
    let mut backoff = Backoff::new(Duration::from_secs(1), PROBE_INTERVAL);
    loop {
        let connected = connect(&context.home, &name, context.allow_exec_plugins).await;
        report(connected.clone());
        let Ok(cluster) = connected else {
            tokio::time::sleep(backoff.next_delay()).await;
            continue;
        };
        backoff.reset();
        loop {
            // However many requests fail, they cause one probe a second.
            tokio::time::sleep(Duration::from_secs(1)).await;
            let _ = tokio::time::timeout(PROBE_INTERVAL, probe_now.notified()).await;
            let answers = matches!(tokio::time::timeout(PROBE_TIMEOUT, cluster.discover()).await, Ok(Ok(_)));
            // If Towpath's own cluster is away, the Lease lapses and ends the run.
            if let Some(secret) = name.secret() {
                let is_rotated = match read_kubeconfig(&context.home, secret).await {
                    Ok(text) => cluster.access != Access::Kubeconfig(text),
                    Err(problem) => !problem.is_transient,
                };
                if is_rotated || !answers {
                    break;
                }
            }
            report(Ok(cluster.clone()));
        }
    }
}
