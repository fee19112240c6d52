//! One state of a repository: the head's files, and the tags.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use git2::{ErrorCode, Oid, Repository};

use super::history::{Commit, Descent};
use super::objects::Objects;
use super::tree::{Entry, Found};
use super::working_tree;
use crate::problem::{Problem, Result};

pub const CONFIG_FOLDER: &str = ".keptn";

pub type Tags = BTreeMap<String, Oid>;

pub struct Snapshot {
    /// `None` in a folder that is no repository, or has no commit yet.
    pub head: Option<Commit>,
    pub is_shallow: bool,
    /// Someone's own clone, which may lack what others have pushed.
    pub is_checkout: bool,
    /// Set where the head's files come from disk rather than from a commit.
    working_tree: Option<PathBuf>,
    /// The way from the repository's root to the folder that holds `.keptn`, ending in `/` unless empty.
    prefix: String,
    tags: Tags,
    config: Option<Entry>,
    /// What was read from the head outside `.keptn`.
    elsewhere: Mutex<HashMap<String, Option<Found>>>,
    objects: Option<Mutex<Objects>>,
    descents: Mutex<HashMap<(String, String), Descent>>,
}

impl Snapshot {
    pub(super) fn of_folder(path: &Path, revision: Option<&str>) -> Result<Self> {
        let mut folder = path.canonicalize().map_err(|error| {
            Problem::new(format!("cannot read {}: {error}", path.display())).hint("name a folder or a Git URL")
        })?;
        if !folder.is_dir() {
            return Err(
                Problem::new(format!("{} is not a folder", path.display())).hint("name the folder that holds .keptn")
            );
        } else if folder.ends_with(CONFIG_FOLDER) {
            folder.pop();
        }
        let repository = match Repository::discover(&folder) {
            Ok(repository) => repository,
            Err(error) if error.code() == ErrorCode::NotFound && revision.is_none() => {
                return Self::assemble(None, None, Some(folder), String::new(), Tags::new());
            }
            Err(error) if error.code() == ErrorCode::Owner => {
                return Err(
                    Problem::from(error).hint("if you trust it, run `git config --global --add safe.directory FOLDER`")
                );
            }
            Err(error) => {
                return Err(
                    Problem::from(error).hint("name a readable repository that uses neither SHA-256 nor reftable")
                );
            }
        };
        let head = match (revision, repository.head()) {
            (Some(revision), _) => Some(resolve(&repository, revision)?),
            (None, Ok(head)) => Some(head.peel_to_commit()?.id()),
            (None, Err(error)) if error.code() == ErrorCode::UnbornBranch && !repository.is_bare() => None,
            (None, Err(error)) if error.code() == ErrorCode::UnbornBranch => return Err(no_default_branch()),
            (None, Err(error)) => return Err(error.into()),
        };
        let root = repository.workdir().and_then(|root| root.canonicalize().ok());
        let below_root = root.as_ref().and_then(|root| folder.strip_prefix(root).ok());
        let prefix = below_root.into_iter().flatten().map(|name| format!("{}/", name.to_string_lossy())).collect();
        let tags = local_tags(&repository)?;
        let working_tree = (revision.is_none() && root.is_some()).then_some(folder);
        Self::assemble(Some(repository), head, working_tree, prefix, tags)
    }

    pub(super) fn of_mirror(repository: Repository, head: Oid, tags: Tags) -> Result<Self> {
        Self::assemble(Some(repository), Some(head), None, String::new(), tags)
    }

    fn assemble(
        repository: Option<Repository>,
        head: Option<Oid>,
        working_tree: Option<PathBuf>,
        prefix: String,
        tags: Tags,
    ) -> Result<Self> {
        let mut snapshot = Self {
            head: repository.as_ref().zip(head).map(|(repository, id)| Commit::read(repository, id)).transpose()?,
            is_shallow: repository.as_ref().is_some_and(Repository::is_shallow),
            is_checkout: repository.as_ref().is_some_and(|repository| !repository.is_bare()),
            objects: repository.map(|repository| Mutex::new(Objects::new(repository))),
            config: None,
            elsewhere: Mutex::default(),
            descents: Mutex::default(),
            working_tree,
            prefix,
            tags,
        };
        let config = snapshot.read_head(CONFIG_FOLDER).map_err(|problem| problem.in_file(CONFIG_FOLDER))?;
        snapshot.config = config.map(|found| found.entry);
        Ok(snapshot)
    }

    /// Looks up a path with no `.` or `..` in it, at `commit` or else at the head.
    pub fn find(&self, commit: Option<&str>, path: &str) -> Result<Option<Found>> {
        if let Some(commit) = commit {
            return self.read_commit(commit, path);
        }
        if let (CONFIG_FOLDER, rest) = path.split_once('/').unwrap_or((path, "")) {
            return Ok(self.config.as_ref().and_then(|config| config.descend(rest)));
        }
        if let Some(found) = lock(&self.elsewhere).get(path) {
            return Ok(found.clone());
        }
        let found = self.read_head(path)?;
        lock(&self.elsewhere).insert(path.to_owned(), found.clone());
        Ok(found)
    }

