//! Tests hooks, `lookup`, and charts that render differently each time.

use crate::support::*;

/// Returns what a sync started or applied, in order.
fn steps_in_order(sync: &Run) -> Vec<&str> {
    let lines = sync.stderr.lines().filter(|line| {
        ["dev/web: started", "dev/web: created", "dev/web: updated"].iter().any(|start| line.starts_with(start))
    });
    lines.filter_map(|line| line.rsplit('/').next()).collect()
}

#[test]
fn helms_hooks_tell_install_from_upgrade_and_follow_weights_and_delete_policies() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let objects = [
        config_map("settings", "{{ .Values.value }} {{ .Release.IsInstall }}"),
        annotated(config_map("a-heavy", "1"), "helm.sh/hook: 'pre-install,pre-upgrade', helm.sh/hook-weight: '5'"),
        annotated(
            job("z-light", "true"),
            "helm.sh/hook: pre-install, helm.sh/hook-weight: '-5', helm.sh/hook-delete-policy: hook-succeeded",
        ),
        annotated(config_map("installed", "1"), "helm.sh/hook: post-install"),
        annotated(job("upgraded", "true"), "helm.sh/hook: post-upgrade"),
        annotated(job("test", "false"), "helm.sh/hook: test"),
    ];
    world.chart("web", "value: 1", &objects);
    world.towpath("plan").ok().says("run Job").says("3 to run");
    assert_eq!(steps_in_order(&world.sync()), ["z-light", "a-heavy", "settings", "installed"]);
    assert!(!world.has("job/z-light") && !world.has("job/test") && world.value("settings") == "1 true");
    world.assert_nothing_to_do();

    // A hook is never repaired as drift, and a repair runs none.
    world.kubectl("delete configmap a-heavy settings").ok();
    assert_eq!(steps_in_order(&world.sync()), ["settings"]);
    assert_eq!(world.value("settings"), "1 true");

    for value in ["2", "3"] {
        world.write("stages/dev/web/values.yaml", &format!("value: {value}"));
        assert_eq!(steps_in_order(&world.sync()), ["a-heavy", "settings", "upgraded"]);
    }
    assert!(world.has("configmap/installed") && world.value("settings") == "3 false");
    world.remove_service("web");
    world.sync();
    assert!(world.has("configmap/installed") && !world.has("job/upgraded") && world.record("dev.web").is_null());
}

#[test]
fn a_failed_pre_hook_stops_its_service_and_no_other() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let with_hook =
        |value, script| [config_map("web", value), annotated(job("migrate", script), "towpath.dev/hook: pre")];
    world.service("web", &[config_map("web", "1"), config_map("old", "1")]);
    world.sync();

    world.service("web", &with_hook("2", "exit 4"));
    world.service("other", &[config_map("other", "1")]);
    world.towpath("sync").fails().says("pre-hook Job").says("exit code 4");
    assert!(world.value("web") == "1" && world.has("configmap/old") && world.has("configmap/other"));
    let first = world.uid("job/migrate");
    world.towpath("sync").fails();
    assert_ne!(world.uid("job/migrate"), first);

    world.service("web", &with_hook("2", "true"));
    assert_eq!(steps_in_order(&world.sync()), ["migrate", "web"]);
}

#[test]
fn a_running_hook_is_not_started_again_after_a_crash() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let paused = job("migrate", "true").replace("backoffLimit: 0", "suspend: true, ttlSecondsAfterFinished: 0");
    world.service("web", &[config_map("web", "1"), annotated(paused, "towpath.dev/hook: pre")]);
    let sync = Background::start(&world, "towpath sync");
    sync.await_log("started Job");
    drop(sync);
    world.kubectl(r#"patch job migrate -p {"spec":{"suspend":false}}"#).ok();
    assert_eq!(steps_in_order(&world.sync()), ["web"]);
    eventually("its time to live applies after all", || world.get("job/migrate").is_null());
}

#[test]
fn a_post_hook_waits_for_health() {
    if !has_node() {
        return;
    }
    let world = World::new();
    world.service("web", &[deployment("web", 1), annotated(config_map("announce", "1"), "towpath.dev/hook: post")]);
    world.sync().says("post-hook ConfigMap");
    assert_eq!(world.get("deployment/web")["status"]["availableReplicas"], 1);
    assert!(world.has("configmap/announce"));
}

