//! The refs that a remote listed. A copy stays in its mirror, for when the remote is away.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use git2::Oid;
use serde::{Deserialize, Serialize};

use super::cached::write_if_changed;
use super::snapshot::Refs;
use super::write::KEPT_REFS;

const FILE: &str = "towpath-refs.json";

pub struct Listing {
    pub refs: BTreeMap<String, Oid>,
    /// The branch that HEAD stands for.
    pub default_branch: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    refs: BTreeMap<String, String>,
    default_branch: Option<String>,
}

impl Listing {
    pub fn read(mirror: &Path) -> Option<Self> {
        let stored: Stored = serde_json::from_slice(&fs::read(mirror.join(FILE)).ok()?).ok()?;
        let refs = stored.refs.into_iter().map(|(name, id)| Some((name, id.parse().ok()?)));
        Some(Self { refs: refs.collect::<Option<_>>()?, default_branch: stored.default_branch })
    }

    pub fn save(&self, mirror: &Path) -> io::Result<()> {
        let refs = self.refs.iter().map(|(name, id)| (name.clone(), id.to_string())).collect();
        let stored = Stored { refs, default_branch: self.default_branch.clone() };
        write_if_changed(&mirror.join(FILE), &serde_json::to_string(&stored)?)
    }

    /// Returns the ref that `revision` names, and what it points to. With no revision, that is the default branch.
    pub fn followed(&self, revision: Option<&str>) -> Option<(String, Oid)> {
        let candidates = match revision {
            Some(revision) => [format!("refs/heads/{revision}"), format!("refs/tags/{revision}"), revision.to_owned()],
            // `git init --bare` may leave HEAD on a branch that nobody ever pushes.
            None => ["HEAD", "refs/heads/main", "refs/heads/master"].map(str::to_owned),
        };
        candidates.into_iter().find_map(|name| self.refs.get(&name).map(|id| (name, *id)))
    }

    /// Returns the refs as a snapshot of `revision` needs them.
    pub fn refs_for(&self, revision: Option<&str>) -> Refs {
        let followed = match self.followed(revision) {
            Some((name, _)) if name == "HEAD" => self.default_branch.clone(),
            other => other.map(|(name, _)| name),
        };
        let tags = self.refs.iter().filter_map(|(name, id)| Some((name.strip_prefix("refs/tags/")?.to_owned(), *id)));
        let kept = self.refs.keys().filter_map(|name| Some(name.strip_prefix(KEPT_REFS)?.to_owned()));
        Refs {
            branch: followed.filter(|name| name.starts_with("refs/heads/")),
            default_branch: self.default_branch.clone().filter(|name| self.refs.contains_key(name)),
            tags: tags.collect(),
            kept: kept.collect(),
        }
    }
}
