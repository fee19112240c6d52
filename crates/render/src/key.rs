//! Computes the render key: a hash of everything that a render depends on.
//!
//! A service whose key equals the stored one is not rendered again. A change to what is hashed here therefore makes an
//! upgraded server render every service.

use super::{RENDER_TIMEOUT, Renderer, inspect};
use towpath_config::{Inputs, Source};
use towpath_core::digest::{Digest, Hasher};
use towpath_core::problem::Result;
use towpath_io::process::Program;
use towpath_kube::Discovery;

/// Raise this when the same inputs start to render differently, so that no stored key still matches.
const FORMAT: &str = "1";

/// Which of the cluster's APIs count for a key.
#[derive(Clone, Copy)]
enum Apis {
    /// Every API counts if the chart might check for any. Deciding that needs no download of a remote chart.
    All,
    /// Only the APIs that the chart checks for count.
    AskedAbout,
}

impl Renderer {
    /// Returns the render key. Equal keys mean equal renders, except for what a chart generates or looks up.
    pub async fn key(&self, inputs: &Inputs, discovery: &Discovery) -> Result<Digest> {
        self.key_with(Apis::All, inputs, discovery).await
    }

    /// The same key, except that it stays as it is when an API comes or goes that the chart never asks about.
    /// `None` where no API counts for the key in any case.
    pub async fn narrow_key(&self, inputs: &Inputs, discovery: &Discovery) -> Result<Option<Digest>> {
        let may_ask = |inputs: &Inputs| matches!(&inputs.source, Source::Helm(chart) if inspect::may_test_apis(chart));
        if may_ask(inputs) || inputs.candidate.as_ref().is_some_and(|candidate| may_ask(&candidate.inputs)) {
            return self.key_with(Apis::AskedAbout, inputs, discovery).await.map(Some);
        }
        Ok(None)
    }

    async fn key_with(&self, apis: Apis, inputs: &Inputs, discovery: &Discovery) -> Result<Digest> {
        // A lost decryption key must show now, and not at the next repair.
        self.decrypt(inputs).await?;
        let mut hasher = Hasher::default();
        hasher.part(FORMAT).part(inputs.digest);
        if let Some(tenant) = &self.tenant {
            hasher.part(tenant.key_text());
        }
        if let Some(candidate) = &inputs.candidate {
            hasher.part(candidate.digest());
        }
        self.hash_tools(&mut hasher, apis, inputs, discovery).await?;
        if let Some(candidate) = &inputs.candidate {
            self.hash_tools(&mut hasher, apis, &candidate.inputs, discovery).await?;
        }
        Ok(hasher.finish())
    }

    /// Hashes the versions of only the programs that these inputs need, and what they are told about the cluster.
    async fn hash_tools(&self, hasher: &mut Hasher, apis: Apis, inputs: &Inputs, discovery: &Discovery) -> Result<()> {
        if matches!(inputs.source, Source::Kustomize(_)) || !inputs.patches.is_empty() {
            hasher.part(self.kustomize_version().await?);
        }
        if matches!(inputs.source, Source::Definitions(_)) {
            hasher.part(env!("CARGO_PKG_VERSION")).part(&self.runner_image);
        }
        if let Source::Helm(chart) = &inputs.source {
            hasher.part(self.helm_version().await?).part(&discovery.version);
            if inspect::may_test_apis(chart) {
                let mut served = discovery.api_versions();
                if let Apis::AskedAbout = apis {
                    let checks = self.chart_features(chart).await?.api_checks;
                    // An encrypted value may name any group.
                    if checks.are_all_literal() || inputs.encrypted_files().next().is_none() {
                        served.retain(|api| checks.depend_on(api));
                    }
                }
                for api in served {
                    hasher.part(api);
                }
            }
        }
        Ok(())
    }

    pub async fn helm_version(&self) -> Result<&String> {
        self.helm_version.get_or_try_init(|| version_of("helm", &["version", "--short"])).await
    }

    pub async fn kustomize_version(&self) -> Result<&String> {
        self.kustomize_version.get_or_try_init(|| version_of("kustomize", &["version"])).await
    }
}

async fn version_of(program: &'static str, arguments: &[&str]) -> Result<String> {
    let output = Program::new(program, RENDER_TIMEOUT).args(arguments).run().await?;
    Ok(String::from_utf8_lossy(&output).trim().to_owned())
}
