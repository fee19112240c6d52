//! The one way that Towpath changes a repository. It never forces: a branch that has moved is read again.

use std::collections::BTreeSet;
use std::env;
use std::time::{Duration, Instant};

use git2::{ErrorCode, Oid, Repository, Signature};

use super::push::{self, Update};
use super::snapshot::SnapshotData;
use super::{Address, Edits, Entry, Origin, Snapshot, working_tree};
use towpath_core::digest::random_hex;
use towpath_core::problem::{Problem, Result};

const CONTENTION_TIMEOUT: Duration = Duration::from_secs(120);
/// Holds a ref for each commit that a stage runs, so that the commit outlives its tag.
pub(super) const KEPT_REFS: &str = "refs/towpath/kept/";

/// A commit to make.
#[derive(Default)]
pub struct Draft {
    pub edits: Edits,
    pub message: String,
    /// These commits must stay reachable, so each gets a ref of its own.
    pub keep: Vec<String>,
    /// The draft was made from the files on disk in these folders. An uncommitted change anywhere else is never
    /// overwritten.
    pub made_from: Vec<String>,
}

impl Draft {
    pub(super) fn refs_to_keep(&self, base: &Snapshot) -> Result<Vec<Update>> {
        let new: BTreeSet<&String> = self.keep.iter().filter(|id| !base.store.kept.contains(*id)).collect();
        new.into_iter().map(|id| Ok(Update { name: format!("{KEPT_REFS}{id}"), old: None, new: id.parse()? })).collect()
    }
}

#[derive(Clone)]
pub struct Author {
    pub name: String,
    pub email: String,
}

impl Author {
    pub fn named(name: &str) -> Self {
        let name = name.replace(|c: char| c.is_control() || c == '<' || c == '>', " ");
        Self { name, email: "towpath@localhost".to_owned() }
    }

    /// Returns the author that Git would use in the current folder, or else the user's login name.
    pub fn of_user() -> Self {
        let config =
            Repository::discover(".").and_then(|found| found.config()).or_else(|_| git2::Config::open_default());
        let setting = |variable, key| {
            let found = env::var(variable).ok().or_else(|| config.as_ref().ok()?.get_string(key).ok());
            found.filter(|text| !text.trim().is_empty())
        };
        let name =
            setting("GIT_AUTHOR_NAME", "user.name").or_else(|| env::var("USER").ok().filter(|name| !name.is_empty()));
        let author = Self::named(name.as_deref().unwrap_or("Towpath"));
        Self { email: setting("GIT_AUTHOR_EMAIL", "user.email").unwrap_or(author.email), ..author }
    }

    pub(super) fn signature(&self) -> Result<Signature<'static>> {
        Signature::now(&self.name, &self.email).map_err(|error| {
            Problem::new(format!("cannot commit as `{}`: {}", self.name, error.message()))
                .hint("check user.name and user.email")
        })
    }
}

pub struct Written<T> {
    /// This is the head after the write, or `None` in a folder that is not a repository.
    pub head: Option<String>,
    pub has_changed: bool,
    pub verdict: T,
}

impl Origin {
    /// Commits what `decide` drafts from the newest snapshot. If someone else commits first, `decide` is called again.
    pub fn write<T>(
        &self,
        author: &Author,
        mut decide: impl FnMut(&Snapshot) -> Result<(Draft, T)>,
    ) -> Result<Written<T>> {
        let started = Instant::now();
        let mut last_failure: Option<(Option<String>, Problem)> = None;
        let mut attempt = 0_u64;
        loop {
            attempt += 1;
            let base = self.unchecked_snapshot()?;
            // Towpath's signature would vouch for an unsigned commit beneath it. A signer can fix that, so the problem
            // is transient.
            base.check_head().map_err(Problem::transient)?;
            let before = base.head_id().map(str::to_owned);
            // Servers word a lost race in many ways. What tells it from a refusal is that the branch has moved.
            if let Some((_, problem)) = last_failure.take().filter(|(head, _)| *head == before && attempt > 3) {
                return Err(problem);
            }
            let (draft, verdict) = decide(&base)?;
            let problem = match self.commit_draft(&base, &draft, author) {
                Ok(head) => {
                    let has_changed = !draft.edits.is_empty() && (head.is_none() || head != before);
                    return Ok(Written { head, has_changed, verdict });
                }
                Err(problem) => problem,
            };
            if started.elapsed() > CONTENTION_TIMEOUT {
                return Err(problem);
            }
            last_failure = Some((before, problem));
            let jitter = u64::from_str_radix(&random_hex(2)?, 16).unwrap_or(0);
            std::thread::sleep(Duration::from_millis(5 + jitter % (40 * attempt.min(25))));
        }
    }

