//! Tests that Towpath adopts objects that kubectl, Helm, Argo CD or Flux created.
//!
//! kubectl and Helm are the real programs. Argo CD and Flux are played by kubectl, under their managers' names and
//! with their way of applying.

use serde_json::json;

use crate::support::*;

fn pods(world: &World) -> String {
    world.kubectl("get pods -o jsonpath={.items[*].metadata.uid}").ok().stdout
}

fn adopts_from(apply: &str, tracking: &str) {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.kubectl_with("create", &[namespace("PROJECT-dev")]);
    let service = object("v1", "Service", "web", "spec: {selector: {app: web}, ports: [{port: 80}]}");
    let theirs =
        [deployment("web", 1), service.clone(), config_map("web", "1").replacen("data:", "data:\n  stale: key", 1)];
    world.kubectl_with(apply, &theirs.map(|object| object + tracking));
    world.kubectl("rollout restart deployment/web").ok();
    world.kubectl("rollout status deployment/web --timeout 100s").ok();
    eventually("only the new Pod is left", || !pods(&world).contains(' '));
    let before = (pods(&world), world.uid("service/web"), world.get("deployment/web")["spec"].clone());

    world.service("web", &[deployment("web", 1), service, config_map("web", "1")]);
    world
        .towpath("plan")
        .ok()
        .says("Plan: 4 to adopt.")
        .says("-  stale: key")
        .omits("imagePullPolicy")
        .omits("restartedAt");
    world.towpath("sync --wait").ok().says("4 adopted");
    let adopted = world.get("configmap/web");
    assert_eq!((&adopted["data"], &adopted["metadata"]["annotations"]), (&json!({"value": "1"}), &json!(null)));
    assert_eq!(adopted["metadata"]["managedFields"].as_array().unwrap().len(), 1);
    assert_eq!((pods(&world), world.uid("service/web"), world.get("deployment/web")["spec"].clone()), before);
    world.assert_nothing_to_do();
}

#[test]
fn objects_from_kubectl_apply_are_adopted_with_no_pod_restarted() {
    adopts_from("apply", "");
}

#[test]
fn objects_from_argo_cd_are_adopted_with_no_pod_restarted() {
    adopts_from(
        "apply --field-manager argocd-controller",
        "  annotations: {argocd.argoproj.io/tracking-id: 'web:apps/Deployment:dev/web'}\n",
    );
}

#[test]
fn objects_from_flux_are_adopted_with_no_pod_restarted() {
    adopts_from(
        "apply --server-side --field-manager kustomize-controller",
        "  labels: {kustomize.toolkit.fluxcd.io/name: apps}\n",
    );
}

#[test]
fn a_helm_release_is_adopted_as_an_upgrade_with_no_pod_restarted() {
    if !has_node() {
        return;
    }
    // Helm 4 applies on the server, and Helm 3 on the client.
    for server_side in [true, false] {
        let world = World::new();
        let hook = |name: &str| annotated(config_map(name, "1"), &format!("helm.sh/hook: {name}"));
        let settings =
            config_map("settings", "{{ .Release.IsUpgrade }}").replacen("data:", "data:\n  {{ .Values.key }}: x", 1);
        world.chart(
            "web",
            "key: stale",
            &[
                deployment("web", 1),
                settings,
                secret("web", "password: '{{ randAlphaNum 16 }}'"),
                hook("pre-install"),
                hook("pre-upgrade"),
            ],
        );
        world.run(&format!("helm install legacy .keptn/services/web/helm -n PROJECT-dev --create-namespace --wait --server-side={server_side}")).ok();
        world.kubectl("delete configmap pre-install").ok();
        let before = (pods(&world), world.get("secret/web")["data"].clone());

        world.write("services/web/metadata.yaml", "helm: {releaseName: legacy}");
        world.write("services/web/values.yaml", "key: fresh");
        world.towpath("plan").ok().says("4 to adopt");
        world.towpath("sync --wait").ok();
        assert_eq!(world.get("configmap/settings")["data"], json!({"fresh": "x", "value": "true"}));
        assert!(world.has("configmap/pre-upgrade") && !world.has("configmap/pre-install"));
        assert_eq!((pods(&world), world.get("secret/web")["data"].clone()), before);
        world.assert_nothing_to_do();
    }
}

#[test]
fn an_old_key_that_conflicts_with_one_from_git_goes_on_the_first_sync() {
    let world = World::new();
    world.kubectl_with("create", &[namespace("PROJECT-dev")]);
    let objects = |port: u16, setting: &str| {
        let service = object("v1", "Service", "web", &format!("spec: {{ports: [{{name: http, port: {port}}}]}}"));
        [service, workload("Deployment", "web", "replicas: 0", &format!("env: [{{name: A, {setting}}}]"))]
    };
    world.kubectl_with("apply", &objects(80, "value: plain"));
    world.service("web", &objects(8080, "valueFrom: {fieldRef: {fieldPath: metadata.name}}"));
    world.towpath("plan").ok().says("-          value: plain").says("3 to adopt");
    world.sync();
    assert_eq!(world.get("service/web")["spec"]["ports"].as_array().unwrap().len(), 1);
    world.assert_nothing_to_do();
}

#[test]
fn a_first_attempt_in_the_wrong_namespace_does_not_turn_an_adoption_into_an_install() {
    let world = World::new();
    let hook = annotated(config_map("installed", "1"), "helm.sh/hook: pre-install");
    world.chart("web", "name: web", &[config_map("web", "1"), config_map("'{{ .Values.name }}-extra'", "1"), hook]);
    world.run("helm install web .keptn/services/web/helm -n PROJECT-dev --create-namespace").ok();
    let uid = world.uid("configmap/installed");
    world.write("services/web/metadata.yaml", "namespace: PROJECT-typo");
    world.write("services/web/values.yaml", "name: NOT_VALID");
    world.towpath("sync").fails();
    world.remove("services/web/metadata.yaml");
    world.remove("services/web/values.yaml");
    world.sync().omits("started");
    assert_eq!(world.uid("configmap/installed"), uid);
}
