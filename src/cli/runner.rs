//! The flags that say how Terraform and workflows run.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use tokio::sync::Semaphore;

use towpath_controllers::workflow;
use towpath_crds::ExecutorKind;
use towpath_io::log_store::LogStore;
use towpath_kube::HomeOptions;
use towpath_render::Renderer;
use towpath_terraform::Settings;

pub const RUNNER_IMAGE: &str = concat!("towpath-runner:", env!("CARGO_PKG_VERSION"));

#[derive(Args)]
#[command(next_help_heading = "Terraform and workflow options")]
pub struct Runner {
    /// Where Terraform runs
    #[arg(long, env = "TOWPATH_TERRAFORM_RUNNER", value_enum, default_value = "pod", value_name = "WHERE")]
    terraform_runner: Place,
    /// The program: tofu, terraform, or a path
    #[arg(long, env = "TOWPATH_TERRAFORM_PROGRAM", default_value = "tofu", value_name = "PROGRAM")]
    terraform_program: String,
    /// How many runs may go on at once
    #[arg(long, default_value = "4", value_name = "NUMBER", value_parser = clap::value_parser!(u16).range(1..))]
    terraform_runs: u16,
    /// The image of the Pods that run Terraform, script targets and steps that name none, and that has towpath-start
    #[arg(long, env = "TOWPATH_RUNNER_IMAGE", default_value = RUNNER_IMAGE, value_name = "IMAGE")]
    runner_image: String,
    /// A volume claim in towpath-terraform where runner Pods cache their providers
    #[arg(long, value_name = "NAME")]
    runner_cache_claim: Option<String>,
    /// What runs the steps of a workflow that does not say
    #[arg(long, env = "TOWPATH_WORKFLOW_EXECUTOR", value_enum, default_value = "pods", value_name = "EXECUTOR")]
    workflow_executor: ExecutorKind,
    /// How many workflows may run at once
    #[arg(long, default_value = "20", value_name = "NUMBER", value_parser = clap::value_parser!(u16).range(1..))]
    workflow_runs: u16,
    /// Where workflows' logs are archived: a folder, or s3://BUCKET/PREFIX [default: logs/ in the data folder]
    #[arg(long, env = "TOWPATH_LOG_STORE", value_name = "PLACE", value_parser = LogStore::parse)]
    log_store: Option<LogStore>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Place {
    Pod,
    Local,
}

impl Runner {
    pub fn renderer(&self, cache: &Path) -> Renderer {
        Renderer::new(cache, &self.runner_image)
    }

    pub fn workflows(&self, data: &Path, allow_exec_plugins: bool) -> workflow::Settings {
        workflow::Settings {
            executor: self.workflow_executor,
            image: self.runner_image.clone(),
            logs: self.log_store.clone().unwrap_or_else(|| LogStore::in_folder(&data.join("logs"))),
            places: Arc::new(Semaphore::new(self.workflow_runs.into())),
            max_runs: self.workflow_runs.into(),
            allow_exec_plugins,
        }
    }

    pub fn terraform(&self, home: HomeOptions, cache: &Path) -> Settings {
        let in_pod = self.terraform_runner == Place::Pod;
        let program = &self.terraform_program;
        // A run works in the module's folder, where a relative path would mean something else.
        let absolute = if !in_pod && program.contains('/') { std::path::absolute(program).ok() } else { None };
        Settings {
            program: absolute.map_or_else(|| program.clone(), |path| path.display().to_string()),
            image: self.runner_image.clone(),
            cache_claim: self.runner_cache_claim.clone(),
            max_runs: self.terraform_runs.into(),
            previews: Arc::new(Semaphore::new(self.terraform_runs.into())),
            interval: Duration::from_secs(30),
            cache: cache.to_owned(),
            in_pod,
            home,
        }
    }
}
