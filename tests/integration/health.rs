//! Tests that services wait for health in dependency order, and that Towpath says why something is unhealthy.

use crate::support::*;

/// Creates a project with a `Database` kind and a health rule for it. Tests set a database's health with `set_phase`.
fn with_a_database() -> World {
    let world = World::new();
    world.write(
        "project.yaml",
        "health: [{group: PROJECT.example.com, kind: Database, field: /status/phase, healthy: [Up], degraded: [Down]}]",
    );
    world.kubectl_with("create", &[definition("Database", "Namespaced")]);
    world.kubectl("wait --for condition=Established crd/databases.PROJECT.example.com").ok();
    world
}

fn set_phase(world: &World, phase: &str) {
    world
        .kubectl(&format!(
            r#"patch databases.PROJECT.example.com db --type merge -p {{"status":{{"phase":"{phase}"}}}}"#
        ))
        .ok();
}

#[test]
fn wait_ends_when_deployments_stateful_sets_daemon_sets_and_jobs_are_healthy() {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.service(
        "all",
        &[
            deployment("a", 1),
            workload("StatefulSet", "b", "", ""),
            workload("DaemonSet", "c", "", ""),
            job("d", "true"),
        ],
    );
    world.towpath("sync --wait").ok().says("all healthy");
    let status = |object: &str, field: &str| world.get(object)["status"][field].clone();
    assert_eq!(
        [
            status("deployment/a", "availableReplicas"),
            status("statefulset/b", "readyReplicas"),
            status("daemonset/c", "numberAvailable"),
            status("job/d", "succeeded")
        ],
        [1; 4]
    );

    world.service("all", &[job("e", "exit 7")]);
    world.towpath("sync --wait").fails().says("exit code 7").omits("gave up");
}

#[test]
fn an_unhealthy_service_shows_the_real_cause() {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.write("stages/dev/stage.yaml", "quota: {cpu: 1}");
    let greedy = "resources: {requests: {cpu: 2}}";
    world.service(
        "image",
        &[workload("Deployment", "image", "", "imagePullPolicy: Never").replace("busybox:1.35", "absent:1")],
    );
    world.service("crash", &[deployment("crash", 1).replace("[sleep, '3600']", "[sh, -c, 'exit 3']")]);
    world.service("quota", &[workload("Deployment", "quota", "", greedy)]);
    world.service("quota-set", &[workload("StatefulSet", "quota", "", greedy)]);
    world.towpath("sync --wait --timeout 2s").fails().says("gave up after 2s");
    let _server = world.serve(".");
    for (service, cause) in [
        ("image", "cannot pull the image absent:1"),
        ("crash", "exit code 3"),
        ("quota", "exceeded quota"),
        ("quota-set", "exceeded quota"),
    ] {
        eventually(&format!("{service} shows its cause"), || {
            let status = &world.record(&format!("dev.{service}"))["status"];
            status["health"] == "Degraded" && status["message"].as_str().unwrap().contains(cause)
        });
    }
    world.status().ok().says("HEAD Synced Degraded").says("dev/image: Deployment");
    world.kubectl("delete namespace PROJECT-dev --wait=false").ok();
}

#[test]
fn depends_on_waits_for_health_within_and_across_stages() {
    let world = with_a_database();
    world.stages(&["dev", "other"]);
    world.service("db", &[custom("Database", "db")]);
    world.service("web", &[config_map("web", "1")]);
    world.write("services/web/metadata.yaml", "dependsOn: [db]");
    world.write("stages/other/web/metadata.yaml", "version: HEAD\ndependsOn: [dev/web]");
    let mut sync = Background::start(&world, "towpath sync");
    sync.await_log("dev/web: waiting for dev/db to be healthy");
    sync.await_log("other/web: waiting for dev/web to be healthy");
    eventually("the database exists", || world.has("databases.PROJECT.example.com/db"));
    set_phase(&world, "Down");
    eventually("it is degraded", || world.record("dev.db")["status"]["health"] == "Degraded");
    assert!(!world.has("configmap/web") && !world.has("configmap/web -n PROJECT-other"));

    set_phase(&world, "Up");
    eventually("the sync ends", || sync.has_ended());
    assert!(sync.log().contains("Synced in") && world.has("configmap/web -n PROJECT-other"), "{}", sync.log());
}