#[test]
fn lookup_sees_the_cluster_even_in_a_chart_that_brings_its_own_kinds() {
    let world = World::new();
    let found = config_map("found", r#"{{ dig "metadata" "uid" "nothing" (lookup "v1" "Namespace" "" "default") }}"#);
    world.chart("web", "", &[found, custom("Widget", "one")]);
    world.write("services/web/helm/crds/widget.yaml", &definition("Widget", "Namespaced"));
    assert_eq!(world.rendered_values("")["found"], "nothing");
    world.towpath("plan").ok().says("`lookup` finds nothing until");
    world.sync().omits("updated");
    assert_eq!(world.value("found"), world.uid("namespace/default"));
    world.assert_nothing_to_do();
}

#[test]
fn a_chart_that_makes_a_random_password_converges_and_validate_warns_of_it() {
    let world = World::new();
    let password = secret("web", "password: '{{ randAlphaNum 20 }}', user: '{{ .Values.user }}'");
    world.chart("web", "user: a", &[password, config_map("web", "1")]);
    world
        .towpath("validate")
        .ok()
        .says("differs in every render, at /stringData/password")
        .says("templates/objects.yaml");
    world.sync();
    let first = world.get("secret/web")["data"]["password"].clone();
    world.assert_nothing_to_do();

    let server = world.serve(".");
    server.await_log("reconciling");
    world.kubectl("delete configmap web").ok();
    eventually("drift is repaired", || world.has("configmap/web"));
    drop(server);
    world.write("stages/dev/web/values.yaml", "user: b");
    let _restarted = world.serve(".");
    eventually("the new value arrives", || world.get("secret/web")["data"]["user"] == "Yg==");
    assert_eq!(world.get("secret/web")["data"]["password"], first);
}

#[test]
fn what_a_chart_makes_only_once_survives_repairs_and_upgrades() {
    let world = World::new();
    let once = annotated(secret("once", "password: '{{ randAlphaNum 20 }}'"), "helm.sh/hook: pre-install");
    let unless_there = r#"{{ if not (lookup "v1" "ConfigMap" .Release.Namespace "seed") }}"#;
    let objects = [
        config_map("web", "{{ .Values.value }}"),
        format!("{{{{ if .Release.IsInstall }}}}\n{once}{{{{ end }}}}\n"),
        format!("{unless_there}\n{}{{{{ end }}}}\n", config_map("seed", "1")),
    ];
    world.chart("web", "value: 1", &objects);
    world.sync();
    let uid = world.uid("secret/once");
    world.kubectl("delete configmap web").ok();
    world.sync().says("1 created.");
    assert!(world.has("configmap/seed"));

    world.write("stages/dev/web/values.yaml", "value: 2");
    for stage in ["dev", "dve", "dev"] {
        world.stages(&[stage]);
        world.sync();
    }
    assert_eq!((world.value("web"), world.uid("secret/once")), ("2".into(), uid));
    world.assert_nothing_to_do();
}

#[test]
fn a_generated_password_is_kept_by_hooks_and_shared_with_objects_that_come_later() {
    let world = World::new();
    let first = annotated(secret("first", "password: '{{ $password }}'"), "helm.sh/hook: 'pre-install,pre-upgrade'");
    let later = object("v1", "Secret", "later", "data: {url: '{{ printf \"db://%s\" $password | b64enc }}'}");
    let repeated =
        config_map("repeated", "{{ $password }}").replacen("data:", "data:\n  other: '{{ .Values.other }}'", 1);
    let template = format!(
        "{{{{ $password := randAlphaNum 20 }}}}\n{first}---\n{{{{ if .Values.other }}}}\n{later}---\n{repeated}{{{{ end }}}}\n"
    );
    world.chart("web", "other: ''", &[template]);
    world.sync();
    let read = |name: &str, key: &str| {
        world.run_with("base64 -d", world.get(&format!("secret/{name}"))["data"][key].as_str().unwrap()).stdout
    };
    let password = read("first", "password");

    world.write("stages/dev/web/values.yaml", "other: a");
    world.sync();
    assert_eq!(
        (read("first", "password"), read("later", "url"), world.value("repeated")),
        (password.clone(), format!("db://{password}"), password.as_str().into())
    );
    world.write("stages/dev/web/values.yaml", "other: b");
    world.towpath("plan").ok().says("+  other: b").omits(&password);
}

#[test]
fn a_hook_that_a_new_commit_replaces_never_overlaps_its_successor() {
    if !has_node() {
        return;
    }
    let world = World::new();
    let slow_to_stop =
        job("migrate", "sleep 600").replace("restartPolicy", "terminationGracePeriodSeconds: 3, restartPolicy");
    world.service("web", &[config_map("web", "1"), annotated(slow_to_stop, "towpath.dev/hook: pre")]);
    let _server = world.serve(".");
    eventually("it runs", || world.kubectl("get pods").stdout.contains("Running"));
    let first = world.uid("job/migrate");
    world.service("web", &[config_map("web", "2"), annotated(job("migrate", "true"), "towpath.dev/hook: pre")]);
    eventually("the second run starts", || {
        world.get("job/migrate")["metadata"]["uid"].as_str().is_some_and(|uid| uid != first)
    });
    assert_eq!(
        world.kubectl(&format!("get pods -o name -l batch.kubernetes.io/controller-uid={first}")).ok().stdout,
        ""
    );
}

#[test]
fn argo_cds_sync_hooks_run_in_their_wave_and_what_it_skips_is_left_alone() {
    let world = World::new();
    world.service("web", &[config_map("skipped", "1")]);
    world.sync();
    let early =
        annotated(config_map("early", "1"), "argocd.argoproj.io/hook: Sync, argocd.argoproj.io/sync-wave: '-1'");
    let before = annotated(config_map("before", "1"), "argocd.argoproj.io/hook: PreSync");
    world.service(
        "web",
        &[
            config_map("web", "1"),
            early,
            before,
            annotated(config_map("skipped", "2"), "argocd.argoproj.io/hook: Skip"),
        ],
    );
    assert_eq!(steps_in_order(&world.sync()), ["before", "early", "web"]);
    assert_eq!(world.value("skipped"), "1");
}

#[test]
fn a_hooks_secret_is_never_deleted_to_be_made_again() {
    let world = World::new();
    let hook = annotated(secret("db", "password: kept"), "helm.sh/hook: 'pre-install,pre-upgrade'")
        + "  labels: {v: '{{ .Values.v }}'}\n";
    world.chart("web", "v: valid", &[hook, config_map("web", "1")]);
    world.sync();
    let uid = world.uid("secret/db");
    world.write("stages/dev/web/values.yaml", "v: not+valid");
    world.towpath("sync").fails();
    assert_eq!(world.uid("secret/db"), uid);
}
