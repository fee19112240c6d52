//! The folder where a server keeps its identity, its token, its caches and, with SQLite, its history.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use towpath_core::digest::random_hex;
use towpath_core::problem::{Problem, Result};

/// The folder stays locked for as long as this value lives, so that two servers never share an identity.
pub struct DataFolder {
    pub path: PathBuf,
    _lock: File,
}

impl DataFolder {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            let lock = File::create(path.join("lock"))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => io::Error::other("another server is using it"),
                TryLockError::Error(error) => error,
            })?;
            Ok(Self { path: path.to_owned(), _lock: lock })
        };
        open().map_err(|error| unusable(path, &error))
    }

    pub fn identity(&self) -> Result<String> {
        self.stored_or_random("identity", 6)
    }

    pub fn token(&self) -> Result<String> {
        self.stored_or_random("token", 32)
    }

    fn stored_or_random(&self, name: &str, bytes: usize) -> Result<String> {
        let path = self.path.join(name);
        if let Some(stored) = fs::read_to_string(&path).ok().filter(|stored| !stored.trim().is_empty()) {
            return Ok(stored.trim().to_owned());
        }
        let fresh = random_hex(bytes)?;
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(fresh.as_bytes())).map_err(|error| unusable(&self.path, &error))?;
        Ok(fresh)
    }
}

fn unusable(path: &Path, error: &io::Error) -> Problem {
    Problem::new(format!("cannot use the data folder {}: {error}", path.display())).hint("name another with --data-dir")
}
