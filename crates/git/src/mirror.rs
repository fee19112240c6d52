//! Keeps a local copy of a remote repository, and fetches only when its refs name something new.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use git2::{AutotagOption, Direction, FetchOptions, Oid, Repository};

use super::access::{self, CredentialPolicy, RemoteOperation};
use super::listing::Listing;
use super::packs;
use super::snapshot::{self, Snapshot, no_default_branch, unknown_revision};
use super::write::KEPT_REFS;
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact;

const FETCH_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Fetched {
    repository: Repository,
    pub head: Oid,
    pub refs: snapshot::Refs,
}

impl Fetched {
    pub fn snapshot(self, previous: Option<&Snapshot>) -> Result<Snapshot> {
        Snapshot::of_mirror(self.repository, self.head, self.refs, previous)
    }
}

pub fn folder(cache: &Path, url: &str) -> PathBuf {
    cache.join(Digest::of(redact::url(url)).short(16))
}

pub fn fetch(url: &str, revision: Option<&str>, cache: &Path, credentials: &CredentialPolicy) -> Result<Fetched> {
    super::options::prepare_for(url)?;
    let deadline = Instant::now() + FETCH_TIMEOUT;
    let folder = folder(cache, url);
    let _lock = lock(&folder, deadline).map_err(|error| {
        Problem::new(format!("cannot use the cache {}: {error}", folder.display()))
            .hint("set TOWPATH_CACHE_DIR to a folder that you may write to")
    })?;
    // A fetch works without merging packs, and has to on a full disk.
    if let Err(problem) = packs::merge_if_many(&folder) {
        tracing::warn!("{problem}");
    }
    let repository = open(&folder)?;
    let listing = download(&repository, url, revision, deadline, credentials);
    let listing = listing.map_err(|error| access::explain(RemoteOperation::Fetch, url, credentials, &error))?;
    let head = match (listing.followed(revision), revision) {
        (Some((_, id)), _) => repository.find_object(id, None)?.peel_to_commit()?.id(),
        (None, Some(revision)) => {
            repository.find_commit_by_prefix(revision).map_err(|_| unknown_revision(revision))?.id()
        }
        (None, None) => return Err(no_default_branch()),
    };
    if repository.refname_to_id(FETCHED_REF).ok() != Some(head) {
        repository.reference(FETCHED_REF, head, true, "")?;
    }
    if let Err(error) = listing.save(&folder) {
        tracing::warn!("cannot save the list of refs in the cache {}: {error}", folder.display());
    }
    Ok(Fetched { repository, head, refs: listing.refs_for(revision) })
}

/// This is the mirror's only ref, and tells the server what is here already. All other refs are read from the listing.
const FETCHED_REF: &str = "refs/heads/fetched";

