//! Reads a config repository as snapshots, each a folder or a commit with its tags, and writes commits and tags to it.
//!
//! Everything here blocks, so callers on the async runtime go through `threads::blocking`.
//!
//! Start with `snapshot.rs`.

mod access;

mod branches;
mod cached;
mod checkout;
mod details;
mod edits;
mod environment;
mod history;
mod lfs;
mod listing;
mod merge;
mod mirror;
mod objects;
mod options;
mod packs;
mod pull_request;
mod push;
mod read_set;
mod signatures;
mod snapshot;
mod tags;
mod tree;
mod working_tree;
mod write;

use std::fmt;
use std::path::{Path, PathBuf};

pub use access::{Login, TokenSource};
pub use checkout::Upstream;
pub use details::CommitDetails;
pub use edits::{Edits, Files, below};
pub use history::{Ancestry, Commit};
pub use lfs::is_pointer as is_lfs_pointer;
pub use merge::{Merge, TextMerge, merge_text};
pub use options::{authority, start_library};
pub use read_set::{ReadRecorder, ReadSet};
pub use signatures::Signers;
pub use snapshot::{CONFIG_FOLDER, Snapshot};
pub use tree::{Blob, Entry, Folder, Found, TreeSize, is_within};
pub use write::{Author, Draft};

use self::access::{CredentialPolicy, MachineCredentials};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;

/// Where a repository is, and which of its revisions to read.
#[derive(Clone)]
pub struct Origin {
    address: Address,
    revision: Option<String>,
    cache: PathBuf,
    credentials: CredentialPolicy,
    signing: signatures::KeyFiles,
}

#[derive(Clone)]
enum Address {
    Folder(PathBuf),
    Url(String),
}

impl Origin {
    pub fn new(repository: &str, revision: Option<&str>, cache: &Path) -> Self {
        let path = Path::new(repository);
        let scp_like = repository.split_once(':').is_some_and(|(host, _)| !host.contains('/')) && !path.exists();
        let address = if scp_like || repository.contains("://") {
            Address::Url(repository.to_owned())
        } else {
            Address::Folder(path.to_owned())
        };
        let revision = revision.map(str::to_owned);
        let cache = cache.join("git");
        Self {
            address,
            revision,
            cache,
            credentials: CredentialPolicy::of_config_repository(),
            signing: signatures::KeyFiles::default(),
        }
    }

    /// Returns the origin of another repository to take files from. A revision may follow the URL after `#`.
    pub fn source(&self, url: &str, cache: &Path) -> Self {
        let (url, revision) = url.split_once('#').map_or((url, None), |(url, revision)| (url, Some(revision)));
        let site = |url: &str| url::Url::parse(url).ok().map(|url| url.origin());
        let is_same_host =
            matches!(&self.address, Address::Url(own) if site(own).is_some_and(|own| Some(own) == site(url)));
        Self {
            credentials: if is_same_host { self.credentials.on_same_host() } else { self.credentials.on_other_host() },
            ..Self::new(url, revision, cache)
        }
    }

    /// Returns the origin of a remote repository that an object in the cluster names. It gets none of this machine's
    /// credentials.
    pub fn guest(url: &str, revision: Option<&str>, login: Option<Login>, cache: &Path) -> Self {
        Self {
            address: Address::Url(url.to_owned()),
            credentials: CredentialPolicy::of_referenced_repository(login),
            ..Self::new(url, revision, cache)
        }
    }

    /// Adds a source of tokens, which is used whenever the environment has no token that the server accepts.
    pub fn borrowing(self, token_source: TokenSource) -> Self {
        Self { credentials: CredentialPolicy { token_source: Some(token_source), ..self.credentials }, ..self }
    }

    /// Uses this login in place of this machine's credentials.
    pub fn signing_in(self, login: Login) -> Self {
        Self { credentials: CredentialPolicy { login: Some(login), ..self.credentials }, ..self }
    }

    /// Withholds this machine's credentials from the repository and from any that it names. This is for a tenant's
    /// project.
    pub fn without_machine_credentials(self) -> Self {
        Self { credentials: CredentialPolicy { machine: MachineCredentials::None, ..self.credentials }, ..self }
    }

    /// Returns a remote repository's URL, including any credentials in it.
    pub fn url(&self) -> Option<&str> {
        if let Address::Url(url) = &self.address { Some(url) } else { None }
    }

    fn not_remote(&self) -> Problem {
        Problem::new(format!("{self} is not a remote repository")).hint("name its URL")
    }

    pub fn folder(&self) -> Option<&Path> {
        if let Address::Folder(path) = &self.address { Some(path) } else { None }
    }

    /// Reads the repository. If signatures are required, the head must be signed, and a folder is read as that commit
    /// has it.
    pub fn snapshot(&self) -> Result<Snapshot> {
        if self.signing.require_signatures() && self.folder().is_some() && self.revision.is_none() {
            self.snapshot_to_build_on()?.refuse_uncommitted()?;
            return self.at("HEAD").snapshot();
        }
        self.snapshot_to_build_on()
    }

    /// Reads the repository, including a folder's uncommitted edits. The head's signature is still checked, since
    /// Towpath's own signature on a new commit would vouch for it.
    pub fn snapshot_to_build_on(&self) -> Result<Snapshot> {
        let snapshot = self.unchecked_snapshot()?;
        snapshot.check_head()?;
        Ok(snapshot)
    }

    /// Reads the repository without checking signatures. This is for files that someone offers, and that are not
    /// applied as they are.
    pub fn unchecked_snapshot(&self) -> Result<Snapshot> {
        let policy = self.signing.read()?;
        let snapshot = match &self.address {
            Address::Folder(path) => Snapshot::of_folder(path, self.revision.as_deref()),
            Address::Url(url) => {
                mirror::fetch(url, self.revision.as_deref(), &self.cache, &self.credentials)?.snapshot(None)
            }
        };
        snapshot?.under(policy)
    }

    /// Reads the repository again. It returns `None` if a remote's refs, and who may sign them, are still those of
    /// `previous`.
    pub fn snapshot_after(&self, previous: &Snapshot) -> Result<Option<Snapshot>> {
        let Address::Url(url) = &self.address else { return self.snapshot().map(Some) };
        let policy = self.signing.read()?;
        let fetched = mirror::fetch(url, self.revision.as_deref(), &self.cache, &self.credentials)?;
        if previous.has_refs(fetched.head, &fetched.refs.tags) && policy == *previous.store.policy {
            return Ok(None);
        }
        let snapshot = fetched.snapshot(Some(previous))?.under(policy)?;
        snapshot.check_head()?;
        Ok(Some(snapshot))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Address::Folder(path) => path.display().fmt(f),
            Address::Url(url) => f.write_str(&redact::url(url)),
        }
    }
}

/// Waits for a program from one of the runtime's blocking threads.
fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Handle::try_current();
    Ok(runtime.map_err(|error| Problem::new(error.to_string()).hint("report this as a bug"))?.block_on(work))
}
