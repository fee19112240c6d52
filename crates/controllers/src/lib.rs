//! The controllers of Towpath's custom resources. One process in a cluster runs them at a time.
//!
//! Each reconcile reads its object afresh, takes at most one step and returns, so a crash at any point loses nothing.
//!
//! Start with `state/mod.rs`, the controller of TerraformStates. `pool` serves ClusterClasses and ClusterClaims, and
//! `workflow` runs WorkflowRuns. `queue.rs` decides when states and pools are reconciled.

mod definitions;
mod deletion;
mod overview;
mod pool;
mod queue;
mod secrets;
mod spec_cache;
mod state;
pub mod workflow;

use std::convert::Infallible;
use std::time::Duration;

use futures::future::{join_all, select_all};
use futures::{FutureExt, StreamExt, stream};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use deletion::{delete_and_destroy, stands_for_infrastructure};
pub use overview::{Overview, PoolStatus, overview};
pub use pool::{CLAIM_ANNOTATION, CLASS_ANNOTATION, is_member, serves_declared_claim};
pub use state::{
    REQUESTS, as_restored, confirm, find_other_user, found_state_in_use, granted_location, shown_run, unlock,
    wanted_module,
};

use towpath_core::backoff::Backoff;
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_kube::{Attempt, Cluster, Holder, Lease, Query, Resource, Scope, WatchEvent, hash_key, install_all};
use towpath_terraform::{STATE_STORE_NAMESPACE, Settings, StateStore};

const MAX_CONCURRENT_RECONCILES: usize = 16;

/// An object's namespace and name.
type Name = (String, String);

fn name_of(object: &Value) -> Name {
    (object.namespace().to_owned(), object.name().to_owned())
}

/// Returns the project and the service that declare this object, if any does.
fn service_of(object: &Value) -> Option<(&str, ServiceId)> {
    Some((object.label(PROJECT_LABEL)?, ServiceId::new(object.label(STAGE_LABEL)?, object.label(SERVICE_LABEL)?)))
}

/// The result of reconciling one object.
#[derive(Clone, Copy, Default)]
struct Requeue {
    /// When to reconcile the object again if nothing changes.
    after: Option<Duration>,
    /// Whether the object is still making progress that needs no person. A one-off `sync` waits while it is.
    is_busy: bool,
    /// Whether the object waits only for another run to end.
    is_queued: bool,
}

/// The objects that a one-off `sync` reconciles while no server runs the controllers.
pub struct ControllerScope {
    pub project: String,
    pub scope: Scope,
    pub has_pools: bool,
}

struct Controllers {
    states: state::StateController,
    pools: pool::PoolController,
    home: Cluster,
    /// `None` stands for every object in the cluster.
    scope: Option<ControllerScope>,
}

impl Controllers {
    async fn new(home: &Cluster, settings: &Settings, scope: Option<ControllerScope>) -> Result<Self> {
        let (key, ()) = tokio::try_join!(hash_key(home), StateStore::install(home, STATE_STORE_NAMESPACE))?;
        let home = home.with_own_queue();
        let states = state::StateController::new(home.with_own_queue(), settings.clone(), key.clone());
        Ok(Self { states, pools: pool::PoolController::new(home.with_own_queue(), settings.clone(), key), home, scope })
    }

    fn has_pools(&self) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.has_pools)
    }

    fn is_responsible_for(&self, state: &Value) -> bool {
        let Some(scope) = &self.scope else { return true };
        let is_in_scope = service_of(state)
            .is_some_and(|(project, service)| project == scope.project && scope.scope.covers(&service));
        is_in_scope || (scope.has_pools && pool::is_member(state))
    }

    /// Reconciles everything once, and returns whether anything is busy. With `skips_backoff`, failures are retried now.
    async fn sweep(&self, skips_backoff: bool) -> Result<bool> {
        let mut is_busy = false;
        if self.has_pools() {
            let classes = self.home.objects(Resource::cluster_classes()).list(&Query::default()).await?;
            join_all(classes.iter().map(|class| self.pools.resolve(name_of(class)))).await;
            is_busy = self.pools.reconcile().await.map_or(true, |next| next.is_busy);
        }
        let states = self.home.objects(Resource::terraform_states()).list(&Query::default()).await?;
        let names: Vec<Name> = states.iter().filter(|state| self.is_responsible_for(state)).map(name_of).collect();
        let reconciles = stream::iter(names)
            .map(|name| self.states.reconcile(name, skips_backoff))
            .buffer_unordered(MAX_CONCURRENT_RECONCILES);
        let reconciles: Vec<Result<Requeue>> = reconciles.collect().await;
        let is_state_busy = |outcome: &Result<Requeue>| match outcome {
            Ok(requeue) => requeue.is_busy,
            Err(problem) => problem.is_transient,
        };
        Ok(is_busy || reconciles.iter().any(is_state_busy))
    }
}

