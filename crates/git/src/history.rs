//! How commits relate, even across clones that hold different parts of the history.

use git2::{ErrorCode, Oid, Repository};
use serde::{Deserialize, Serialize};

use super::Snapshot;
use towpath_core::digest::Hasher;
use towpath_core::problem::Result;
use towpath_core::redact;

const REMEMBERED_ANCESTORS: usize = 100;
const MAX_LISTED_COMMITS: usize = 1000;
/// A search for a trailer goes back at most this far, which matters if the commit to stop at is gone.
const MAX_SEARCHED_COMMITS: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    pub time: i64,
    /// These are the short ids of the nearest first parents, by which a clone that lacks this commit can tell that it
    /// is behind.
    pub ancestors: Vec<String>,
}

impl Commit {
    pub(super) fn read(repository: &Repository, id: Oid) -> Result<Self> {
        let commit = repository.find_commit(id)?;
        let parents = std::iter::successors(commit.parent(0).ok(), |commit| commit.parent(0).ok());
        let ancestors = parents.take(REMEMBERED_ANCESTORS).map(|parent| format!("{:.12}", parent.id().to_string()));
        Ok(Self { id: id.to_string(), time: commit.time().seconds(), ancestors: ancestors.collect() })
    }

    /// Returns whether this commit comes before `other`, given what the clone that holds it knows of the two.
    pub fn is_behind(&self, other: &Commit, descent: Ancestry) -> bool {
        match descent {
            Ancestry::Descends | Ancestry::Diverges => false,
            Ancestry::Precedes => true,
            Ancestry::Lacks | Ancestry::Unknown => {
                other.ancestors.iter().any(|ancestor| self.id.starts_with(ancestor)) || self.time < other.time
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ancestry {
    /// The commit is the earlier one, or descends from it.
    Descends,
    Precedes,
    Diverges,
    /// The history is whole, and the earlier commit is not in it.
    Lacks,
    /// The history is shallow or unreadable.
    Unknown,
}

impl Ancestry {
    pub(super) fn of(repository: &Repository, commit: &str, earlier: &str) -> Self {
        let related = || -> Result<Self, git2::Error> {
            let commit: Oid = commit.parse()?;
            let earlier: Oid = earlier.parse()?;
            Ok(match repository.find_commit(earlier) {
                Err(error) if error.code() == ErrorCode::NotFound => Self::Lacks,
                _ if commit == earlier || repository.graph_descendant_of(commit, earlier)? => Self::Descends,
                _ if repository.graph_descendant_of(earlier, commit)? => Self::Precedes,
                _ => Self::Diverges,
            })
        };
        match related() {
            Ok(Self::Lacks | Self::Diverges) if repository.is_shallow() => Self::Unknown,
            related => related.unwrap_or(Self::Unknown),
        }
    }

    pub fn is_known_not_to_descend(self) -> bool {
        !matches!(self, Self::Descends | Self::Unknown)
    }
}

/// One commit in a branch's first-parent history. A merge stands for all the changes that it brings.
pub struct Step {
    pub commit: String,
    pub parent: String,
    pub author: String,
    pub message: String,
    pub paths: Vec<String>,
}

impl Snapshot {
    /// Returns a hash of the clone's remote, branch and folder, or else of its path on this machine.
    /// It tells repositories apart where their commits cannot, as in a shallow clone or before a commit.
    pub fn location(&self) -> String {
        let mut hasher = Hasher::default();
        let objects = self.objects();
        let repository = objects.as_ref().map(|objects| &objects.repository);
        let remote = repository.and_then(|repository| repository.find_remote("origin").ok());
        if let Some(url) = remote.as_ref().and_then(|remote| remote.url().ok()) {
            // A CI job's URL holds a token that differs for each job.
            hasher.part(redact::url(url));
        } else if let Some(path) = repository.map(Repository::path).or(self.working_tree()) {
            hasher.part(path.as_os_str().as_encoded_bytes());
        }
        hasher.part(self.store.branch.as_deref().unwrap_or_default()).part(&self.store.prefix).finish().short(16)
    }

    /// Returns the commits after `since` up to the head, oldest first, or none if the head does not descend from it.
    pub fn steps_since(&self, since: &str) -> Result<Vec<Step>> {
        let head = self.head.as_ref().filter(|head| self.descent(&head.id, since) == Ancestry::Descends);
        let (Some(head), Some(repository)) = (head, self.reopen()?) else { return Ok(Vec::new()) };
        let mut walk = repository.revwalk()?;
        walk.simplify_first_parent()?;
        walk.push(head.id.parse()?)?;
        walk.hide(since.parse()?)?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut steps = Vec::new();
        for id in walk.take(MAX_LISTED_COMMITS) {
            let commit = repository.find_commit(id?)?;
            let Ok(parent) = commit.parent_id(0) else { break };
            steps.push(Step {
                commit: commit.id().to_string(),
                parent: parent.to_string(),
                author: text(commit.author().name_bytes()),
                message: text(commit.message_bytes()),
                paths: changed_paths(&repository, Some(parent), commit.id(), &self.store.prefix)?,
            });
        }
        steps.reverse();
        Ok(steps)
    }

    /// Returns the newest commit after `since` whose message has this line.
    pub fn commit_with_line(&self, line: &str, since: &str) -> Result<Option<String>> {
        let (Some(head), Some(objects)) = (&self.head, self.objects()) else { return Ok(None) };
        let mut walk = objects.repository.revwalk()?;
        walk.push(head.id.parse()?)?;
        let _ = since.parse().and_then(|since| walk.hide(since));
        for id in walk.take(MAX_SEARCHED_COMMITS) {
            let commit = objects.repository.find_commit(id?)?;
            if commit.message_bytes().split(|byte| *byte == b'\n').any(|found| found == line.as_bytes()) {
                return Ok(Some(commit.id().to_string()));
            }
        }
        Ok(None)
    }
}

/// Returns the files below `prefix` that differ between two commits, each by its path from there.
pub(super) fn changed_paths(repository: &Repository, from: Option<Oid>, to: Oid, prefix: &str) -> Result<Vec<String>> {
    let tree = |commit| repository.find_commit(commit)?.tree();
    let diff = repository.diff_tree_to_tree(from.map(tree).transpose()?.as_ref(), Some(&tree(to)?), None)?;
    let path = |delta: git2::DiffDelta| Some(delta.new_file().path()?.to_str()?.strip_prefix(prefix)?.to_owned());
    Ok(diff.deltas().filter_map(path).collect())
}
