//! Tests what is pruned, in which order, and what is never pruned.

use serde_json::Value;

use crate::support::*;

fn inventory(world: &World, record: &str) -> Vec<Value> {
    world.record(record)["status"]["inventory"].as_array().unwrap().iter().map(|entry| entry["name"].clone()).collect()
}

#[test]
fn marks_to_stay_leave_an_object_in_place_and_allow_lifts_its_hold() {
    let world = World::new();
    let marks = [
        "towpath.dev/prune: never",
        "helm.sh/resource-policy: keep",
        "argocd.argoproj.io/sync-options: 'Validate=false,Prune=false'",
        "kustomize.toolkit.fluxcd.io/prune: disabled",
    ];
    let mut objects: Vec<String> =
        marks.iter().enumerate().map(|(n, mark)| annotated(config_map(&format!("kept-{n}"), "1"), mark)).collect();
    objects.push(annotated(volume_claim("scratch", "none"), "towpath.dev/prune: allow"));
    world.service("web", &objects);
    world.sync();
    world.remove_service("web");
    world.sync().omits("Hold").says("1 deleted, 4 released");
    assert!(
        (0..4).all(|n| world.has(&format!("configmap/kept-{n}")))
            && !world.has("pvc/scratch")
            && world.record("dev.web").is_null()
    );

    // These objects must not be deleted along with their stage's Namespace either.
    world.stages(&["other"]);
    world.remove("stages");
    world.sync().hold("kept-0");
}

#[test]
fn a_child_that_copied_the_labels_is_never_pruned() {
    let world = World::new();
    world.service(
        "web",
        &[config_map("parent", "1"), object("v1", "Service", "web", "spec: {selector: {a: b}, ports: [{port: 80}]}")],
    );
    world.sync();
    let labels = format!("  labels: {}\n", world.get("configmap/parent")["metadata"]["labels"]);
    world.kubectl_with("create", &[config_map("child", "1") + &labels]);
    world.assert_nothing_to_do();
    world.remove_service("web");
    world.sync().says("2 deleted");
    assert!(world.has("configmap/child"));
}

#[test]
fn an_object_that_someone_else_made_again_is_not_deleted() {
    let world = World::new();
    world.service("web", &[config_map("web", "1"), config_map("reused", "1")]);
    world.sync();
    let labels = format!("  labels: {}\n", world.get("configmap/reused")["metadata"]["labels"]);
    world.kubectl("delete configmap reused").ok();
    world.kubectl_with("create", &[config_map("reused", "theirs") + &labels]);
    world.service("web", &[config_map("web", "1")]);
    world.sync().says("no changes");
    assert_eq!((world.value("reused"), inventory(&world, "dev.web")), ("theirs".into(), vec!["web".into()]));
}

#[test]
fn a_delete_carries_the_uid_and_one_that_fails_stays_in_the_inventory() {
    let world = World::new();
    world.service("web", &[config_map("web", "1"), config_map("stubborn", "1")]);
    world.sync();
    let uid = world.uid("configmap/stubborn");
    let policy =
        admission_policy("DELETE", "false", "'refused with precondition ' + request.options.preconditions.uid");
    world.kubectl_with("create", &policy);
    eventually("the policy is in force", || {
        world.kubectl("delete configmap stubborn --dry-run=server").code != Some(0)
    });

    world.service("web", &[config_map("web", "2")]);
    world.towpath("sync").fails().says(&format!("refused with precondition {uid}"));
    assert!(world.value("web") == "2" && inventory(&world, "dev.web").contains(&"stubborn".into()));
    world.kubectl_with("delete", &policy);
    eventually("a sync succeeds", || world.towpath("sync").code == Some(0));
    assert!(!world.has("configmap/stubborn"));
}

#[test]
fn nothing_is_pruned_until_the_apply_has_succeeded() {
    let world = World::new();
    world.service("web", &[config_map("old", "1")]);
    world.sync();
    world.service("web", &[config_map("new", "1"), custom("Undefined", "one")]);
    world.towpath("sync").fails().says("does not serve Undefined");
    assert!(world.has("configmap/old") && world.has("configmap/new"));
}

#[test]
fn objects_go_in_reverse_order_and_dependents_before_their_dependencies() {
    let world = World::new();
    let late = annotated(config_map("late", "1"), "towpath.dev/wave: 1");
    world.service("app", &[config_map("config", "1"), deployment("workload", 0), late]);
    world.write("services/app/metadata.yaml", "dependsOn: [a-base]");
    world.service("a-base", &[config_map("base", "1")]);
    world.sync();
    world.remove_service("app");
    world.remove_service("a-base");
    let log = world.sync().stderr;
    let deleted: Vec<&str> =
        log.lines().filter(|line| line.contains("deleted")).filter_map(|line| line.rsplit('/').next()).collect();
    assert_eq!(deleted, ["late", "workload", "config", "base"]);
}

