//! Finds the commit that a stage's `version` names.

use std::cmp::Ordering;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::StagedServiceFile;
use super::folders::service_folder;
use super::settings_file::Settings;
use super::view::View;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{list, nearest};
use towpath_git::{Ancestry, Snapshot};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

    pub fn semver(name: &str) -> Option<semver::Version> {
        semver::Version::parse(name.strip_prefix('v').unwrap_or(name)).ok()
    }

    /// Orders two names by SemVer. If either is not SemVer, it returns `None`, and only their commits can order them.
    pub fn semver_order(one: &str, other: &str) -> Option<Ordering> {
        Some(Self::semver(one)?.cmp_precedence(&Self::semver(other)?))
    }

    /// Orders two versions by SemVer, or else by the ancestry of their commits. It returns `None` if neither applies.
    pub fn order(&self, other: &Self, snapshot: &Snapshot) -> Option<Ordering> {
        Self::semver_order(&self.name, &other.name).or_else(|| match (self.commit.as_ref()?, other.commit.as_ref()?) {
            (own, others) if own == others => Some(Ordering::Equal),
            (own, others) => match snapshot.descent(own, others) {
                Ancestry::Descends => Some(Ordering::Greater),
                Ancestry::Precedes => Some(Ordering::Less),
                _ => None,
            },
        })
    }

    /// Returns the version with the commit that its tag points to now.
    pub fn tagged(snapshot: &Snapshot, service: &str, name: &str) -> Result<Self> {
        Ok(Self { name: name.to_owned(), commit: Some(tagged_commit(snapshot, service, name)?) })
    }

    /// Returns the service and the version that a tag names, if it is a version's tag.
    pub fn of_tag(snapshot: &Snapshot, tag: &str) -> Option<(String, Self)> {
        let commit = snapshot.tagged_commit(tag).ok()??;
        let service = service_of_tag(snapshot, tag, &commit).ok()??;
        let name = Some(&tag[service.len() + 1..]).filter(|name| !matches!(*name, "" | Self::HEAD))?;
        Some((service.to_owned(), Self { name: name.to_owned(), commit: Some(commit) }))
    }

    /// Lists a service's versions, oldest first as far as their names tell.
    pub fn all_of(snapshot: &Snapshot, service: &str) -> Vec<Self> {
        let prefix = format!("{service}-");
        let tagged = snapshot.tags_starting_with(&prefix).filter_map(|tag| Self::of_tag(snapshot, tag));
        let mut versions: Vec<Self> =
            tagged.filter(|(owner, _)| owner == service).map(|(_, version)| version).collect();
        versions.sort_by_cached_key(|version| Self::semver(&version.name));
        versions
    }
}

/// The two places in a pin that name a version.
#[derive(Clone, Copy)]
pub enum Slot {
    Version,
    Candidate,
}

/// Finds the commit of a version in a pin. A commit that the pin records for that version wins over the tag.
pub fn resolve(
    snapshot: &Snapshot,
    service: &str,
    name: &str,
    slot: Slot,
    pin: &Settings<StagedServiceFile>,
) -> Result<Version> {
    if name == Version::HEAD {
        return Ok(Version::head());
    }
    let (name_key, key, resolved) = match slot {
        Slot::Version => ("version", "resolved", &pin.value.resolved),
        Slot::Candidate => ("candidate", "resolvedCandidate", &pin.value.resolved_candidate),
    };
    let commit = match resolved.as_deref().map(|resolved| resolved.rsplit_once('@')) {
        Some(None) => {
            Err(Problem::new(format!("`{key}` must be VERSION@COMMIT")).hint("remove the line").at(pin.locate(&[key])))
        }
        Some(Some((version, id))) if version == name => snapshot.commit(id).ok_or_else(|| {
            Problem::new(format!("the repository has no commit {id}"))
                .hint(format!("run `git fetch origin {id}`, or remove `{key}` to follow the tag"))
                .at(pin.locate(&[key]))
        }),
        _ => tagged_commit(snapshot, service, name).map_err(|problem| problem.at(pin.locate(&[name_key]))),
    };
    Ok(Version { name: name.to_owned(), commit: Some(commit?) })
}

/// Returns a warning if the tag no longer names the commit that a stage has recorded.
pub fn lost_tag(snapshot: &Snapshot, service: &str, version: &Version) -> Option<Problem> {
    let tag = format!("{service}-{}", version.name);
    let recorded = version.commit.as_ref()?;
    let change = match snapshot.tagged_commit(&tag).ok()? {
        Some(commit) if commit == *recorded => return None,
        Some(commit) => format!("has moved to {commit:.10}"),
        // A clone may just not have fetched it.
        None if snapshot.is_checkout => return None,
        None => "is deleted".to_owned(),
    };
    let problem =
        Problem::warning(format!("the tag {tag} {change}, and the stage keeps its recorded commit {recorded:.10}"));
    Some(problem.hint("put the tag back, and publish changes as a new version"))
}

fn tagged_commit(snapshot: &Snapshot, service: &str, name: &str) -> Result<String> {
    let tag = format!("{service}-{name}");
    let Some(commit) = snapshot.tagged_commit(&tag)? else { return Err(unknown_version(snapshot, service, name)) };
    snapshot.check_tag(&tag)?;
    match service_of_tag(snapshot, &tag, &commit)? {
        Some(owner) if owner == service => Ok(commit),
        Some(owner) if owner.len() > service.len() => {
            Err(Problem::new(format!("the tag {tag} is a version of {owner}, not of {service}"))
                .hint("name another version"))
        }
        _ => Err(Problem::new(format!("the tag {tag} holds no {}", service_folder(service)))
            .hint("tag a commit that has the service")),
    }
}

/// Returns the longest service name that the tag starts with, among the services in the tag's own commit.
fn service_of_tag<'a>(snapshot: &Snapshot, tag: &'a str, commit: &str) -> Result<Option<&'a str>> {
    for (end, _) in tag.rmatch_indices('-').filter(|(end, _)| !tag[..*end].contains('/')) {
        let service = &tag[..end];
        if View::of_service(snapshot, service, Some(commit)).folder(&service_folder(service))?.is_some() {
            return Ok(Some(service));
        }
    }
    Ok(None)
}

fn unknown_version(snapshot: &Snapshot, service: &str, name: &str) -> Problem {
    let tag = format!("{service}-{name}");
    let known: Vec<String> = Version::all_of(snapshot, service).into_iter().rev().map(|version| version.name).collect();
    let fetch = format!("`git fetch --depth 1 origin tag {tag}`");
    let hint = if name == Version::HEAD {
        "only a tagged version is delivered; a stage follows the branch if its pin says `version: HEAD`".to_owned()
    } else if nearest(name, [Version::HEAD]).is_some() {
        "did you mean `HEAD`? A stage's pin may say that, but only a tagged version is delivered".to_owned()
    } else if snapshot.is_shallow {
        format!("this checkout is shallow: fetch the tag with {fetch}")
    } else if known.is_empty() {
        format!(
            "make it with `towpath publish {service} {name}`, fetch it if it exists, or pin `HEAD` to follow the branch"
        )
    } else {
        format!("publish it, fetch that tag, or name a known version: {}", list(&known, 8))
    };
    Problem::new(format!("unknown version `{name}` of {service}: there is no tag {tag}")).hint(hint)
}
