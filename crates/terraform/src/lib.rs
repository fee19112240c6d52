//! Runs a Terraform module, in a Pod or in a process of its own, and keeps what that needs in the cluster.
//!
//! A run is a Secret in the vault. Whoever wants one writes the job there, and a runner claims it, works, and writes its
//! log and its report back. So a run needs nothing from the process that started it.
//!
//! Start with `run.rs`.

mod access;
mod backend;
mod changes;
mod commands;
mod inputs;
mod launch;
mod location;
mod outputs;
mod preview;
mod run;
pub mod runner;
mod shared_role;
mod state_secret;
mod steps;
pub mod uploads;
mod vault;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

pub use changes::{Action, ResourceChange};
pub use inputs::{DECRYPTED_FILES, Inputs, SENSITIVE_FILE, Secrets, VALUES_FILE};
pub use launch::{Launcher, Liveness, RUNNER_USER};
pub use outputs::Outputs;
pub use preview::preview;
pub use run::{FoundState, Job, Log, Operation, Report, Run};
pub use shared_role::remove_shared_roles;
pub use state_secret::StateSecret;
pub use vault::{Archive, Stored, VAULT_NAMESPACE, Vault};

use towpath_kube::HomeOptions;

/// The operator's choices.
#[derive(Clone)]
pub struct Settings {
    pub in_pod: bool,
    /// `tofu` or `terraform`, or a path to one.
    pub program: String,
    pub image: String,
    /// A volume claim in the vault's namespace, where Pods keep their providers.
    pub cache_claim: Option<String>,
    pub most_runs: usize,
    /// As many as `most_runs`.
    pub previews: Arc<Semaphore>,
    /// How often a module's repository is asked for news.
    pub interval: Duration,
    pub cache: PathBuf,
    pub home: HomeOptions,
}

impl Settings {
    /// Whether a run in that vault is in a Pod, and its program. A tenant's never runs on this machine.
    pub fn runner_for(&self, vault: &str) -> (bool, String) {
        match vault == VAULT_NAMESPACE || self.in_pod {
            true => (self.in_pod, self.program.clone()),
            false => (true, "tofu".to_owned()),
        }
    }
}
