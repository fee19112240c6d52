//! Replicas find each other by a Lease each, and agree on which should have which project.
//!
//! That is only advice: a project's own Lease alone says who may write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::api::Hub;
use crate::api::hub::Hosted;
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_crds::SYSTEM_NAMESPACE;
use towpath_engine::Readiness;
use towpath_kube::{Cluster, HomeOptions, Lease, Query};

const LABEL: &str = "towpath.dev/replica";
const URL: &str = "towpath.dev/peer-url";
/// The projects that it holds or stands by for.
const PROJECTS: &str = "towpath.dev/projects";
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LAPSES_AFTER: Duration = Duration::from_secs(8);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

type Offers = BTreeMap<String, BTreeSet<String>>;

pub struct Replica {
    pub identity: String,
    pub url: Url,
    pub hub: Arc<Hub>,
    pub others_turns: watch::Sender<BTreeSet<String>>,
}

/// Each project goes to the replica that ranks highest for it and has less than its share, so a change moves few.
fn assign(offers: &Offers) -> BTreeMap<&String, &String> {
    let projects: BTreeSet<&String> = offers.values().flatten().collect();
    let share = projects.len().div_ceil(offers.values().filter(|offered| !offered.is_empty()).count().max(1));
    let (mut loads, mut assigned) = (BTreeMap::<&String, usize>::new(), BTreeMap::new());
    for project in projects {
        let able = offers.iter().filter(|(_, offered)| offered.contains(project)).map(|(replica, _)| replica);
        let rank = |replica: &&String| {
            (
                loads.get(*replica).is_none_or(|load| *load < share),
                Hasher::default().part(project).part(replica).finish().short(16),
            )
        };
        if let Some(replica) = able.max_by_key(rank) {
            *loads.entry(replica).or_default() += 1;
            assigned.insert(project, replica);
        }
    }
    assigned
}

impl Replica {
    /// Returns when `stop` is cancelled.
    pub async fn run(self, options: &HomeOptions, stop: &CancellationToken) {
        let mut home = None;
        let keep = async {
            loop {
                if let Err(problem) = self.renew(options, &mut home).await {
                    tracing::debug!("{problem}");
                    self.others_turns.send_replace(BTreeSet::new());
                }
                tokio::time::sleep(RENEW_EVERY).await;
            }
        };
        stop.run_until_cancelled::<_>(keep).await;
        if let Some(home) = home {
            let (leases, name) = (home.objects(Lease::resource()), self.lease_name());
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
        let is_able = |hosted: &&Hosted| !matches!(*hosted.readiness.borrow(), Readiness::Unready(_));
        let offered: Vec<String> = self.hub.projects.borrow().iter().filter(is_able).filter_map(Hosted::name).collect();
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
        let (leases, mut offers, mut peers) = (home.objects(Lease::resource()), Offers::new(), BTreeMap::new());
        for lease in leases.list(&Query::within(SYSTEM_NAMESPACE).labelled(LABEL)).await? {
            let (identity, renewed) = (
                lease.text("/spec/holderIdentity"),
                lease.text("/spec/renewTime").parse::<DateTime<Utc>>().unwrap_or_default(),
            );
            if Utc::now() > renewed + FORGOTTEN_AFTER {
                leases.delete(&lease).await?;
            } else if Utc::now() < renewed + LAPSES_AFTER {
                offers.insert(
                    identity.to_owned(),
                    lease.annotation(PROJECTS).unwrap_or("").split_terminator(',').map(str::to_owned).collect(),
                );
                peers.extend(lease.annotation(URL).and_then(|url| Some((identity.to_owned(), url.parse().ok()?))));
            }
        }
        // Another installation on this cluster has other projects.
        offers.retain(|_, theirs| offered.iter().any(|project| theirs.contains(project)));
        let elsewhere = assign(&offers)
            .into_iter()
            .filter(|(project, replica)| **replica != self.identity && offered.contains(project));
        self.others_turns.send_replace(elsewhere.map(|(project, _)| project.clone()).collect());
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
        let mut offers: Offers = ["a", "b", "c"].map(|name| (name.to_owned(), all.clone())).into();
        let assigned = assign(&offers);
        assert!(
            assigned.len() == 10
                && offers
                    .keys()
                    .all(|replica| (2..=4).contains(&assigned.values().filter(|own| **own == replica).count()))
        );
        offers.get_mut("b").unwrap().insert("rare".to_owned());
        assert_eq!(assign(&offers)[&"rare".to_owned()], "b");
    }
}
