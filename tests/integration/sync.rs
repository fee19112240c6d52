//! Tests `plan` and `sync`.

use serde_json::json;

use crate::support::*;

#[test]
fn a_plan_shows_each_change_and_makes_none() {
    let world = World::new();
    world.service("shop", &[config_map("kept", "1"), config_map("edited", "old"), config_map("dropped", "1")]);
    world.towpath("plan --exit-code").exits(3).says("+ create ConfigMap").says("Plan: 4 to create.");
    assert!(!world.has("namespace/PROJECT-dev"));
    world.sync().says("4 created");

    world.service("shop", &[config_map("kept", "1"), config_map("edited", "new"), config_map("added", "1")]);
    let plan = world
        .towpath("plan")
        .ok()
        .says("Stage dev\n  shop")
        .says("-  value: old")
        .says("+  value: new")
        .omits("kept")
        .omits("\x1b");
    plan.says("Plan: 1 to create, 1 to update, 1 to delete.");
    assert_eq!(
        world.towpath("plan -o json").ok().json()["summary"]["objects"],
        json!({"create": 1, "update": 1, "delete": 1})
    );
    run(world.command("towpath plan").env("CLICOLOR_FORCE", "1"), "").says("\x1b[32m+  value: new");
    assert_eq!(world.value("edited"), "old");

    world.sync();
    assert_eq!(
        (world.value("edited"), world.has("configmap/added"), world.has("configmap/dropped")),
        (json!("new"), true, false)
    );
}

#[test]
fn what_the_server_defaults_or_normalises_is_no_change_and_causes_no_write() {
    let world = World::new();
    world.write("stages/dev/stage.yaml", "quota: {cpu: 2000m, memory: 1024Mi, pods: 10}");
    let resources =
        "resources: {requests: {cpu: 0.5, memory: 1024Ki}}\n        ports: [{containerPort: 80}]\n        env: []";
    let service =
        object("v1", "Service", "web", "spec: {type: NodePort, ports: [{port: 80}]}\nstatus: {loadBalancer: {}}");
    let odd_text = object("v1", "ConfigMap", "odd", "data: {a: \"next\\x85line\\u2028and\\x7f\"}");
    world.service(
        "web",
        &[workload("Deployment", "web", "replicas: 0", resources), service, secret("web", "a: b"), odd_text],
    );
    world.towpath("sync --wait").ok();
    assert_eq!(world.get("configmap/odd")["data"]["a"], "next\u{85}line\u{2028}and\u{7f}");
    assert_eq!(world.get("resourcequota/stage")["spec"]["hard"], json!({"cpu": "2", "memory": "1Gi", "pods": "10"}));
    assert_eq!(world.get("limitrange/stage")["spec"]["limits"][0]["defaultRequest"]["cpu"], "100m");

    let versions = || {
        [world.record("dev.web"), world.get("service/web"), world.get("secret/web")]
            .map(|found| found["metadata"]["resourceVersion"].clone())
    };
    let before = versions();
    world.assert_nothing_to_do();
    world.sync().says("no changes");
    assert_eq!(versions(), before);

    // With no stored hash to compare, the API server's dry run has to give the same answer.
    world.kubectl(r#"-n towpath-system patch stagedservice PROJECT.dev.web --type merge -p {"status":{"inventory":[],"renderKey":""}}"#).ok();
    world.assert_nothing_to_do();
}

#[test]
fn an_unchanged_service_is_not_rendered_again() {
    let mut world = World::new();
    world.chart("web", "", &[config_map("web", "1")]);
    world.sync();
    let real = world.run("which helm").ok().stdout;
    world.write(
        "../bin/helm",
        &format!("#!/bin/sh\n[ \"$1\" = version ] && exec {} \"$@\"\necho rendered >&2\nexit 1\n", real.trim()),
    );
    world.run("chmod +x bin/helm").ok();
    world.set("PATH", format!("{}/bin:{}", world.repository().display(), setting("PATH")));
    world.assert_nothing_to_do();
    world.write("stages/dev/web/values.yaml", "a: 1");
    world.towpath("plan").fails().says("rendered");
}

#[test]
fn a_definition_and_a_namespace_may_arrive_with_what_needs_them() {
    let world = World::new();
    world.service(
        "a-user",
        &[in_namespace(custom("Widget", "one"), "PROJECT-extra"), custom("Gadget", "PROJECT-global")],
    );
    world.service(
        "z-base",
        &[
            custom("Widget", "own"),
            definition("Widget", "Namespaced"),
            definition("Gadget", "Cluster"),
            namespace("PROJECT-extra"),
        ],
    );
    world
        .towpath("plan")
        .ok()
        .says("Plan: 7 to create.")
        .says(&world.fill("create Gadget.PROJECT.example.com PROJECT-global\n"));
    world.sync().says("7 created");
    assert!(
        world.has("widgets.PROJECT.example.com/one -n PROJECT-extra")
            && world.has("gadgets.PROJECT.example.com/PROJECT-global")
    );
    world.assert_nothing_to_do();
}

#[test]
fn a_service_that_fails_keeps_what_it_has_and_the_others_go_on() {
    let world = World::new();
    world.service("good", &[config_map("good", "1"), config_map("spare", "1")]);
    for name in ["broken", "emptied", "misspelt", "rejected", "untagged"] {
        world.service(name, &[config_map(name, "1")]);
    }
    world.sync();

    world.service("good", &[config_map("good", "2")]);
    world.write("services/broken/manifests/objects.yaml", "kind: [");
    world.write("services/emptied/manifests/objects.yaml", "# nothing\n");
    world.write("stages/dev/misspelt/metadata.yaml", "verison: HEAD");
    world.service("rejected", &[config_map("rejected", "2"), object("v1", "Service", "bad", "spec: {prots: []}")]);
    world.pin("dev", "untagged", "9.9");
    world
        .towpath("sync")
        .fails()
        .says("5 services failed")
        .says("renders no objects")
        .says(".spec.prots")
        .says("rejected/manifests/objects.yaml:8");
    for name in ["broken", "emptied", "misspelt", "rejected", "untagged"] {
        assert_eq!(world.value(name), "1", "{name}");
    }
    assert_eq!((world.value("good"), world.has("configmap/spare")), (json!("2"), false));
    world
        .status()
        .ok()
        .says("HEAD->9.9 Failed Healthy")
        .says("dev/misspelt: .keptn/stages/dev/misspelt/metadata.yaml:1: unknown key");
    world
        .kubectl("get stagedservices -A -l towpath.dev/project=PROJECT")
        .says("Failed")
        .says("there is no tag untagged-9.9");
}

#[test]
fn a_broken_stage_or_shipyard_or_an_empty_folder_deletes_nothing() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    world.remove("stages/dev/web");
    world.write("stages/dev/stage.yaml", "clutser: {kubeconfigSecret: other}");
    world.towpath("sync").fails().says("did you mean `cluster`?");
    world.write("shipyard.yaml", "");
    world.towpath("sync").fails().says("the shipyard is empty");
    world.remove("");
    world.towpath("sync").fails().says("there is no .keptn folder");
    assert!(world.has("configmap/web"));
}

