//! Reads a remote repository from its mirror alone, for a server that starts while the remote is away.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use git2::Repository;

use super::listing::Listing;
use super::{Origin, Snapshot, mirror};
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};

impl Origin {
    /// Reads the repository at `commit`, with the tags of the last fetch. Signatures are checked as they are after a
    /// fetch.
    pub fn cached_snapshot(&self, commit: &str) -> Result<Snapshot> {
        let folder = self.mirror_folder()?;
        let missing = || {
            Problem::new(format!("the cache of {self} does not have commit {commit:.10}"))
                .hint("make the repository reachable again")
                .transient()
        };
        let listing = Listing::read(&folder).ok_or_else(missing)?;
        let repository = Repository::open_bare(&folder).map_err(|_| missing())?;
        let head = repository.find_commit(commit.parse()?).map_err(|_| missing())?.id();
        let refs = listing.refs_for(self.revision.as_deref());
        let snapshot = Snapshot::of_mirror(repository, head, refs, None)?.under(self.signing.read()?)?;
        snapshot.check_head()?;
        Ok(snapshot)
    }

    /// Notes which project this revision holds. The name is what finds the last applied commit in the cluster.
    pub fn remember_project(&self, name: &str) -> Result<()> {
        write_if_changed(&self.project_file()?, name).map_err(|error| {
            Problem::new(format!("cannot write to the cache of {self}: {error}")).hint("make room in the data folder")
        })
    }

    pub fn remembered_project(&self) -> Option<String> {
        fs::read_to_string(self.project_file().ok()?).ok()
    }

    fn project_file(&self) -> Result<PathBuf> {
        let revision = Digest::of(self.revision.as_deref().unwrap_or("")).short(16);
        Ok(self.mirror_folder()?.join(format!("towpath-project-{revision}")))
    }

    fn mirror_folder(&self) -> Result<PathBuf> {
        let url = self.url().ok_or_else(|| self.not_remote())?;
        Ok(mirror::folder(&self.cache, url))
    }
}

/// Replaces a file atomically, so that a crash or a full disk leaves the old content whole.
pub(super) fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|before| before == text) {
        return Ok(());
    }
    let next = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    fs::write(&next, text)?;
    next.persist(path)?;
    Ok(())
}
