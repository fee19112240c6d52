//! Files and folders held in memory, and the limits on their size.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::lfs;
use towpath_core::digest::Digest;
use towpath_core::problem::{Problem, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: u64 = 500_000;
const MAX_FOLDER_DEPTH: usize = 64;

#[derive(Clone)]
pub struct Blob {
    pub bytes: Arc<[u8]>,
    pub digest: Digest,
    pub is_executable: bool,
}

impl Blob {
    pub fn new(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), digest: Digest::of(bytes), is_executable: false }
    }

    pub fn contains(&self, word: &str) -> bool {
        String::from_utf8_lossy(&self.bytes).contains(word)
    }
}

impl PartialEq for Blob {
    fn eq(&self, other: &Self) -> bool {
        (self.digest, self.is_executable) == (other.digest, other.is_executable)
    }
}

#[derive(Clone, PartialEq)]
pub enum Entry {
    File(Blob),
    Folder(Arc<Folder>),
    Link(String),
    /// An entry that cannot be read is a problem only for a service that reads it.
    Unreadable(Arc<Problem>),
}

impl Entry {
    pub(super) fn unreadable(message: impl Into<String>, hint: &str) -> Self {
        Self::Unreadable(Arc::new(Problem::new(message).hint(hint)))
    }

    pub(super) fn submodule() -> Self {
        Self::unreadable("it is a submodule, which Towpath does not read", "copy its files in")
    }

    pub fn oversized(size: u64) -> Option<Self> {
        (size > MAX_FILE_BYTES).then(|| {
            Self::unreadable(
                format!("the file is over the limit of {} MiB", MAX_FILE_BYTES >> 20),
                "split it, or move it out",
            )
        })
    }

    /// Makes the entry for a file from a commit, a folder or an archive. A Git LFS pointer is unreadable, because it is
    /// not the file that it names.
    pub fn of_content(bytes: &[u8], is_executable: bool) -> Self {
        if lfs::is_pointer(bytes) {
            return Self::unreadable(
                "it is a Git LFS pointer, and Towpath does not fetch from LFS",
                "take the file out of LFS with `git lfs untrack` and `git add --renormalize`, or move it elsewhere",
            );
        }
        Self::File(Blob { is_executable, ..Blob::new(bytes) })
    }

    pub(super) fn too_deep(depth: usize) -> Option<Self> {
        (depth > MAX_FOLDER_DEPTH).then(|| {
            Self::unreadable(format!("folders nest deeper than the limit of {MAX_FOLDER_DEPTH}"), "flatten them")
        })
    }

    pub fn weight(&self) -> TreeSize {
        match self {
            Self::File(blob) => TreeSize { entries: 1, bytes: blob.bytes.len() as u64 },
            Self::Folder(folder) => TreeSize { entries: folder.weight.entries + 1, ..folder.weight },
            _ => TreeSize { entries: 1, bytes: 0 },
        }
    }

    pub fn file(bytes: impl AsRef<[u8]>) -> Self {
        Self::File(Blob::new(bytes.as_ref()))
    }

    /// Returns every entry that is not a folder, at any depth, by its path from here.
    pub fn leaves(&self) -> BTreeMap<String, Entry> {
        let Self::Folder(folder) = self else { return BTreeMap::from([(String::new(), self.clone())]) };
        let mut leaves = BTreeMap::new();
        for (name, entry) in &folder.entries {
            for (path, leaf) in entry.leaves() {
                let path = if path.is_empty() { name.clone() } else { format!("{name}/{path}") };
                leaves.insert(path, leaf);
            }
        }
        leaves
    }

    /// Walks down `path`, and stops early at anything that is not a folder.
    pub(super) fn descend(&self, path: &str) -> Option<Found> {
        let mut entry = self;
        let mut rest = path;
        while let Self::Folder(folder) = entry
            && !rest.is_empty()
        {
            let (name, below) = rest.split_once('/').unwrap_or((rest, ""));
            entry = folder.entries.get(name)?;
            rest = below;
        }
        Some(Found { entry: entry.clone(), rest: rest.to_owned() })
    }
}

pub fn is_within(path: &str, folder: &str) -> bool {
    folder.is_empty() || path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The result of a lookup. If an entry on the way is not a folder, that entry is returned with the `rest` of the path.
#[derive(Clone, PartialEq)]
pub struct Found {
    pub entry: Entry,
    pub rest: String,
}

#[derive(Default)]
pub struct Folder {
    pub entries: BTreeMap<String, Entry>,
    weight: TreeSize,
}

impl PartialEq for Folder {
    /// Snapshots share the folders that a commit left alone.
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.entries == other.entries
    }
}

impl Folder {
    pub(super) fn add(&mut self, name: String, entry: Entry) -> Result<()> {
        self.weight.add(entry.weight())?;
        self.entries.insert(name, entry);
        Ok(())
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct TreeSize {
    entries: u64,
    bytes: u64,
}

impl TreeSize {
    pub fn add(&mut self, other: TreeSize) -> Result<()> {
        self.entries += other.entries;
        self.bytes += other.bytes;
        let limit = if self.entries > MAX_ENTRIES {
            format!("{MAX_ENTRIES} files")
        } else if self.bytes > MAX_BYTES {
            format!("{} MiB", MAX_BYTES >> 20)
        } else {
            return Ok(());
        };
        Err(Problem::new(format!("the folder holds more than the limit of {limit}"))
            .hint("move out what is not config"))
    }
}
