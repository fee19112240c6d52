//! What a render depends on beside the repository's files.

use std::sync::Arc;

use super::{KnownOutputs, sops};
use towpath_config::{Inputs, Source};
use towpath_core::digest::HashKey;
use towpath_core::problem::Result;
use towpath_kube::{Access, Cluster, Discovery};

#[derive(Clone, Default)]
pub struct Environment {
    pub cluster: Option<(Arc<Discovery>, Access)>,
    pub is_upgrade: bool,
    /// Helm is not connected to the cluster, so `lookup` finds nothing.
    pub finds_nothing: bool,
    pub outputs: Arc<KnownOutputs>,
    /// The files are a stranger's, so nothing is decrypted, and a chart's schema is not read: it can refer to any URL
    /// or file.
    pub is_untrusted: bool,
    /// For the hashes of secrets that end up in objects.
    pub key: Option<HashKey>,
    /// A file that no key opens is a warning, and gives stand-ins. Never for a render that may be applied.
    pub takes_stand_ins: bool,
    /// The renderer fills this in.
    pub reading: Arc<sops::Reading>,
    /// Set where the cluster is one that a tenant shares.
    pub tenancy: Option<Tenancy>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tenancy {
    Admitted,
    /// Its namespace is not there yet, so it has no rights to look anything up.
    Awaited,
}

impl Environment {
    pub async fn on(cluster: &Cluster, inputs: &Inputs) -> Result<Self> {
        let mut tenancy = cluster.tenant().map(|_| Tenancy::Admitted);
        if let Some(tenant) = cluster.tenant().filter(|_| matches!(inputs.source, Source::Helm(_) | Source::Targets(_)))
        {
            tenant.check_namespace(&inputs.namespace)?;
            let is_there = cluster
                .admit(&inputs.namespace)
                .await
                .map_err(|error| error.while_trying(format_args!("prepare the namespace {}", inputs.namespace)))?;
            tenancy = Some(if is_there { Tenancy::Admitted } else { Tenancy::Awaited });
        }
        Ok(Self { cluster: Some((cluster.discovery(), cluster.access.clone())), tenancy, ..Self::default() })
    }

    pub fn offline() -> Self {
        Self { takes_stand_ins: true, ..Self::default() }
    }

    pub(super) fn discovery(&self) -> Option<Arc<Discovery>> {
        self.cluster.as_ref().map(|(discovery, _)| discovery.clone())
    }
}
