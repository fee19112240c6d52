//! Tests what a project is refused when the server sets bounds on it.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn a_project_with_bounds_gets_none_of_the_servers_git_credentials() {
    let gitea = Gitea::new();
    let base = World::new();
    base.write("../base/kustomization.yaml", "resources: [a.yaml]\n");
    base.write("../base/a.yaml", &config_map("private", "1"));
    base.commit();
    gitea.push(&base);
    let base_url = base.fill(&gitea.url());

    let remote = World::new();
    let local = Site::new(&["dev: deployment"]);
    for world in [&remote, &local.world] {
        world
            .write("services/far/kustomize/kustomization.yaml", &format!("resources: ['{base_url}//base?ref=main']\n"));
        world.pin("dev", "far", "HEAD");
        world.commit();
    }
    gitea.push(&remote);
    local.push();

    let sources = format!("sources: ['https://{}/{}']", gitea.host, gitea.user);
    let entries = |more: &str| {
        let entry = format!("  PROJECT: {{repository: '{}', interval: 200ms, {sources}, {more}}}\n", gitea.url());
        [remote.fill(&entry), local.entry(&sources)]
    };
    let mut host = Host::new(&entries(""), "");
    gitea.authorise(&mut host.world);
    let helper = format!("!f() {{ echo username={}; echo password={}; }}; f", gitea.user, gitea.token);
    let settings = format!("[credential]\nhelper = \"{helper}\"\n[http]\nsslCAInfo = {}\n", gitea.authority);
    fs::write(host.home().join(".gitconfig"), settings).unwrap();
    host.run(&format!("git ls-remote {base_url}")).ok();
    let host = host.start("");
    let server = host.server.as_ref().unwrap();

    server.await_log("give the project a `tokenFile`");
    eventually("the base is refused", || local.record("dev.far")["status"]["sync"] == "Failed");
    assert!(!remote.has("configmap/private") && !local.has("configmap/private"));
    let body = json!({"service": "web", "version": "1.0.0", "config": base_url});
    let address = format!("http://{}/api/v1/projects/PROJECT/config", server.address());
    let publish = format!("curl -sS --max-time 100 -H x-token:{TOKEN} --data-binary @- {address}");
    local.run_with(&publish, &body.to_string()).says("accepted no credentials");

    host.write("token", &gitea.token);
    host.configure(&entries("tokenFile: token"), "");
    eventually("its own token reads its repository and its base", || remote.has("configmap/private"));
}

#[test]
fn the_plan_of_a_project_with_bounds_writes_no_label_and_no_role_binding() {
    let mut site = Site::new(&["dev: approval, deployment"]);
    site.chart("chart", "", &[config_map("chart", "1")]);
    site.remove("stages/dev/chart");
    site.write("services/chart/metadata.yaml", "namespace: PROJECT-extra\n");
    site.push();
    site.kubectl("create namespace PROJECT-extra").ok();
    let host = Host::new(&[site.entry("")], "").start("");
    host.adopt(&mut site);
    eventually("it delivers", || site.towpath("sequence pause none").stderr.contains("no open run"));
    site.git("tag chart-1.0.0");
    site.git("push -q origin chart-1.0.0");
    site.await_run("dev delivery 1.0.0", "waitingForApproval");

    let project = format!("http://{}/api/v1/projects/PROJECT", host.server.as_ref().unwrap().address());
    let preview = format!("{project}/stages/dev/services/chart/preview?version=1.0.0");
    site.run(&format!("curl -sS --max-time 100 -H x-token:{TOKEN} {preview}")).says("only when it is synced");
    let label =
        || site.get("namespace/PROJECT-extra")["metadata"]["labels"]["pod-security.kubernetes.io/enforce"].clone();
    assert!(label().is_null() && !site.has("rolebinding/towpath-project -n PROJECT-extra"));

    site.towpath("approve chart 1.0.0 --stage dev").ok();
    eventually("it is synced", || site.has("configmap/chart -n PROJECT-extra"));
    assert_eq!(label(), "baseline");
}
