//! Tests that steps that could lose data are held until someone runs `confirm`.

use crate::support::*;

fn many_config_maps(count: usize) -> Vec<String> {
    (0..count).map(|number| config_map(&format!("many-{number}"), "1")).collect()
}

#[test]
fn deleting_a_namespace_a_claim_a_volume_or_a_definition_is_held_and_blocks_nothing_else() {
    let world = World::new();
    let volume = object(
        "v1",
        "PersistentVolume",
        "PROJECT",
        "spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], storageClassName: PROJECT, hostPath: {path: /tmp}}",
    );
    world.service(
        "data",
        &[
            namespace("PROJECT-extra"),
            volume_claim("disk", "none"),
            volume,
            definition("Widget", "Cluster"),
            config_map("plain", "1"),
        ],
    );
    world.sync();
    world.service("data", &[config_map("other", "1")]);
    let planned = world.towpath("plan").ok().says("4 holds");
    let synced = world.sync();
    assert!(world.has("configmap/other") && !world.has("configmap/plain"));

    let guarded = [
        ("deleting Namespace", "namespace/PROJECT-extra"),
        ("deleting PersistentVolumeClaim", "pvc/disk"),
        ("deleting PersistentVolume ", "pv/PROJECT"),
        ("deleting CustomResourceDefinition", "crd/widgets.PROJECT.example.com"),
    ];
    for (reason, object) in guarded {
        let hold = synced.hold(reason);
        assert_eq!((planned.hold(reason), world.status().hold(reason)), (hold.clone(), hold.clone()));
        assert!(world.has(object), "{object} went before it was confirmed");
        world.confirm(&hold);
        world.sync();
        assert!(!world.has(object), "{object} stayed");
    }
    world.assert_nothing_to_do();
}

#[test]
fn a_confirmation_covers_that_very_object_and_lapses_with_its_hold() {
    let world = World::new();
    let with = [config_map("a", "1"), volume_claim("disk", "none")];
    let without = [config_map("a", "1")];
    world.service("data", &with);
    world.sync();
    world.towpath("confirm 0123456789 --project PROJECT").fails().says("there is no hold");

    // A hold that only `plan` has shown can be confirmed. Then the deletion is called off.
    world.service("data", &without);
    let hold = world.towpath("plan").hold("PersistentVolumeClaim");
    world.confirm(&hold);
    world.service("data", &with);
    world.sync();
    world.service("data", &without);
    assert_eq!(world.sync().hold("PersistentVolumeClaim"), hold);

    world.status().says("To go ahead");
    world.confirm(&hold);
    world.status().says(&format!("Hold {hold} is confirmed")).omits("To go ahead");

    world.service("data", &with);
    world.kubectl("delete pvc disk").ok();
    world.sync();
    world.service("data", &without);
    assert_ne!(world.sync().hold("PersistentVolumeClaim"), hold);
    world.towpath(&format!("confirm {hold} --project PROJECT")).fails();
    assert!(world.has("pvc/disk"));
}

#[test]
fn a_namespace_never_takes_a_held_claim_along() {
    let world = World::new();
    world
        .service("base", &[annotated(namespace("PROJECT-extra"), "towpath.dev/prune: allow"), config_map("base", "1")]);
    world.service("data", &[in_namespace(volume_claim("disk", "none"), "PROJECT-extra"), config_map("data", "1")]);
    world.sync();
    world.service("base", &[config_map("base", "1")]);
    world.service("data", &[config_map("data", "1")]);
    let hold = world.sync().hold("deleting PersistentVolumeClaim");
    assert!(world.has("namespace/PROJECT-extra"));
    world.confirm(&hold);
    world.sync();
    assert!(!world.has("namespace/PROJECT-extra"));
}

#[test]
fn a_stateful_set_that_would_take_its_claims_along_is_held() {
    let world = World::new();
    let policy = "replicas: 0\n  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}";
    world.service("data", &[workload("StatefulSet", "db", policy, "")]);
    world.sync();
    world.remove_service("data");
    world.sync().hold("its volume claims");
    assert!(world.has("statefulset/db"));
}

#[test]
fn recreating_a_claim_is_held() {
    let world = World::new();
    let claim = |class| annotated(volume_claim("disk", class), "towpath.dev/recreate: 'true'");
    world.service("data", &[claim("slow")]);
    world.sync();
    let uid = world.uid("pvc/disk");
    world.service("data", &[claim("fast")]);
    let hold = world.sync().hold("recreating");
    assert_eq!(world.uid("pvc/disk"), uid);
    world.confirm(&hold);
    world.sync();
    assert_eq!(world.get("pvc/disk")["spec"]["storageClassName"], "fast");
}

