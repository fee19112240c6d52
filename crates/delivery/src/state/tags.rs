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
    /// Each service's older versions come first.
    pub new_versions: Vec<NewVersion>,
    pub changed: BTreeMap<String, SeenTag>,
    pub events: Vec<Event>,
}

/// Compares the repository's tags with those on record. A tag that is the same in `before` was checked then, and is
/// skipped.
pub fn compare(seen: &BTreeMap<String, SeenTag>, before: Option<&Snapshot>, now: &Snapshot) -> TagChanges {
    let mut changes = TagChanges::default();
    let is_untouched = |name: &str| before.is_some_and(|before| now.shares_tag(before, name));
    for name in now.tags_starting_with("").filter(|name| !seen.contains_key(*name) && !is_untouched(name)) {
        let (Some((service, version)), Ok(Some(tag))) = (Version::of_tag(now, name), now.tag(name)) else { continue };
        // The tag is not recorded, so that it counts as new once it is signed, and nobody can request it.
        if let Err(problem) = now.check_tag(name) {
            tracing::warn!(%service, "{}", problem.about("not delivered"));
            continue;
        }
        let record = SeenTag { service: service.clone(), current: Some(tag.commit.clone()), commit: tag.commit };
        changes.changed.insert(name.to_owned(), record);
        if !tag.message.lines().any(|line| line.trim() == NO_DELIVERY) {
            changes.new_versions.push(NewVersion { service, version, maker: tag.maker });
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
        changes.events.push(
            Event::new(kind, message).of_version(&record.service, name.get(record.service.len() + 1..).unwrap_or("")),
        );
        changes.changed.insert(name.clone(), SeenTag { current, ..record.clone() });
    }
    changes.new_versions = in_order(changes.new_versions, now);
    changes
}

/// Puts each service's older versions first. Versions are only partly ordered, which a general sort does not allow.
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
