//! Tests that no secret value appears in any output.

use base64::Engine;
use sha2::{Digest, Sha256};

use crate::support::*;

const MARKER: &str = "Zq7Marker";

#[test]
fn a_planted_marker_appears_in_no_output() {
    let mut world = World::new();
    let mut seen = String::new();
    world.set("TOWPATH_LOG", "towpath=trace");
    world.stages(&["dev", "other"]);
    let marked = |suffix: &str| format!("{MARKER}{suffix}");
    let mut look = |world: &World| {
        for command in
            ["validate", "compare dev other", "plan", "plan -o json", "sync -o json", "status --project PROJECT"]
        {
            seen += &world.towpath(command).all();
        }
        seen += &world
            .kubectl("get stagedservices,configmaps -n towpath-system -l towpath.dev/project=PROJECT -o yaml")
            .ok()
            .all();
    };

    // The Secret is adopted with a last-applied annotation, then changed, then rendered by a chart that also puts the
    // value in a Pod's arguments.
    world.kubectl_with("create", &[namespace("PROJECT-dev")]);
    world
        .kubectl_with("apply", &[secret("plain", &format!("password: {}, stale: {}", marked("Old"), marked("Stale")))]);
    world.service("plain", &[secret("plain", &format!("password: {}", marked("New")))]);
    let templates = [
        secret("chart", "password: '{{ .Values.password }}'"),
        workload("Deployment", "chart", "replicas: 0", "args: ['--url=db://{{ .Values.password }}']"),
    ];
    world.chart("chart", &format!("password: {}", marked("Default")), &templates);
    world.pin("other", "chart", "HEAD");
    world.towpath("plan").ok().says(r#"+  password: "*** (new)""#).says(r#"-  stale: "***""#);
    look(&world);
    world.write("stages/dev/chart/values.yaml", &format!("password: {}", marked("Staged")));
    look(&world);

    // The API server, an admission policy, Helm, Kustomize and the YAML parser each quote what they refuse.
    world.kubectl_with(
        "create",
        &admission_policy("CREATE", "object.metadata.name != 'quoted'", "'refused ' + object.data.password"),
    );
    eventually("the policy is in force", || {
        world.kubectl("create secret generic quoted --from-literal password=x --dry-run=server").code != Some(0)
    });
    world.service("quoted", &[secret("quoted", &format!("password: {}", marked("Quoted")))]);
    world.service(
        "unencoded",
        &[object("v1", "Secret", "unencoded", &format!("data: {{password: {}!}}", marked("Raw")))],
    );
    world.service("mistyped", &[secret("mistyped", &format!("password: {{nested: {}}}", marked("Nested")))]);
    world.service("unparsable", &[format!("kind: Secret\nstringData:\n  password: {}: x\n", marked("Syntax"))]);
    world.service(
        "unspaced",
        &[object("v1", "Secret", "unspaced", &format!("stringData:\n  password:{}", marked("Unspaced")))],
    );
    world.service("braced", &[secret("braced", &format!("password: {{{}}}", marked("Braced")))]);
    world.chart(
        "aliased",
        &format!("password: '*{}'", marked("Aliased")),
        &[secret("aliased", "password: {{ .Values.password }} ")],
    );
    world.chart("failing", "", &["{{ fail .Values.token }}".to_owned()]);
    world.write("stages/dev/failing/values.yaml", &format!("token: {}", marked("Failing")));
    world.write(
        "services/generated/kustomize/kustomization.yaml",
        &format!("secretGenerator: [{{name: a, literals: [{}]}}]", marked("Literal")),
    );
    world.pin("dev", "generated", "HEAD");
    world.remove_service("plain");
    world.towpath("sync").fails().says("9 services failed").says("refused ***");
    look(&world);

    let mut server = world.serve(".");
    server.await_log("refused ***");
    server.terminate();
    seen += &server.log();
    seen += &world.kubectl("get events -o yaml").ok().all();
    seen += &world.run(&format!("grep -r {MARKER} {0}/data {0}/.cache", world.home().display())).stdout;
    for spelling in [MARKER.to_owned(), base64::engine::general_purpose::STANDARD.encode(MARKER)] {
        let leaks: Vec<&str> = seen.lines().filter(|line| line.contains(&spelling)).collect();
        assert!(leaks.is_empty(), "{leaks:#?}");
    }
}

#[test]
fn stored_hashes_are_keyed() {
    let second = Second::take();
    let here = World::new();
    let mut there = second.world();
    there.project = here.project.clone();
    there.stages(&["dev"]);
    let [one, other] = [&here, &there].map(|world| {
        world.service("web", &[secret("web", "pin: '1234'")]);
        world.sync();
        world.record("dev.web")["status"].clone()
    });
    for pointer in ["/renderKey", "/inputs", "/inventory/0/sent"] {
        assert!(one.pointer(pointer).is_some() && one.pointer(pointer) != other.pointer(pointer), "{pointer}");
    }
    assert!(!one.to_string().contains(&hex::encode(&Sha256::digest("1234")[..8])));
}

#[test]
fn a_key_that_leaves_string_data_leaves_the_secret() {
    let world = World::new();
    world.service("web", &[secret("web", "a: b, c: d")]);
    world.sync();
    world.service("web", &[secret("web", "a: b")]);
    world.sync();
    assert_eq!(world.get("secret/web")["data"], serde_json::json!({"a": "Yg=="}));
}

#[test]
fn what_an_exec_plugin_prints_is_not_shown_when_its_credentials_are_refreshed() {
    for failure in ["echo '{token: [hunter2-output'", "echo hunter2-output; echo hunter2-errors >&2; exit 1"] {
        let mut world = World::new();
        world.service("web", &[config_map("web", "1")]);
        let kubeconfig = std::fs::read_to_string(&world.kubeconfig).unwrap();
        let line = kubeconfig.lines().find(|line| line.contains("token:")).unwrap().trim();
        let token = line.rsplit(' ').next().unwrap().trim_matches('"');
        // The credential has expired already, so each request runs the plugin again.
        let status = serde_json::json!({"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"});
        let answer = serde_json::json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        world.write("../../plugin", &format!("if [ -e ../broken ]; then {failure}; else echo '{answer}'; fi\n"));
        let plugin = world.home().join("plugin");
        let exec =
            format!("exec: {{apiVersion: client.authentication.k8s.io/v1, command: sh, args: [{}]}}", plugin.display());
        world.write("../../kubeconfig", &kubeconfig.replace(line, &exec));
        world.kubeconfig = world.home().join("kubeconfig").display().to_string();

        let server = world.serve(".");
        server.await_log("in sync and healthy");
        world.write("../../broken", "");
        world.service("web", &[config_map("web", "2")]);
        server.await_log("does not answer (its credentials did not load");
        assert!(!server.log().contains("hunter2"));
    }
}

#[test]
fn a_key_of_several_lines_is_masked_in_helms_error_even_if_that_is_cut() {
    let world = World::with_no_cluster();
    let key: String = (0..40).map(|number| format!("  hunter2-line-{number}\n")).collect();
    let template = r#"{{ fail (print (repeat 65200 "x") "\n" .Values.key) }}"#;
    world.chart("web", &format!("key: |\n{key}"), &[template.to_owned()]);
    world.towpath("validate").fails().says("***").omits("hunter2");
}
