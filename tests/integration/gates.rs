//! What judges a version: objectives, approvals and outside executors.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

/// Has the sandbox's Prometheus scrape this text, under the project's name as the job.
fn expose(site: &Site, metrics: &'static str) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let targets = json!([{"targets": [listener.local_addr().unwrap().to_string()], "labels": {"job": site.project}}]);
    std::fs::write(
        format!("{}/{}.json", setting("TOWPATH_TEST_PROMETHEUS_TARGETS"), site.project),
        targets.to_string(),
    )
    .unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\ncontent-type: text/plain\r\n\r\n{metrics}");
        }
    });
    let query = format!(
        "curl -sG {}/api/v1/query --data-urlencode query=latency{{job='PROJECT'}}",
        setting("TOWPATH_TEST_PROMETHEUS_URL")
    );
    eventually("Prometheus has scraped it", || site.run(&query).stdout.contains("\"value\""));
}

#[test]
fn scraped_values_are_scored_against_targets_and_baselines() {
    let site = Site::serving(&["dev: deployment, evaluation {timeframe: 2s; timeout: 60s}"]);
    expose(&site, "latency{version=\"1.0.0\"} 100\nlatency{version=\"1.1.0\"} 115\nlatency{version=\"1.2.0\"} 400\n");
    let objective = "{sli: latency, displayName: Latency, pass: [{criteria: ['<=+10%', '<600']}], warning: [{criteria: ['<=+20%']}]}";
    site.write(
        "base/slo.yml",
        &format!("\u{feff}objectives: [{objective}]\r\ntotal_score: {{pass: 90%, warning: 50%}}\r\n"),
    );
    site.write("base/prometheus/sli.yaml", "indicators: {latency: vector(0), other: vector(0)}\n");
    site.write(
        "stages/dev/prometheus/sli.yaml",
        "indicators:\n  latency: max(latency{job=\"PROJECT\",version=\"$VERSION\"})\n",
    );
    site.tag("1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    site.tag("1.1.0");
    let run = site.await_run("dev delivery 1.1.0", "warning");
    site.towpath(&format!("history {}", run["id"].as_str().unwrap()))
        .ok()
        .says("Latency    115    <=+10% (110) and <600  <=+20% (120)  100       warning");
    site.tag("1.2.0");
    assert_eq!(
        site.await_run("dev delivery 1.2.0", "fail")["message"],
        "evaluation: score 0%, and 90% passes: latency is 400"
    );
    site.towpath("deploy web 1.2.0 --wait").fails();
    site.tag("1.3.0");
    assert!(
        site.await_run("dev delivery 1.3.0", "fail")["message"].as_str().unwrap().contains("the query gives no data")
    );
}

#[test]
fn missing_data_never_passes() {
    let mut site = Site::serving(&["dev: evaluation {timeframe: 1s}"]);
    for (version, query, why) in
        [("1", "vector(0)/0", "gives NaN"), ("2", "scalar(vector(1))", "a scalar"), ("3", "sum(", "refuses the query")]
    {
        site.objective(query);
        site.tag(version);
        assert!(site.await_run(&format!("dev delivery {version}"), "fail")["message"].as_str().unwrap().contains(why));
    }
    site.objective("vector(1)");
    let objectives =
        ["errors", "errors", "errors", "absent"].map(|sli| format!("{{sli: {sli}, pass: [{{criteria: ['<10']}}]}}"));
    let lenient = format!("objectives: [{}]\ntotal_score: {{pass: 70%, warning: 50%}}\n", objectives.join(", "));
    site.write("services/web/slo.yaml", &lenient);
    site.write("base/prometheus/sli.yaml", "indicators: {absent: no_such_metric}\n");
    site.tag("3.1");
    assert!(site.await_run("dev delivery 3.1", "fail")["message"].as_str().unwrap().contains("absent has no value"));
    site.objective("vector(1)");
    site.write(
        "stages/dev/stage.yaml",
        &format!(
            "prometheus: {{url: '{}/wrong'}}\n",
            setting("TOWPATH_TEST_PROMETHEUS_URL").replace("//", "//user:hunter2@")
        ),
    );
    site.tag("4");
    site.await_run("dev delivery 4", "fail");
    site.towpath("history -o json").ok().says("it answered 404").omits("hunter2");
    site.remove("stages/dev/stage.yaml");
    site.push();
    site.world.set("TOWPATH_PROMETHEUS_URL", "");
    site.start();
    site.towpath("deploy web 4 --wait").fails().says("no Prometheus to measure it");
}

#[test]
fn an_evaluation_waits_for_a_prometheus_that_is_overloaded_or_answers_in_part() {
    let whole = json!({"status": "success", "data": {"resultType": "vector", "result": [{"value": [0, "1"]}]}});
    let mut partial = whole.clone();
    partial["isPartial"] = true.into();
    let reply = Arc::new(Mutex::new((429, json!({"status": "error", "error": "too many outstanding requests"}))));
    let current = reply.clone();
    let prometheus = Http::serve(move |_| {
        let (code, body) = current.lock().unwrap().clone();
        Answer::new(code, body)
    });
    let site = Site::serving(&["dev: evaluation {timeframe: 1s}", "prod: evaluation {timeframe: 1s; timeout: 2s}"]);
    let always_partial = partial.clone();
    let incomplete = Http::serve(move |_| Answer::new(200, &always_partial));
    site.write("stages/dev/stage.yaml", &format!("prometheus: {{url: '{}'}}\n", prometheus.url));
    site.write("stages/prod/stage.yaml", &format!("prometheus: {{url: '{}'}}\n", incomplete.url));
    site.objective("vector(1)");
    site.tag("1");
    let await_message = |words: &str| {
        eventually(words, || site.runs("--open").iter().any(|run| run["message"].as_str().unwrap().contains(words)))
    };
    await_message(&format!("evaluation is waiting for Prometheus at {}: it answered 429", prometheus.url));
    *reply.lock().unwrap() = (200, partial);
    await_message("the answer is partial");
    *reply.lock().unwrap() = (200, whole);
    site.await_run("dev delivery 1", "pass");
    assert!(site.await_run("prod delivery 1", "fail")["message"].as_str().unwrap().contains("the answer is partial"));
}

#[test]
fn a_task_that_nothing_can_run_fails_and_validate_says_so_beforehand() {
    let site = Site::serving(&["dev: deployment, test", "production: deployment"]);
    let warning = "nothing can run the task `test` in dev for web, so it will fail";
    site.towpath("validate").ok().says("shipyard.yaml:13").says(warning);
    site.towpath("publish web 1").ok().says(warning);
    assert!(site.await_run("dev delivery 1", "fail")["message"].as_str().unwrap().contains("nothing runs it"));
    assert!(site.runs("--stage production").is_empty());

    site.write("project.yaml", "executors: []\n");
    site.towpath("validate").fails().says(warning);
    site.write("project.yaml", "executors: [test]\n");
    site.towpath("validate").ok().omits("nothing can run");
    site.remove("project.yaml");
    site.write("services/web/workflows/test.yaml", "steps: [{name: it, script: 'true'}]\n");
    site.towpath("validate").ok().omits("nothing can run");
}

fn token(site: &Site, flags: &str) -> String {
    site.towpath(&format!("token create {flags}")).ok().stdout.trim().to_owned()
}

#[test]
fn production_waits_for_both_regions_and_heeds_their_newest_results() {
    let mut site = Site::new(&["dev: deployment"]);
    let stage = |name: &str, triggers: &str, tasks: &str| {
        format!("  - {{name: {name}, sequences: [{{name: delivery, triggeredOn: [{triggers}], tasks: [{tasks}]}}]}}\n")
    };
    let stages = [
        stage("eu", "", "{name: deployment}"),
        stage("us", "", "{name: approval}, {name: deployment}"),
        stage(
            "prod",
            "{event: eu.delivery.finished}, {event: us.delivery.finished}",
            "{name: approval}, {name: deployment}",
        ),
    ];
    let head = "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: PROJECT}\nspec:\n  stages:\n";
    site.write("shipyard.yaml", &(head.to_owned() + &stages.concat()));
    site.push();
    site.start();
    site.tag("1.0.0");
    site.await_run("prod delivery 1.0.0", "waitingForUpstream");
    site.towpath("history --open").ok().says("waiting for 1.0.0 to pass us.delivery");
    let regional = token(&site, "regional --role deployer --stage us");
    site.towpath_as(&regional, "sequence abort --service web --stage us").fails().says("deployer in stage prod");
    site.towpath("approve web 1.0.0 --stage us").ok();
    site.await_run("prod delivery 1.0.0", "waitingForApproval");
    assert_eq!(site.runs("--stage prod").len(), 1);

    site.towpath("deploy web 1.0.0 --stage us --only").ok();
    site.towpath("reject web 1.0.0 --stage us --reason flaky").ok();
    site.towpath("approve web 1.0.0 --stage prod").fails().says("no approval waits");
    site.towpath("history --stage prod").ok().says("delivery failed in us").says("flaky");

    site.tag("1.1.0");
    site.await_run("prod delivery 1.1.0", "waitingForUpstream");
    site.towpath("deploy web 1.1.0 --stage prod").ok();
    site.towpath("approve web 1.1.0 --stage prod").ok();
    let id = site.await_run("prod delivery 1.1.0", "pass")["id"].as_str().unwrap().to_owned();
    Browser::sign_in(&site).open(&format!("runs/{id}")).says("Bypassed the wait for</dt><dd>eu, us");
    site.towpath("history --version 1.1.0").ok().says("bypassed the wait for eu.delivery, us.delivery");
    site.towpath("history --events").ok().says("test (admin) bypassed the wait");
}

#[test]
fn an_unsigned_tag_needs_two_approvers_who_are_told_why_nothing_moves_yet() {
    let site = Site::serving(&["prod: approval, deployment"]);
    let freeze = "freeze: [{from: 2020-01-01, until: 2999-01-01, timeZone: UTC, reason: audit}]";
    site.write("stages/prod/stage.yaml", &format!("separateApprover: true\n{freeze}\n"));
    site.tag("1");
    site.await_run("prod delivery 1", "waitingForApproval");
    // Publishing the same files again does not make anyone their author.
    let pipeline = token(&site, "pipeline --role deployer");
    let server = format!("--server http://{}", site.server().address());
    site.towpath_as(&pipeline, &format!("publish web 1 {server}")).ok().says("published already");

    let [ann, bob] = ["ann", "bob"].map(|name| token(&site, &format!("{name} --role approver")));
    site.towpath_as(&ann, "approve web 1 --stage prod").ok().says("it needs a second approver");
    site.towpath_as(&ann, "approve web 1 --stage prod").fails().says("has approved it already");
    site.await_run("prod delivery 1", "waitingForApproval");
    site.towpath("sequence pause --service web").ok();
    let id = site.runs("")[0]["id"].as_str().unwrap().to_owned();
    let dialog = Browser::sign_in(&site).open(&format!("actions/approve?run={id}"));
    dialog.says("the run is paused by test (admin)").says("prod is frozen until");
    site.towpath_as(&bob, "approve web 1 --stage prod")
        .ok()
        .says("Nothing will happen yet: the run is paused by test (admin)")
        .says("prod is frozen until 2999-01-01T00:00:00Z (audit)");
    let run = site.await_run("prod delivery 1", "paused");
    assert_eq!(run["tasks"][0]["message"], "approved by ann (token) and bob (token)");
}

#[test]
fn a_role_in_one_stage_neither_sets_back_nor_reads_another() {
    let site = Site::serving(&["dev: deployment", "staging: deployment, scan", "production: approval, deployment"]);
    let scan = |result: &str| {
        let data = json!({"result": result, "message": "private-line", "scan": {"report": "private-line"}});
        assert_eq!(answer(&site, &open_task(&site, "scan"), "finished", "scanner", data), 200);
    };
    for version in ["1.0.0", "1.1.0"] {
        site.tag(version);
        scan("warning");
        site.await_run(&format!("production delivery {version}"), "waitingForApproval");
    }
    let developer = token(&site, "developer --role deployer --stage dev");
    site.towpath_as(&developer, "rollback web --stage dev").fails().says(
        "it would abort the delivery of 1.1.0 in production, and that needs the role deployer in stage production",
    );
    site.towpath_as(&developer, "deploy web 1.0.0").fails().says("it would replace the newer 1.1.0 in staging");
    site.towpath_as(&developer, "deploy web 1.0.0 --stage dev --only --wait").ok();
    assert_eq!([site.live("dev"), site.live("staging")], ["1.0.0", "1.1.0"]);
    site.await_run("production delivery 1.1.0", "waitingForApproval");

    site.tag("1.2.0");
    scan("fail");
    let failed = site.await_run("staging delivery 1.2.0", "fail");
    site.pull();
    site.write(
        "stages/staging/web/manifests/broken.yaml",
        "{apiVersion: private-line/v1, kind: X, metadata: {name: x}}",
    );
    site.push();
    let read = |token: &str, path: &str| {
        site.curl(&format!("-H x-token:{token}"), &format!("/api/v1/projects/PROJECT/{path}"), "").says("\n200")
    };
    eventually("the status quotes it", || read(TOKEN, "board").stdout.contains("private-line/v1"));
    let insider = token(&site, "insider --role viewer --stage staging");
    for path in ["runs", &format!("runs/{}", failed["id"].as_str().unwrap()), "events?limit=500", "board"] {
        read(&insider, path).says("private-line");
        read(&developer, path).omits("private-line").says("the details need the role viewer in staging");
    }
    let stream = format!("http://{}/api/v1/projects/PROJECT/events/stream", site.server().address());
    let listen = format!("curl -sSN --max-time 200 -o /dev/stderr -H x-token:{developer} -H last-event-id:0 {stream}");
    let heard = Background::start(&site, &listen);
    heard.await_log("delivery fail; the details need the role viewer in staging");
    assert!(!heard.log().contains("private-line"));
}

#[test]
fn every_objective_in_the_corpus_loads_and_its_queries_parse() {
    let Some(corpus) = corpus("slo") else { return };
    let site = Site::new(&["dev: evaluation {timeframe: 1s}"]);
    let files = |folder: &str| {
        std::fs::read_dir(corpus.join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some_and(|ending| ending != "tsv"))
    };
    for (name, file) in [("slo", "slo.yaml"), ("sli-prometheus", "prometheus/sli.yaml")] {
        for (number, path) in files(name).enumerate() {
            site.manifests(&format!("{name}{number}"), &[config_map("any", "1")]);
            site.write(&format!("services/{name}{number}/{file}"), &std::fs::read_to_string(path).unwrap());
        }
    }
    site.towpath("validate").ok().says("nothing defines the indicator");

    let mut site = site;
    let built_in = ["throughput", "error_rate", "response_time_p95"].map(|name| format!("{{sli: {name}}}")).join(", ");
    site.write(
        "services/web/slo.yaml",
        &format!("filter: {{handler: '=~.+Items'}}\nobjectives: [{built_in}]\ntotal_score: {{pass: 90}}\n"),
    );
    site.start();
    site.tag("1");
    assert_eq!(
        site.await_run("dev delivery 1", "fail")["message"].as_str().unwrap().matches("gives no data").count(),
        3
    );
}

#[test]
fn an_approval_follows_the_result_blocks_no_newer_version_and_can_reject() {
    let site = Site::serving(&[
        "dev: evaluation {timeframe: 1s}",
        "production: approval {pass: automatic; warning: manual}, deployment, undo",
    ]);
    site.objective("vector(15)");
    ["1.0.0", "1.2.0"].into_iter().for_each(|version| site.tag(version));
    site.await_run("production delivery 1.2.0", "waitingForApproval");
    site.objective("vector(1)");
    site.tag("1.1.0");
    assert_eq!(site.await_run("production delivery 1.1.0", "pass")["tasks"][0]["message"], "automatic after a pass");
    site.await_run("production delivery 1.0.0", "aborted");
    site.towpath("reject web 1.2.0 --stage production --reason slow").ok().says("rejected by test (admin): slow");
    assert_eq!(site.await_run("production undo 1.2.0", "finished")["tasks"][0]["state"], "skipped");
    assert_eq!(site.live("production"), "1.1.0");
}

fn open_task(site: &Site, task: &str) -> Value {
    let mut event = Value::Null;
    eventually(&format!("{task} is open"), || {
        event = site
            .api(
                &format!("GET /api/controlPlane/v1/event/triggered/sh.keptn.event.{task}.triggered?project=PROJECT"),
                &Value::Null,
            )
            .1["events"][0]
            .clone();
        !event.is_null()
    });
    event
}

fn answer(site: &Site, task: &Value, phase: &str, source: &str, data: Value) -> u16 {
    let kind = task["type"].as_str().unwrap().replace("triggered", phase);
    let event = json!({"type": kind, "source": source, "triggeredid": task["id"], "shkeptncontext": task["shkeptncontext"], "data": data});
    site.api("POST /api/v1/event", &event).0
}

#[test]
fn outside_executors_take_tasks_by_cloudevents_across_a_restart() {
    let mut site = Site::new(&["dev: deployment, test {teststrategy: functional}, scan, silent {timeout: 1s}"]);
    site.manifests("web", &[object("v1", "Service", "web", "spec: {ports: [{port: 80}]}")]);
    site.tag_as_it_is("1.0.0");
    site.start();
    assert_eq!(
        site.api("GET /api/controlPlane/v1/event/triggered/sh.keptn.event.test.triggered", &Value::Null).1["totalCount"],
        0
    );
    site.start();
    let data = json!({"project": site.project, "service": "web", "version": "1.0.0", "labels": {"build": "7"}});
    let (code, started) = site.api(
        "POST /api/v1/event",
        &json!({"type": "sh.keptn.event.dev.delivery.triggered", "source": "ci", "data": data}),
    );
    assert_eq!(code, 200);
    site.await_run("dev delivery 1.0.0", "running");
    eventually("the test waits", || site.runs("")[0]["tasks"][1]["state"] == "running");

    let test = open_task(&site, "test");
    assert_eq!(test["shkeptncontext"], started["keptnContext"]);
    let data = &test["data"];
    let expected = json!(["functional", "7", site.fill("http://web.PROJECT-dev:80")]);
    assert_eq!(
        json!([data["test"]["teststrategy"], data["labels"]["build"], data["deployment"]["deploymentURIsLocal"][0]]),
        expected
    );
    for source in ["jmeter", "jmeter", "k6"] {
        assert_eq!(answer(&site, &test, "started", source, json!({})), 200);
    }
    answer(
        &site,
        &test,
        "finished",
        "k6",
        json!({"result": "warning", "status": "succeeded", "test": {"report": "slow"}}),
    );
    answer(&site, &test, "finished", "stranger", json!({"result": "pass"}));
    site.start();
    assert_eq!(open_task(&site, "test")["id"], test["id"]);
    answer(&site, &test, "finished", "jmeter", json!({"result": "pass", "status": "succeeded"}));
    assert_eq!(answer(&site, &test, "finished", "jmeter", json!({"result": "fail"})), 422);

    let scan = open_task(&site, "scan");
    assert_eq!(json!([scan["data"]["result"], scan["data"]["test"]["report"]]), json!(["warning", "slow"]));
    answer(&site, &scan, "finished", "scanner", json!({"result": "pass"}));
    assert!(
        site.await_run("dev delivery 1.0.0", "timedOut")["message"]
            .as_str()
            .unwrap()
            .contains("no executor took it within 1s")
    );
}
