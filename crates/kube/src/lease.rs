//! The Lease that leaves each project one writer, and the one that leaves a cluster one set of controllers.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::conduct::Tenure;
use super::{Cluster, Resource};
use towpath_core::object::{Object, ObjectId};
use towpath_core::problem::{Problem, Result};
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_io::process;
use towpath_io::threads::blocking;

const DURATION: Duration = Duration::from_secs(15);
/// A holder that cannot renew stops this long after its last renewal, well before anyone else may start.
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// Clocks differ, so a Lease counts as lapsed by its timestamp only with this much to spare.
const CLOCK_SKEW: Duration = Duration::from_secs(30);
const RACES_TO_LOSE: usize = 5;
const PROCESS: &str = "towpath.dev/process";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    /// Named after its data folder, so that it takes its own Lease back after a restart.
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
    /// `is_alive` once the holder has been seen to renew.
    HeldBy {
        holder: Holder,
        is_alive: bool,
    },
}

pub struct Lease {
    home: Cluster,
    id: ObjectId,
    me: Holder,
    /// As last read, and since when it has been so.
    observed: Option<(Value, Instant)>,
    renewed: Instant,
    was_tried: bool,
    pub(super) tenure: Tenure,
}

impl Lease {
    pub fn new(home: &Cluster, project: &str, me: Holder) -> Self {
        Self::named(home, &format!("project.{project}"), me)
    }

    pub fn of_controllers(home: &Cluster, me: Holder) -> Self {
        Self::named(home, "controllers", me)
    }

    fn named(home: &Cluster, name: &str, me: Holder) -> Self {
        let id = Self::resource().id(SYSTEM_NAMESPACE, name);
        Self {
            home: home.with_own_queue(),
            id,
            me,
            observed: None,
            renewed: Instant::now(),
            was_tried: false,
            tenure: Tenure::default(),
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

    /// Whether a server has renewed the project's Lease lately.
    pub async fn is_served(home: &Cluster, project: &str) -> Result<bool> {
        Self::new(home, project, Holder::Command(String::new())).is_held_by_a_server().await
    }

    pub async fn is_held_by_a_server(&self) -> Result<bool> {
        let Some(lease) = self.read().await? else { return Ok(false) };
        Ok(matches!(live_holder(&lease, DURATION).await?, Some(Holder::Server(_))))
    }

    pub async fn try_take(&mut self) -> Result<Attempt> {
        self.was_tried = true;
        for _ in 0..RACES_TO_LOSE {
            if let Some(attempt) = self.race().await? {
                return Ok(attempt);
            }
        }
        Err(Problem::new(format!("{} keeps changing", self.id)).hint("find out what writes to it").transient())
    }

    /// `None` if someone else wrote first, whose name the next reading tells.
    async fn race(&mut self) -> Result<Option<Attempt>> {
        let current = self.read().await?;
        if let Some(lease) = &current {
            let before = self.observed.take();
            let is_alive = before.as_ref().is_some_and(|(before, _)| before != lease);
            let since = before.filter(|_| !is_alive).map_or_else(Instant::now, |(_, since)| since);
            self.observed = Some((lease.clone(), since));
            let holder = live_holder(lease, if is_alive { Duration::MAX } else { DURATION + CLOCK_SKEW }).await?;
            if let Some(holder) = holder.filter(|holder| *holder != self.me && since.elapsed() < DURATION) {
                let runs_here = local_process(lease.annotation(PROCESS)).await? == Some(true);
                return Ok(Some(Attempt::HeldBy { holder, is_alive: is_alive || runs_here }));
            }
        }
        Ok(self.write(current.as_ref().map(Object::resource_version), true).await?.then_some(Attempt::Taken))
    }

    /// False if someone else wrote first.
    async fn write(&mut self, version: Option<&str>, is_held: bool) -> Result<bool> {
        let started = Instant::now();
        let process = blocking(process::this_process).await?;
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.id.name, "namespace": SYSTEM_NAMESPACE, "resourceVersion": version, "annotations": {PROCESS: process}},
            "spec": {
                "holderIdentity": is_held.then(|| self.me.to_string()),
                "leaseDurationSeconds": DURATION.as_secs(),
                "renewTime": Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true),
            },
        });
        let written = match version {
            Some(_) => self.home.replace(&Self::resource(), &lease, false).await,
            None => self.home.create(&Self::resource(), &lease, false).await,
        };
        match written {
            Ok(_) => {
                self.renewed = started;
                self.tenure.set(is_held.then_some(started + GIVE_UP_AFTER));
            }
            Err(error) if error.is(409) => return Ok(false),
            Err(error) => return Err(error.while_trying(format_args!("write {}", self.id))),
        }
        Ok(true)
    }

    /// False if it is no longer ours.
    async fn rewrite(&mut self, is_held: bool) -> Result<bool> {
        match self.read().await? {
            Some(lease) if lease.text("/spec/holderIdentity") == self.me.to_string() => {
                self.write(Some(lease.resource_version()), is_held).await
            }
            _ => Ok(false),
        }
    }

    /// Renews until that fails for too long. The caller must stop writing when this returns.
    pub async fn keep(&mut self) -> Problem {
        let mut next = self.renewed + RENEW_EVERY;
        let mut cause = Problem::new("it was not renewed in time")
            .hint("check that the cluster answers, and that this process is not paused or starved");
        loop {
            tokio::time::sleep_until(next).await;
            let deadline = self.renewed + GIVE_UP_AFTER;
            match tokio::time::timeout_at(deadline, self.rewrite(true)).await {
                Ok(Ok(true)) => next = self.renewed + RENEW_EVERY,
                Ok(Ok(false)) => {
                    return Problem::new(format!("another Towpath took {}", self.id)).hint("run one for each project");
                }
                Ok(Err(problem)) => (cause, next) = (problem, deadline.min(Instant::now() + Duration::from_secs(1))),
                Err(_) => {}
            }
            if Instant::now() >= self.renewed + GIVE_UP_AFTER {
                return cause.about(format!("lost {}", self.id));
            }
        }
    }

    /// A Lease that cannot be released lapses by itself.
    pub async fn release(mut self) {
        self.tenure.set(None);
        if self.was_tried {
            let _ = tokio::time::timeout(Duration::from_secs(3), self.rewrite(false)).await;
        }
    }
}

async fn live_holder(lease: &Value, lapses_after: Duration) -> Result<Option<Holder>> {
    let renewed = DateTime::parse_from_rfc3339(lease.text("/spec/renewTime")).ok();
    let age = renewed.and_then(|renewed| (Utc::now() - renewed.to_utc()).to_std().ok()).unwrap_or_default();
    let has_ended = local_process(lease.annotation(PROCESS)).await? == Some(false);
    Ok(Holder::parse(lease.text("/spec/holderIdentity")).filter(|_| age < lapses_after && !has_ended))
}

/// Whether the holder's process runs; `None` if it is on another machine.
async fn local_process(process: Option<&str>) -> Result<Option<bool>> {
    let process = process.unwrap_or("").to_owned();
    blocking(move || process::local(&process).map(process::is_running)).await
}
