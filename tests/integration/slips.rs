//! Tests that mistakes in Git neither delete objects nor change what runs.

use std::process::Command;

use crate::support::*;

#[test]
fn a_key_that_a_template_left_empty_is_an_error_and_removes_nothing() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    for empty in ["version:\n", "version: ~\n", "version: ''\r\n"] {
        world.write("stages/dev/web/metadata.yaml", &format!("# The pin\n{empty}"));
        world.towpath("validate").fails().says("metadata.yaml:2").says("`version` has no value");
    }
    world.write("stages/dev/web/metadata.yaml", "version:\n");
    world.towpath("sync").fails().says("`version` has no value");
    world.write("stages/dev/web/metadata.yaml", "version: HEAD\nnamespace:\n");
    world.towpath("sync").fails().says("`namespace` has no value");
    world.pin("dev", "web", "HEAD");
    world.write("services/web/metadata.yaml", "namespace:\n");
    world.towpath("sync").fails().says("`namespace` has no value");
    assert!(world.has("configmap/web"));

    world.write("stages/dev/web/metadata.yaml", "previous: 1.0.0\n");
    world.sync();
    assert!(!world.has("configmap/web"));
}

/// Returns a ConfigMap that the API server refuses.
fn invalid_config_map(name: &str) -> String {
    object("v1", "ConfigMap", name, "data: {'not a key': x}")
}

#[test]
fn a_renamed_service_keeps_its_objects_until_the_new_one_is_applied() {
    let world = World::new();
    world.service("basket", &[config_map("basket", "1")]);
    world.service("web", &[config_map("web", "1"), config_map("extra", "1")]);
    world.service("unrelated", &[config_map("unrelated", "1")]);
    world.sync();
    world.remove_service("basket");
    world.service("carts", &[invalid_config_map("carts")]);
    world.service("web", &[config_map("web", "1")]);
    let reason = "dev/basket was removed when dev/carts was added";
    let hold = world.towpath("plan").hold(reason);
    assert_eq!(world.towpath("sync").fails().hold(reason), hold);
    assert!(world.has("configmap/basket") && !world.has("configmap/extra"));

    // A later removal has nothing to do with the service that fails.
    world.remove_service("unrelated");
    assert_eq!(world.towpath("sync").fails().hold("was removed when"), hold);
    assert!(!world.has("configmap/unrelated"));

    world.service("carts", &[config_map("carts", "1")]);
    world.sync().omits("Hold");
    assert!(world.has("configmap/carts") && !world.has("configmap/basket"));

    // Syncing the two services one at a time, in either order, does not get around the hold. Confirming it does.
    world.remove_service("carts");
    world.service("trolley", &[invalid_config_map("trolley")]);
    world.towpath("sync --service trolley").fails();
    world.confirm(&world.towpath("sync --service carts").ok().hold("dev/trolley"));
    world.towpath("sync").fails().omits("Hold");
    assert!(!world.has("configmap/carts"));
}

#[test]
fn a_rename_that_works_is_never_held() {
    let world = World::new();
    world.service("basket", &[config_map("basket", "1")]);
    let server = world.serve(".");
    eventually("it is applied", || world.has("configmap/basket"));
    std::fs::rename(world.path("stages/dev/basket"), world.path("stages/dev/carts")).unwrap();
    world.manifests("carts", &[config_map("carts", "1")]);
    eventually("it is replaced", || world.has("configmap/carts") && world.record("dev.basket").is_null());
    assert!(!world.has("configmap/basket") && !server.log().contains("was removed when"), "{}", server.log());
}

#[test]
fn a_renamed_stage_keeps_a_service_that_its_successor_cannot_apply() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    world.manifests("web", &[invalid_config_map("web")]);
    world.stages(&["test"]);
    std::fs::rename(world.path("stages/dev"), world.path("stages/test")).unwrap();
    world.towpath("sync").fails().hold("dev/web was removed when test/web was added");
    assert!(world.has("configmap/web"));
}

#[test]
fn renaming_the_project_is_held() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.commit();
    world.sync();
    let copy = "configmap/web -n PROJECT-new-dev";
    let reason = world.fill("runs here as project PROJECT, and now names its project PROJECT-new");
    world.write("project.yaml", "name: PROJECT-new");
    let hold = world.towpath("plan").ok().hold(&reason);
    assert_eq!(world.sync().hold(&reason), hold);
    assert!(!world.has(copy) && !world.has("namespace/PROJECT-new-dev"));

    // Undoing the rename leaves no trace of the new name.
    world.remove("project.yaml");
    world.sync().omits("Hold");
    world.towpath("status --project PROJECT-new").fails().says("has no project");

    // Another clone knows the repository by its history.
    world.write("project.yaml", "name: PROJECT-new");
    world.commit();
    world.git("clone -q --bare . ../clone.git");
    assert_eq!(world.towpath("sync ../clone.git").ok().hold(&reason), hold);
    world.towpath(&format!("confirm {hold} --project PROJECT-new")).ok();
    world.sync().omits("Hold");
    assert!(world.has(copy) && world.has("configmap/web"));
}

