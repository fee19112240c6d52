//! Tests stages on other clusters, with two real control planes.

use std::net::TcpListener;

use crate::support::*;

fn store_kubeconfig(world: &World, name: &str, text: &str) {
    let secret = object("v1", "Secret", name, &format!("stringData: {}", serde_json::json!({"kubeconfig": text})));
    world.kubectl_with("apply --server-side", &[namespace("towpath-system")]);
    world.kubectl_with("-n towpath-system apply --server-side", &[secret]);
}

/// Creates a project whose `web` runs in `dev` on this cluster, and in `far` on the cluster of the Secret `PROJECT`.
fn with_a_far_stage(kubeconfig: &str) -> World {
    let world = World::new();
    world.stages(&["dev", "far"]);
    world.service("web", &[config_map("web", "1")]);
    world.pin("far", "web", "HEAD");
    world.write("stages/far/stage.yaml", "cluster: {kubeconfigSecret: PROJECT}");
    store_kubeconfig(&world, "PROJECT", kubeconfig);
    world
}

const WEB_IN_FAR_STAGE: &str = "web -n PROJECT-far";

fn with_server(kubeconfig: &str, port: u16) -> String {
    let server = kubeconfig.split_whitespace().find(|word| word.starts_with("https://")).unwrap();
    kubeconfig.replace(server, &format!("https://127.0.0.1:{port}"))
}

#[test]
fn a_cluster_that_is_down_shows_as_unreachable_and_delays_no_other_stage() {
    let mut second = Second::take();
    let world = with_a_far_stage(&second.text());
    let _server = world.serve(".");
    eventually("both are synced", || world.value("web") == "1" && world.value(&second.at(WEB_IN_FAR_STAGE)) == "1");
    assert!(!world.has("namespace/PROJECT-far"));

    second.set_running(false);
    world.service("web", &[config_map("web", "2")]);
    eventually("dev goes on", || world.value("web") == "2");
    eventually("far is unreachable", || world.status().stdout.contains("HEAD Unreachable"));
    second.set_running(true);
    eventually("far catches up", || world.value(&second.at(WEB_IN_FAR_STAGE)) == "2");
    world.kubectl(&second.at("delete configmap web -n PROJECT-far")).ok();
    eventually("drift is repaired there", || world.value(&second.at(WEB_IN_FAR_STAGE)) == "2");
}

#[test]
fn a_cluster_that_never_answers_delays_no_other_stage() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = std::fs::read_to_string(setting("TOWPATH_TEST_KUBECONFIG")).unwrap();
    let world = with_a_far_stage(&with_server(&home, silent.local_addr().unwrap().port()));
    let synced = world.towpath("sync").fails().says("far/web").says("cannot reach the cluster");
    assert!(synced.stderr.find("dev/web: created").unwrap() < synced.stderr.find("cannot reach").unwrap());
    let saved = |record: &str| world.record(record)["metadata"]["creationTimestamp"].as_str().unwrap().to_owned();
    assert!(saved("dev.web") < saved("far.web"));
}

#[test]
fn a_dependency_stays_while_its_dependents_cluster_is_away() {
    let second = Second::take();
    let world = with_a_far_stage(&second.text());
    world.service("base", &[config_map("base", "1")]);
    world.write("stages/far/web/metadata.yaml", "version: HEAD\ndependsOn: [dev/base]");
    world.sync();
    store_kubeconfig(&world, "PROJECT", "not a kubeconfig");
    world.remove("stages/far/web");
    world.remove_service("base");
    world.towpath("sync").fails().says("waiting for far/web, which depends on it, to be removed");
    assert!(world.has("configmap/base"));
    store_kubeconfig(&world, "PROJECT", &second.text());
    world.sync();
    assert!(!world.has("configmap/base") && !world.has(&second.at("configmap/web -n PROJECT-far")));
}