    fn commit_draft(&self, base: &Snapshot, draft: &Draft, author: &Author) -> Result<Option<String>> {
        let head = base.head_id().map(str::to_owned);
        if draft.edits.is_empty() {
            return Ok(head);
        }
        let Some(repository) = base.reopen()? else {
            return base.working_tree().map_or(Ok(()), |root| working_tree::write(root, &draft.edits)).map(|()| None);
        };
        let SnapshotData { branch, prefix, policy, .. } = &*base.store;
        let branch = branch.as_deref().ok_or_else(|| {
            Problem::new(format!("{self} is read at a tag or a commit, so there is no branch to commit to"))
                .hint("check a branch out, or name one with --rev")
        })?;
        let parent = head.map(|id| repository.find_commit(id.parse()?)).transpose()?;
        let edits = draft.edits.with_prefix(prefix);
        let tree = repository.find_tree(
            edits.write_tree(&repository, parent.as_ref().map(|parent| parent.tree()).transpose()?.as_ref())?,
        )?;
        let commit = match parent.as_ref().filter(|parent| parent.tree_id() == tree.id()) {
            Some(unchanged) => unchanged.id(),
            None => policy.commit(&repository, (author, &draft.message), &tree, &Vec::from_iter(&parent))?,
        };
        let moved = Update { name: branch.to_owned(), old: parent.map(|parent| parent.id()), new: commit };
        let kept = draft.refs_to_keep(base)?;
        match &self.address {
            Address::Url(url) => push::push(&repository, url, &self.credentials, &moved, &kept)?,
            Address::Folder(_) => {
                for update in &kept {
                    repository.reference(&update.name, update.new, true, "")?;
                }
                let made_from = match base.working_tree() {
                    Some(_) => draft.made_from.iter().map(|folder| format!("{prefix}{folder}/")).collect(),
                    None => Vec::new(),
                };
                move_local_branch(&repository, &moved, &edits, &made_from)?;
            }
        }
        Ok(Some(commit.to_string()))
    }

    /// Makes an annotated tag. It fails if the name is taken.
    pub fn tag(&self, name: &str, commit: &str, message: &str, author: &Author) -> Result<()> {
        let no_repository = || Problem::new(format!("{self} is not a Git repository")).hint("run `git init` there");
        let snapshot = self.unchecked_snapshot()?;
        let repository = snapshot.reopen()?.ok_or_else(no_repository)?;
        snapshot.check_commit(commit)?;
        let tag: Oid = snapshot.store.policy.tag(&repository, (author, message), name, commit.parse()?)?;
        let update = Update { name: format!("refs/tags/{name}"), old: None, new: tag };
        match &self.address {
            Address::Url(url) => push::push(&repository, url, &self.credentials, &update, &[]),
            Address::Folder(_) => Ok(repository.reference(&update.name, tag, false, "").map(drop)?),
        }
    }
}

/// Moves a local branch and updates its checkout. Like `git commit -- PATHS`, it leaves alone whatever else is edited
/// or staged.
fn move_local_branch(repository: &Repository, update: &Update, edits: &Edits, made_from: &[String]) -> Result<()> {
    let mut transaction = repository.transaction()?;
    transaction.lock_ref(&update.name).map_err(busy)?;
    if repository.refname_to_id(&update.name).ok() != update.old {
        return Err(Problem::new("the branch has moved").hint("try again"));
    }
    if let Some(root) = repository.workdir()
        && super::snapshot::checked_out(repository).as_ref() == Some(&update.name)
    {
        let would_lose = |(path, entry): &(&str, Option<&Entry>)| {
            let on_disk = std::fs::read(root.join(path)).ok();
            let is_kept = on_disk.is_none_or(|bytes| matches!(entry, Some(Entry::File(blob)) if *blob.bytes == *bytes));
            !is_kept
                && !made_from.iter().any(|folder| path.starts_with(folder))
                && repository.status_file(path.as_ref()).is_ok_and(|status| !status.is_empty())
        };
        if let Some((path, _)) = edits.iter().find(would_lose) {
            return Err(Problem::new("it has changes that are not committed")
                .in_file(path)
                .hint("commit them, or move the file away"));
        }
        super::checkout::update_index(repository, update.new, edits).map_err(busy)?;
        working_tree::write(root, edits)?;
    }
    transaction.set_target(&update.name, update.new, None, "commit: towpath")?;
    Ok(transaction.commit()?)
}

fn busy(error: git2::Error) -> Problem {
    let hint = if error.code() == ErrorCode::Locked { "wait for Git to finish there" } else { "check its permissions" };
    Problem::new(format!("cannot commit to the repository: {}", error.message())).hint(hint)
}