#[test]
fn a_stage_comes_with_the_shipyard_and_goes_with_its_folder() {
    let world = World::new();
    world.service("web", &(0..25).map(|n| config_map(&format!("web-{n}"), "1")).collect::<Vec<_>>());
    world.stages(&["dev", "chaos"]);
    world.pin("chaos", "web", "HEAD");
    world.towpath("sync --stage dev").ok().omits("chaos");
    world.sync();
    assert!(world.has("configmap/web-0 -n PROJECT-chaos"));

    world.stages(&["dev"]);
    world.remove("stages/chaos");
    world.towpath("plan").ok().says("Plan: 26 to delete.");
    world.sync().omits("Hold");
    assert!(!world.has("namespace/PROJECT-chaos") && world.record("chaos").is_null() && world.has("configmap/web-0"));
}

#[test]
fn a_services_own_namespace_is_made_and_never_deleted() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.write("services/web/metadata.yaml", "namespace: PROJECT-own");
    world.sync();
    assert!(world.has("configmap/web -n PROJECT-own"));
    world.remove_service("web");
    world.sync();
    assert!(!world.has("configmap/web -n PROJECT-own") && world.has("namespace/PROJECT-own"));
}

#[test]
fn drift_shows_in_status_and_plan_and_the_next_sync_repairs_it() {
    let world = World::new();
    world.service("web", &[config_map("edited", "1"), config_map("deleted", "1")]);
    world.sync();
    world.kubectl(r#"patch configmap edited -p {"data":{"value":"2","extra":"theirs"}}"#).ok();
    world.kubectl("delete configmap deleted").ok();
    world.status().ok().says("Drifted Missing");
    world.towpath("plan").ok().says("`kubectl-patch` changed .data.value").says("1 to create, 1 to update");
    world.sync();
    assert_eq!(world.get("configmap/edited")["data"], json!({"value": "1", "extra": "theirs"}));
    world.status().ok().says("HEAD Synced Healthy");
}

#[test]
fn an_immutable_field_is_explained_and_recreated_only_on_request() {
    let world = World::new();
    let selecting = |label: &str| deployment("web", 0).replace("app: web", &format!("app: {label}"));
    world.service("web", &[selecting("old")]);
    world.sync();
    let uid = world.uid("deployment/web");
    world.service("web", &[selecting("new")]);
    world.towpath("sync").fails().says("spec.selector is immutable").says("towpath.dev/recreate");

    let recreate = "towpath.dev/recreate: 'true'";
    world.service("web", &[annotated(selecting("new").replace("name: main", "name: NOT_VALID"), recreate)]);
    world.towpath("sync").fails().says("NOT_VALID");
    assert_eq!(world.uid("deployment/web"), uid);

    world.service("web", &[annotated(selecting("new"), recreate)]);
    world.towpath("plan").ok().says("1 to recreate");
    world.sync();
    assert_ne!(world.uid("deployment/web"), uid);
    world.assert_nothing_to_do();
}

#[test]
fn a_definition_above_256_kib_applies() {
    let world = World::new();
    let large = definition("Widget", "Namespaced")
        .replace("type: object,", &format!("type: object, description: {},", "word ".repeat(30_000)));
    assert!(large.len() > 256 << 10);
    world.service("base", &[large, custom("Widget", "one")]);
    world.sync();
    assert!(world.has("widgets.PROJECT.example.com/one"));
    world.assert_nothing_to_do();
}

#[test]
fn a_custom_kind_named_namespace_is_an_ordinary_object() {
    let world = World::new();
    world.service("base", &[definition("Namespace", "Namespaced"), custom("Namespace", "PROJECT-dev")]);
    world.sync();
    assert_eq!(
        world.get("namespaces.PROJECT.example.com/PROJECT-dev")["metadata"]["namespace"],
        world.fill("PROJECT-dev")
    );
    world.service("base", &[definition("Namespace", "Namespaced")]);
    world.sync().omits("Hold").says("1 deleted");
    assert!(!world.has("namespaces.PROJECT.example.com/PROJECT-dev") && world.has("namespace/PROJECT-dev"));
}

#[test]
fn a_job_that_removes_itself_is_not_run_again_and_its_failure_is_not_forgotten() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let expiring =
        |name, script| job(name, script).replace("backoffLimit: 0", "backoffLimit: 0, ttlSecondsAfterFinished: 0");
    world.service("good", &[expiring("good", "true")]);
    world.service("bad", &[expiring("bad", "false")]);
    world.towpath("sync --wait").fails();
    eventually("the Job is gone", || world.get("job/good").is_null());
    world.assert_nothing_to_do();
    world.towpath("sync --wait").fails().says("no changes, 1 service failed").says("dev/bad");

    world.remove_service("bad");
    world.remove_service("good");
    world.service("renamed", &[expiring("good", "true")]);
    world.sync().omits("created");
    world.assert_nothing_to_do();

    for seconds in [Some(300), Some(900), None] {
        let setting = seconds.map(|seconds| format!("ttlSecondsAfterFinished: {seconds}, ")).unwrap_or_default();
        world.service("kept", &[job("kept", "true").replace("backoffLimit", &format!("{setting}backoffLimit"))]);
        world.towpath("plan --exit-code").exits(3).says("ttlSecondsAfterFinished");
        world.towpath("sync --wait").ok();
        assert_eq!(world.get("job/kept")["spec"]["ttlSecondsAfterFinished"], json!(seconds));
    }
}

