//! Tests workflows, whose steps run as Pods on the real node.

use serde_json::{Value, json};

use crate::support::*;

/// Returns one step of a workflow as YAML. `rest` holds any further keys of the step.
fn step(name: &str, script: &str, rest: &str) -> String {
    format!("  - {{name: {name}, image: 'busybox:1.35', script: {}, {rest}}}\n", json!(script))
}

fn workflow(world: &World, path: &str, steps: &[String]) {
    world.write(&format!("{path}.yaml"), &format!("steps:\n{}", steps.concat()));
}

fn start(site: &Site, name: &str) -> String {
    site.towpath(&format!("workflow run {name} -o json")).ok().json()["id"].as_str().unwrap().to_owned()
}

fn site_with(prepare: impl FnOnce(&mut Site)) -> Site {
    let mut site = Site::new(&["dev: deployment"]);
    site.pin("dev", "web", "HEAD");
    prepare(&mut site);
    site.push();
    site.start();
    eventually("the stage is there", || site.live("dev") == "0");
    site
}

#[test]
fn a_workflow_gates_a_delivery_with_its_facts_files_outputs_and_masked_secrets() {
    if !has_node() {
        return;
    }
    let mut site = Site::new(&["dev: deployment, test {odd: '$(HOME) `id`'}", "prod: deployment"]);
    workflow(&site, "workflows/test", &[step("weaker", "exit 1", "")]);
    let facts =
        "echo $TOWPATH_STAGE/$TOWPATH_SERVICE@$TOWPATH_VERSION \"$TOWPATH_PROPERTY_ODD\" $TOWPATH_SERVICE_URL $PASSWORD
        test ! -e /var/run/secrets/kubernetes.io
        echo verdict=$(cat $TOWPATH_FILES/verdict) >$TOWPATH_OUTPUTS";
    let steps = [
        step(
            "judge",
            "echo it is $TOWPATH_OUTPUT_READ_VERDICT; test $TOWPATH_OUTPUT_READ_VERDICT = good || exit 7",
            "dependsOn: [read]",
        ),
        step("read", facts, "secrets: [{name: db, key: password, env: PASSWORD}]"),
    ];
    workflow(&site, "services/web/workflows/test", &steps);
    let service = object("v1", "Service", "web", "spec: {ports: [{port: 81}]}");
    site.write("services/web/manifests/more.yaml", &[service, secret("db", "password: hunter2-hidden")].join("---\n"));
    site.start();
    site.write("services/web/verdict", "good");
    site.tag("1.0.0");
    site.await_run("prod delivery 1.0.0", "pass");
    let good = site.await_run("dev delivery 1.0.0", "pass")["tasks"][1]["workflow"].as_str().unwrap().to_owned();
    let facts = site.fill("read | dev/web@1.0.0 $(HOME) `id` http://web.PROJECT-dev:81 ***");
    site.towpath(&format!("logs {good} -f")).ok().says(&facts).says("judge | it is good").omits("hunter2");

    site.write("services/web/verdict", "bad");
    site.tag("1.1.0");
    let failed = site.await_run("dev delivery 1.1.0", "fail");
    assert!(
        failed["message"].as_str().unwrap().contains("step judge failed: exit code 7, after: it is bad"),
        "{failed}"
    );
    site.towpath(&format!("logs {} -f", failed["id"].as_str().unwrap())).fails().says("it is bad");
    assert_eq!(site.live("prod"), "1.0.0");
    site.towpath("workflow run test --stage dev --version 1.0.0 --wait").ok().says("it is good");
    eventually("nothing is left", || site.leftovers().is_empty());
}

#[test]
fn each_failure_is_named_as_what_it_is() {
    if !has_node() {
        return;
    }
    let cases = [
        ("pull", "  - {name: it, image: 'Not An Image'}\n".to_owned(), "cannot pull the image Not An Image"),
        (
            "large",
            step("it", "true", "timeout: 2s, resources: {requests: {cpu: '500'}}"),
            "its Pod cannot be scheduled: 0/1 nodes",
        ),
        (
            "memory",
            step("it", "exec tail /dev/zero", "resources: {limits: {memory: 32Mi}}"),
            "it ran out of memory at its limit of 32Mi",
        ),
        ("slow", step("it", "trap exit TERM; sleep 600 & wait", "timeout: 3s"), "step it failed: timed out after 3s"),
        ("again", step("it", "echo no luck; exit 3", "retries: 1"), "failed 2 times: exit code 3, after: no luck"),
        ("secret", step("it", "true", "secrets: [{name: absent}]"), "absent, which does not exist"),
        ("command", "  - {name: it, image: 'busybox:1.35', command: [nonesuch]}\n".to_owned(), "it cannot start"),
    ];
    let site = site_with(|site| {
        for (name, step, _) in &cases {
            workflow(site, &format!("workflows/{name}"), std::slice::from_ref(step));
        }
    });
    let ids: Vec<String> = cases.iter().map(|(name, ..)| start(&site, name)).collect();
    for (id, (_, _, said)) in ids.iter().zip(&cases) {
        site.towpath(&format!("logs {id} -f")).fails().says(said);
    }
    site.towpath("workflow run agian").fails().says("did you mean `again`?");
    eventually("nothing is left", || site.leftovers().is_empty());
}

