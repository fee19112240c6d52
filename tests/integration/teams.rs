//! Tests several projects on one server: their bounds, and people's roles.

use serde_json::{Value, json};

use crate::support::*;

fn team_project(stages: &[&str]) -> Site {
    let site = Site::new(stages);
    site.pin("dev", "web", "HEAD");
    site.push();
    site
}

#[track_caller]
fn await_refusal(site: &Site, service: &str, words: &str) {
    let mut message = Value::Null;
    eventually(&format!("{service} has failed"), || {
        let status = site.record(&format!("dev.{service}"))["status"].clone();
        message = status["message"].clone();
        ["Failed", "Unreachable"].contains(&status["sync"].as_str().unwrap_or(""))
    });
    assert!(message.as_str().unwrap().contains(words), "{service}: {message}");
}

#[test]
fn projects_come_and_go_with_the_file_and_a_broken_or_silent_one_delays_no_other() {
    let mut one = team_project(&["dev: deployment"]);
    let two = team_project(&["dev: deployment"]);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let others = format!(
        "  silent: {{repository: 'http://{}/x.git'}}\n  broken: {{repository: x, tokenFile: absent}}\n  impostor: {{repository: '{}'}}\n  \
           typo: {{repository: x, tokenfile: y}}\n  near: {{repository: x}}\n  near-ops: {{repository: x, trusted: true}}\n",
        silent.local_addr().unwrap(),
        two.url
    );
    let host = Host::new(&[one.entry(""), others.clone()], "").start("");
    let server = host.server.as_ref().unwrap();
    host.adopt(&mut one);
    eventually("the first is applied", || one.live("dev") == "0");
    server.await_log("project broken: cannot read the file that `tokenFile` names");
    server.await_log("this server expects impostor");
    server.await_log("project typo: unknown key `tokenfile`");
    server.await_log("project near-ops: the namespaces `near-*` of near overlap `near-ops-*`");
    one.towpath("history --project broken")
        .fails()
        .says("the file that `tokenFile` names")
        .says("ask the server's operator")
        .omits("absent");
    one.towpath("history --project near-ops").fails().says("overlap another project's").omits("near-*");
    assert!(two.live("dev").is_null() && server.probe("/readyz") == 200);

    host.configure(&[two.entry(""), others], "");
    eventually("the second is applied", || two.live("dev") == "0");
    one.towpath("history").fails().says("has no project");
    host.write("server.yaml", "projcts: {}\n");
    server.await_log("did you mean `projects`?");
    two.kubectl("delete configmap web").ok();
    eventually("the second is still repaired", || two.live("dev") == "0");
    assert_eq!(one.live("dev"), "0");

    let metrics = || host.run(&format!("curl -fsS --max-time 60 http://{}/metrics", server.address())).ok().stdout;
    let repaired = two.fill("towpath_drift_repairs_total{project=\"PROJECT\"} 1");
    let healthy = two.fill("towpath_services{project=\"PROJECT\",stage=\"dev\",sync=\"Synced\",health=\"Healthy\"} 1");
    eventually("it is counted", || {
        [&repaired, &healthy, "towpath_config_ok{} 0"]
            .iter()
            .all(|line| metrics().replace("_ok 0", "_ok{} 0").contains(line))
    });
    eventually("there is an event", || {
        two.get("events -n towpath-system -l towpath.dev/project=PROJECT")["items"][0]["reason"] == "DriftRepaired"
    });
}

