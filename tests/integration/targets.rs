//! Tests script targets, run from the command line and by the reconciler.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::*;

fn script(world: &World, path: &str, text: &str) {
    world.write(path, &format!("#!/bin/sh\n{text}\n"));
    fs::set_permissions(world.path(path), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Writes a bundle in which each target prints its own name.
fn bundle(world: &World, folder: &str) {
    for target in ["chart", "configure", "install", "wait", "upgrade", "uninstall", "clobber"] {
        script(world, &format!("{folder}/{target}/10_it.sh"), &format!("echo {target}"));
    }
    world.write(&format!("{folder}/spec_ver"), "0.1\n");
    world.write(&format!("{folder}/imagelist.txt"), "example.com/shop/app:1\r\n");
}

#[test]
fn folders_overlay_by_name_and_scripts_run_in_byte_order_until_one_fails() {
    let world = World::with_no_cluster();
    bundle(&world, "../upstream/shop");
    world.write("../upstream/shop/include/say.sh", "say() { echo \"said $1\"; }\n");
    world.write("../upstream/shop/install/README", "Not a script.\n");
    script(&world, "../upstream/shop/install/9_last.sh", "echo last; pwd");
    script(&world, "../upstream/shop/install/20_theirs.sh", "echo theirs");
    script(&world, "../ours/install/15_workaround.sh", ". \"$(dirname \"$0\")/../include/say.sh\"; say around");
    script(&world, "../ours/install/20_theirs.sh", "echo ours");
    let ran = world.towpath("target install --from upstream/shop --from ours").ok().stdout;
    assert_eq!(ran, format!("install\nsaid around\nours\nlast\n{}\n", world.repository().display()));
    world
        .towpath("target --list --from upstream/shop --from ours")
        .ok()
        .says("ours/install/15_workaround.sh")
        .omits("README");
    script(&world, "../ours/install/20_theirs.sh", "exit 42");
    world.towpath("target install --from upstream/shop --from ours").exits(42).omits("last");
    run(world.command("towpath target clobber --from shop").current_dir(world.path("../upstream")), "")
        .fails()
        .says("holds their source");
    world.towpath("target instal --from upstream/shop").fails().says("did you mean `install`?");

    world.write("../ours/wait/20_plain.sh", "#!/bin/sh\n");
    script(&world, "../ours/wait/30_windows.sh", "");
    world.write("../ours/wait/30_windows.sh", "#!/bin/sh\r\n");
    let refused =
        world.towpath("target wait --from upstream/shop --from ours").fails().says("lacks its run bit").says("CRLF");
    assert_eq!(refused.stdout, "");
}

#[test]
fn a_charts_archive_brings_its_bundle_its_chart_and_its_example_values() {
    let world = World::with_no_cluster();
    bundle(&world, "../source/scripts");
    world.write("../source/Chart.yaml", "apiVersion: v2\nname: app\nversion: 1.0.0\n");
    script(
        &world,
        "../source/scripts/one-offs/look/01_look.sh",
        "ls app/chart/Chart.yaml app/values/*; echo kept >artifacts/note",
    );
    for name in ["overlapped/red", "overlapped/blue", "subset/ha"] {
        world.write(&format!("../source/scripts/example-values/{name}.yaml"), &format!("name: {name}\n"));
    }
    world.run("helm package source").ok();
    world.towpath("validate app-1.0.0.tgz").ok();
    world.towpath("target look --from app-1.0.0.tgz --values red,blue").fails().says("exclude each other");
    world.towpath("target look --from app-1.0.0.tgz --values red").ok();
    let seen = world.towpath("target look --from app-1.0.0.tgz --values blue --values ha").ok().stdout;
    assert_eq!(
        (seen.as_str(), world.read("../artifacts/note").as_str()),
        ("app/chart/Chart.yaml\napp/values/blue.yaml\napp/values/ha.yaml\n", "kept\n")
    );
}

#[test]
fn a_signal_reaches_all_that_a_script_has_started() {
    let world = World::with_no_cluster();
    script(
        &world,
        "../upstream/shop/wait/10_wait.sh",
        "(trap 'echo child heard it; exit' TERM; echo ready; while sleep 0.1; do :; done; sleep 1) &\nwait",
    );
    script(&world, "../upstream/shop/wait/20_next.sh", "echo went on");
    let mut target = Background::start(&world, "towpath target wait --from upstream/shop");
    target.await_log("ready");
    assert_eq!(target.terminate(), Some(143));
    target.await_log("child heard it");
    assert!(!target.log().contains("went on"));
}

#[test]
fn validate_and_the_check_find_what_breaks_the_specification() {
    let world = World::with_no_cluster();
    bundle(&world, "services/app/targets");
    world.pin("dev", "app", "HEAD");
    world.service("web", &[deployment("web", 1)]);
    world.write("workflows/test.yaml", "steps: [{name: it, image: 'grafana/k6'}]\n");
    let images = world.towpath("images --stage dev --runner-image example.com/runner:1").ok().stdout;
    assert_eq!(
        images,
        "docker.io/grafana/k6:latest\ndocker.io/library/busybox:1.35\nexample.com/runner:1\nexample.com/shop/app:1\n"
    );
    let check = "target --check --from .keptn/services/app/targets";
    world.towpath(check).ok().says("6 targets ran twice alike");

    script(&world, "services/app/targets/configure/10_it.sh", "echo more >>values.yaml");
    script(&world, "services/app/targets/install/10_it.sh", "touch \"$(dirname \"$0\")/done\"; true helm --set a=b");
    script(&world, "services/app/targets/uninstall/10_it.sh", "mkdir gone");
    let checked =
        world.towpath(check).fails().says("configure is not idempotent: the second time, it changed values.yaml");
    checked.says("install writes into the bundle: install/done").says("uninstall is not idempotent");
    world.towpath("validate").ok().says("`--set`").says("install/10_it.sh:2");
    world.write("services/app/targets/spec_ver", "0.2\n");
    world.write("services/app/targets/imagelist.txt", "app\n");
    world.remove("services/app/targets/wait");
    world
        .towpath("validate")
        .fails()
        .says("`0.2` is not a version")
        .says("no target `wait`")
        .says("lacks its registry or its tag");
}

#[test]
fn a_service_is_installed_upgraded_and_removed_by_its_targets() {
    if !has_node() {
        return;
    }
    let mut site = Site::new(&["dev: deployment, show"]);
    site.remove("services/web");
    site.copy_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("example-repo/.keptn/services/banner"), "services/banner");
    site.pin("dev", "banner", "HEAD");
    let text = |site: &Site| site.get("configmap/banner")["data"]["text"].clone();
    site.write(
        "stages/dev/banner/metadata.yaml",
        "version: HEAD\ntargets: {serviceAccountName: mighty, secrets: [keys]}",
    );
    site.towpath("plan --offline").ok().says("succeeded yet; as ServiceAccount mighty; with Secret keys");
    site.pin("dev", "banner", "HEAD");
    for plan in ["plan", "plan --offline"] {
        let plan =
            site.towpath(plan).ok().says("the targets configure, install, wait, since no install has succeeded yet");
        plan.says("only stored: the target uninstall").omits("kind: WorkflowRun");
    }
    site.sync();
    assert_eq!(text(&site), "Winter sale: 10% off at shop.example.com");
    site.assert_nothing_to_do();
    site.towpath("logs banner --project PROJECT --artifacts ../kept.tgz").ok();
    site.run("tar tzf ../kept.tgz").ok().says("artifacts/manifest.yaml");

    site.write("stages/dev/banner/values.yaml", "discount: 20\n");
    site.write("stages/dev/stage.yaml", "capValues: {domain: dev.example.com}\n");
    script(
        &site,
        "stages/dev/banner/targets/upgrade/20_read.sh",
        "kubectl get configmap cap-values -n kube-system && ! kubectl get nodes",
    );
    site.towpath("plan").ok().says("configure, upgrade, wait, because of a change to its scripts and values");
    site.push();
    site.start();
    eventually("it is upgraded", || text(&site) == "Winter sale: 20% off at dev.example.com");
    site.git("tag banner-1.0.0");
    site.git("push -q origin banner-1.0.0");
    let run = site.await_run("dev delivery 1.0.0", "pass");
    site.towpath(&format!("logs {}", run["id"].as_str().unwrap())).ok().says("20% off");
    site.towpath("workflow list").ok().says("configure, upgrade, wait");

    site.kubectl_with("create", &[volume_claim("data", "none")]);
    site.remove_service("banner");
    site.push();
    eventually("uninstall is held", || site.status().stdout.contains("may destroy the data of"));
    assert!(site.has("configmap/banner"));
    site.confirm(&site.status().hold("the target uninstall"));
    eventually("it is uninstalled", || !site.has("configmap/banner"));
    eventually("clobber is held", || site.status().stdout.contains("the target clobber"));
    site.towpath("workflow list").ok().says("uninstall").omits("clobber");
    site.confirm(&site.status().hold("the target clobber"));
    eventually("it is all gone", || site.record("dev.banner").is_null());
    site.towpath("workflow list").ok().says("clobber");
    assert_eq!(site.leftovers(), [""; 0]);
}
