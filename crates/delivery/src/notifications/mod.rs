//! Sends notifications to Slack and to webhooks. The queue is the history's own list of events, so no delivery waits
//! for a receiver.

mod bookmark;
mod message;
mod sender;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::bookmark::bookmark;
use self::sender::NotificationSender;
use crate::history::History;
use towpath_config::{NotificationSettings, Project};
use towpath_kube::Cluster;

pub struct Notifier {
    home: Arc<Cluster>,
    history: History,
    http: reqwest::Client,
    new_events: watch::Receiver<()>,
    senders: HashMap<NotificationSettings, AbortOnDropHandle<()>>,
}

impl Notifier {
    /// `new_events` must change whenever new events are stored.
    pub fn new(home: Arc<Cluster>, history: History, http: reqwest::Client, new_events: watch::Receiver<()>) -> Self {
        Self { home, history, http, new_events, senders: HashMap::new() }
    }

    /// Keeps one sender running for each of the project's destinations. A new sender starts after `last_event`.
    pub fn update_destinations(&mut self, project: &Project, last_event: i64) {
        for (settings, sender) in self.senders.extract_if(|settings, _| !project.notifications.contains(settings)) {
            drop(sender);
            // If the destination comes back, it must not get the events from the time in between.
            let history = self.history.clone();
            tokio::spawn(async move { history.set_notified(&bookmark(&settings), None).await });
        }
        for settings in &project.notifications {
            self.senders.entry(settings.clone()).or_insert_with(|| {
                let sender = NotificationSender {
                    home: self.home.clone(),
                    history: self.history.clone(),
                    http: self.http.clone(),
                    project: project.name.clone(),
                    settings: settings.clone(),
                };
                AbortOnDropHandle::new(tokio::spawn(sender.run(self.new_events.clone(), last_event)))
            });
        }
    }
}
