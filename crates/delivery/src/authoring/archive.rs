//! Packs and unpacks a bundle as a ZIP, which is how it travels to a server.

use std::io::{Cursor, Read, Write};

use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::Bundle;
use towpath_config::service_folder;
use towpath_core::problem::{Problem, Result};
use towpath_git::{Entry, Files};

pub const MAX_ZIP_BYTES: usize = 16 << 20;
const MAX_UNPACKED_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 10_000;

impl Bundle {
    pub fn of_zip(bytes: &[u8], service: &str) -> Result<Self> {
        let too_large = |limit: String| {
            Problem::new(format!("the ZIP is over the limit of {limit}")).hint("pack only the service's folder")
        };
        let broken = |error: &dyn std::fmt::Display| {
            Problem::new(format!("the ZIP cannot be read: {error}")).hint("pack it again, with no password")
        };
        if bytes.len() > MAX_ZIP_BYTES {
            return Err(too_large(format!("{} MiB", MAX_ZIP_BYTES >> 20)));
        }
        let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(|error| broken(&error))?;
        if archive.len() > MAX_FILES {
            return Err(too_large(format!("{MAX_FILES} files")));
        }
        let mut files = Files::new();
        let mut remaining_bytes = MAX_UNPACKED_BYTES;
        for index in 0..archive.len() {
            let file = archive.by_index(index).map_err(|error| broken(&error))?;
            let name = String::from_utf8_lossy(file.name_raw()).replace('\\', "/");
            let names: Vec<&str> = name.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
            if name.starts_with('/') || names.contains(&"..") || name.contains(char::is_control) || names.len() > 64 {
                return Err(Problem::new(format!(
                    "the path `{:.200}` leaves its folder, or is no usable name",
                    name.escape_debug().to_string()
                ))
                .hint("pack the files by relative paths"));
            }
            let is_junk = |name: &&str| matches!(*name, "__MACOSX" | ".DS_Store") || name.eq_ignore_ascii_case(".git");
            if name.ends_with('/') || names.is_empty() || names.iter().any(is_junk) {
                continue;
            }
            let is_link = file.is_symlink();
            let is_executable = file.unix_mode().is_some_and(|mode| mode & 0o100 != 0);
            let mut content = Vec::new();
            file.take(remaining_bytes + 1).read_to_end(&mut content).map_err(|error| broken(&error))?;
            remaining_bytes = remaining_bytes
                .checked_sub(content.len() as u64)
                .ok_or_else(|| too_large(format!("{} MiB unpacked", MAX_UNPACKED_BYTES >> 20)))?;
            let entry = if is_link {
                Entry::Link(String::from_utf8_lossy(&content).into_owned())
            } else {
                Entry::oversized(content.len() as u64).unwrap_or_else(|| Entry::of_content(&content, is_executable))
            };
            files.insert(names.join("/"), entry);
        }
        Self::from_files(files, service)
    }

    pub fn to_zip(&self, service: &str) -> Result<Vec<u8>> {
        let pack = || -> zip::result::ZipResult<Vec<u8>> {
            let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
            for (name, entry) in &self.files {
                let Entry::File(blob) = entry else { continue };
                let options =
                    SimpleFileOptions::default().unix_permissions(if blob.is_executable { 0o755 } else { 0o644 });
                writer.start_file(format!("{}/{name}", service_folder(service)), options)?;
                writer.write_all(&blob.bytes)?;
            }
            Ok(writer.finish()?.into_inner())
        };
        pack().map_err(|error| {
            Problem::new(format!("cannot pack the service: {error}")).hint("check the names of its files")
        })
    }
}
