//! The operations that start, list and cancel runs of workflows, and read their logs and artifacts.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::records::page;
use super::{Answer, Api, Caller, Operation, Permission, Refusal, Route, Target};
use towpath_controllers::workflow::logs::{LogPage, Reader};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_delivery::history::{WorkflowFilter, WorkflowRecord};
use towpath_delivery::workflows::{Launch, by_hand};
use towpath_engine::Context;
use towpath_io::threads::blocking;

const MAX_OPEN_WORKFLOWS: i64 = 1000;

impl Api {
    /// Finds a run of a workflow, and requires the permission in its stage.
    async fn workflow(
        &self,
        project: &str,
        id: &str,
        caller: &Caller,
        permission: Permission,
    ) -> Answer<WorkflowRecord> {
        let record = self.any_workflow(project, id).await?;
        caller.require(permission, Some(&record.stage))?;
        Ok(record)
    }

    /// Finds a run of a workflow with no check. The id of a sequence's run stands for that run's latest workflow.
    async fn any_workflow(&self, project: &str, id: &str) -> Answer<WorkflowRecord> {
        let history = self.history(project).await?;
        if let Some(record) = history.workflow(id).await? {
            return Ok(record);
        }
        let unknown =
            Problem::new(format!("no workflow has run as `{id:.100}`")).hint("`towpath workflow list` lists them");
        let of_run = WorkflowFilter { run: Some(id.to_owned()), ..WorkflowFilter::default() };
        history.workflows(&of_run, None, 1).await?.pop().ok_or_else(|| Refusal::new(404, unknown))
    }
}

fn reader(context: &Context) -> Reader<'_> {
    Reader { home: &context.home, allow_exec_plugins: context.allow_exec_plugins, store: Some(&context.workflows.logs) }
}

/// Start a workflow, or a one-off of a service's script targets. It answers once the record is stored.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StartWorkflow {
    pub project: String,
    pub workflow: String,
    pub stage: String,
    pub service: String,
    /// By default, the one that the stage runs.
    pub version: Option<String>,
    /// The steps get each as `TOWPATH_PROPERTY_<NAME>`.
    #[serde(default)]
    pub properties: Map<String, Value>,
}

impl Operation for StartWorkflow {
    type Output = WorkflowRecord;

    fn route() -> Route {
        Route { success: 202, ..Route::new(Method::POST, "/api/v1/projects/{project}/workflows", Permission::Deploy) }
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, Some(&self.stage))
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<WorkflowRecord> {
        let order = Arc::new(self);
        let recorder = api.delivery.workflow_recorder().await?;
        let check = async || {
            let project = api.project(&order.project).await?;
            let order = order.clone();
            let read = move || {
                let id = ServiceId::new(&order.stage, &order.service);
                let record = by_hand(&project, &id, &order.workflow, order.version.as_deref(), &order.properties)?;
                Launch::read(&project, &record)
                    .map(|launch| WorkflowRecord { workflow_hash: launch.spec.workflow_hash, ..record })
            };
            Answer::Ok(blocking(read).await??)
        };
        // A refused request is tried again after a fetch, since it may name something that was just pushed.
        let record = match check().await {
            Ok(record) => record,
            Err(_) => {
                api.delivery.settings.source.refresh().await;
                check().await?
            }
        };
        if recorder.history.count_open_workflows().await? >= MAX_OPEN_WORKFLOWS {
            let problem = Problem::new(format!("{MAX_OPEN_WORKFLOWS} runs of workflows are open, which is the limit"));
            return Err(Refusal::new(429, problem.hint("wait, or cancel some")));
        }
        let record = WorkflowRecord { actor: caller.name, ..record };
        recorder.start(&record).await?;
        Ok(record)
    }
}

