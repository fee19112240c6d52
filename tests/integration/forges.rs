//! Tests pull requests against stand-ins for GitHub and GitLab, and the webhooks of all three forges.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;
use serde_json::json;

use crate::support::*;

/// Pushes a branch that sets `web`'s value to where the forge would keep it, and opens its pull request.
fn open_pull(site: &Site, forge: &StandIn, value: &str, is_from_fork: bool) -> (usize, String) {
    let branch = format!("branch-{}", forge.state().pulls.len());
    let head = site
        .branch(&branch, || site.write(&format!("services/web/manifests/{branch}.yaml"), &config_map(&branch, value)));
    let folder = if forge.state().is_gitlab { "merge-requests" } else { "pull" };
    let number = forge.state().pulls.len() + 1;
    site.git(&format!("push -q origin HEAD:refs/{folder}/{number}/head"));
    site.git("checkout -q main");
    (forge.open(&branch, &head, is_from_fork), head)
}

#[track_caller]
fn await_comment(forge: &StandIn, number: usize, text: &str) {
    eventually(
        &format!("the one comment says {text:?}"),
        || matches!(&forge.comments(number)[..], [one] if one.contains(text)),
    );
}

/// Runs plans, a permission and a promotion against one forge. On the way, the forge answers with lists of several
/// pages, a rate limit and a server error.
fn review_and_promote(kind: &str, prepare: impl FnOnce(&mut Site, &StandIn)) -> StandIn {
    let mut site = Site::new(&["dev: deployment", "production: deployment"]);
    let forge = StandIn::new(kind);
    site.pin("dev", "web", "HEAD");
    site.write("stages/production/stage.yaml", "promotion: pull-request\n");
    site.push();
    site.flags = format!("--interval 300ms --forge {kind} --forge-url {} --forge-repository shop/config", forge.api());
    prepare(&mut site, &forge);
    let (huge, _) = open_pull(&site, &forge, &"/close\n\n  ".repeat(40_000), false);
    let (invalid, invalid_head) = open_pull(&site, &forge, "'", false);
    let (fork, fork_head) = open_pull(&site, &forge, "theirs", true);
    forge.state().comments.extend(["one", "two", "three"].map(|text| (fork, "guest".to_owned(), text.to_owned())));
    forge.state().comments.push((fork, "guest".to_owned(), format!("/towpath allow {fork_head}")));
    forge.state().troubles.push_back(("POST", Answer::new(502, "<html>")));
    site.start();
    await_comment(&forge, huge, "Some detail is left out");
    await_comment(&forge, fork, "This comes from a fork");
    await_comment(&forge, invalid, "**Errors**");
    let has_status = |head: &str, state: &str, text: &str| {
        forge
            .state()
            .statuses
            .iter()
            .any(|found| found.0 == head && found.1.starts_with(state) && found.2.contains(text))
    };
    eventually("each has its status", || {
        has_status(&invalid_head, "fail", "branch-1.yaml:") && has_status(&fork_head, "success", "1 to create")
    });

    let reset = chrono::Utc::now().timestamp() + 1;
    let limited = match kind {
        "gitlab" => Answer::new(429, "Retry later").with("retry-after", 1),
        _ => Answer::new(403, json!({"message": "API rate limit exceeded"}))
            .with("x-ratelimit-remaining", 0)
            .with("x-ratelimit-reset", reset),
    };
    forge.state().troubles.push_back(("GET", limited));
    forge.state().comments.push((fork, "maintainer".to_owned(), format!("/towpath allow {fork_head}")));
    eventually("it is allowed", || !forge.comments(fork)[0].contains("from a fork"));

    site.tag("1.0.0");
    site.await_run("production delivery 1.0.0", "waitingForMerge");
    site.tag("1.1.0");
    site.await_run("production delivery 1.1.0", "waitingForMerge");
    eventually("the older promotion is closed", || forge.state().pulls[3].is_closed);
    let promotion = forge.state().pulls[4].clone();
    assert!(promotion.body.contains("`web` is new at `1.1.0`"), "{}", promotion.body);
    site.git("fetch -q origin");
    site.git(&format!("merge -q --squash origin/{}", promotion.branch));
    let commit = site.commit();
    let mut state = forge.state();
    site.git("push -q");
    state.pulls[4].is_closed = true;
    state.pulls[4].merge = Some(commit);
    drop(state);
    assert_eq!(site.await_run("production delivery 1.1.0", "pass")["tasks"][0]["actor"], "maintainer");
    let log = site.server().log();
    assert!(!log.contains("ERROR") && !log.contains("rate limit") && !log.contains(&forge.state().token), "{log}");
    assert!(forge.http.seen().iter().any(|(_, code)| *code == 304) && forge.state().troubles.is_empty());
    forge
}

#[test]
fn the_whole_journey_works_on_gitlab() {
    review_and_promote("gitlab", |site, forge| site.world.set("TOWPATH_FORGE_TOKEN", &forge.state().token));
}

#[test]
fn the_whole_journey_works_as_a_github_app_whose_token_expires() {
    let forge = review_and_promote("github", |site, forge| {
        site.run("openssl genrsa -traditional -out ../app.pem 2048").ok();
        site.run("openssl rsa -in ../app.pem -RSAPublicKey_out -outform DER -out ../app.der").ok();
        forge.state().app_key = Some(std::fs::read(site.home().join("app.der")).unwrap());
        forge.state().troubles.push_back(("PATCH", Answer::new(401, json!({"message": "Bad credentials"}))));
        site.world.set("TOWPATH_GITHUB_APP_ID", "42");
        site.world.set("TOWPATH_GITHUB_APP_KEY", "../app.pem");
    });
    assert_eq!(
        forge
            .http
            .seen()
            .iter()
            .filter(|(request, code)| request.path.ends_with("access_tokens") && *code == 201)
            .count(),
        2
    );
}

