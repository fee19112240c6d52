//! Tests that rendering a chart again, with no new commit, changes nothing.

use serde_json::Value;

use crate::support::*;

fn unless_it_exists(kind: &str, name: &str, object: String) -> String {
    format!("{{{{ if not (lookup \"v1\" \"{kind}\" .Release.Namespace \"{name}\") }}}}\n{object}{{{{ end }}}}\n")
}

fn if_served(api: &str, object: String) -> String {
    format!("{{{{ if .Capabilities.APIVersions.Has \"{api}\" }}}}\n{object}{{{{ end }}}}\n")
}

fn with_pod_annotation(name: &str, template: &str) -> String {
    let labels = format!("metadata: {{labels: {{app: {name}}}");
    deployment(name, 0).replace(&labels, &format!("{labels}, annotations: {{stamp: '{template}'}}"))
}

fn stamp_annotation(world: &World, name: &str) -> Value {
    world.get(&format!("deployment/{name}"))["spec"]["template"]["metadata"]["annotations"]["stamp"].clone()
}

fn install_crd(world: &World, definition: String) {
    world.kubectl_with("create", std::slice::from_ref(&definition));
    world.kubectl_with("wait --for condition=Established", &[definition]);
}

#[test]
fn neither_a_new_api_nor_a_repair_deletes_or_regenerates_anything() {
    let world = World::new();
    let found = r#"{{ $found := lookup "v1" "Secret" .Release.Namespace "found" }}
{{ $password := randAlphaNum 20 | b64enc }}{{ if $found }}{{ $password = $found.data.password }}{{ end }}
"#;
    let objects = [
        format!("{found}{}", object("v1", "Secret", "found", "data: {password: '{{ $password }}'}")),
        unless_it_exists("Secret", "once", secret("once", "password: '{{ randAlphaNum 20 }}'")),
        with_pod_annotation("checksum", "{{ print $password (empty $found) | sha256sum }}"),
        with_pod_annotation("seconds", "{{ now | unixEpoch }}"),
        config_map("dated", "{{ .Values.value }} on {{ now | date \"2006-01-02\" }}"),
        config_map("'job-{{ now | unixEpoch }}'", "1"),
        if_served("PROJECT.example.com/v1/Widget", config_map("widgets", "1")),
    ];
    world.chart("web", "value: 1", &objects);
    world.sync();
    let state = || {
        [
            world.get("secret/once")["data"].clone(),
            stamp_annotation(&world, "checksum"),
            stamp_annotation(&world, "seconds"),
        ]
    };
    let before = state();
    assert!(!before.iter().any(Value::is_null));

    install_crd(
        &world,
        definition("Widget", "Namespaced").replace("PROJECT.example.com", "unrelated.PROJECT.example.org"),
    );
    world.assert_nothing_to_do();
    world.sync().says("no changes");
    install_crd(&world, definition("Widget", "Namespaced"));
    world.sync().says(": 1 created.");
    assert!(world.has("configmap/widgets"));
    world.kubectl("scale deployment/checksum deployment/seconds --replicas 1").ok();
    world.sync().says(": 2 updated.");
    assert_eq!(state(), before);

    // A change in Git renews values that depend on the clock, as a Helm upgrade does, and still keeps the Secret.
    world.write("stages/dev/web/values.yaml", "value: 2");
    world.sync();
    assert!(world.value("dated").as_str().unwrap().starts_with("2 on "));
    assert!(state()[0] == before[0] && state()[2] != before[2]);

    // An object that leaves the chart is pruned as usual.
    world.chart("web", "value: 2", &objects[..1]);
    world.sync();
    assert!(!world.has("secret/once"));
}

