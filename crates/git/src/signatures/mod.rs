//! Requires SSH signatures on heads and tags, and signs what Towpath makes.

mod signers;
mod ssh;
mod wire;

use std::path::{Path, PathBuf};
use std::time::Duration;

use git2::{ErrorCode, ObjectType, Oid, Repository, StatusOptions, Tree};

pub use signers::Signers;

use super::{Author, CONFIG_FOLDER, Origin, Snapshot, block_on};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::normalise;
use towpath_io::files::read_at_most;
use towpath_io::process::Program;

const MAX_FILE_BYTES: u64 = 4 << 20;
const SIGNING_TIMEOUT: Duration = Duration::from_secs(60);

/// The paths of the allowed signers and of the signing key, as the operator gave them.
#[derive(Clone, Default)]
pub(super) struct KeyFiles {
    signers: Option<PathBuf>,
    key: Option<PathBuf>,
}

/// The allowed signers and the signing key, as they were when one snapshot was read.
#[derive(Default, PartialEq)]
pub(super) struct Policy {
    signers: Option<Signers>,
    key: Option<PathBuf>,
}

impl Origin {
    /// Only a head or tag signed by a key in this allowed-signers file counts. The file is read at every snapshot.
    pub fn requiring(mut self, allowed_signers: &Path) -> Self {
        self.signing.signers = Some(allowed_signers.to_owned());
        self
    }

    /// Signs its commits and tags with this SSH key, which must be among the allowed signers.
    pub fn signing_with(mut self, key: &Path) -> Self {
        self.signing.key = Some(key.to_owned());
        self
    }
}

impl KeyFiles {
    pub fn require_signatures(&self) -> bool {
        self.signers.is_some()
    }

    pub fn read(&self) -> Result<Policy> {
        let read = |path: &Path| Signers::parse(&path.display().to_string(), &read_text(path, "--allowed-signers")?);
        Ok(Policy { signers: self.signers.as_deref().map(read).transpose()?, key: self.key.clone() })
    }
}

fn read_text(path: &Path, flag: &str) -> Result<String> {
    let unreadable = |cause: String| {
        Problem::new(format!("cannot read {}: {cause}", path.display())).hint(format!("check the file of {flag}"))
    };
    let bytes = read_at_most(path, MAX_FILE_BYTES).map_err(|error| unreadable(error.to_string()))?;
    Ok(normalise(&bytes).map_err(|_| unreadable("it is not text".to_owned()))?.into_owned())
}

impl Policy {
    /// Signs `content`, or returns `None` if the project does not use signatures.
    fn sign(&self, content: &[u8], time: i64) -> Result<Option<String>> {
        let (signers, key) = match (&self.signers, &self.key) {
            (None, None) => return Ok(None),
            (Some(signers), Some(key)) => (signers, key),
            (Some(_), None) => {
                return Err(Problem::new("the project requires signatures, and Towpath has no key to sign with")
                    .hint("name one with --signing-key, and list it among the allowed signers"));
            }
            (None, Some(_)) => {
                return Err(Problem::new(
                    "with no allowed signers, Towpath cannot tell what its signature would cover",
                )
                .hint("name them with --allowed-signers"));
            }
        };
        let own = ssh::plain_key(&read_text(key, "--signing-key")?).and_then(|key| ssh::sign(&key, content));
        let signature = own.map_or_else(|| sign_with_ssh_keygen(key, content), Ok)?;
        signers.check(Some(signature.as_bytes()), content, time).map_err(|reason| {
            Problem::new(format!("what Towpath would write {reason}"))
                .hint(format!("add the public key of {} to the allowed signers", key.display()))
        })?;
        Ok(Some(signature))
    }

    /// Writes a commit, signed if the project uses signatures. It moves no ref.
    pub fn commit(
        &self,
        repository: &Repository,
        (author, message): (&Author, &str),
        tree: &Tree,
        parents: &[&git2::Commit],
    ) -> Result<Oid> {
        let author = author.signature()?;
        let content = repository.commit_create_buffer(&author, &author, message, tree, parents)?;
        Ok(match self.sign(&content, author.when().seconds())? {
            Some(signature) => repository.commit_signed(&String::from_utf8_lossy(&content), signature.trim(), None)?,
            None => repository.odb()?.write(ObjectType::Commit, &content)?,
        })
    }

    /// Makes an annotated tag's object, and no ref.
    pub fn tag(&self, repository: &Repository, (author, message): (&Author, &str), name: &str, of: Oid) -> Result<Oid> {
        let author = author.signature()?;
        let objects = repository.odb()?;
        let message = format!("{}\n", message.trim_end());
        let plain = repository.tag_annotation_create(name, &repository.find_object(of, None)?, &author, &message)?;
        let content = objects.read(plain)?.data().to_vec();
        Ok(match self.sign(&content, author.when().seconds())? {
            Some(signature) => objects.write(ObjectType::Tag, &[&content, signature.as_bytes()].concat())?,
            None => plain,
        })
    }
}

