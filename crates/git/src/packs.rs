//! Keeps the number of packs in a mirror small.
//!
//! Each fetch adds a pack, and libgit2 holds a file descriptor open for every pack that it has read from. It never
//! merges packs by itself.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use git2::{Oid, Repository};

use towpath_core::problem::{Problem, Result};

const MAX_PACKS: usize = 12;
/// Version 2 of the index starts with this, and then has 256 counts of 4 bytes and the objects' ids.
const INDEX_SIGNATURE: &[u8] = b"\xfftOc\0\0\0\x02";
const COUNTS_BYTES: usize = 256 * 4;
const ID_BYTES: usize = 20;

/// Merges all packs but the largest, which usually holds the first fetch. The caller must hold the mirror's lock.
///
/// No object is lost, and the old packs go only when the new one is whole. A snapshot that misses an old pack looks
/// for new ones by itself.
pub fn merge_if_many(mirror: &Path) -> Result<()> {
    let folder = mirror.join("objects/pack");
    if !folder.exists() {
        return Ok(());
    }
    let failed = |error: io::Error| {
        Problem::new(format!("cannot merge the packs in {}: {error}", folder.display())).hint("make room there")
    };
    let mut packs = smallest_first(&folder).map_err(failed)?;
    if packs.len() <= MAX_PACKS {
        return Ok(());
    }
    packs.pop();

    // Merging opens every pack that it reads, so a mirror with hundreds of them is merged in batches.
    for batch in packs.chunks(MAX_PACKS * 4) {
        let reader = Repository::open_bare(mirror)?;
        let mut merged = reader.packbuilder()?;
        for pack in batch {
            let index = fs::read(pack.with_extension("idx")).map_err(failed)?;
            let ids = ids_in(&index).ok_or_else(|| failed(io::Error::other("an index is damaged")))?;
            for id in ids {
                merged.insert_object(id, None)?;
            }
        }
        merged.write(&folder, 0)?;
        // The new pack has the name of an old one if that one already held every object.
        let kept = folder.join(format!("pack-{}.pack", merged.name()?.unwrap_or_default()));
        for pack in batch.iter().filter(|pack| **pack != kept) {
            fs::remove_file(pack.with_extension("idx")).and_then(|()| fs::remove_file(pack)).map_err(failed)?;
        }
    }
    Ok(())
}

fn smallest_first(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut packs = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "pack") && path.with_extension("idx").exists() {
            packs.push((fs::metadata(&path)?.len(), path));
        }
    }
    packs.sort();
    Ok(packs.into_iter().map(|(_, path)| path).collect())
}

fn ids_in(index: &[u8]) -> Option<Vec<Oid>> {
    let (counts, rest) = index.strip_prefix(INDEX_SIGNATURE)?.split_at_checked(COUNTS_BYTES)?;
    let total = u32::from_be_bytes(*counts.last_chunk()?) as usize;
    let ids = rest.get(..total.checked_mul(ID_BYTES)?)?;
    ids.chunks(ID_BYTES).map(|id| Oid::from_bytes(id).ok()).collect()
}
