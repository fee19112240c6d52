//! One state of a repository: the head's files, and the tags.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use git2::{ErrorCode, Oid, Repository};

use super::history::{Ancestry, Commit};
use super::objects::{Objects, TreeCache};
use super::tree::{Entry, Found};
use super::{Edits, ReadRecorder, ReadSet, working_tree};
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::lock;

pub const CONFIG_FOLDER: &str = ".keptn";

pub type Tags = BTreeMap<String, Oid>;

#[derive(Clone)]
pub struct Snapshot {
    /// There is no head in a folder that is not a repository, or that has no commit yet.
    pub head: Option<Commit>,
    pub is_shallow: bool,
    /// This is true for a person's own clone, which may lack what others have pushed.
    pub is_checkout: bool,
    pub(super) store: Arc<SnapshotData>,
    config: Option<Entry>,
    /// Lookups at the head see these changes, although they are in no commit.
    edits: Edits,
    /// Lookups at the head are noted here if a `ReadRecorder` made this copy.
    read_set: Option<Arc<Mutex<ReadSet>>>,
}

/// The refs that a remote lists. Each field becomes the field of `SnapshotData` with the same name.
pub(super) struct Refs {
    pub branch: Option<String>,
    pub default_branch: Option<String>,
    pub tags: Tags,
    pub kept: BTreeSet<String>,
}

