//! Tests the Tekton executor against Tekton's own custom resource definitions. The test writes the statuses that
//! Tekton's controller would.

use serde_json::{Value, json};

use crate::support::*;

fn install_definitions(yard: &Yard, folder: &std::path::Path) {
    let objects = yard.kubectl(&format!("create --dry-run=client -o json -f {}", folder.display())).ok().stdout;
    for mut definition in serde_json::Deserializer::from_str(&objects).into_iter::<Value>().map(Result::unwrap) {
        // Tekton's webhook, which converts from older versions, does not run here.
        definition["spec"]["conversion"] = json!({"strategy": "None"});
        yard.kubectl_with("apply --server-side", &[definition.to_string()]);
    }
    eventually("they are served", || yard.kubectl("get tasks,pipelines,pipelineruns,taskruns").code == Some(0));
}

fn succeeded_condition(status: &str, reason: &str) -> Value {
    json!([{"type": "Succeeded", "status": status, "reason": reason, "message": "", "lastTransitionTime": "2026-01-01T00:00:09Z"}])
}

fn finished_status(pod: &str, code: u8) -> Value {
    let (conditions, reason) = if code == 0 {
        (succeeded_condition("True", "Succeeded"), "Completed")
    } else {
        (succeeded_condition("False", "StepFailed"), "Error")
    };
    let step = json!({"name": "run", "container": "step-run", "terminationReason": reason, "terminated": {"exitCode": code, "reason": reason}});
    json!({"podName": pod, "conditions": conditions, "steps": [step], "startTime": "2026-01-01T00:00:00Z", "completionTime": "2026-01-01T00:00:09Z"})
}

fn report_task_run(yard: &Yard, prefix: &str, step: &str, status: Value) {
    let labels =
        json!({"towpath.dev/workflow-run": prefix, "tekton.dev/pipelineRun": prefix, "tekton.dev/pipelineTask": step});
    let name = format!("{prefix}-{step}");
    let run = json!({"apiVersion": "tekton.dev/v1", "kind": "TaskRun", "metadata": {"name": name, "labels": labels}, "spec": {"taskRef": {"name": name}}});
    yard.kubectl_with("create", &[run.to_string()]);
    yard.kubectl(&format!("patch taskrun {name} --subresource status --type merge -p {}", json!({"status": status})))
        .ok();
}

#[test]
fn a_run_becomes_tasks_and_a_pipeline_and_takes_their_status() {
    let Some(folder) = corpus("tekton") else { return };
    let yard = Yard::new();
    yard.kubectl("create namespace PROJECT-dev").ok();
    install_definitions(&yard, &folder);
    let _server = yard.controllers();
    let steps = "[{name: one, script: 'true', timeout: 1m, resources: {limits: {cpu: '1'}}}, {name: two, script: 'false', retries: 1}]";
    yard.kubectl_with(
        "create",
        &[custom_resource("WorkflowRun", "name: run", &format!("executor: tekton, steps: {steps}"))],
    );
    let prefix = yard.await_status("workflowrun/run", |status| status["pipelineRun"].is_string())["prefix"]
        .as_str()
        .unwrap()
        .to_owned();
    let second = yard.get(&format!("pipeline/{prefix}"))["spec"]["tasks"][1].clone();
    assert_eq!((&second["runAfter"], &second["retries"]), (&json!(["one"]), &json!(1)));
    assert_eq!(yard.get(&format!("task/{prefix}-one"))["spec"]["steps"][0]["computeResources"]["limits"]["cpu"], "1");
    assert!(!yard.has(&format!("secret/{prefix}-env-two")));

    let mut first = finished_status("one-pod", 0);
    first["results"] = json!([{"name": "outputs", "type": "string", "value": "size=3\n"}]);
    report_task_run(&yard, &prefix, "one", first);
    eventually("the second has the output", || {
        yard.secret_text(&format!("{prefix}-env-two"), "TOWPATH_OUTPUT_ONE_SIZE") == "3"
    });
    let mut retried = finished_status("two-pod-retry1", 4);
    retried["retriesStatus"] = json!([finished_status("two-pod", 3)]);
    report_task_run(&yard, &prefix, "two", retried);
    let status = yard.await_status("workflowrun/run", |status| status["phase"] == "Failed");
    assert_eq!(status["message"], "step two failed 2 times: exit code 4");
    assert_eq!((yard.get("tasks,pipelines,pipelineruns,taskruns"), yard.leftovers()), (Value::Null, vec![]));
}
