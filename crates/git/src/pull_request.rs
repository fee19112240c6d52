//! Fetches a pull request beside the mirror. What a stranger pushed never enters the mirror, or holds it up.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use git2::{AutotagOption, Direction, FetchOptions, Repository};

use super::access::{self, RemoteOperation};
use super::{Origin, Snapshot, mirror};
use towpath_core::problem::{Problem, Result};

const FETCH_TIMEOUT: Duration = Duration::from_secs(120);
const FOLDER: &str = "aside";

impl Origin {
    /// Fetches the commit at `reference` into a temporary repository, which borrows the objects of `base` and is
    /// deleted with its last snapshot.
    pub fn fetch_into_temporary_repository(&self, base: &Snapshot, reference: &str) -> Result<Snapshot> {
        let (Some(url), Some(mirror), Some(base_head)) = (self.url(), base.reopen()?, &base.head) else {
            return Err(self.not_remote());
        };
        let parent = self.cache.join(FOLDER);
        let unwritable =
            |error| Problem::new(format!("cannot write to {}: {error}", parent.display())).hint("make room there");
        let scratch = fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent)).map_err(unwritable)?;
        Repository::init_bare(scratch.path())?;
        let mirror_objects = mirror.path().join("objects");
        fs::write(scratch.path().join("objects/info/alternates"), mirror_objects.as_os_str().as_encoded_bytes())
            .map_err(unwritable)?;
        let repository = mirror::open(scratch.path())?;
        repository.reference("refs/heads/base", base_head.id.parse()?, true, "")?;

        let deadline = Instant::now() + FETCH_TIMEOUT;
        let credentials = self.credentials.on_same_host();
        let download = || {
            let mut remote = repository.remote_anonymous(url)?;
            let callbacks = || access::callbacks(url, deadline, &credentials);
            let mut connection = remote.connect_auth(Direction::Fetch, Some(callbacks()), Some(access::proxy()))?;
            let head = connection.list()?.iter().find(|head| head.name() == reference).map(|head| head.oid());
            let mut options = FetchOptions::new();
            options.remote_callbacks(callbacks()).proxy_options(access::proxy()).download_tags(AutotagOption::None);
            head.map(|head| connection.remote().download(&[reference], Some(&mut options)).map(|()| head)).transpose()
        };
        let head = download().map_err(|error| access::explain(RemoteOperation::Fetch, url, &credentials, &error))?;
        let head = head.ok_or_else(|| {
            Problem::new(format!("{self} has no {reference} yet")).hint("wait for the forge to make it").transient()
        })?;
        let mut store = base.store.for_another_commit(base);
        store.scratch = Some(Arc::new(scratch));
        Snapshot::assemble(Some(repository), Some(head), store)
    }

    /// Removes the temporary repositories that a killed process has left behind.
    pub fn remove_temporary_repositories(&self) {
        let _ = fs::remove_dir_all(self.cache.join(FOLDER));
    }
}
