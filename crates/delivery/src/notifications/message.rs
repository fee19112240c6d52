//! Selects the events that go to a destination, and formats them for it.

use serde_json::{Value, json};

use crate::history::{Event, EventKind};
use towpath_config::{NotificationFormat, NotificationSettings, Topic};

const MAX_MESSAGE_LENGTH: usize = 1500;

/// The events that people can be notified of, each with its topic and its title in Slack.
const NOTIFIED_EVENTS: [(EventKind, Topic, &str); 7] = [
    (EventKind::ApprovalWaiting, Topic::Approval, "Approval needed"),
    (EventKind::PullRequestWaiting, Topic::Approval, "Approval needed"),
    (EventKind::HoldWaiting, Topic::Hold, "Held"),
    (EventKind::GateFailed, Topic::Gate, "Gate failed"),
    (EventKind::RollbackWaiting, Topic::Rollback, "Urgent: a rollback needs a merge"),
    (EventKind::RollbackFinished, Topic::Rollback, "Rollback"),
    (EventKind::DriftRepaired, Topic::Drift, "Drift repaired"),
];

/// Returns the request's body, or `None` for an event that the destination has not subscribed to.
pub fn body(settings: &NotificationSettings, project: &str, event: &Event) -> Option<Value> {
    let (_, topic, title) = NOTIFIED_EVENTS.into_iter().find(|(kind, ..)| event.is_any(&[*kind]))?;
    let wants_topic = settings.events.as_ref().is_none_or(|topics| topics.contains(&topic));
    let wants_stage = match &settings.stages {
        Some(stages) => event.stage.as_ref().is_some_and(|stage| stages.contains(stage)),
        None => true,
    };
    if !wants_topic || !wants_stage {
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
            json!({"text": format!("*{title}* in {}: {}", escape(subject.trim()), escape(&message)), "unfurl_links": false})
        }
    })
}

/// Keeps a text from mentioning people or forming links. Slack uses `<` for both, and Mattermost uses `@` and Markdown.
fn escape(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(").replace(char::is_control, " ")
}
