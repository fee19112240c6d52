//! Accidents and mistakes that must not destroy infrastructure, change a pinned version, or use the wrong state.

use std::fs;

use serde_json::{Value, json};

use super::cleanup::CleanYard;
use crate::support::*;

/// A service `db` in `dev` with one file, whose name is new each time that it is created.
fn database(yard: &Yard, more: &str) {
    yard.write("services/db/terraform/main.tf", &format!("{MODULE}{more}"));
    yard.write("services/db/values.yaml", &format!("things: {}\n", yard.folder().display()));
    yard.pin("dev", "db", "HEAD");
}

/// Waits until the object exists under another UID than `before`, and is ready.
#[track_caller]
fn await_another(yard: &Yard, object: &str, before: &str) -> String {
    let mut uid = String::new();
    eventually(&format!("{object} is back"), || {
        let printed = yard.kubectl(&format!("get {object} -o json")).stdout;
        let live: Value = serde_json::from_str(&printed).unwrap_or_default();
        uid = live["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        uid != before && live["status"]["conditions"][0]["status"] == "True"
    });
    uid
}

#[test]
fn only_a_confirmed_hold_destroys_a_services_infrastructure() {
    let yard = CleanYard::new();
    database(&yard, "");
    let server = yard.serve(". --interval 500ms");
    let mut uid = await_another(&yard, "terraformstate/db", "");
    let things = yard.things();

    for accident in ["terraformstate db", "crd terraformstates.towpath.dev", "namespace PROJECT-dev"] {
        yard.kubectl(&format!("delete {accident} --wait=false")).ok();
        uid = await_another(&yard, "terraformstate/db", &uid);
        assert_eq!(yard.things(), things, "after deleting {accident}");
    }
    drop(server);

    // Deleting the object does not stand in for the confirmation that its removal waits for.
    yard.remove_service("db");
    yard.sync().hold("deleting TerraformState");
    yard.kubectl("delete terraformstate db --wait=false").ok();
    yard.sync();
    assert_eq!(yard.things(), things);
    yard.status().says("it was deleted, and its resources stay");

    database(&yard, "");
    let allow = "{apiVersion: towpath.dev/v1alpha1, kind: TerraformState, metadata: {name: db, annotations: {towpath.dev/prune: allow}}}";
    yard.write("services/db/patches/allow.yaml", allow);
    yard.sync();
    assert_eq!(yard.things(), things);
    yard.remove_service("db");
    yard.sync();
    assert_eq!((yard.things(), yard.vault("db")), (vec![], vec![]));
}

#[test]
fn deleting_the_definitions_destroys_no_state_and_no_member_of_a_pool() {
    let yard = CleanYard::new();
    let spec = yard.module(MODULE);
    let _server = yard.controllers();
    let objects = [
        custom_resource("TerraformState", "name: alone", &spec),
        custom_resource("ClusterClass", "name: small", &format!("{spec}, minimumAvailable: 1, maximum: 2")),
        custom_resource("ClusterClaim", "name: mine", "secret: mine"),
    ];
    yard.kubectl_with("apply", &objects);
    let state = await_another(&yard, "terraformstate/alone", "");
    let claim = await_another(&yard, "clusterclaim/mine", "");
    yard.await_status("clusterclass/small", |status| status["available"] == 1 && status["assigned"] == 1);
    let things = yard.things();
    let given = yard.secret_text("mine", "path");

    yard.kubectl(
        "delete crd clusterclaims.towpath.dev clusterclasses.towpath.dev terraformstates.towpath.dev --wait=false",
    )
    .ok();
    eventually("status lists what was left behind", || {
        let status = yard.towpath("status").stdout;
        ["it was deleted, and its resources stay", "its class small is gone", "/mine is gone"]
            .iter()
            .all(|words| status.contains(words))
    });
    assert_eq!(yard.things(), things);

    eventually("the objects are back", || {
        yard.run_with("kubectl -n PROJECT-dev apply -f -", &objects.join("---\n")).code == Some(0)
    });
    await_another(&yard, "terraformstate/alone", &state);
    await_another(&yard, "clusterclaim/mine", &claim);
    yard.await_status("clusterclass/small", |status| status["available"] == 1 && status["assigned"] == 1);
    assert_eq!((yard.things(), yard.secret_text("mine", "path")), (things, given));

    yard.kubectl("delete terraformstate/alone clusterclaim/mine clusterclass/small --timeout 100s").ok();
    assert_eq!(yard.things(), [] as [&str; 0]);
}

#[test]
fn a_declared_claim_keeps_its_member_when_the_claim_the_member_or_the_class_is_deleted() {
    let yard = CleanYard::new();
    let spec = yard.module(MODULE);
    let class = custom_resource("ClusterClass", "name: small, namespace: PROJECT-dev", &format!("{spec}, maximum: 2"));
    yard.write("cluster-classes/small.yaml", &class);
    yard.service("user", &[custom_resource("ClusterClaim", "name: mine", "secret: mine")]);
    let _server = yard.serve(". --interval 500ms");
    await_another(&yard, "clusterclaim/mine", "");
    let things = yard.things();

    for object in ["clusterclaim/mine", "terraformstate/small-member-0", "clusterclass/small"] {
        let uid = yard.uid(object);
        yard.kubectl(&format!("delete {object} --wait=false")).ok();
        await_another(&yard, object, &uid);
        let claim = yard.await_reason("clusterclaim/mine", "Bound");
        assert_eq!((&claim["terraformState"]["name"], &yard.things()), (&json!("small-member-0"), &things), "{object}");
    }

    yard.remove_service("user");
    eventually("its removal is held", || yard.record("dev.user")["status"]["sync"] == "Held");
    yard.confirm(yard.record("dev.user")["status"]["holds"][0]["id"].as_str().unwrap());
    eventually("the member is destroyed", || yard.get("terraformstates").is_null());
    assert_eq!(yard.things(), [] as [&str; 0]);
    yard.remove("cluster-classes");
    eventually("the class is gone", || yard.get("clusterclasses").is_null());
}

#[test]
fn a_version_includes_its_relative_modules_and_a_pin_that_ran_the_branchs_is_held() {
    let yard = CleanYard::new();
    let shared =
        |size: &str| yard.write("../modules/sizes/main.tf", &format!("output \"size\" {{ value = \"{size}\" }}\n"));
    let size = || yard.get("terraformstate/db")["status"]["outputs"]["size"].clone();
    let root = "module \"sizes\" {\n  source = \"../../../../modules/sizes\"\n}\noutput \"size\" { value = module.sizes.size }\n";
    yard.write("services/db/terraform/main.tf", root);
    shared("small");
    let first = yard.release("db-1.0.0");
    shared("large");
    yard.pin("dev", "db", "HEAD");
    yard.commit();
    yard.sync();

    // This is the record of a pin that has followed the branch for that module.
    let record = json!({"status": {"version": "1.0.0", "commit": first}});
    yard.kubectl(&format!("patch stagedservice PROJECT.dev.db -n towpath-system --type merge -p {record}")).ok();
    yard.pin("dev", "db", "1.0.0");
    yard.commit();
    let hold = yard.sync().hold("runs modules/sizes/main.tf from the branch");
    assert_eq!(size(), "large");
    yard.confirm(&hold);
    yard.sync();
    assert_eq!(size(), "small");

    shared("huge");
    yard.commit();
    yard.assert_nothing_to_do();
    yard.write("services/db/values.yaml", "note: other\n");
    yard.release("db-1.1.0");
    yard.write("stages/dev/db/values.yaml", "note: routine\n");
    yard.sync().omits("hold");
    assert_eq!(size(), "small");
    yard.pin("dev", "db", "1.1.0");
    yard.sync().omits("hold");
    assert_eq!(size(), "huge");
}

#[test]
fn a_second_stage_is_refused_a_state_that_is_in_use() {
    let yard = CleanYard::new();
    let state = yard.home().join("shared.tfstate");
    yard.stages(&["dev", "prod"]);
    database(&yard, &format!("terraform {{\n  backend \"local\" {{\n    path = \"{}\"\n  }}\n}}\n", state.display()));
    for stage in ["dev", "prod"] {
        yard.write(&format!("stages/{stage}/db/values.yaml"), &format!("note: {stage}\n"));
    }
    yard.pin("prod", "db", "HEAD");
    yard.towpath("plan").fails().says("a state that is already in use by");

    yard.towpath("sync --stage prod").ok();
    let applied = fs::read(&state).unwrap();
    yard.towpath("plan --stage dev").fails().says("already in use by prod/db").omits("terraform_data.note");
    yard.towpath("sync").fails().says("already in use by prod/db");
    assert_eq!(fs::read(&state).unwrap(), applied);

    let own = format!("TF_CLI_ARGS_init: -backend-config=path={}", yard.home().join("dev.tfstate").display());
    yard.kubectl_with("apply", &[secret("backend", &own)]);
    yard.write("stages/dev/db/metadata.yaml", "version: HEAD\nterraform: {environmentSecrets: [backend]}\n");
    yard.sync();
    assert_eq!((fs::read(&state).unwrap(), yard.things().len()), (applied, 2));
}

#[test]
fn variables_for_a_provider_reach_it_and_do_not_redirect_the_state() {
    let yard = CleanYard::new();
    let records_host = r#"
resource "terraform_data" "host" {
  provisioner "local-exec" { command = "echo $KUBE_HOST $KUBE_NAMESPACE >${var.things}/../host" }
}
"#;
    database(&yard, records_host);
    yard.write("services/db/metadata.yaml", "terraform: {environmentSecrets: [provider]}\n");
    // Nothing answers on this port, and it stays this test's own.
    let other_cluster = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = format!("https://{}", other_cluster.local_addr().unwrap());
    let variables = format!(
        "KUBE_HOST: '{host}', KUBE_TOKEN: providers-token, KUBE_CTX: elsewhere, KUBE_NAMESPACE: apps, TF_WORKSPACE: blue"
    );
    yard.kubectl("create namespace PROJECT-dev").ok();
    yard.kubectl_with("apply", &[secret("provider", &variables)]);

    yard.sync();
    assert_eq!(fs::read_to_string(yard.home().join("host")).unwrap(), format!("{host} apps\n"));
    assert!(yard.vault("db").iter().any(|name| name.starts_with("secret/tfstate-default-db-")));
    other_cluster.set_nonblocking(true).unwrap();
    assert!(other_cluster.accept().is_err(), "the provider's cluster was asked for the state");
}

#[test]
fn a_state_of_a_named_workspace_is_taken_up_by_its_lineage() {
    let yard = CleanYard::new();
    database(&yard, "");
    yard.sync();
    let things = yard.things();

    // Release 0.1.0 stored the state like this under `TF_WORKSPACE=blue`.
    let default = yard.vault("db").into_iter().find(|name| name.starts_with("secret/tfstate-default-")).unwrap();
    let mut old = yard.get(&format!("{default} -n towpath-terraform"));
    let name = default.replace("secret/tfstate-default-", "tfstate-blue-");
    old["metadata"] = json!({"namespace": "towpath-terraform", "name": name, "labels": old["metadata"]["labels"]});
    old["metadata"]["labels"]["tfstateWorkspace"] = json!("blue");
    yard.run_with("kubectl create -f -", &old.to_string()).ok();
    yard.run(&format!("kubectl -n towpath-terraform delete {default}")).ok();

    yard.write("stages/dev/db/values.yaml", "note: later\n");
    yard.towpath("plan").fails().says(&name).omits("abandon");
    yard.sync();
    assert_eq!(yard.get("terraformstate/db")["status"]["outputs"]["note"], "later");
    assert_eq!(yard.things(), things);
    assert!(!yard.has(&format!("secret/{name} -n towpath-terraform")));
}

#[test]
fn a_state_that_is_in_use_under_another_address_is_refused_by_its_lineage() {
    let yard = CleanYard::new();
    let original = yard.home().join("prod.tfstate");
    let other = yard.home().join("dev.tfstate");
    yard.stages(&["dev", "prod"]);
    database(
        &yard,
        &format!("terraform {{\n  backend \"local\" {{\n    path = \"{}\"\n  }}\n}}\n", original.display()),
    );
    yard.pin("prod", "db", "HEAD");
    yard.towpath("sync --stage prod").ok();
    let applied = fs::read(&original).unwrap();

    std::os::unix::fs::symlink(&original, &other).unwrap();
    yard.kubectl("create namespace PROJECT-dev");
    yard.kubectl_with(
        "apply",
        &[secret("backend", &format!("TF_CLI_ARGS_init: -backend-config=path={}", other.display()))],
    );
    yard.write("stages/dev/db/metadata.yaml", "version: HEAD\nterraform: {environmentSecrets: [backend]}\n");
    yard.write("stages/dev/db/values.yaml", "note: dev\n");
    yard.towpath("plan --stage dev").fails().says("already in use by prod/db");
    yard.towpath("sync").fails().says("`local` backend").says("deliberate copy");
    assert_eq!(fs::read(&original).unwrap(), applied);

    let mut copy: Value = serde_json::from_slice(&applied).unwrap();
    copy["lineage"] = json!("a-lineage-of-its-own");
    fs::remove_file(&other).unwrap();
    fs::write(&other, copy.to_string()).unwrap();
    // The first sync retries the state, but may still report the failure that it listed before that.
    yard.towpath("sync");
    yard.sync();
    assert_eq!(fs::read(&original).unwrap(), applied);
}
