//! Reads trees out of Git's object store, sharing what commits have in common.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use git2::{ObjectType, Oid, Repository, TreeEntry};

use super::tree::{Blob, Entry, Folder, Found, TreeSize};
use towpath_core::problem::Result;

pub const LINK_MODE: i32 = 0o120000;
pub const EXECUTABLE_MODE: i32 = 0o100755;
/// Listing a tree costs more than parsing it, and most are asked for only a name or two.
const PARSES_BEFORE_LISTING: usize = 4;
const MAX_LISTINGS: usize = 4;

pub struct Objects {
    pub repository: Repository,
    loaded: HashMap<Oid, Entry>,
    /// This caches earlier lookups. Parsing `services/` costs as much as the project is large, and each service reads
    /// many paths.
    children: ChildLookups,
    /// libgit2 keeps no large tree, so one that many services read would be parsed anew for each name.
    listings: HashMap<Oid, HashMap<Vec<u8>, TreeItem>>,
    parses: HashMap<Oid, usize>,
    tree_cache: TreeCache,
}

/// Maps a tree and a name to that child of the tree, and a commit and an empty name to its root tree.
type ChildLookups = HashMap<(Oid, String), Option<TreeItem>>;

/// The trees that one snapshot passes on to the next, so that reading a push costs only what it changed. The cache
/// keeps no folder alive.
#[derive(Default)]
pub struct TreeCache {
    folders: HashMap<Oid, Weak<Folder>>,
    children: ChildLookups,
}

impl Objects {
    pub fn new(repository: Repository, tree_cache: TreeCache) -> Self {
        Self {
            repository,
            loaded: HashMap::new(),
            children: HashMap::new(),
            listings: HashMap::new(),
            parses: HashMap::new(),
            tree_cache,
        }
    }

    pub fn tree_cache(&self) -> TreeCache {
        let mut folders = self.tree_cache.folders.clone();
        folders.retain(|_, folder| folder.strong_count() > 0);
        TreeCache { folders, children: self.children.clone() }
    }

    pub fn find(&mut self, commit: Oid, path: &str) -> Result<Option<Found>> {
        let Some(mut item) = self.child(commit, None)? else { return Ok(None) };
        let mut rest = path;
        while item.kind == Some(ObjectType::Tree) && !rest.is_empty() {
            if let Some(entry) = self.loaded.get(&item.id) {
                return Ok(entry.descend(rest));
            }
            let (name, below) = rest.split_once('/').unwrap_or((rest, ""));
            let Some(child) = self.child(item.id, Some(name))? else { return Ok(None) };
            item = child;
            rest = below;
        }
        Ok(Some(Found { entry: self.load(item, 0, &mut TreeSize::default())?, rest: rest.to_owned() }))
    }

    fn child(&mut self, parent: Oid, name: Option<&str>) -> Result<Option<TreeItem>> {
        let key = (parent, name.unwrap_or("").to_owned());
        if let Some(known) = self.children.get(&key) {
            return Ok(*known);
        }
        let child = match (self.tree_cache.children.remove(&key), name) {
            (Some(known), _) => known,
            (None, Some(name)) => self.find_in_tree(parent, name)?,
            (None, None) => Some(TreeItem {
                id: self.repository.find_commit(parent)?.tree_id(),
                kind: Some(ObjectType::Tree),
                mode: 0,
            }),
        };
        self.children.insert(key, child);
        Ok(child)
    }

    fn find_in_tree(&mut self, id: Oid, name: &str) -> Result<Option<TreeItem>> {
        if let Some(listing) = self.listings.get(&id) {
            return Ok(listing.get(name.as_bytes()).copied());
        }
        let tree = self.repository.find_tree(id)?;
        let parses = self.parses.entry(id).or_default();
        *parses += 1;
        if *parses == PARSES_BEFORE_LISTING {
            *parses = 0;
            if self.listings.len() == MAX_LISTINGS {
                self.listings.clear();
            }
            self.listings
                .insert(id, tree.iter().map(|child| (child.name_bytes().to_vec(), TreeItem::of(&child))).collect());
        }
        Ok(tree.get_name(name).as_ref().map(TreeItem::of))
    }

