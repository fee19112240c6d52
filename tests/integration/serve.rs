//! Tests `serve`, the reconciler that keeps running.

use serde_json::Value;

use crate::support::*;

#[test]
fn it_watches_a_folder_repairs_drift_and_stops_cleanly() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    let mut server = world.serve(". --interval 1h --log-format json");
    eventually("it is synced", || world.value("web") == "1");
    assert_eq!([server.probe("/healthz"), server.probe("/readyz"), server.probe("/other")], [200, 200, 401]);

    world.service("web", &[config_map("web", "2")]);
    eventually("an edit arrives", || world.value("web") == "2");
    world.write("../elsewhere/a.yaml", &config_map("far", "1"));
    world.write("services/far/metadata.yaml", "source: {path: elsewhere}");
    world.pin("dev", "far", "HEAD");
    eventually("a new service arrives", || world.value("far") == "1");
    world.write("../elsewhere/a.yaml", &config_map("far", "2"));
    eventually("an edit outside .keptn arrives", || world.value("far") == "2");

    std::fs::rename(world.path(""), world.home().join("away")).unwrap();
    server.await_log("there is no .keptn folder");
    std::fs::rename(world.home().join("away"), world.path("")).unwrap();
    for value in ["3", "2"] {
        world.service("web", &[config_map("web", value)]);
        eventually("the folder is watched again", || world.value("web") == value);
    }

    world.kubectl(r#"patch configmap web -p {"data":{"value":"edited"}}"#).ok();
    eventually("an edit is repaired", || world.value("web") == "2");
    world.kubectl("label configmap web towpath.dev/project-").ok();
    world.kubectl("delete configmap far").ok();
    eventually("a deletion is repaired", || world.has("configmap/far"));
    eventually("a label is repaired", || {
        world.get("configmap/web")["metadata"]["labels"]["towpath.dev/project"] == world.project
    });

    world.towpath("sync").fails().says("a running server");
    world
        .towpath(&format!("serve . --data-dir {}/data", world.home().display()))
        .fails()
        .says("another server is using it");
    assert_eq!(server.terminate(), Some(0));
    let lines: Vec<Value> = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["service"] == "web" && line["message"].as_str().unwrap().ends_with("to repair drift"))
    );
    assert!(world.get("lease/project.PROJECT -n towpath-system")["spec"]["holderIdentity"].is_null());
}

#[test]
fn a_second_server_stands_by_until_the_first_stops() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    let mut first = world.serve(".");
    first.await_log("reconciling");
    let second = Background::start(&world, "towpath serve . --listen 127.0.0.1:0");
    second.await_log("standing by");
    first.terminate();
    world.service("web", &[config_map("web", "2")]);
    eventually("the second takes over", || world.value("web") == "2");
}

#[test]
fn it_survives_the_git_server_going_away_and_can_be_suspended_meanwhile() {
    let mut world = World::new();
    let gitea = Gitea::new();
    gitea.authorise(&mut world);
    world.service("web", &[config_map("web", "1")]);
    world.service("other", &[config_map("other", "1")]);
    world.commit();
    gitea.push(&world);
    let relay = Relay::to(gitea.host.rsplit(':').next().unwrap().parse().unwrap());
    relay.set_open(false);
    let server = world.serve(&format!("https://127.0.0.1:{}/{}/PROJECT.git --interval 200ms", relay.port, gitea.user));
    server.await_log("cannot fetch");
    assert_eq!([server.probe("/healthz"), server.probe("/readyz")], [200, 503]);
    relay.set_open(true);
    eventually("it is synced", || world.value("web") == "1" && world.value("other") == "1");

    relay.set_open(false);
    eventually("status tells", || world.status().stdout.contains("cannot fetch"));
    world.towpath("suspend --project PROJECT --service web --reason incident").ok();
    eventually("the server knows", || world.record("dev.web")["status"]["sync"] == "Suspended");
    world.kubectl("delete configmap web other").ok();
    eventually("drift is still repaired", || world.has("configmap/other"));
    assert!(!world.has("configmap/web"));
    world.towpath("resume --project PROJECT").ok();
    eventually("it is resumed", || world.has("configmap/web"));

    world.service("web", &[config_map("web", "2")]);
    world.commit();
    gitea.push(&world);
    relay.set_open(true);
    eventually("the push arrives", || world.value("web") == "2");
    eventually("status is clear", || !world.status().stdout.contains("cannot fetch"));
}

