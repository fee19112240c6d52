//! Tests how a tagged version is delivered through the stages.

use serde_json::json;

use crate::support::*;

#[test]
fn a_tag_is_judged_approved_and_reaches_production_by_commits() {
    let mut site = Site::new(&[
        "dev: deployment, evaluation {timeframe: 1s}",
        "hardening: deployment, release",
        "production: approval, deployment",
    ]);
    site.write("stages/dev/web/metadata.yaml", "# Ask the web team.\r\nnamespace: PROJECT-dev # as usual\r\n");
    site.objective("vector(1)");
    let gitea = Gitea::new();
    site.commit();
    gitea.push(&site);
    gitea.authorise(&mut site.world);
    site.url = gitea.url();
    site.start();
    site.manifests("web", &[config_map("web", "1.10")]);
    let commit = site.release("web-1.10");
    gitea.push(&site);

    site.await_run("production delivery 1.10", "waitingForApproval");
    assert_eq!(
        [site.live("dev"), site.live("hardening"), site.live("production")],
        [json!("1.10"), json!("1.10"), json!(null)]
    );
    site.towpath("approve web 1.1 --stage production").fails().says("these wait: web 1.10 in production");
    site.towpath("approve web 1.10 --stage production --reason CHG-7").ok();
    let run = site.await_run("production delivery 1.10", "pass");
    assert_eq!((site.live("production"), &run["tasks"][0]["actor"]), (json!("1.10"), &json!("test (admin)")));

    gitea.pull(&site);
    let pin = format!(
        "# Ask the web team.\r\nnamespace: PROJECT-dev # as usual\r\nversion: \"1.10\"\r\nresolved: 1.10@{commit}\r\n"
    );
    assert_eq!(site.read("stages/dev/web/metadata.yaml"), site.fill(&pin));
    assert_eq!(
        site.git("log -3 --format=%s"),
        "Deploy web 1.10 to production\nDeploy web 1.10 to hardening\nDeploy web 1.10 to dev"
    );
    assert!(site.git("log -1").contains(&format!("Towpath-Task: {}", run["tasks"][1]["id"].as_str().unwrap())));
    site.towpath("history").ok().says("tag web-1.10").says("approved by test (admin): CHG-7");
    let judged = site.await_run("dev delivery 1.10", "pass");
    site.towpath(&format!("history {}", judged["id"].as_str().unwrap())).ok().says("errors     1      <10   <20");
}

#[test]
fn only_tags_from_after_the_first_start_are_delivered_and_a_lost_database_repeats_none() {
    let mut site = Site::new(&["dev: deployment"]);
    site.tag("1.0.0");
    site.start();
    site.kill();
    for version in ["1.10.0", "1.9.0"] {
        site.tag(version);
    }
    site.start();
    site.await_run("dev delivery 1.10.0", "pass");
    assert_eq!(
        site.runs("").iter().map(|run| json!([run["version"], run["result"]])).collect::<Vec<_>>(),
        [json!(["1.10.0", "pass"]), json!(["1.9.0", "pass"])]
    );

    site.kill();
    site.tag("2.0.0");
    site.run("rm -f ../data/history.db ../data/history.db-wal ../data/history.db-shm").ok();
    site.start();
    assert!(site.runs("").is_empty());
    site.towpath("rollback web --stage dev --wait").ok();
    assert_eq!(site.live("dev"), "1.9.0");
}