#[test]
fn what_a_chart_made_once_survives_a_rename_and_a_chart_that_needs_the_cluster() {
    let world = World::new();
    let once = unless_it_exists("Secret", "once", secret("once", "password: '{{ randAlphaNum 20 }}'"));
    let seed = unless_it_exists("ConfigMap", "seed", config_map("seed", "1"));
    let mut objects = vec![config_map("web", "1"), once, seed];
    world.chart("db", "", &objects);
    world.sync();
    world.kubectl(r#"patch configmap seed -p {"data":{"value":"grown"}}"#).ok();
    let state = || (world.uid("secret/once"), world.get("secret/once")["data"].clone(), world.value("seed"));
    let before = state();

    world.remove_service("db");
    world.chart("renamed", "", &objects);
    world.sync().says("3 moved.");
    assert_eq!(state(), before);

    objects.push(config_map("cluster", r#"{{ index (lookup "v1" "Namespace" "" "kube-system").metadata "uid" }}"#));
    world.chart("renamed", "", &objects);
    world.towpath("plan").ok().says("/seed stays");
    world.sync();
    assert_eq!(state(), before);
}

#[test]
fn an_api_that_a_chart_never_asks_about_does_not_render_it_again() {
    let world = World::new();
    let reads = config_map("seen", "{{ empty (lookup \"v1\" \"ConfigMap\" .Release.Namespace \"later\") }}");
    world.chart("web", "", &[if_served("apps/v1", config_map("web", "1")), reads]);
    world.sync();
    world.kubectl_with("create", &[config_map("later", "1")]);
    install_crd(&world, definition("Widget", "Namespaced"));
    world.sync().says("no changes");
    assert_eq!(world.value("seen"), "true");
}

#[test]
fn an_unavailable_api_is_not_taken_for_an_absent_one() {
    let second = Second::take();
    let world = second.world();
    install_crd(&world, definition("Widget", "Namespaced"));
    let value = config_map("web", "{{ .Values.value }}");
    world.chart("web", "value: 1", &[value, if_served("PROJECT.example.com/v1", config_map("dependent", "1"))]);
    world.chart("other", "value: 1", &[if_served("apps/v1", config_map("other", "{{ .Values.value }}"))]);
    world.sync();

    world.kubectl("delete crd widgets.PROJECT.example.com").ok();
    eventually("its APIService is gone", || world.get("apiservice/v1.PROJECT.example.com").is_null());
    let spec = "spec: {group: PROJECT.example.com, version: v1, service: {namespace: default, name: absent}, insecureSkipTLSVerify: true, groupPriorityMinimum: 1, versionPriority: 1}";
    let absent_server = [object("apiregistration.k8s.io/v1", "APIService", "v1.PROJECT.example.com", spec)];
    world.kubectl_with("create", &absent_server);
    // Other tests share this cluster, so the APIService has to go even if an assertion fails.
    let during_the_outage = std::panic::catch_unwind(|| {
        eventually("discovery knows of it", || world.towpath("plan").stdout.contains("is unavailable"));
        world.kubectl("delete configmap web").ok();
        world.sync();
        world.status().says("which the chart asks about, is unavailable");
        assert!(world.has("configmap/dependent") && world.has("configmap/web"));

        world.write("stages/dev/values.yaml", "value: 2");
        world.towpath("plan").fails().says("registered but unavailable");
        world.towpath("sync").fails().says("registered but unavailable");
        assert_eq!([world.value("web"), world.value("other"), world.value("dependent")], ["1", "2", "1"]);

        // Renaming a service does not count as a first install.
        std::fs::rename(world.path("services/web"), world.path("services/renamed")).unwrap();
        std::fs::rename(world.path("stages/dev/web"), world.path("stages/dev/renamed")).unwrap();
        world.towpath("sync").fails().says("registered but unavailable");
        assert!(world.has("configmap/dependent"));
    });
    world.kubectl_with("delete", &absent_server);
    during_the_outage.unwrap();

    eventually("discovery has dropped it", || world.towpath("plan").code == Some(0));
    world.sync();
    assert!(world.value("web") == "2" && !world.has("configmap/dependent"));
}
