//! The executor that hands a run to Tekton: a Task for each step, a Pipeline, and a PipelineRun.
//!
//! No variable's value is in any of them, so Tekton substitutes nothing there. A Task's Pod waits for the Secret that
//! holds its variables, which is made once the steps before it have their outputs.

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};

use super::executor::{Executor, Observed};
use super::step_inputs::StepInputs;
use super::{RunContext, container, max_run_duration, pod_state};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_crds::{RunPhase, Step, StepAttempt, WorkflowStatus, compact};
use towpath_kube::{Discovery, Resource};

const RESULT: &str = "outputs";
/// How long Tekton's controller may take to notice a PipelineRun before that is worth saying.
const USUAL_DELAY: Duration = Duration::from_secs(5);

pub struct Tekton;

fn kind(name: &str) -> Resource {
    Resource::known("tekton.dev/v1", name, &format!("{}s", name.to_lowercase()), true)
}

pub fn require_tekton(discovery: &Discovery) -> Result<()> {
    let absent = || {
        Problem::new("the cluster does not serve tekton.dev/v1")
            .hint("install Tekton Pipelines, or use the executor `pods`")
    };
    discovery.exactly("tekton.dev/v1", &kind("PipelineRun").group_kind()).map(drop).ok_or_else(absent)
}

fn succeeded_condition(status: &Value) -> &Value {
    status.items("/conditions").iter().find(|found| found["type"] == "Succeeded").unwrap_or(&Value::Null)
}

impl Executor for Tekton {
    /// Tekton hands a PipelineRun's labels on to its TaskRuns and their Pods.
    async fn observe(&self, context: &RunContext<'_>) -> Result<Observed> {
        let Some(run) = context.list_created(kind("PipelineRun")).await?.pop() else { return Ok(Observed::default()) };
        let task_runs = context.list_created(kind("TaskRun")).await?;
        let pods = context.list_created(Resource::pods()).await?;
        let mut observed = Observed::default();
        for step in &context.spec.steps {
            let Some(task_run) =
                task_runs.iter().find(|found| found.label("tekton.dev/pipelineTask") == Some(&step.name))
            else {
                continue;
            };
            let statuses = task_run.items("/status/retriesStatus").iter().chain([&task_run["status"]]);
            let attempts: Vec<StepAttempt> = statuses.filter_map(|status| attempt(status, &pods, step)).collect();
            // Tekton retries only what it has failed itself.
            let is_stuck = attempts
                .last()
                .is_some_and(|last| last.phase == RunPhase::Failed && last.pod == task_run.text("/status/podName"));
            let will_not_retry = succeeded_condition(&task_run["status"])["status"] != "False"
                || succeeded_condition(&run["status"])["status"] == "False";
            if is_stuck && will_not_retry {
                observed.out_of_retries.insert(step.name.clone());
            }
            observed.attempts.insert(step.name.clone(), attempts.into_iter().map(Some).collect());
        }
        let overall = succeeded_condition(&run["status"]);
        observed.failure = (overall["status"] == "False").then(|| describe(overall));
        observed.delay = (overall.is_null() && run.created_at().is_some_and(|time| Utc::now() > time + USUAL_DELAY))
            .then(|| "Tekton's controller has not taken it up".to_owned());
        Ok(observed)
    }

    async fn start(
        &self,
        context: &RunContext<'_>,
        inputs: &StepInputs,
        status: &mut WorkflowStatus,
        _: &Observed,
        _: &[(usize, usize)],
    ) -> Result<()> {
        if status.pipeline_run.is_some() {
            let deleted = || Problem::new("someone has deleted its PipelineRun").hint("run it again");
            return context.list_created(kind("PipelineRun")).await?.pop().map(drop).ok_or_else(deleted);
        }
        context.cluster.discover().await.map_err(|error| error.while_trying("find Tekton"))?;
        require_tekton(&context.cluster.discovery())?;
        let mut tasks = Vec::new();
        for (index, step) in context.spec.steps.iter().enumerate() {
            let mut container = container::of(context, step, &format!("/tekton/results/{RESULT}"));
            if let Some(resources) = container.remove("/resources") {
                container["computeResources"] = resources;
            }
            // A Task's own timeout would delete the Pod, and its log with it.
            if let Some(timeout) = pod_state::step_timeout(step) {
                container["timeout"] = format!("{}ms", timeout.as_millis()).into();
            }
            container["name"] = "run".into();
            let spec = json!({"steps": [container], "volumes": container::volumes(context, inputs, step), "results": [{"name": RESULT, "type": "string"}]});
            context.create(context.cluster, kind("Task"), &context.name(&step.name), json!({"spec": spec})).await?;
            let after: Vec<&str> =
                context.spec.needs(index).into_iter().map(|need| context.spec.steps[need].name.as_str()).collect();
            tasks.push(compact(&json!({"name": step.name, "taskRef": {"kind": "Task", "name": context.name(&step.name)}, "runAfter": after, "retries": step.retries})));
        }
        context.create(context.cluster, kind("Pipeline"), &context.prefix, json!({"spec": {"tasks": tasks}})).await?;
        let spec = json!({
            "pipelineRef": {"name": context.prefix},
            "timeouts": {"pipeline": format!("{}s", max_run_duration(context.spec).as_secs())},
            "taskRunTemplate": {"serviceAccountName": container::account(context), "podTemplate": container::pod_settings(context)},
        });
        let run = json!({"metadata": {"annotations": container::annotations()}, "spec": compact(&spec)});
        context.create(context.cluster, kind("PipelineRun"), &context.prefix, run).await?;
        status.pipeline_run = Some(context.prefix.clone());
        Ok(())
    }