/// The part of a snapshot that all of its edited copies share.
#[derive(Default)]
pub(super) struct SnapshotData {
    /// The ref that the head was read from, if that is a branch.
    pub branch: Option<String>,
    /// This is the remote's default branch, if the remote names one.
    pub default_branch: Option<String>,
    /// This is the path from the repository's root to the folder that holds `.keptn`. It ends in `/` unless it is
    /// empty.
    pub prefix: String,
    pub tags: Tags,
    pub policy: Arc<super::signatures::Policy>,
    /// The commits that a remote keeps for Towpath.
    pub kept: BTreeSet<String>,
    /// This is set if the head's files come from disk rather than from a commit.
    pub working_tree: Option<PathBuf>,
    /// This caches the paths outside `.keptn` that were read from the head.
    pub reads_outside_config: Mutex<HashMap<String, Option<Found>>>,
    pub objects: Option<Mutex<Objects>>,
    pub ancestry_cache: Mutex<HashMap<(String, String), Ancestry>>,
    /// The folder of a repository that exists only for this snapshot and those made from it.
    pub scratch: Option<Arc<tempfile::TempDir>>,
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
                return Self::assemble(
                    None,
                    None,
                    SnapshotData { working_tree: Some(folder), ..SnapshotData::default() },
                );
            }
            Err(error) => return Err(explain_open_error(error)),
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
        let branch = match revision.filter(|name| *name != "HEAD") {
            Some(name) => Some(format!("refs/heads/{name}")).filter(|name| repository.find_reference(name).is_ok()),
            None => checked_out(&repository),
        };
        Self::assemble(
            Some(repository),
            head,
            SnapshotData { branch, prefix, tags, working_tree, ..SnapshotData::default() },
        )
    }

    pub(super) fn of_mirror(repository: Repository, head: Oid, refs: Refs, previous: Option<&Self>) -> Result<Self> {
        let Refs { branch, default_branch, tags, kept } = refs;
        let tree_cache = previous.and_then(Self::objects).map(|objects| objects.tree_cache()).unwrap_or_default();
        let store = SnapshotData { branch, default_branch, tags, kept, ..SnapshotData::default() };
        Self::assemble_with_cache(tree_cache, Some(repository), Some(head), store)
    }

    pub(super) fn assemble(repository: Option<Repository>, head: Option<Oid>, store: SnapshotData) -> Result<Self> {
        Self::assemble_with_cache(TreeCache::default(), repository, head, store)
    }

    fn assemble_with_cache(
        tree_cache: TreeCache,
        repository: Option<Repository>,
        head: Option<Oid>,
        store: SnapshotData,
    ) -> Result<Self> {
        let head = match (&repository, head) {
            (Some(repository), Some(id)) => Some(Commit::read(repository, id)?),
            _ => None,
        };
        let mut snapshot = Self {
            head,
            is_shallow: repository.as_ref().is_some_and(Repository::is_shallow),
            is_checkout: repository.as_ref().is_some_and(|repository| !repository.is_bare()),
            store: Arc::new(SnapshotData {
                objects: repository.map(|repository| Mutex::new(Objects::new(repository, tree_cache))),
                ..store
            }),
            config: None,
            edits: Edits::default(),
            read_set: None,
        };
        let config = snapshot.read_head(CONFIG_FOLDER).map_err(|problem| problem.in_file(CONFIG_FOLDER))?;
        snapshot.config = config.map(|found| found.entry);
        Ok(snapshot)
    }

    /// Sets the signature policy of a snapshot that was just read, and that nothing shares yet.
    pub(super) fn under(mut self, policy: super::signatures::Policy) -> Result<Self> {
        let store = Arc::get_mut(&mut self.store).ok_or_else(|| Problem::new("the snapshot is in use already"))?;
        store.policy = Arc::new(policy);
        Ok(self)
    }

    pub fn head_id(&self) -> Option<&str> {
        self.head.as_ref().map(|head| head.id.as_str())
    }

    /// Returns a copy with `.keptn` as the head's commit has it, whatever is on disk.
    pub fn as_committed(&self) -> Result<Self> {
        let config = self.head.as_ref().map(|head| self.read_commit(&head.id, CONFIG_FOLDER)).transpose()?.flatten();
        Ok(Self { config: config.map(|found| found.entry), ..self.clone() })
    }

    /// Returns the snapshot as it would be after a commit of `edits`.
    pub fn edited(&self, edits: &Edits) -> Result<Self> {
        let mut edited = Self { config: edits.apply_at(CONFIG_FOLDER, self.config.clone())?, ..self.clone() };
        edited.edits.extend(edits.clone());
        Ok(edited)
    }

    /// Looks up a path with no `.` or `..` in it, at `commit` or else at the head.
    pub fn find(&self, commit: Option<&str>, path: &str) -> Result<Option<Found>> {
        if let Some(commit) = commit {
            return self.read_commit(commit, path);
        }
        let found = self.find_at_head(path);
        if let Some(read_set) = &self.read_set {
            lock(read_set).note(path, &found);
        }
        found
    }

    pub fn tracer(&self) -> ReadRecorder {
        let read_set = Arc::new(Mutex::default());
        ReadRecorder { snapshot: Self { read_set: Some(read_set.clone()), ..self.clone() }, read_set }
    }

    fn find_at_head(&self, path: &str) -> Result<Option<Found>> {
        if let (CONFIG_FOLDER, rest) = path.split_once('/').unwrap_or((path, "")) {
            return Ok(self.config.as_ref().and_then(|config| config.descend(rest)));
        }
        let known = lock(&self.store.reads_outside_config).get(path).cloned();
        let found = known.map_or_else(|| self.read_head(path), Ok)?;
        lock(&self.store.reads_outside_config).insert(path.to_owned(), found.clone());
        if found.as_ref().is_some_and(|found| !found.rest.is_empty()) {
            return Ok(found);
        }
        Ok(self.edits.apply_at(path, found.map(|found| found.entry))?.map(|entry| Found { entry, rest: String::new() }))
    }

    /// Returns the files and links at any depth below `folder`, by their paths within it. No link is followed.
    pub fn leaves(&self, commit: Option<&str>, folder: &str) -> Result<BTreeMap<String, Entry>> {
        match self.find(commit, folder)? {
            Some(Found { entry: entry @ Entry::Folder(_), .. }) => Ok(entry.leaves()),
            Some(_) => {
                Err(Problem::new("it is not a folder of its own").in_file(folder).hint("replace the link or file"))
            }
            None => Ok(BTreeMap::new()),
        }
    }

    fn read_head(&self, path: &str) -> Result<Option<Found>> {
        match (self.working_tree(), &self.head) {
            (Some(root), _) => self.refuse_if_sparse(path).and_then(|()| working_tree::find(root, path)),
            (None, Some(head)) => self.read_commit(&head.id, path),
            (None, None) => Ok(None),
        }
    }

    pub(super) fn working_tree(&self) -> Option<&Path> {
        self.store.working_tree.as_deref()
    }

    pub(super) fn objects(&self) -> Option<MutexGuard<'_, Objects>> {
        self.store.objects.as_ref().map(lock)
    }

    /// Opens a second handle on the repository for slow work, which readers of this snapshot must not wait for.
    pub(super) fn reopen(&self) -> Result<Option<Repository>> {
        Ok(self.objects().map(|objects| Repository::open(objects.repository.path())).transpose()?)
    }

    /// Fails if a sparse checkout leaves out part of `path`, because the missing files would look deleted.
    fn refuse_if_sparse(&self, path: &str) -> Result<()> {
        let Some(objects) = self.objects() else { return Ok(()) };
        let repository = &objects.repository;
        if !repository.path().join("info/sparse-checkout").exists() {
            return Ok(());
        }
        let folder = format!("{}{path}/", self.store.prefix);
        let is_left_out = |entry: git2::IndexEntry| {
            entry.flags_extended & git2::IndexEntryExtendedFlag::SKIP_WORKTREE.bits() != 0
                && entry.path.starts_with(folder.trim_start_matches('/').as_bytes())
        };
        if repository.index().is_ok_and(|index| !index.iter().any(is_left_out)) {
            return Ok(());
        }
        Err(Problem::new("this checkout is sparse, and lacks some of the folder")
            .hint(format!("run `git sparse-checkout add {folder}`, or pass --rev HEAD")))
    }

    fn read_commit(&self, commit: &str, path: &str) -> Result<Option<Found>> {
        let Some(mut objects) = self.objects() else { return Ok(None) };
        objects.find(commit.parse()?, format!("{}{path}", self.store.prefix).trim_end_matches('/'))
    }

    /// Returns the full id of the commit that starts with `id`, if the repository has it.
    pub fn commit(&self, id: &str) -> Option<String> {
        Some(self.objects()?.repository.find_commit_by_prefix(id).ok()?.id().to_string())
    }

    /// Returns whether `commit` descends from `earlier`, which may come from a clone with more history or a different
    /// history.
    pub fn descent(&self, commit: &str, earlier: &str) -> Ancestry {
        let find =
            || self.objects().map_or(Ancestry::Unknown, |objects| Ancestry::of(&objects.repository, commit, earlier));
        *lock(&self.store.ancestry_cache).entry((commit.to_owned(), earlier.to_owned())).or_insert_with(find)
    }

    pub(super) fn has_refs(&self, head: Oid, tags: &Tags) -> bool {
        self.head.as_ref().is_some_and(|commit| commit.id == head.to_string()) && self.store.tags == *tags
    }

    /// Returns whether the two snapshots have the same head, tags, `.keptn` and allowed signers.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.head == other.head
            && self.store.tags == other.store.tags
            && self.config == other.config
            && self.store.policy == other.store.policy
    }

    /// Returns whether Git is in the middle of changing the working tree, which then matches no single commit.
    pub fn is_being_rewritten(&self) -> bool {
        self.working_tree().is_some()
            && self.objects().is_some_and(|objects| objects.repository.path().join("index.lock").exists())
    }

    /// Returns the files and folders to watch, because a change in them makes a new snapshot.
    pub fn places(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if let Some(root) = self.working_tree() {
            paths.extend(
                lock(&self.store.reads_outside_config)
                    .keys()
                    .map(String::as_str)
                    .chain([CONFIG_FOLDER])
                    .map(|path| root.join(path)),
            );
        }
        if let Some(objects) = self.objects() {
            let repository = &objects.repository;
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

fn explain_open_error(error: git2::Error) -> Problem {
    let hint = match error.code() {
        ErrorCode::NotFound => "run `git init` and commit there, or name a Git repository",
        ErrorCode::Owner => "if you trust it, run `git config --global --add safe.directory FOLDER`",
        _ => "name a readable repository that uses neither SHA-256 nor reftable",
    };
    Problem::from(error).hint(hint)
}

/// Returns the branch that HEAD is on, even before its first commit.
pub(super) fn checked_out(repository: &Repository) -> Option<String> {
    String::from_utf8(repository.find_reference("HEAD").ok()?.symbolic_target_bytes()?.to_vec()).ok()
}

fn local_tags(repository: &Repository) -> Result<Tags> {
    let mut tags = Tags::new();
    for reference in repository.references_glob("refs/tags/*")? {
        let reference = reference?;
        let name = reference.name().ok().and_then(|name| name.strip_prefix("refs/tags/"));
        if let Some(name) = name
            && let Some(target) = reference.target()
        {
            tags.insert(name.to_owned(), target);
        }
    }
    Ok(tags)
}

/// A branch wins over a tag of the same name, unlike in Git: tags here are versions of one service.
fn resolve(repository: &Repository, revision: &str) -> Result<Oid> {
    let mut spellings = Vec::new();
    if !revision.starts_with("HEAD") {
        spellings.push(format!("refs/heads/{revision}"));
        spellings.push(format!("refs/remotes/origin/{revision}"));
    }
    spellings.push(revision.to_owned());
    let mut found = spellings.iter().filter_map(|name| repository.revparse_single(name).ok()?.peel_to_commit().ok());
    found.next().map(|commit| commit.id()).ok_or_else(|| unknown_revision(revision))
}

pub(super) fn unknown_revision(revision: &str) -> Problem {
    Problem::new(format!("the repository has no branch, tag or commit `{revision}`"))
        .hint("check the name, or fetch it")
}

pub(super) fn no_default_branch() -> Problem {
    Problem::new("the repository is empty, or its default branch has no commit")
        .hint("push a commit with a .keptn folder (`towpath init` writes one), or name a branch with --rev")
}