/// Signs with a key that `ssh::plain_key` cannot read, or that is in an agent. Nobody is there to type a passphrase.
fn sign_with_ssh_keygen(key: &Path, content: &[u8]) -> Result<String> {
    let program = Program::new("ssh-keygen", SIGNING_TIMEOUT).args(["-q", "-Y", "sign", "-n", ssh::NAMESPACE, "-f"]);
    let program = program.args([key]).env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "false").input(content);
    let signature = block_on(program.run())?.map_err(|problem| {
        let cause = problem.message.lines().last().unwrap_or("");
        Problem::new(format!("cannot sign with {}: {cause}", key.display()))
            .hint("name a private key with no passphrase, or the .pub file of one that is in ssh-agent")
    })?;
    Ok(String::from_utf8_lossy(&signature).into_owned())
}

/// Splits a tag object into the content that is signed, and the signature that ends it.
fn split_tag(object: &[u8]) -> (&[u8], Option<&[u8]>) {
    let opening = b"\n-----BEGIN ";
    match object.windows(opening.len()).rposition(|found| found == opening) {
        Some(end) => (&object[..=end], Some(&object[end + 1..])),
        None => (object, None),
    }
}

impl Snapshot {
    /// Fails if signatures are required, and no allowed signer has signed this commit.
    pub fn check_commit(&self, id: &str) -> Result<()> {
        let (Some(signers), Some(objects)) = (&self.store.policy.signers, self.objects()) else { return Ok(()) };
        let commit = objects.repository.find_commit(id.parse()?)?;
        let parts = match objects.repository.extract_signature(&commit.id(), None) {
            Err(error) if error.code() == ErrorCode::NotFound => None,
            parts => Some(parts?),
        };
        let (signature, content) = parts.as_ref().map(|(signature, content)| (&**signature, &**content)).unzip();
        signers.check(signature, content.unwrap_or_default(), commit.time().seconds()).map_err(|reason| {
            Problem::new(format!("the commit {id:.10} {reason}"))
                .hint("review it, and have an allowed signer add a commit on top: `git commit -S --allow-empty`")
        })
    }

    /// Fails if signatures are required, and the tag exists, and no allowed signer has signed it under this name.
    pub fn check_tag(&self, name: &str) -> Result<()> {
        self.tag_signers(name).map(drop)
    }

    /// Checks the tag, and returns the names that the allowed signers give its key. Empty where none are required.
    pub fn tag_signers(&self, name: &str) -> Result<Vec<String>> {
        let (Some(signers), Some(id)) = (&self.store.policy.signers, self.tag_id(name)) else { return Ok(Vec::new()) };
        let Some(objects) = self.objects() else { return Ok(Vec::new()) };
        let object = objects.repository.find_object(id, None)?;
        let store = objects.repository.odb()?;
        let checked = match object.as_tag() {
            None => Err("is not signed".to_owned()),
            // Anyone who may push can give an old version's signed tag a new name.
            Some(tag) if tag.name_bytes() != name.as_bytes() => Err("was made under another name".to_owned()),
            Some(tag) => {
                let raw = store.read(id)?;
                let (content, signature) = split_tag(raw.data());
                signers.identify(signature, content, tag.tagger().map_or(0, |tagger| tagger.when().seconds()))
            }
        };
        checked.map_err(|reason| {
            Problem::new(format!("the tag {name} {reason}")).hint(format!(
                "review it, and have an allowed signer make it again: `git tag -f -s {name} {name}^{{}}`"
            ))
        })
    }

    pub fn check_head(&self) -> Result<()> {
        match &self.head {
            Some(head) => self.check_commit(&head.id),
            None if self.store.policy.signers.is_none() => Ok(()),
            None => Err(Problem::new("signatures are required, and the folder has no commit")
                .hint("make one with `git commit -S`")),
        }
    }

    /// Fails if `.keptn` has uncommitted edits, which would otherwise be left out silently.
    pub(super) fn refuse_uncommitted(&self) -> Result<()> {
        if !self.is_checkout {
            return Ok(());
        }
        let Some(objects) = self.objects() else { return Ok(()) };
        let mut options = StatusOptions::new();
        options.include_untracked(true).pathspec(format!("{}{CONFIG_FOLDER}", self.store.prefix));
        let changes = objects.repository.statuses(Some(&mut options))?;
        let Some(path) = changes.get(0).map(|entry| String::from_utf8_lossy(entry.path_bytes()).into_owned()) else {
            return Ok(());
        };
        Err(Problem::new("it has changes that are not committed, and so not signed")
            .in_file(&path)
            .hint("commit them with `git commit -S`, or pass --rev HEAD to leave them out"))
    }
}
