//! The `workflow` commands, which start, list and cancel workflow runs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use clap::{Args, Subcommand};
use futures::FutureExt;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

use super::args::{Global, Paging, Repository, ScopeFlags, Server};
use super::output::{DIM, PLAIN, paint};
use super::runner::Runner;
use super::table::{Row, print_page};
use super::{Exit, Outcome, logs, output};
use towpath_controllers::workflow;
use towpath_controllers::workflow::logs::Reader;
use towpath_core::object::{Object, ServiceId};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::clipped;
use towpath_core::wording::list;
use towpath_crds::{ATTENDED_ANNOTATION, WorkflowStatus};
use towpath_delivery::history::{WorkflowRecord, format_time};
use towpath_delivery::workflows::{Launch, by_hand};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Resource, Scope, install_all};
use towpath_server::api::projects::GetProject;
use towpath_server::api::workflows::{CancelWorkflow, ListWorkflows, StartWorkflow};

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(120);

/// Run, list and cancel workflows
#[derive(Subcommand)]
#[command(after_help = "Examples:\n  towpath workflow run test --stage dev --service carts\n  towpath workflow list")]
pub enum Workflow {
    Run(Box<Start>),
    List(List),
    /// Stop a run, which fails its task
    #[command(after_help = "Example:\n  towpath workflow cancel 3f9a1c07be")]
    Cancel {
        /// The run's id, from `towpath workflow list`
        id: String,
        #[command(flatten)]
        server: Server,
    },
}

/// Start a workflow, or a one-off of script targets. With no server, this command runs it, and shows its log
#[derive(Args)]
#[command(
    after_help = "Example:\n  towpath workflow run test --stage dev --service carts --property teststrategy=smoke --wait"
)]
pub struct Start {
    /// The name of the workflow's file, or of the one-off
    name: String,
    #[command(flatten)]
    repository: Repository,
    /// Where to run it [default: the service's only stage]
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// What to run it for [default: the stage's only service]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The version whose workflow and files it gets [default: the one that the stage runs]
    #[arg(long, value_name = "VERSION")]
    version: Option<String>,
    /// Becomes the variable TOWPATH_PROPERTY_<KEY>; may be repeated
    #[arg(long = "property", value_name = "KEY=VALUE", value_parser = parse_property)]
    properties: Vec<(String, String)>,
    /// Show its log until it ends, and exit with 1 if it fails
    #[arg(long, visible_alias = "follow", short = 'f')]
    wait: bool,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    runner: Runner,
}

/// List the runs of workflows and of script targets, newest first
#[derive(Args)]
#[command(after_help = "Example:\n  towpath workflow list --service carts")]
pub struct List {
    /// Only this stage
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// Only this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only runs that have not ended
    #[arg(long)]
    open: bool,
    #[command(flatten)]
    paging: Paging,
    #[command(flatten)]
    server: Server,
}

fn parse_property(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or_else(|| "write it like KEY=VALUE".to_owned())
}

impl Workflow {
    pub async fn run(self, global: &Global, stop: CancellationToken) -> Outcome {
        let work = match self {
            Self::Run(start)
                if !start.server.is_named() || start.repository.repo != "." || start.repository.rev.is_some() =>
            {
                return start.run_locally(global, stop).await;
            }
            Self::Run(start) => start.on_server(global).boxed_local(),
            Self::List(list) => list.run(global).boxed_local(),
            Self::Cancel { id, server } => cancel(global, server, id).boxed_local(),
        };
        stop.run_until_cancelled(work).await.unwrap_or(Ok(Exit::Failure))
    }
}

async fn cancel(global: &Global, server: Server, id: String) -> Outcome {
    let client = server.connect().await?;
    let record = client.call(&CancelWorkflow { project: client.project.clone(), id }).await?;
    let phase = record.status.phase;
    if global.is_json() {
        output::json(&record);
    } else if phase.has_ended() && record.cancelled_by.is_none() {
        output::line(format!("{} has ended already: {phase:?}.", record.id));
    } else {
        output::line(format!("{} is being cancelled.", record.id));
    }
    Ok(Exit::Success)
}

impl Start {
    /// Chooses the one service and stage that the flags select from `placed`, which has each service in each of its stages.
    fn place(&self, placed: impl Iterator<Item = ServiceId>) -> Result<ServiceId> {
        if let (Some(stage), Some(service)) = (&self.stage, &self.service) {
            return Ok(ServiceId::new(stage, service));
        }
        let scope = Scope { stage: self.stage.clone(), service: self.service.clone() };
        match placed.filter(|id| !id.is_stage() && !id.is_claim() && scope.covers(id)).collect::<Vec<_>>().as_slice() {
            [one] => Ok(one.clone()),
            [] => Err(Problem::new("no stage runs such a service").hint("check --stage and --service")),
            several => Err(Problem::new(format!("it could run for {}", list(several, 8)))
                .hint("choose with --stage and --service")),
        }
    }

