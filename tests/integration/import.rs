//! Tests `import keptn` on repositories that are laid out as Keptn leaves them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::*;

const STAGES: [&str; 3] = ["dev", "staging", "production"];
const SHIPYARD: &str = "# Ours.\napiVersion: spec.keptn.sh/0.2.0\nkind: Shipyard\nmetadata: {name: some words}\nspec:\n  stages:\n  - name: dev\n  - name: staging\n  - name: production\n";
const SLO: &str = "objectives:\n- sli: latency\n  pass: [{criteria: ['<600']}]\ntotal_score: {pass: 90%}\n";

/// Creates a Keptn repository that has only its default branch.
fn keptn_repository(shipyard: &str) -> World {
    let world = World::with_no_cluster();
    world.remove("");
    write_file(&world, "shipyard.yaml", shipyard);
    write_file(
        &world,
        "metadata.yaml",
        "projectname: PROJECT\ncreationtimestamp: 2021-06-08 23:57:43.97 +0000 UTC m=+3.3\n",
    );
    world.commit();
    world
}

fn write_file(world: &World, path: &str, text: &str) {
    let path = world.repository().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, world.fill(text)).unwrap();
}

fn read(world: &World, path: &str) -> String {
    fs::read_to_string(world.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

fn on_branch(world: &World, stage: &str, change: impl FnOnce()) {
    if world.run(&format!("git checkout -q {stage}")).code != Some(0) {
        world.git(&format!("checkout -q -b {stage}"));
    }
    change();
    world.commit();
    world.git("checkout -q main");
}

/// Writes a chart of one ConfigMap with this `value`, in the service's folder at `folder`.
fn chart(world: &World, folder: &str, values: &str, value: &str) {
    let name = folder.rsplit('/').next().unwrap();
    write_file(world, &format!("{folder}/metadata.yaml"), &format!("servicename: {name}\n"));
    write_file(
        world,
        &format!("{folder}/helm/{name}/Chart.yaml"),
        &format!("apiVersion: v2\nname: {name}\nversion: 0.1.0\n"),
    );
    write_file(world, &format!("{folder}/helm/{name}/values.yaml"), values);
    write_file(world, &format!("{folder}/helm/{name}/templates/map.yaml"), &config_map(name, value));
}

/// Creates a repository with the service `carts` on each stage's branch, with that stage's values and template.
fn with_carts(stages: [(&str, &str); 3]) -> World {
    let world = keptn_repository(SHIPYARD);
    for (stage, (values, value)) in STAGES.into_iter().zip(stages) {
        on_branch(&world, stage, || chart(&world, "carts", values, value));
    }
    world
}

fn carts_in_each_stage(world: &World, repository: &str) -> [Value; 3] {
    STAGES.map(|stage| world.rendered_values(&format!("{repository} --stage {stage}"))["carts"].clone())
}

#[track_caller]
fn assert_refused(world: &World, arguments: &str) -> Run {
    let before = world.git("show-ref");
    let refused = world.towpath(&format!("import keptn {arguments}")).fails();
    assert_eq!((world.git("show-ref"), world.git("status --porcelain")), (before, String::new()));
    refused
}

#[test]
fn stage_branches_become_one_chart_with_each_stages_differences() {
    let world = keptn_repository(SHIPYARD);
    write_file(&world, "prometheus/sli.yaml", "# General.\nindicators: {latency: general, errors: general}\n");
    write_file(&world, "README.md", "Ours.");
    world.commit();
    let template = "{{ .Release.Name }} {{ .Values.image }} {{ .Values.debug }} {{ .Values.keptn.deployment }}";
    let values = ["# Why.\nimage: c:2\ndebug: true\n", "image: c:2\ndebug: true\n", "image: c:1\n"];
    for (stage, values) in STAGES.into_iter().zip(values) {
        on_branch(&world, stage, || {
            chart(&world, "carts", values, template);
            chart(&world, "db", "", "db");
            write_file(&world, "carts/helm/carts/templates/app.yaml", &deployment("carts", 1));
            write_file(&world, "db/helm/db/templates/secret.yaml", &secret("db", "key: '{{ randAlphaNum 20 }}'"));
            write_file(&world, "carts/slo.yaml", &SLO.replace("600", if stage == "dev" { "900" } else { "600" }));
            write_file(&world, "carts/remediation.yaml", "kind: Remediation\n");
            write_file(&world, "carts/prometheus/sli.yaml", "indicators: {latency: own}\n");
            if stage == "production" {
                let primary = deployment("carts-primary", 1).replace("1.35", "1.34");
                write_file(&world, "carts/helm/carts-generated/Chart.yaml", "name: carts-generated\n");
                write_file(&world, "carts/helm/carts-generated/templates/primary.yaml", &primary);
                write_file(&world, "prometheus/sli.yaml", "indicators: {errors: strict}\n");
                for path in ["jmeter/a.jmx", "jmeter/b.jmx", "job/config.yaml", "dynatrace/sli.yaml"] {
                    write_file(&world, &format!("carts/{path}"), "a: b");
                }
            }
        });
    }
    let refs = world.git("show-ref");
    let branches = world.git("rev-parse main dev staging production");
    let trial = world.towpath("import keptn --dry-run -o json").ok().json();
    assert!(world.git("show-ref") == refs && !world.path("").exists());
    let left = trial["notCarried"].as_array().unwrap().iter();
    let left: Vec<String> = left.map(|one| format!("{}:{}", one["branch"], one["path"]).replace('"', "")).collect();
    let in_carts =
        ["dynatrace/", "helm/carts-generated/", "jmeter/", "job/"].map(|path| format!("production:carts/{path}"));
    assert_eq!((left[0].as_str(), &left[1..]), ("main:README.md", &in_carts[..]));

    let imported = world.towpath("import keptn").ok().says("production/carts is SERVICE-primary");
    let imported = imported.says("production/carts sets image").says("carts-primary runs busybox:1.34");
    imported.says("production:carts/jmeter/");
    assert_eq!(world.git("rev-parse main~1 dev staging production"), branches);
    assert_eq!(json!(world.git("diff --name-only main~1").lines().collect::<Vec<_>>()), trial["files"]);
    assert_eq!(world.git("status --porcelain"), "");
    assert!(world.git("cat-file -p carts-0.0.0-imported").ends_with("\nTowpath-Deliver: no"));
    assert_eq!(read(&world, "shipyard.yaml"), SHIPYARD);
    assert_eq!(read(&world, "services/carts/helm/values.yaml"), values[0]);
    assert_eq!(
        read(&world, "stages/production/carts/values.yaml"),
        "debug: null\nimage: c:1\nkeptn:\n  deployment: canary\n"
    );
    assert_eq!(read(&world, "services/carts/slo.yaml"), SLO);
    assert!(read(&world, "stages/dev/carts/slo.yaml").contains("900"));
    assert!(read(&world, "base/prometheus/sli.yaml").starts_with("# General."));
    assert!(read(&world, "services/carts/prometheus/sli.yaml").contains("own"));
    assert!(read(&world, "stages/production/prometheus/sli.yaml").contains("strict"));
    assert!(
        world.path("services/carts/remediation.yaml").exists() && !world.path("stages/dev/carts/values.yaml").exists()
    );
    world.towpath("validate").ok();

    world.write("services/carts/helm/templates/map.yaml", &config_map("carts", "an edit reaches no stage"));
    let expected = ["dev-carts c:2 true direct", "staging-carts c:2 true direct", "production-carts c:1  canary"];
    assert_eq!(carts_in_each_stage(&world, "."), expected.map(|text| json!(format!("{}-{text}", world.project))));
    world.commit();
    assert_refused(&world, "").says("has a .keptn already");
}

#[test]
fn stage_folders_are_read_however_they_were_saved() {
    let world = keptn_repository(SHIPYARD);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    world.git("rm -q shipyard.yaml metadata.yaml");
    write_file(&world, "shipyard.yml", &windows(SHIPYARD));
    write_file(&world, "metadata.yml", &windows("projectName: PROJECT\nisUsingDirectoryStructure: true\n"));
    for (size, stage) in STAGES.into_iter().chain(["retired"]).enumerate() {
        chart(
            &world,
            &format!(".keptn-stages/{stage}/carts"),
            &windows(&format!("size: {size}\n")),
            "{{ .Values.size }}",
        );
        write_file(
            &world,
            &format!(".keptn-stages/{stage}/gate/slo.yml"),
            &windows(&SLO.replace("600", &size.to_string())),
        );
        write_file(
            &world,
            &format!(".keptn-stages/{stage}/prometheus/sli.yml"),
            &windows("indicators:\n  latency: up\n"),
        );
    }
    let staging = ".keptn-stages/staging/carts/helm";
    let production = ".keptn-stages/production/carts/helm";
    write_file(
        &world,
        &format!("{staging}/carts/templates/map.yaml"),
        &windows(&config_map("carts", "{{ .Values.size }}")),
    );
    write_file(&world, &format!("{staging}/carts/Chart.yaml"), "{version: 0.1.0, name: carts, apiVersion: v2}");
    world.run(&format!("tar czf {production}/carts.tgz -C {production} carts --remove-files")).ok();
    chart(&world, ".keptn-stages/dev/tools", "", "tools");
    world.commit();

    world.towpath("import keptn").ok().says("main:.keptn-stages/retired/").says("gate has no chart");
    assert_eq!(world.git("tag"), "carts-0.0.0-imported\ntools-0.0.0-imported");
    world.towpath("validate --strict --project PROJECT").ok();
    assert_eq!(carts_in_each_stage(&world, "."), ["0", "1", "2"]);
    assert!(read(&world, "stages/staging/gate/slo.yaml").contains("<1"));
    assert!(read(&world, "services/tools/metadata.yaml").ends_with("stages:\n- dev\n"));
}

#[test]
fn a_stage_with_other_templates_gets_a_version_of_its_own_until_the_next_release() {
    let old = "old {{ .Values.size }}";
    let new = "new {{ .Values.size }} {{ .Values.added }}{{ .Values.shape.b }}";
    let world = with_carts([
        ("size: 1\nadded: a\nshape: {b: b}\n", new),
        ("size: 1\nshape: flat\n", old),
        ("size: 5\nshape: flat\n", old),
    ]);
    world.git("clone -q . ../clone");
    world.towpath("import keptn ../clone").ok().says("another chart in staging, production").says("templates/map.yaml");
    assert!(!world.path("").exists());
    world.git("-C ../clone push -q --atomic --tags origin main:imported");
    world.git("merge -q imported");
    world.towpath("validate --strict").ok();
    assert_eq!(world.git("tag"), "carts-0.0.0-imported\ncarts-0.0.0-imported-staging");
    assert_eq!(carts_in_each_stage(&world, "."), ["new 1 ab", "old 1", "old 5"]);
    world.pin("production", "carts", "0.0.0-imported");
    assert_eq!(carts_in_each_stage(&world, ".")[2], "new 5 ab");
}

#[test]
fn charts_that_a_plain_split_would_change_still_render_the_same() {
    let own = "sub: {port: 2}\n";
    let template = "{{ index .Values \"keptn\" \"stage\" }}";
    let world = with_carts([(own, template), (own, template), ("", template)]);
    for stage in STAGES {
        on_branch(&world, stage, || {
            let folder = "carts/helm/carts/charts/sub";
            write_file(&world, &format!("{folder}/Chart.yaml"), "apiVersion: v2\nname: sub\nversion: 0.1.0\n");
            write_file(&world, &format!("{folder}/values.yaml"), "port: 1\n");
            write_file(&world, &format!("{folder}/templates/map.yaml"), &config_map("sub", "{{ .Values.port }}"));
            write_file(&world, &format!("{folder}/templates/time.yaml"), &config_map("time", "{{ now | unixEpoch }}"));
        });
    }
    world.towpath("import keptn").ok();
    let rendered = world.rendered_values("--stage production");
    assert_eq!([&rendered["carts"], &rendered["sub"]], ["production", "1"]);
}

#[test]
fn a_url_is_read_and_pushed_to_over_https() {
    let mut world = with_carts([("", "new"), ("", "new"), ("", "old")]);
    let gitea = Gitea::new();
    gitea.push(&world);
    let url = gitea.url().replace("://", &format!("://{}:{}@", gitea.user, gitea.token));
    world.git(&format!("-c http.sslCAInfo={} push -q --all {url}", gitea.authority));
    gitea.authorise(&mut world);
    world.towpath(&format!("import keptn {url}")).ok().omits(&gitea.token).omits("git push");
    world.set("TOWPATH_CACHE_DIR", world.home().join("fresh"));
    assert_eq!(carts_in_each_stage(&world, &url), ["new", "new", "old"]);
}

#[test]
fn a_push_that_stops_halfway_is_finished_by_running_again() {
    let world = with_carts([("", "new"), ("", "new"), ("", "old")]);
    world.git("clone -q --bare . ../remote.git");
    let url = format!("file://{}/remote.git", world.home().display());
    let hook = world.home().join("remote.git/hooks/update");
    let refuse = |name: &str| {
        fs::create_dir_all(hook.parent().unwrap()).unwrap();
        fs::write(&hook, format!("#!/bin/sh\ntest \"$1\" != {name}\n")).unwrap();
        fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    };
    refuse("refs/heads/main");
    world.towpath(&format!("import keptn {url}")).fails().says("refused refs/heads/main");
    refuse("refs/tags/carts-0.0.0-imported");
    world.towpath(&format!("import keptn {url}")).fails().says("another chart").says("run this again to finish");
    refuse("nothing");
    on_branch(&world, "production", || chart(&world, "carts", "", "since"));
    world.git("push -q ../remote.git production");
    world.towpath(&format!("import keptn {url}")).ok().says("Finished the import");
    assert_eq!(world.git("-C ../remote.git rev-list --count main"), "2");
    assert_eq!(carts_in_each_stage(&world, &url), ["new", "new", "old"]);
    world.towpath(&format!("import keptn {url}")).fails().says("has a .keptn already");
}

#[test]
fn what_cannot_be_proved_is_refused_and_nothing_is_written() {
    let world = with_carts([("", "same"); 3]);
    let refused = |path: &str, text: &str| {
        let before = world.git("rev-parse staging");
        on_branch(&world, "staging", || write_file(&world, path, text));
        let refused = assert_refused(&world, "").says(&format!("staging:{path}"));
        world.git(&format!("branch -f staging {before}"));
        refused
    };
    refused("carts/helm/carts/values.yaml", "password: hunter2: [\n").omits("hunter2");
    refused("carts/helm/carts/templates/map.yaml", "{{ .Values.no.such }}").says("staging/carts");
    refused("carts/slo.yaml", "objectives: [{sli: a}]\n").says("total_score");
    refused("carts/prometheus/sli.yaml", "indicators: [a]\n").says("not a map");
    refused("other/helm/other.tgz", "not an archive").says("cannot unpack");

    world.git("tag carts-0.0.0-imported");
    assert_refused(&world, "").says("holds other files");
    world.git("tag -d carts-0.0.0-imported");
    assert_refused(&world, "--rev dev").says("a stage's branch");
    assert_refused(&world, "--rev main~0").says("none to commit to");
    let ahead = world.git("commit-tree -p dev -m deployed dev^{tree}");
    world.git(&format!("update-ref refs/remotes/origin/dev {ahead}"));
    assert_refused(&world, "").says("lacks commits that origin/dev has");
    world.git("update-ref -d refs/remotes/origin/dev");
    world.git("branch -m production gone");
    assert_refused(&world, "").says("stage production").says("fetch the stage's branch");
    world.git("branch -m gone production");
    world.towpath("import keptn --dry-run --project other").ok().says("adopts nothing");
    world.git("rm -q metadata.yaml");
    world.commit();
    assert_refused(&world, "").says("--project");
}

#[test]
fn a_difference_is_named_without_its_values() {
    // Helm 4 drops a `null` from a chart's own values, and keeps one that is laid over them.
    let template = "{{ toJson .Values.db }}";
    let usual = ("db: {password: hunter2}\n", template);
    let odd = ("db: {password: hunter2, user: null}\n", template);
    let world = with_carts([usual, odd, usual]);
    assert_refused(&world, "").says("would not render the same").says("/data/value").omits("hunter2");
}

#[test]
fn a_sequence_with_several_triggers_goes_on_starting_for_each() {
    let shipyard = "apiVersion: spec.keptn.sh/0.2.3
spec:
  stages:
    - {name: eu, sequences: [{name: delivery}]}
    - {name: us, sequences: [{name: delivery}]}
    - name: production
      sequences:
        - name: delivery # Either region will do.
          triggeredOn: [{event: eu.delivery.finished}, {event: us.delivery.finished}]
";
    let world = keptn_repository(shipyard);
    for stage in ["eu", "us", "production"] {
        on_branch(&world, stage, || chart(&world, "carts", "size: 1\n", "{{ .Values.size }}"));
    }
    world.towpath("import keptn").ok();
    assert_eq!(read(&world, "shipyard.yaml"), format!("{shipyard}          waitFor: any\n"));
}

#[test]
fn an_old_shipyard_gets_the_sequences_that_keptn_ran() {
    let world = keptn_repository(
        "stages:\n- {name: dev, deployment_strategy: direct, test_strategy: functional, approval_strategy: {pass: manual}}\n\
         - {name: live, deployment_strategy: blue_green_service, remediation_strategy: automated, approval_strategy: {warning: manual}}\n",
    );
    for stage in ["dev", "live"] {
        on_branch(&world, stage, || chart(&world, "carts", "", "1"));
    }
    world
        .towpath("import keptn")
        .ok()
        .says("live/carts is SERVICE-primary")
        .says("nothing can run the task `test` in dev");
    world.write("project.yaml", &(read(&world, "project.yaml") + "executors: [test, get-action, action]\n"));
    world.towpath("validate --strict").ok();
    let shipyard = read(&world, "shipyard.yaml");
    let names: Vec<&str> = shipyard.lines().filter_map(|line| line.trim().strip_prefix("- name: ")).collect();
    assert_eq!(
        names.join(" "),
        "dev delivery deployment test evaluation release live delivery approval deployment release \
         rollback rollback remediation get-action action evaluation"
    );
    for line in ["event: dev.delivery.finished", "pass: automatic", "warning: manual", "evaluation.result: fail"] {
        assert!(shipyard.contains(line), "{shipyard}");
    }
}

#[test]
fn every_old_shipyard_of_the_corpus_converts_with_a_real_chart() {
    let Some((shipyards, charts)) = corpus("shipyards/0.1").zip(corpus("manifests/keptn-examples")) else { return };
    for file in fs::read_dir(shipyards).unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        let world = keptn_repository(&text);
        for stage in text.lines().filter_map(|line| line.trim().strip_prefix("- name:")) {
            on_branch(&world, stage.trim().trim_matches('"'), || {
                world.copy_in(&charts.join("onboarding-carts/carts"), "../carts/helm/carts");
                world.remove("");
            });
        }
        world.towpath("import keptn").ok().says("the same 2 objects");
        world.write("project.yaml", &(read(&world, "project.yaml") + "executors: [test, get-action, action]\n"));
        world.towpath("validate --strict").ok();
    }
}
