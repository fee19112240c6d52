//! The files that install and watch Towpath, with no cluster.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn in_root(line: &str, input: &str) -> Run {
    let mut words = line.split_whitespace();
    run(Command::new(words.next().unwrap()).args(words).current_dir(in_checkout("")), input)
}

fn template(values: &Value) -> Run {
    in_root("helm template towpath deploy/chart --namespace towpath --values -", &values.to_string())
}

#[test]
fn the_plain_manifests_and_the_charts_version_are_in_step() {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new(in_checkout("scripts/manifests")).arg(folder.path()), "").ok();
    let difference = in_root(&format!("diff -ru deploy/manifests {}", folder.path().display()), "");
    assert_eq!(difference.code, Some(0), "run scripts/manifests:\n{}", difference.all());
    let version = env!("CARGO_PKG_VERSION");
    in_root("helm show chart deploy/chart", "")
        .says(&format!("\nversion: {version}\n"))
        .says(&format!("appVersion: {version}\n"));
    in_root("helm lint --strict deploy/chart", "").ok();
}

#[test]
fn the_chart_renders_every_option_and_refuses_what_cannot_work() {
    let mut values = json!({
        "config": {"projects": []}, "replicas": 3, "database": {"secret": "db"}, "token": {"secret": "admin"},
        "logStore": "s3://logs", "publicUrl": "https://towpath.example.com", "env": {"AWS_REGION": "eu-west-1"},
        "envFrom": [{"secretRef": {"name": "aws"}}], "secretVolumes": ["age"], "ssh": {"secret": "ssh"},
        "ingress": {"enabled": true, "host": "towpath.example.com", "tlsSecret": "tls"},
        "networkPolicy": {"enabled": true}, "serviceMonitor": {"enabled": true}, "alerts": {"enabled": true},
        "dashboard": {"enabled": true},
    });
    let kinds = "Ingress NetworkPolicy ServiceMonitor PrometheusRule PodDisruptionBudget";
    let rendered = kinds.split(' ').fold(template(&values).ok(), |run, kind| run.says(&format!("kind: {kind}\n")));
    let rendered = rendered.says("http://$(POD_IP):8080").says("--config=/etc/towpath/config/towpath.yaml");
    let rendered =
        rendered.says("/etc/towpath/secrets/age").says("{{ $labels.project }}").omits("PersistentVolumeClaim");
    let own = rendered.stdout.split("---\n").filter(|object| !object.contains("monitoring.coreos.com"));
    let own = own.collect::<Vec<_>>().join("---\n").replace("namespace: towpath\n", "namespace: default\n");
    World::new().run_with("kubectl create --dry-run=server --validate=strict -f -", &own).ok();

    for (key, value, refusal) in [
        ("logStore", json!(""), "need a shared `logStore`"),
        ("token", json!({"secret": ""}), "needs `token.secret`"),
        ("database", json!({"secret": ""}), "SQLite has one replica"),
        ("repository", json!({"url": "https://git.example.com/shop.git"}), "not both"),
        ("replica", json!(1), "'replica' not allowed"),
    ] {
        let before = std::mem::replace(&mut values[key], value);
        template(&values).fails().says(refusal);
        values[key] = before;
        values.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }
}

#[test]
fn the_ingress_needs_tls_and_publishes_every_route_but_the_metrics_and_the_readiness() {
    let with = |key: &str, value: Value| {
        template(&json!({"ingress": {"enabled": true, "host": "towpath.example.com", key: value}}))
    };
    with("className", json!("nginx")).fails().says("set `ingress.tlsSecret`");
    with("externalTls", json!(true)).ok().says("https://towpath.example.com").omits("secretName");
    let rendered = with("tlsSecret", json!("tls")).ok().says(r#""kubernetes.io/ingress.allow-http":"false""#).stdout;

    let ingress = rendered.split("---\n").find(|object| object.contains("kind: Ingress\n")).unwrap();
    let object = World::new().run_with("kubectl create --dry-run=client -o json -f -", ingress).ok().json();
    let paths = object["spec"]["rules"][0]["http"]["paths"].as_array().unwrap();
    let is_published = |route: &str| {
        paths.iter().any(|rule| {
            let path = rule["path"].as_str().unwrap();
            let below = format!("{}/", path.trim_end_matches('/'));
            route == path || (rule["pathType"] == "Prefix" && route.starts_with(&below))
        })
    };
    let found = in_root(r#"grep -rhoE route\("/[^"]* crates/server/src"#, "").ok().stdout;
    let routes: Vec<&str> = found.lines().map(|line| line.split_once('"').unwrap().1).collect();
    assert!(routes.contains(&"/metrics") && routes.contains(&"/sign-in"));
    for route in routes.into_iter().chain(["/api/v1/projects"]) {
        assert_eq!(is_published(route), !["/metrics", "/readyz"].contains(&route), "{route}");
    }
}

#[test]
fn the_alerts_pass_their_tests_and_the_manual_explains_each() {
    let (rules, manual) =
        ("deploy/chart/files/alerts.yaml", fs::read_to_string(in_checkout("docs/operations.md")).unwrap());
    let (text, tests) =
        (in_root(&format!("cat {rules}"), "").stdout, in_root("cat deploy/alerts.test.yaml", "").stdout);
    let names: BTreeSet<&str> = text.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(manual.contains(&format!("`{name}`")) && tests.contains(&format!("alertname: {name}")), "{name}");
    }
    if !has_program("promtool") {
        return;
    }
    in_root(&format!("promtool check rules --lint-fatal {rules}"), "").ok();
    in_root("promtool test rules deploy/alerts.test.yaml", "").ok();
}

#[test]
fn prometheus_accepts_every_query_of_the_dashboard() {
    let dashboard: Value = serde_json::from_str(&in_root("cat deploy/chart/files/dashboard.json", "").stdout).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(!panels.is_empty());
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap().replace("$project", ".*").replace("$__rate_interval", "5m");
        let ask = format!(
            "curl -sS --max-time 60 --data-urlencode query@- {}/api/v1/query",
            setting("TOWPATH_TEST_PROMETHEUS_URL")
        );
        in_root(&ask, &query).ok().says("\"status\":\"success\"");
    }
}

#[test]
fn the_release_workflow_lints_and_the_package_holds_what_the_build_reads() {
    in_root("actionlint .github/workflows/release.yml", "").ok();
    let list = run(
        Command::new(env!("CARGO"))
            .args(["package", "--list", "--allow-dirty", "--offline"])
            .current_dir(in_checkout("")),
        "",
    );
    let list = list.ok().stdout;
    let packaged: BTreeSet<&str> = list.lines().collect();
    for (source, included) in in_root("grep -rEo include_(str|bytes)!\\(\"[^\"]+ src", "")
        .ok()
        .stdout
        .lines()
        .filter_map(|line| line.split_once(':'))
    {
        let file = in_checkout(source).with_file_name(included.split_once('"').unwrap().1).canonicalize().unwrap();
        let file = file.strip_prefix(in_checkout("").canonicalize().unwrap()).unwrap();
        assert!(packaged.contains(file.to_str().unwrap()), "add {} to `include` in Cargo.toml", file.display());
    }
    for file in packaged {
        let size = fs::metadata(in_checkout(file)).map_or(0, |found| found.len());
        assert!(size < 512 << 10 && !file.starts_with("tests/"), "{file} does not belong in the package");
    }
}
