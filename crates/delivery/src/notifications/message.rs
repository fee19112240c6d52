//! Which events go to a destination, and how they read there.

use serde_json::{Value, json};

use crate::history::Event;
use towpath_config::{NotificationFormat, NotificationSettings, Topic};

const MAX_MESSAGE_LENGTH: usize = 1500;

fn topic(event: &Event) -> Option<(Topic, &'static str)> {
    Some(match event.kind.as_str() {
        "approval.waiting" | "pull-request.waiting" => (Topic::Approval, "Approval needed"),
        "hold.waiting" => (Topic::Hold, "Held"),
        "gate.failed" => (Topic::Gate, "Gate failed"),
        "rollback.waiting" => (Topic::Rollback, "Urgent: a rollback needs a merge"),
        "rollback.finished" => (Topic::Rollback, "Rollback"),
        "drift.repaired" => (Topic::Drift, "Drift repaired"),
        _ => return None,
    })
}

/// `None` for an event that the destination has not asked for.
pub fn body(settings: &NotificationSettings, project: &str, event: &Event) -> Option<Value> {
    let (topic, title) = topic(event)?;
    let is_wanted = settings.events.as_ref().is_none_or(|wanted| wanted.contains(&topic))
        && settings
            .stages
            .as_ref()
            .is_none_or(|stages| event.stage.as_ref().is_some_and(|stage| stages.contains(stage)));
    if !is_wanted {
        return None;
    }
    Some(match settings.format {
        NotificationFormat::Webhook => {
            json!({"type": event.kind, "timestamp": event.time, "project": project, "data": event})
        }
        NotificationFormat::Slack => {
            let place: Vec<&str> =
                [Some(project), event.stage.as_deref(), event.service.as_deref()].into_iter().flatten().collect();
            let subject = format!("{} {}", place.join("/"), event.version.as_deref().unwrap_or(""));
            let message: String = event.message.chars().take(MAX_MESSAGE_LENGTH).collect();
            json!({"text": format!("*{title}* in {}: {}", inert(subject.trim()), inert(&message)), "unfurl_links": false})
        }
    })
}

/// Disarms mentions and links. Slack's need `<`, and Mattermost's only `@` or Markdown's brackets.
fn inert(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(").replace(char::is_control, " ")
}
