//! `init`, `doctor`, the generated schemas, and how the command line behaves.

use std::fs;
use std::path::Path;

use crate::support::*;

#[test]
fn what_init_writes_syncs_as_it_is() {
    let world = World::new();
    world.towpath("init").fails().says("exists already");
    world.remove("");
    world.towpath("init --project PROJECT").ok();
    world.towpath("validate --strict").ok();
    world.towpath(if has_node() { "sync --wait" } else { "sync" }).ok();
    assert!(world.has("deployment/hello"));

    let headers = world.run("grep -r yaml-language-server .keptn").ok().stdout;
    assert_eq!(headers.lines().count(), 5);
    for (file, schema) in headers.lines().filter_map(|line| line.split_once(":# yaml-language-server: $schema=")) {
        assert!(world.repository().join(file).with_file_name(schema).exists(), "{file}");
    }
}

#[test]
fn the_schemas_are_current() {
    let world = World::with_no_cluster();
    world.towpath("init fresh").ok();
    let generated = world.repository().join("fresh/.keptn/schemas");
    fs::write(generated.join("crds.yaml"), world.towpath("crds").ok().stdout).unwrap();
    let committed = Path::new(env!("CARGO_MANIFEST_DIR")).join("schemas");
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        world.copy_in(&generated, committed.to_str().unwrap());
    }
    let compared = run(world.command("diff -r -x openapi.json").arg(committed).arg(generated), "");
    assert_eq!(
        compared.code,
        Some(0),
        "schemas/ is stale; run `UPDATE_SCHEMAS=1 scripts/test schemas`:\n{}",
        compared.all()
    );
}

#[test]
fn a_plan_works_on_a_cluster_that_has_never_seen_towpath_and_leaves_no_trace() {
    let second = Second::take();
    let world = second.world();
    world.kubectl("delete crd stagedservices.towpath.dev --ignore-not-found").ok();
    world.kubectl("-n towpath-system delete secret towpath-hash-key --ignore-not-found").ok();
    // An earlier test may have left a Terraform state behind, which `status` would list.
    world.kubectl("-n towpath-terraform delete secrets --all").ok();
    world.service("web", &[config_map("web", "1")]);
    world.towpath("plan").ok().says("Plan: 2 to create.");
    world.towpath("status").ok().says("manages nothing");
    assert!(!world.has("crd/stagedservices.towpath.dev") && !world.has("secret/towpath-hash-key -n towpath-system"));
    world.sync();
}

#[test]
fn doctor_says_what_is_missing_and_how_to_mend_it() {
    let mut world = World::new();
    world.chart("web", "", &[deployment("web", 0)]);
    world.sync();
    world.write("workflows/test.yaml", "steps: [{name: one, script: 'true'}]");
    world.towpath("doctor").ok().omits("FAIL");
    world.towpath("doctor --workflow-executor tekton").fails().says("install Tekton Pipelines");
    world.towpath("doctor file:///nonexistent").fails().says("FAIL  repository: cannot fetch");
    world.towpath("doctor --context absent").fails().says("FAIL  cluster");
    run(world.command("towpath doctor").env("PATH", "/nonexistent"), "")
        .fails()
        .says("FAIL  helm")
        .says("warn  kustomize")
        .says("helm.sh");

    world.kubectl("create clusterrolebinding PROJECT --clusterrole view --serviceaccount PROJECT-dev:user").ok();
    world.become_user();
    world
        .towpath("doctor")
        .fails()
        .says(&world.fill("create/delete/patch on deployments.apps in PROJECT-dev"))
        .says("on stagedservices.towpath.dev");
}

#[test]
fn exit_codes_and_streams_follow_the_contract() {
    let world = World::with_no_cluster();
    world.service("web", &[config_map("web", "1")]);
    world.towpath("render --colour").exits(2);
    world.towpath("render --service wbe").fails().says("did you mean `web`?");
    world.towpath("render --project other").fails().says("check --project");
    assert_eq!(world.towpath("plan").fails().says("there is no kubeconfig").stdout, "");
    world.towpath(&format!("--kubeconfig {} plan", setting("TOWPATH_TEST_KUBECONFIG"))).ok();
    world.towpath("completions bash").ok().says("--exit-code");
}

#[test]
fn text_from_the_repository_cannot_drive_the_terminal() {
    let world = World::with_no_cluster();
    world.write("project.yaml", "\"\\e]0;title\\a\": 1");
    run(world.command("towpath validate").env("CLICOLOR_FORCE", "1"), "")
        .fails()
        .says("unknown key")
        .omits("\x1b]")
        .omits("\x07");
}

#[test]
fn each_promise_in_the_safety_page_names_a_test_that_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/safety.md")).unwrap();
    let tests: Vec<(&str, &str)> = page.split('`').filter_map(|code| code.rsplit_once("::")).collect();
    assert!(tests.len() > 30);
    for (module, name) in tests {
        let file = format!("tests/integration/{}.rs", module.replace("::", "/"));
        let source = fs::read_to_string(root.join(file)).unwrap();
        assert!(source.contains(&format!("fn {name}()")), "{module}::{name}");
    }
}

/// Cargo refuses a cycle. This test keeps the page's table equal to the order that Cargo enforces.
#[test]
fn each_crate_uses_only_those_above_it_in_the_architecture_page() {
    let page = fs::read_to_string(in_checkout("docs/architecture.md")).unwrap();
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let rows: Vec<Vec<&str>> = rows.map(|row| row.split(", ").map(|name| name.trim_matches('`')).collect()).collect();
    let row_of =
        |name: &str| rows.iter().position(|row| row.contains(&name)).unwrap_or_else(|| panic!("the page lacks {name}"));
    for folder in fs::read_dir(in_checkout("crates")).unwrap() {
        let folder = folder.unwrap();
        let name = folder.file_name().into_string().unwrap();
        let own_row = row_of(&name);
        let manifest = fs::read_to_string(folder.path().join("Cargo.toml")).unwrap();
        for used in manifest.lines().filter_map(|line| line.strip_prefix("towpath-")?.split(['.', ' ']).next()) {
            assert!(row_of(used) < own_row, "{name} uses {used}");
        }
    }
}
