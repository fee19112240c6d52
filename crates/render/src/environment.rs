//! What a render depends on beside the repository's files.

use std::sync::Arc;

use super::{KnownOutputs, sops};
use towpath_config::{Inputs, Source};
use towpath_core::digest::HashKey;
use towpath_core::problem::Result;
use towpath_kube::{Access, Cluster, Discovery};

#[derive(Clone, Default)]
pub struct Environment {
    /// The target cluster's APIs and how to connect to it. An offline render has none.
    pub cluster: Option<(Arc<Discovery>, Access)>,
    pub is_upgrade: bool,
    /// Helm is not connected to the cluster, so `lookup` finds nothing.
    pub is_lookup_disabled: bool,
    pub outputs: Arc<KnownOutputs>,
    /// The files come from someone untrusted, so nothing is decrypted. A chart's schema is not read either, because it
    /// can refer to any URL or file.
    pub is_untrusted: bool,
    /// The key for hashes of secrets that end up in objects.
    pub key: Option<HashKey>,
    /// A file that no key decrypts causes only a warning, and placeholders replace its values. Never set this for a
    /// render that may be applied.
    pub takes_stand_ins: bool,
    /// What replaces the encrypted files and values. The renderer fills this in.
    pub reading: Arc<sops::Replacements>,
    /// This is set if the project is a tenant on a shared cluster.
    pub tenancy: Option<Tenancy>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tenancy {
    Admitted,
    /// The tenant's namespace does not exist yet, so the tenant has no rights to look anything up.
    NamespaceMissing,
}

impl Environment {
    /// Returns the environment for a render on `cluster`. For a tenant's chart or scripts, it prepares the namespace.
    pub async fn on(cluster: &Cluster, inputs: &Inputs) -> Result<Self> {
        let mut tenancy = cluster.tenant().map(|_| Tenancy::Admitted);
        if let Some(tenant) = cluster.tenant()
            && matches!(inputs.source, Source::Helm(_) | Source::Targets(_))
        {
            tenant.check_namespace(&inputs.namespace)?;
            let is_there = cluster
                .admit(&inputs.namespace)
                .await
                .map_err(|error| error.while_trying(format_args!("prepare the namespace {}", inputs.namespace)))?;
            tenancy = Some(if is_there { Tenancy::Admitted } else { Tenancy::NamespaceMissing });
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
