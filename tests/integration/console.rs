//! Tests the console: one journey in real Chromium, and the other actions and the access checks by plain HTTP.

use serde_json::{Value, json};

use crate::support::*;

/// Returns a function that opens the project's pages as someone whose only role is in one stage.
fn limited_to(site: &Site, role: &str, stage: &str) -> impl Fn(&str) -> Run {
    let wish = json!({"name": role, "role": role, "stages": [stage]});
    let made = site.api("POST /api/v1/projects/PROJECT/tokens", &wish).1;
    site.curl(&format!("-c ../{role} -d token={}", made["token"].as_str().unwrap()), "/sign-in", "").says("\n303");
    move |path: &str| site.curl(&format!("-b ../{role}"), &format!("/p/PROJECT/{path}"), "")
}

#[test]
fn in_chromium_a_person_signs_in_approves_rolls_back_and_adds_a_stage() {
    let mut site = Site::new(&["dev: deployment, evaluation {timeframe: 1s}", "production: approval, deployment"]);
    site.objective("vector(1)");
    site.push();
    site.start();
    let mut journey = site.command("node");
    journey
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/journey.js"))
        .env("TOWPATH_TEST_PROJECT", &site.project);
    journey.envs(std::env::var("TOWPATH_CHROMIUM").map(|path| ("TOWPATH_CHROMIUM", path)));
    run(&mut journey, "").ok().says("The journey passed.");
}

#[test]
fn nothing_is_shown_without_a_session_and_nothing_is_done_without_its_form() {
    let mut site = Site::serving(&["dev: deployment"]);
    site.curl("-i", "/p/PROJECT/history", "").says("location: /sign-in?next=%2Fp%2F").says("default-src 'none'");
    site.curl("-i -d token=wrong", "/sign-in", "").says("\n401").omits("set-cookie");
    let sign_in = format!("-i -d token={TOKEN}&next=//example.com -H x-forwarded-proto:https");
    site.curl(&sign_in, "/sign-in", "").says("location: /\r").says("HttpOnly; SameSite=Lax; Secure").omits(TOKEN);

    let csrf = Browser::sign_in(&site).csrf;
    let suspend = "/p/PROJECT/actions/suspend";
    let form = format!("-b ../cookies -d reason=x&csrf={csrf}");
    site.curl("-b ../cookies -d reason=x&csrf=guess", suspend, "").says("\n403");
    for foreign in ["sec-fetch-site:cross-site", "sec-fetch-site:same-site", "origin:http://example.com"] {
        site.curl(&format!("{form} -H {foreign}"), suspend, "").says("\n403");
    }
    assert_eq!(site.api("GET /api/v1/projects/PROJECT/board", &Value::Null).1["suspensions"], json!([]));
    site.curl("-b ../cookies", "/api/v1/projects", "").says("\n401");
    for (path, code) in [("?page=x", 400), ("?only=odd", 400), ("runs/none", 404), ("services/none", 404), ("odd", 404)]
    {
        site.curl("-b ../cookies", &format!("/p/PROJECT/{path}"), "")
            .says("Go to the board")
            .says(&format!("\n{code}"));
    }

    site.start();
    site.curl("-b ../cookies", "/p/PROJECT", "").says("\n200");
    site.curl(&form, "/sign-out", "").says("\n303");
    site.curl("-b ../cookies", "/p/PROJECT", "").says("\n303");
}

