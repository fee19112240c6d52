//! TerraformStates and Terraform services, with the real OpenTofu.

mod access;
mod cleanup;
mod safety;

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use self::cleanup::CleanYard;
use crate::support::*;

fn database(world: &World, things: &str, values: &str) {
    world.write("services/db/terraform/main.tf", MODULE);
    world.write("services/db/values.yaml", &format!("things: {things}\n"));
    world.write("stages/dev/db/values.yaml", values);
    world.pin("dev", "db", "HEAD");
}

#[test]
fn a_terraform_service_is_planned_applied_read_held_and_destroyed() {
    let yard = CleanYard::new();
    let set = |values: &str| database(&yard, &yard.folder().display().to_string(), values);
    set("name: first\nnote: one\n");
    yard.write("services/db/metadata.yaml", "terraform: {variablesSecrets: [variables]}\n");
    yard.module(MODULE);
    yard.chart("web", "value: ''", &[config_map("web", "{{ .Values.value }}")]);
    yard.write("services/web/values.yaml", "value: ${outputs.db.note} ${outputs.db.password}\n");
    yard.write("services/web/metadata.yaml", "dependsOn: [db]\noutputSecrets: {access: db}\n");
    yard.towpath("validate").ok();
    yard.towpath("plan")
        .ok()
        .says("+ create local_file.thing")
        .says("2 resources to create")
        .says("outputs of dev/db are not known yet")
        .omits("hunter2");
    assert_eq!((yard.things(), yard.vault("db")), (vec![], vec![]));

    yard.sync();
    assert_eq!(yard.things(), ["first"]);
    assert_eq!(yard.value("web"), yard.fill("one hunter2-PROJECT"));
    assert_eq!(yard.secret_text("access", "password"), yard.fill("hunter2-PROJECT"));
    assert!(!yard.get("terraformstate/db").to_string().contains("hunter2"));
    yard.towpath("logs db --project PROJECT").ok().says("create local_file.thing").omits("hunter2");
    yard.towpath("logs db --project PROJECT --artifacts ../kept.tgz").fails().says("leave out --artifacts");
    yard.assert_nothing_to_do();

    set("name: second\nnote: two\n");
    let hold = yard.towpath("plan").ok().says("! replace local_file.thing").hold("replace local_file.thing");
    yard.towpath(&format!("confirm {hold}")).fails().says("not saved yet");
    assert_eq!(yard.sync().hold("replace"), hold);
    set("name: third\nnote: two\n");
    let later = yard.sync().hold("replace");
    yard.towpath(&format!("confirm {hold}")).fails().says("there is no hold");
    assert_eq!(yard.things(), ["first"]);
    yard.confirm(&later);
    yard.towpath("suspend --project PROJECT --service db --reason later").ok();
    yard.sync();
    assert_eq!(yard.things(), ["first"]);
    yard.towpath("resume --project PROJECT").ok();
    yard.sync();
    assert_eq!((yard.things(), yard.value("web")), (vec!["third".to_owned()], json!(yard.fill("two hunter2-PROJECT"))));

    yard.write("stages/dev/stage.yaml", "namespace: PROJECT-other\n");
    yard.towpath("plan --service db").fails().says("cannot move out of namespace");
    yard.remove("stages/dev/stage.yaml");
    yard.write("services/db/terraform/broken.tf", "output \"x\" { value = var.nothing }\n");
    yard.towpath("sync").fails().says("broken.tf").says("undeclared input variable");
    yard.remove_service("web");
    yard.remove_service("db");
    let hold = yard.sync().hold("deleting TerraformState");
    assert_eq!(yard.things(), ["third"]);
    yard.confirm(&hold);
    yard.sync();
    assert_eq!((yard.things(), yard.vault("db")), (vec![], vec![]));
}

#[test]
fn a_server_passes_new_outputs_on_and_keeps_a_sensitive_one_out_of_the_readers_status() {
    let yard = CleanYard::new();
    let set = |values: &str| database(&yard, &yard.folder().display().to_string(), values);
    set("{name: a, password: hunter2-one}");
    yard.write("services/app/terraform/main.tf", "variable \"url\" {}\noutput \"url\" { value = var.url }\n");
    yard.write("services/app/values.yaml", "url: db://${outputs.db.password}@${outputs.db.note}\n");
    yard.write("services/app/metadata.yaml", "dependsOn: [db]\n");
    yard.pin("dev", "app", "HEAD");
    let server = yard.serve(".");
    eventually("the reader has the outputs", || yard.secret_text("app-outputs", "url") == "db://hunter2-one@");
    set("{name: a, password: hunter2-one, note: there}");
    eventually("it follows them", || yard.secret_text("app-outputs", "url") == "db://hunter2-one@there");
    assert!(!yard.get("terraformstate/app").to_string().contains("hunter2"));

    set("{name: a, password: hunter2-two, note: there}");
    let first = yard.await_reason("terraformstate/db", "Held")["hold"]["id"].clone();
    set("{name: a, password: hunter2-six, note: there}");
    yard.await_status("terraformstate/db", |status| status["hold"]["id"].is_string() && status["hold"]["id"] != first);
    drop(server);
    let _server = yard.controllers();
    yard.disown("terraformstates");
    yard.kubectl("delete terraformstates --all --timeout 100s").ok();
    assert_eq!(yard.things().len(), 0);
}

