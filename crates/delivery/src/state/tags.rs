//! Tells new tags from those that were there before, and notices one that is moved or deleted.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use crate::authoring::NO_DELIVERY;
use crate::history::{Event, EventKind, SeenTag};
use towpath_config::Version;
use towpath_git::Snapshot;

pub struct NewVersion {
    pub service: String,
    pub version: Version,
    pub maker: String,
}

#[derive(Default)]
pub struct TagChanges {
    /// Each service's older versions first.
    pub new_versions: Vec<NewVersion>,
    pub changed: BTreeMap<String, SeenTag>,
    pub events: Vec<Event>,
}

/// A tag that is the same in `before` was looked at then, and is passed over.
pub fn compare(seen: &BTreeMap<String, SeenTag>, before: Option<&Snapshot>, now: &Snapshot) -> TagChanges {
    let mut news = TagChanges::default();
    let is_untouched = |name: &str| before.is_some_and(|before| now.shares_tag(before, name));
    for name in now.tags_starting_with("").filter(|name| !seen.contains_key(*name) && !is_untouched(name)) {
        let (Some((service, version)), Ok(Some(tag))) = (Version::of_tag(now, name), now.tag(name)) else { continue };
        // It leaves no record, so that it is new once it is signed, and nobody can ask for its commit.
        if let Err(problem) = now.check_tag(name) {
            tracing::warn!(%service, "{}", problem.about("not delivered"));
            continue;
        }
        let record = SeenTag { service: service.clone(), current: Some(tag.commit.clone()), commit: tag.commit };
        news.changed.insert(name.to_owned(), record);
        if !tag.message.lines().any(|line| line.trim() == NO_DELIVERY) {
            news.new_versions.push(NewVersion { service, version, maker: tag.maker });
        }
    }
    for (name, record) in seen.iter().filter(|(name, record)| record.current.is_none() || !is_untouched(name)) {
        let Some(current) = now.tagged_commit(name).ok().filter(|current| *current != record.current) else { continue };
        let (kind, fate) = match &current {
            None => (EventKind::TagDeleted, "is deleted".to_owned()),
            Some(commit) if *commit == record.commit => (EventKind::TagMoved, "is back".to_owned()),
            Some(commit) => (EventKind::TagMoved, format!("has moved to {commit:.10}")),
        };
        let message = format!("the tag {name} {fate}; the version stays commit {:.10}", record.commit);
        news.events.push(
            Event::new(kind, message).of_version(&record.service, name.get(record.service.len() + 1..).unwrap_or("")),
        );
        news.changed.insert(name.clone(), SeenTag { current, ..record.clone() });
    }
    news.new_versions = in_order(news.new_versions, now);
    news
}

/// Versions are only partly ordered, which a general sort does not allow for.
fn in_order(mut new_versions: Vec<NewVersion>, snapshot: &Snapshot) -> Vec<NewVersion> {
    new_versions.sort_by_cached_key(|arrival| (arrival.service.clone(), Version::semver(&arrival.version.name)));
    let mut ordered: Vec<NewVersion> = Vec::new();
    for arrival in new_versions {
        let is_newer = |other: &&NewVersion| {
            other.service == arrival.service
                && other.version.order(&arrival.version, snapshot) == Some(Ordering::Greater)
        };
        let newer = ordered.iter().rev().take_while(is_newer).count();
        ordered.insert(ordered.len() - newer, arrival);
    }
    ordered
}