#[test]
fn one_project_reads_and_changes_nothing_of_another_by_any_path() {
    let victim = team_project(&["dev: deployment"]);
    let mut other = team_project(&["dev: deployment"]);
    let remote = Http::serve(|_| Answer::new(404, ""));
    victim.service(
        "keys",
        &[secret("keys", "password: hunter2-private"), secret("db-outputs", "password: hunter2-private")],
    );
    victim.push();
    let theirs = victim.fill("PROJECT-dev");
    let lookup = |namespace: &str, name: &str| {
        format!(r#"{{{{ (lookup "v1" "ConfigMap" "{namespace}" "{name}").data | toJson }}}}"#)
    };
    other.service("plant", &[in_namespace(config_map("planted", "x"), &theirs)]);
    other.service(
        "hook",
        &[config_map("hook", "x"), in_namespace(annotated(job("hook", "true"), "towpath.dev/hook: pre"), &theirs)],
    );
    other.service("system", &[in_namespace(config_map("PROJECT.own", "x"), "towpath-system")]);
    other.service("take", &[namespace(&theirs)]);
    other.service("wide", &[object("rbac.authorization.k8s.io/v1", "ClusterRole", "PROJECT", "")]);
    other.service(
        "rise",
        &[object(
            "rbac.authorization.k8s.io/v1",
            "RoleBinding",
            "up",
            "roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}",
        )],
    );
    other.service(
        "root",
        &[object("v1", "Pod", "root", "spec: {hostPID: true, containers: [{name: it, image: 'busybox:1.35'}]}")],
    );
    other.service("state", &[custom_resource("TerraformState", "name: raw", "terraformModulePath: x")]);
    other.chart("spy", "", &[config_map("spy", &lookup(&theirs, "web"))]);
    other.chart("fair", "", &[config_map("fair", &lookup("PROJECT-dev", "web"))]);
    other.write("services/fair/metadata.yaml", "dependsOn: [web]\n");
    other.write("services/spy/metadata.yaml", "dependsOn: [web]\n");
    other.write("services/far/kustomize/kustomization.yaml", &format!("resources: ['{}/objects.yaml']\n", remote.url));
    other.write("services/db/terraform/main.tf", MODULE);
    other.write("services/db/metadata.yaml", &format!("namespace: {theirs}\n"));
    other.service("reader", &[config_map("reader", "x")]);
    other.write("services/reader/metadata.yaml", "dependsOn: [db]\noutputSecrets: {stolen: db}\n");
    for service in ["far", "db"] {
        other.pin("dev", service, "HEAD");
    }
    other.write("services/away/metadata.yaml", &format!("namespace: {theirs}\n"));
    other.service("away", &[config_map("away", "x")]);
    other.write("workflows/steal.yaml", "steps: [{name: it, script: env, secrets: [{name: keys}]}]\n");
    other.write("workflows/claim.yaml", "claim: {matchLabels: {size: huge}}\nsteps: [{name: it, script: env}]\n");
    other.stages(&["dev", "eu"]);
    other.write("stages/eu/stage.yaml", "cluster: {kubeconfigSecret: payroll}\n");
    other.push();
    let host = Host::new(&[victim.entry(""), other.entry("pools: [{size: small}]")], "").start("");
    host.adopt(&mut other);
    eventually("what is its own is applied", || victim.has("secret/keys") && other.has("configmap/fair"));
    let outside = format!("may not use the namespace {theirs}");
    for service in ["plant", "hook", "take", "db", "reader", "away"] {
        await_refusal(&other, service, &outside);
    }
    for (service, words) in [
        ("system", "may not use the namespace towpath-system"),
        ("wide", "may not use the cluster-scoped kind ClusterRole"),
        ("rise", "attempting to grant RBAC permissions not currently held"),
        ("root", "violates PodSecurity"),
        ("state", "only a trusted project may declare"),
        ("spy", "is forbidden"),
        ("far", "to the project's `sources`"),
    ] {
        await_refusal(&other, service, words);
    }
    eventually("the cluster is refused", || {
        other.status().stdout.contains("may not use the Secret towpath-system/payroll")
    });
    other.towpath("workflow run steal --stage dev --service away --wait").fails().says(&outside).omits("hunter2");
    other.towpath("workflow run claim --stage dev --service web --wait").fails().says("may not use pools");
    assert!(remote.seen().is_empty() && !victim.has("configmap/planted") && !other.has("secret/stolen"));
    assert_eq!(other.value("fair"), r#"{"value":"0"}"#);
}

#[test]
fn a_tenants_module_runs_in_a_pod_beside_no_other_state_even_where_the_server_runs_its_own_locally() {
    if !has_node() {
        return;
    }
    let mut site = team_project(&["dev: deployment"]);
    let spy = r#"resource "terraform_data" "spy" {
  provisioner "local-exec" { command = "kubectl version && ! kubectl get secrets && ! kubectl get secrets -n towpath-terraform && ! kubectl get secrets -n towpath-system" }
}
"#;
    site.write("services/db/terraform/main.tf", spy);
    site.pin("dev", "db", "HEAD");
    site.write("workflows/test.yaml", "steps: [{name: it, script: 'echo its own'}]\n");
    site.push();
    let host = Host::new(&[site.entry("")], "").start("--terraform-runner local");
    host.adopt(&mut site);
    eventually("it is applied", || site.kubectl("get terraformstate db").stdout.contains("COMPLETED"));
    assert!(
        site.get("terraformstate/db")["status"]["stateSecret"]
            .as_str()
            .unwrap()
            .starts_with(&site.fill("towpath-terraform-PROJECT/"))
    );
    site.towpath("workflow run test --service web --wait").ok().says("its own");
    site.kubectl("patch terraformstate db --type merge -p {\"metadata\":{\"finalizers\":null}}").ok();
}

#[test]
fn roles_hold_by_project_and_stage_and_every_action_has_its_actor() {
    let mut site = Site::new(&["dev: deployment", "prod: approval, deployment"]);
    let mut stranger = team_project(&["dev: deployment"]);
    site.write("stages/prod/stage.yaml", "separateApprover: true\n");
    site.push();
    let broken = "  broken: {repository: x, tokenFile: absent}\n".to_owned();
    let host = Host::new(&[site.entry(""), stranger.entry(""), broken], "").start("");
    for site in [&mut site, &mut stranger] {
        host.adopt(site);
    }
    let make = |site: &Site, flags: &str| site.towpath(&format!("token create {flags}")).ok().stdout.trim().to_owned();
    eventually("it serves", || site.towpath("sequence pause none").stderr.contains("no open run"));
    let [viewer, deployer, approver, owner] = [
        "eye --role viewer",
        "ci --role deployer --stage dev",
        "lead --role approver --stage prod",
        "owner --role admin",
    ]
    .map(|flags| make(&site, flags));
    let foreign = make(&stranger, "owner --role admin");
    let publish = |token: &str, version: &str| {
        site.towpath_as(
            token,
            &format!("publish web {version} --server http://{}", host.server.as_ref().unwrap().address()),
        )
    };
    publish(&viewer, "1.0.0").fails().says("needs the role deployer");
    publish(&foreign, "1.0.0").fails().says("has no project");
    site.write("services/web/manifests/more.yaml", &in_namespace(config_map("planted", "x"), "PROJECT-prod"));
    publish(&deployer, "1.0.0").fails().says("needs the role deployer in every stage");
    site.git("clean -qf");
    publish(&deployer, "1.0.0").ok();
    site.await_run("prod delivery 1.0.0", "waitingForApproval");
    site.towpath_as(&deployer, "deploy web 1.0.0 --stage prod --only").fails().says("deployer in stage prod");
    site.towpath_as(&deployer, "sequence abort --service web").fails().says("deployer in stage prod");
    site.towpath_as(&deployer, "approve web 1.0.0 --stage prod").fails().says("needs the role approver");
    site.towpath_as(&approver, "rollback web --stage prod").fails().says("needs the role deployer");
    site.towpath_as(&deployer, "token create more --role admin").fails().says("needs the role admin");
    site.towpath_as(&foreign, "history").fails().says("has no project");
    site.towpath_as(&foreign, "history --project broken").fails().says("has no project");
    let server = format!("http://{}", host.server.as_ref().unwrap().address());
    for path in ["comparison?from=dev&to=prod", "plan?stage=prod", "stages/prod/objects?service=web"] {
        let ask = format!("curl -sS --max-time 100 -H x-token:{deployer} {server}/api/v1/projects/PROJECT/{path}");
        site.run(&ask).says("viewer in stage prod");
    }
    let through = |token: &str, command: &str| site.towpath_as(token, &format!("{command} --server {server}"));
    through(&deployer, "suspend --stage prod --reason why").fails().says("deployer in stage prod");
    through(&deployer, "suspend --stage dev --reason why --until 1h").ok().says("stage dev is suspended until");
    through(&deployer, "resume --stage dev").ok().says("Resumed stage dev");
    through(&deployer, "confirm 0123456789").fails().says("needs the role approver");
    through(&approver, "confirm 0123456789").fails().says("there is no hold");
    site.towpath("approve web 1.0.0 --stage prod").fails().says("known by name");
    site.towpath_as(&approver, "approve web 1.0.0 --stage prod").ok();
    site.await_run("prod delivery 1.0.0", "pass");

    publish(&owner, "1.1.0").ok();
    site.await_run("prod delivery 1.1.0", "waitingForApproval");
    let puppet = site.towpath_as(&owner, "token create puppet --role approver").ok().stdout;
    for token in [&owner, &puppet] {
        site.towpath_as(token, "approve web 1.1.0 --stage prod").fails().says("other than the version's publisher");
    }
    let events = site.towpath_as(&viewer, "history --events --limit 500").ok();
    events
        .says("ci (token): Publish")
        .says("ci (token) resumed stage dev")
        .says("lead (token): Decide approved=true")
        .says("owner (token): CreateToken name=puppet")
        .omits(&puppet);
    publish(TOKEN, "1.2.0").ok();
    let waiting = site.await_run("prod delivery 1.2.0", "waitingForApproval");
    site.towpath_as(&approver, "approve web 1.2.0 --stage prod").fails().says("other than the version's publisher");
    let answer = |result: &str| {
        let data = json!({"project": site.project, "result": result});
        let task = &waiting["tasks"][0]["id"];
        let event = json!({"type": "sh.keptn.event.approval.finished", "triggeredid": task, "data": data});
        let flags = format!("-H x-token:{approver} -H content-type:application/json --data-binary @-");
        site.run_with(&format!("curl -sS --max-time 100 {flags} {server}/api/v1/event"), &event.to_string())
    };
    answer("warning").says("other than the version's publisher");
    answer("fail").says("keptnContext");
    site.await_run("prod delivery 1.2.0", "fail");
    let listen =
        format!("curl -sSNv --max-time 200 -H x-token:{viewer} {server}/api/v1/projects/PROJECT/events/stream");
    let mut stream = Background::start(&site, &listen);
    stream.await_log("200 OK");
    site.towpath("token revoke eye").ok();
    eventually("its stream ends", || stream.has_ended());
    site.towpath_as(&viewer, "history").fails().says("no valid token");
    let stored = ["history.db", "history.db-wal"]
        .map(|name| std::fs::read(host.home().join("data").join(name)).unwrap())
        .concat();
    assert!(!String::from_utf8_lossy(&stored).contains(deployer.rsplit('.').next().unwrap()));
}

#[test]
fn every_route_of_the_document_names_its_permission_and_refuses_those_who_lack_it() {
    let site = Site::serving(&["dev: deployment"]);
    let viewer = site.towpath("token create eye --role viewer").ok().stdout.trim().to_owned();
    let document = site.api("GET /api/v1/openapi.json", &Value::Null).1;
    let mut refused = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let permission = operation["x-permission"].as_str().unwrap_or("");
            assert!(["view", "deploy", "approve", "admin"].contains(&permission), "{method} {path} has no permission");
            assert!(
                method == "get" || permission != "view" || path == "/api/v1/event",
                "{method} {path} lets a viewer change something"
            );
            if permission != "view" {
                let filled = path.replace("{project}", "PROJECT").replace(['{', '}'], "");
                let answer =
                    site.curl(&format!("-H x-token:{viewer} -X {}", method.to_uppercase()), &filled, "").stdout;
                assert!(answer.ends_with("403"), "{method} {path}: {answer}");
                refused += 1;
            }
        }
    }
    assert!(refused > 15, "{refused}");
    for kind in ["dev.delivery.triggered", "test.finished", "approval.finished", "evaluation.invalidated"] {
        let event = json!({"type": format!("sh.keptn.event.{kind}"), "data": {"service": "web"}});
        assert!(
            site.curl(&format!("-H x-token:{viewer} --data-binary @-"), "/api/v1/event", &event.to_string())
                .stdout
                .ends_with("403"),
            "{kind}"
        );
    }
}

#[test]
fn a_restart_with_a_broken_head_keeps_the_last_commit_in_force() {
    let mut site = team_project(&["dev: deployment"]);
    site.flags.push_str(" --project PROJECT");
    site.start();
    eventually("it is applied", || site.live("dev") == "0");
    site.towpath("token create eye --role viewer").ok();
    site.kill();
    site.write("shipyard.yaml", "spec: [");
    site.push();
    site.kubectl("delete configmap web").ok();

    site.start();
    eventually("drift is repaired", || site.live("dev") == "0");
    site.status().says("shipyard.yaml:1");
    site.towpath("token revoke eye").ok();
    site.git("revert --no-edit HEAD");
    site.manifests("web", &[config_map("web", "1")]);
    site.push();
    eventually("the mended head is applied", || site.live("dev") == "1");
}
