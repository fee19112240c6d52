//! Leader election. One Lease gives each project a single writer, and another gives a cluster a single set of
//! controllers.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::write_guard::LeaseDeadline;
use super::{Cluster, Resource};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_io::process;
use towpath_io::threads::blocking;

const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A holder that cannot renew stops this long after its last renewal, well before anyone else may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
/// Clocks differ, so a Lease counts as lapsed by its timestamp only with this much to spare.
const CLOCK_SKEW: Duration = Duration::from_secs(30);
const MAX_CONFLICTS: usize = 5;
const PROCESS_ANNOTATION: &str = "towpath.dev/process";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A server is named after its data folder, so that it takes its own Lease back after a restart.
    Server(String),
    Command(String),
}

impl Holder {
    fn parse(identity: &str) -> Option<Self> {
        match identity.split_once('/') {
            Some(("serve", name)) => Some(Self::Server(name.to_owned())),
            Some((_, name)) => Some(Self::Command(name.to_owned())),
            None => None,
        }
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Server(name) => write!(f, "serve/{name}"),
            Self::Command(name) => write!(f, "sync/{name}"),
        }
    }
}

pub enum Attempt {
    Taken,
    /// Someone else holds the Lease. `is_alive` is true once that holder has been seen to renew it, or to run on this
    /// machine.
    HeldBy {
        holder: Holder,
        is_alive: bool,
    },
}

pub struct Lease {
    home: Cluster,
    id: ObjectId,
    identity: Holder,
    /// This is the Lease as it was last read, and the time since which it has been unchanged.
    observed: Option<(Value, Instant)>,
    renewed_at: Instant,
    was_tried: bool,
    pub(super) lease_deadline: LeaseDeadline,
}

impl Lease {
    pub fn new(home: &Cluster, project: &str, identity: Holder) -> Self {
        Self::named(home, &format!("project.{project}"), identity)
    }

    pub fn of_controllers(home: &Cluster, identity: Holder) -> Self {
        Self::named(home, "controllers", identity)
    }

    fn named(home: &Cluster, name: &str, identity: Holder) -> Self {
        let id = Self::resource().id(SYSTEM_NAMESPACE, name);
        Self {
            home: home.with_own_queue(),
            id,
            identity,
            observed: None,
            renewed_at: Instant::now(),
            was_tried: false,
            lease_deadline: LeaseDeadline::default(),
        }
    }

    pub fn resource() -> Resource {
        Resource::known("coordination.k8s.io/v1", "Lease", "leases", true)
    }

    async fn read(&self) -> Result<Option<Value>> {
        self.home
            .get(&Self::resource(), &self.id)
            .await
            .map_err(|error| error.while_trying(format_args!("read {}", self.id)))
    }

    /// Returns whether a server has renewed the project's Lease recently.
    pub async fn is_served(home: &Cluster, project: &str) -> Result<bool> {
        Self::new(home, project, Holder::Command(String::new())).is_held_by_a_server().await
    }

    pub async fn is_held_by_a_server(&self) -> Result<bool> {
        let Some(lease) = self.read().await? else { return Ok(false) };
        Ok(matches!(live_holder(&lease, LEASE_DURATION).await?, Some(Holder::Server(_))))
    }

    pub async fn try_take(&mut self) -> Result<Attempt> {
        self.was_tried = true;
        for _ in 0..MAX_CONFLICTS {
            if let Some(attempt) = self.try_take_once().await? {
                return Ok(attempt);
            }
        }
        Err(Problem::new(format!("{} keeps changing", self.id)).hint("find out what writes to it").transient())
    }

    /// Makes one attempt to take the Lease. It returns `None` if someone else wrote first, and the next read then says
    /// who.
    async fn try_take_once(&mut self) -> Result<Option<Attempt>> {
        let current = self.read().await?;
        if let Some(lease) = &current {
            let before = self.observed.take();
            let is_alive = before.as_ref().is_some_and(|(before, _)| before != lease);
            let since = match before {
                Some((_, since)) if !is_alive => since,
                _ => Instant::now(),
            };
            self.observed = Some((lease.clone(), since));
            let holder = live_holder(lease, if is_alive { Duration::MAX } else { LEASE_DURATION + CLOCK_SKEW }).await?;
            if let Some(holder) = holder.filter(|holder| *holder != self.identity && since.elapsed() < LEASE_DURATION) {
                let runs_here = is_running_locally(lease.annotation(PROCESS_ANNOTATION)).await? == Some(true);
                return Ok(Some(Attempt::HeldBy { holder, is_alive: is_alive || runs_here }));
            }
        }
        Ok(self.write(current.as_ref().map(Object::resource_version), true).await?.then_some(Attempt::Taken))
    }

