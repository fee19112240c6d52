//! Runs a Terraform module, in a Pod or in a process of its own, and keeps what that needs in the cluster.
//!
//! A run is a Secret in the state store. Whoever wants one writes the job there, and a runner claims it, works, and writes its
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
mod postgres;
mod preview;
mod run;
pub mod runner;
mod shared_role;
mod state_secret;
mod state_store;
mod steps;
pub mod uploads;
mod workspace_state;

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
pub use state_store::{Archive, STATE_STORE_NAMESPACE, StateStore, StoredInputs};
pub use workspace_state::WorkspaceState;

use towpath_kube::HomeOptions;

/// The operator's settings for Terraform runs.
#[derive(Clone)]
pub struct Settings {
    /// Whether runs take place in Pods. Otherwise they are processes on this machine.
    pub in_pod: bool,
    /// The program to run: `tofu` or `terraform`, or a path to one.
    pub program: String,
    pub image: String,
    /// A volume claim in the state store's namespace, where Pods keep their providers.
    pub cache_claim: Option<String>,
    pub max_runs: usize,
    /// Limits how many previews run at once. It has as many permits as there may be runs.
    pub previews: Arc<Semaphore>,
    /// How often a module's repository is checked for new commits.
    pub interval: Duration,
    pub cache: PathBuf,
    pub home: HomeOptions,
}

impl Settings {
    /// Returns whether a run in this state store takes place in a Pod, and which program it runs.
    /// A tenant's module never runs on this machine.
    pub fn runner_for(&self, state_store: &str) -> (bool, String) {
        if state_store == STATE_STORE_NAMESPACE || self.in_pod {
            (self.in_pod, self.program.clone())
        } else {
            (true, "tofu".to_owned())
        }
    }
}
