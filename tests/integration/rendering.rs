//! Tests rendering: layers, pinned versions, and the three sources (manifests, Helm and Kustomize).

use std::path::Path;

use serde_json::json;

use crate::support::*;

#[test]
fn values_merge_through_the_layers_as_helms_do() {
    let world = World::with_no_cluster();
    world.chart(
        "web",
        "v: {chart: 1, last: chart, gone: 1, list: [a, b]}",
        &[config_map("web", "{{ toJson .Values.v }}")],
    );
    for (layer, name) in [
        ("base", "base"),
        ("services/web", "service"),
        ("services/web/stages/dev", "own"),
        ("stages/dev", "stage"),
        ("stages/dev/web", "staged"),
    ] {
        world.write(
            &format!("{layer}/values.yaml"),
            &format!("v: {{{name}: 1, last: {name}, gone: null, list: [{name}]}}"),
        );
        let values: serde_json::Value =
            serde_json::from_str(world.rendered_values("")["web"].as_str().unwrap()).unwrap();
        assert_eq!(
            (&values["last"], &values["list"], &values["chart"], &values["base"], values.get("gone")),
            (&json!(name), &json!([name]), &json!(1), &json!(1), None)
        );
    }
}

#[test]
fn a_pinned_service_comes_from_its_tag_and_the_rest_from_the_head() {
    let world = World::with_no_cluster();
    world.chart("web", "", &[config_map("web", "tagged {{ .Values.own }} {{ .Values.stage }}")]);
    world.write("services/web/stages/dev/values.yaml", "own: tagged");
    world.write("services/far/metadata.yaml", "source: {path: deploy/far}");
    world.write("../deploy/far/a.yml", &config_map("far", "tagged"));
    world.release("web-1.10");
    world.git("tag far-1");
    world.chart("web", "", &[config_map("web", "head")]);
    world.write("services/web/stages/dev/values.yaml", "own: head");
    world.write("../deploy/far/a.yml", &config_map("far", "head"));
    world.write("stages/dev/web/values.yaml", "stage: head");
    let moved = world.release("web-1.1");
    world.pin("dev", "web", "1.10");
    world.pin("dev", "far", "1");
    assert_eq!(world.rendered_values(""), json!({"web": "tagged tagged head", "far": "tagged"}));

    for (resolved, value) in [("1.10", "head"), ("1.9", "tagged tagged head")] {
        world.write("stages/dev/web/metadata.yaml", &format!("version: 1.10\nresolved: {resolved}@{moved}"));
        assert_eq!(world.rendered_values("")["web"], value);
    }
    world.write("stages/dev/web/metadata.yaml", "previous: 1.10");
    assert_eq!(world.rendered_values(""), json!({"far": "tagged"}));
}

#[test]
fn a_tag_belongs_to_the_longest_service_name_that_fits() {
    let world = World::with_no_cluster();
    world.manifests("carts", &[config_map("carts", "1")]);
    world.manifests("carts-db", &[config_map("carts-db", "1")]);
    world.release("carts-db-1.0");
    world.git("tag carts-rc-1");
    world.pin("dev", "carts-db", "1.0");
    world.pin("dev", "carts", "db-1.0");
    world.towpath("render").fails().says("is a version of carts-db, not of carts");
    world.pin("dev", "carts", "2");
    world.towpath("render").fails().says("name a known version: rc-1\n");
}

#[test]
fn a_stages_manifests_replace_and_add_and_its_patches_apply_in_layer_order() {
    let world = World::with_no_cluster();
    world.service(
        "web",
        &[config_map("replaced", "source"), config_map("patched", "source"), config_map("untouched", "yes")],
    );
    world.write(
        "stages/dev/web/manifests/deep/a.yaml",
        &[in_namespace(config_map("replaced", "stage"), "PROJECT-dev"), config_map("added", "stage")].join("---\n"),
    );
    world.write(
        "stages/dev/manifests/own.json",
        r#"{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "stages-own"}, "data": {"value": "json"}}"#,
    );
    world.write("base/patches/others.yaml", &deployment("not-in-this-service", 2));
    world.write("services/web/patches/z.yaml", &config_map("patched", "weak"));
    world.write("stages/dev/web/patches/a.yaml", &config_map("patched", "strong"));
    world.write(
        "stages/dev/web/patches/b.yaml",
        "target: {kind: ConfigMap, name: added}\npatch: [{op: replace, path: /data/value, value: by-pointer}]",
    );
    let expected = json!({"replaced": "stage", "patched": "strong", "untouched": "yes", "added": "by-pointer", "stages-own": "json"});
    assert_eq!(world.rendered_values(""), expected);

    world.write("stages/dev/web/patches/c.yaml", "target: {name: added}\npatch: [{op: remove, path: /absent/key}]");
    world.towpath("render").fails().says("patches/c.yaml:1").says("/absent/key");
    world.write(
        "stages/dev/web/patches/c.yaml",
        "target: {labelSelector: app=absent}\npatch: [{op: remove, path: /data}]",
    );
    world.towpath("render").fails().says("nothing that this patch targets");
    world.write(
        "stages/dev/web/patches/c.yaml",
        "target: {name: 'untouch.*'}\npatch: [{op: replace, path: /data/value, value: touched}]",
    );
    assert_eq!(world.rendered_values("")["untouched"], "touched");
    world.write("stages/dev/web/patches/c.yaml", &config_map("pached", "x"));
    world.towpath("render").fails().says("did you mean `patched`?");
}

