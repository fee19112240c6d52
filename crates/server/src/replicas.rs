//! Spreads projects over replicas. Each replica announces itself with a Lease, and all compute the same assignment.
//!
//! The assignment is only advice. A project's own Lease alone decides which replica may write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::api::Hub;
use crate::api::hub::HostedProject;
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_engine::Readiness;
use towpath_kube::{Cluster, HomeOptions, Lease, Query};

const LABEL: &str = "towpath.dev/replica";
const URL: &str = "towpath.dev/peer-url";
/// This annotation lists the projects that the replica holds or stands by for.
const PROJECTS: &str = "towpath.dev/projects";
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const LEASE_DURATION: Duration = Duration::from_secs(8);
const LEASE_RETENTION: Duration = Duration::from_secs(3600);

/// The projects that each replica is able to hold, by the replica's identity.
type ProjectsByReplica = BTreeMap<String, BTreeSet<String>>;

pub struct Replica {
    pub identity: String,
    pub url: Url,
    pub hub: Arc<Hub>,
    pub assigned_elsewhere: watch::Sender<BTreeSet<String>>,
}

/// Each project goes to the replica that ranks highest for it and has less than its share, so a change moves few.
fn assign(projects_by_replica: &ProjectsByReplica) -> BTreeMap<&String, &String> {
    let projects: BTreeSet<&String> = projects_by_replica.values().flatten().collect();
    let share =
        projects.len().div_ceil(projects_by_replica.values().filter(|offered| !offered.is_empty()).count().max(1));
    let mut loads = BTreeMap::<&String, usize>::new();
    let mut assigned = BTreeMap::new();
    for project in projects {
        let candidates =
            projects_by_replica.iter().filter(|(_, offered)| offered.contains(project)).map(|(replica, _)| replica);
        let rank = |replica: &&String| {
            let has_room = loads.get(*replica).is_none_or(|load| *load < share);
            let affinity = Hasher::default().part(project).part(replica).finish().short(16);
            (has_room, affinity)
        };
        if let Some(replica) = candidates.max_by_key(rank) {
            *loads.entry(replica).or_default() += 1;
            assigned.insert(project, replica);
        }
    }
    assigned
}

impl Replica {
    /// Renews this replica's Lease until `stop` is cancelled, and then deletes the Lease.
    pub async fn run(self, options: &HomeOptions, stop: &CancellationToken) {
        let mut home = None;
        let keep = async {
            loop {
                if let Err(problem) = self.renew(options, &mut home).await {
                    tracing::debug!("{problem}");
                    self.assigned_elsewhere.send_replace(BTreeSet::new());
                }
                tokio::time::sleep(RENEW_INTERVAL).await;
            }
        };
        stop.run_until_cancelled::<_>(keep).await;
        if let Some(home) = home {
            let leases = home.objects(Lease::resource());
            let name = self.lease_name();
            let _ = tokio::time::timeout(Duration::from_secs(3), leases.delete_named(SYSTEM_NAMESPACE, &name)).await;
        }
    }

    fn lease_name(&self) -> String {
        format!("replica.{}", self.identity)
    }

    async fn renew(&self, options: &HomeOptions, home: &mut Option<Arc<Cluster>>) -> Result<()> {
        let home = match home {
            Some(home) => home,
            None => home.insert(Cluster::home(options).await?),
        };
        let is_able = |hosted: &&HostedProject| !matches!(*hosted.readiness.borrow(), Readiness::Unready(_));
        let offered: Vec<String> =
            self.hub.projects.borrow().iter().filter(is_able).filter_map(HostedProject::name).collect();
        let annotations = json!({URL: self.url.as_str(), PROJECTS: offered.join(",")});
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.lease_name(), "namespace": SYSTEM_NAMESPACE, "labels": {LABEL: self.identity}, "annotations": annotations},
            "spec": {"holderIdentity": self.identity, "renewTime": Utc::now().to_rfc3339_opts(SecondsFormat::Micros, true)},
        });
        home.apply(&Lease::resource(), &lease, false)
            .await
            .map_err(|error| error.while_trying("tell the other replicas of this one"))?;
        let leases = home.objects(Lease::resource());
        let mut projects_by_replica = ProjectsByReplica::new();
        let mut peers = BTreeMap::new();
        for lease in leases.list(&Query::within(SYSTEM_NAMESPACE).labelled(LABEL)).await? {
            let identity = lease.text("/spec/holderIdentity");
            let renewed = lease.text("/spec/renewTime").parse::<DateTime<Utc>>().unwrap_or_default();
            if Utc::now() > renewed + LEASE_RETENTION {
                leases.delete(&lease).await?;
            } else if Utc::now() < renewed + LEASE_DURATION {
                projects_by_replica.insert(
                    identity.to_owned(),
                    lease.annotation(PROJECTS).unwrap_or("").split_terminator(',').map(str::to_owned).collect(),
                );
                if let Some(url) = lease.annotation(URL).and_then(|url| url.parse().ok()) {
                    peers.insert(identity.to_owned(), url);
                }
            }
        }
        // A replica that shares no project with this one belongs to another installation on this cluster.
        projects_by_replica.retain(|_, theirs| offered.iter().any(|project| theirs.contains(project)));
        let elsewhere = assign(&projects_by_replica)
            .into_iter()
            .filter(|(project, replica)| **replica != self.identity && offered.contains(project));
        self.assigned_elsewhere.send_replace(elsewhere.map(|(project, _)| project.clone()).collect());
        self.hub.peers.send_replace(peers);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_replica_gets_more_than_its_share_or_a_project_that_it_does_not_offer() {
        let all: BTreeSet<String> = (0..10).map(|number| format!("p{number}")).collect();
        let mut projects_by_replica: ProjectsByReplica =
            ["a", "b", "c"].map(|name| (name.to_owned(), all.clone())).into();
        let assigned = assign(&projects_by_replica);
        assert_eq!(assigned.len(), 10);
        for replica in projects_by_replica.keys() {
            let load = assigned.values().filter(|holder| **holder == replica).count();
            assert!((2..=4).contains(&load));
        }
        projects_by_replica.get_mut("b").unwrap().insert("rare".to_owned());
        assert_eq!(assign(&projects_by_replica)[&"rare".to_owned()], "b");
    }
}
