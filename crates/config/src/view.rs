//! The composed tree that a service reads: the head, with some folders taken from a tag. No path leaves it.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::SourceFile;
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::yaml::{File, Node, UnknownKeys};
use towpath_git::{Entry, Folder, Found, Snapshot, TreeSize, is_within};

const MAX_LINKS: usize = 16;

#[derive(Clone)]
pub struct View<'a> {
    snapshot: &'a Snapshot,
    commit: Option<&'a str>,
    from_commit: Vec<String>,
}

/// One of Towpath's own files, with the means to point into it.
pub struct Settings<T> {
    pub value: T,
    source: Option<(File, Node)>,
    path: String,
}

impl<T> Settings<T> {
    pub fn absent(path: String) -> Self
    where
        T: Default,
    {
        Self { value: T::default(), source: None, path }
    }

    /// Whether the key is written, even with no value.
    pub fn has(&self, key: &str) -> bool {
        self.source.as_ref().is_some_and(|(_, root)| root.get(key).is_some())
    }

    /// Refuses a key that is written with no value, as a template leaves it when its variable is not set. Taking that
    /// for an absent key would remove or move what runs.
    pub fn refuse_empty(&self, keys: &[&str], hint: &str) -> Result<()> {
        let Some((file, root)) = &self.source else { return Ok(()) };
        let mut parent = root;
        let mut entry = None;
        for key in keys {
            entry = parent.entries().iter().find(|(name, _)| name.as_typed() == Some(key));
            let Some((_, value)) = entry else { return Ok(()) };
            parent = value;
        }
        match entry {
            Some((name, value)) if value.as_typed().is_none_or(|text| text.trim().is_empty()) => {
                Err(Problem::new(format!("`{}` has no value", keys.join("."))).at(file.locate(name)).hint(hint))
            }
            _ => Ok(()),
        }
    }

    pub fn locate(&self, keys: &[&str]) -> Location {
        self.source.as_ref().map_or_else(|| Location::file(&self.path), |(file, root)| file.locate(root.closest(keys)))
    }

    pub fn locate_item(&self, key: &str, index: usize) -> Location {
        let item = self.source.as_ref().and_then(|(file, root)| Some(file.locate(root.list(key).get(index)?)));
        item.unwrap_or_else(|| self.locate(&[key]))
    }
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
        self.commit.filter(|_| self.from_commit.iter().any(|folder| is_within(path, folder)))
    }

    /// The file or folder at `path`, and where it really is once links are followed.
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

    /// The names in a folder that are, or might be, folders. Hidden ones belong to other tools.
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

    /// `STEM.yaml` or `STEM.yml` in a folder.
    pub fn yaml_file(&self, folder: &str, stem: &str) -> Result<Option<SourceFile>> {
        let path = child(folder, stem);
        match (self.file(&format!("{path}.yaml"))?, self.file(&format!("{path}.yml"))?) {
            (Some(_), Some(other)) => Err(Problem::new(format!("both {stem}.yaml and {stem}.yml are here"))
                .in_file(&other.path)
                .hint("keep one")),
            (long, short) => Ok(long.or(short)),
        }
    }

    /// An absent or empty file gives the defaults.
    pub fn settings<T: DeserializeOwned + Default>(
        &self,
        folder: &str,
        stem: &str,
    ) -> Result<Settings<T>, Vec<Problem>> {
        let path = format!("{folder}/{stem}.yaml");
        let file = self.yaml_file(folder, stem)?.map(|source| source.text()).transpose()?;
        if file.is_none() {
            self.refuse_misspelt(folder, &format!("{stem}.yaml"))?;
        }
        let root = file.as_ref().map(File::document).transpose()?.flatten();
        let Some((file, root)) = file.zip(root) else {
            return Ok(Settings::absent(path));
        };
        let mut problems = Vec::new();
        match file.read(&root, UnknownKeys::Refuse, &mut problems) {
            Some(value) if problems.is_empty() => Ok(Settings { value, source: Some((file, root)), path }),
            _ => Err(problems),
        }
    }

    /// Without these files a service is removed or goes to another cluster, so a near miss is not an absence.
    fn refuse_misspelt(&self, folder: &str, wanted: &str) -> Result<()> {
        let is_near = |name: &str| {
            let name = name.to_lowercase();
            let name = name.strip_suffix(".txt").unwrap_or(&name).replace(".yml", ".yaml").replace(".json", ".yaml");
            name.ends_with(".yaml") && !name.starts_with('.') && strsim::osa_distance(&name, wanted) <= 1
        };
        let entries = self.folder(folder)?;
        match entries.iter().flat_map(|folder| folder.entries.keys()).find(|name| is_near(name)) {
            Some(name) => Err(Problem::new(format!("nothing reads this file, and there is no {wanted}"))
                .in_file(&child(folder, name))
                .hint(format!("rename it to {wanted}"))),
            None => Ok(()),
        }
    }

    /// The files at any depth below a folder, in order. `wanted` is asked about each name, and told if it is a file's.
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
        let (mut files, mut weight) = (Vec::new(), TreeSize::default());
        let mut pending: Vec<_> =
            self.folder(folder)?.map(|entries| (folder.to_owned(), entries)).into_iter().collect();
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

    /// The files below a folder that can be read, less the hidden ones. It is for checks that span many services,
    /// which one service's unreadable file must not switch off.
    pub fn readable_files(&self, folder: &str) -> Vec<SourceFile> {
        self.files_skipping_unreadable(folder, &|name, _| !name.starts_with('.'), &|_| true).unwrap_or_default()
    }

    /// All of them but what tools leave behind, named from that folder.
    pub fn files_within(&self, folder: &str) -> Result<Vec<SourceFile>> {
        let is_litter = |name: &str| {
            matches!(name, ".git" | ".DS_Store" | ".terraform") || name.starts_with("._") || name.starts_with(".#")
        };
        let files = self.files(folder, &|name, _| !is_litter(name))?.into_iter();
        Ok(files
            .map(|file| SourceFile { path: file.path[folder.len()..].trim_start_matches('/').to_owned(), ..file })
            .collect())
    }

    /// The YAML and JSON files below a folder, less the hidden ones that editors and macOS leave.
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
            ".." => _ = names.pop().ok_or_else(outside)?,
            name => names.push(name),
        }
    }
    Ok(names.join("/"))
}
