//! Tests previews, which are temporary stages for pull requests.

use serde_json::{Value, json};

use crate::support::*;

fn shop(previews: &str) -> Forged {
    let shop = Forged::new(&["dev: deployment"], |site| {
        let ingress =
            object("networking.k8s.io/v1", "Ingress", "carts", "spec: {rules: [{host: '{{ .Values.host }}'}]}");
        site.chart(
            "carts",
            "{host: dev.example.com, size: small}",
            &[
                config_map("carts", "{{ .Values.size }}"),
                format!("{{{{- if .Values.exposed }}}}\n{ingress}{{{{- end }}}}\n"),
            ],
        );
        site.release("carts-1");
        site.git("tag web-1");
        for service in ["web", "carts"] {
            site.pin("dev", service, "1");
        }
        site.write("stages/dev/values.yaml", "size: large\n");
        site.write("project.yaml", &format!("previews: {{like: dev, label: try-it, {previews}}}\n"));
    });
    shop.call("POST labels", json!({"name": "try-it", "color": "#00aabb"}));
    shop
}

fn propose(shop: &Forged, branch: &str, edit: impl FnOnce()) -> u64 {
    let number = shop.propose(branch, edit);
    shop.call(&format!("POST issues/{number}/labels"), json!({"labels": ["try-it"]}));
    number
}

#[track_caller]
fn await_gone(shop: &Forged, number: u64) {
    eventually("the preview is gone", || {
        let records = shop.get(&format!(
            "stagedservices -n towpath-system -l towpath.dev/project=PROJECT,towpath.dev/stage=pr-{number}"
        ));
        records.is_null() && !shop.has(&format!("namespace/PROJECT-pr-{number}"))
    });
}

#[test]
fn a_preview_follows_its_pull_request_stays_in_its_namespace_and_goes_with_it() {
    let mut shop = shop("maximum: 1, url: 'https://pr-$NUMBER.example.com', quota: {pods: 3}");
    shop.start();
    let first = propose(&shop, "first", || {
        shop.manifests("web", &[config_map("web", "one"), volume_claim("data", "none")]);
        shop.write("project.yaml", "previews: {like: dev, label: try-it, maximum: 9, quota: {pods: 99}}\n");
    });
    shop.await_comment(first, "[Open the preview](<https://pr-1.example.com/>)");
    eventually("it runs", || shop.live("pr-1") == "one" && shop.value("carts -n PROJECT-pr-1") == "large");
    assert_eq!(
        (shop.live("dev"), &shop.get("quota/stage -n PROJECT-pr-1")["spec"]["hard"]),
        (json!("0"), &json!({"pods": "3"}))
    );
    shop.status().ok().says("PR-1");
    eventually("the project's own plan leaves it alone", || shop.towpath("plan").stdout == "No changes.\n");

    shop.amend("first", || shop.manifests("web", &[config_map("web", "two")]));
    shop.await_comment(first, "- Stage `pr-1`, its own objects, `carts`, `web`: applied and healthy");
    eventually("it follows, and nothing is held", || {
        shop.live("pr-1") == "two" && !shop.has("pvc/data -n PROJECT-pr-1")
    });
    for (outsider, why) in [
        (in_namespace(config_map("planted", "x"), "PROJECT-dev"), "belongs to another namespace"),
        (namespace("PROJECT-other"), "is cluster-scoped"),
        (
            object(
                "rbac.authorization.k8s.io/v1",
                "RoleBinding",
                "up",
                "roleRef: {kind: ClusterRole, name: cluster-admin}",
            ),
            "grants rights that reach beyond",
        ),
    ] {
        shop.amend("first", || shop.manifests("web", &[config_map("web", "three"), outsider]));
        shop.await_comment(first, why);
    }
    assert!(shop.live("pr-1") == "two" && !shop.has("configmap/planted") && !shop.has("namespace/PROJECT-other"));

    let second = propose(&shop, "second", || {
        shop.manifests("web", &[config_map("web", "second"), volume_claim("data", "none")])
    });
    shop.await_comment(second, "it waits for a place, since the project allows 1 preview");
    shop.kill();
    shop.towpath(&format!("sync {}", shop.git("remote get-url origin")));
    assert_eq!(shop.live("pr-1"), "two");
    shop.close(first);
    shop.start();
    await_gone(&shop, first);
    shop.await_comment(first, "which ends its preview");
    eventually("the second has its turn", || shop.live("pr-2") == "second");
    shop.call(&format!("DELETE issues/{second}/labels"), Value::Null);
    await_gone(&shop, second);
    assert_eq!(shop.live("dev"), "0");
}

