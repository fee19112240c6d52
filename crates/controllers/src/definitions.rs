//! Notices when someone deletes a custom resource definition that the controllers need, and installs it again.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;

use towpath_core::backoff::Backoff;
use towpath_core::object::Object;
use towpath_core::problem::Result;
use towpath_kube::{Cluster, Query, Resource, WatchEvent, install_all};

fn name_of(resource: &Resource) -> String {
    format!("{}.{}", resource.plural, resource.group_kind().group)
}

/// Returns the UID of the kind's custom resource definition, or `None` if that is gone or is being deleted.
pub async fn uid(home: &Cluster, resource: &Resource) -> Result<Option<String>> {
    let definition = home.objects(Resource::definitions()).get("", &name_of(resource)).await?;
    Ok(definition.filter(|definition| !definition.is_terminating()).map(|definition| definition.uid().to_owned()))
}

pub async fn keep_installed(home: &Cluster) -> Infallible {
    let missing = Notify::new();
    let watch = async |resource: Resource| {
        let fields = format!("metadata.name={}", name_of(&resource));
        let query = Query { fields, metadata_only: true, ..Query::default() };
        let mut is_listed = false;
        let note = |seen| match seen {
            WatchEvent::Listing => is_listed = false,
            WatchEvent::Present(_) => is_listed = true,
            WatchEvent::Listed { .. } if !is_listed => missing.notify_one(),
            WatchEvent::Gone(_) => missing.notify_one(),
            WatchEvent::Listed { .. } | WatchEvent::Interrupted => {}
        };
        home.follow(&Resource::definitions(), &query, None, note).await
    };
    let install = async {
        loop {
            missing.notified().await;
            tracing::warn!("one of Towpath's custom resource definitions was deleted, and is installed again");
            let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
            while let Err(problem) = install_all(home).await {
                tracing::warn!("{problem}");
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    };
    let kinds = [Resource::terraform_states(), Resource::cluster_classes(), Resource::cluster_claims()];
    let (never, _) = tokio::join!(install, join_all(kinds.map(watch)));
    never
}
