//! Tests `promotion: pull-request` on a real Gitea whose main branch refuses pushes.

use serde_json::{Value, json};

use crate::support::*;

fn protect(shop: &Forged, is_protected: bool) {
    if is_protected {
        shop.call("POST branch_protections", json!({"rule_name": "main", "enable_push": false}));
    } else {
        shop.call("DELETE branch_protections/main", Value::Null);
    }
}

/// Tags a commit that is on no branch, since nobody may push to `main`.
fn tag(shop: &Forged, version: &str) {
    shop.branch(&format!("v{version}"), || shop.manifests("web", &[config_map("web", version)]));
    shop.git(&format!("tag web-{version}"));
    shop.git(&format!("push -q origin web-{version}"));
    shop.git("checkout -q main");
}

/// Waits until the run has opened a pull request, and returns the pull request's number.
#[track_caller]
fn await_pull_request(shop: &Forged, run: &str) -> u64 {
    let tasks = shop.await_run(run, "waitingForMerge")["tasks"].clone();
    tasks.as_array().unwrap().iter().rev().find_map(|task| task["pullRequest"]["number"].as_u64()).unwrap()
}

#[test]
fn a_version_is_merged_rejected_superseded_and_rolled_back_by_pull_requests() {
    let mut shop = Forged::new(&["production: evaluation {timeframe: 1s}, deployment, undo"], |site| {
        site.write("stages/production/stage.yaml", "promotion: pull-request\n");
        site.objective("vector(3)");
    });
    protect(&shop, true);
    shop.start();
    tag(&shop, "1.0.0");
    let first = await_pull_request(&shop, "production delivery 1.0.0");
    let opened = shop.pull_request(first);
    let body = opened["body"].as_str().unwrap();
    assert_eq!(opened["title"], "Deploy web 1.0.0 to production");
    assert!(
        body.contains("| `errors` | 3 | `<10` | pass |")
            && body.contains("`web` is new at `1.0.0`")
            && body.contains("+  value: 1.0.0"),
        "{body}"
    );
    assert_eq!(shop.live("production"), Value::Null);
    shop.kill();
    shop.merge(first, "squash");
    shop.start();
    let run = shop.await_run("production delivery 1.0.0", "pass");
    assert_eq!((shop.live("production"), &run["tasks"][1]["actor"]), (json!("1.0.0"), &json!(shop.gitea.user)));

    tag(&shop, "1.1.0");
    shop.close(await_pull_request(&shop, "production delivery 1.1.0"));
    assert!(shop.await_run("production delivery 1.1.0", "fail")["message"].as_str().unwrap().contains("rejected"));
    shop.await_run("production undo 1.1.0", "finished");

    tag(&shop, "1.2.0");
    let older = await_pull_request(&shop, "production delivery 1.2.0");
    tag(&shop, "1.3.0");
    let newer = await_pull_request(&shop, "production delivery 1.3.0");
    assert_eq!(shop.await_run("production delivery 1.2.0", "aborted")["message"], "superseded by 1.3.0");
    eventually("the older one is closed", || shop.pull_request(older)["state"] == "closed");
    shop.merge(newer, "merge");
    shop.await_run("production delivery 1.3.0", "pass");

    shop.towpath("rollback web --stage production").ok();
    let back = await_pull_request(&shop, "production rollback 1.3.0");
    assert_eq!(shop.live("production"), "1.3.0");
    shop.merge(back, "rebase");
    shop.await_run("production rollback 1.3.0", "pass");
    assert_eq!(shop.live("production"), "1.0.0");
    assert!(shop.runs("").iter().all(|run| run["sequence"] != "pin"));
    eventually("no branch is left", || shop.git("ls-remote --heads origin towpath/*").is_empty());

    shop.pull();
    let own = shop.propose("by-hand", || shop.pin("production", "web", "1.2.0"));
    shop.merge(own, "merge");
    let run = shop.await_run("production pin 1.2.0", "finished");
    assert!(
        run["cause"]["actor"] == *shop.gitea.user && run["message"].as_str().unwrap().ends_with("from 1.0.0 to 1.2.0"),
        "{run}"
    );
}

