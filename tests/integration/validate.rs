//! Tests that `validate` reports every problem at once, and tests the limits on input.

use std::os::unix::fs::symlink;

use crate::support::*;

#[test]
fn all_errors_are_reported_at_once_with_file_line_source_and_hint() {
    let world = World::with_no_cluster();
    for name in ["carts", "keys", "one", "two", "twin", "version", "needy"] {
        world.service(name, &[config_map(name, "1")]);
    }
    world.write("project.yaml", "helth: []");
    world.pin("dev", "cart", "HEAD");
    world.pin("dev", "version", "1.10");
    world.write("services/keys/metadata.yaml", "# settings\ndependsOn: []\nnamspace: a\ncolour: b");
    world.write("services/one/metadata.yaml", "dependsOn:\n  - two");
    world.write("services/two/metadata.yaml", "dependsOn: [one]");
    world.write("services/needy/metadata.yaml", "dependsOn: [crats]");
    world.service("twin", &[config_map("twin", "1"), config_map("carts", "1")]);
    world.service("duplicate", &[config_map("duplicate", "1").replacen("data:", "data:\n  value: first", 1)]);
    world.service("marks", &[annotated(config_map("marks", "1"), "towpath.dev/prune: nevr")]);
    world.manifests("in-no-stage", &["name: only".to_owned()]);

    let report = world.towpath("validate -o json").fails().json();
    let expected = [
        ("project.yaml", 1, "helth: []", "unknown key", "did you mean `health`?"),
        ("stages/dev/cart/metadata.yaml", 1, "version: HEAD", "unknown service `cart`", "did you mean `carts`?"),
        (
            "stages/dev/version/metadata.yaml",
            1,
            "version: 1.10",
            "unknown version `1.10`",
            "towpath publish version 1.10",
        ),
        ("services/keys/metadata.yaml", 3, "namspace: a", "unknown key", "did you mean `namespace`?"),
        ("services/keys/metadata.yaml", 4, "colour: b", "unknown key", "the keys here are"),
        ("services/one/metadata.yaml", 2, "  - two", "one -> two -> one", "dependsOn"),
        ("services/needy/metadata.yaml", 1, "dependsOn: [crats]", "unknown service `crats`", "did you mean `carts`?"),
        ("services/twin/manifests/objects.yaml", 8, "apiVersion: v1", "both dev/carts", "keep it in one"),
        ("services/duplicate/manifests/objects.yaml", 5, "  value: '1'", "duplicate key `value`", "remove one"),
        (
            "services/marks/manifests/objects.yaml",
            7,
            "  annotations: {towpath.dev/prune: nevr}",
            "`nevr`",
            "`never` or `allow`",
        ),
        ("services/in-no-stage/manifests/objects.yaml", 1, "name: only", "no `apiVersion`", "add it"),
    ];
    for (file, line, source, message, hint) in expected {
        let is_it =
            |problem: &&serde_json::Value| problem["file"] == format!(".keptn/{file}") && problem["line"] == line;
        let problem = report["problems"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_it)
            .unwrap_or_else(|| panic!("nothing for {file}:{line} in {report:#}"));
        let has = |field: &str, words: &str| problem[field].as_str().unwrap().contains(words);
        assert!(
            problem["severity"] == "error"
                && problem["source"] == source
                && has("message", message)
                && has("hint", hint),
            "{problem:#}"
        );
    }
    world.towpath("validate").fails().says("error: unknown key `namspace`\n  --> .keptn/services/keys/metadata.yaml:3\n    3 | namspace: a\n  hint: did you mean");
}

#[test]
fn warnings_fail_only_with_strict() {
    let world = World::with_no_cluster();
    world.towpath("validate").ok().says("the project has no services");
    world.service("web", &[config_map("web", "1")]);
    world.write("stages/dev/web/slo.yaml", "objectives: [{sli: throughput}]\ntotal_score: {pass: 90}");
    world.towpath("validate --strict").ok().omits("warning");

    let shipyard = std::fs::read_to_string(world.path("shipyard.yaml")).unwrap();
    world.write("shipyard.yaml", &format!("{shipyard}      description: x\n      sequences: [{{name: delivery, triggeredOn: [{{event: dev.delivry.finished}}]}}]"));
    world.pin("prod", "web", "HEAD");
    world.write("stages/dev/web/values.yaml", "a: 1");
    world.write("stages/dev/web/patch/a.yaml", "a: 1");
    world.write("services/web/stages/dve/values.yaml", "a: 1");
    world.write("stages/dev/web/patches/a.yam", "a: 1");
    world.write("stages/dev/patches/idle.yaml", &deployment("absent", 1));
    world.write("stages/dev/truncated/metadata.yaml", "");
    let warned =
        world.towpath("validate").ok().says("unknown key `description`").says("did you mean `dev.delivery.finished`?");
    let warned = warned
        .says("the shipyard has no stage `prod`")
        .says("definitions or script targets take values")
        .says("did you mean `patches`?");
    warned
        .says("the shipyard has no stage `dve`")
        .says("end its name in .yaml")
        .says("matches no object")
        .says("this file is empty")
        .says("9 warnings");
    world.towpath("validate --strict").fails();
}

