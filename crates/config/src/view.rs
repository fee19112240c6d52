//! The tree of files that a service reads: the head of the branch, with some folders taken from the commit of a
//! version. No path or symbolic link can lead out of it.

use std::sync::Arc;

use super::SourceFile;
use towpath_core::problem::{Problem, Result};
use towpath_git::{Entry, Folder, Found, Snapshot, TreeSize, is_within};

const MAX_LINKS: usize = 16;

#[derive(Clone)]
pub struct View<'a> {
    snapshot: &'a Snapshot,
    commit: Option<&'a str>,
    /// These folders are read from `commit`, and everything else from the head.
    from_commit: Vec<String>,
}

impl<'a> View<'a> {
    pub fn new(snapshot: &'a Snapshot, commit: Option<&'a str>) -> Self {
        Self { snapshot, commit, from_commit: Vec::new() }
    }

    pub fn take_from_commit(&mut self, folder: &str) {
        self.from_commit.push(folder.to_owned());
    }

    /// Returns the commit that `path` is read from, or `None` if it is read from the head.
    pub(crate) fn commit_for(&self, path: &str) -> Option<&str> {
        let is_from_commit = self.from_commit.iter().any(|folder| is_within(path, folder));
        if is_from_commit { self.commit } else { None }
    }

    /// Returns the real path and the file or folder at `path`, after following symbolic links.
    pub fn resolve(&self, path: &str) -> Result<Option<(String, Entry)>> {
        let mut real = path.to_owned();
        for _ in 0..MAX_LINKS {
            let found = self.snapshot.find(self.commit_for(&real), &real).map_err(|problem| problem.in_file(&real))?;
            let Some(Found { entry, rest }) = found else {
                let dangling = Problem::new(format!("a link leads to {real}, which does not exist"));
                let is_dangling =
                    real != path && self.snapshot.find(self.commit_for(path), path)?.is_some_and(|f| f.rest.is_empty());
                return if is_dangling {
                    Err(dangling.in_file(path).hint("mend or remove the link"))
                } else {
                    Ok(None)
                };
            };
            let here = real[..real.len() - rest.len()].trim_end_matches('/');
            match entry {
                Entry::Link(target) => {
                    let target = join(parent(here), &target).map_err(|problem| problem.in_file(here))?;
                    real = if rest.is_empty() { target } else { child(&target, &rest) };
                }
                Entry::Unreadable(problem) => return Err(Problem::clone(&problem).in_file(here)),
                _ if rest.is_empty() => return Ok(Some((real, entry))),
                _ => return Ok(None),
            }
        }
        Err(Problem::new("links lead in a circle").in_file(path).hint("remove one of them"))
    }

    pub fn folder(&self, path: &str) -> Result<Option<Arc<Folder>>> {
        Ok(match self.resolve(path)? {
            Some((_, Entry::Folder(folder))) => Some(folder),
            _ => None,
        })
    }

    /// Lists the names in a folder that are, or might be, folders. Hidden names belong to other tools and are left out.
    pub fn subfolders(&self, path: &str) -> Result<Vec<String>> {
        let Some(folder) = self.folder(path)? else { return Ok(Vec::new()) };
        let is_folder = |name: &str, entry: &Entry| match entry {
            Entry::Folder(_) => true,
            Entry::File(_) => false,
            _ => self.folder(&child(path, name)).map_or(!name.contains('.'), |folder| folder.is_some()),
        };
        let folders = folder.entries.iter().filter(|(name, entry)| !name.starts_with('.') && is_folder(name, entry));
        Ok(folders.map(|(name, _)| name.clone()).collect())
    }

    pub fn file(&self, path: &str) -> Result<Option<SourceFile>> {
        Ok(match self.resolve(path)? {
            Some((_, Entry::File(blob))) => Some(SourceFile { path: path.to_owned(), blob }),
            _ => None,
        })
    }

    /// Finds `STEM.yaml` or `STEM.yml` in a folder, and fails if both exist.
    pub fn yaml_file(&self, folder: &str, stem: &str) -> Result<Option<SourceFile>> {
        let path = child(folder, stem);
        match (self.file(&format!("{path}.yaml"))?, self.file(&format!("{path}.yml"))?) {
            (Some(_), Some(other)) => Err(Problem::new(format!("both {stem}.yaml and {stem}.yml are here"))
                .in_file(&other.path)
                .hint("keep one")),
            (long, short) => Ok(long.or(short)),
        }
    }