#[test]
fn a_rollback_that_waits_for_a_merge_is_announced_and_is_an_urgent_failure_until_then() {
    let slack = Http::serve(|_| Answer::new(200, "ok"));
    let mut shop = Forged::new(&["production: deployment, evaluation {timeframe: 1s}, undo"], |site| {
        site.write("stages/production/stage.yaml", "promotion: pull-request\n");
        site.write("project.yaml", "notifications: [{secret: PROJECT-slack, format: slack, events: [rollback]}]\n");
        site.objective("vector(99)");
        site.release("web-1.0.0");
        site.pin("production", "web", "1.0.0");
    });
    shop.start();
    shop.kubectl(&format!("create secret generic PROJECT-slack -n towpath-system --from-literal url={}", slack.url))
        .ok();
    tag(&shop, "1.1.0");
    shop.merge(await_pull_request(&shop, "production delivery 1.1.0"), "merge");
    let back = await_pull_request(&shop, "production undo 1.1.0");
    eventually("people are told", || !slack.seen().is_empty());
    let told = &slack.seen()[0].0.body;
    assert!(told.contains("Urgent") && told.contains("1.1.0 stays in production until someone merges"), "{told}");

    let attention = || shop.api("GET /api/v1/projects/PROJECT/board", &Value::Null).1["attention"].clone();
    assert_eq!(attention()["failures"][0]["run"]["urgent"], true);
    assert_eq!(attention()["approvals"], json!([]));
    Browser::sign_in(&shop).open("").says("Urgent failure").says("web 1.1.0 is still in production");
    shop.merge(back, "merge");
    shop.await_run("production undo 1.1.0", "pass");
    assert!(attention()["failures"].as_array().unwrap().iter().all(|matter| matter["run"]["urgent"] != true));
}

#[test]
fn a_release_is_one_pull_request_and_a_rollback_may_commit() {
    let mut shop = Forged::new(&["production: deployment {deploymentstrategy: blue_green_service}, release"], |site| {
        site.write("stages/production/stage.yaml", "promotion: pull-request\nrollback: commit\n");
        site.manifests("web", &[config_map("web", "1"), deployment("web", 0)]);
        site.release("web-1.0.0");
        site.pin("production", "web", "1.0.0");
    });
    protect(&shop, true);
    shop.start();
    shop.branch("next", || shop.manifests("web", &[config_map("web", "2"), deployment("web", 0)]));
    shop.git("tag web-2.0.0");
    shop.git("push -q origin web-2.0.0");
    shop.merge(await_pull_request(&shop, "production delivery 2.0.0"), "merge");
    eventually("the release is proposed", || {
        shop.call("GET pulls?state=open", Value::Null)[0]["title"] == "Release web 2.0.0 in production"
    });
    assert!(shop.live("production") == "1" && shop.has("deployment/web-candidate -n PROJECT-production"));
    shop.merge(await_pull_request(&shop, "production delivery 2.0.0"), "merge");
    shop.await_run("production delivery 2.0.0", "pass");
    assert!(shop.live("production") == "2" && !shop.has("deployment/web-candidate -n PROJECT-production"));

    shop.towpath("rollback web --stage production --wait").fails().says("protected branches");
    protect(&shop, false);
    shop.towpath("rollback web --stage production --wait").ok();
    assert_eq!(
        (shop.live("production"), shop.call("GET pulls?state=all", Value::Null).as_array().unwrap().len()),
        (json!("1"), 2)
    );
}

#[test]
fn a_pin_that_was_edited_while_the_server_was_down_is_in_the_history() {
    let mut site = Site::serving(&["dev: deployment"]);
    site.tag("1");
    site.await_run("dev delivery 1", "pass");
    site.kill();
    site.pull();
    site.pin("dev", "web", "HEAD");
    site.push();
    site.start();
    site.await_run("dev pin HEAD", "finished");
    site.towpath("history").ok().says("by hand").says("from 1 to HEAD");
    assert_eq!(site.runs("").len(), 2);
}
