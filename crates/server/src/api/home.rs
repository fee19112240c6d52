//! The connection to Towpath's own cluster that authentication uses. It depends on no project and on no Lease.

use std::time::Duration;

use tokio::sync::OnceCell;

use towpath_core::problem::{Problem, Result};
use towpath_kube::{Cluster, HomeOptions};

/// A request waits for these calls, so they give up early.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Home {
    options: HomeOptions,
    cluster: OnceCell<Cluster>,
}

impl Home {
    pub fn new(options: HomeOptions) -> Self {
        Self { options, cluster: OnceCell::new() }
    }

    /// Connects if that is still to be done, and then runs `work`, all within a deadline.
    pub async fn with<'a, T, F>(&'a self, work: impl FnOnce(&'a Cluster) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let both = async {
            let cluster = self.cluster.get_or_try_init(|| Cluster::home_without_discovery(&self.options)).await?;
            work(cluster).await
        };
        let silent = || Problem::new("Towpath's own cluster does not answer").hint("try again").transient();
        tokio::time::timeout(TIMEOUT, both).await.map_err(|_| silent())?
    }
}
