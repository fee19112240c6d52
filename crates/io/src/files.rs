//! Reads a file that a user names, whose size nothing else bounds. It blocks.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a whole file, and fails if it is larger than `max_bytes`. The error does not name the file, since people
/// sometimes paste a secret in place of its path.
pub fn read_at_most(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let bytes_read = File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    if bytes_read as u64 > max_bytes {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", max_bytes >> 20)));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_past_the_limit_is_refused_and_not_cut_short() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 20).unwrap();
        assert_eq!(read_at_most(file.path(), 1 << 20).unwrap().len(), 1 << 20);
        file.as_file().set_len((1 << 20) + 1).unwrap();
        assert_eq!(read_at_most(file.path(), 1 << 20).unwrap_err().to_string(), "it is over the limit of 1 MiB");
    }
}
