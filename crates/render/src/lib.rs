//! Turns one service's inputs into objects and actions.
//!
//! The inputs are plain manifests, a Helm chart, a kustomization, service definitions, Terraform code or scripts.
//! An action is an object that runs as a hook, before or after the other objects are applied.
//!
//! Start with [`Renderer::render`] in this file, and then read `version.rs`, which holds the steps of one render.

mod candidate;
mod capabilities;
mod charts;
mod clock;
mod declared;
mod definitions;
mod environment;
mod generated;
mod helm;
mod hooks;
mod infrastructure;
mod inspect;
mod key;
mod kustomize;
mod outputs;
mod patches;
mod preview_limits;
mod rendered;
mod scope;
mod scratch;
mod sops;
mod stage;
pub mod targets;
mod tenant_limits;
mod validate;
mod version;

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

use version::VersionRole;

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

const RENDER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RENDER_MEMORY_BYTES: u64 = 2 << 30;

/// Renders the services of one project, and holds the caches and concurrency limits that its renders share.
pub struct Renderer {
    tenant: Option<Arc<Tenant>>,
    /// The folder in which downloaded charts are kept.
    cache: PathBuf,
    /// Where `towpath-start` comes from, unless a service names another image.
    runner_image: String,
    keys: Keys,
    /// Variables for the `git` that Kustomize runs.
    git_environment: Vec<(&'static str, String)>,
    decrypted_files: sops::DecryptionCache,
    /// Limits how many of Helm, Kustomize and SOPS run at once.
    programs: Semaphore,
    /// Limits concurrent YAML parsing. Thousands of services are rendered at once, and each would take a thread.
    parsers: Semaphore,
    /// One lock for each remote chart, which is held while that chart is downloaded.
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
            decrypted_files: sops::DecryptionCache::default(),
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

    /// Renders one service for one stage, and decrypts its SOPS files if it has any.
    pub async fn render(&self, inputs: &Inputs, environment: &Environment) -> Result<Rendered, Vec<Problem>> {
        if inputs.encrypted_files().next().is_some() {
            return self.render_encrypted(inputs, environment).boxed().await;
        }
        self.render_with_replacements(inputs, environment).await
    }

    /// Renders the service with `environment.reading` in place of its encrypted files and values.
    async fn render_with_replacements(
        &self,
        inputs: &Inputs,
        environment: &Environment,
    ) -> Result<Rendered, Vec<Problem>> {
        let mut rendered = self.render_version(inputs, environment, VersionRole::Live).await?;
        if let Some(candidate) = &inputs.candidate {
            let candidate_render = self.render_version(&candidate.inputs, environment, VersionRole::Candidate).await?;
            candidate::add(&mut rendered, candidate_render, candidate)?;
        }
        if let Some(limits) = inputs.fence {
            preview_limits::enforce(limits, inputs, &environment.discovery().unwrap_or_default(), &mut rendered)?;
        }
        if environment.tenancy.is_some()
            && let Some(tenant) = &self.tenant
            && let Some((discovery, _)) = &environment.cluster
        {
            tenant_limits::enforce(tenant, inputs, discovery, &mut rendered)?;
        }
        for outputs in environment.outputs.values() {
            outputs.teach(&mut rendered.redactor);
        }
        Ok(rendered)
    }
}

/// Runs parsing on a blocking thread, because one file may hold megabytes.
async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Vec<Problem>> + Send + 'static,
) -> Result<T, Vec<Problem>> {
    blocking(work).await?
}