    async fn remove(&self, context: &RunContext<'_>) -> Result<bool> {
        for run in context
            .list_created(kind("PipelineRun"))
            .await?
            .iter()
            .filter(|run| !matches!(succeeded_condition(&run["status"]).text("/status"), "True" | "False"))
        {
            context.cluster.objects(kind("PipelineRun")).patch(run, json!({"spec": {"status": "Cancelled"}})).await?;
        }
        // Owners are deleted first, so that Tekton creates nothing anew.
        for resource in [kind("PipelineRun"), kind("TaskRun"), Resource::pods(), kind("Pipeline"), kind("Task")] {
            if !context.remove(context.cluster, resource, &context.target.namespace).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn describe(condition: &Value) -> String {
    format!("Tekton says {}: {:.500}", condition.text("/reason"), condition.text("/message"))
}

/// Reads an attempt from a TaskRun's status. Tekton says whether the attempt has ended, and its Pod says why.
/// Returns `None` until the attempt has begun.
fn attempt(status: &Value, pods: &[Value], step: &Step) -> Option<StepAttempt> {
    let succeeded_condition = succeeded_condition(status);
    let name = status.text("/podName");
    let ran = status.at("/steps/0");
    let pod = pods.iter().find(|pod| pod.name() == name);
    let time = |pointer: &str| status.text(pointer).parse().ok();
    let mut attempt = match pod {
        Some(pod)
            if pod_state::container(pod).at("/state/waiting").is_null() && !pod_state::container(pod).is_null() =>
        {
            pod_state::attempt(pod, &Step { timeout: None, ..step.clone() }, Utc::now())
        }
        Some(pod) => pod_state::attempt(pod, step, Utc::now()),
        None if name.is_empty() && succeeded_condition["status"] != "False" => return None,
        None => StepAttempt { pod: name.to_owned(), started_at: time("/startTime"), ..StepAttempt::default() },
    };
    let exit_code = ran.number("/terminated/exitCode");
    match succeeded_condition.text("/status") {
        "True" => {
            attempt.phase = RunPhase::Succeeded;
            attempt.message = String::new();
            let result = status.items("/results").iter().find(|result| result["name"] == RESULT);
            pod_state::read_outputs(&mut attempt, result.map_or("", |result| result.text("/value")));
        }
        "False" => {
            attempt.message = match (succeeded_condition.text("/reason"), pod_state::step_timeout(step), exit_code) {
                (_, Some(timeout), _) if ran["terminationReason"] == "TimeoutExceeded" => {
                    pod_state::timed_out(timeout, "")
                }
                ("TaskRunImagePullFailed", ..) => {
                    format!("cannot pull the image: {:.500}", succeeded_condition.text("/message"))
                }
                _ if attempt.phase == RunPhase::Failed && attempt.exit_code.is_some() => attempt.message,
                _ if ran.text("/terminated/reason") == "OOMKilled" => pod_state::OUT_OF_MEMORY.to_owned(),
                ("Failed" | "StepFailed", _, Some(code)) => format!("exit code {code}"),
                _ => describe(succeeded_condition),
            };
            attempt.phase = RunPhase::Failed;
        }
        _ if attempt.exit_code.is_some()
            || pod.is_some_and(Object::is_terminating)
            || attempt.message.starts_with("cannot pull") =>
        {
            return Some(StepAttempt {
                phase: RunPhase::Running,
                message: String::new(),
                finished_at: None,
                ..attempt
            });
        }
        _ => return Some(attempt),
    }
    Some(StepAttempt { exit_code, finished_at: time("/completionTime").or(Some(Utc::now())), ..attempt })
}
