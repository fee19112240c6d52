//! The controllers of Towpath's custom resources. One process in a cluster runs them at a time.
//!
//! Each look at an object reads it afresh, takes at most one step and returns, so a crash at any point loses nothing.
//!
//! Start with `state/mod.rs`.

mod definitions;
mod deletion;
mod overview;
mod pool;
mod queue;
mod readings;
mod secrets;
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
    REQUESTS, as_restored, confirm, find_other_user, found_state_in_use, granted_location, shown_run, state_in_use,
    unlock, wanted_module,
};

use towpath_core::backoff::Backoff;
use towpath_core::object::{Object, PROJECT_LABEL, SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_kube::{Attempt, Cluster, Holder, Lease, Query, Resource, Scope, WatchEvent, hash_key, install_all};
use towpath_terraform::{STATE_STORE_NAMESPACE, Settings, StateStore};

const LOOKS_AT_ONCE: usize = 16;

/// Namespace and name.
type Name = (String, String);

fn name_of(object: &Value) -> Name {
    (object.namespace().to_owned(), object.name().to_owned())
}

/// The project and the service that declare it, if any does.
fn service_of(object: &Value) -> Option<(&str, ServiceId)> {
    Some((object.label(PROJECT_LABEL)?, ServiceId::new(object.label(STAGE_LABEL)?, object.label(SERVICE_LABEL)?)))
}

/// What a look at an object leaves to do.
#[derive(Clone, Copy, Default)]
struct Next {
    /// When to look again if nothing changes.
    after: Option<Duration>,
    /// Whether it is on its way somewhere that needs nobody's help.
    is_busy: bool,
    /// Whether it waits only for another run to end.
    is_queued: bool,
}

/// What a one-off `sync` looks after while no server does.
pub struct ControllerScope {
    pub project: String,
    pub scope: Scope,
    pub has_pools: bool,
}

struct Controllers {
    states: state::States,
    pools: pool::Pools,
    home: Cluster,
    /// `None` for all that the cluster has.
    share: Option<ControllerScope>,
}

impl Controllers {
    async fn new(home: &Cluster, settings: &Settings, share: Option<ControllerScope>) -> Result<Self> {
        let (key, ()) = tokio::try_join!(hash_key(home), StateStore::install(home, STATE_STORE_NAMESPACE))?;
        let home = home.with_own_queue();
        let states = state::States::new(home.with_own_queue(), settings.clone(), key.clone());
        Ok(Self { states, pools: pool::Pools::new(home.with_own_queue(), settings.clone(), key), home, share })
    }

    fn has_pools(&self) -> bool {
        self.share.as_ref().is_none_or(|share| share.has_pools)
    }

    fn looks_after(&self, state: &Value) -> bool {
        self.share.as_ref().is_none_or(|share| {
            service_of(state).is_some_and(|(project, service)| project == share.project && share.scope.covers(&service))
                || (share.has_pools && pool::is_member(state))
        })
    }

    /// Looks at everything once, and tells whether anything is busy. If `is_impatient`, failures are tried again now.
    async fn sweep(&self, is_impatient: bool) -> Result<bool> {
        let mut is_busy = false;
        if self.has_pools() {
            let classes = self.home.objects(Resource::cluster_classes()).list(&Query::default()).await?;
            join_all(classes.iter().map(|class| self.pools.resolve(name_of(class)))).await;
            is_busy = self.pools.look().await.map_or(true, |next| next.is_busy);
        }
        let states = self.home.objects(Resource::terraform_states()).list(&Query::default()).await?;
        let names: Vec<Name> = states.iter().filter(|state| self.looks_after(state)).map(name_of).collect();
        let looks =
            stream::iter(names).map(|name| self.states.look(name, is_impatient)).buffer_unordered(LOOKS_AT_ONCE);
        let looks: Vec<Result<Next>> = looks.collect().await;
        Ok(is_busy
            || looks.iter().any(|look| look.as_ref().map_or_else(|problem| problem.is_transient, |next| next.is_busy)))
    }
}

async fn take(lease: &mut Lease) -> Result<()> {
    while let Attempt::HeldBy { .. } = lease.try_take().await? {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

/// Until there is something to control, a server holds no Lease for it and makes no state store.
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

/// Returns when `stop` is cancelled. Whatever goes wrong, it starts again.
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

/// Runs the controllers beside `work` whenever nobody else does, and after it until they rest or the `deadline` comes.
pub async fn beside<T>(
    home: &Cluster,
    settings: &Settings,
    lease: &mut Lease,
    share: ControllerScope,
    deadline: Instant,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let controllers = Controllers::new(home, settings, Some(share)).await?;
    let mut work = std::pin::pin!(work);
    let is_first = matches!(lease.try_take().await?, Attempt::Taken);
    if !is_first {
        tokio::select! { done = &mut work => return done, taken = take(lease) => taken? }
    }
    let control = async {
        // So that the work does not take an earlier failure for this sync's.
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
