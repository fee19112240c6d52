//! Reads a config repository as snapshots, each a folder or a commit with its tags, and writes commits and tags to it.
//!
//! Everything here blocks, so callers on the async runtime go through `threads::blocking`.
//!
//! Start with `snapshot.rs`.

mod access;
mod aside;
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
mod push;
mod signatures;
mod snapshot;
mod tags;
mod trail;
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
pub use signatures::Signers;
pub use snapshot::{CONFIG_FOLDER, Snapshot};
pub use trail::{ReadRecorder, ReadSet};
pub use tree::{Blob, Entry, Folder, Found, TreeSize, is_within};
pub use write::{Author, Draft};

use self::access::{MachineCredentials, Trust};
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;

/// Where a repository is, and which of its revisions to read.
#[derive(Clone)]
pub struct Origin {
    address: Address,
    revision: Option<String>,
    cache: PathBuf,
    trust: Trust,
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
        let address = match scp_like || repository.contains("://") {
            true => Address::Url(repository.to_owned()),
            false => Address::Folder(path.to_owned()),
        };
        let (revision, cache) = (revision.map(str::to_owned), cache.join("git"));
        Self {
            address,
            revision,
            cache,
            trust: Trust::of_config_repository(),
            signing: signatures::KeyFiles::default(),
        }
    }

    /// Another repository, to take files from. A revision may follow the URL after `#`.
    pub fn source(&self, url: &str, cache: &Path) -> Self {
        let (url, revision) = url.split_once('#').map_or((url, None), |(url, revision)| (url, Some(revision)));
        let site = |url: &str| url::Url::parse(url).ok().map(|url| url.origin());
        let is_neighbour =
            matches!(&self.address, Address::Url(own) if site(own).is_some_and(|own| Some(own) == site(url)));
        Self {
            trust: if is_neighbour { self.trust.on_same_host() } else { self.trust.on_other_host() },
            ..Self::new(url, revision, cache)
        }
    }

    /// A remote repository that an object in the cluster names.
    pub fn guest(url: &str, revision: Option<&str>, login: Option<Login>, cache: &Path) -> Self {
        Self { address: Address::Url(url.to_owned()), trust: Trust::of_guest(login), ..Self::new(url, revision, cache) }
    }

    /// With a token for whenever the environment has none that the server takes.
    pub fn borrowing(self, lender: TokenSource) -> Self {
        Self { trust: Trust { lender: Some(lender), ..self.trust }, ..self }
    }

    /// With these credentials in place of this machine's.
    pub fn signing_in(self, login: Login) -> Self {
        Self { trust: Trust { login: Some(login), ..self.trust }, ..self }
    }

    /// For a project with bounds. Neither its repository nor any that it names gets this machine's credentials.
    pub fn without_machine_credentials(self) -> Self {
        Self { trust: Trust { machine: MachineCredentials::None, ..self.trust }, ..self }
    }

    /// With any credentials that it holds.
    pub fn url(&self) -> Option<&str> {
        if let Address::Url(url) = &self.address { Some(url) } else { None }
    }

    fn not_remote(&self) -> Problem {
        Problem::new(format!("{self} is not a remote repository")).hint("name its URL")
    }

    pub fn folder(&self) -> Option<&Path> {
        if let Address::Folder(path) = &self.address { Some(path) } else { None }
    }

    /// Where signatures are required, its head has one, and a folder is read as that commit has it.
    pub fn snapshot(&self) -> Result<Snapshot> {
        if self.signing.require_signatures() && self.folder().is_some() && self.revision.is_none() {
            self.snapshot_to_build_on()?.refuse_uncommitted()?;
            return self.at("HEAD").snapshot();
        }
        self.snapshot_to_build_on()
    }

    /// A folder with its edits. The head is checked all the same, since Towpath's signature would vouch for it.
    pub fn snapshot_to_build_on(&self) -> Result<Snapshot> {
        let snapshot = self.unchecked_snapshot()?;
        snapshot.check_head().map(|()| snapshot)
    }

    /// For files that someone offers, and that are not applied as they are.
    pub fn unchecked_snapshot(&self) -> Result<Snapshot> {
        let policy = self.signing.read()?;
        let snapshot = match &self.address {
            Address::Folder(path) => Snapshot::of_folder(path, self.revision.as_deref()),
            Address::Url(url) => mirror::fetch(url, self.revision.as_deref(), &self.cache, &self.trust)?.snapshot(None),
        };
        snapshot?.under(policy)
    }

    /// `None` if a remote's refs, and who may sign them, are still those of `previous`.
    pub fn snapshot_after(&self, previous: &Snapshot) -> Result<Option<Snapshot>> {
        let Address::Url(url) = &self.address else { return self.snapshot().map(Some) };
        let policy = self.signing.read()?;
        let fetched = mirror::fetch(url, self.revision.as_deref(), &self.cache, &self.trust)?;
        if previous.has_refs(fetched.head, &fetched.refs.tags) && policy == *previous.store.policy {
            return Ok(None);
        }
        let snapshot = fetched.snapshot(Some(previous))?.under(policy)?;
        snapshot.check_head().map(|()| Some(snapshot))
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
