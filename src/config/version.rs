//! Finds the commit that a stage's `version` names.

use std::cmp::Ordering;

use super::StagedServiceFile;
use super::placement::service_folder;
use super::view::{Settings, View};
use crate::git::Snapshot;
use crate::problem::{Problem, Result, list, nearest};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// As typed. Empty for a stage's own objects.
    pub name: String,
    /// `None` for one that follows the head.
    pub commit: Option<String>,
}

impl Version {
    pub const HEAD: &str = "HEAD";

    pub fn head() -> Self {
        Self { name: Self::HEAD.to_owned(), commit: None }
    }

    /// `None` unless both are SemVer; then only their commits can order them.
    pub fn semver_order(one: &str, other: &str) -> Option<Ordering> {
        let parse = |name: &str| semver::Version::parse(name.strip_prefix('v').unwrap_or(name)).ok();
        Some(parse(one)?.cmp_precedence(&parse(other)?))
    }
}

pub fn resolve(snapshot: &Snapshot, service: &str, name: &str, pin: &Settings<StagedServiceFile>) -> Result<Version> {
    if name == Version::HEAD {
        return Ok(Version::head());
    }
    let commit = match pin.value.resolved.as_deref().map(|resolved| resolved.rsplit_once('@')) {
        Some(None) => {
            Err(Problem::new("`resolved` must be VERSION@COMMIT").hint("remove the line").at(pin.locate(&["resolved"])))
        }
        Some(Some((version, id))) if version == name => snapshot.commit(id).ok_or_else(|| {
            Problem::new(format!("the repository has no commit {id}"))
                .hint(format!("run `git fetch origin {id}`, or remove `resolved` to follow the tag"))
                .at(pin.locate(&["resolved"]))
        }),
        _ => tagged_commit(snapshot, service, name).map_err(|problem| problem.at(pin.locate(&["version"]))),
    };
    Ok(Version { name: name.to_owned(), commit: Some(commit?) })
}

fn tagged_commit(snapshot: &Snapshot, service: &str, name: &str) -> Result<String> {
    let tag = format!("{service}-{name}");
    let Some(commit) = snapshot.tagged_commit(&tag)? else { return Err(unknown_version(snapshot, service, name)) };
    match owner(snapshot, &tag, &commit)? {
        Some(owner) if owner == service => Ok(commit),
        Some(owner) if owner.len() > service.len() => {
            Err(Problem::new(format!("the tag {tag} is a version of {owner}, not of {service}"))
                .hint("name another version"))
        }
        _ => Err(Problem::new(format!("the tag {tag} holds no {}", service_folder(service)))
            .hint("tag a commit that has the service")),
    }
}

/// The longest service name in the tag's own tree that fits it.
fn owner<'a>(snapshot: &Snapshot, tag: &'a str, commit: &str) -> Result<Option<&'a str>> {
    for (end, _) in tag.rmatch_indices('-').filter(|(end, _)| !tag[..*end].contains('/')) {
        let mut view = View::new(snapshot, Some(commit));
        let folder = service_folder(&tag[..end]);
        view.take_from_commit(&folder);
        if view.folder(&folder)?.is_some() {
            return Ok(Some(&tag[..end]));
        }
    }
    Ok(None)
}

fn unknown_version(snapshot: &Snapshot, service: &str, name: &str) -> Problem {
    let (prefix, tag) = (format!("{service}-"), format!("{service}-{name}"));
    let is_own = |tag: &&str| {
        let commit = snapshot.tagged_commit(tag).ok().flatten();
        commit.is_some_and(|commit| owner(snapshot, tag, &commit).ok().flatten() == Some(service))
    };
    let tags: Vec<&str> = snapshot.tags_starting_with(&prefix).collect();
    let known: Vec<&str> = tags.into_iter().rev().take(50).filter(is_own).map(|tag| &tag[prefix.len()..]).collect();
    let fetch = format!("`git fetch --depth 1 origin tag {tag}`");
    let hint = if nearest(name, [Version::HEAD]).is_some() {
        "did you mean `HEAD`?".to_owned()
    } else if snapshot.is_shallow {
        format!("this checkout is shallow: fetch the tag with {fetch}")
    } else if known.is_empty() {
        format!("make it with `git tag {tag}` and push it, fetch it if it exists, or write `HEAD` to follow the branch")
    } else {
        format!("push or fetch that tag, or name a known version: {}", list(&known, 8))
    };
    Problem::new(format!("unknown version `{name}` of {service}: there is no tag {tag}")).hint(hint)
}
