//! Reads and writes a folder on disk, never following a link: `config` resolves those inside the repository.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use super::Edits;
use super::tree::{Entry, Folder, Found, TreeSize};
use towpath_core::problem::{Problem, Result};

pub fn find(root: &Path, path: &str) -> Result<Option<Found>> {
    let mut full_path = root.to_owned();
    let mut rest = path;
    while !rest.is_empty() {
        let (name, below) = rest.split_once('/').unwrap_or((rest, ""));
        full_path.push(name);
        rest = below;
        match fs::symlink_metadata(&full_path) {
            _ if name == ".git" => return Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(metadata) if metadata.is_dir() && is_submodule(&full_path) => {
                return Ok(Some(Found { entry: Entry::submodule(), rest: rest.to_owned() }));
            }
            Ok(metadata) if metadata.is_dir() => {}
            _ => break,
        }
    }
    Ok(Some(Found { entry: read(&full_path, 0, &mut TreeSize::default())?, rest: rest.to_owned() }))
}

fn read(path: &Path, depth: usize, total: &mut TreeSize) -> Result<Entry> {
    let entry = match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => return read_folder(path, depth, total),
        Ok(metadata) if metadata.is_symlink() => {
            fs::read_link(path).map_or_else(unreadable, |target| Entry::Link(target.to_string_lossy().into_owned()))
        }
        Ok(metadata) if metadata.is_file() => Entry::oversized(metadata.len()).unwrap_or_else(|| {
            let is_executable = metadata.permissions().mode() & 0o100 != 0;
            fs::read(path).map_or_else(unreadable, |bytes| Entry::of_content(&bytes, is_executable))
        }),
        Ok(_) => Entry::unreadable("it is not an ordinary file", "remove it"),
        Err(error) => unreadable(error),
    };
    total.add(entry.weight())?;
    Ok(entry)
}

fn read_folder(path: &Path, depth: usize, total: &mut TreeSize) -> Result<Entry> {
    if let Some(entry) = Entry::too_deep(depth) {
        return Ok(entry);
    }
    // The listing tells which are folders and whether this is a submodule, which saves two system calls for each.
    let describe = |child: fs::DirEntry| (child.file_name(), child.file_type().is_ok_and(|kind| kind.is_dir()));
    let children = fs::read_dir(path).and_then(|children| children.map(|child| child.map(describe)).collect());
    let children: Vec<(OsString, bool)> = match children {
        Ok(children) => children,
        Err(error) => return Ok(unreadable(error)),
    };
    if depth > 0 && children.iter().any(|(name, _)| name == ".git") {
        return Ok(Entry::submodule());
    }
    let mut folder = Folder::default();
    for (name, is_folder) in children.into_iter().filter(|(name, _)| name != ".git") {
        let full_path = path.join(&name);
        let entry =
            if is_folder { read_folder(&full_path, depth + 1, total)? } else { read(&full_path, depth + 1, total)? };
        // Git keeps no empty folder, and a working tree must read as its commit would.
        if !matches!(&entry, Entry::Folder(child) if child.entries.is_empty()) {
            folder.add(name.to_string_lossy().into_owned(), entry)?;
        }
    }
    Ok(Entry::Folder(Arc::new(folder)))
}

fn unreadable(error: io::Error) -> Entry {
    Entry::unreadable(format!("cannot read it: {error}"), "check its permissions")
}

/// Recognises a submodule. A commit would not hold its files, so a check must not pass on them here.
fn is_submodule(folder: &Path) -> bool {
    folder.join(".git").exists()
}

pub fn write(root: &Path, edits: &Edits) -> Result<()> {
    for (path, entry) in edits.iter() {
        write_one(root, Path::new(path), entry).map_err(|error| {
            Problem::new(format!("cannot write it: {error}")).in_file(path).hint("mend that, and run the command again")
        })?;
    }
    Ok(())
}

fn write_one(root: &Path, relative: &Path, entry: Option<&Entry>) -> io::Result<()> {
    let parents =
        || relative.ancestors().skip(1).filter(|parent| *parent != Path::new("")).map(|parent| root.join(parent));
    if parents().any(|folder| folder.is_symlink()) {
        return Err(io::Error::other("a folder on the way is a link"));
    }
    let path = root.join(relative);
    let folder = parents().next().unwrap_or_else(|| root.to_owned());
    let remove = || {
        fs::remove_file(&path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    };
    match entry {
        Some(Entry::File(blob)) => {
            fs::create_dir_all(&folder)?;
            // A server that watches the folder must never read half a file.
            let mode = fs::Permissions::from_mode(if blob.is_executable { 0o777 } else { 0o666 });
            let file = tempfile::Builder::new().permissions(mode).tempfile_in(&folder)?;
            fs::write(&file, &blob.bytes)?;
            file.persist(&path).map(drop).map_err(|error| error.error)
        }
        Some(Entry::Link(target)) => {
            fs::create_dir_all(&folder)?;
            remove()?;
            symlink(target, &path)
        }
        Some(_) => Err(io::Error::other("it is neither a file nor a link")),
        None => {
            remove()?;
            // Remove the folders that this has emptied. The first one that is not empty fails.
            for parent in parents() {
                if fs::remove_dir(parent).is_err() {
                    break;
                }
            }
            Ok(())
        }
    }
}
