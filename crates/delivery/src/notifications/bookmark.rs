//! The name under which the history stores how far one destination's notifications have come.
//!
//! The name must stay the same from release to release. Otherwise an upgrade would lose the unsent notifications.

use towpath_config::{NotificationFormat, NotificationSettings, Topic};
use towpath_core::digest::Hasher;

pub fn bookmark(settings: &NotificationSettings) -> String {
    let topics: Vec<u8> = settings.events.iter().flatten().copied().map(topic_code).collect();
    let mut hasher = Hasher::default();
    hasher.part([format_code(settings.format)]).part(topics);
    for stage in settings.stages.iter().flatten() {
        hasher.part(stage);
    }
    format!("{} {}", settings.secret, hasher.finish().short(8))
}

fn format_code(format: NotificationFormat) -> u8 {
    match format {
        NotificationFormat::Slack => 0,
        NotificationFormat::Webhook => 1,
    }
}

fn topic_code(topic: Topic) -> u8 {
    match topic {
        Topic::Approval => 0,
        Topic::Hold => 1,
        Topic::Gate => 2,
        Topic::Rollback => 3,
        Topic::Drift => 4,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn bookmarks_are_those_of_the_first_release() {
        let events = ["approval", "hold", "gate", "rollback", "drift"];
        for (settings, expected) in [
            (json!({"secret": "chat", "format": "slack"}), "chat f0d278ea"),
            (json!({"secret": "ci", "format": "webhook", "events": events, "stages": ["dev", "prod"]}), "ci 64942902"),
        ] {
            assert_eq!(bookmark(&serde_json::from_value(settings).unwrap()), expected);
        }
    }
}