fn lock(folder: &Path, deadline: Instant) -> std::io::Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let file = File::create(folder.with_extension("lock"))?;
    while let Err(error) = file.try_lock() {
        if !matches!(error, TryLockError::WouldBlock) || Instant::now() > deadline {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    // Only a killed process can have left these, and each would block every later fetch.
    for stale in [format!("{FETCHED_REF}.lock"), "config.lock".to_owned()] {
        let _ = fs::remove_file(folder.join(stale));
    }
    Ok(file)
}

pub(super) fn open(folder: &Path) -> Result<Repository> {
    let repository = Repository::open_bare(folder).or_else(|_| Repository::init_bare(folder))?;
    let mut config = repository.config()?;
    // Credentials must not follow a redirect to another host.
    if config.get_bool("http.followRedirects").ok() != Some(false) {
        config.set_bool("http.followRedirects", false)?;
    }
    Ok(repository)
}

fn download(
    repository: &Repository,
    url: &str,
    revision: Option<&str>,
    deadline: Instant,
    credentials: &CredentialPolicy,
) -> Result<Listing, git2::Error> {
    let mut remote = repository.remote_anonymous(url)?;
    let mut connection = remote.connect_auth(
        Direction::Fetch,
        Some(access::callbacks(url, deadline, credentials)),
        Some(access::proxy()),
    )?;
    let default_branch = connection.default_branch().ok().map(|name| String::from_utf8_lossy(&name).into_owned());
    let listed = connection.list()?.iter().filter(|head| !head.name().ends_with("^{}") && !head.oid().is_zero());
    let listing = Listing { refs: listed.map(|head| (head.name().to_owned(), head.oid())).collect(), default_branch };

    let followed = listing.followed(revision).map(|(name, _)| name);
    let is_wanted = |name: &str| match &followed {
        _ if name.starts_with("refs/tags/") || name.starts_with(KEPT_REFS) => true,
        Some(followed) => name == followed,
        None => name.starts_with("refs/heads/"),
    };
    let objects = repository.odb()?;
    if listing.refs.iter().any(|(name, id)| is_wanted(name) && !objects.exists(*id)) {
        let branches = followed.unwrap_or_else(|| "refs/heads/*:refs/heads/*".to_owned());
        let mut options = FetchOptions::new();
        options.remote_callbacks(access::callbacks(url, deadline, credentials)).proxy_options(access::proxy());
        options.download_tags(AutotagOption::None);
        let kept = format!("{KEPT_REFS}*:{KEPT_REFS}*");
        connection.remote().download(&[&branches, "refs/tags/*:refs/tags/*", &kept], Some(&mut options))?;
    }
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Entry, Origin};

    /// Commits one file whose content is `text`, and tags the commit with that text.
    fn commit(remote: &Repository, text: &str) -> Oid {
        let author = git2::Signature::now("a", "a@example.com").unwrap();
        let mut tree = remote.treebuilder(None).unwrap();
        tree.insert("file", remote.blob(text.as_bytes()).unwrap(), 0o100644).unwrap();
        let tree = remote.find_tree(tree.write().unwrap()).unwrap();
        let parent = remote.head().and_then(|head| head.peel_to_commit()).ok();
        let id = remote.commit(Some("HEAD"), &author, &author, text, &tree, &Vec::from_iter(&parent)).unwrap();
        remote.reference(&format!("refs/tags/{text}"), id, false, "").unwrap();
        id
    }

    fn remote_in(folder: &Path) -> (Repository, Origin) {
        let remote = Repository::init_bare(folder.join("remote")).unwrap();
        let origin = Origin::new(&format!("file://{}", remote.path().display()), None, &folder.join("cache"));
        (remote, origin)
    }

    fn has_text(snapshot: &Snapshot, commit: Oid, text: &str) -> bool {
        let found = snapshot.find(Some(&commit.to_string()), "file").unwrap();
        found.is_some_and(|found| found.entry == Entry::file(text))
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn many_fetches_hold_few_files_open_and_lose_no_commit() {
        let folder = tempfile::tempdir().unwrap();
        let (remote, origin) = remote_in(folder.path());
        let mut commits = vec![commit(&remote, "v0")];
        let first = origin.snapshot().unwrap();
        let mut latest = first.clone();
        for number in 1..80 {
            commits.push(commit(&remote, &format!("v{number}")));
            latest = origin.snapshot_after(&latest).unwrap().unwrap();
        }

        for (number, id) in commits.into_iter().enumerate() {
            assert!(has_text(&latest, id, &format!("v{number}")));
            assert!(has_text(&first, id, &format!("v{number}")));
        }
        let targets = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
        let open = targets.filter(|target| target.starts_with(folder.path())).count();
        assert!(open <= 20, "{open} files are open");
    }

    #[test]
    fn the_cache_keeps_its_commits_tags_and_branch_while_the_remote_is_away() {
        let folder = tempfile::tempdir().unwrap();
        let (remote, origin) = remote_in(folder.path());
        let older = commit(&remote, "v1");
        let newer = commit(&remote, "v2");
        let fetched = origin.snapshot().unwrap();
        let unfetched = commit(&remote, "v3");
        fs::remove_dir_all(remote.path()).unwrap();
        assert!(origin.snapshot().is_err());

        let cached = origin.cached_snapshot(&older.to_string()).unwrap();
        assert_eq!(cached.head_id(), Some(older.to_string().as_str()));
        assert_eq!(cached.tagged_commit("v2").unwrap(), Some(newer.to_string()));
        assert_eq!(cached.followed_branch(), fetched.followed_branch());
        assert!(origin.cached_snapshot(&unfetched.to_string()).is_err());

        let signers = folder.path().join("signers");
        let key = "AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f";
        fs::write(&signers, format!("a@example.com ssh-ed25519 {key}\n")).unwrap();
        let refusal = origin.requiring(&signers).cached_snapshot(&older.to_string()).err().unwrap();
        assert!(refusal.message.contains("is not signed"), "{refusal}");
    }
}
