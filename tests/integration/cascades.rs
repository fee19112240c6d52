//! Tests deletions and changes that would cascade to other objects, and passwords that outlive their services.

use serde_json::{Value, json};

use crate::support::*;

const DELETES_CLAIMS: &str = "persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}";

/// Returns a StatefulSet whose claims are `data-NAME-0` and so on. They never bind, so its Pods never run.
fn stateful_set(name: &str, replicas: u32, policy: &str) -> String {
    let claim = "{storageClassName: none, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}";
    let templates = format!("volumeClaimTemplates: [{{metadata: {{name: data}}, spec: {claim}}}]");
    workload(
        "StatefulSet",
        name,
        &format!("replicas: {replicas}\n  podManagementPolicy: Parallel\n  {templates}\n  {policy}"),
        "",
    )
}

/// Adds an owner reference to the object, as an operator would.
fn owned_by(world: &World, owner: &str, object: String) -> String {
    let owner = world.get(owner);
    let metadata = &owner["metadata"];
    let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"]});
    format!("{object}  ownerReferences: [{reference}]\n")
}

fn with_widgets() -> World {
    let world = World::new();
    world.kubectl_with("create", &[definition("Widget", "Namespaced")]);
    world.kubectl("wait --for condition=Established crd/widgets.PROJECT.example.com").ok();
    world
}

fn widget(name: &str) -> String {
    format!("widgets.PROJECT.example.com/{name}")
}

#[test]
fn a_custom_object_is_held_only_if_claims_would_go_with_it() {
    let world = with_widgets();
    let names = ["direct", "indirect", "retaining", "stateless"];
    world.service("db", &names.map(|name| custom("Widget", name)));
    world.sync();
    let made = [
        owned_by(&world, &widget("direct"), volume_claim("disk", "none")),
        owned_by(&world, &widget("indirect"), stateful_set("deleting", 1, DELETES_CLAIMS)),
        owned_by(&world, &widget("retaining"), stateful_set("retaining", 1, "")),
        owned_by(&world, &widget("stateless"), deployment("web", 0)),
    ];
    world.kubectl_with("create", &made);
    eventually("the claims exist", || {
        world.has("pvc/data-retaining-0") && world.get("pvc/data-deleting-0")["metadata"]["ownerReferences"].is_array()
    });

    world.service("db", &[custom("Widget", "renamed")]);
    let synced = world.sync().says("2 holds");
    let hold = synced.hold(&world.fill("owns: PersistentVolumeClaim PROJECT-dev/disk"));
    synced.hold("/data-deleting-0");
    assert_eq!(names.map(|name| world.has(&widget(name))), [true, true, false, false]);
    world.confirm(&hold);
    world.sync().says("1 hold");
    assert!(!world.has(&widget("direct")) && world.has(&widget("indirect")));
}

#[test]
fn a_hook_that_owns_a_claim_is_applied_in_place() {
    let world = with_widgets();
    let hook = annotated(custom("Widget", "db"), "towpath.dev/hook: pre");
    world.service("db", &[hook.clone(), config_map("web", "1")]);
    world.sync();
    world.kubectl_with("create", &[owned_by(&world, &widget("db"), volume_claim("disk", "none"))]);
    let uid = world.uid(&widget("db"));
    world.service("db", &[hook, config_map("web", "2")]);
    world.sync();
    assert_eq!((world.uid(&widget("db")), world.value("web")), (uid, "2".into()));
}

#[test]
fn scaling_down_is_held_only_if_it_deletes_claims() {
    let world = World::new();
    let both = |replicas| [stateful_set("deleting", replicas, DELETES_CLAIMS), stateful_set("retaining", replicas, "")];
    let replicas = |name: &str| world.get(&format!("statefulset/{name}"))["spec"]["replicas"].clone();
    world.service("db", &both(1));
    world.sync();
    world.service("db", &both(3));
    world.sync().omits("Hold");
    eventually("the claims exist", || world.has("pvc/data-deleting-2") && world.has("pvc/data-retaining-2"));

    world.service("db", &both(2));
    let hold = world.towpath("plan").ok().omits("data-deleting-1").hold("/data-deleting-2");
    assert_eq!(world.sync().says("1 hold").hold("scaling StatefulSet"), hold);
    assert_eq!([replicas("deleting"), replicas("retaining")], [3, 2]);
    world.confirm(&hold);
    world.sync();
    assert_eq!(replicas("deleting"), 2);

    // Repairing a change that someone made by hand would lose that Pod's data just the same.
    world.kubectl("scale statefulset deleting --replicas 4").ok();
    eventually("the new claim exists", || world.has("pvc/data-deleting-3"));
    world.sync().hold("/data-deleting-3");
    assert_eq!(replicas("deleting"), 4);
}

