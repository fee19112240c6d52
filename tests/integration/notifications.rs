//! Tests the notifications that a server sends to Slack and other receivers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;

use crate::support::*;

#[test]
fn each_kind_of_news_arrives_signed_and_chosen_and_a_dead_receiver_delays_nothing() {
    let is_up = Arc::new(AtomicBool::new(false));
    let asked = is_up.clone();
    let hook = Http::serve(move |_| Answer::new(if asked.load(Ordering::SeqCst) { 204 } else { 503 }, ""));
    let slack = Http::serve(|_| Answer::new(200, "ok"));
    let mut site =
        Site::new(&["dev: deployment, evaluation {timeframe: 1s}, undo", "production: approval, deployment"]);
    site.write(
        "project.yaml",
        "notifications:\n- {secret: PROJECT-hook, format: webhook}\n- {secret: PROJECT-slack, format: slack, stages: [production], events: [approval, gate]}\n",
    );
    site.objective("vector(1)");
    site.push();
    site.start();
    let secret = |name: &str, url: &str| {
        site.kubectl(&format!("create secret generic PROJECT-{name} -n towpath-system --from-literal url={url}/T0P-SECRET --from-literal secret=whsec_a2V5")).ok()
    };
    secret("hook", &hook.url);
    secret("slack", &slack.url);
    site.tag("1@<channel>");
    site.await_run("production delivery 1@<channel>", "waitingForApproval");
    site.objective("vector(99)");
    site.tag("2");
    site.await_run("dev undo 2", "pass");
    site.kubectl("delete configmap web").ok();
    site.pull();
    site.service("store", &[volume_claim("data", "none")]);
    site.push();
    eventually("the claim is there", || site.has("pvc/data"));
    site.remove_service("store");
    site.push();
    eventually("all is on record", || {
        ["hold.waiting", "drift.repaired"]
            .iter()
            .all(|kind| site.towpath("history --events --limit 100").stdout.contains(kind))
    });
    assert!(site.server().log().contains("a notification waits") && !site.server().log().contains("T0P-SECRET"));

    site.kill();
    is_up.store(true, Ordering::SeqCst);
    site.start();
    let arrived =
        || hook.seen().into_iter().filter(|(_, code)| *code == 204).map(|(request, _)| request).collect::<Vec<_>>();
    eventually("the queue is sent", || arrived().len() >= 5);
    let mut kinds: Vec<String> =
        arrived().iter().map(|request| request.json()["type"].as_str().unwrap().to_owned()).collect();
    kinds[3..].sort();
    assert_eq!(kinds, ["approval.waiting", "gate.failed", "rollback.finished", "drift.repaired", "hold.waiting"]);
    for request in arrived() {
        let signed =
            format!("{}.{}.{}", request.header("webhook-id"), request.header("webhook-timestamp"), request.body);
        let signature = STANDARD.decode(request.header("webhook-signature").strip_prefix("v1,").unwrap()).unwrap();
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, b"key"), signed.as_bytes(), &signature).unwrap();
    }
    let texts: Vec<String> =
        slack.seen().iter().map(|(request, _)| request.json()["text"].as_str().unwrap().to_owned()).collect();
    assert!(
        texts.len() == 1
            && texts[0]
                .starts_with(&site.fill("*Approval needed* in PROJECT/production/web 1@\u{200b}&lt;channel&gt;")),
        "{texts:?}"
    );
}
