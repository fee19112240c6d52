//! Tests `backup` and `restore`, and that the data stored by earlier releases can still be read.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

const KINDS: &str = "stagedservices,terraformstates,clusterclasses,clusterclaims,workflowruns";
const MANUALLY_APPROVED_STAGE: &str = "prod: approval {pass: manual}, deployment";

#[test]
fn a_history_moves_between_sqlite_and_postgres_and_an_old_one_delivers_nothing_again() {
    let mut site = Site::serving(&["dev: deployment", MANUALLY_APPROVED_STAGE]);
    site.tag("1.0.0");
    site.await_run("prod delivery 1.0.0", "waitingForApproval");
    let runs = site.runs("");
    site.towpath("backup ../old --only history").fails().says("nothing says where the history is");
    site.towpath("backup ../old --only history --data-dir ../typo").fails().says("there is no history.db");
    site.towpath("backup ../old --only history --data-dir ../data").ok().says("rows of history");
    assert_eq!(fs::metadata(site.home().join("old")).unwrap().permissions().mode() & 0o777, 0o600);
    site.towpath("restore ../old --data-dir ../data").fails().says("a server holds project");

    site.kill();
    site.towpath("restore ../old --data-dir ../data").fails().says("has a history, which may be newer");
    let whole = fs::read(site.home().join("old")).unwrap();
    fs::write(site.home().join("short"), &whole[..whole.len() - 4]).unwrap();
    site.towpath("restore ../short --data-dir ../data --replace-history").fails().says("damaged or cut short");
    site.towpath("restore .keptn/shipyard.yaml --data-dir ../data").fails().says("it is not a backup");

    site.use_postgres();
    site.towpath("restore ../old --resume").ok();
    site.start();
    assert_eq!(site.runs(""), runs);
    site.towpath("backup ../moved --only history").ok();
    site.towpath("reject web 1.0.0 --stage prod").ok();
    site.tag("1.1.0");
    site.await_run("dev delivery 1.1.0", "pass");
    site.towpath("rollback web --stage dev --wait").ok();

    site.kill();
    let commits = site.subjects();
    site.world.set("TOWPATH_DATABASE_URL", "");
    site.towpath("restore ../moved --data-dir ../data --replace-history").ok().says("will abort the runs");
    site.start();
    site.await_run("prod delivery 1.0.0", "aborted");
    assert_eq!(site.runs("--version 1.1.0"), [] as [Value; 0]);
    assert_eq!((site.subjects(), site.live("dev"), site.live("prod")), (commits, json!("1.0.0"), Value::Null));
    site.tag("1.2.0");
    site.await_run("dev delivery 1.2.0", "pass");
}

fn use_cluster(world: &mut World, cluster: &Fresh) {
    world.kubeconfig.clone_from(&cluster.kubeconfig);
    world.set("TOWPATH_TERRAFORM_RUNNER", "local");
    world.set("TF_CLI_CONFIG_FILE", setting("TF_CLI_CONFIG_FILE"));
}

fn await_reason(world: &World, object: &str, reason: &str) -> Value {
    let mut status = Value::Null;
    eventually(&format!("{object} is {reason}"), || {
        status = serde_json::from_str::<Value>(&world.kubectl(&format!("get {object} -o json")).stdout)
            .map_or(Value::Null, |found| found["status"].clone());
        status["conditions"][0]["reason"] == reason
    });
    status
}

fn provisioned_files(site: &Site) -> Vec<String> {
    site.run("ls ../things").ok().stdout.lines().map(str::to_owned).collect()
}

/// Starts a server with a delivery, a workflow that never ends, a Terraform service, and a claim on a pool.
fn with_everything(cluster: &Fresh, project: &str) -> Site {
    let mut site = Site::new(&["dev: deployment"]);
    use_cluster(&mut site.world, cluster);
    site.world.project = project.to_owned();
    site.pipeline(&["dev: deployment", "qa: check", MANUALLY_APPROVED_STAGE]);
    let folder = site.home().join("things");
    fs::create_dir(&folder).unwrap();
    site.write("workflows/check.yaml", "steps: [{name: wait, script: sleep 600}]\n");
    site.write("services/db/terraform/main.tf", MODULE);
    site.write("services/db/values.yaml", &format!("things: {}\nname: db\n", folder.display()));
    site.write("services/db/metadata.yaml", "terraform: {driftInterval: '0'}\n");
    site.pin("dev", "db", "HEAD");
    site.write("../module/main.tf", MODULE);
    site.push();
    site.start();
    site.tag("1.0.0");
    await_reason(&site, "terraformstate/db", "Applied");

    let module = format!("terraformModuleGitRepository: '{}', terraformModulePath: module", site.url);
    let class = format!("maximum: 2, {module}, terraformVariablesSecrets: [variables]");
    let objects = [
        secret("variables", &format!("things: {}", folder.display())),
        custom_resource("ClusterClass", "name: small", &class),
        custom_resource("ClusterClaim", "name: mine", "secret: mine"),
    ];
    site.kubectl_with("apply", &objects);
    await_reason(&site, "clusterclaim/mine", "Bound");
    eventually("the workflow is there", || site.kubectl("get workflowruns -A -o name").stdout.contains("workflowrun"));
    site
}

