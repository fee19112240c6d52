//! Tests cluster pools, cluster claims, and stages that claim their cluster.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

fn cluster_claim(name: &str, more: &str) -> String {
    custom_resource(
        "ClusterClaim",
        &format!("name: {name}"),
        &format!("secret: {name}, clusterLabels: {{matchLabels: {{pool: PROJECT}}}}, {more}"),
    )
}

fn cluster_class(spec: &str, sizes: &str) -> String {
    custom_resource("ClusterClass", "name: small, labels: {pool: PROJECT, size: small}", &format!("{spec}, {sizes}"))
}

fn remove_pool(yard: &Yard) {
    yard.kubectl("delete clusterclaims,clusterclasses --all --timeout 300s").ok();
    assert_eq!((yard.things(), yard.vault("small-member")), (Vec::new(), Vec::new()));
}

#[test]
fn claims_are_served_oldest_first_within_the_maximum_and_say_why_they_wait() {
    let yard = Yard::new();
    let spec = yard.module(MODULE);
    let _server = yard.controllers();
    let says = |object: &str, text: &str| {
        yard.await_status(object, |status| status["conditions"][0]["message"].to_string().contains(text))
    };
    yard.kubectl_with("apply", &[secret("taken", "mine: a"), cluster_claim("taken", ""), cluster_claim("first", "")]);
    says("clusterclaim/first", "no ClusterClass has the labels");
    yard.kubectl_with(
        "apply",
        &[
            cluster_class(&spec, "minimumAvailable: 1, maximum: 2"),
            cluster_claim("second", ""),
            cluster_claim("z-third", ""),
            cluster_claim("a-fourth", "lifetime: 1h"),
        ],
    );
    says("clusterclaim/taken", "is somebody else's");
    says("clusterclaim/z-third", "at its maximum of 2");
    yard.await_reason("clusterclaim/second", "Bound");
    yard.await_reason("clusterclaim/first", "Bound");
    let [first, second] = ["first", "second"].map(|name| yard.secret_text(name, "path"));
    assert!(first != second && Path::new(&first).exists() && yard.secret_text("taken", "mine") == "a");
    assert_eq!(yard.secret_text("first", "password"), yard.fill("hunter2-PROJECT"));
    let counts = |status: &Value| [&status["existing"], &status["assigned"], &status["waiting"]] == [2, 2, 2];
    yard.await_status("clusterclass/small", counts);
    yard.towpath("status").ok().says("POOL").says("2/2");
    yard.towpath("claim -n default -l pool=PROJECT --timeout 2s -- true")
        .fails()
        .says("not in the `allowedNamespaces`");

    yard.kubectl("delete clusterclaim first").ok();
    yard.await_reason("clusterclaim/z-third", "Bound");
    assert!(!Path::new(&first).exists());
    yard.kubectl(r#"patch clusterclaim a-fourth --type merge -p {"spec":{"lifetime":"1s"}}"#).ok();
    eventually("its lifetime has ended", || yard.get("clusterclaim/a-fourth").is_null());
    yard.kubectl("delete clusterclass small --wait=false").ok();
    says("clusterclass/small", "waiting for 2 claims");
    assert!(Path::new(&second).exists());
    remove_pool(&yard);
}

#[test]
fn a_pool_replaces_failed_and_outdated_members_and_the_command_claims_and_releases() {
    let yard = Yard::new();
    let spec = yard.module(&format!("{MODULE}output \"x\" {{ value = var.nothing }}\n"));
    let _server = yard.controllers();
    let always = "[{from: '00:00', until: '12:00', timeZone: UTC, minimumAvailable: 1}, {from: '12:00', until: '00:00', timeZone: UTC, minimumAvailable: 1}]";
    yard.kubectl_with(
        "apply",
        &[cluster_class(&spec, &format!("maximum: 1, schedule: {always}, allowedNamespaces: [default]"))],
    );
    let status = yard.await_status("clusterclass/small", |status| status["failures"]["count"] == 2);
    assert!(status["failures"]["error"].to_string().contains("undeclared input variable"), "{status}");
    yard.module(MODULE);
    yard.await_reason("clusterclass/small", "Available");
    let before = yard.things();
    yard.kubectl(r#"patch secret variables -p {"stringData":{"note":"newer"}}"#).ok();
    eventually("the idle member is replaced", || {
        yard.get("terraformstate/small-member-0")["status"]["outputs"]["note"] == "newer"
    });
    assert!(yard.things().len() == 1 && yard.things() != before);

    fs::write(
        yard.repository().join("job.sh"),
        "echo \"has $TOWPATH_OUTPUT_NOTE\"; test -e \"$TOWPATH_OUTPUT_PATH\" && exit 7",
    )
    .unwrap();
    yard.towpath("claim --selector size=small,pool=PROJECT -- sh job.sh").exits(7).says("has newer");
    fs::write(yard.repository().join("job.sh"), "echo started; exec sleep 100").unwrap();
    let mut job = Background::start(&yard, "towpath claim -l pool=PROJECT -- sh job.sh");
    job.await_log("started");
    assert_eq!(job.terminate(), Some(143));
    assert_eq!(yard.get("clusterclaims -n default"), Value::Null);
    remove_pool(&yard);
}

#[test]
fn a_stage_claims_a_cluster_is_delivered_to_and_gives_it_back() {
    let yard = Yard::new();
    let clusters = tempfile::tempdir().unwrap();
    yard.pool_of_clusters(clusters.path());
    yard.manifests(
        "web",
        &[
            config_map("web", "one"),
            volume_claim("data", "none"),
            in_namespace(annotated(config_map("kept", "1"), "towpath.dev/prune: never"), "default"),
        ],
    );
    yard.write("shipyard.yaml", "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: PROJECT}\nspec: {stages: [{name: dev}, {name: trial, sequences: [{name: delivery, tasks: [{name: deployment}]}]}]}");
    let choose = |more: &str| {
        yard.write("stages/trial/stage.yaml", &format!("cluster:\n  claim: {{matchLabels: {{pool: PROJECT}}{more}}}\n"))
    };
    choose("");
    yard.pin("trial", "web", "HEAD");
    yard.towpath("plan")
        .ok()
        .says("+ create ClusterClass")
        .says("+ create ClusterClaim")
        .says("once its stage has claimed a cluster");
    yard.sync();
    let access = yard.home().join("trial");
    let there = || {
        fs::write(&access, yard.secret_text("claim.PROJECT.trial -n towpath-system", "kubeconfig")).unwrap();
        yard.get(&format!("configmap/web -n PROJECT-trial --kubeconfig {}", access.display()))
    };
    let first = there();
    assert_eq!(first["data"], json!({"value": "one"}));
    assert!(!yard.has("namespace/PROJECT-trial"));
    yard.assert_nothing_to_do();

    choose(", matchExpressions: [{key: spot, operator: DoesNotExist}]");
    let hold = yard.sync().hold("destroys the cluster that it was given");
    assert_eq!(there()["metadata"]["uid"], first["metadata"]["uid"]);
    yard.confirm(&hold);
    yard.sync();
    assert_ne!(there()["metadata"]["uid"], first["metadata"]["uid"]);

    yard.stages(&["dev"]);
    yard.remove("stages/trial");
    let held = yard.towpath("sync").says("keeping the cluster until");
    held.hold("is marked to stay, but its claimed cluster");
    assert!(yard.has("clusterclaim/PROJECT.trial -n towpath-system"));
    yard.remove("cluster-classes");
    yard.towpath("plan").ok().hold("its claimed ones when");
    for line in held.stdout.lines() {
        if let Some((_, hold)) = line.split_once("towpath confirm ") {
            yard.confirm(hold);
        }
    }
    yard.towpath("sync");
    yard.sync();
    assert_eq!(fs::read_dir(clusters.path()).unwrap().count(), 0);
    assert_eq!(yard.get("clusterclasses,terraformstates -n PROJECT-pool"), Value::Null);
}

#[test]
#[ignore = "long"]
fn two_hundred_claims_with_random_kills_share_no_member_and_leave_nothing() {
    let yard = Yard::new();
    let spec = yard.module(MODULE);
    let mut server = yard.controllers();
    yard.kubectl_with("apply", &[cluster_class(&spec, "minimumAvailable: 3, maximum: 6")]);
    let mut seed = 5u64;
    let mut given = HashSet::new();
    for round in 0..40 {
        let names: Vec<String> = (0..5).map(|number| format!("job-{round}-{number}")).collect();
        yard.kubectl_with("create", &names.iter().map(|name| cluster_claim(name, "")).collect::<Vec<_>>());
        for name in &names {
            let mut path = String::new();
            eventually("the claim has its Secret", || {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                if (seed >> 33).is_multiple_of(12) {
                    server.kill();
                    server = yard.serve("");
                }
                assert!(yard.things().len() <= 6);
                path = yard.secret_text(name, "path");
                !path.is_empty()
            });
            assert!(Path::new(&path).exists() && given.insert(path), "{name} got a member that is gone or shared");
            yard.kubectl(&format!("delete clusterclaim {name}")).ok();
        }
    }
    remove_pool(&yard);
}
