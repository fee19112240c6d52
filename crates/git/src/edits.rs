//! Changes to files, and how a tree looks after them, in memory and in Git's object store.

use std::collections::BTreeMap;
use std::sync::Arc;

use git2::{Oid, Repository, Tree};

use super::objects::{EXECUTABLE_MODE, LINK_MODE};
use super::tree::{Entry, Folder};
use towpath_core::problem::{Problem, Result};

const FILE_MODE: i32 = 0o100644;
const FOLDER_MODE: i32 = 0o040000;

/// Files and links by their paths.
pub type Files = BTreeMap<String, Entry>;

/// Returns the same files, with `folder` before each path.
pub fn below(folder: &str, files: Files) -> Files {
    files.into_iter().map(|(name, entry)| (format!("{folder}/{name}"), entry)).collect()
}

/// Maps a path from the folder that holds `.keptn` to its new file or link, or to `None` to remove it.
#[derive(Clone, Default)]
pub struct Edits(BTreeMap<String, Option<Entry>>);

type PendingEdits<'a> = Vec<(&'a str, Option<&'a Entry>)>;

impl Edits {
    pub fn put(&mut self, path: impl Into<String>, entry: Entry) {
        self.0.insert(path.into(), Some(entry));
    }

    pub fn remove(&mut self, path: impl Into<String>) {
        self.0.insert(path.into(), None);
    }

    pub fn adding(files: Files) -> Self {
        Self(files.into_iter().map(|(path, entry)| (path, Some(entry))).collect())
    }

    /// Returns the edits that turn the files `before` into the files `after`.
    pub fn between(before: &Files, after: &Files) -> Self {
        let removed = before.keys().filter(|path| !after.contains_key(*path)).map(|path| (path.clone(), None));
        let changed = after.iter().filter(|(path, entry)| before.get(*path) != Some(entry));
        Self(removed.chain(changed.map(|(path, entry)| (path.clone(), Some(entry.clone())))).collect())
    }

    pub fn and(mut self, later: Self) -> Self {
        self.extend(later);
        self
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lists the edits with removals first, since a file may take the place of a folder.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&Entry>)> {
        let all = self.0.iter().map(|(path, entry)| (path.as_str(), entry.as_ref()));
        all.clone().filter(|(_, entry)| entry.is_none()).chain(all.filter(|(_, entry)| entry.is_some()))
    }

    pub(super) fn with_prefix(&self, prefix: &str) -> Self {
        Self(self.0.iter().map(|(path, entry)| (format!("{prefix}{path}"), entry.clone())).collect())
    }

    /// Returns what is at `path` after the edits, given that `before` is there now.
    pub(super) fn apply_at(&self, path: &str, before: Option<Entry>) -> Result<Option<Entry>> {
        let within = |edited| match str::strip_prefix(edited, path)? {
            rest if path.is_empty() || rest.is_empty() => Some(rest),
            rest => rest.strip_prefix('/'),
        };
        apply(before, self.iter().filter_map(|(edited, entry)| Some((within(edited)?, entry))).collect())
    }

    pub(super) fn write_tree(&self, repository: &Repository, base: Option<&Tree>) -> Result<Oid> {
        match write_folder(repository, base, self.iter().collect())? {
            Some(tree) => Ok(tree),
            None => Ok(repository.treebuilder(None)?.write()?),
        }
    }
}

/// Groups edits by the first name of their paths. An edit whose remaining path is empty is of that name itself.
fn group_by_first_name(edits: PendingEdits<'_>) -> BTreeMap<&str, PendingEdits<'_>> {
    let mut groups: BTreeMap<&str, PendingEdits> = BTreeMap::new();
    for (path, entry) in edits {
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        groups.entry(name).or_default().push((rest, entry));
    }
    groups
}

fn through_a_link(name: &str) -> Problem {
    Problem::new(format!("cannot write below `{name}`, which is a link or a file")).hint("make it a folder of its own")
}

fn apply(mut entry: Option<Entry>, mut edits: PendingEdits) -> Result<Option<Entry>> {
    if let Some((_, own)) = edits.extract_if(.., |(path, _)| path.is_empty()).last() {
        entry = own.cloned();
        if own.is_some() {
            edits.clear();
        }
    }
    let mut entries = match (&entry, edits.first()) {
        (_, None) => return Ok(entry),
        (Some(Entry::Folder(folder)), _) => folder.entries.clone(),
        (None, _) => BTreeMap::new(),
        (Some(_), Some((path, _))) => return Err(through_a_link(&format!("the folder of {path}"))),
    };
    for (name, edits) in group_by_first_name(edits) {
        if let Some(entry) = apply(entries.remove(name), edits)? {
            entries.insert(name.to_owned(), entry);
        }
    }
    let mut folder = Folder::default();
    for (name, entry) in entries {
        folder.add(name, entry)?;
    }
    if folder.entries.is_empty() {
        return Ok(None);
    }
    Ok(Some(Entry::Folder(Arc::new(folder))))
}

/// Writes an edited folder as a tree. It returns `None` if the folder ends up empty.
fn write_folder(repository: &Repository, base: Option<&Tree>, edits: PendingEdits) -> Result<Option<Oid>> {
    let mut builder = repository.treebuilder(base)?;
    for (name, mut edits) in group_by_first_name(edits) {
        let before = builder.get(name)?.map(|entry| (entry.id(), entry.filemode()));
        let own = edits.extract_if(.., |(rest, _)| rest.is_empty()).last().map(|(_, own)| own);
        let after = match (own, before) {
            (Some(Some(Entry::File(blob))), _) => {
                Some((repository.blob(&blob.bytes)?, if blob.is_executable { EXECUTABLE_MODE } else { FILE_MODE }))
            }
            (Some(Some(Entry::Link(target))), _) => Some((repository.blob(target.as_bytes())?, LINK_MODE)),
            (Some(Some(Entry::Unreadable(problem))), _) => return Err(Problem::clone(problem).in_file(name)),
            (None, Some((id, FOLDER_MODE))) => {
                write_folder(repository, Some(&repository.find_tree(id)?), edits)?.map(|id| (id, FOLDER_MODE))
            }
            (None, Some(_)) => return Err(through_a_link(name)),
            _ => write_folder(repository, None, edits)?.map(|id| (id, FOLDER_MODE)),
        };
        match after {
            Some((id, mode)) => {
                builder.insert(name, id, mode)?;
            }
            None if before.is_some() => builder.remove(name)?,
            None => {}
        }
    }
    Ok(if builder.is_empty() { None } else { Some(builder.write()?) })
}
