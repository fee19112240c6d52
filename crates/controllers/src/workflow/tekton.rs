//! The executor that hands a run to Tekton: a Task for each step, a Pipeline, and a PipelineRun.
//!
//! No variable's value is in any of them, so Tekton substitutes nothing there. A Task's Pod waits for the Secret that
//! holds its variables, which is made once the steps before it have their outputs.

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};

use super::executor::{Executor, Observed};
use super::supplies::Supplies;
use super::{Site, container, longest_life, pod_state};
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

fn verdict(status: &Value) -> &Value {
    status.items("/conditions").iter().find(|found| found["type"] == "Succeeded").unwrap_or(&Value::Null)
}

impl Executor for Tekton {
    /// Tekton hands a PipelineRun's labels on to its TaskRuns and their Pods.
    async fn observe(&self, site: &Site<'_>) -> Result<Observed> {
        let Some(run) = site.made(kind("PipelineRun")).await?.pop() else { return Ok(Observed::default()) };
        let (task_runs, pods) = (site.made(kind("TaskRun")).await?, site.made(Resource::pods()).await?);
        let mut seen = Observed::default();
        for step in &site.spec.steps {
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
            seen.spent.extend(is_stuck.then(|| step.name.clone()).filter(|_| {
                verdict(&task_run["status"])["status"] != "False" || verdict(&run["status"])["status"] == "False"
            }));
            seen.attempts.insert(step.name.clone(), attempts.into_iter().map(Some).collect());
        }
        let overall = verdict(&run["status"]);
        seen.failure = (overall["status"] == "False").then(|| said(overall));
        seen.delay = (overall.is_null() && run.created_at().is_some_and(|time| Utc::now() > time + USUAL_DELAY))
            .then(|| "Tekton's controller has not taken it up".to_owned());
        Ok(seen)
    }

    async fn start(
        &self,
        site: &Site<'_>,
        supplies: &Supplies,
        status: &mut WorkflowStatus,
        _: &Observed,
        _: &[(usize, usize)],
    ) -> Result<()> {
        if status.pipeline_run.is_some() {
            let deleted = || Problem::new("someone has deleted its PipelineRun").hint("run it again");
            return site.made(kind("PipelineRun")).await?.pop().map(drop).ok_or_else(deleted);
        }
        site.cluster.discover().await.map_err(|error| error.while_trying("find Tekton"))?;
        require_tekton(&site.cluster.discovery())?;
        let mut tasks = Vec::new();
        for (index, step) in site.spec.steps.iter().enumerate() {
            let mut container = container::of(site, step, &format!("/tekton/results/{RESULT}"));
            if let Some(resources) = container.remove("/resources") {
                container["computeResources"] = resources;
            }
            // A Task's own timeout would delete the Pod, and its log with it.
            if let Some(timeout) = pod_state::step_timeout(step) {
                container["timeout"] = format!("{}ms", timeout.as_millis()).into();
            }
            container["name"] = "run".into();
            let spec = json!({"steps": [container], "volumes": container::volumes(site, supplies, step), "results": [{"name": RESULT, "type": "string"}]});
            site.make(site.cluster, kind("Task"), &site.name(&step.name), json!({"spec": spec})).await?;
            let after: Vec<&str> =
                site.spec.needs(index).into_iter().map(|need| site.spec.steps[need].name.as_str()).collect();
            tasks.push(compact(&json!({"name": step.name, "taskRef": {"kind": "Task", "name": site.name(&step.name)}, "runAfter": after, "retries": step.retries})));
        }
        site.make(site.cluster, kind("Pipeline"), &site.prefix, json!({"spec": {"tasks": tasks}})).await?;
        let spec = json!({
            "pipelineRef": {"name": site.prefix},
            "timeouts": {"pipeline": format!("{}s", longest_life(site.spec).as_secs())},
            "taskRunTemplate": {"serviceAccountName": container::account(site), "podTemplate": container::pod_settings(site)},
        });
        let run = json!({"metadata": {"annotations": container::annotations()}, "spec": compact(&spec)});
        site.make(site.cluster, kind("PipelineRun"), &site.prefix, run).await?;
        status.pipeline_run = Some(site.prefix.clone());
        Ok(())
    }

    async fn remove(&self, site: &Site<'_>) -> Result<bool> {
        for run in site
            .made(kind("PipelineRun"))
            .await?
            .iter()
            .filter(|run| !matches!(verdict(&run["status"]).text("/status"), "True" | "False"))
        {
            site.cluster.objects(kind("PipelineRun")).patch(run, json!({"spec": {"status": "Cancelled"}})).await?;
        }
        // In this order, so that Tekton makes nothing anew.
        for resource in [kind("PipelineRun"), kind("TaskRun"), Resource::pods(), kind("Pipeline"), kind("Task")] {
            if !site.remove(site.cluster, resource, &site.target.namespace).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn said(condition: &Value) -> String {
    format!("Tekton says {}: {:.500}", condition.text("/reason"), condition.text("/message"))
}

/// From a TaskRun's status. Tekton says whether it has ended, and its Pod why. `None` until it has begun.
fn attempt(status: &Value, pods: &[Value], step: &Step) -> Option<StepAttempt> {
    let (verdict, name, ran) = (verdict(status), status.text("/podName"), status.at("/steps/0"));
    let pod = pods.iter().find(|pod| pod.name() == name);
    let time = |pointer: &str| status.text(pointer).parse().ok();
    let mut attempt = match pod {
        Some(pod)
            if pod_state::container(pod).at("/state/waiting").is_null() && !pod_state::container(pod).is_null() =>
        {
            pod_state::attempt(pod, &Step { timeout: None, ..step.clone() }, Utc::now())
        }
        Some(pod) => pod_state::attempt(pod, step, Utc::now()),
        None if name.is_empty() && verdict["status"] != "False" => return None,
        None => StepAttempt { pod: name.to_owned(), started_at: time("/startTime"), ..StepAttempt::default() },
    };
    let exit_code = ran.number("/terminated/exitCode");
    match verdict.text("/status") {
        "True" => {
            (attempt.phase, attempt.message) = (RunPhase::Succeeded, String::new());
            let result = status.items("/results").iter().find(|result| result["name"] == RESULT);
            pod_state::read_outputs(&mut attempt, result.map_or("", |result| result.text("/value")));
        }
        "False" => {
            attempt.message = match (verdict.text("/reason"), pod_state::step_timeout(step), exit_code) {
                (_, Some(timeout), _) if ran["terminationReason"] == "TimeoutExceeded" => {
                    pod_state::timed_out(timeout, "")
                }
                ("TaskRunImagePullFailed", ..) => format!("cannot pull the image: {:.500}", verdict.text("/message")),
                _ if attempt.phase == RunPhase::Failed && attempt.exit_code.is_some() => attempt.message,
                _ if ran.text("/terminated/reason") == "OOMKilled" => pod_state::OUT_OF_MEMORY.to_owned(),
                ("Failed" | "StepFailed", _, Some(code)) => format!("exit code {code}"),
                _ => said(verdict),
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