#[test]
fn each_action_on_a_delivery_says_what_it_will_change_and_then_does_it() {
    let site = Site::serving(&["dev: deployment", "production: approval, deployment, undo"]);
    let browser = Browser::sign_in(&site);
    let waiting = |version: &str| {
        site.tag(version);
        site.await_run(&format!("production delivery {version}"), "waitingForApproval")["id"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    browser.act("reject", &[("run", &waiting("1.0.0"))], "That starts <b>undo</b>");
    site.await_run("production delivery 1.0.0", "fail");
    let run = waiting("1.1.0");
    browser.act("pause", &[("run", &run)], "No further task starts");
    browser.act("continue", &[("run", &run)], "The run goes on with <b>deployment</b>");
    browser.act("abort", &[("run", &run)], "production stays without web");
    site.await_run("production delivery 1.1.0", "aborted");
    browser.submit("actions/approve", &[("run", &run)]).says("no approval waits").says("\n422");

    browser.act("deploy", &[("service", "web"), ("version", "1.0.0"), ("stage", "dev")], "-  value: 1.1.0");
    eventually("the old version is back", || site.live("dev") == "1.0.0");
    let stale = [("service", "web"), ("stage", "dev"), ("from", "1.1.0")];
    browser.submit("actions/rollback", &stale).says("has 1.0.0 by now").says("\n422");
    assert_eq!(site.runs("--stage production --open").len(), 0);

    let deployer = limited_to(&site, "deployer", "dev");
    for path in ["?stage=production", "history?stage=production", "history?tab=workflows&stage=production"] {
        deployer(path).says("\n200");
    }
    deployer(&format!("runs/{run}")).says("Timeline").says("\n200");
    deployer("services/web?tab=objects&stage=production").says("viewer in stage production");
    deployer("services/web?tab=compare").says("No difference").omits("viewer in stage");
    deployer("services/web")
        .says("actions&#x2f;deploy?")
        .says("actions&#x2f;suspend?")
        .omits("needs the role deployer in dev");
    deployer("").says("Suspend project needs the role deployer in every stage.");
    deployer("actions/suspend?stage=production").says("This needs the role deployer in production.");
    deployer("shipyard").says("Editing needs the role admin.").omits("<textarea");
}

#[test]
fn an_approval_that_would_be_refused_is_not_offered() {
    let mut site = Site::new(&["dev: deployment", "production: approval, deployment"]);
    site.write("stages/production/stage.yaml", "separateApprover: true\n");
    site.push();
    site.start();
    site.tag("1.0.0");
    let run = site.await_run("production delivery 1.0.0", "waitingForApproval");
    let run = run["id"].as_str().unwrap();
    let browser = Browser::sign_in(&site);
    for path in ["", "services/web", &format!("runs/{run}")] {
        browser.open(path).says("an approver who is known by name").omits("actions/approve");
    }
    browser.open(&format!("actions/approve?run={run}")).says("known by name").omits(">Approve</button>");
    limited_to(&site, "approver", "production")("").says("actions&#x2f;approve").omits("needs an approver");
}

#[test]
fn a_suspension_and_a_hold_show_their_plans_with_secrets_masked() {
    let mut site = Site::new(&["dev: deployment", "production: approval, deployment"]);
    let objects = |password: &str| [config_map("web", password), secret("login", &format!("password: {password}"))];
    site.service("web", &objects("first-hunter2"));
    site.service("files", &[volume_claim("data", "none")]);
    site.push();
    site.start();
    let browser = Browser::sign_in(&site);
    let web = [("stage", "dev"), ("service", "web"), ("reason", "by hand")];
    eventually("it is applied", || site.has("secret/login") && site.has("persistentvolumeclaim/data"));

    browser.act("suspend", &web, "stops changing web in dev");
    browser.await_text("?only=suspended", "id=\"service-web\"").says("by hand").omits("id=\"service-files\"");
    site.service("web", &objects("second-hunter2"));
    site.remove_service("files");
    site.push();
    browser.await_text("services/web?tab=plan", "Secret PROJECT-dev/login").says("***").omits("hunter2");
    browser.open("services/web?tab=objects").says("login").omits("hunter2");
    assert_eq!(site.value("web"), "first-hunter2");
    browser.act("resume", &web, "2 to update");
    eventually("it is synced", || site.value("web") == "second-hunter2");

    browser.await_text("", "actions/confirm");
    let board = site.api("GET /api/v1/projects/PROJECT/board", &Value::Null).1;
    let hold = board["attention"]["holds"][0]["hold"].as_str().unwrap();
    let outsider = limited_to(&site, "approver", "production");
    outsider(&format!("actions/confirm?hold={hold}")).says("viewer in stage dev").omits("no longer in the way");
    outsider("").says("Review needs the role approver in dev.").omits("actions&#x2f;confirm");
    outsider("services/web?tab=plan").says("leaves out dev").omits("The cluster equals Git");
    browser.submit("actions/confirm", &[("hold", "0000000000")]).says("\n404");
    browser.act("confirm", &[("hold", hold)], "PersistentVolumeClaim PROJECT-dev/data");
    eventually("the claim is deleted", || !site.has("persistentvolumeclaim/data"));
    browser.open("history?tab=events").says("admin confirmed").says("admin resumed dev/web");
}

#[test]
fn trouble_is_traced_to_a_pod_and_a_log_is_shown_live_and_archived() {
    if !has_node() {
        return;
    }
    let mut site = Site::new(&["dev: deployment, test"]);
    let step = json!({"name": "try", "image": "busybox:1.35", "script": "echo '<i>tried</i>'; sleep 600"});
    site.write("workflows/test.yaml", &json!({"steps": [step]}).to_string());
    let unset = "env: [{name: A, valueFrom: {configMapKeyRef: {name: absent, key: a}}}]";
    site.service("broken", &[workload("Deployment", "broken", "", unset)]);
    site.push();
    site.start();
    site.tag("1.0.0");
    let browser = Browser::sign_in(&site);
    browser.await_text("services/broken?tab=objects", "configmap &quot;absent&quot; not found");
    browser.await_text("services/broken?tab=objects", "Scheduled").says(">ReplicaSet<").says(">Pod<");
    browser.await_text("?only=failing", "id=\"service-broken\"").says("Needs a person");

    let run = site.await_run("dev delivery 1.0.0", "running")["id"].as_str().unwrap().to_owned();
    browser.await_text(&format!("runs/{run}"), "&lt;i&gt;tried").says("Live");
    browser.act("abort", &[("run", &run)], "keeps <b>1.0.0</b>");
    browser.await_text(&format!("runs/{run}"), "Archived").says("&lt;i&gt;tried");
    site.kill();
    site.kubectl("delete deployment broken --wait=false").ok();
}

#[test]
fn the_shipyard_is_saved_by_commit_or_pull_request_and_never_over_another_edit() {
    let mut site = Forged::new(&["dev: deployment", "trial: deployment"], |_| {});
    site.start();
    site.tag("1.0.0");
    site.await_run("trial delivery 1.0.0", "pass");
    let browser = Browser::sign_in(&site);
    let revision = field(&browser.open("shipyard"), "basedOn");
    let text = site.read("shipyard.yaml");
    let based_on = ("basedOn", revision.as_str());
    let broken = text.replace("name: trial", "name: Tri_al");
    browser
        .submit("shipyard", &[based_on, ("text", &broken)])
        .says("shipyard.yaml:13")
        .says("Tri_al # a stage")
        .says("\n422");

    let removal = [based_on, ("change", "remove"), ("stage", "trial")];
    browser
        .submit("shipyard", &removal)
        .says("what runs in trial will be deleted")
        .says("verb-delete")
        .omits("this commit");
    let saving = |how| [&removal[..], &[("save", how)]].concat();
    browser.submit("shipyard", &saving("pull-request")).says("The pull request is open");
    assert_eq!(site.pull_request(1)["title"], "Remove stage trial");
    assert!(site.has("configmap/web -n PROJECT-trial"));

    site.write("shipyard.yaml", &format!("{text}# Theirs.\n"));
    site.push();
    for how in ["commit", "pull-request"] {
        browser.submit("shipyard", &saving(how)).says("nothing was saved").says("\n409");
    }
    let newest = field(&browser.open("shipyard"), "basedOn");
    browser
        .submit("shipyard", &[("basedOn", &newest), ("change", "remove"), ("stage", "trial"), ("save", "commit")])
        .says("\n303");
    site.pull();
    assert!(!site.read("shipyard.yaml").contains("trial") && !site.path("stages/trial").exists());
    let commits = format!("href=\"{}/commit/", site.fill(&site.gitea.url()).trim_end_matches(".git"));
    browser.open("history?stage=trial").says("web 1.0.0").says(">removed<");
    browser.open("services/web").says(&commits).omits(&site.gitea.token);
}

#[test]
fn an_edit_that_was_overtaken_is_merged_with_the_other_and_never_replaces_it() {
    let site = Site::serving(&["dev: deployment"]);
    let browser = Browser::sign_in(&site);
    let revision = field(&browser.open("shipyard"), "basedOn");
    let text = site.read("shipyard.yaml");
    site.write("shipyard.yaml", &format!("{text}# Theirs.\n"));
    site.push();
    let merge = |based_on: &str, text: &str| {
        browser.submit("shipyard", &[("basedOn", based_on), ("text", text), ("rebase", "newest")])
    };

    let mine = text.replace("# Ours.", "# Mine.");
    merge(&revision, &format!("{text}# Mine.\n")).says("changed the same lines").says("# Theirs.").omits("Commit<");
    merge("unknown", &mine).says("changed the same lines").says("# Theirs.").omits("Commit<");
    let preview = merge(&revision, &mine).says("merged with theirs");
    let merged = field(&preview, "text").replace("&#x2f;", "/");
    let form = [("basedOn", &*field(&preview, "basedOn")), ("text", &merged), ("save", "commit")];
    browser.submit("shipyard", &form).says("\n303");
    assert_eq!(site.pushed("shipyard.yaml"), format!("{mine}# Theirs.\n"));
}

#[test]
fn signing_in_again_in_the_middle_of_an_action_keeps_what_it_is_about() {
    let site = Site::serving(&["dev: deployment"]);
    let sent = site.curl("-i -d csrf=old&stage=dev&service=web&reason=incident", "/p/PROJECT/actions/suspend", "");
    let location = sent.stdout.lines().find_map(|line| line.strip_prefix("location: /sign-in?")).unwrap().trim();
    let page = site.curl(&format!("-L -c ../cookies -d token={TOKEN}&{location}"), "/sign-in", "");
    assert_eq!(["stage", "service", "reason"].map(|name| field(&page, name)), ["dev", "web", "incident"]);
    page.omits("the whole project");
}

#[test]
fn infrastructure_shows_claims_and_errors_and_a_saved_plan_is_confirmed() {
    let second = Second::take();
    let mut site = Site::new(&["dev: deployment"]);
    site.world.kubeconfig = second.kubeconfig.clone();
    site.world.set("TOWPATH_TERRAFORM_RUNNER", "local");
    let module = |site: &Site, body: &str| {
        site.write("services/db/terraform/main.tf", &format!("resource \"terraform_data\" \"db\" {{\n{body}\n}}\n"));
        site.push();
    };
    site.pin("dev", "db", "HEAD");
    let class = custom_resource(
        "ClusterClass",
        "name: PROJECT-pool",
        "maximum: 3, terraformModulePath: .keptn/services/db/terraform",
    );
    site.write("cluster-classes/pool.yaml", &class);
    module(&site, "nonsense = 0");
    site.start();
    let browser = Browser::sign_in(&site);
    browser.await_text("infrastructure/PROJECT-dev/db", "<h2>Errors").says("Unsupported argument");
    module(&site, "triggers_replace = 1");
    browser.await_text("infrastructure/PROJECT-dev/db", "Completed").says("terraform_data.db");
    let wish = "secret: wish, clusterLabels: {matchLabels: {size: none}}, lifetime: 90m";
    site.kubectl_with("apply", &[custom_resource("ClusterClaim", "name: PROJECT-wish", wish)]);
    browser.await_text("infrastructure", "PROJECT-wish").says("90m").says("0 of at most 3");

    module(&site, "triggers_replace = 2");
    browser.await_text("infrastructure", "replace terraform_data.db");
    let hold = site.get("terraformstate/db")["status"]["hold"]["id"].as_str().unwrap().to_owned();
    browser.act("confirm", &[("hold", &hold)], "replace terraform_data.db");
    browser.await_text("infrastructure/PROJECT-dev/db", "Completed");

    // Clean up, or the controllers of the next test on this cluster would reconcile what is left.
    browser.act("suspend", &[("reason", "the end")], "the whole project");
    browser.await_text("", "Syncing is suspended");
    site.kubectl("delete --timeout 100s terraformstate/db").ok();
    site.kubectl("delete --timeout 100s clusterclaim/PROJECT-wish").ok();
    site.kubectl("delete --timeout 100s clusterclass/PROJECT-pool -n towpath-system").ok();
}