    /// Returns the files at any depth below a folder, sorted by path. `wanted` gets each name, and whether it is a
    /// file's name.
    pub fn files(&self, folder: &str, wanted: &dyn Fn(&str, bool) -> bool) -> Result<Vec<SourceFile>> {
        self.files_skipping_unreadable(folder, wanted, &|_| false)
    }

    /// Works as `files` does, but leaves out an entry that cannot be read if `may_skip` accepts its path.
    pub(crate) fn files_skipping_unreadable(
        &self,
        folder: &str,
        wanted: &dyn Fn(&str, bool) -> bool,
        may_skip: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<SourceFile>> {
        let mut files = Vec::new();
        let mut weight = TreeSize::default();
        let Some(root) = self.folder(folder)? else { return Ok(files) };
        let mut pending = vec![(folder.to_owned(), root)];
        while let Some((path, entries)) = pending.pop() {
            for (name, entry) in &entries.entries {
                let path = child(&path, name);
                let entry = match entry {
                    Entry::File(_) | Entry::Folder(_) => Some(entry.clone()),
                    _ if !wanted(name, true) && !wanted(name, false) => None,
                    Entry::Unreadable(_) if !wanted(name, true) && name.contains('.') => None,
                    _ if may_skip(&path) && self.resolve(&path).is_err() => None,
                    _ => self.resolve(&path)?.map(|(_, entry)| entry),
                };
                match entry {
                    Some(Entry::File(blob)) if wanted(name, true) => {
                        weight.add(Entry::File(blob.clone()).weight()).map_err(|problem| problem.in_file(folder))?;
                        files.push(SourceFile { path, blob });
                    }
                    Some(Entry::Folder(entries)) if wanted(name, false) => {
                        // Links can multiply a small tree, so folders count too.
                        weight.add(Entry::Link(String::new()).weight()).map_err(|problem| problem.in_file(folder))?;
                        pending.push((path, entries));
                    }
                    _ => {}
                }
            }
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    /// Returns the files below a folder that are readable and not hidden. It is for checks that span many services,
    /// which one service's unreadable file must not switch off.
    pub fn readable_files(&self, folder: &str) -> Vec<SourceFile> {
        self.files_skipping_unreadable(folder, &|name, _| !name.starts_with('.'), &|_| true).unwrap_or_default()
    }

    /// Returns the files below a folder, with paths relative to it. What Git, editors and other tools leave behind is
    /// left out.
    pub fn files_within(&self, folder: &str) -> Result<Vec<SourceFile>> {
        let is_left_by_tool = |name: &str| {
            matches!(name, ".git" | ".DS_Store" | ".terraform") || name.starts_with("._") || name.starts_with(".#")
        };
        let files = self.files(folder, &|name, _| !is_left_by_tool(name))?.into_iter();
        Ok(files
            .map(|file| SourceFile { path: file.path[folder.len()..].trim_start_matches('/').to_owned(), ..file })
            .collect())
    }

    /// Returns the YAML and JSON files below a folder, without the hidden ones that editors and macOS leave.
    pub fn documents(&self, folder: &str) -> Result<Vec<SourceFile>> {
        let files = self.files(folder, &|name, is_file| !name.starts_with('.') && (!is_file || is_document(name)))?;
        Ok(files.into_iter().map(SourceFile::normalised).collect())
    }
}

pub fn is_document(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, ending)| matches!(&*ending.to_lowercase(), "yaml" | "yml" | "json"))
}

pub fn child(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Follows `relative` from `folder`, as long as it stays inside the repository.
pub fn join(folder: &str, relative: &str) -> Result<String> {
    let outside = || {
        Problem::new(format!("`{relative}` is outside the repository"))
            .hint("copy what it names to somewhere below the folder that holds .keptn")
    };
    if relative.starts_with('/') {
        return Err(outside());
    }
    let mut names: Vec<&str> = folder.split('/').filter(|name| !name.is_empty()).collect();
    for name in relative.split('/') {
        match name {
            "" | "." => {}
            ".." => {
                names.pop().ok_or_else(outside)?;
            }
            name => names.push(name),
        }
    }
    Ok(names.join("/"))
}