/// Waits until this process holds the Lease.
async fn take(lease: &mut Lease) -> Result<()> {
    while let Attempt::HeldBy { .. } = lease.try_take().await? {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Waits until the cluster has an object to control. Until then, a server takes no Lease and creates no state store.
async fn await_work(home: &Cluster) {
    let kinds = [Resource::terraform_states(), Resource::cluster_classes(), Resource::cluster_claims()];
    let mut kinds = Vec::from(kinds.map(|kind| (kind, Query::default())));
    kinds.push((Resource::workflow_runs(), workflow::ControllerScope::Loose.query()));
    let found = Notify::new();
    let note = |seen| {
        if let WatchEvent::Present(_) = seen {
            found.notify_one();
        }
    };
    let watches = select_all(kinds.iter().map(|(kind, query)| home.follow(kind, query, None, note).boxed()));
    tokio::select! { _ = watches => {}, () = found.notified() => {} }
}

/// Runs the controllers until `stop` is cancelled, and restarts them after any failure.
pub async fn serve(settings: Settings, workflows: workflow::Settings, identity: String, stop: CancellationToken) {
    let mut lease = None;
    let run = async {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
        loop {
            let started = Instant::now();
            let ended: Result<Infallible> = async {
                let home = Cluster::home(&settings.home).await?;
                install_all(&home).await?;
                await_work(&home).await;
                let lease = lease.insert(Lease::of_controllers(&home, Holder::Server(identity.clone())));
                take(lease).await?;
                let home = home.under(lease, None);
                tracing::info!("running the controllers of Terraform states and pools");
                let control = async { Ok(Controllers::new(&home, &settings, None).await?.follow().await) };
                tokio::select! {
                    ended = control => ended,
                    never = workflow::follow(&home, &workflows, workflow::ControllerScope::Loose) => Ok(never),
                    lost = lease.keep() => Err(lost),
                }
            }
            .await;
            let Err(problem) = ended;
            if started.elapsed() > Duration::from_secs(30) {
                backoff.reset();
            }
            tracing::warn!("Terraform states and pools are not looked after: {problem}");
            tokio::time::sleep(backoff.next_delay()).await;
        }
    };
    stop.run_until_cancelled(run).await;
    if let Some(lease) = lease {
        lease.release().await;
    }
}

/// Runs the controllers beside `work` whenever nobody else does, and afterwards until nothing is busy or the
/// `deadline` has passed.
pub async fn beside<T>(
    home: &Cluster,
    settings: &Settings,
    lease: &mut Lease,
    scope: ControllerScope,
    deadline: Instant,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let controllers = Controllers::new(home, settings, Some(scope)).await?;
    let mut work = std::pin::pin!(work);
    let is_first = matches!(lease.try_take().await?, Attempt::Taken);
    if !is_first {
        tokio::select! { done = &mut work => return done, taken = take(lease) => taken? }
    }
    let control = async {
        // Failed states are retried first, so that `work` does not report an earlier failure as this sync's.
        controllers.sweep(is_first).await?;
        let done = tokio::select! { done = work => done?, never = controllers.follow() => match never {} };
        while controllers.sweep(false).await? {
            if Instant::now() > deadline {
                tracing::warn!("Terraform is still running; the next sync, or a server, takes up what comes of it");
                break;
            }
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        Ok(done)
    };
    tokio::select! { done = control => done, lost = lease.keep() => Err(lost) }
}
