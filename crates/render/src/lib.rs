//! Turns one service's inputs into objects and actions.
//!
//! Start with `version.rs`.

mod bounds;
mod candidate;
mod capabilities;
mod charts;
mod clock;
mod declared;
mod definitions;
mod environment;
mod fence;
mod generated;
mod helm;
mod hooks;
mod infrastructure;
mod inspect;
mod key;
mod kustomize;
mod outputs;
mod patches;
mod rendered;
mod scope;
mod scratch;
mod sops;
mod stage;
pub mod targets;
mod version;
mod vet;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{Mutex, OnceCell, Semaphore};

use towpath_config::Inputs;
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::blocking;
use towpath_kube::tenant::Tenant;

pub use candidate::is_candidate;
pub use declared::{Declared, wave_of};
pub use definitions::ConfigFile;
pub use environment::Environment;
pub use hooks::{Action, Phase};
pub use outputs::KnownOutputs;
pub use rendered::Rendered;
pub use scope::Scopes;
pub use sops::Keys;
pub use {declared::Provenance, inspect::ChartFeatures, sops::EncryptedFile};

const RENDER_DEADLINE: Duration = Duration::from_secs(60);
const MAX_RENDER_MEMORY: u64 = 2 << 30;

pub struct Renderer {
    tenant: Option<Arc<Tenant>>,
    cache: PathBuf,
    /// Where `towpath-start` comes from, unless a service names another image.
    runner_image: String,
    keys: Keys,
    /// Variables for the `git` that Kustomize runs.
    git_environment: Vec<(&'static str, String)>,
    remembered: sops::Remembered,
    programs: Semaphore,
    /// Thousands of services are declared at once, and each would take a thread.
    parsers: Semaphore,
    downloads: Mutex<HashMap<Digest, Arc<Mutex<()>>>>,
    helm_version: OnceCell<String>,
    kustomize_version: OnceCell<String>,
}

impl Renderer {
    pub fn new(cache: &Path, runner_image: &str) -> Self {
        let cores = std::thread::available_parallelism().map_or(2, usize::from);
        let programs = Semaphore::new((cores * 2).min(16));
        Self {
            tenant: None,
            cache: cache.join("charts"),
            runner_image: runner_image.to_owned(),
            keys: Keys::default(),
            git_environment: Vec::new(),
            remembered: sops::Remembered::default(),
            programs,
            parsers: Semaphore::new(cores),
            downloads: Mutex::default(),
            helm_version: OnceCell::new(),
            kustomize_version: OnceCell::new(),
        }
    }

    pub fn for_tenant(self, tenant: Option<Arc<Tenant>>) -> Self {
        Self { tenant, ..self }
    }

    pub fn with_keys(self, keys: Keys) -> Self {
        Self { keys, ..self }
    }

    pub fn with_git_environment(self, git_environment: Vec<(&'static str, String)>) -> Self {
        Self { git_environment, ..self }
    }

    pub async fn render(&self, inputs: &Inputs, environment: &Environment) -> Result<Rendered, Vec<Problem>> {
        if inputs.encrypted_files().next().is_some() {
            return self.render_encrypted(inputs, environment).boxed().await;
        }
        self.render_read(inputs, environment).await
    }

    /// With `environment.reading` in the place of whatever is encrypted.
    async fn render_read(&self, inputs: &Inputs, environment: &Environment) -> Result<Rendered, Vec<Problem>> {
        let mut rendered = self.render_version(inputs, environment, false).await?;
        if let Some(candidate) = &inputs.candidate {
            let beside = self.render_version(&candidate.inputs, environment, true).await?;
            candidate::add(&mut rendered, beside, candidate)?;
        }
        if let Some(fence) = inputs.fence {
            fence::enforce(fence, inputs, &environment.discovery().unwrap_or_default(), &mut rendered)?;
        }
        if let Some((tenant, (discovery, _))) =
            self.tenant.as_ref().zip(environment.cluster.as_ref()).filter(|_| environment.tenancy.is_some())
        {
            bounds::enforce(tenant, inputs, discovery, &mut rendered)?;
        }
        environment.outputs.values().for_each(|outputs| outputs.teach(&mut rendered.redactor));
        Ok(rendered)
    }
}

/// Parsing is work for a thread of its own: one file may hold megabytes.
async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Vec<Problem>> + Send + 'static,
) -> Result<T, Vec<Problem>> {
    blocking(work).await?
}
