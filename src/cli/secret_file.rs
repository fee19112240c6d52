//! Writes a file that holds secrets.

use std::io::{self, Write};
use std::path::Path;

/// Writes the file with mode 0600. An earlier file of that name is replaced only when the new one is complete.
pub fn write(file: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Otherwise the error for a missing folder would name the temporary file.
    std::fs::metadata(folder)?;
    let mut part = tempfile::NamedTempFile::new_in(folder)?;
    part.write_all(bytes)?;
    part.as_file().sync_all()?;
    part.persist(file).map(drop).map_err(|failure| failure.error)
}
