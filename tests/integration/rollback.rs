//! Tests rollbacks and blue/green releases.

use serde_json::json;

use crate::support::*;

#[test]
fn a_failed_gate_or_a_timeout_rolls_back_to_the_last_version_that_passed() {
    let site =
        Site::serving(&["dev: deployment {timeout: 8s}, evaluation {timeframe: 1s}, undo", "production: deployment"]);
    site.objective("vector(99)");
    site.tag("0.9.0");
    assert!(
        site.await_run("dev undo 0.9.0", "fail")["message"]
            .as_str()
            .unwrap()
            .contains("no version other than 0.9.0 has passed")
    );
    site.objective("vector(1)");
    site.tag("1.0.0");
    site.await_run("production delivery 1.0.0", "pass");
    site.objective("vector(99)");
    site.tag("1.1.0");
    site.await_run("dev undo 1.1.0", "pass");
    assert_eq!([site.live("dev"), site.live("production")], ["1.0.0", "1.0.0"]);
    assert_eq!(site.subjects()[..2], ["Roll web back from 1.1.0 to 1.0.0 in dev", "Deploy web 1.1.0 to dev"]);

    site.objective("vector(1)");
    site.manifests(
        "web",
        &[
            config_map("web", "1.2.0"),
            object("v1", "Service", "web", "spec: {type: LoadBalancer, ports: [{port: 80}]}"),
        ],
    );
    site.tag_as_it_is("1.2.0");
    assert!(
        site.await_run("dev delivery 1.2.0", "timedOut")["message"]
            .as_str()
            .unwrap()
            .contains("no load balancer has given it an address")
    );
    site.await_run("dev undo 1.2.0", "pass");
    assert_eq!(site.live("dev"), "1.0.0");
}

