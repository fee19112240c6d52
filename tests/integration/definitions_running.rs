//! Tests service definitions whose Pods run on a real node.

use std::path::Path;

use serde_json::Value;

use crate::support::*;

fn world() -> World {
    let mut world = World::new();
    if let Some(image) = std::env::var_os("TOWPATH_RUNNER_IMAGE") {
        world.set("TOWPATH_RUNNER_IMAGE", image);
    }
    world
}

/// Returns the Pods with this label that are not being deleted.
fn pods(world: &World, label: &str) -> Vec<Value> {
    let all = world.get(&format!("pods -l start.towpath.dev/{label}"));
    all["items"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        .cloned()
        .collect()
}

fn pod_names(world: &World, label: &str) -> Vec<String> {
    pods(world, label).iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

/// Returns the earliest time at which a Pod with this label logged the text.
fn first_logged_at(world: &World, label: &str, text: &str) -> String {
    let log = world.kubectl(&format!("logs --timestamps --tail 100 -l start.towpath.dev/{label}")).ok().stdout;
    let times = log.lines().filter(|line| line.contains(text)).map(|line| line.split(' ').next().unwrap().to_owned());
    times.min().unwrap_or_else(|| panic!("no {text:?} in {log}"))
}

fn sync_and_wait(world: &World) -> Run {
    world.towpath("sync --wait --timeout 120s").ok()
}

fn clean_up(world: &World) {
    world.kubectl("delete namespace PROJECT-dev --wait=false").ok();
}

#[test]
fn the_example_trio_starts_in_order_and_a_parameter_rolls_only_its_reader() {
    if !has_node() {
        return;
    }
    let world = world();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("example-repo/.keptn/services");
    for service in ["orders-db", "orders", "orders-web"] {
        world.copy_in(&example.join(service), &format!("services/{service}"));
        world.pin("dev", service, "HEAD");
    }
    world.write("base/values.yaml", "currency: EUR");
    sync_and_wait(&world);
    let times = [
        ("service=orders-db", "starting orders-db"),
        ("command=orders-migrate", "running migrate"),
        ("command=orders-migrate", "created orders"),
        ("service=orders", "starting orders"),
        ("service=orders-web", "starting web"),
    ];
    let times = times.map(|(label, text)| first_logged_at(&world, label, text));
    assert!(times.is_sorted(), "{times:?}");
    let shows = |text: &str| {
        let page = "get --request-timeout 5s --raw /api/v1/namespaces/PROJECT-dev/services/orders-web:8080/proxy/cgi-bin/orders";
        eventually(text, || world.kubectl(page).stdout.trim() == text);
    };
    shows("Your orders, in EUR: 0 orders");
    world.assert_nothing_to_do();

    let others =
        || ["service=orders-db", "service=orders", "command=orders-migrate"].map(|label| pod_names(&world, label));
    let before = others();
    let password = world.get("secret/orders-db-generated")["data"].clone();
    assert_eq!(before.each_ref().map(Vec::len), [1, 2, 1]);
    // The database is rendered again, with another password that must not be used.
    world.write("stages/dev/orders-db/manifests/extra.yaml", &config_map("extra", "1"));
    world.write("base/values.yaml", "currency: CHF");
    world.towpath("plan").ok().says("Your orders, in CHF").omits("Secret");
    sync_and_wait(&world);
    shows("Your orders, in CHF: 0 orders");
    assert_eq!((others(), world.get("secret/orders-db-generated")["data"].clone()), (before, password));

    // Delete the Job, as if its day to live were over. A new Pod still finds the migration done.
    world.kubectl("delete job orders-migrate").ok();
    world.write("stages/dev/orders/values.yaml", "replicas: 3");
    sync_and_wait(&world);
    assert_eq!((pod_names(&world, "service=orders").len(), world.has("job/orders-migrate")), (3, false));
    clean_up(&world);
}

#[test]
fn status_says_what_is_awaited_and_how_a_command_failed_and_signals_reach_the_daemon() {
    if !has_node() {
        return;
    }
    let world = world();
    // A container's log keeps the order of lines only within one stream, and towpath-start writes to stderr.
    let store = "
service:
  name: store
  image: busybox:1.35
  pre: [{name: prepare, type: single, retries: 0, command: 'echo no room for {{ key }} >&2; exit {{ code }}'}]
  daemon: sleep 3600
  post: [{name: announce, type: single, command: 'true'}]";
    world.define("store", store, &[("defaults.yaml", "configs: {code: 3}\nsecret_configs: {key: very-secret}")]);
    let agent = "
service:
  name: agent
  kind: DaemonSet
  image: busybox:1.35
  env: {KEY: 'is {{ key }}'}
  probes: {readiness: 'test \"$KEY\" = \"is {{ key }}\"'}
  daemon: {command: /bin/agent, user: nobody, files: [agent], dependencies: ['store:local', announce]}
files:
  agent: {path: /bin/agent, content: agent.j2, perm: '0500', user: nobody}";
    let script = "#!/bin/sh\ntrap 'echo reloaded' HUP\ntrap 'exit 7' TERM\necho $(id -un) has {{ key }}\nwhile :; do sleep 1 & wait; done";
    world.define("agent", agent, &[("agent.j2", script)]);

    world.sync();
    for expected in [
        "waiting for service store on this node, command store/announce",
        "no room for *** | towpath-start: prepare failed with exit code 3; mend it",
    ] {
        eventually(expected, || world.status().omits("very-secret").all().contains(expected));
    }

    world.write("stages/dev/values.yaml", "code: 0");
    sync_and_wait(&world);
    assert!(
        first_logged_at(&world, "service=store", "starting store")
            < first_logged_at(&world, "command=store-announce", "running")
    );
    let pod = pod_names(&world, "service=agent").remove(0);
    let logs = |text: &str| eventually(text, || world.kubectl(&format!("logs {pod}")).stdout.contains(text));
    logs("nobody has very-secret");
    world.kubectl(&format!("exec {pod} -- kill -HUP 1")).ok();
    logs("reloaded");
    // The container may end before `exec` has returned.
    world.kubectl(&format!("exec {pod} -- kill -TERM 1"));
    eventually("it ends with the daemon's code", || {
        world.get(&format!("pod/{pod}"))["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == 7
    });
    clean_up(&world);
}
