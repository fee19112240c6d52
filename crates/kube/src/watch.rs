//! Follows changes to a kind for as long as anyone listens, through lost connections and expired versions.

use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use serde_json::Value;

use super::api::{REQUEST_TIMEOUT, throttling_delay};
use super::{ApiError, Cluster, Query, Resource};
use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::root_cause;

/// The server sends a bookmark about once a minute, so a longer silence is a dead connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(150);

pub enum WatchEvent {
    /// A full list follows, as `Present`, up to `Listed`.
    Listing,
    Listed {
        version: String,
    },
    Present(Value),
    Gone(Value),
    Interrupted,
}

impl Cluster {
    /// Reports a full list as watch events, and returns the version to watch from.
    pub async fn list_as_watch_events(
        &self,
        resource: &Resource,
        query: &Query,
        on_event: &mut (impl FnMut(WatchEvent) + Send),
    ) -> Result<String, ApiError> {
        on_event(WatchEvent::Listing);
        let version = self.list_each(resource, query, |object| on_event(WatchEvent::Present(object))).await?;
        on_event(WatchEvent::Listed { version: version.clone() });
        Ok(version)
    }

    /// Watches a kind, and never returns. If there is no `version` to resume from, it starts with a list.
    pub async fn follow(
        &self,
        resource: &Resource,
        query: &Query,
        mut version: Option<String>,
        mut on_event: impl FnMut(WatchEvent) + Send,
    ) {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        loop {
            let started = tokio::time::Instant::now();
            let outcome = match &mut version {
                Some(version) => self.watch(resource, query, version, &mut on_event).await,
                None => {
                    self.list_as_watch_events(resource, query, &mut on_event).await.map(|listed| version = Some(listed))
                }
            };
            if started.elapsed() > Duration::from_secs(10) {
                backoff.reset();
            }
            if let Err(error) = outcome {
                // The server may have been restored from a backup, so no version survives a failure.
                version = None;
                if !error.is(410) {
                    tracing::debug!(kind = %resource.kind, "a watch broke: {}", error.message);
                    on_event(WatchEvent::Interrupted);
                }
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    }

    async fn watch(
        &self,
        resource: &Resource,
        query: &Query,
        version: &mut String,
        on_event: &mut (impl FnMut(WatchEvent) + Send),
    ) -> Result<(), ApiError> {
        let started = tokio::time::Instant::now();
        let path =
            format!("{}&watch=true&allowWatchBookmarks=true&resourceVersion={version}", resource.selection(query));
        let open =
            tokio::time::timeout(REQUEST_TIMEOUT, self.open(Method::GET, &path, "application/json", Vec::new(), None));
        let (head, mut body) = open.await.map_err(|_| self.no_answer("timed out"))??.into_parts();
        if head.status == 429
            && let Some(delay) = throttling_delay(head.status.as_u16(), &head.headers)
        {
            on_event(WatchEvent::Interrupted);
            tokio::time::sleep(delay).await;
        }
        if !head.status.is_success() {
            return Err(ApiError::of_status(head.status.as_u16(), &Value::Null));
        }
        let mut line = Vec::new();
        while let Ok(Some(frame)) = tokio::time::timeout(IDLE_TIMEOUT, body.frame()).await {
            let frame = frame.map_err(|error| self.no_answer(&root_cause(&error)))?;
            for piece in frame.data_ref().into_iter().flat_map(|data| data.split_inclusive(|byte| *byte == b'\n')) {
                line.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                let mut event: Value = serde_json::from_slice(&std::mem::take(&mut line))
                    .map_err(|_| self.no_answer("not with events"))?;
                let object = event.remove("/object").unwrap_or_default();
                if event.text("/type") == "ERROR" {
                    return Err(ApiError::of_status(object.number("/code").unwrap_or(500) as u16, &object));
                }
                object.resource_version().clone_into(version);
                match event.text("/type") {
                    "DELETED" => on_event(WatchEvent::Gone(object)),
                    "BOOKMARK" => {}
                    _ => on_event(WatchEvent::Present(object)),
                }
            }
        }
        // A server that hangs up at once must not be asked again at once.
        tokio::time::sleep_until(started + Duration::from_secs(1)).await;
        Ok(())
    }
}