#[test]
fn it_survives_the_api_server_going_away() {
    let mut second = Second::take();
    let world = second.world();
    world.service("web", &[config_map("web", "1")]);
    let server = world.serve(".");
    eventually("it is synced", || world.value("web") == "1");
    second.set_running(false);
    world.service("web", &[config_map("web", "2")]);
    eventually("it is not ready", || server.probe("/readyz") == 503);
    second.set_running(true);
    eventually("the edit arrives", || world.value("web") == "2");
    world.kubectl("delete configmap web").ok();
    eventually("drift is repaired again", || world.has("configmap/web"));
}

#[test]
fn a_broken_commit_leaves_the_last_good_one_in_force() {
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    let server = world.serve(".");
    eventually("it is synced", || world.value("web") == "1");
    world.write("project.yaml", "name: renamed");
    server.await_log("now names its project renamed");
    world.write("shipyard.yaml", "spec: [");
    server.await_log("shipyard.yaml:1");
    world.kubectl("delete configmap web").ok();
    eventually("drift is still repaired", || world.has("configmap/web"));
}

#[test]
fn a_confirmation_takes_effect_at_once_and_a_deleted_record_is_made_again() {
    let world = World::new();
    world.service("web", &[config_map("web", "1"), volume_claim("disk", "none")]);
    let _server = world.serve(".");
    eventually("it is synced", || world.record("dev.web")["status"]["sync"] == "Synced");
    world.kubectl("-n towpath-system delete stagedservice PROJECT.dev.web").ok();
    eventually("the record is back", || world.record("dev.web")["status"]["sync"] == "Synced");
    world.service("web", &[config_map("web", "1")]);
    eventually("it is held", || world.record("dev.web")["status"]["sync"] == "Held");
    world.confirm(&world.status().hold("PersistentVolumeClaim"));
    eventually("the claim is gone", || !world.has("pvc/disk"));
}

#[test]
fn a_suspension_has_a_scope_a_reason_and_an_end() {
    let world = World::new();
    world.stages(&["dev", "other"]);
    world.service("web", &[config_map("web", "1")]);
    world.pin("other", "web", "HEAD");
    world.sync();
    world.towpath("suspend --project PROJECT --stage dev").exits(2);
    world.towpath("suspend --project PROJECT --stage dve --reason x").fails().says("did you mean `dev`?");
    world.towpath("suspend --project PROJECT --stage dev --reason freeze --until 1h").ok();
    world.status().ok().says("HEAD Suspended").says("stage dev is suspended until").says("freeze");

    world.service("web", &[config_map("web", "2")]);
    world.towpath("plan").ok().says("freeze").says("Plan: 1 to update.");
    world.sync().says("1 service suspended");
    assert!(world.value("web") == "1" && world.value("web -n PROJECT-other") == "2");
    world
        .towpath("resume --project PROJECT --stage dev --service web")
        .fails()
        .says("Still, stage dev is suspended")
        .says(" --stage dev`");

    let _server = world.serve(".");
    world.towpath("suspend --project PROJECT --stage dev --reason brief --until 3s").ok();
    eventually("it ends by itself", || world.value("web") == "2");
}

#[test]
fn with_rights_in_its_own_namespaces_only_it_still_repairs_drift() {
    let mut world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    let user = "--serviceaccount PROJECT-dev:user";
    for namespace in ["PROJECT-dev", "towpath-system"] {
        world.kubectl(&format!("-n {namespace} create rolebinding PROJECT --clusterrole cluster-admin {user}")).ok();
    }
    world.kubectl("create clusterrole PROJECT --verb get --resource namespaces").ok();
    world.kubectl(&format!("create clusterrolebinding PROJECT --clusterrole PROJECT {user}")).ok();
    world.become_user();
    world.kubectl("get configmaps -A").fails();
    let _server = world.serve(".");
    for value in ["2", "3"] {
        world.service("web", &[config_map("web", value)]);
        eventually("an edit arrives", || world.value("web") == value);
        world.kubectl("delete configmap web").ok();
        eventually("drift is repaired", || world.has("configmap/web"));
    }
}

#[test]
fn a_flag_that_no_project_of_a_config_file_would_heed_is_refused() {
    let world = World::with_no_cluster();
    for flag in ["--stage dev", "--service web", "--project shop", "--rev main", "--forge gitea"] {
        let name = flag.split(' ').next().unwrap().replace("--forge", "--forge (or TOWPATH_FORGE)");
        world
            .towpath(&format!("serve --config server.yaml {flag}"))
            .fails()
            .says(&format!("{name} is for the project of REPO alone"));
    }
}