#[test]
fn a_ci_job_keeps_one_comment_with_no_server_and_no_cluster() {
    for kind in ["github", "gitlab"] {
        let mut site = Site::new(&["dev: deployment"]);
        let forge = StandIn::new(kind);
        site.pin("dev", "web", "HEAD");
        site.push();
        let (number, head) = open_pull(&site, &forge, "first", false);
        site.git(&format!("checkout -q {head}"));
        site.git("branch -q -D main");
        site.world.kubeconfig = "/nonexistent".to_owned();
        site.towpath("plan --offline --comment").fails().says("pass --forge");
        std::fs::write(site.home().join("event.json"), json!({"pull_request": {"number": number}}).to_string())
            .unwrap();
        forge.state().is_job_token = kind == "github";
        let variables = match kind {
            "github" => [
                ("GITHUB_API_URL", forge.api()),
                ("GITHUB_REPOSITORY", "shop/config".to_owned()),
                ("GITHUB_EVENT_PATH", "../event.json".to_owned()),
            ],
            _ => [
                ("CI_API_V4_URL", forge.api()),
                ("CI_MERGE_REQUEST_PROJECT_PATH", "shop/config".to_owned()),
                ("CI_MERGE_REQUEST_IID", number.to_string()),
            ],
        };
        for (name, value) in &variables {
            site.world.set(name, value);
        }
        site.world.set("TOWPATH_FORGE_TOKEN", "expired");
        site.towpath("plan --offline --comment")
            .fails()
            .says("401 Unauthorized: Bad credentials")
            .says("TOWPATH_FORGE_TOKEN");
        site.world.set("TOWPATH_FORGE_TOKEN", &forge.state().token);
        site.towpath("plan --offline --comment").ok().says("1 to create");
        await_comment(&forge, number, "+  value: first");
        site.write("stages/dev/stage.yaml", "namespace: Not A Label\n");
        site.commit();
        site.towpath("plan --offline --comment").fails();
        await_comment(&forge, number, "`.keptn/stages/dev/stage.yaml:1`");
    }
}

#[test]
fn a_webhook_needs_the_secret_and_is_only_a_hint() {
    let mut site = Site::new(&["dev: deployment"]);
    site.pin("dev", "web", "HEAD");
    site.push();
    site.flags = "--interval 1h".to_owned();
    site.start();
    let send = |site: &Site, headers: &str, body: &str| {
        site.curl(&format!("{headers} --data-binary @-"), "/webhook", body)
            .stdout
            .rsplit('\n')
            .next()
            .unwrap()
            .to_owned()
    };
    assert_eq!(send(&site, "-H x-gitlab-token:", "{}"), "403");
    site.world.set("TOWPATH_WEBHOOK_SECRET", WEBHOOK_SECRET);
    site.start();
    eventually("the first commit is applied", || !site.live("dev").is_null());

    let sign = |text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, WEBHOOK_SECRET.as_bytes()), text.as_bytes());
    let standard = |time: i64| {
        format!(
            "-H webhook-id:a -H webhook-timestamp:{time} -H webhook-signature:v1,{}",
            STANDARD.encode(sign(&format!("a.{time}.not JSON")))
        )
    };
    let now = chrono::Utc::now().timestamp();
    let hex = hex::encode(sign("not JSON"));
    let hub = format!("-H x-hub-signature-256:sha256={hex}");
    for (headers, body) in [
        ("", "{}"),
        ("-H x-gitlab-token:wrong", "{}"),
        (&hub, "another"),
        (&standard(now - 3600), "not JSON"),
        (&format!("-H x-token:{TOKEN}"), "{}"),
    ] {
        assert_eq!(send(&site, headers, body), "401", "{headers}");
    }
    assert_eq!(send(&site, &format!("{hub} -H content-length:99999999"), "x"), "413");
    for (round, headers) in
        [hub, format!("-H x-forgejo-signature:{hex}"), format!("-H x-gitlab-token:{WEBHOOK_SECRET}"), standard(now)]
            .iter()
            .enumerate()
    {
        site.manifests("web", &[config_map("web", &format!("round-{round}"))]);
        site.push();
        for _ in 0..5 {
            assert_eq!(send(&site, headers, "not JSON"), "202", "{headers}");
        }
        eventually("the push is applied", || site.live("dev") == format!("round-{round}"));
    }
    eventually("each was applied once", || site.server().log().matches("updated ConfigMap").count() == 4);
}

#[test]
fn on_github_and_gitlab_a_maintainer_cannot_allow_their_own_commit() {
    for kind in ["github", "gitlab"] {
        let mut site = Site::new(&["dev: deployment"]);
        let forge = StandIn::new(kind);
        site.pin("dev", "web", "HEAD");
        site.push();
        site.world.set("TOWPATH_FORGE_TOKEN", &forge.state().token);
        let (number, head) = open_pull(&site, &forge, "theirs", true);
        forge.state().comments.push((number, "maintainer".to_owned(), format!("/towpath allow {head}")));
        site.git(&format!("checkout -q {head}"));
        let api = forge.api();
        let job = format!(
            "plan -o markdown --offline --comment --pull-request {number} --forge {kind} --forge-url {api} --forge-repository shop/config"
        );

        site.towpath(&job).ok().omits("from a fork");
        forge.state().commits_of_maintainer.push(head);
        site.towpath(&job).ok().says("from a fork").says("Nor can the author or committer");
        site.towpath(&format!("{job} --forge-self-allow")).ok().omits("from a fork");
    }
}
