//! What merging one snapshot into another would give. It is worked out in memory, and writes to no repository.

use std::path::Path;

use git2::{ErrorCode, IndexAddOption, MergeFileInput, MergeFileOptions, Oid, Repository, Signature, Time};

use super::Snapshot;
use super::history::changed_paths;
use super::snapshot::Store;
use super::tree::Entry;
use towpath_core::problem::{Problem, Result};

/// Above those of the loose and the packed objects, so that every write goes to memory.
const IN_MEMORY_FIRST: i32 = 1000;

pub enum Merge {
    Clean {
        snapshot: Snapshot,
        /// The files that differ from the base, by path from the folder that holds `.keptn`.
        paths: Vec<String>,
    },
    Conflicts(Vec<String>),
}

pub struct TextMerge {
    /// With Git's markers around each conflict.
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
    /// `proposal`'s repository must have this snapshot's commit. The tags are this snapshot's.
    pub fn merge(&self, proposal: &Self) -> Result<Merge> {
        let (Some(repository), Some(base), Some(head)) = (proposal.reopen()?, &self.head, &proposal.head) else {
            return Err(Problem::new("the repository has no commit to compare").hint("commit first"));
        };
        repository.odb()?.add_new_mempack_backend(IN_MEMORY_FIRST)?;
        let (base, mut head): (Oid, Oid) = (base.id.parse()?, head.id.parse()?);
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

    /// The same repository and tags, at another commit.
    pub fn at_commit(&self, commit: &str) -> Result<Self> {
        Self::assemble(self.reopen()?, Some(commit.parse()?), self.store.for_another_commit(self))
    }
}

impl Store {
    /// `holder` is the snapshot whose repository has that commit.
    pub(super) fn for_another_commit(&self, holder: &Snapshot) -> Self {
        let (prefix, tags, kept) = (self.prefix.clone(), self.tags.clone(), self.kept.clone());
        Self {
            prefix,
            tags,
            kept,
            policy: self.policy.clone(),
            scratch: holder.store.scratch.clone(),
            ..Self::default()
        }
    }
}

fn unrelated(repository: &Repository) -> Problem {
    Problem::new("it shares no history with its base").hint(match repository.is_shallow() {
        true => "this checkout is shallow: run `git fetch --unshallow`, or have CI fetch the whole history",
        false => "name the branch that it was made from",
    })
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

/// What `git add --all && git commit` would make, or `head` itself if that is nothing.
fn commit_working_tree(repository: &Repository, head: Oid) -> Result<Oid> {
    let (mut index, root) = (repository.index()?, repository.workdir().unwrap_or(Path::new("")));
    let mut passes_over = |path: &Path, _: &[u8]| {
        let found = root.join(path).symlink_metadata();
        i32::from(found.is_ok_and(|found| found.is_dir() || Entry::oversized(found.len()).is_some()))
    };
    index.add_all(["*"], IndexAddOption::DEFAULT, Some(&mut passes_over))?;
    let (tree, parent) = (index.write_tree_to(repository)?, repository.find_commit(head)?);
    if tree == parent.tree_id() { Ok(head) } else { commit(repository, tree, &[&parent]) }
}

/// The merge commit, or else the files in conflict.
fn merge_commits(repository: &Repository, base: Oid, head: Oid) -> Result<Result<Oid, Vec<String>>> {
    let (base, head) = (repository.find_commit(base)?, repository.find_commit(head)?);
    let mut index = repository.merge_commits(&base, &head, None)?;
    if index.has_conflicts() {
        let sides = index.conflicts()?.flatten().filter_map(|sides| sides.our.or(sides.their).or(sides.ancestor));
        return Ok(Err(sides.map(|entry| String::from_utf8_lossy(&entry.path).into_owned()).collect()));
    }
    Ok(Ok(commit(repository, index.write_tree_to(repository)?, &[&base, &head])?))
}
