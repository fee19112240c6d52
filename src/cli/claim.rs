//! The `claim` command, which borrows an environment from a pool while another program runs.

use std::io::Write;
use std::time::Duration;

use clap::Args;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::args::Global;
use super::output::{self, DIM, paint};
use super::{Exit, Outcome};
use towpath_core::digest::random_hex;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{API_VERSION, Selector, compact};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Resource};
use towpath_terraform::Outputs;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
const UNSEEN: &str = "no `towpath serve` has seen the claim";
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(10);

/// Take an environment from a pool, run a command against it, and release it
#[derive(Args)]
#[command(
    after_help = "The command gets KUBECONFIG, if there is an output `kubeconfig`, and each output as TOWPATH_OUTPUT_<NAME>.\n\nExample:\n  towpath claim --selector size=small -- ./e2e.sh"
)]
pub struct Claim {
    /// The labels of the classes to take from, as for kubectl [default: any class]
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<Selector>,
    /// Where to make the claim [default: the context's namespace]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// How long to wait for an environment
    #[arg(long, default_value = "30m", value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// How long the claim may wait, and then how long its environment lasts, whatever the command does; 0s for ever
    #[arg(long, default_value = "6h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    lifetime: Duration,
    /// The program to run, and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

impl Claim {
    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        let Some(home) = stop.run_until_cancelled(global.home()).await.transpose()? else { return Ok(Exit::Failure) };
        let claims = home.objects(Resource::cluster_claims());
        let name = format!("claim-{}", random_hex(5)?);
        let lifetime = format!("{}s", self.lifetime.as_secs_f64().ceil());
        let spec = json!({"secret": name, "clusterLabels": self.selector, "lifetime": lifetime});
        let metadata =
            json!({"name": name, "namespace": self.namespace.as_deref().unwrap_or(home.default_namespace())});
        let claim =
            json!({"apiVersion": API_VERSION, "kind": "ClusterClaim", "metadata": metadata, "spec": compact(&spec)});
        if home.discovery().versions(&claim.group_kind()).is_empty() {
            return Err(Problem::new("this cluster has no pools")
                .hint("check the context, or start `towpath serve`")
                .into());
        }
        let claim = claims
            .create(&claim)
            .await
            .map_err(|problem| problem.hint("check --namespace, and your rights there"))?
            .ok_or_else(|| Problem::new("the claim's name is taken").hint("try again"))?;
        let used = async {
            match stop.run_until_cancelled(self.await_outputs(&home, &claim)).await {
                Some(outputs) => self.run_command(&outputs?, &stop).await,
                None => Ok(Exit::INTERRUPTED),
            }
        };
        let exit = used.await;
        let is_gone = claims.get(claim.namespace(), claim.name()).await.is_ok_and(|found| found.is_none());
        if is_gone && exit.is_ok() {
            output::problem(
                &Problem::warning("the claim ended before the command did").hint("allow it a longer --lifetime"),
            );
        }
        if let Err(problem) = claims.delete(&claim).await {
            output::problem(&problem.hint("delete it with kubectl, or wait for its lifetime to end"));
        }
        Ok(exit?)
    }

    async fn await_outputs(&self, home: &Cluster, claim: &Value) -> Result<Outputs> {
        let started = tokio::time::Instant::now();
        let mut last_message = String::new();
        while started.elapsed() < self.timeout {
            let look = async {
                let gone = || Problem::new(format!("{} is gone", claim.id())).hint("allow it a longer --lifetime");
                let now = home
                    .objects(Resource::cluster_claims())
                    .get(claim.namespace(), claim.name())
                    .await?
                    .ok_or_else(gone)?;
                let ready = now.at("/status/conditions/0");
                if ready["status"] == "True" {
                    output::stderr_line(paint(DIM, format!("Claimed {}.", now.text("/status/terraformState/name"))));
                    return Ok(home
                        .objects(Resource::secrets())
                        .get(claim.namespace(), claim.name())
                        .await?
                        .as_ref()
                        .and_then(Outputs::of_secret));
                }
                let unseen = if started.elapsed() > Duration::from_secs(3) { UNSEEN } else { "" };
                let why = ready["message"].as_str().unwrap_or(unseen);
                if !why.is_empty() && why != last_message {
                    last_message = why.to_owned();
                    output::stderr_line(paint(DIM, format!("Waiting: {why}.")));
                }
                Ok::<_, Problem>(None)
            };
            match look.await {
                Ok(Some(outputs)) => return Ok(outputs),
                Err(problem) if !problem.is_transient => return Err(problem),
                _ => tokio::time::sleep((started.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)).await,
            }
        }
        let timeout = humantime::format_duration(self.timeout);
        let last_message = if last_message.is_empty() { UNSEEN } else { &last_message };
        Err(Problem::new(format!("got no environment in {timeout}: {last_message}"))
            .hint("see `towpath status`, or allow more time with --timeout"))
    }

    async fn run_command(&self, outputs: &Outputs, stop: &CancellationToken) -> Result<Exit> {
        let (program, arguments) = self
            .command
            .split_first()
            .ok_or_else(|| Problem::new("there is no command").hint("name one after `--`"))?;
        let mut command = tokio::process::Command::new(program);
        for (name, output) in &outputs.0 {
            command.env(format!("TOWPATH_OUTPUT_{}", name.to_uppercase().replace('-', "_")), output.text());
        }
        // Always set, or a pool with no such output would send the command to the cluster that holds the pools.
        let text = outputs.0.get("kubeconfig").map(|output| output.text()).unwrap_or_default();
        let write =
            move || tempfile::NamedTempFile::new().and_then(|mut file| file.write_all(text.as_bytes()).map(|()| file));
        let kubeconfig = blocking(write).await?.map_err(|error| {
            Problem::new(format!("cannot write the kubeconfig: {error}")).hint("set TMPDIR to a folder that has room")
        })?;
        let failed = |error| Problem::new(format!("cannot run {program}: {error}")).hint("check its path and its mode");
        let mut child =
            command.args(arguments).env("KUBECONFIG", kubeconfig.path()).kill_on_drop(true).spawn().map_err(failed)?;
        let status = match stop.run_until_cancelled(child.wait()).await {
            Some(status) => status,
            None => {
                if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                    let _ = kill_process(pid, Signal::TERM);
                }
                let Ok(status) = tokio::time::timeout(TERMINATION_TIMEOUT, child.wait()).await else {
                    return Ok(Exit::KILLED);
                };
                status
            }
        };
        Ok(Exit::of_child(status.map_err(failed)?))
    }
}
