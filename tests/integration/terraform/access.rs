//! What a run may reach, and how a state store of release 0.1.0 is upgraded to those limits.

use std::fs;

use serde_json::Value;

use super::cleanup::CleanYard;
use crate::support::*;

const IN_STORE: &str = "-n towpath-terraform";

fn service(yard: &Yard, name: &str, note: &str) {
    yard.write(&format!("services/{name}/terraform/main.tf"), MODULE);
    yard.write(
        &format!("services/{name}/values.yaml"),
        &format!("{{things: {}, note: {note}}}", yard.folder().display()),
    );
    yard.pin("dev", name, "HEAD");
}

fn state_secret(yard: &Yard, name: &str) -> String {
    let status = yard.get(&format!("terraformstate/{name}"))["status"].clone();
    status["stateSecret"].as_str().unwrap().rsplit('/').next().unwrap().to_owned()
}

/// No Pod starts on this cluster, so the test stands in for one. Returns it, with the path of a kubeconfig for its token.
fn await_pod(yard: &Yard, start: &str) -> (Value, String) {
    let mut found = None;
    eventually("the run has a Pod", || {
        let pods = yard.get(&format!("pods {IN_STORE}"));
        let is_wanted = |pod: &&Value| pod["metadata"]["name"].as_str().unwrap().starts_with(start);
        found = pods["items"].as_array().into_iter().flatten().find(is_wanted).cloned();
        found.is_some()
    });
    let pod = found.unwrap();
    let secret =
        pod["spec"]["volumes"].as_array().unwrap().iter().find_map(|volume| volume["secret"]["secretName"].as_str());
    let token = yard.secret_text(&format!("{} {IN_STORE}", secret.unwrap()), "token");
    let kubeconfig = yard.home().join(start).display().to_string();
    fs::copy(&yard.kubeconfig, &kubeconfig).unwrap();
    yard.run(&format!("kubectl --kubeconfig {kubeconfig} config set-credentials run --token {token}")).ok();
    yard.run(&format!("kubectl --kubeconfig {kubeconfig} config set-context --current --user run")).ok();
    (pod, kubeconfig)
}

/// Does the Pod's work in a process that has only the run's token.
fn run_as(yard: &Yard, pod: &Value, kubeconfig: &str) {
    let arguments: Vec<&str> =
        pod["spec"]["containers"][0]["args"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    yard.towpath(&format!("{} --kubeconfig {kubeconfig}", arguments.join(" "))).ok();
}

#[test]
fn a_run_reaches_only_its_own_state_and_a_plan_cannot_write_it() {
    let yard = CleanYard::new();
    service(&yard, "mine", "one");
    service(&yard, "other", "one");
    yard.sync();
    let mine = state_secret(&yard, "mine");
    let other = state_secret(&yard, "other");
    let may = |kubeconfig: &str, request: &str| {
        yard.run(&format!("kubectl --kubeconfig {kubeconfig} {IN_STORE} auth can-i {request}")).code == Some(0)
    };
    let assert_confined = |kubeconfig: &str| {
        assert!(may(kubeconfig, &format!("get secret/{mine}")));
        let record = mine.replace("tfstate-default-", "record.");
        for request in
            [&format!("get secret/{other}"), &format!("get secret/{record}"), "list secrets", "create secrets"]
        {
            assert!(!may(kubeconfig, request), "{request}");
        }
    };

    yard.write("stages/dev/mine/values.yaml", "name: renamed");
    let plan = Background::start(&yard, "towpath plan --terraform-runner pod");
    let (pod, kubeconfig) = await_pod(&yard, "preview-");
    assert_confined(&kubeconfig);
    assert!(!may(&kubeconfig, &format!("patch secret/{mine}")));
    assert!(!may(&yard.kubeconfig, &format!("get secret/{mine} --as system:serviceaccount:towpath-terraform:runner")));
    run_as(&yard, &pod, &kubeconfig);
    plan.await_log("replace local_file.thing");

    // The held plan is handed over without the right to create a Secret in the state store, and then applied.
    let _server = yard.serve(". --terraform-runner pod");
    let (pod, kubeconfig) = await_pod(&yard, "mine-");
    assert_confined(&kubeconfig);
    run_as(&yard, &pod, &kubeconfig);
    yard.confirm(yard.await_reason("terraformstate/mine", "Held")["hold"]["id"].as_str().unwrap());
    let (pod, kubeconfig) = await_pod(&yard, "mine-");
    run_as(&yard, &pod, &kubeconfig);
    yard.await_reason("terraformstate/mine", "Applied");
    assert!(yard.things().contains(&"renamed".to_owned()));
    assert!(!may(&kubeconfig, &format!("get secret/{mine}")));
    assert_eq!(yard.get(&format!("roles,rolebindings,pods {IN_STORE}")), Value::Null);
    assert_eq!(yard.get("secrets,rolebindings -n towpath-terraform--uploads"), Value::Null);
}

#[test]
fn a_state_of_the_kubernetes_backend_is_taken_up_and_the_shared_role_goes_after_its_last_pod() {
    let yard = CleanYard::new();
    service(&yard, "db", "one");
    yard.sync();
    let things = yard.things();

    // Release 0.1.0 had Terraform write the state in this way, from a Pod with these rights.
    let suffix = state_secret(&yard, "db").replace("tfstate-default-", "");
    let settings = format!(
        "config_path = \"{}\"\nnamespace = \"towpath-terraform\"\nsecret_suffix = \"{suffix}\"",
        yard.kubeconfig
    );
    yard.write("../../old/main.tf", &format!("{MODULE}terraform {{\nbackend \"kubernetes\" {{\n{settings}\n}}\n}}\n"));
    yard.run("tofu -chdir=../old init").ok();
    yard.run(&format!("tofu -chdir=../old apply -auto-approve -var things={} -var note=two", yard.folder().display()))
        .ok();
    yard.run(&format!("kubectl {IN_STORE} create role runner --verb get,list --resource secrets")).ok();
    yard.run(&format!(
        "kubectl {IN_STORE} create rolebinding runner --role runner --group system:serviceaccounts:towpath-terraform"
    ))
    .ok();
    let account = r#"--overrides {"spec":{"serviceAccountName":"runner"}}"#;
    yard.run(&format!("kubectl {IN_STORE} run old --image none --labels towpath.dev/state={suffix} {account}")).ok();

    service(&yard, "db", "three");
    yard.towpath("plan").ok().says(r#""two" -> "three""#);
    let _server = yard.serve(".");
    yard.await_status("terraformstate/db", |status| status["outputs"]["note"] == "three");
    assert_eq!(yard.things(), things);
    assert!(yard.has(&format!("rolebinding/runner {IN_STORE}")));
    yard.run(&format!("kubectl {IN_STORE} delete pod old")).ok();
    eventually("the shared role is gone", || yard.get(&format!("role/runner rolebinding/runner {IN_STORE}")).is_null());
}