    fn load(&mut self, item: TreeItem, depth: usize, total: &mut TreeSize) -> Result<Entry> {
        Ok(match self.load_content(item, depth, total)? {
            Entry::File(blob) => Entry::File(Blob { is_executable: item.mode == EXECUTABLE_MODE, ..blob }),
            other => other,
        })
    }

    fn load_content(&mut self, item: TreeItem, depth: usize, total: &mut TreeSize) -> Result<Entry> {
        if item.mode == LINK_MODE {
            return Ok(match self.load_file(item.id)? {
                Entry::File(target) => Entry::Link(String::from_utf8_lossy(&target.bytes).into_owned()),
                other => other,
            });
        }
        if let Some(entry) = self.loaded.get(&item.id) {
            return Ok(entry.clone());
        }
        let entry = match item.kind {
            Some(ObjectType::Tree) => match Entry::too_deep(depth) {
                Some(entry) => return Ok(entry),
                None => self.load_folder(item.id, depth, total)?,
            },
            Some(ObjectType::Blob) => {
                let file = self.load_file(item.id)?;
                total.add(file.weight())?;
                file
            }
            _ => Entry::submodule(),
        };
        self.loaded.insert(item.id, entry.clone());
        Ok(entry)
    }

    fn load_file(&self, id: Oid) -> Result<Entry> {
        let (size, _) = self.repository.odb()?.read_header(id)?;
        Ok(match Entry::oversized(size as u64) {
            Some(entry) => entry,
            None => Entry::of_content(self.repository.find_blob(id)?.content(), false),
        })
    }

    fn load_folder(&mut self, id: Oid, depth: usize, total: &mut TreeSize) -> Result<Entry> {
        if let Some(folder) = self.tree_cache.folders.get(&id).and_then(Weak::upgrade) {
            return Ok(Entry::Folder(folder));
        }
        let name = |child: &TreeEntry| String::from_utf8_lossy(child.name_bytes()).into_owned();
        let children: Vec<_> =
            self.repository.find_tree(id)?.iter().map(|child| (name(&child), TreeItem::of(&child))).collect();
        let mut folder = Folder::default();
        for (name, item) in children {
            // Git's own tools never write such a name, and it must not reach a path on disk.
            if !matches!(name.as_str(), "" | "." | "..") && !name.contains('/') {
                folder.add(name, self.load(item, depth + 1, total)?)?;
            }
        }
        let folder = Arc::new(folder);
        self.tree_cache.folders.insert(id, Arc::downgrade(&folder));
        Ok(Entry::Folder(folder))
    }
}

#[derive(Clone, Copy)]
struct TreeItem {
    id: Oid,
    kind: Option<ObjectType>,
    mode: i32,
}

impl TreeItem {
    fn of(entry: &TreeEntry) -> Self {
        Self { id: entry.id(), kind: entry.kind(), mode: entry.filemode() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_that_is_asked_for_many_names_is_listed_and_answers_alike() {
        let folder = tempfile::tempdir().unwrap();
        let repository = Repository::init_bare(folder.path()).unwrap();
        let blob = repository.blob(b"").unwrap();
        let mut builder = repository.treebuilder(None).unwrap();
        for number in (0..20).step_by(2) {
            builder.insert(format!("file-{number}"), blob, EXECUTABLE_MODE).unwrap();
        }
        let tree = builder.write().unwrap();

        let mut objects = Objects::new(Repository::open_bare(folder.path()).unwrap(), TreeCache::default());
        for number in 0..20 {
            let found = objects.find_in_tree(tree, &format!("file-{number}")).unwrap();
            assert_eq!(found.map(|item| item.id), (number % 2 == 0).then_some(blob));
        }
        assert!(objects.listings.contains_key(&tree));
    }
}