#[test]
fn a_dependency_that_fails_ends_the_wait_for_it() {
    let world = World::new();
    world.service("db", &["kind: [".to_owned()]);
    world.service("web", &[config_map("web", "1")]);
    world.write("services/web/metadata.yaml", "dependsOn: [db]");
    world.towpath("sync").fails().says("waiting for dev/db, which is failing").omits("gave up");
}

#[test]
fn waves_wait_for_each_other_and_a_new_commit_interrupts_the_wait() {
    let world = with_a_database();
    let first = annotated(custom("Database", "db"), "argocd.argoproj.io/sync-wave: '-1'");
    let last = |value| annotated(config_map("last", value), "towpath.dev/wave: 10");
    world.service("web", &[last("1"), config_map("middle", "1"), first.clone()]);
    let server = world.serve(".");
    server.await_log("wave 0 waits for Database");
    assert!(!world.has("configmap/middle") && !world.has("configmap/last"));

    world.service("web", &[last("2"), annotated(config_map("middle", "2"), "towpath.dev/wave: -2"), first]);
    eventually("the new commit is acted on", || world.value("middle") == "2");
    server.await_log("wave 10 waits for Database");
    assert!(!world.has("configmap/last"));
    set_phase(&world, "Up");
    eventually("the last wave arrives", || world.value("last") == "2");
}

#[test]
fn a_volume_that_binds_on_first_use_does_not_hold_its_pod_back() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let class = object(
        "storage.k8s.io/v1",
        "StorageClass",
        "PROJECT",
        "provisioner: kubernetes.io/no-provisioner\nvolumeBindingMode: WaitForFirstConsumer",
    );
    let volume = object(
        "v1",
        "PersistentVolume",
        "PROJECT",
        "spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], storageClassName: PROJECT, hostPath: {path: /run/PROJECT, type: DirectoryOrCreate}}",
    );
    let user = workload(
        "Deployment",
        "web",
        "",
        "volumeMounts: [{name: disk, mountPath: /data}]\n      volumes: [{name: disk, persistentVolumeClaim: {claimName: disk}}]",
    );
    world.service("web", &[class, volume, volume_claim("disk", "PROJECT"), annotated(user, "towpath.dev/wave: 1")]);
    world.towpath("sync --wait --timeout 100s").ok();
    assert_eq!(world.get("pvc/disk")["status"]["phase"], "Bound");
}

#[test]
fn a_dependency_may_live_in_a_namespace_that_its_dependent_declares() {
    let world = World::new();
    world.service("db", &[in_namespace(config_map("db", "1"), "PROJECT-app")]);
    world.service("web", &[namespace("PROJECT-app"), config_map("web", "1")]);
    world.write("services/web/metadata.yaml", "dependsOn: [db]");
    let log = world.sync().stderr;
    assert!(log.find("dev/db: created").unwrap() < log.find("dev/web: created ConfigMap").unwrap(), "{log}");
}

#[test]
fn a_dependency_that_turns_unhealthy_while_a_chart_renders_holds_it_back() {
    let mut world = World::new();
    let ready = |status| format!("status: {{conditions: [{{type: Ready, status: '{status}'}}]}}\n");
    world.service("db", &[definition("Widget", "Namespaced"), custom("Widget", "db")]);
    world.chart("web", "", &[config_map("web", "1")]);
    world.write("services/web/metadata.yaml", "dependsOn: [db]\n");
    world.sync();

    // This wrapper around Helm makes the dependency unhealthy before it renders.
    let folder = world.home().join("bin");
    let helm = world.run("which helm").ok().stdout;
    let spoil = format!(
        "KUBECONFIG={} kubectl -n PROJECT-dev patch widgets.PROJECT.example.com db --type merge -p \"{}\" >&2",
        world.kubeconfig,
        ready("False")
    );
    std::fs::create_dir(&folder).unwrap();
    let script = format!("#!/bin/sh\nif [ \"$1\" = template ]; then {spoil}; fi\nexec {} \"$@\"\n", helm.trim());
    std::fs::write(folder.join("helm"), world.fill(&script)).unwrap();
    world.run(&format!("chmod +x {}/helm", folder.display())).ok();
    world.set("PATH", format!("{}:{}", folder.display(), setting("PATH")));

    world.chart("web", "", &[config_map("web", "2")]);
    Background::start(&world, "towpath sync --timeout 100s").await_log("dev/web: waiting for dev/db");
    assert_eq!(world.value("web"), "1");
}