/// List the runs of workflows and of script targets, newest first.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListWorkflows {
    pub project: String,
    /// The run of a sequence.
    pub run: Option<String>,
    pub stage: Option<String>,
    pub service: Option<String>,
    /// Only those that have not ended.
    #[serde(default)]
    pub open: bool,
    /// The `next` of the page before.
    pub before: Option<i64>,
    /// By default 50, and at most 500.
    pub limit: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Workflows {
    pub workflows: Vec<WorkflowRecord>,
    /// Absent on the last page.
    pub next: Option<i64>,
}

impl Operation for ListWorkflows {
    type Output = Workflows;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/workflows", Permission::View).checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::stage(&self.project, self.stage.as_deref())
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Workflows> {
        let Self { project, run, stage, service, open, before, limit } = self;
        let history = api.history(&project).await?;
        let filter = WorkflowFilter { id: None, run, stage, service, only_open: open };
        let (mut workflows, next) =
            page(limit, async move |limit| history.workflows(&filter, before, limit).await, |record| record.number)
                .await?;
        for record in &mut workflows {
            caller.conceal_workflow(record);
        }
        Ok(Workflows { workflows, next })
    }
}

/// Show one run of a workflow, with its steps.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetWorkflow {
    pub project: String,
    pub id: String,
}

impl Operation for GetWorkflow {
    type Output = WorkflowRecord;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/workflows/{id}", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<WorkflowRecord> {
        api.workflow(&self.project, &self.id, &caller, Permission::View).await
    }
}

/// Cancel a run of a workflow, which fails its task. One that has ended stays as it is.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CancelWorkflow {
    pub project: String,
    pub id: String,
}

impl Operation for CancelWorkflow {
    type Output = WorkflowRecord;

    fn route() -> Route {
        Route {
            success: 202,
            ..Route::new(Method::POST, "/api/v1/projects/{project}/workflows/{id}/cancel", Permission::Deploy)
                .checking_stages()
        }
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<WorkflowRecord> {
        let record = api.workflow(&self.project, &self.id, &caller, Permission::Deploy).await?;
        if record.is_declared && !record.status.phase.has_ended() {
            let hint = format!(
                "run `towpath suspend` for it, and delete the WorkflowRun {}",
                record.object.unwrap_or_default()
            );
            return Err(Problem::new("its service declares this run, so it would only start again").hint(hint).into());
        }
        api.delivery.workflow_recorder().await?.cancel(&record.id, &caller.name).await?;
        api.any_workflow(&self.project, &record.id).await
    }
}

/// Read a workflow's log, live or archived. Repeat it with `after` until `phase` has ended and `hasMore` is false.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadLog {
    pub project: String,
    pub id: String,
    /// The `next` of the page before.
    pub after: Option<String>,
}

impl Operation for ReadLog {
    type Output = LogPage;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/workflows/{id}/log", Permission::View)
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<LogPage> {
        let record = api.workflow(&self.project, &self.id, &caller, Permission::View).await?;
        let recorder = api.delivery.workflow_recorder().await?;
        Ok(reader(&recorder.context).page(&record.status, self.after.as_deref().unwrap_or("")).await?)
    }
}

/// Fetch what a run of script targets left in `artifacts/`. Nothing in it is masked.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetArtifacts {
    pub project: String,
    pub id: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Artifacts {
    /// A .tar.gz in base64.
    pub archive: String,
}

impl Operation for GetArtifacts {
    type Output = Artifacts;

    fn route() -> Route {
        Route::new(Method::GET, "/api/v1/projects/{project}/workflows/{id}/artifacts", Permission::Deploy)
            .checking_stages()
    }

    fn target(&self) -> Target<'_> {
        Target::project(&self.project)
    }

    async fn run(self, api: &Api, caller: Caller) -> Answer<Artifacts> {
        let record = api.workflow(&self.project, &self.id, &caller, Permission::Deploy).await?;
        let recorder = api.delivery.workflow_recorder().await?;
        Ok(Artifacts { archive: STANDARD.encode(reader(&recorder.context).artifacts(&record.status).await?) })
    }
}
