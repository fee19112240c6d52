//! Tests that an object has one owning service, and keeps its UID when the owner changes.

use crate::support::*;

#[test]
fn an_object_keeps_its_uid_when_it_moves_between_services_stages_and_versions() {
    let world = World::new();
    world.stages(&["dev", "other"]);
    let shared = [
        in_namespace(volume_claim("disk", "none"), "PROJECT-dev"),
        in_namespace(custom("Widget", "one"), "PROJECT-dev"),
    ];
    world.service("base", &[definition("Widget", "Namespaced")]);
    world.service("giver", &[&shared[..], &[config_map("giver", "1")]].concat());
    world.sync();
    let uids = || [world.uid("pvc/disk"), world.uid("widgets.PROJECT.example.com/one")];
    let before = uids();
    let settle = || {
        world.sync().omits("Hold").omits("deleted");
        world.assert_nothing_to_do();
        assert_eq!(uids(), before);
    };

    world.service("giver", &[config_map("giver", "1")]);
    world.service("receiver", &shared);
    world.towpath("plan").ok().says("(from dev/giver)").says("Plan: 2 to move.");
    settle();

    world.remove_service("receiver");
    world.service("renamed", &shared.clone().map(|object| object.replace("example.com/v1", "example.com/v2")));
    settle();
    assert!(world.record("dev.receiver").is_null());

    world.remove("stages/dev/renamed");
    world.pin("other", "renamed", "HEAD");
    settle();

    world.manifests("renamed", &shared);
    settle();
}

/// Creates two pinned services. At version 1 of both the claim is in `giver`, and at version 2 it is in `receiver`.
fn two_pinned_services() -> (World, String) {
    let world = World::new();
    world.manifests("giver", &[config_map("giver", "1"), config_map("moving", "of the giver")]);
    world.manifests("receiver", &[config_map("receiver", "1")]);
    world.release("giver-1");
    world.git("tag receiver-1");
    world.manifests("giver", &[config_map("giver", "2")]);
    world.manifests("receiver", &[config_map("receiver", "2"), config_map("moving", "of the receiver")]);
    world.release("giver-2");
    world.git("tag receiver-2");
    world.pin("dev", "giver", "1");
    world.pin("dev", "receiver", "1");
    world.sync();
    let uid = world.uid("configmap/moving");
    (world, uid)
}

#[test]
fn a_pinned_giver_that_arrives_first_leaves_the_object_for_the_receiver() {
    let (world, uid) = two_pinned_services();
    world.pin("dev", "giver", "2");
    world.towpath("plan").ok().says("stays for dev/receiver").omits("delete");
    world.sync();
    world.sync().says("no changes");
    assert_eq!(world.uid("configmap/moving"), uid);
    world.pin("dev", "receiver", "2");
    world.sync();
    assert_eq!((world.uid("configmap/moving"), world.value("moving")), (uid, "of the receiver".into()));
    assert_eq!(world.record("dev.giver")["status"]["inventory"].as_array().unwrap().len(), 1);
}

#[test]
fn a_pinned_receiver_that_arrives_first_takes_the_object_and_gives_it_back_on_a_rollback() {
    let (world, uid) = two_pinned_services();
    for (service, version, value) in [
        ("receiver", "2", "of the receiver"),
        ("receiver", "1", "of the giver"),
        ("receiver", "2", "of the receiver"),
        ("giver", "2", "of the receiver"),
    ] {
        world.pin("dev", service, version);
        world.towpath("validate").ok();
        world.sync();
        world.assert_nothing_to_do();
        assert_eq!(
            (world.uid("configmap/moving"), world.value("moving")),
            (uid.clone(), value.into()),
            "{service} {version}"
        );
    }
}

#[test]
fn a_move_or_a_rename_into_a_service_that_does_not_render_deletes_nothing() {
    let world = World::new();
    world.service("giver", &[config_map("giver", "1"), config_map("moving", "1")]);
    world.service("receiver", &[config_map("receiver", "1")]);
    world.chart("old-name", "", &[config_map("'{{ .Values.name | default \"templated\" }}'", "1")]);
    world.sync();
    let uid = world.uid("configmap/moving");

    world.service("giver", &[config_map("giver", "1")]);
    world.service("receiver", &[config_map("moving", "1"), "kind: [\n".to_owned()]);
    world.remove_service("old-name");
    world.chart("new-name", "", &["{{ fail \"not yet\" }}".to_owned()]);
    world.towpath("sync").fails().omits("deleted");
    assert!(world.has("configmap/templated"));
    world.service("receiver", &[config_map("moving", "1")]);
    world.towpath("sync").fails();
    assert_eq!(world.uid("configmap/moving"), uid);
}