#[test]
fn a_dependency_stays_while_its_dependent_cannot_be_removed() {
    let world = World::new();
    world.service("app", &[config_map("stubborn", "1")]);
    world.write("services/app/metadata.yaml", "dependsOn: [a-base]");
    world.service("a-base", &[config_map("base", "1")]);
    world.sync();
    let policy = admission_policy("DELETE", "oldObject.metadata.name != 'stubborn'", "'refused'");
    world.kubectl_with("create", &policy);
    eventually("the policy is in force", || {
        world.kubectl("delete configmap stubborn --dry-run=server").code != Some(0)
    });

    world.remove_service("app");
    world.remove_service("a-base");
    world.towpath("sync").fails().says("refused").says("waiting for dev/app, which depends on it, to be removed");
    assert!(world.has("configmap/base"));
    world.kubectl_with("delete", &policy);
    eventually("a sync succeeds", || world.towpath("sync").code == Some(0));
    assert!(!world.has("configmap/stubborn") && !world.has("configmap/base"));
}

fn assert_a_server_removes_in_order(remove: impl Fn(&World)) {
    let world = World::new();
    world.service("app", &[config_map("config", "1")]);
    world.write("services/app/metadata.yaml", "dependsOn: [a-base]");
    world.service("a-base", &[config_map("base", "1")]);
    let server = world.serve(".");
    // On a new cluster, a record cannot be requested until the server has installed its custom resource definition.
    eventually("both are synced", || {
        world.has("configmap/config") && world.record("dev.app")["status"]["sync"] == "Synced"
    });
    world.kubectl(r#"patch configmap/config -p {"metadata":{"finalizers":["example.com/slow"]}}"#).ok();
    remove(&world);
    server.await_log("waiting for dev/app, which depends on it, to be removed");
    assert!(world.has("configmap/base"));
    world.kubectl(r#"patch configmap/config -p {"metadata":{"finalizers":null}}"#).ok();
    eventually("the dependency goes", || !world.has("configmap/base"));
}

#[test]
fn a_server_too_removes_a_dependency_only_after_its_dependent() {
    assert_a_server_removes_in_order(|world| {
        for name in ["app", "a-base"] {
            world.remove_service(name);
        }
    });
}

#[test]
fn a_removal_that_was_suspended_or_held_keeps_its_order() {
    assert_a_server_removes_in_order(|world| {
        world.towpath("suspend --project PROJECT --reason later").ok();
        eventually("it is suspended", || world.record("dev.app")["status"]["sync"] == "Suspended");
        for name in ["app", "a-base"] {
            world.remove_service(name);
        }
        world.service("new", &[config_map("new", "1")]);
        eventually("the removal is seen", || world.status().stdout.contains("new"));
        world.towpath("resume --project PROJECT").ok();
    });
    assert_a_server_removes_in_order(|world| {
        world.stages(&["typo"]);
        let is_held = |name| world.record(name)["status"]["sync"] == "Held";
        eventually("both are held", || is_held("dev.app") && is_held("dev.a-base"));
        world.confirm(&world.status().hold("typo"));
    });
}

#[test]
fn an_object_whose_definition_is_gone_counts_as_deleted() {
    let world = World::new();
    world.kubectl_with("create", &[definition("Widget", "Namespaced")]);
    world.kubectl("wait --for condition=Established crd/widgets.PROJECT.example.com").ok();
    world.service("web", &[config_map("web", "1"), custom("Widget", "one")]);
    world.sync();
    world.kubectl("delete crd widgets.PROJECT.example.com").ok();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    assert_eq!(inventory(&world, "dev.web"), ["web"]);
}

#[test]
fn a_kind_whose_discovery_fails_is_unknown_and_not_absent() {
    let second = Second::take();
    let world = second.world();
    world.kubectl_with("create", &[definition("Widget", "Namespaced")]);
    world.kubectl("wait --for condition=Established crd/widgets.PROJECT.example.com").ok();
    world.service("web", &[config_map("web", "1"), custom("Widget", "one")]);
    world.sync();

    // First no version of the kind is served; then its group belongs to a server that does not exist.
    let patch = r#"[{"op":"replace","path":"/spec/versions/0/served","value":false},{"op":"replace","path":"/spec/versions/1/served","value":false}]"#;
    world.kubectl(&format!("patch crd widgets.PROJECT.example.com --type json -p {patch}")).ok();
    let spec = "spec: {group: PROJECT.example.com, version: v1, service: {namespace: default, name: absent}, insecureSkipTLSVerify: true, groupPriorityMinimum: 1, versionPriority: 1}";
    let absent_server = [object("apiregistration.k8s.io/v1", "APIService", "v1.PROJECT.example.com", spec)];
    eventually("the kind is not served", || {
        world.kubectl("get --raw /apis/PROJECT.example.com/v1/widgets").code != Some(0)
    });
    world.service("web", &[config_map("web", "2")]);
    world.towpath("sync").fails().says("cannot tell whether");

    world.kubectl("delete crd widgets.PROJECT.example.com").ok();
    eventually("its APIService is gone", || world.get("apiservice/v1.PROJECT.example.com").is_null());
    world.kubectl_with("create", &absent_server);
    world.kubectl("wait --for condition=Available=false apiservice/v1.PROJECT.example.com").ok();
    let synced = world.towpath("sync");
    let kept = inventory(&world, "dev.web");
    world.kubectl_with("delete", &absent_server);
    synced.fails().says("cannot tell whether");
    assert!(kept.contains(&"one".into()) && world.value("web") == "2");
}