#[test]
fn a_suspended_service_does_not_time_out_and_is_delivered_once_it_is_resumed() {
    let mut site = Site::serving(&["dev: deployment {timeout: 5s}, undo"]);
    site.manifests("clock", &[volume_claim("never-bound", "absent")]);
    site.tag("1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    site.towpath("suspend --project PROJECT --service web --reason incident").ok();
    site.tag("1.1.0");
    eventually("the run says why it waits", || {
        site.towpath("history --open").ok().stdout.contains("web in every stage is suspended: incident")
    });

    // A delivery that starts later, and is not suspended, shows when the timeout has passed.
    site.start();
    site.git("tag clock-1");
    site.git("push -q origin clock-1");
    site.await_run("dev delivery 1", "timedOut");
    site.await_run("dev delivery 1.1.0", "running");
    assert_eq!(site.live("dev"), "1.0.0");

    site.towpath("resume --project PROJECT --service web").ok();
    site.await_run("dev delivery 1.1.0", "pass");
    assert_eq!(site.live("dev"), "1.1.0");
}

#[test]
fn the_command_passes_a_freeze_is_never_undone_and_keeps_the_bad_version_out() {
    let site = Site::serving(&["dev: deployment", "production: approval {pass: automatic}, deployment"]);
    for version in ["1.0.0", "1.1.0", "1.2.0"] {
        site.tag(version);
        site.await_run(&format!("production delivery {version}"), "pass");
    }
    assert!(site.pin_of("production").ends_with("previous: 1.1.0\n"));
    site.write("stages/production/stage.yaml", "freeze: [{from: 2020-01-01, until: 2999-01-01, timeZone: UTC}]\n");
    site.push();
    site.towpath("deploy web 1.2.0").ok();
    eventually("the same version waits again", || site.runs("--stage production")[0]["state"] == "frozen");

    site.towpath("rollback web --stage production --wait --reason outage")
        .ok()
        .says("1.2.0 is out, and 1.1.0 is healthy");
    site.await_run("production delivery 1.2.0", "aborted");
    let commits = site.subjects().len();
    site.towpath("rollback web --stage production").fails().says("a rollback is never rolled back");
    assert_eq!((site.live("production"), site.subjects().len()), (json!("1.1.0"), commits));

    site.remove("stages/production/stage.yaml");
    site.push();
    site.towpath("deploy web 1.2.0 --wait").ok();
    assert_eq!(site.live("production"), "1.2.0");
}

#[test]
fn a_version_that_no_longer_renders_is_not_gone_back_to() {
    let site = Site::serving(&["dev: deployment"]);
    site.tag("1.0.0");
    site.manifests("web", &[config_map("renamed", "1.1.0")]);
    site.tag_as_it_is("1.1.0");
    site.await_run("dev delivery 1.1.0", "pass");
    site.pull();
    site.write("stages/dev/web/patches/value.yaml", &config_map("renamed", "patched"));
    site.push();
    site.towpath("rollback web --stage dev").fails().says("1.0.0 no longer renders, so nothing was committed");
    assert!(site.pin_of("dev").starts_with("version: 1.1.0\n"));
}

/// Writes a web server that serves its version from a ConfigMap. Its Pods stop at once, and are all replaced together.
fn web_server(site: &Site, version: &str) {
    let container = "readinessProbe: {httpGet: {path: /value, port: 8080}, periodSeconds: 1}\n        volumeMounts: [{name: www, mountPath: /www}]\n      volumes: [{name: www, configMap: {name: web}}]";
    let server = workload(
        "Deployment",
        "web",
        "strategy: {type: Recreate}",
        &format!("env: [{{name: VERSION, value: '{version}'}}]\n        {container}"),
    );
    let service = object("v1", "Service", "web", "spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}");
    site.manifests(
        "web",
        &[config_map("web", version), server.replace("[sleep, '3600']", "[httpd, -f, -p, '8080', -h, /www]"), service],
    );
    site.tag_as_it_is(version);
}

#[test]
fn no_live_request_fails_or_reaches_the_candidate_early() {
    if !has_node() {
        return;
    }
    let site = Site::serving(&["dev: deployment {deploymentstrategy: blue_green_service}, approval, release, undo"]);
    web_server(&site, "1");
    site.await_run("dev delivery 1", "waitingForApproval");
    site.towpath("approve web 1 --stage dev").ok();
    site.await_run("dev delivery 1", "pass");

    let asking = "for i in $(seq 6000); do echo $(timeout 5 wget -qO- http://$WEB_SERVICE_HOST/value 2>&1 || echo failed); usleep 50000; done";
    site.kubectl_with("create", &[job("visitor", asking)]);
    let answers = || site.kubectl("logs job/visitor").stdout.lines().map(str::to_owned).collect::<Vec<_>>();
    let distinct_after_more = || {
        let before = answers().len();
        eventually("more requests are answered", || answers().len() > before + 20);
        let mut distinct = answers();
        distinct.dedup();
        distinct
    };
    let candidate =
        || site.kubectl("get --raw /api/v1/namespaces/PROJECT-dev/services/web-candidate:80/proxy/value").stdout;
    assert_eq!(distinct_after_more(), ["1"]);

    web_server(&site, "2");
    site.await_run("dev delivery 2", "waitingForApproval");
    eventually("the candidate answers", || candidate() == "2");
    assert_eq!(distinct_after_more(), ["1"]);
    site.towpath("reject web 2 --stage dev").ok();
    site.await_run("dev undo 2", "pass");
    assert!(!site.has("deployment/web-candidate") && !site.pin_of("dev").contains("andidate"));

    web_server(&site, "3");
    site.await_run("dev delivery 3", "waitingForApproval");
    assert_eq!(distinct_after_more(), ["1"]);
    site.towpath("approve web 3 --stage dev").ok();
    site.await_run("dev delivery 3", "pass");
    assert_eq!(distinct_after_more(), ["1", "3"]);
    assert!(["deployment", "service", "configmap"].iter().all(|kind| !site.has(&format!("{kind}/web-candidate"))));
    assert!(site.pin_of("dev").ends_with("previous: \"1\"\n"));
    site.kubectl("delete job visitor").ok();

    web_server(&site, "4");
    site.await_run("dev delivery 4", "waitingForApproval");
    site.towpath("rollback web --stage dev").ok().says("rolled 4 back");
    site.await_run("dev rollback 4", "pass");
    site.towpath("rollback web --stage dev").ok();
    assert!(site.pin_of("dev").starts_with("version: \"1\"\n"));
}

#[test]
fn a_candidate_shares_no_volume_and_takes_no_port_or_request_of_the_live_version() {
    let world = World::with_no_cluster();
    let database =
        workload("Deployment", "db", "", "\n      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]");
    let service = object(
        "v1",
        "Service",
        "web",
        "spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, nodePort: 30080}]}",
    );
    world.manifests(
        "web",
        &[deployment("web", 1), database.clone(), service, annotated(job("migrate", "true"), "towpath.dev/hook: pre")],
    );
    world.release("web-1");
    world.write("stages/dev/web/metadata.yaml", "version: 1\ncandidate: HEAD\n");
    let list = world.towpath("render --service web -o json").ok().json();
    let copies: Vec<_> = list["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|item| item["metadata"]["name"].as_str().unwrap().ends_with("-candidate"))
        .collect();
    assert_eq!(copies.len(), 2);
    assert_eq!(copies[0]["spec"]["template"]["metadata"]["labels"]["app"], "web-candidate");
    assert_eq!(copies[1]["spec"], json!({"selector": {"app": "web-candidate"}, "ports": [{"port": 80}]}));
    world.manifests("web", &[database]);
    world.towpath("render").fails().says("metadata.yaml:2").says("no workload that can run twice");
}