#[test]
fn a_second_project_in_one_repository_is_no_rename() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.commit();
    world.sync();
    world.copy_in(&world.path(""), "../second/.keptn");
    world.write("../second/.keptn/project.yaml", "name: PROJECT-second");
    world.commit();
    world.towpath("sync second").ok().omits("Hold");
    assert!(world.has("configmap/web -n PROJECT-second-dev"));
}

#[test]
fn a_stage_pinned_by_hand_keeps_its_commit_when_the_tag_moves() {
    let world = World::new();
    let move_tag = |value: &str| {
        world.manifests("web", &[config_map("web", value), config_map("size", "small")]);
        let commit = world.commit();
        world.git("tag -f web-1.0.0");
        commit
    };
    world.pin("dev", "web", "1.0.0");
    move_tag("first");
    world.sync();
    let second = move_tag("second");
    world.towpath("plan --exit-code").ok().says("has moved");
    world.sync();
    assert_eq!(world.value("web"), "first");
    world.status().says(&format!("the tag web-1.0.0 has moved to {second:.10}"));

    // A server repairs drift from that commit, and applies the stage's own overrides to it.
    let _server = world.serve(".");
    world.kubectl("delete configmap web").ok();
    eventually("drift is repaired", || world.value("web") == "first");
    let third = move_tag("third");
    world.write("stages/dev/web/manifests/size.yaml", &config_map("size", "large"));
    eventually("the override is applied", || world.value("size") == "large");
    eventually("the move shows", || world.status().stdout.contains(&format!("has moved to {third:.10}")));
    assert_eq!(world.value("web"), "first");

    world.write("stages/dev/web/metadata.yaml", &format!("version: 1.0.0\nresolved: 1.0.0@{third}\n"));
    eventually("the pin follows the tag on request", || world.value("web") == "third");
    eventually("the warning ends", || !world.status().stdout.contains("has moved"));
}

#[test]
fn a_renamed_stage_does_not_follow_a_moved_tag() {
    let world = World::new();
    world.pin("dev", "web", "1.0.0");
    for value in ["first", "second"] {
        world.manifests("web", &[config_map("web", value)]);
        world.commit();
        world.git("tag -f web-1.0.0");
        world.sync();
    }
    world.stages(&["test"]);
    std::fs::rename(world.path("stages/dev"), world.path("stages/test")).unwrap();
    world.sync().says("has moved");
    assert_eq!(world.value("web -n PROJECT-test"), "first");
}

#[test]
fn a_moved_tag_whose_old_commit_is_gone_changes_nothing() {
    let world = World::new();
    world.pin("dev", "web", "1.0.0");
    let base = world.commit();
    for value in ["first", "second"] {
        world.git(&format!("checkout -q --detach {base}"));
        world.manifests("web", &[config_map("web", value)]);
        world.commit();
        world.git("tag -f web-1.0.0");
        world.git("checkout -q main");
        world.git(&format!("clone -q --bare --no-local . ../{value}.git"));
    }
    world.towpath("sync ../first.git").ok();
    world.towpath("sync ../second.git").fails().says("has moved").says("add `resolved: 1.0.0@");
    assert_eq!(world.value("web"), "first");
}

/// Returns `count` ConfigMaps whose names have nearly the maximum length and do not compress well.
fn with_long_names(count: usize, generation: &str) -> Vec<String> {
    let random =
        run(Command::new("od").args(["-An", "-v", "-tx1", "-w120", &format!("-N{}", count * 120), "/dev/urandom"]), "");
    random.stdout.lines().map(|line| config_map(&format!("{generation}-{}", line.replace(' ', "")), "1")).collect()
}

#[test]
#[ignore = "takes minutes; scripts/test --long runs it"]
fn a_service_of_five_thousand_objects_is_renamed_and_has_all_its_objects_renamed() {
    let world = World::new();
    let sync = || world.towpath("sync --timeout 20m").ok();
    let parts = || world.get("configmaps -n towpath-system -l towpath.dev/record,towpath.dev/project=PROJECT");
    let objects = with_long_names(5000, "old");
    world.service("first", &objects);
    sync().says("5001 created");
    world.remove_service("first");
    world.service("second", &objects);
    sync().says("5000 moved");
    assert!(world.record("dev.first").is_null());

    world.service("second", &with_long_names(5000, "new"));
    world.confirm(&sync().says("5000 created").hold("would delete 5000"));
    assert!(!parts()["items"].as_array().unwrap().is_empty());
    sync().says("5000 deleted");
    world.assert_nothing_to_do();
    world.towpath("forget --project PROJECT --stage dev").ok();
    assert!(parts()["items"].as_array().is_none_or(Vec::is_empty));
    world.kubectl("delete namespace PROJECT-dev --wait=false").ok();
}

#[test]
fn a_record_too_large_for_etcd_is_stored_and_read_whole() {
    let world = World::new();
    // The API server refuses the first object, so all the objects are recorded and none has to be applied.
    let refused = object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "refused", "spec: {}");
    world.service("large", &[with_long_names(4999, "large"), vec![refused]].concat());
    world.towpath("sync").fails().says("cannot apply").omits("cannot save");
    assert!(world.record("dev.large")["status"]["compressed"].is_object());
    let forgotten = world.towpath("forget --project PROJECT --stage dev --service large").ok();
    assert_eq!(forgotten.stdout.matches("/large-").count(), 4999);
}