#[test]
fn pruning_more_than_twenty_objects_and_half_a_stage_is_one_hold() {
    let world = World::new();
    let all = many_config_maps(22);
    let free = annotated(config_map("free", "1"), "towpath.dev/prune: allow");
    world.service("one", &all[..11]);
    world.service("two", &[&all[11..], &[free]].concat());
    world.sync();
    world.remove_service("one");
    world.service("two", &[config_map("new", "1")]);
    let hold = world.sync().hold("23 of the");
    assert!(
        world.has("configmap/many-0")
            && world.has("configmap/many-21")
            && world.has("configmap/new")
            && !world.has("configmap/free")
    );
    world.confirm(&hold);
    world.sync().says("22 deleted");
}

#[test]
fn a_stage_gone_from_the_shipyard_while_its_folder_remains_is_held() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    world.stages(&["dve"]);
    let hold = world.sync().says("did you mean `dve`?").hold("looks like a typo");
    assert!(world.has("configmap/web") && world.has("namespace/PROJECT-dev"));
    world.confirm(&hold);
    world.sync();
    assert!(!world.has("configmap/web") && !world.has("namespace/PROJECT-dev"));
}

#[test]
fn a_removed_stages_namespace_stays_while_a_claim_or_anothers_workload_is_there() {
    for (stranger, kind) in [(volume_claim("theirs", "none"), "pvc"), (deployment("theirs", 0), "deployment")] {
        let world = World::new();
        world.service("web", &[deployment("web", 0)]);
        world.sync();
        world.kubectl_with("create", &[stranger]);
        world.stages(&["other"]);
        world.remove("stages/dev");
        world.sync().hold("-dev/theirs");
        assert!(!world.has("deployment/web") && world.has("namespace/PROJECT-dev"));
        world.kubectl(&format!("delete {kind} theirs")).ok();
        world.sync().omits("Hold");
        assert!(!world.has("namespace/PROJECT-dev"));
    }
}

#[test]
fn a_namespace_that_was_there_before_its_stage_is_held() {
    let world = World::new();
    world.kubectl_with("apply", &[namespace("PROJECT-dev") + "  labels: {team: a}\n"]);
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    assert_eq!(world.get("namespace/PROJECT-dev")["metadata"]["labels"]["team"], "a");
    world.towpath("forget --project PROJECT --stage dev").ok().says("still answers");
    world.sync();
    world.stages(&["other"]);
    world.remove("stages/dev");
    world.sync().hold("deleting Namespace");
    assert!(world.has("namespace/PROJECT-dev"));
}

#[test]
fn the_downgrades_and_deletions_of_a_rewound_branch_are_held() {
    let world = World::new();
    world.manifests("web", &[config_map("web", "1")]);
    world.release("web-1.9.0");
    world.pin("dev", "web", "1.9.0");
    let old = world.commit();
    world.manifests("web", &[config_map("web", "2")]);
    world.release("web-1.10.0");
    world.pin("dev", "web", "1.10.0");
    world.service("newer", &[config_map("newer", "1")]);
    world.commit();
    world.sync();

    world.git(&format!("reset -q --hard {old}"));
    world.service("fresh", &[config_map("fresh", "1")]);
    world.commit();
    let hold = world.sync().hold("take dev/web back to an older version and delete 1 object");
    assert_eq!(world.sync().hold("does not descend"), hold);
    assert!(world.value("web") == "2" && world.has("configmap/newer") && world.has("configmap/fresh"));
    world.confirm(&hold);
    world.sync();
    assert!(world.value("web") == "1" && !world.has("configmap/newer"));

    // From here on it is an ordinary history again.
    world.remove_service("fresh");
    world.commit();
    world.sync().omits("Hold").says("1 deleted");
}

#[test]
fn going_back_by_a_new_commit_is_not_held() {
    let world = World::new();
    for version in ["1.0.0", "2.0.0"] {
        world.manifests("web", &[config_map("web", version)]);
        world.release(&format!("web-{version}"));
    }
    for version in ["2.0.0", "1.0.0"] {
        world.pin("dev", "web", version);
        world.commit();
        world.sync().omits("Hold");
        assert_eq!(world.value("web"), version);
    }
}

#[test]
fn another_repository_with_the_projects_name_deletes_nothing() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.commit();
    world.sync();
    let mut other = World::new();
    other.project = world.project.clone();
    other.stages(&["dev"]);
    other.service("unrelated", &[config_map("unrelated", "1")]);
    other.commit();
    other.sync().hold("another repository");
    assert!(world.has("configmap/web"));
}

