//! Lists a project's objects on Towpath's own cluster while its records are still being read.
//!
//! Only the records tell which kinds there are, and a large project's take as long to read as its objects. A few of
//! them already name most kinds.

use std::sync::Arc;

use towpath_config::Project;
use towpath_core::digest::HashKey;
use towpath_kube::{Cluster, Query, Records, Scope};
use towpath_plan::{ClusterCache, Summarizer};

const SAMPLE: usize = 20;

/// Returns a cache that fills in the background. A request that fails here is repeated by the reconcile that needs it.
pub fn start(home: &Arc<Cluster>, project: &Project, key: &HashKey, scope: &Scope) -> Arc<ClusterCache> {
    let summarizer =
        Summarizer { project: project.name.clone(), key: key.clone(), rules: project.health_rules.clone() };
    let live = Arc::new(ClusterCache::new(home.clone(), summarizer));
    let query = Query { only_first: Some(SAMPLE), ..Records::query(Some(&project.name)) };
    let begun = live.clone();
    let scope = scope.clone();
    tokio::spawn(async move {
        let mut sample = Records(&begun.cluster).find(&query).await.unwrap_or_default();
        sample.retain(|record| record.spec.cluster.kubeconfig_secret.is_none() && scope.covers(&record.spec.id()));
        let lists = begun.list_ahead(sample.iter().flat_map(|record| &record.status.inventory));
        lists.join_all().await;
    });
    live
}