#[test]
fn a_deployment_can_change_its_strategy_and_change_it_back() {
    let world = World::new();
    for (strategy, expected) in
        [("", "RollingUpdate"), ("strategy: {type: Recreate}", "Recreate"), ("", "RollingUpdate")]
    {
        world.service("web", &[workload("Deployment", "web", &format!("replicas: 0\n  {strategy}"), "")]);
        world.towpath("plan --exit-code").exits(3).says(if strategy.is_empty() {
            "Deployment"
        } else {
            "+    type: Recreate"
        });
        world.sync();
        assert_eq!(world.get("deployment/web")["spec"]["strategy"]["type"], expected);
        world.assert_nothing_to_do();
    }
}

#[test]
fn a_checkout_behind_what_is_live_is_refused_unless_rev_asks_for_it() {
    let world = World::new();
    world.service("web", &[config_map("web", "old")]);
    world.write("services/web/metadata.yaml", "");
    let old = world.release("web-1");
    world.pin("dev", "web", "1");
    world.write("stages/dev/web/manifests/stage.yaml", &config_map("stage", "old"));
    world.commit();
    world.git("clone -q . ../stale");
    world.git("clone -q --depth 1 --no-local . ../shallow");
    world.write("stages/dev/web/manifests/stage.yaml", &config_map("stage", "new"));
    world.commit();
    world.sync();

    world.towpath("sync ../stale").fails().says("behind").says("--rev");
    world.towpath("sync ../shallow").fails().says("behind");
    world.git(&format!("checkout -q {old}"));
    world.towpath("sync").fails().says("behind");
    assert_eq!(world.value("stage"), "new");
    world.towpath("sync ../stale --rev HEAD").ok();
    assert_eq!(world.value("stage"), "old");
}