    /// Writes the Lease as held or as released. It returns false if someone else wrote first.
    async fn write(&mut self, version: Option<&str>, is_held: bool) -> Result<bool> {
        let started = Instant::now();
        let process = blocking(process::this_process).await?;
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.id.name, "namespace": SYSTEM_NAMESPACE, "resourceVersion": version, "annotations": {PROCESS_ANNOTATION: process}},
            "spec": {
                "holderIdentity": is_held.then(|| self.identity.to_string()),
                "leaseDurationSeconds": LEASE_DURATION.as_secs(),
                "renewTime": Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true),
            },
        });
        let written = match version {
            Some(_) => self.home.replace(&Self::resource(), &lease, false).await,
            None => self.home.create(&Self::resource(), &lease, false).await,
        };
        match written {
            Ok(_) => {
                self.renewed_at = started;
                self.lease_deadline.set(is_held.then_some(started + RENEW_DEADLINE));
            }
            Err(error) if error.is(409) => return Ok(false),
            Err(error) => return Err(error.while_trying(format_args!("write {}", self.id))),
        }
        Ok(true)
    }

    /// Renews or releases the Lease. It returns false if the Lease is no longer ours.
    async fn update_if_ours(&mut self, is_held: bool) -> Result<bool> {
        match self.read().await? {
            Some(lease) if lease.text("/spec/holderIdentity") == self.identity.to_string() => {
                self.write(Some(lease.resource_version()), is_held).await
            }
            _ => Ok(false),
        }
    }

    /// Renews until that fails for too long. The caller must stop writing when this returns.
    pub async fn keep(&mut self) -> Problem {
        let mut next = self.renewed_at + RENEW_INTERVAL;
        let mut cause = Problem::new("it was not renewed in time")
            .hint("check that the cluster answers, and that this process is not paused or starved");
        loop {
            tokio::time::sleep_until(next).await;
            let deadline = self.renewed_at + RENEW_DEADLINE;
            match tokio::time::timeout_at(deadline, self.update_if_ours(true)).await {
                Ok(Ok(true)) => next = self.renewed_at + RENEW_INTERVAL,
                Ok(Ok(false)) => {
                    return Problem::new(format!("another Towpath took {}", self.id)).hint("run one for each project");
                }
                Ok(Err(problem)) => {
                    cause = problem;
                    next = deadline.min(Instant::now() + Duration::from_secs(1));
                }
                Err(_) => {}
            }
            if Instant::now() >= self.renewed_at + RENEW_DEADLINE {
                return cause.about(format!("lost {}", self.id));
            }
        }
    }

    /// Releases the Lease. A failure is ignored, because the Lease then lapses by itself.
    pub async fn release(mut self) {
        self.lease_deadline.set(None);
        if self.was_tried {
            let _ = tokio::time::timeout(Duration::from_secs(3), self.update_if_ours(false)).await;
        }
    }
}

/// Returns the Lease's holder, unless the Lease has lapsed or the holder's process is known to have ended.
async fn live_holder(lease: &Value, lapses_after: Duration) -> Result<Option<Holder>> {
    let renewed_at = DateTime::parse_from_rfc3339(lease.text("/spec/renewTime")).ok();
    let age = renewed_at.and_then(|renewed_at| (Utc::now() - renewed_at.to_utc()).to_std().ok()).unwrap_or_default();
    let has_ended = is_running_locally(lease.annotation(PROCESS_ANNOTATION)).await? == Some(false);
    if age >= lapses_after || has_ended {
        return Ok(None);
    }
    Ok(Holder::parse(lease.text("/spec/holderIdentity")))
}

/// Returns whether the holder's process runs, or `None` if it is on another machine.
async fn is_running_locally(process: Option<&str>) -> Result<Option<bool>> {
    let process = process.unwrap_or("").to_owned();
    blocking(move || process::local(&process).map(process::is_running)).await
}