#[test]
fn the_strongest_kustomization_is_built_and_may_not_skip_a_weaker_one() {
    let world = World::with_no_cluster();
    world.write(
        "../common/kustomization.yaml",
        "configMapGenerator: [{name: web, envs: [settings.env], options: {disableNameSuffixHash: true}}]",
    );
    world.write("../common/settings.env", "value=common\r\n");
    world.write("services/web/kustomize/kustomization.yml", "resources: [../../../../common]");
    world.write("services/web/stages/dev/kustomization.yaml", "resources: [../../kustomize]\nnameSuffix: -own");
    world.write(
        "stages/dev/web/kustomization.yaml",
        "resources: [../../../services/web/kustomize]\nnameSuffix: -staged",
    );
    world.pin("dev", "web", "HEAD");
    world.towpath("render").fails().says("skips the weaker one").says("list `../../../services/web/stages/dev`");
    world.write(
        "stages/dev/web/kustomization.yaml",
        "resources: [../../../services/web/stages/dev]\nnameSuffix: -staged",
    );
    assert_eq!(world.rendered_values(""), json!({"web-own-staged": "common"}));
}

#[test]
fn a_chart_sees_the_clusters_real_version_and_apis() {
    let world = World::new();
    let facts = r#"{{ .Capabilities.KubeVersion.Version }} {{ .Capabilities.APIVersions.Has "PROJECT.example.com/v1/Widget" }} {{ .Capabilities.APIVersions.Has "policy/v1beta1" }}"#;
    world.chart("web", "", &[config_map("web", facts)]);
    world.sync();
    let version = world.kubectl("version -o json").json()["serverVersion"]["gitVersion"].as_str().unwrap().to_owned();
    assert_eq!(world.value("web"), format!("{version} false false"));
    world.service("base", &[definition("Widget", "Namespaced")]);
    world.sync();
    assert_eq!(world.value("web"), format!("{version} true false"));
}

#[test]
fn remote_charts_and_dependencies_come_over_https_and_oci_with_credentials_and_are_cached() {
    let mut world = World::with_no_cluster();
    let gitea = Gitea::new();
    let Gitea { host, user, token, authority } = &gitea;
    world.write("../chart/Chart.yaml", "apiVersion: v2\nname: PROJECT\nversion: 1.2.3\n");
    world.write(
        "../chart/templates/a.yaml",
        &config_map(
            "'{{ .Release.Name }}-{{ .Values.name }}'",
            "{{ if .Chart.IsRoot }}{{ .Values.keptn.stage }}{{ end }}",
        ),
    );
    world.write("../chart/values.yaml", "name: default");
    world.run("helm package chart").ok();
    gitea.curl(&world, "-X POST --upload-file PROJECT-1.2.3.tgz", &format!("/api/packages/{user}/helm/api/charts"));
    let https = format!("https://{host}/api/packages/{user}/helm");
    let oci = format!("oci://{host}/{user}");
    for (service, repository) in [("https", &https), ("oci", &oci)] {
        world.write(
            &format!("services/{service}/metadata.yaml"),
            &format!("helm: {{repository: '{repository}', chart: PROJECT, version: 1.2.3}}"),
        );
        world.pin("dev", service, "HEAD");
    }
    world.chart("umbrella", "a: {name: a}\nb: {name: b}\nc: {name: c}", &[]);
    let dependencies = format!(
        "[{{name: PROJECT, alias: a, version: ^1.0.0, repository: '{https}'}}, {{name: PROJECT, alias: b, version: 1.2.3, repository: '{oci}'}}, {{name: local, alias: c, version: 1.2.3, repository: 'file://../../../../local'}}]"
    );
    world.write(
        "services/umbrella/helm/Chart.yaml",
        &format!("apiVersion: v2\nname: umbrella\nversion: 1.0.0\ndependencies: {dependencies}"),
    );
    world.copy_in(&world.path("../chart"), "../local");
    world.write("../local/Chart.yaml", "apiVersion: v2\nname: local\nversion: 1.2.3\n");

    world.set("SSL_CERT_FILE", authority);
    world.towpath("render").fails().says("helm registry login").says("helm repo add");
    world.run_with(&format!("helm registry login {host} -u {user} --password-stdin"), token).ok();
    world.run_with(&format!("helm repo add private {https} --username {user} --password-stdin"), token).ok();
    world.run(&format!("helm push PROJECT-1.2.3.tgz {oci}")).ok();
    let expected =
        json!({"https-default": "dev", "oci-default": "dev", "umbrella-a": "", "umbrella-b": "", "umbrella-c": ""});
    assert_eq!(world.rendered_values(""), expected);
    world.towpath("validate").ok().says("commit Chart.lock");

    std::fs::remove_dir_all(world.home().join(".config")).unwrap();
    assert_eq!(world.rendered_values(""), expected);
}

