//! Sends the events to one destination, in order, and at least once.

use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use tokio::sync::watch;

use super::bookmark::bookmark;
use super::message;
use crate::history::{Event, History};
use towpath_config::{NotificationFormat, NotificationSettings};
use towpath_core::backoff::Backoff;
use towpath_core::problem::{Problem, Result, root_cause};
use towpath_core::signing::Signer;
use towpath_io::outbound;
use towpath_kube::{Cluster, read_secret};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(300));
/// An older event is no longer worth a person's attention.
const MAX_EVENT_AGE: TimeDelta = TimeDelta::hours(24);
/// The sender pauses no longer than this, whatever a receiver's `Retry-After` says.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const EVENTS_PER_QUERY: u32 = 200;

pub struct NotificationSender {
    pub home: Arc<Cluster>,
    pub history: History,
    pub http: reqwest::Client,
    pub project: String,
    pub settings: NotificationSettings,
}

impl NotificationSender {
    /// Sends events for ever. A destination that has no bookmark yet starts after the event `first`.
    pub async fn run(self, mut new_events: watch::Receiver<()>, first: i64) {
        let mut backoff = RETRIES;
        let mut last_handled = None;
        loop {
            new_events.mark_unchanged();
            match self.send_next_batch(&mut last_handled, first).await {
                Ok(1..) => backoff.reset(),
                Ok(0) => {
                    let _ = new_events.changed().await;
                }
                Err(problem) => {
                    tracing::warn!("notifications wait: {problem}");
                    tokio::time::sleep(backoff.next_delay()).await;
                }
            }
        }
    }

    /// Sends the events that follow `last_handled`. Returns how many events it read.
    async fn send_next_batch(&self, last_handled: &mut Option<i64>, first: i64) -> Result<usize> {
        let bookmark = bookmark(&self.settings);
        let after = match *last_handled {
            Some(number) => number,
            None => {
                let number = self.history.notified(&bookmark).await?.unwrap_or(first);
                self.history.set_notified(&bookmark, Some(number)).await?;
                *last_handled.insert(number)
            }
        };
        let events = self.history.events_after(after, EVENTS_PER_QUERY).await?;
        for event in &events {
            let body = message::body(&self.settings, &self.project, event);
            if let Some(body) = &body {
                self.deliver(event, body.to_string()).await;
            }
            *last_handled = Some(event.number);
            if body.is_some() {
                self.history.set_notified(&bookmark, *last_handled).await?;
            }
        }
        Ok(events.len())
    }

    /// Retries one notification until it has arrived, is refused, or is too old.
    async fn deliver(&self, event: &Event, body: String) {
        let mut backoff = RETRIES;
        let destination = &self.settings.secret;
        while Utc::now() - event.time < MAX_EVENT_AGE {
            let (why, pause) = match self.send(event, &body).await {
                Ok(response) if response.status().is_success() => return,
                // Only these statuses are about the message itself. A wrong URL or secret can still be fixed.
                Ok(response) if matches!(response.status().as_u16(), 400 | 413 | 422) => {
                    return tracing::warn!(
                        destination,
                        "a notification is dropped: the receiver answers {}",
                        response.status()
                    );
                }
                Ok(response) => {
                    (format!("the receiver answers {}", response.status()), outbound::retry_after(response.headers()))
                }
                Err(problem) => (problem.to_string(), None),
            };
            tracing::warn!(destination, "a notification waits: {why}");
            tokio::time::sleep(backoff.next_delay().max(pause.unwrap_or_default().min(MAX_RETRY_AFTER))).await;
        }
        tracing::warn!(destination, "a notification is dropped, since it is over a day old");
    }

    /// Makes one request. The URL is a secret, and stays out of every error.
    async fn send(&self, event: &Event, body: &str) -> Result<reqwest::Response> {
        let secret = |key| read_secret(&self.home, &self.settings.secret, key);
        let mut request = self
            .http
            .post(secret("url").await?.trim())
            .header("content-type", "application/json")
            .timeout(REQUEST_TIMEOUT);
        if self.settings.format == NotificationFormat::Webhook {
            // The time distinguishes this event from one with the same number in a database that was lost.
            let id = format!("{}-{}-{}", self.project, event.number, event.time.timestamp());
            let now = Utc::now().timestamp().to_string();
            let mut signer = Signer::standard(secret("secret").await?.trim(), &id, &now);
            signer.add(body.as_bytes());
            request = request
                .header("webhook-id", id)
                .header("webhook-timestamp", now)
                .header("webhook-signature", signer.versioned());
        }
        let unsent = |error: reqwest::Error| {
            Problem::new(root_cause(&error.without_url())).hint("check the Secret's `url`, and that the receiver is up")
        };
        request.body(body.to_owned()).send().await.map_err(unsent)
    }
}