    fn properties(&self) -> Map<String, Value> {
        self.properties.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect()
    }

    async fn on_server(self, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let project = client.project.clone();
        let properties = self.properties();
        let pins = if self.stage.is_some() && self.service.is_some() {
            Vec::new()
        } else {
            client.call(&GetProject { project: project.clone() }).await?.pins
        };
        let ServiceId { stage, service } =
            self.place(pins.iter().map(|pin| ServiceId::new(&pin.stage, &pin.service)))?;
        let record = client
            .call(&StartWorkflow { project, workflow: self.name, stage, service, version: self.version, properties })
            .await?;
        if self.wait {
            output::stderr_line(paint(DIM, started(&record)));
            return logs::from_server(global, &client, &record.id, true).await;
        } else if global.is_json() {
            output::json(&record);
        } else {
            output::line(paint(PLAIN, format!("{} `towpath logs {} -f` follows it.", started(&record), record.id)));
        }
        Ok(Exit::Success)
    }

    /// Runs the workflow without a server. This process acts as its controller until it ends.
    async fn run_locally(self: Box<Self>, global: &Global, stop: CancellationToken) -> Outcome {
        let filter = ScopeFlags::to_project(self.server.project.clone());
        let prepare = global.prepare(&self.repository, &filter, &self.runner, Arc::new(|_| ()));
        let Some((context, project)) = stop.run_until_cancelled(prepare).await.transpose()? else {
            return Ok(Exit::Failure);
        };
        let id = self.place(project.placements.keys().cloned())?;
        let read = project.clone();
        let home = &context.home;
        let (record, launch) = blocking(move || {
            let record = by_hand(&read, &id, &self.name, self.version.as_deref(), &self.properties())?;
            Launch::read(&read, &record).map(|launch| (record, launch))
        })
        .await??;
        install_all(home).await?;
        let metadata =
            json!({"annotations": {ATTENDED_ANNOTATION: Utc::now() + workflow::max_run_duration(&launch.spec)}});
        let work = async {
            let run = launch.create(&context, &project, &record, metadata).await?;
            output::stderr_line(paint(DIM, started(&record)));
            let reader =
                Reader { home, allow_exec_plugins: global.allow_exec_plugins, store: Some(&context.workflows.logs) };
            let exit = stop.run_until_cancelled(logs::from_cluster(global, &reader, &run, true)).await;
            remove(home, &run).await?;
            exit.unwrap_or(Ok(Exit::INTERRUPTED))
        };
        let controller =
            workflow::follow(home, &context.workflows, workflow::ControllerScope::Attended(record.id.clone()));
        let exit = tokio::select! { exit = work => exit, never = controller => match never {} };
        Launch::remove_files(home, &record.id).await?;
        exit
    }
}

/// Deletes the WorkflowRun and waits until it is gone, because only this process cleans up after it.
async fn remove(home: &Cluster, run: &Value) -> Result<()> {
    let runs = home.objects(Resource::workflow_runs());
    let deadline = Instant::now() + CLEANUP_TIMEOUT;
    runs.delete(run).await?;
    while let Some(left) = runs.get(run.namespace(), run.name()).await? {
        if Instant::now() > deadline {
            let cause = WorkflowStatus::of(&left).trouble.unwrap_or_else(|| "its Pods have not ended".to_owned());
            return Err(Problem::new(format!("{} is not cleaned up yet: {cause}", run.id()))
                .hint("a running `towpath serve` finishes that, once the run's time is up"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

fn started(WorkflowRecord { workflow, service, version, stage, id, .. }: &WorkflowRecord) -> String {
    format!("Started {workflow} for {service} {version} in {stage}, as {id}.")
}

impl List {
    async fn run(self, global: &Global) -> Outcome {
        let client = self.server.connect().await?;
        let Self { stage, service, open, paging: Paging { limit, before }, .. } = self;
        let page = client
            .call(&ListWorkflows {
                project: client.project.clone(),
                run: None,
                stage,
                service,
                open,
                before,
                limit: Some(limit),
            })
            .await?;
        let row = |record: &WorkflowRecord| -> Row {
            let names = [&record.id, &record.workflow, &record.service, &record.version, &record.stage]
                .map(|name| (PLAIN, name.clone()));
            let phase = record.status.phase;
            let note = clipped(record.status.explanation(), 90);
            let rest =
                [(logs::style_of(phase), format!("{phase:?}")), (PLAIN, clipped(&record.actor, 30)), (DIM, note)];
            std::iter::once((DIM, format_time(record.created))).chain(names).chain(rest).collect()
        };
        let titles = ["TIME", "ID", "WORKFLOW", "SERVICE", "VERSION", "STAGE", "PHASE", "BY", "NOTE"];
        if global.is_json() {
            output::json(&page)
        } else {
            print_page(&titles, page.workflows.iter().map(row), page.next)
        }
        Ok(Exit::Success)
    }
}
