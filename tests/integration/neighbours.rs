//! Tests that Towpath leaves alone the fields that other managers own.

use serde_json::json;

use crate::support::*;

fn autoscaler() -> String {
    object(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        "web",
        "spec: {maxReplicas: 9, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}",
    )
}

/// Returns a Deployment whose Pods are never scheduled, so that replicas cost nothing.
fn unscheduled_deployment(replicas: &str, setting: &str) -> String {
    let deployment = workload("Deployment", "web", replicas, &format!("env: [{{name: SETTING, value: '{setting}'}}]"));
    deployment.replace("terminationGrace", "schedulerName: none\n      terminationGrace")
}

#[test]
fn replicas_under_an_autoscaler_are_neither_fought_over_nor_dropped_to_one() {
    let world = World::new();
    let replicas = || world.get("deployment/web")["spec"]["replicas"].clone();
    world.service("web", &[unscheduled_deployment("replicas: 3", "a")]);
    world.sync();

    // Git hands the field over before the autoscaler has ever written it.
    world.service("web", &[unscheduled_deployment("", "b"), autoscaler()]);
    world.sync();
    assert_eq!(replicas(), 3);

    world.kubectl("scale deployment web --replicas 5").ok();
    world.assert_nothing_to_do();
    world.service("web", &[unscheduled_deployment("replicas: 2", "c"), autoscaler()]);
    world.sync();
    assert_eq!(replicas(), 5);

    world.service("web", &[unscheduled_deployment("replicas: 2", "c")]);
    world.sync();
    assert_eq!(replicas(), 2);

    world.kubectl_with("create", &[autoscaler()]);
    world.kubectl("scale deployment web --replicas 4").ok();
    world.sync();
    assert_eq!(replicas(), 4);
}

#[test]
fn injected_sidecars_and_ca_bundles_stay() {
    let world = World::new();
    let hook = "webhooks: [{name: a.example.com, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {caBundle: Cg==, service: {namespace: a, name: b}}}]";
    let webhook = object("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "PROJECT", hook);
    world.service("web", &[unscheduled_deployment("replicas: 0", "a"), webhook.clone()]);
    world.sync();
    world.kubectl(r#"patch deployment web --field-manager injector -p {"spec":{"template":{"spec":{"containers":[{"name":"proxy","image":"proxy"}]}}}}"#).ok();
    world.kubectl(r#"patch validatingwebhookconfiguration PROJECT --field-manager cainjector -p {"webhooks":[{"name":"a.example.com","clientConfig":{"caBundle":"Y2E="}}]}"#).ok();
    world.assert_nothing_to_do();

    world.service("web", &[unscheduled_deployment("replicas: 0", "b"), annotated(webhook, "a: b")]);
    world.sync().says("2 updated");
    assert_eq!(world.get("deployment/web")["spec"]["template"]["spec"]["containers"].as_array().unwrap().len(), 2);
    assert_eq!(world.get("validatingwebhookconfiguration/PROJECT")["webhooks"][0]["clientConfig"]["caBundle"], "Y2E=");
}

#[test]
fn an_ignored_field_is_set_once_and_then_left() {
    let world = World::new();
    let settings = |value: &str| {
        annotated(
            config_map("web", value).replacen("data:", &format!("data:\n  theirs: '{value}'"), 1),
            "towpath.dev/ignore: /data/theirs",
        )
    };
    let image = annotated(deployment("web", 0), "towpath.dev/ignore: /spec/template/spec/containers/0/image");
    world.service("web", &[settings("1"), image.clone()]);
    world.sync();
    world.service("web", &[settings("2"), image.clone()]);
    world.sync();
    assert_eq!(world.get("configmap/web")["data"], json!({"value": "2", "theirs": "1"}));

    world.kubectl(r#"patch configmap web -p {"data":{"theirs":"edited"}}"#).ok();
    world.kubectl("set image deployment/web main=other").ok();
    world.assert_nothing_to_do();
    world.service("web", &[settings("3"), image.replace("3600", "60")]);
    world.sync();
    assert_eq!(world.get("configmap/web")["data"], json!({"value": "3", "theirs": "edited"}));
    assert_eq!(world.get("deployment/web")["spec"]["template"]["spec"]["containers"][0]["image"], "other");
}

#[test]
fn a_fight_over_a_field_backs_off_and_names_the_other_manager() {
    let world = World::new();
    world.service("web", &[config_map("contested", "ours"), config_map("calm", "ours")]);
    let server = world.serve(".");
    eventually("it is synced", || world.value("contested") == "ours");
    eventually("the server backs off", || {
        world.kubectl(r#"patch configmap contested --field-manager meddler -p {"data":{"value":"theirs"}}"#).ok();
        server.log().contains("`meddler` changed .data.value after each repair")
    });
    world.kubectl("get stagedservices -A -l towpath.dev/project=PROJECT").says("Drifted").says("meddler");
    world.kubectl("delete configmap calm").ok();
    eventually("its other objects are still repaired", || world.has("configmap/calm"));
    eventually("it tries again", || world.value("contested") == "ours");
}

#[test]
fn an_autoscaler_may_belong_to_another_service_and_move_between_them() {
    let world = World::new();
    let replicas = || world.get("deployment/web")["spec"]["replicas"].clone();
    world.service("web", &[unscheduled_deployment("replicas: 6", "a")]);
    world.sync();
    world.service("web", &[unscheduled_deployment("", "a")]);
    world.service("scaling", &[autoscaler()]);
    world.sync();
    assert_eq!(replicas(), 6);
    world.remove_service("scaling");
    world.service("web", &[unscheduled_deployment("replicas: 1", "a"), autoscaler()]);
    world.sync();
    world.service("web", &[unscheduled_deployment("replicas: 1", "a")]);
    world.service("scaling", &[autoscaler()]);
    world.sync().says("1 moved");
    assert_eq!(replicas(), 6);
}