#[test]
#[ignore = "starts two clusters"]
fn infrastructure_outlives_its_cluster_and_is_neither_destroyed_nor_applied_again() {
    let name = format!("test-{}-restore", std::process::id());
    let old = Fresh::start(&name);
    let mut site = with_everything(&old, "shop");
    let before = provisioned_files(&site);
    let member = site.secret_text("mine", "path");
    site.towpath("backup ../backup --data-dir ../data").ok().says("2 Terraform states");

    // The changes from here on are not in the backup.
    let more = "resource \"local_file\" \"more\" {\n  filename = \"${var.things}/more\"\n  content = timestamp()\n}\n";
    site.write("services/db/terraform/more.tf", more);
    site.push();
    eventually("it is applied", || provisioned_files(&site).len() == 3);
    await_reason(&site, "terraformstate/db", "Applied");
    let made = fs::read(site.home().join("things/more")).unwrap();
    assert_eq!(site.server_mut().terminate(), Some(0));
    site.towpath("restore ../backup --only cluster").ok().says("is newer than the backup's").says("Restored 0 missing");

    let state = site.get("terraformstate/db")["status"]["stateSecret"].as_str().unwrap().replace('/', " ");
    site.run(&format!("kubectl delete secret -n {state}")).ok();
    let added = site.towpath("restore ../backup --only cluster -o json").ok().json()["added"].to_string();
    assert!(added.contains("tfstate-default-db-") && !added.contains("member"), "{added}");

    drop(old);
    let _new = Fresh::start(&name);
    site.run("rm -r ../data").ok();
    site.towpath("restore ../backup --data-dir ../data").ok().omits("warning");
    site.towpath("restore ../backup --only cluster").ok().says("Restored 0 missing");
    site.start();
    await_reason(&site, "clusterclaim/mine", "Bound");
    assert_eq!(site.secret_text("mine", "path"), member);
    let hold = await_reason(&site, "terraformstate/db", "Held")["hold"].clone();
    assert!(hold["reason"].as_str().unwrap().contains("create local_file.more, from a restored state"), "{hold}");
    assert_eq!(fs::read(site.home().join("things/more")).unwrap(), made);
    assert!(provisioned_files(&site).len() == 3 && before.iter().all(|thing| provisioned_files(&site).contains(thing)));
    eventually("the workloads are back", || site.live("dev") == "1.0.0");

    site.confirm(hold["id"].as_str().unwrap());
    await_reason(&site, "terraformstate/db", "Applied");
    site.kubectl("delete clusterclaim mine").ok();
    eventually("the member is destroyed by its state", || site.get("terraformstate/small-member-0").is_null());
    assert_eq!(provisioned_files(&site), ["db", "more"]);
}

#[test]
fn what_every_release_stored_still_opens() {
    let cluster = Fresh::start(&format!("test-{}-fixtures", std::process::id()));
    let this_release = in_checkout("tests/fixtures").join(env!("CARGO_PKG_VERSION"));
    if std::env::var_os("WRITE_FIXTURES").is_some() {
        return write_fixtures(&cluster, &this_release);
    }
    assert!(this_release.is_dir(), "this release has no fixtures: run `WRITE_FIXTURES=1 scripts/test every_release`");
    for folder in fs::read_dir(in_checkout("tests/fixtures")).unwrap().map(|entry| entry.unwrap().path()) {
        if folder.join("history.db").exists() {
            open_fixtures(&cluster, &folder);
        }
    }
}

/// Returns the project's name for a release's fixtures. Each release has its own, so that all fit into one cluster.
fn project_of(fixtures: &Path) -> String {
    format!("release-{}", fixtures.file_name().unwrap().to_str().unwrap().replace('.', "-"))
}

fn write_fixtures(cluster: &Fresh, folder: &Path) {
    let mut site = with_everything(cluster, &project_of(folder));
    fs::create_dir_all(folder).unwrap();
    site.server_mut().terminate();
    fs::write(folder.join("resources.json"), site.kubectl(&format!("get {KINDS} -A -o json")).ok().stdout).unwrap();
    site.towpath(&format!("backup {}/backup.gz --data-dir ../data", folder.display())).ok();
    site.towpath(&format!("restore {}/backup.gz --only history --resume --data-dir ../whole", folder.display())).ok();
    fs::copy(site.home().join("whole/history.db"), folder.join("history.db")).unwrap();
}

fn open_fixtures(cluster: &Fresh, folder: &Path) {
    let mut site = Site::new(&["dev: deployment"]);
    use_cluster(&mut site.world, cluster);
    site.world.project = project_of(folder);
    site.pipeline(&["dev: deployment", "qa: check", MANUALLY_APPROVED_STAGE]);
    site.push();
    site.run("kubectl delete secret towpath-hash-key -n towpath-system --ignore-not-found").ok();
    site.towpath(&format!("restore {}/backup.gz --data-dir ../restored", folder.display())).ok().omits("warning");

    let resources: Value = serde_json::from_slice(&fs::read(folder.join("resources.json")).unwrap()).unwrap();
    for mut object in resources["items"].as_array().unwrap().clone() {
        object["metadata"] = json!({"name": "strictly", "namespace": "default"});
        site.run_with("kubectl create --dry-run=server --validate=strict -f -", &object.to_string()).ok();
    }

    fs::create_dir(site.home().join("data")).unwrap();
    fs::copy(folder.join("history.db"), site.home().join("data/history.db")).unwrap();
    site.start();
    site.await_run("dev delivery 1.0.0", "pass");
    site.towpath("history --events").ok().says("pin.moved");
    site.towpath("workflow list").ok().says("check");
    // The modules' files are long gone, so this count can come only from the Terraform states.
    assert_eq!(await_reason(&site, "terraformstate/db", "Applied")["resources"], 2);
    await_reason(&site, "clusterclaim/mine", "Bound");
    assert!(site.secret_text("mine", "path").contains("/things/"));
    site.server_mut().terminate();
}