#[test]
fn a_missing_program_is_named_with_how_to_get_it() {
    let mut world = World::with_no_cluster();
    world.chart("chart", "", &[config_map("chart", "1")]);
    world.write("services/overlay/kustomize/kustomization.yaml", "resources: []");
    world.pin("dev", "overlay", "HEAD");
    world.service("plain", &[config_map("plain", "1")]);
    world.set("PATH", "/nonexistent");
    world
        .towpath("render")
        .fails()
        .says("`helm` is not on the PATH")
        .says("helm.sh")
        .says("`kustomize` is not on the PATH")
        .says("name: plain");
}

#[test]
fn compare_shows_the_versions_and_objects_that_differ() {
    let world = World::with_no_cluster();
    world.stages(&["dev", "production"]);
    world.service("same", &[config_map("same", "1")]);
    world.service("web", &[config_map("web", "old")]);
    world.release("web-1");
    world.service("web", &[config_map("web", "new")]);
    world.pin("production", "web", "1");
    world.pin("production", "same", "HEAD");
    let compared = world
        .towpath("compare dev production")
        .ok()
        .says("HEAD in dev, 1 in production")
        .says("-  value: new")
        .says("+  value: old");
    compared.omits("same").says("differ in 1 version and 1 object.");
    assert_eq!(world.towpath("compare dev production -o json").json()["services"][0]["to"], "1");
    world.towpath("compare dev prodution").fails().says("did you mean `production`?");
}

#[test]
fn the_example_renders_the_same_however_its_files_are_saved() {
    let world = World::with_no_cluster();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("example-repo/.keptn");
    world.copy_in(&example, "");
    world.towpath("validate --strict").ok();
    // A service's scripts get its files byte for byte.
    world.remove_service("banner");
    let files = world.run("find .keptn -type f").ok().stdout;
    let render = || {
        world.write("stages/dev/orders-db/values.yaml", "db: {password: not-generated}");
        world.towpath("render").ok().stdout
    };
    let clean = render();

    type Save = fn(&str, String) -> (String, Vec<u8>);
    fn is_plain_yaml(path: &str) -> bool {
        path.ends_with(".yaml") && !path.contains("/templates/")
    }
    let ways: [(&str, Save); 6] = [
        ("CRLF", |path, text| (path.into(), text.replace('\n', "\r\n").into())),
        ("BOM and CRLF", |path, text| (path.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into())),
        ("UTF-16", |path, text| {
            (path.into(), format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect())
        }),
        ("empty documents", |path, text| {
            (path.into(), if is_plain_yaml(path) { format!("---\n# saved\n---\n{text}---\n") } else { text }.into())
        }),
        ("odd spacing", |path, text| {
            (
                path.into(),
                if is_plain_yaml(path) { text.replace('\n', "  \n\n").trim_end().into() } else { text }.into(),
            )
        }),
        // A file that another file refers to must keep its name.
        (".yml", |path, text| {
            let is_named =
                path.contains("/templates/") || (path.contains("/kustomize/") && !path.contains("kustomization"));
            (if is_named { path.into() } else { path.replace(".yaml", ".yml") }, text.into())
        }),
    ];
    for (name, save) in ways {
        world.remove("");
        for path in files.lines().map(|path| path.trim_start_matches(".keptn/")) {
            let (path, bytes) = save(path, std::fs::read_to_string(example.join(path)).unwrap());
            world.write(&path, "");
            std::fs::write(world.path(&path), bytes).unwrap();
        }
        assert_eq!(render(), clean, "{name}");
    }
}