#[test]
fn a_live_log_outlasts_a_kill_and_a_cancel_and_is_archived_on_s3() {
    if !has_node() {
        return;
    }
    let mut site = site_with(|site| {
        workflow(site, "workflows/long", &[step("wait", "trap exit TERM; echo begun; sleep 600 & wait", "")]);
        site.use_postgres();
        let access =
            [("ENDPOINT", setting("TOWPATH_TEST_S3_URL")), ("SECRET_ACCESS_KEY", setting("TOWPATH_TEST_S3_KEY"))];
        let fixed = [("ACCESS_KEY_ID", "towpath".to_owned())];
        for (name, value) in access.into_iter().chain(fixed) {
            site.world.set(&format!("AWS_{name}"), value);
        }
        site.flags += " --log-store s3://logs/PROJECT";
    });
    let first = start(&site, "long");
    let second = start(&site, "long");
    let mut follower = Background::start(&site, &format!("towpath logs {first} -f"));
    follower.await_log("wait | begun");
    site.towpath(&format!("workflow cancel {first}")).ok();
    eventually("it has ended", || follower.has_ended());
    assert_eq!(follower.log().matches("begun").count(), 1, "{}", follower.log());
    assert!(follower.log().contains("Cancelled: cancelled by"), "{}", follower.log());

    eventually("the second runs", || site.towpath(&format!("logs {second}")).ok().stdout.contains("begun"));
    let pod = site.kubectl("get pods -o name").stdout;
    site.start();
    site.towpath(&format!("logs {second}")).ok().says("Running");
    assert_eq!(site.kubectl("get pods -o name").stdout, pod);
    site.kubectl(&format!("delete workflowrun PROJECT.{second} -n towpath-system --timeout 100s")).ok();
    site.towpath(&format!("logs {second} -f")).fails().says("wait | begun").says("Cancelled");
    let (_, record) = site.api(&site.fill(&format!("GET /api/v1/projects/PROJECT/workflows/{second}")), &Value::Null);
    assert!(record["status"]["steps"][0]["attempts"][0]["log"].as_str().unwrap().starts_with("s3://logs/"), "{record}");
    assert_eq!(site.leftovers(), [""; 0]);
}

#[test]
fn a_run_needs_no_server_and_one_made_with_kubectl_works_too() {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.service("web", &[object("v1", "ServiceAccount", "tester", "")]);
    let steps =
        step("it", "echo $TOWPATH_PROPERTY_WORD; test -s /var/run/secrets/kubernetes.io/serviceaccount/token", "");
    world.write("workflows/test.yml", &format!("\u{feff}serviceAccountName: tester\r\nsteps:\r\n{steps}"));
    world.sync();
    world.towpath("workflow run test --property word=hello").ok().says("it | hello");
    assert_eq!(world.leftovers(), [""; 0]);

    let _server = world.serve(".");
    let run = |name: &str, rest: &str| {
        custom_resource(
            "WorkflowRun",
            &format!("name: {name}"),
            &format!("steps: [{{name: it, image: 'busybox:1.35', command: [echo, '$(HOME)']}}], {rest}"),
        )
    };
    world.kubectl_with("create", &[run("own", ""), run("elsewhere", "target: {namespace: default}")]);
    eventually("it has succeeded", || world.get("workflowrun/own")["status"]["phase"] == "Succeeded");
    eventually("the other is refused", || world.get("workflowrun/elsewhere")["status"]["phase"] == "Failed");
    assert!(world.get("workflowrun/own")["status"]["steps"][0]["attempts"][0]["log"].is_string());
    assert_eq!(world.leftovers(), [""; 0]);
}

