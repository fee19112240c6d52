//! A private folder that holds a program's input for the length of one run.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use tempfile::TempDir;

use towpath_config::SourceFile;
use towpath_core::problem::{Problem, Result};
use towpath_io::threads::blocking;

const PREFIX: &str = "towpath-render-";

pub struct ScratchDir(Option<TempDir>);

impl ScratchDir {
    /// Writes the files to a new folder. Their paths come from `config`, which has resolved every link and `..`.
    pub async fn with(files: Vec<SourceFile>) -> Result<Self> {
        let written = blocking(move || {
            // In memory where the system offers that, since the input may hold secrets.
            write(Path::new("/dev/shm"), &files).or_else(|_| write(&std::env::temp_dir(), &files))
        });
        let folder = written.await?.map_err(|error| {
            Problem::new(format!("cannot write a temporary folder: {error}")).hint("set TMPDIR to a folder with room")
        })?;
        Ok(Self(Some(folder)))
    }

    pub fn path(&self) -> &Path {
        self.0.as_ref().map_or(Path::new(""), TempDir::path)
    }

    /// Returns a program's error as one line, without its warnings and without this folder's name in its paths.
    pub fn tidy(&self, message: &str) -> String {
        let message = message.replace(&format!("{}/", self.path().display()), "");
        let lines = message.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("Use --debug"));
        let lines = lines.filter(|line| {
            !line.starts_with("# Warning") && !line.starts_with("level=") && !line.starts_with("WARNING")
        });
        lines.map(|line| line.strip_prefix("Error: ").unwrap_or(line)).collect::<Vec<_>>().join(" ")
    }

    /// Removes it now, off the runtime. Dropping it does the same where a run is cancelled.
    pub async fn remove(mut self) {
        let folder = self.0.take();
        let _ = blocking(move || drop(folder)).await;
    }
}

/// Removes what a killed Towpath left. No run lasts nearly this long, and another user's folder cannot be removed.
fn sweep(parent: &Path) {
    let is_abandoned = |entry: &fs::DirEntry| {
        let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        entry.file_name().to_string_lossy().starts_with(PREFIX)
            && age.is_some_and(|age| age > Duration::from_secs(3600))
    };
    let Ok(entries) = fs::read_dir(parent) else { return };
    for entry in entries.flatten().filter(is_abandoned) {
        let _ = fs::remove_dir_all(entry.path());
    }
}

fn write(parent: &Path, files: &[SourceFile]) -> io::Result<TempDir> {
    static SWEPT: Once = Once::new();
    let folder =
        tempfile::Builder::new().prefix(PREFIX).permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent)?;
    SWEPT.call_once(|| sweep(parent));
    for file in files {
        let path = folder.path().join(&file.path);
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent)?;
        }
        fs::write(path, &file.blob.bytes)?;
    }
    Ok(folder)
}