#[test]
fn a_previews_time_runs_out_while_the_server_is_down_and_it_takes_no_other_host() {
    let mut shop = shop("lifetime: 1h, services: [], values: {host: 'pr-$NUMBER.example.com'}");
    shop.start();
    let number = propose(&shop, "change", || {
        shop.write("stages/dev/carts/values.yaml", "exposed: true\n");
        shop.write(
            "stages/dev/carts/manifests/copy.yaml",
            &object("networking.k8s.io/v1", "Ingress", "copy", "spec: {rules: [{host: dev.example.com}]}"),
        );
    });
    eventually("it has its own host", || {
        shop.get("ingress/carts -n PROJECT-pr-1")["spec"]["rules"][0]["host"] == "pr-1.example.com"
    });
    assert!(!shop.has("ingress/copy -n PROJECT-pr-1") && !shop.has("configmap/web -n PROJECT-pr-1"));
    shop.kill();
    let project_state = "configmap/project.PROJECT -n towpath-system";
    let mut term: Value =
        serde_json::from_str(shop.get(project_state)["data"]["preview.pr-1"].as_str().unwrap()).unwrap();
    term["expires"] = (chrono::Utc::now() + chrono::TimeDelta::seconds(1)).to_rfc3339().into();
    shop.kubectl(&format!("patch {project_state} -p {}", json!({"data": {"preview.pr-1": term.to_string()}}))).ok();
    let with_forge = std::mem::take(&mut shop.flags);
    let token = shop.gitea.token.clone();
    shop.world.set("TOWPATH_GIT_TOKEN", token);
    shop.start();
    await_gone(&shop, number);

    shop.flags = with_forge;
    shop.start();
    shop.await_comment(number, "A new commit brings it back");
    shop.amend("change", || shop.write("stages/dev/carts/values.yaml", "size: huge\n"));
    eventually("it is back", || shop.value("carts -n PROJECT-pr-1") == "huge");
}

#[test]
#[ignore = "long"]
fn a_preview_on_a_claimed_cluster_may_have_any_object_and_gives_the_cluster_back() {
    let yard = Yard::new();
    let clusters = tempfile::tempdir().unwrap();
    let mut shop = Forged::new(&["dev: deployment"], |site| {
        site.pin("dev", "web", "HEAD");
        site.write(
            "project.yaml",
            "previews: {like: dev, label: try-it, cluster: {claim: {matchLabels: {pool: PROJECT}}}}\n",
        );
    });
    shop.call("POST labels", json!({"name": "try-it", "color": "#00aabb"}));
    shop.world.kubeconfig = yard.kubeconfig.clone();
    shop.world.variables.extend(yard.variables.clone());
    shop.pool_of_clusters(clusters.path());
    shop.push();
    shop.start();
    let number = propose(&shop, "wide", || shop.manifests("web", &[config_map("web", "there"), namespace("extra")]));
    shop.await_comment(number, "`web`: applied and healthy");
    let access = shop.home().join("preview");
    std::fs::write(&access, shop.secret_text("claim.PROJECT.pr-1 -n towpath-system", "kubeconfig")).unwrap();
    let there = format!("--kubeconfig {}", access.display());
    assert_eq!(shop.value(&format!("web {there}")), "there");
    assert!(shop.has(&format!("namespace/extra {there}")) && !shop.has("namespace/extra") && shop.live("dev") == "0");
    shop.close(number);
    await_gone(&shop, number);
    eventually("the cluster is destroyed", || shop.get("terraformstates -n PROJECT-pool").is_null());
    assert!(!shop.has("secret/claim.PROJECT.pr-1 -n towpath-system"));
}
