//! Works outside the branch that is read: on other branches, and on commits that are on no branch.

use super::push::{self, Update};
use super::{Author, Draft, Edits, Origin, Snapshot};
use towpath_core::problem::{Problem, Result};

impl Origin {
    /// Returns the same repository at another revision.
    pub fn at(&self, revision: &str) -> Self {
        Self { revision: Some(revision.to_owned()), ..self.clone() }
    }

    /// Pushes `draft` as a new branch from `base`, and returns the commit. A branch of that name stays as it is.
    pub fn branch_off(&self, base: &Snapshot, branch: &str, draft: &Draft, author: &Author) -> Result<String> {
        let (Some(url), Some(repository)) = (self.url(), base.reopen()?) else {
            return Err(self.not_remote());
        };
        let commit = base.commit_without_branch(&draft.edits, &draft.message, author)?;
        let update = Update { name: format!("refs/heads/{branch}"), old: None, new: commit.parse()? };
        match push::push(&repository, url, &self.credentials, &update, &draft.refs_to_keep(base)?) {
            Err(problem) if self.at(&update.name).snapshot().is_err() => Err(problem),
            _ => Ok(commit),
        }
    }
}

impl Snapshot {
    /// Returns the branch that was read, or `None` if a tag or a commit was read.
    pub fn branch_name(&self) -> Option<&str> {
        self.store.branch.as_deref()?.strip_prefix("refs/heads/")
    }

    /// Like `branch_name`, but it fails if there is no branch. A server needs one to open or review pull requests.
    pub fn followed_branch(&self) -> Result<&str> {
        let none = || Problem::new("the server follows no branch").hint("name one with --rev or the config's `rev`");
        self.branch_name().ok_or_else(none)
    }

    /// Makes a child of the head and moves no branch, so the commit lasts only if it is tagged.
    pub fn commit_without_branch(&self, edits: &Edits, message: &str, author: &Author) -> Result<String> {
        let (Some(repository), Some(head)) = (self.reopen()?, &self.head) else {
            return Err(Problem::new("the repository has no commit").hint("make one"));
        };
        self.check_head()?;
        let parent = repository.find_commit(head.id.parse()?)?;
        let tree = edits.with_prefix(&self.store.prefix).write_tree(&repository, Some(&parent.tree()?))?;
        let tree = repository.find_tree(tree)?;
        Ok(self.store.policy.commit(&repository, (author, message), &tree, &[&parent])?.to_string())
    }
}