#[test]
fn an_object_that_another_service_stage_or_project_owns_is_refused_naming_both() {
    let world = World::new();
    let contested = |value| in_namespace(config_map("contested", value), "PROJECT-dev");
    world.service("owner", &[contested("of the owner")]);
    world.sync();

    world.stages(&["dev", "other"]);
    world.service("rival", &[contested("of the rival")]);
    world
        .towpath("sync")
        .fails()
        .says("dev/rival declares ConfigMap")
        .says("which dev/owner owns")
        .says("1 service failed");
    world.remove("stages/dev/rival");
    world.pin("other", "rival", "HEAD");
    world.towpath("plan").fails().says("other/rival declares ConfigMap").says("which dev/owner owns");

    let stranger = World::new();
    stranger.service("thief", &[world.fill(&contested("of the stranger"))]);
    stranger
        .towpath("sync")
        .fails()
        .says(&format!("dev/thief of project {}", stranger.project))
        .says(&format!("dev/owner of project {}", world.project));
    stranger.remove_service("thief");
    stranger.sync();
    assert_eq!(world.value("contested"), "of the owner");
}

#[test]
fn a_service_may_declare_its_stages_namespace_and_two_stages_may_share_one() {
    let world = World::new();
    world.stages(&["dev", "other"]);
    world.write("stages/other/stage.yaml", "namespace: PROJECT-dev");
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    let uid = world.uid("namespace/PROJECT-dev");
    world.service("web", &[config_map("web", "1"), namespace("PROJECT-dev") + "  labels: {team: a}\n"]);
    world.towpath("validate").ok();
    world.sync();
    assert_eq!(world.get("namespace/PROJECT-dev")["metadata"]["labels"]["team"], "a");
    world.assert_nothing_to_do();

    world.service("web", &[config_map("web", "1")]);
    world.sync().omits("Hold");
    world.stages(&["other"]);
    world.remove("stages/dev");
    world.sync().omits("Hold");
    assert!(world.has("namespace/PROJECT-dev") && world.uid("namespace/PROJECT-dev") == uid);
    world.assert_nothing_to_do();
}

#[test]
fn nothing_is_taken_from_a_suspended_service() {
    let world = World::new();
    world.service("old", &[config_map("web", "1")]);
    world.sync();
    world.towpath("suspend --project PROJECT --service old --reason hotfix").ok();
    world.remove_service("old");
    world.service("new", &[config_map("web", "2")]);
    world.towpath("sync").fails().says("dev/old, which is suspended");
    assert_eq!(world.value("web"), "1");
}

#[test]
fn under_a_server_a_pinned_giver_takes_its_object_back_each_time() {
    let (world, uid) = two_pinned_services();
    let _server = world.serve(".");
    for (version, value) in [("2", "of the receiver"), ("1", "of the giver")].repeat(4) {
        world.pin("dev", "receiver", version);
        eventually("it has changed hands", || world.value("moving") == value);
    }
    assert_eq!(world.uid("configmap/moving"), uid);
}

#[test]
fn a_name_that_is_taken_during_a_large_first_sync_is_not_taken_for_new() {
    let world = World::new();
    world.sync();
    world.kubectl_with("create", &[config_map("gate", "old") + "  finalizers: [example.com/wait]\n"]);
    world.kubectl("delete configmap gate --wait=false").ok();
    let names = (0..40).map(|number| format!("many-{number}")).chain(["gate".to_owned()]);
    world.service("first", &names.map(|name| config_map(&name, "1")).collect::<Vec<_>>());
    world.service("second", &[config_map("taken", "of Git")]);
    world.write("services/second/metadata.yaml", "dependsOn: [first]\n");

    let sync = Background::start(&world, "towpath sync --timeout 100s");
    sync.await_log("waiting for the old ConfigMap");
    world.kubectl_with("create", &[config_map("taken", "by hand")]);
    world.kubectl(r#"patch configmap gate --type merge -p {"metadata":{"finalizers":null}}"#).ok();
    sync.await_log("dev/second: adopted ConfigMap");
    assert_eq!(world.value("taken"), "of Git");
}
