//! Tells people of what needs them. The queue is the history's own events, so no delivery waits for a receiver.

mod message;
mod sender;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::sender::NotificationSender;
use crate::history::History;
use towpath_config::{NotificationSettings, Project};
use towpath_kube::Cluster;

pub struct Notifier {
    home: Arc<Cluster>,
    history: History,
    http: reqwest::Client,
    news: watch::Receiver<()>,
    couriers: HashMap<NotificationSettings, AbortOnDropHandle<()>>,
}

impl Notifier {
    /// `news` must change whenever new events are stored.
    pub fn new(home: Arc<Cluster>, history: History, http: reqwest::Client, news: watch::Receiver<()>) -> Self {
        Self { home, history, http, news, couriers: HashMap::new() }
    }

    /// Has one courier for each of the project's destinations. A new one starts after the event `last_event`.
    pub fn update_destinations(&mut self, project: &Project, last_event: i64) {
        for (settings, courier) in self.couriers.extract_if(|settings, _| !project.notifications.contains(settings)) {
            drop(courier);
            // If it comes back, what has happened meanwhile is no news.
            let history = self.history.clone();
            tokio::spawn(async move { history.set_notified(&sender::bookmark(&settings), None).await });
        }
        for settings in &project.notifications {
            self.couriers.entry(settings.clone()).or_insert_with(|| {
                let (home, history, http) = (self.home.clone(), self.history.clone(), self.http.clone());
                let courier = NotificationSender {
                    home,
                    history,
                    http,
                    project: project.name.clone(),
                    settings: settings.clone(),
                };
                AbortOnDropHandle::new(tokio::spawn(courier.run(self.news.clone(), last_event)))
            });
        }
    }
}