#[test]
fn an_alert_starts_a_remediation_that_tries_each_action_in_turn() {
    if !has_node() {
        return;
    }
    let site = site_with(|site| {
        let again = "triggeredOn: [{event: dev.remediation.finished, selector: {match: {evaluation.result: fail}}}]";
        let tasks = "tasks: [{name: get-action}, {name: action}, {name: evaluation, properties: {timeframe: 1s}}]";
        site.write(
            "shipyard.yaml",
            &format!("{}        - {{name: remediation, {again}, {tasks}}}\n", site.read("shipyard.yaml")),
        );
        let actions = "[{action: scaling, value: '1'}, {action: toggle, value: {Promotion: 'off'}}]";
        site.write(
            "services/web/remediation.yaml",
            &format!("spec: {{remediations: [{{problemType: Slow, actionsOnOpen: {actions}}}]}}\n"),
        );
        site.objective("vector(30)");
        workflow(
            site,
            "workflows/action",
            &[step("any", "echo $TOWPATH_PROBLEM $TOWPATH_ACTION $TOWPATH_ACTION_VALUE", "")],
        );
        workflow(site, "workflows/action-scaling", &[step("scale", "echo by $TOWPATH_ACTION_VALUE", "")]);
    });
    let alert = |labels: Value| json!({"status": "firing", "labels": labels, "startsAt": "2026-01-01T00:00:00Z", "fingerprint": "1"});
    let alerts =
        [alert(json!({"alertname": "Slow", "stage": "dev", "service": "web"})), alert(json!({"alertname": "Other"}))];
    let send =
        || site.api(&site.fill("POST /api/v1/projects/PROJECT/alerts"), &json!({"version": "4", "alerts": alerts})).1;
    let answer = send();
    assert!(
        answer["runs"][0]["sequence"] == "remediation"
            && answer["ignored"][0].as_str().unwrap().contains("lacks the label"),
        "{answer}"
    );
    eventually("the loop has ended", || {
        site.runs("")[0]["message"] == "get-action: every action for `Slow` has been tried"
    });
    let logs: Vec<String> = site.runs("")[1..3]
        .iter()
        .map(|run| site.towpath(&format!("logs {}", run["id"].as_str().unwrap())).ok().stdout)
        .collect();
    assert_eq!(logs, ["any | Slow toggle {\"Promotion\":\"off\"}\n", "scale | by 1\n"]);
    assert_eq!(send()["runs"], json!([]));
}

#[test]
#[ignore = "long"]
fn a_claimed_environment_is_given_to_the_steps_and_destroyed_after() {
    let yard = Yard::new();
    let module = yard.module(MODULE);
    let _server = yard.controllers();
    yard.kubectl_with(
        "create",
        &[custom_resource("ClusterClass", "name: pool, labels: {pool: PROJECT}", &format!("maximum: 1, {module}"))],
    );
    let spec = "claim: {matchLabels: {pool: PROJECT}}, steps: [{name: it, image: 'busybox:1.35', script: 'true'}]";
    yard.kubectl_with("create", &[custom_resource("WorkflowRun", "name: run", spec)]);
    // This cluster has no node, so the Pod stays as it was made.
    let prefix =
        yard.await_status("workflowrun/run", |status| status["steps"][0]["attempts"].is_array())["prefix"].clone();
    let variables = format!("{}-env-it", prefix.as_str().unwrap());
    assert_eq!(
        (yard.secret_text(&variables, "TOWPATH_OUTPUT_PASSWORD"), yard.things().len()),
        (yard.fill("hunter2-PROJECT"), 1)
    );
    yard.kubectl("delete workflowrun run --timeout 100s").ok();
    eventually("the environment is destroyed", || yard.get("terraformstates").is_null());
    assert_eq!((yard.leftovers(), yard.things()), (vec![], vec![]));
}

#[test]
fn a_mistake_in_a_workflow_is_named_with_its_line() {
    let world = World::with_no_cluster();
    world.service("web", &[config_map("web", "0")]);
    workflow(
        &world,
        "workflows/test",
        &[step("one", "true", "dependsOn: [two]"), step("two", "true", "dependsOn: [one, tree]")],
    );
    workflow(&world, "stages/dev/workflows/load", &[step("one", "true", "retry: 2")]);
    world
        .towpath("validate")
        .fails()
        .says("waits for itself")
        .says("no step `tree`")
        .says("test.yaml:3")
        .says("load.yaml:2");
}

#[test]
#[ignore = "long"]
fn hundreds_of_runs_with_cancels_and_kills_leave_nothing_but_their_logs() {
    if !has_node() {
        return;
    }
    let mut site = site_with(|site| {
        workflow(site, "workflows/count", &[step("say", "echo run $TOWPATH_PROPERTY_NUMBER", "")]);
        site.flags += " --workflow-runs 8";
    });
    let mut seed = 7u64;
    let mut ids = Vec::new();
    let mut roll = |sides: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % sides
    };
    let open = |site: &Site| {
        site.towpath("workflow list --open --limit 500 -o json").ok().json()["workflows"].as_array().unwrap().len()
    };
    for number in 0..300 {
        ids.push(start(&site, &format!("count --property number={number}")));
        match roll(30) {
            0 => site.start(),
            1..6 => {
                let recent = ids.len().saturating_sub(1 + roll(12) as usize);
                site.towpath(&format!("workflow cancel {}", ids[recent])).ok();
            }
            _ => {}
        }
        eventually("there is room", || open(&site) < 12);
    }
    eventually("all have ended", || open(&site) == 0);
    eventually("nothing is left", || site.leftovers().is_empty());
    let mut cancelled = 0;
    for (number, id) in ids.iter().enumerate() {
        let log = site.towpath(&format!("logs {id} -o json")).ok().json();
        match log["phase"].as_str().unwrap() {
            "Succeeded" => {
                assert_eq!(log["parts"], json!([{"step": "say", "attempt": 1, "lines": [format!("run {number}")]}]))
            }
            phase => (assert_eq!(phase, "Cancelled", "{log}"), cancelled += 1).1,
        }
    }
    assert!((10..100).contains(&cancelled), "{cancelled}");
}