#[test]
fn a_stage_keeps_its_commit_when_the_tag_moves_or_goes() {
    let mut site = Site::serving(&["dev: deployment"]);
    site.git("checkout -q -b side");
    site.manifests("web", &[config_map("web", "from the side")]);
    site.release("web-1.0.0");
    site.git("push -q origin web-1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    site.git("push -q --force origin main:refs/tags/web-1.0.0");
    site.server().await_log("the tag web-1.0.0 has moved");
    site.git("push -q origin :refs/tags/web-1.0.0");
    eventually("it is on record", || site.towpath("history --events").ok().stdout.contains("tag.deleted"));

    site.kill();
    site.git("-C ../remote.git gc -q --prune=now");
    site.run("rm -r ../data/cache").ok();
    site.kubectl("delete configmap web").ok();
    site.start();
    eventually("it is repaired", || site.live("dev") == "from the side");
    site.towpath(&format!("validate {}", site.url)).ok().says("the tag web-1.0.0 is deleted");
    assert_eq!(site.runs("").len(), 1);
}

#[test]
fn a_hotfix_spreads_nowhere_and_no_older_version_overtakes_it_unasked() {
    let mut site = Site::new(&["dev: deployment", "production: deployment", "archive: deployment"]);
    for version in ["1.0.0", "1.2.0"] {
        site.tag(version);
    }
    site.start();
    site.towpath("deploy web 9").fails().says("1.2.0, 1.0.0");
    site.towpath("deploy web 1.2.0 --only").exits(2);
    site.towpath("deploy web 1.2.0 --stage production --only --wait --reason fire")
        .ok()
        .says("production deployment pass");
    assert_eq!((site.runs("").len(), site.live("production")), (1, json!("1.2.0")));

    site.tag("1.1.0");
    assert!(
        site.await_run("production delivery 1.1.0", "aborted")["message"].as_str().unwrap().contains("newer 1.2.0")
    );
    assert_eq!(
        [site.live("dev"), site.live("production"), site.live("archive")],
        [json!("1.1.0"), json!("1.2.0"), json!(null)]
    );
    site.towpath("deploy web 1.0.0 --wait").ok();
    assert_eq!([site.live("production"), site.live("archive")], ["1.0.0", "1.0.0"]);

    site.pull();
    site.pin("dev", "web", "1.2.0");
    site.tag("1.1.5");
    site.await_run("dev delivery 1.1.5", "aborted");
}

#[test]
fn a_head_pin_stays_and_a_stage_outside_the_services_stages_is_skipped() {
    let site = Site::serving(&["dev: deployment", "hardening: approval, deployment", "production: deployment"]);
    site.pin("dev", "web", "HEAD");
    site.write("services/web/metadata.yaml", "stages: [dev, production]\n");
    site.tag("1.0.0");
    site.await_run("production delivery 1.0.0", "pass");
    assert_eq!((site.pin_of("dev"), site.pin_of("hardening")), ("version: HEAD\n".to_owned(), String::new()));
    site.towpath("history --stage hardening").ok().says("hardening is not among the `stages` of web");
    site.towpath("rollback web --stage dev").fails().says("follows HEAD");
}

#[test]
fn what_does_not_render_is_not_committed_and_holds_no_other_service_up() {
    let site = Site::serving(&["dev: deployment, undo"]);
    site.manifests("slow", &[volume_claim("never-bound", "absent")]);
    site.towpath("publish slow 1").ok();
    site.tag("1.0.0");
    site.await_run("dev delivery 1.0.0", "pass");
    site.manifests("web", &["kind: [".to_owned()]);
    site.tag_as_it_is("1.1.0");
    site.towpath("deploy web 1.1.0 --wait")
        .fails()
        .says("objects.yaml:1: it does not render, so nothing was committed");
    site.await_run("dev undo 1.1.0", "finished");
    assert!(site.pin_of("dev").starts_with("version: 1.0.0\n"));
    assert_eq!(site.runs("--service slow")[0]["state"], "running");

    site.pull();
    site.remove("stages/dev/slow");
    site.push();
    assert!(
        site.await_run("dev delivery 1", "aborted")["message"]
            .as_str()
            .unwrap()
            .contains("someone has changed the pin")
    );
}

#[test]
fn a_freeze_makes_deliveries_wait_and_a_pause_or_an_abort_stops_them() {
    let site = Site::serving(&["dev: deployment"]);
    site.write("stages/dev/stage.yaml", "freeze:\n- {from: 2020-01-01, until: 2999-01-01, timeZone: Europe/Berln}\n");
    site.towpath("validate").fails().says("stage.yaml:2").says("Europe/Berlin");
    site.write(
        "stages/dev/stage.yaml",
        "freeze:\n- {from: 2020-01-01, until: 2999-01-01, timeZone: Asia/Tokyo, reason: audit}\n",
    );
    for version in ["1.0.0", "1.1.0"] {
        site.tag(version);
    }
    let frozen = site.await_run("dev delivery 1.1.0", "frozen");
    assert_eq!(frozen["message"], "frozen until 2998-12-31T15:00:00Z: audit");
    site.towpath(&format!("sequence abort {} --reason wrong", frozen["id"].as_str().unwrap()))
        .ok()
        .says("aborted by test (admin): wrong");
    site.towpath("sequence pause --service web").ok();
    site.remove("stages/dev/stage.yaml");
    site.tag("0.9.0");
    site.await_run("dev delivery 0.9.0", "pass");
    site.await_run("dev delivery 1.0.0", "paused");
    site.towpath("sequence resume --service web").ok();
    site.await_run("dev delivery 1.0.0", "pass");
}

#[test]
fn a_served_folder_gets_its_pins_as_commits_and_keeps_its_other_edits() {
    let mut site = Site::new(&["dev: deployment", "production: deployment"]);
    site.git("remote remove origin");
    site.url = ".".to_owned();
    site.start();
    site.write("base/notes.md", "not committed");
    site.manifests("web", &[config_map("web", "1")]);
    site.towpath("publish web 1.0.0").ok().says("no remote");
    site.await_run("production delivery 1.0.0", "pass");
    assert_eq!((site.live("production"), site.git("status --porcelain")), (json!("1"), "?? .keptn/base/".to_owned()));
}

fn survives_kills(mut site: Site) {
    let services: Vec<String> = (0..6).map(|number| format!("app{number}")).collect();
    site.start();
    for name in &services {
        site.manifests(name, &[config_map(name, "1")]);
    }
    site.push();
    for name in &services {
        site.git(&format!("tag {name}-1"));
    }
    site.git("push -q --tags");
    let is_done =
        |site: &Site| site.runs("--stage c").iter().filter(|run| run["result"] == "pass").count() == services.len();
    // Each server lives until one more thing has happened, so the kills fall all along the way.
    let newest = |site: &Site| site.towpath("history --events --limit 1 -o json").ok().stdout;
    while !is_done(&site) {
        let before = newest(&site);
        eventually("something happens", || newest(&site) != before || is_done(&site));
        site.start();
    }
    let runs = site.runs("");
    let log = site.git("-C ../remote.git log main");
    assert_eq!(runs.len(), services.len() * 3);
    for run in runs {
        assert_eq!(log.matches(run["tasks"][0]["id"].as_str().unwrap()).count(), 1, "{run:#}\n{log}");
    }
}

#[test]
fn after_a_kill_no_task_is_lost_or_done_twice_on_sqlite() {
    survives_kills(Site::new(&["a: deployment", "b: deployment", "c: deployment"]));
}

#[test]
fn after_a_kill_no_task_is_lost_or_done_twice_on_postgres() {
    let mut site = Site::new(&["a: deployment", "b: deployment", "c: deployment"]);
    site.use_postgres();
    survives_kills(site);
}