#[test]
fn a_rotated_kubeconfig_is_picked_up_and_is_no_move() {
    let second = Second::take();
    let port = second.text().split("127.0.0.1:").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    let relay = Relay::to(port);
    let world = with_a_far_stage(&with_server(&second.text(), relay.port));
    let _server = world.serve(".");
    eventually("far is synced", || world.value(&second.at(WEB_IN_FAR_STAGE)) == "1");
    store_kubeconfig(&world, "PROJECT", &second.text());
    relay.set_open(false);
    world.service("web", &[config_map("web", "2")]);
    eventually("the new kubeconfig is used", || world.value(&second.at(WEB_IN_FAR_STAGE)) == "2");
}

#[test]
fn exec_plugins_and_file_references_need_the_operators_flag() {
    let second = Second::take();
    let text = second.text();
    let world = with_a_far_stage("");
    let token = text.lines().find(|line| line.contains("token:")).unwrap().trim();
    let plugin = world.path("../plugin");
    let witness = world.home().join("ran");
    let answer = format!(
        r#"{{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{{"token":"{}"}}}}"#,
        token.rsplit(' ').next().unwrap().trim_matches('"')
    );
    world.write("../plugin", &format!("touch {}\necho '{answer}'\n", witness.display()));

    store_kubeconfig(&world, "PROJECT", &text.replace(token, &format!("tokenFile: {}", plugin.display())));
    world.towpath("sync").fails().says("refers to a file");
    let exec = format!(
        "exec: {{apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: sh, args: [{}]}}",
        plugin.display()
    );
    store_kubeconfig(&world, "PROJECT", &text.replace(token, &exec));
    world.towpath("sync").fails().says("runs an exec plugin").says("--allow-exec-plugins");
    assert!(!witness.exists());
    world.towpath("sync --allow-exec-plugins").ok();
    assert!(witness.exists() && world.value(&second.at(WEB_IN_FAR_STAGE)) == "1");
}

#[test]
fn pointing_a_stage_at_another_cluster_is_held() {
    let second = Second::take();
    let world = World::new();
    world.service("web", &[config_map("web", "1")]);
    world.sync();
    store_kubeconfig(&world, "PROJECT", &second.text());
    world.write("stages/dev/stage.yaml", "cluster: {kubeconfigSecret: PROJECT}");
    let hold = world.towpath("plan").ok().hold("now points at cluster");
    assert_eq!(world.sync().hold("now points at cluster"), hold);
    assert!(world.has("configmap/web") && !world.has(&second.at("namespace/PROJECT-dev")));

    world.confirm(&hold);
    world.sync();
    assert!(
        world.has(&second.at("configmap/web")) && !world.has("configmap/web") && !world.has("namespace/PROJECT-dev")
    );
    world.assert_nothing_to_do();

    world.write("stages/dev/stage.yaml", "");
    world.confirm(&world.sync().hold("now points at"));
    world.sync();
    world.write("stages/dev/stage.yaml", "cluster: {kubeconfigSecret: PROJECT}");
    assert_ne!(world.sync().hold("now points at"), hold, "a later move could use the first one's confirmation");
}

#[test]
fn forget_drops_the_records_of_a_cluster_that_is_gone_and_deletes_nothing() {
    let second = Second::take();
    let world = with_a_far_stage(&second.text());
    world.sync();
    world.stages(&["dev"]);
    world.remove("stages/far");
    world.kubectl("-n towpath-system delete secret PROJECT").ok();
    world.towpath("sync").fails().says("there is no Secret");

    // When the same name comes to mean another cluster, the objects must not count as deleted.
    store_kubeconfig(&world, "PROJECT", &std::fs::read_to_string(&world.kubeconfig).unwrap());
    world.towpath("sync").fails().says("towpath forget --stage far");
    world
        .towpath("forget --project PROJECT --stage far")
        .ok()
        .says(&world.fill("ConfigMap PROJECT-far/web"))
        .says(&world.fill("Namespace PROJECT-far"))
        .omits("still answers");
    world.sync();
    assert!(world.record("far.web").is_null() && world.value(&second.at(WEB_IN_FAR_STAGE)) == "1");
}