#[test]
fn a_state_repairs_drift_is_never_emptied_and_is_destroyed_with_its_repository_and_namespace_gone() {
    let yard = CleanYard::new();
    // Over one object's limit, however it is compressed.
    yard.write("../parts/named/main.tf", "output \"name\" { value = \"relative\" }\n");
    yard.write("../module/main.tf", "");
    yard.run("dd if=/dev/urandom of=module/ballast bs=1024 count=1500").ok();
    let spec = yard.module(&format!(
        "module \"named\" {{\n  source = \"../parts/named\"\n}}\n{}",
        MODULE.replace("var.name,", "module.named.name,")
    ));
    let server = yard.controllers();
    yard.kubectl_with(
        "apply",
        &[custom_resource("TerraformState", "name: alone", &format!("{spec}, driftInterval: 1s"))],
    );
    let status = yard.await_reason("terraformstate/alone", "Applied");
    assert_eq!((&status["status"], &status["commit"]), (&json!("COMPLETED"), &json!(yard.git("rev-parse HEAD"))));
    assert_eq!(status["outputs"], json!({"note": "", "path": yard.folder().join("relative")}));
    assert_eq!(yard.secret_text("alone-outputs", "password"), yard.fill("hunter2-PROJECT"));
    fs::remove_file(yard.folder().join("relative")).unwrap();
    eventually("the drift is repaired", || yard.things() == ["relative"]);

    yard.kubectl(r#"patch terraformstate alone --type merge -p {"spec":{"driftInterval":"0"}}"#).ok();
    eventually("no run is under way", || {
        let runs = yard.kubectl("get secrets -n towpath-terraform -l towpath.dev/step,towpath.dev/step!=ended -o name");
        yard.get("terraformstate/alone")["status"]["observedGeneration"] == 2 && !runs.stdout.contains("run.alone")
    });
    let secret =
        format!("secret/{} -n towpath-terraform", status["stateSecret"].as_str().unwrap().rsplit('/').next().unwrap());
    let mut backup = yard.get(&secret);
    yard.kubectl(&format!("delete {secret}")).ok();
    fs::remove_dir_all(yard.repository().join(".git")).unwrap();
    yard.kubectl("delete namespace PROJECT-dev --wait=false").ok();
    let failed = yard.await_status("terraformstate/alone", |status| {
        status["errors"].to_string().contains("its state had resources")
    });
    assert!(yard.get(&secret).is_null() && yard.things() == ["relative"], "{failed}");

    backup["metadata"]["resourceVersion"] = Value::Null;
    yard.run_with("kubectl create -f -", &backup.to_string()).ok();
    eventually("it is destroyed", || yard.get("terraformstate/alone").is_null());
    assert_eq!((yard.things().len(), yard.vault("alone").len()), (0, 0));
    assert!(!server.log().contains("hunter2"));
}

/// Each apply adds a line to `starts`, and waits for the file `go`.
const SLOW: &str = r#"
variable "things" {}
variable "password" {}
resource "terraform_data" "slow" {
  provisioner "local-exec" {
    working_dir = var.things
    command     = "echo >>starts; timeout 100 sh -c 'until [ -e go ]; do sleep 0.1; done'"
  }
}
"#;

#[test]
fn runs_are_capped_and_outlive_the_server_and_a_killed_one_leaves_a_lock_that_only_its_id_releases() {
    let mut yard = CleanYard::new();
    // OpenTofu then warns on stderr, which is no failure.
    yard.world.set("TF_CLI_CONFIG_FILE", "/nonexistent");
    let spec = yard.module(SLOW);
    let starts = || fs::read_to_string(yard.folder().join("starts")).unwrap_or_default();
    drop(yard.controllers());
    let server = yard.serve("--terraform-runs 1");
    yard.kubectl_with("apply", &[custom_resource("TerraformState", "name: steady", &spec)]);
    eventually("it applies", || starts().len() == 1);
    yard.kubectl_with("apply", &[custom_resource("TerraformState", "name: killed", &spec)]);
    yard.await_status("terraformstate/killed", |status| {
        status["conditions"][0]["message"] == "waiting for other runs to end"
    });
    drop(server);
    let _server = yard.controllers();
    eventually("the second applies", || starts().len() == 2);
    eventually("its log is stored", || yard.towpath("logs killed").stdout.contains("create terraform_data.slow"));

    let runs = yard.get("secrets -n towpath-terraform -l towpath.dev/step");
    let run = runs["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|run| run["metadata"]["name"].as_str())
        .find(|name| name.starts_with("run.killed"))
        .unwrap();
    let runner: Value =
        serde_json::from_str(&yard.secret_text(&format!("{run} -n towpath-terraform"), "runner")).unwrap();
    let id = runner["process"].as_str().unwrap().rsplit('/').next().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(id).unwrap(), Signal::KILL).unwrap();
    let lock = yard.await_reason("terraformstate/killed", "Locked")["lock"].clone();
    assert_eq!(lock["orphaned"], true);
    fs::write(yard.folder().join("go"), "").unwrap();
    yard.await_reason("terraformstate/steady", "Applied");
    assert_eq!(starts().len(), 2);

    yard.towpath("logs killed").ok().says("create terraform_data.slow");
    let id = lock["id"].as_str().unwrap();
    yard.towpath("unlock 0000").fails().says("no state is kept waiting");
    eventually("status tells how to release it", || {
        yard.towpath("status").stdout.contains(&format!("towpath unlock {id}"))
    });
    yard.towpath(&format!("unlock {id}")).ok();
    eventually("it has run again", || {
        ["Applied", "Held"]
            .map(Value::from)
            .contains(&yard.get("terraformstate/killed")["status"]["conditions"][0]["reason"])
    });
    yard.kubectl("delete terraformstates --all --timeout 100s").ok();
}

#[test]
fn a_pod_plans_applies_and_destroys_and_another_starts_when_its_claim_is_served() {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.write(
        "services/db/terraform/main.tf",
        "resource \"null_resource\" \"it\" {}\noutput \"id\" { value = null_resource.it.id }\n",
    );
    world.pin("dev", "db", "HEAD");
    world.towpath("plan").ok().says("+ create null_resource.it");
    let class = "minimumAvailable: 0, maximum: 1, terraformModulePath: .keptn/services/db/terraform";
    world.write(
        "cluster-classes/small.yaml",
        &custom_resource("ClusterClass", "name: small, namespace: PROJECT-dev", class),
    );
    world.sync();
    assert_eq!(world.get("terraformstate/db")["status"]["resources"], 1);

    let _server = world.serve("");
    let container = "{name: test, image: 'busybox:1.35', command: [sh, -c, 'test -n \"$id\"'], envFrom: [{secretRef: {name: mine}}]}";
    let pod = object("v1", "Pod", "test", &format!("spec: {{restartPolicy: Never, containers: [{container}]}}"));
    world.kubectl_with("create", &[pod, custom_resource("ClusterClaim", "name: mine", "secret: mine")]);
    eventually("the Pod has had the outputs", || world.get("pod/test")["status"]["phase"] == "Succeeded");
    world.disown("clusterclasses,terraformstates");
    world.kubectl("delete clusterclaims,clusterclasses,terraformstates --all --timeout 100s").ok();
}

#[test]
fn mistakes_about_terraform_are_named_by_validate() {
    let world = World::with_no_cluster();
    database(&world, "/nowhere", "");
    world.service("plain", &[config_map("plain", "1")]);
    world.chart("web", "", &[config_map("web", "{{ .Values.value }}")]);
    world.write("services/web/values.yaml", "value: ${outputs.plain.note}\n");
    world.towpath("validate").fails().says("`plain`, which is not in its `dependsOn`");
    world.write("services/web/metadata.yaml", "dependsOn: [plain]\n");
    world.towpath("validate").fails().says("outputs of dev/plain, which is no Terraform service");
    world.remove_service("web");
    world.write("services/db/terraform/more.tf", "\u{feff}module \"x\" {\r\n  source = \"../absent\"\r\n}\r\n");
    world.towpath("validate").fails().says("more.tf:2");
    world.remove("services/db/terraform/more.tf");
    world
        .write("cluster-classes/a.yml", &custom_resource("ClusterClass", "name: a", "maximum: 1, minimumAvailible: 1"));
    world.towpath("validate").fails().says("a.yml:4").says("did you mean `minimumAvailable`?");
}
