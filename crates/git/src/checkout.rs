//! A person's clone: where it pushes to, what it would commit, and bringing it up to date.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use git2::build::CheckoutBuilder;
use git2::{AttrCheckFlags, AttrValue, IndexEntry, IndexTime, Oid, Repository};

use super::snapshot::{checked_out, unknown_revision};
use super::{Address, Edits, Entry, Files, Origin, Snapshot, working_tree};
use towpath_core::problem::{Problem, Result};

pub struct Upstream {
    pub origin: Origin,
    /// This is the clone's name for the remote, such as `origin`.
    remote: String,
}

impl Origin {
    /// Returns this origin, except that a revision that names the checked-out branch means the folder as it is on disk.
    pub fn as_checked_out(&self) -> Self {
        let branch = self.folder().and_then(|folder| checked_out(&Repository::discover(folder).ok()?));
        let revision = self.revision.clone().filter(|name| branch != Some(format!("refs/heads/{name}")));
        Self { revision, ..self.clone() }
    }

    pub fn has_revision(&self) -> bool {
        self.revision.is_some()
    }

    /// Returns the remote branch that the clone pushes to, or `None` if it is not a clone or has no remote.
    pub fn upstream(&self, clone: &Snapshot) -> Result<Option<Upstream>> {
        let Some(repository) = clone.reopen()? else { return Ok(None) };
        if !clone.is_checkout {
            return Ok(None);
        }
        let branch = clone.store.branch.as_deref();
        let tracked = |setting: &str| {
            repository
                .config()
                .ok()?
                .get_string(&format!("branch.{}.{setting}", branch?.strip_prefix("refs/heads/")?))
                .ok()
        };
        let remote = tracked("remote").unwrap_or_else(|| "origin".to_owned());
        let Ok(found) = repository.find_remote(&remote) else { return Ok(None) };
        if !clone.store.prefix.is_empty() {
            return Err(
                Problem::new("a server reads .keptn only at the root of a remote repository").hint("move it there")
            );
        }
        let url = String::from_utf8_lossy(found.pushurl_bytes().unwrap_or(found.url_bytes())).into_owned();
        let revision = tracked("merge").or(branch.map(str::to_owned)).or(self.revision.clone());
        let cache = self.cache.clone();
        let signing = self.signing.clone();
        let mut origin = Origin { revision, cache, signing, ..Origin::new(&url, None, Path::new("")) };
        if let Address::Folder(path) = &origin.address {
            origin.address =
                Address::Url(format!("file://{}", repository.workdir().unwrap_or(Path::new("")).join(path).display()));
        }
        Ok(Some(Upstream { origin, remote }))
    }
}

impl Snapshot {
    /// Returns the ids of the head and its nearest ancestors, newest first.
    pub fn lineage(&self) -> Vec<String> {
        self.head.iter().flat_map(|head| std::iter::once(&head.id).chain(&head.ancestors)).cloned().collect()
    }

    /// Returns the newest commit of a clone's `lineage` that this branch has too.
    pub fn fork_point(&self, lineage: &[String]) -> Option<String> {
        let head = self.head_id()?;
        lineage.iter().filter_map(|id| self.commit(id)).find(|id| !self.descent(head, id).is_known_not_to_descend())
    }

    /// What a commit of `folder` would hold: its files and links by path within it, less those that Git ignores, and
    /// with the line ends that Git would give them.
    pub fn files_to_commit(&self, folder: &str) -> Result<Files> {
        let files = self.leaves(None, folder)?;
        let (Some(repository), Some(root)) = (self.reopen()?, self.working_tree()) else { return Ok(files) };
        let index = repository.index()?;
        let mut kept = Files::new();
        for (name, mut entry) in files {
            let inside = format!("{folder}/{name}").trim_start_matches('/').to_owned();
            let path = format!("{}{inside}", self.store.prefix);
            let staged = index.get_path(path.as_ref(), 0);
            if staged.is_none() && repository.is_path_ignored(&path).unwrap_or(false) {
                continue;
            }
            if let Entry::File(blob) = &entry {
                let stored = match staged {
                    // Only Git runs a filter, and what is on disk may be the plain text of an encrypted file.
                    Some(staged) if has_filter(&repository, &path) && is_as_staged(&root.join(&inside), &staged) => {
                        Some(staged.id)
                    }
                    _ if has_filter(&repository, &path) => {
                        return Err(Problem::new("Git stores this file through a filter, which Towpath cannot run")
                            .in_file(&inside)
                            .hint("`git add` it first"));
                    }
                    _ if blob.bytes.contains(&b'\r') => Some(repository.blob_path(&root.join(&inside))?),
                    _ => None,
                };
                if let Some(id) = stored {
                    entry = Entry::of_content(repository.find_blob(id)?.content(), blob.is_executable);
                }
            }
            kept.insert(name, entry);
        }
        Ok(kept)
    }
}

fn has_filter(repository: &Repository, path: &str) -> bool {
    let value = repository.get_attr(path.as_ref(), "filter", AttrCheckFlags::default());
    matches!(value.map(AttrValue::from_string), Ok(AttrValue::String(_)))
}

fn is_as_staged(file: &Path, staged: &IndexEntry) -> bool {
    let facts = |found: Metadata| (found.len() as u32, found.mtime() as i32, found.mtime_nsec() as u32);
    std::fs::metadata(file).map(facts).ok()
        == Some((staged.file_size, staged.mtime.seconds(), staged.mtime.nanoseconds()))
}

