//! What comes in over HTTP.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Target;
use towpath_core::signing::Signer;
use towpath_core::sources::AllowedSource;
use towpath_delivery::authoring::{Image, Setting};
use towpath_delivery::cloudevents::{CloudEvent, Meaning, task_of};
use towpath_forge::webhook::Proof;
use towpath_server::api::alerts::ReceiveAlerts;

const SECRET: &str = "whsec_c2VjcmV0";
const BODY: &str = r#"{"ref": "refs/heads/main"}"#;

/// Each case is headers, an empty line and a body. Only the signed body, or the token, passes.
pub fn webhooks() -> Target {
    let now = chrono::Utc::now().timestamp().to_string();
    let (mut plain, mut standard) = (Signer::plain(SECRET), Signer::standard(SECRET, "id", &now));
    [&mut plain, &mut standard].into_iter().for_each(|signer| signer.add(BODY.as_bytes()));
    let seeds = [
        format!("x-hub-signature-256: sha256={}\n\n{BODY}", plain.hex()),
        format!("webhook-id: id\nwebhook-timestamp: {now}\nwebhook-signature: v1,a {}\n\n{BODY}", standard.versioned()),
        format!("x-gitlab-token: {SECRET}\n\n{BODY}"),
    ];
    Target::new(&seeds, &["x-gitea-signature", "sha256=", "v1,", ": "], |request| {
        let request = String::from_utf8_lossy(request);
        let (head, body) = request.split_once("\n\n").unwrap_or((&request, ""));
        let header = |line: &str| {
            let (name, value) = line.split_once(": ")?;
            Some((HeaderName::from_bytes(name.as_bytes()).ok()?, HeaderValue::from_bytes(value.as_bytes()).ok()?))
        };
        let headers: HeaderMap = head.lines().take(100).filter_map(header).collect();
        let Some(mut proof) = Proof::offered(&headers, SECRET) else { return };
        body.as_bytes().chunks(7).for_each(|chunk| proof.add(chunk));
        assert!(!proof.holds() || body == BODY || headers.get("x-gitlab-token").is_some_and(|token| token == SECRET));
    })
}

/// The bodies of Keptn's events, and of Alertmanager's webhook.
pub fn events() -> Target {
    let seeds = [
        r#"{"type":"sh.keptn.event.dev.delivery.triggered","source":"ci","shkeptncontext":"c","data":{"service":"web","labels":{"version":"1"},"configurationChange":{"values":{}}}}"#,
        r#"{"type":"sh.keptn.event.test.finished","triggeredid":"t","data":{"status":"succeeded","result":"pass","message":"m","test":[1]}}"#,
        r#"{"type":"sh.keptn.event.test.status.changed","data":"text"}"#,
        r#"{"project":"p","alerts":[{"status":"firing","labels":{"stage":"dev"},"startsAt":"2026-01-01T00:00:00Z"}]}"#,
    ];
    Target::new(
        &seeds,
        &["null", "[]", "{}", "[", ".", "triggered", "started", "version", "\\ud800", "\\u0000"],
        |body| {
            let _ = serde_json::from_slice::<ReceiveAlerts>(body);
            let Ok(event) = serde_json::from_slice::<CloudEvent>(body) else { return };
            assert!(task_of(&event.kind).is_none_or(|task| task.len() <= 200));
            if let Ok(Meaning::Trigger(order)) = event.meaning("someone") {
                assert!(order.actor == "someone" && order.reason.len() < 1000 && event.kind.ends_with(".triggered"));
            }
        },
    )
}

/// The texts of a publication.
pub fn flags() -> Target {
    let seeds = [
        "a.b[0].c\\.d=1",
        "a=\"x,y=z\"",
        "example.com:5000/a/b:1.0@sha256:0123456789abcdef",
        "https://u:p@example.com/a/",
    ];
    Target::of_text(&seeds, &["[", "]", "=", ",", ".", ":", "@", "/", "://", "%2e"], |text| {
        let _ = (text.parse::<Setting>(), text.parse::<AllowedSource>());
        assert!(text.parse::<Image>().ok().is_none_or(|image| !image.as_str().contains(char::is_whitespace)));
        assert!(!towpath_core::redact::url(&format!("https://u:Zq7Marker@{text}")).contains("Zq7Marker"));
    })
}