    fn read_head(&self, path: &str) -> Result<Option<Found>> {
        match (&self.working_tree, &self.head) {
            (Some(root), _) => self.refuse_if_sparse(path).and_then(|()| working_tree::find(root, path)),
            (None, Some(head)) => self.read_commit(&head.id, path),
            (None, None) => Ok(None),
        }
    }

    /// What a sparse checkout leaves out would look like a deletion.
    fn refuse_if_sparse(&self, path: &str) -> Result<()> {
        let Some(objects) = &self.objects else { return Ok(()) };
        let repository = &lock(objects).repository;
        if !repository.path().join("info/sparse-checkout").exists() {
            return Ok(());
        }
        let folder = format!("{}{path}/", self.prefix);
        let is_left_out = |entry: git2::IndexEntry| {
            entry.flags_extended & git2::IndexEntryExtendedFlag::SKIP_WORKTREE.bits() != 0
                && entry.path.starts_with(folder.trim_start_matches('/').as_bytes())
        };
        match repository.index().is_ok_and(|index| !index.iter().any(is_left_out)) {
            true => Ok(()),
            false => Err(Problem::new("this checkout is sparse, and lacks some of the folder")
                .hint(format!("run `git sparse-checkout add {folder}`, or pass --rev HEAD"))),
        }
    }

    fn read_commit(&self, commit: &str, path: &str) -> Result<Option<Found>> {
        let Some(objects) = &self.objects else { return Ok(None) };
        lock(objects).find(commit.parse()?, format!("{}{path}", self.prefix).trim_end_matches('/'))
    }

    pub fn tags_starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.tags
            .range(prefix.to_owned()..)
            .map(|(name, _)| name.as_str())
            .take_while(move |name| name.starts_with(prefix))
    }

    /// The commit of an annotated or a light tag.
    pub fn tagged_commit(&self, tag: &str) -> Result<Option<String>> {
        let (Some(id), Some(objects)) = (self.tags.get(tag), &self.objects) else { return Ok(None) };
        Ok(Some(lock(objects).repository.find_object(*id, None)?.peel_to_commit()?.id().to_string()))
    }

    /// The full id of the commit that starts with `id`, if it is here.
    pub fn commit(&self, id: &str) -> Option<String> {
        Some(lock(self.objects.as_ref()?).repository.find_commit_by_prefix(id).ok()?.id().to_string())
    }

    /// How `commit` stands to `earlier`, which may come from a clone that has more history, or another one.
    pub fn descent(&self, commit: &str, earlier: &str) -> Descent {
        let Some(objects) = &self.objects else { return Descent::Unknown };
        let pair = (commit.to_owned(), earlier.to_owned());
        *lock(&self.descents).entry(pair).or_insert_with(|| Descent::of(&lock(objects).repository, commit, earlier))
    }

    pub(super) fn has_refs(&self, head: Oid, tags: &Tags) -> bool {
        self.head.as_ref().is_some_and(|commit| commit.id == head.to_string()) && self.tags == *tags
    }

    /// Whether Git is in the middle of changing the working tree, which then shows no one commit.
    pub fn is_being_rewritten(&self) -> bool {
        let locked = |objects| lock::<Objects>(objects).repository.path().join("index.lock").exists();
        self.working_tree.is_some() && self.objects.as_ref().is_some_and(locked)
    }

    /// The files and folders where a change makes a new snapshot.
    pub fn places(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if let Some(root) = &self.working_tree {
            paths.extend(
                lock(&self.elsewhere).keys().map(String::as_str).chain([CONFIG_FOLDER]).map(|path| root.join(path)),
            );
        }
        if let Some(objects) = &self.objects {
            let repository = &lock(objects).repository;
            paths.extend([
                repository.path().join("HEAD"),
                repository.commondir().join("refs"),
                repository.commondir().join("packed-refs"),
            ]);
        }
        paths.sort();
        paths.dedup_by(|inner, outer| inner.starts_with(outer));
        paths
    }
}

/// What these locks guard is only ever a cache, which stays usable after a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn local_tags(repository: &Repository) -> Result<Tags> {
    let mut tags = Tags::new();
    for reference in repository.references_glob("refs/tags/*")? {
        let reference = reference?;
        let name = reference.name().ok().and_then(|name| name.strip_prefix("refs/tags/"));
        tags.extend(name.map(str::to_owned).zip(reference.target()));
    }
    Ok(tags)
}

/// A branch wins over a tag of the same name, unlike in Git: tags here are versions of one service.
fn resolve(repository: &Repository, revision: &str) -> Result<Oid> {
    let branches = [format!("refs/heads/{revision}"), format!("refs/remotes/origin/{revision}")];
    let spellings = branches.iter().map(String::as_str).filter(|_| !revision.starts_with("HEAD")).chain([revision]);
    let mut found = spellings.filter_map(|name| repository.revparse_single(name).ok()?.peel_to_commit().ok());
    found.next().map(|commit| commit.id()).ok_or_else(|| unknown_revision(revision))
}

pub(super) fn unknown_revision(revision: &str) -> Problem {
    Problem::new(format!("the repository has no branch, tag or commit `{revision}`")).hint("check --rev, or fetch it")
}

pub(super) fn no_default_branch() -> Problem {
    Problem::new("the repository is empty, or its default branch has no commit")
        .hint("push a commit with a .keptn folder (`towpath init` writes one), or name a branch with --rev")
}