impl Upstream {
    /// A tag on any branch is delivered, so work that is not merged must not get one by accident.
    pub fn refuse_side_branch(&self, remote: Result<Snapshot>, is_asked_for: bool) -> Result<Snapshot> {
        if is_asked_for {
            return remote;
        }
        let own = self.origin.revision.as_deref();
        let is_default = |remote: &Snapshot| {
            remote.store.default_branch.is_none() || remote.store.default_branch == remote.store.branch
        };
        match (own.and_then(|name| name.strip_prefix("refs/heads/")), remote) {
            (Some(name), Ok(remote)) if !is_default(&remote) => Err(side_branch(name)),
            (Some(name), Err(problem)) if problem == unknown_revision(&format!("refs/heads/{name}")) => {
                Err(side_branch(name))
            }
            (_, remote) => remote,
        }
    }

    /// Brings the clone to the remote's head and gives it `tag`, as `git pull --ff-only` would if `published`, the
    /// edits that the remote now has, were not in its way. False if the clone has commits or edits that keep it from
    /// that.
    pub fn catch_up(&self, clone: &Snapshot, tag: &str, published: &Edits) -> Result<bool> {
        let remote = self.origin.snapshot()?;
        let (Some(repository), Some(mirror), Some(head)) = (clone.reopen()?, remote.reopen()?, &remote.head) else {
            return Ok(false);
        };
        let head: Oid = head.id.parse()?;
        let tagged = remote.tag_id(tag);
        let mut pack = mirror.packbuilder()?;
        let mut walk = mirror.revwalk()?;
        walk.push(head)?;
        let own = repository.head().and_then(|head| head.peel_to_commit()).map(|commit| commit.id()).ok();
        if let Some(shared) = remote.fork_point(&clone.lineage()) {
            walk.hide(shared.parse()?)?;
        }
        if let Some(id) = tagged {
            walk.push(id)?;
            pack.insert_object(id, None)?;
        }
        pack.insert_walk(&mut walk)?;
        pack.write(&repository.commondir().join("objects/pack"), 0)?;
        repository.odb()?.refresh()?;

        if let Some(id) = tagged {
            let _ = repository.reference(&format!("refs/tags/{tag}"), id, false, "");
        }
        if let Some(name) = remote.store.branch.as_deref().and_then(|name| name.strip_prefix("refs/heads/")) {
            repository.reference(&format!("refs/remotes/{}/{name}", self.remote), head, true, "towpath publish")?;
        }
        // A detached checkout has no branch to bring along.
        let (Some(branch), Some(own), Some(root)) = (checked_out(&repository), own, clone.working_tree()) else {
            return Ok(true);
        };
        if own != head && !repository.graph_descendant_of(head, own)? {
            return Ok(false);
        }
        // With the published files in place, staged and known as the base, they are no local changes to a checkout.
        let baseline = published.write_tree(&repository, Some(&repository.find_commit(own)?.tree()?))?;
        let baseline = repository.find_tree(baseline)?;
        let target = repository.find_commit(head)?.tree()?;
        let mut incoming = Edits::default();
        for delta in repository.diff_tree_to_tree(Some(&baseline), Some(&target), None)?.deltas() {
            let Some(path) = delta.new_file().path().and_then(Path::to_str) else { return Ok(false) };
            let is_published = published.iter().any(|(edited, _)| edited == path);
            if !is_published && repository.status_file(path.as_ref()).is_ok_and(|status| !status.is_empty()) {
                return Ok(false);
            }
            incoming.remove(path);
        }
        incoming.extend(published.clone());
        if incoming.iter().any(|(path, _)| has_filter(&repository, path)) {
            return Ok(false);
        }
        let mut options = CheckoutBuilder::new();
        options.force().disable_pathspec_match(true);
        for (path, _) in incoming.iter() {
            options.path(path);
        }
        if !incoming.is_empty() {
            working_tree::write(root, published)?;
            repository.checkout_tree(target.as_object(), Some(&mut options))?;
            update_index(&repository, head, &incoming)?;
        }
        repository.reference_matching(&branch, head, true, own, "towpath publish")?;
        Ok(true)
    }
}

fn side_branch(name: &str) -> Problem {
    Problem::new(format!("this clone is on {name}, which is not the remote's default branch"))
        .hint(format!("merge it first; or push it, and pass `--rev {name}` to publish there"))
}

/// Makes the index say what `commit` does about the edited paths.
pub(super) fn update_index(repository: &Repository, commit: Oid, edits: &Edits) -> Result<(), git2::Error> {
    let tree = repository.find_commit(commit)?.tree()?;
    let mut index = repository.index()?;
    index.read(true)?;
    for (path, _) in edits.iter() {
        let Ok(entry) = tree.get_path(path.as_ref()) else {
            index.remove_path(path.as_ref())?;
            continue;
        };
        let never = IndexTime::new(0, 0);
        index.add(&IndexEntry {
            ctime: never,
            mtime: never,
            dev: 0,
            ino: 0,
            mode: entry.filemode().cast_unsigned(),
            uid: 0,
            gid: 0,
            file_size: 0,
            id: entry.id(),
            flags: 0,
            flags_extended: 0,
            path: path.into(),
        })?;
    }
    index.write()
}