#[test]
fn an_ambiguous_or_misnamed_file_is_an_error_and_never_an_absence() {
    let world = World::with_no_cluster();
    world.service("web", &[config_map("web", "1")]);
    world.write("stages/dev/web/metadata.yml", "version: 2");
    world.towpath("validate").fails().says("both metadata.yaml and metadata.yml");
    for name in ["Metadata.yaml", "metadata.yaml.txt", "metdata.yml"] {
        world.remove("stages/dev/web");
        world.write(&format!("stages/dev/web/{name}"), "version: HEAD");
        world.towpath("validate").fails().says("rename it to metadata.yaml");
    }
    world.write("stages/dev/web/metadata.yaml", "version:HEAD");
    world.towpath("validate").fails().says("a space after the colon");
    world.write("stages/dev/stage.yaml", "cluster:\n");
    world.towpath("validate").fails().says("`cluster` names no Secret");
    world.write("stages/dev/stage.yaml", "quota: {memroy: 1Gi}");
    world.towpath("validate").fails().says("did you mean `memory`?");
    std::fs::rename(world.path("stages"), world.path("stage")).unwrap();
    world.towpath("render").fails().says("rename it to stages");
}

#[test]
fn nothing_reads_outside_the_repository() {
    let world = World::with_no_cluster();
    let outside = world.home().join("outside");
    world.write("../../outside/kustomization.yaml", "resources: [private.yaml]");
    world.write("../../outside/private.yaml", &config_map("private", "leaked"));
    world.write("../../outside/Chart.yaml", "apiVersion: v2\nname: outside\nversion: 1.0.0");
    let relative = "../../../../../outside";

    for (name, target) in
        [("absolute-link", outside.join("private.yaml")), ("relative-link", format!("{relative}/private.yaml").into())]
    {
        world.service(name, &[config_map(name, "1")]);
        symlink(target, world.path(&format!("services/{name}/manifests/link.yaml"))).unwrap();
    }
    world.chart("chart-link", "", &[config_map("chart-link", "{{ .Files.Get \"link\" | b64enc }}")]);
    symlink(outside.join("private.yaml"), world.path("services/chart-link/helm/link")).unwrap();
    world.chart("dependency", "", &[]);
    world.write("services/dependency/helm/Chart.yaml", &format!("apiVersion: v2\nname: a\nversion: 1.0.0\ndependencies: [{{name: outside, version: 1.0.0, repository: 'file://{relative}'}}]"));
    world.chart("schema", "", &[config_map("schema", "1")]);
    world.write(
        "services/schema/helm/values.schema.json",
        &format!(r#"{{"$ref": "file://{}/private.yaml"}}"#, outside.display()),
    );
    world.write("services/path/metadata.yaml", "source: {path: ../outside}");
    world.pin("dev", "path", "HEAD");
    for (name, base) in [("absolute-base", outside.display().to_string()), ("relative-base", relative.to_owned())] {
        world.write(&format!("services/{name}/kustomize/kustomization.yaml"), &format!("resources: ['{base}']"));
        world.pin("dev", name, "HEAD");
    }
    world.write("../shared.yaml", &config_map("inside", "followed"));
    world.service("inside", &[]);
    symlink("../../../../shared.yaml", world.path("services/inside/manifests/link.yaml")).unwrap();

    world.commit();
    for arguments in ["render", "render --rev main"] {
        let rendered = world.towpath(arguments).fails().omits("leaked").says("followed");
        assert_eq!(
            rendered
                .stderr
                .lines()
                .filter(|line| line.starts_with("error") && line.contains("outside the repository"))
                .count(),
            8,
            "{}",
            rendered.stderr
        );
    }
}

#[test]
fn input_past_a_limit_is_refused_and_costs_only_its_service() {
    let world = World::with_no_cluster();
    world.service("fine", &[config_map("fine", "1")]);
    world.service("large", &[]);
    std::fs::File::create(world.path("services/large/manifests/large.yaml")).unwrap().set_len(17 << 20).unwrap();
    world.service("deep", &["[".repeat(5_000)]);
    let levels = (1..10).map(|n| format!("l{n}: &l{n} [{}]\n", vec![format!("*l{}", n - 1); 9].join(",")));
    world.service("aliases", &[format!("l0: &l0 x\n{}", levels.collect::<String>())]);
    world.service("loop", &[]);
    symlink("link.yaml", world.path("services/loop/manifests/link.yaml")).unwrap();
    world
        .towpath("render")
        .fails()
        .says("name: fine")
        .says("limit of 16 MiB")
        .says("limit of 100 levels")
        .says("aliases expand")
        .says("links lead in a circle");

    for number in 0..17 {
        std::fs::File::create(world.path(&format!("{number}.bin"))).unwrap().set_len(16 << 20).unwrap();
    }
    world.towpath("render").fails().says("limit of 256 MiB");
}

#[test]
fn a_candidate_that_nothing_releases_is_a_warning() {
    let world = World::with_no_cluster();
    let deployment = "dev: deployment {deploymentstrategy: blue_green_service}";
    world.pipeline(&[deployment]);
    world.towpath("validate").ok().says("no task of this stage releases the candidate");
    world.pipeline(&[&format!("{deployment}, release")]);
    world.towpath("validate").ok().omits("candidate");
}