#[test]
fn a_renamed_stages_namespace_stays_for_others_objects_and_for_nothing_else() {
    let world = with_widgets();
    let ports = "spec: {selector: {app: web}, ports: [{port: 80}]}";
    world.service("web", &[deployment("web", 1), object("v1", "Service", "web", ports)]);
    world.sync();
    let others = [
        secret("theirs", "token: abc"),
        custom("Widget", "theirs"),
        object("coordination.k8s.io/v1", "Lease", "leader", ""),
        config_map("istio-ca-root-cert", "1"),
        owned_by(&world, "deployment/web", config_map("derived", "1")),
    ];
    world.kubectl_with("create", &others);
    world.stages(&["test"]);
    std::fs::rename(world.path("stages/dev"), world.path("stages/test")).unwrap();
    let kept_by = "also deletes Secret PROJECT-dev/theirs, Widget.PROJECT.example.com PROJECT-dev/theirs; ";
    world.sync().says(&world.fill(kept_by));
    assert!(world.has("secret/theirs") && !world.has("deployment/web"));

    let _server = world.serve(".");
    world.kubectl(&format!("delete secret/theirs {}", widget("theirs"))).ok();
    eventually("the Namespace goes by itself", || !world.has("namespace/PROJECT-dev"));
}

fn write_database_chart(world: &World, service: &str) {
    let password = secret("'{{ .Release.Name }}-auth'", "password: '{{ randAlphaNum 20 }}'");
    let installed = annotated(config_map("installed", "1"), "helm.sh/hook: pre-install");
    world.chart(service, "", &[stateful_set("db", 2, ""), password, secret("plain", "key: abcdef"), installed]);
}

fn password(world: &World, service: &str) -> Value {
    world.get(&format!("secret/{service}-auth"))["data"]["password"].clone()
}

fn with_a_database() -> (World, Value) {
    let world = World::new();
    write_database_chart(&world, "db");
    world.sync();
    eventually("the claims exist", || world.has("pvc/data-db-1"));
    let password = password(&world, "db");
    assert!(password.is_string());
    (world, password)
}

#[test]
fn a_generated_password_stays_until_the_last_claim_has_gone_and_a_revert_reuses_it() {
    let (world, first) = with_a_database();
    world.remove_service("db");
    world.sync().omits("Hold");
    assert!(!world.has("statefulset/db") && !world.has("secret/plain"));
    world.status().says("/db-auth may hold a generated password").says("data-db-0, data-db-1");
    world.assert_nothing_to_do();

    write_database_chart(&world, "db");
    world.write("stages/dev/db/values.yaml", "changed: true");
    world.sync().says("started ConfigMap");
    assert_eq!(password(&world, "db"), first);
    world.status().omits("generated password");

    world.remove_service("db");
    world.sync();
    world.kubectl("delete pvc data-db-0 --wait=false").ok();
    world.sync();
    assert_eq!(password(&world, "db"), first);
    let _server = world.serve(".");
    world.kubectl("delete pvc data-db-1 --wait=false").ok();
    eventually("the Secret and the record go", || !world.has("secret/db-auth") && world.record("dev.db").is_null());
}

#[test]
fn a_service_that_takes_the_same_claims_gets_their_password() {
    let (world, first) = with_a_database();
    world.remove_service("db");
    write_database_chart(&world, "renamed");
    world.sync().omits("Hold");
    assert_eq!(password(&world, "renamed"), first);

    world.remove_service("renamed");
    world.sync();
    assert!(!world.has("secret/db-auth") && world.record("dev.db").is_null());
    write_database_chart(&world, "later");
    world.sync();
    assert_eq!(password(&world, "later"), first);
}

#[test]
fn a_password_is_also_kept_for_an_operators_claims_and_if_it_was_generated_under_helm() {
    let world = with_widgets();
    world.kubectl_with("create", &[namespace("PROJECT-dev"), secret("adopted", "password: from-helm")]);
    let generated = secret("generated", "password: '{{ randAlphaNum 20 }}'");
    world.chart("db", "", &[custom("Widget", "db"), generated, secret("adopted", "password: from-helm")]);
    world.sync();
    world.kubectl_with("create", &[owned_by(&world, &widget("db"), stateful_set("db", 1, ""))]);
    eventually("the claim exists", || world.has("pvc/data-db-0"));
    world.remove_service("db");
    world.sync().omits("Hold").says("data-db-0");
    assert!(world.has("secret/generated") && world.has("secret/adopted") && !world.has(&widget("db")));
}

#[test]
fn a_kept_password_waits_for_its_removed_stages_hold_and_then_goes_with_it() {
    let (world, first) = with_a_database();
    world.stages(&["other"]);
    world.remove("stages");
    let hold = world.sync().hold("/data-db-0");
    assert_eq!(password(&world, "db"), first);
    world.confirm(&hold);
    world.sync();
    assert!(!world.has("namespace/PROJECT-dev") && world.record("dev.db").is_null());
}
