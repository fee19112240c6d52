//! What merging one snapshot into another would give. It is worked out in memory, and writes to no repository.

use std::path::Path;

use git2::{ErrorCode, IndexAddOption, MergeFileInput, MergeFileOptions, Oid, Repository, Signature, Time};

use super::Snapshot;
use super::history::changed_paths;
use super::snapshot::SnapshotData;
use super::tree::Entry;
use towpath_core::problem::{Problem, Result};

/// This priority is above those of the loose and the packed objects, so that every write goes to memory.
const MEMORY_BACKEND_PRIORITY: i32 = 1000;

pub enum Merge {
    Clean {
        snapshot: Snapshot,
        /// The files that differ from the base, by path from the folder that holds `.keptn`.
        paths: Vec<String>,
    },
    Conflicts(Vec<String>),
}

pub struct TextMerge {
    /// The text has Git's markers around each conflict.
    pub text: String,
    pub has_conflicts: bool,
}

/// Merges two edits of the text `base`, as Git would.
pub fn merge_text(base: &str, yours: &str, theirs: &str) -> Result<TextMerge> {
    let [base, yours, theirs] = [base, yours, theirs].map(|text| {
        let mut input = MergeFileInput::new();
        input.content(text.as_bytes());
        input
    });
    let mut options = MergeFileOptions::new();
    options.our_label("yours").their_label("theirs");
    let merged = git2::merge_file(&base, &yours, &theirs, Some(&mut options))?;
    let text = String::from_utf8_lossy(merged.content()).into_owned();
    Ok(TextMerge { text, has_conflicts: !merged.is_automergeable() })
}

impl Snapshot {
    /// Merges `proposal` into this snapshot, keeping this snapshot's tags. The proposal's repository must have this
    /// snapshot's commit.
    pub fn merge(&self, proposal: &Self) -> Result<Merge> {
        let (Some(repository), Some(base), Some(head)) = (proposal.reopen()?, &self.head, &proposal.head) else {
            return Err(Problem::new("the repository has no commit to compare").hint("commit first"));
        };
        repository.odb()?.add_new_mempack_backend(MEMORY_BACKEND_PRIORITY)?;
        let base: Oid = base.id.parse()?;
        let mut head: Oid = head.id.parse()?;
        if proposal.working_tree().is_some() {
            head = commit_working_tree(&repository, head)?;
        }
        let merged = match repository.merge_base(base, head) {
            Ok(shared) if shared == base => head,
            Ok(_) => match merge_commits(&repository, base, head)? {
                Ok(merged) => merged,
                Err(paths) => return Ok(Merge::Conflicts(paths)),
            },
            Err(error) if error.code() == ErrorCode::NotFound => return Err(unrelated(&repository)),
            Err(error) => return Err(error.into()),
        };
        let paths = changed_paths(&repository, Some(base), merged, &self.store.prefix)?;
        let snapshot = Self::assemble(Some(repository), Some(merged), self.store.for_another_commit(proposal))?;
        Ok(Merge::Clean { snapshot, paths })
    }

    /// Returns a snapshot of the same repository and tags at another commit.
    pub fn at_commit(&self, commit: &str) -> Result<Self> {
        Self::assemble(self.reopen()?, Some(commit.parse()?), self.store.for_another_commit(self))
    }
}

impl SnapshotData {
    /// Copies what a snapshot of another commit shares with this one. `holder` is the snapshot whose repository has
    /// that commit.
    pub(super) fn for_another_commit(&self, holder: &Snapshot) -> Self {
        Self {
            prefix: self.prefix.clone(),
            tags: self.tags.clone(),
            kept: self.kept.clone(),
            policy: self.policy.clone(),
            scratch: holder.store.scratch.clone(),
            ..Self::default()
        }
    }
}

fn unrelated(repository: &Repository) -> Problem {
    let hint = if repository.is_shallow() {
        "this checkout is shallow: run `git fetch --unshallow`, or have CI fetch the whole history"
    } else {
        "name the branch that it was made from"
    };
    Problem::new("it shares no history with its base").hint(hint)
}

/// The same trees and parents always give the same commit.
fn commit(repository: &Repository, tree: Oid, parents: &[&git2::Commit]) -> Result<Oid> {
    let seconds = parents.iter().map(|parent| parent.time().seconds()).max().unwrap_or(0);
    let signature = Signature::new("Towpath", "towpath@localhost", &Time::new(seconds, 0))?;
    Ok(repository.commit(
        None,
        &signature,
        &signature,
        "What would be merged",
        &repository.find_tree(tree)?,
        parents,
    )?)
}

/// Returns the commit that `git add --all && git commit` would make, or `head` if there is nothing to commit.
fn commit_working_tree(repository: &Repository, head: Oid) -> Result<Oid> {
    let mut index = repository.index()?;
    let root = repository.workdir().unwrap_or(Path::new(""));
    let mut should_skip = |path: &Path, _: &[u8]| {
        let found = root.join(path).symlink_metadata();
        i32::from(found.is_ok_and(|found| found.is_dir() || Entry::oversized(found.len()).is_some()))
    };
    index.add_all(["*"], IndexAddOption::DEFAULT, Some(&mut should_skip))?;
    let tree = index.write_tree_to(repository)?;
    let parent = repository.find_commit(head)?;
    if tree == parent.tree_id() { Ok(head) } else { commit(repository, tree, &[&parent]) }
}

/// Returns the merge commit, or else the files in conflict.
fn merge_commits(repository: &Repository, base: Oid, head: Oid) -> Result<Result<Oid, Vec<String>>> {
    let base = repository.find_commit(base)?;
    let head = repository.find_commit(head)?;
    let mut index = repository.merge_commits(&base, &head, None)?;
    if index.has_conflicts() {
        let sides = index.conflicts()?.flatten().filter_map(|sides| sides.our.or(sides.their).or(sides.ancestor));
        return Ok(Err(sides.map(|entry| String::from_utf8_lossy(&entry.path).into_owned()).collect()));
    }
    Ok(Ok(commit(repository, index.write_tree_to(repository)?, &[&base, &head])?))
}
