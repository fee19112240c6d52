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

/// The same files, with `folder` before each path.
pub fn below(folder: &str, files: Files) -> Files {
    files.into_iter().map(|(name, entry)| (format!("{folder}/{name}"), entry)).collect()
}

/// By path from the folder that holds `.keptn`: the new file or link, or `None` to remove it.
#[derive(Clone, Default)]
pub struct Edits(BTreeMap<String, Option<Entry>>);

type Pending<'a> = Vec<(&'a str, Option<&'a Entry>)>;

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

    /// What makes the files `before` into the files `after`.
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

    /// Removals first, since a file may take the place of a folder.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&Entry>)> {
        let all = self.0.iter().map(|(path, entry)| (path.as_str(), entry.as_ref()));
        all.clone().filter(|(_, entry)| entry.is_none()).chain(all.filter(|(_, entry)| entry.is_some()))
    }

    pub(super) fn with_prefix(&self, prefix: &str) -> Self {
        Self(self.0.iter().map(|(path, entry)| (format!("{prefix}{path}"), entry.clone())).collect())
    }

    /// What is at `path` afterwards, if `before` is there now.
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

/// By the first name of each path. An empty rest is an edit of that name itself.
fn by_name(edits: Pending<'_>) -> BTreeMap<&str, Pending<'_>> {
    let mut groups: BTreeMap<&str, Pending> = BTreeMap::new();
    for (path, entry) in edits {
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        groups.entry(name).or_default().push((rest, entry));
    }
    groups
}

fn through_a_link(name: &str) -> Problem {
    Problem::new(format!("cannot write below `{name}`, which is a link or a file")).hint("make it a folder of its own")
}

fn apply(mut entry: Option<Entry>, mut edits: Pending) -> Result<Option<Entry>> {
    if let Some((_, own)) = edits.extract_if(.., |(path, _)| path.is_empty()).last() {
        entry = own.cloned();
        edits.retain(|_| own.is_none());
    }
    let mut entries = match (&entry, edits.first()) {
        (_, None) => return Ok(entry),
        (Some(Entry::Folder(folder)), _) => folder.entries.clone(),
        (None, _) => BTreeMap::new(),
        (Some(_), Some((path, _))) => return Err(through_a_link(&format!("the folder of {path}"))),
    };
    for (name, edits) in by_name(edits) {
        let edited = apply(entries.remove(name), edits)?;
        entries.extend(edited.map(|entry| (name.to_owned(), entry)));
    }
    let mut folder = Folder::default();
    entries.into_iter().try_for_each(|(name, entry)| folder.add(name, entry))?;
    Ok((!folder.entries.is_empty()).then(|| Entry::Folder(Arc::new(folder))))
}

/// `None` for a folder that ends up empty.
fn write_folder(repository: &Repository, base: Option<&Tree>, edits: Pending) -> Result<Option<Oid>> {
    let mut builder = repository.treebuilder(base)?;
    for (name, mut edits) in by_name(edits) {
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
            Some((id, mode)) => drop(builder.insert(name, id, mode)?),
            None if before.is_some() => builder.remove(name)?,
            None => {}
        }
    }
    Ok(if builder.is_empty() { None } else { Some(builder.write()?) })
}