#[test]
fn a_rewind_stays_held_in_a_clone_that_never_had_the_lost_commits() {
    let world = World::new();
    world.service("web", &[config_map("web", "old")]);
    let old = world.commit();
    world.service("web", &[config_map("web", "new")]);
    world.commit();
    world.sync();
    world.git(&format!("reset -q --hard {old}"));
    world.git("clone -q --bare --no-local . ../fresh.git");
    let holds = [(); 2].map(|()| world.towpath("sync ../fresh.git").ok().hold("back to an older version"));
    assert!(holds[0] == holds[1] && world.value("web") == "new");
}

#[test]
fn a_mass_prune_stays_held_after_its_replacements_have_been_made() {
    let world = World::new();
    world.service("web", &many_config_maps(25));
    world.sync();
    world.service(
        "web",
        &many_config_maps(25).iter().map(|object| object.replace("many", "renamed")).collect::<Vec<_>>(),
    );
    let hold = world.sync().says("25 created").hold("would delete 25");
    assert_eq!(world.sync().says("no changes").hold("would delete 25"), hold);

    // Syncing only the replacements does not get around the hold either.
    let world = World::new();
    world.service("old", &many_config_maps(25));
    world.sync();
    world.remove_service("old");
    world.service(
        "new",
        &many_config_maps(30).iter().map(|object| object.replace("many", "renamed")).collect::<Vec<_>>(),
    );
    world.towpath("sync --service new").ok().says("30 created");
    world.sync().says("no changes").hold("would delete 25");
}

#[test]
fn a_typo_in_a_stages_folder_is_held_like_one_in_the_shipyard() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    std::fs::rename(world.path("stages/dev"), world.path("stages/dve")).unwrap();
    world.sync().hold("looks like a typo");
    assert!(world.has("configmap/web"));
}

#[test]
fn a_rewound_service_that_follows_the_head_stays_held_through_later_commits() {
    let world = World::new();
    for value in ["old", "new"] {
        world.service("web", &[config_map("web", value)]);
        world.commit();
        world.sync();
    }
    world.git("reset -q --hard HEAD~");
    let hold = world.towpath("plan").hold("back to an older version");
    world.write("../README", "unrelated");
    world.commit();
    assert_eq!((world.sync().hold("back to an older version"), world.value("web")), (hold, "new".into()));

    // New work on the rewritten branch is no downgrade.
    world.service("web", &[config_map("web", "newer")]);
    world.commit();
    world.sync().omits("Hold").says("1 updated");
}

#[test]
fn undoing_the_change_calls_any_hold_off_and_costs_nothing() {
    let world = World::new();
    let hook = annotated(config_map("hook", "1"), "towpath.dev/hook: pre");
    world.service("web", &[&many_config_maps(22)[..], &[hook]].concat());
    world.service("data", &[volume_claim("disk", "none")]);
    world.commit();
    world.sync();
    let uids = || {
        world
            .kubectl("get configmaps,pvc --field-selector metadata.name!=hook -o jsonpath={.items[*].metadata.uid}")
            .ok()
            .stdout
    };
    let before = uids();
    let mistakes: [fn(&World); 5] = [
        |world| world.stages(&["dve"]),
        |world| world.remove_service("data"),
        |world| world.remove("stages"),
        |world| world.service("web", &many_config_maps(1)),
        |world| std::fs::rename(world.path("stages/dev"), world.path("stages/dve")).unwrap(),
    ];
    for mistake in mistakes {
        mistake(&world);
        world.sync().says("Hold");
        world.git("reset -q --hard");
        world.git("clean -qfd");
        world.sync().omits("Hold");
        world.assert_nothing_to_do();
        assert_eq!(uids(), before);
    }
}

#[test]
fn a_generated_password_waits_with_the_held_claim_that_it_unlocks() {
    let world = World::new();
    let hook = annotated(config_map("installed", "1"), "helm.sh/hook: pre-install");
    world.chart("db", "", &[volume_claim("disk", "none"), secret("db", "password: '{{ randAlphaNum 20 }}'"), hook]);
    world.commit();
    world.sync();
    let uids = || [world.uid("secret/db"), world.uid("configmap/installed")];
    let before = uids();
    let remove_stage = || {
        world.stages(&["other"]);
        world.remove("stages");
        world.sync().hold("deleting PersistentVolumeClaim")
    };
    remove_stage();
    world.git("reset -q --hard");
    world.sync();
    assert_eq!(uids(), before);

    world.confirm(&remove_stage());
    world.sync();
    assert!(!world.has("secret/db") && !world.has("namespace/PROJECT-dev"));
}
