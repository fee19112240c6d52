//! Packs files into an archive, and splits the archive into the Secrets that carry it to a controller.

use std::collections::BTreeMap;
use std::io::{self, Read};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::Value;

use crate::SourceFile;
use towpath_core::digest::Hasher;
use towpath_core::object::{self, Object};
use towpath_core::problem::{Problem, Result};
use towpath_crds::PackedModule;
use towpath_git::Blob;

/// One Secret holds this many bytes of an archive. That leaves room for base64 and for the Secret's other keys.
pub const MAX_ARCHIVE_PART_BYTES: usize = 600 << 10;
const MAX_UNPACKED_BYTES: u64 = 128 << 20;
const ARCHIVE_KEY: &str = "archive";
type VariableFiles = BTreeMap<String, Vec<u8>>;

/// Makes a gzipped tar archive. The same files always give the same bytes.
pub fn pack(files: &[SourceFile]) -> Result<Vec<u8>> {
    let write = || {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for file in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(file.blob.bytes.len() as u64);
            header.set_mode(if file.blob.is_executable { 0o755 } else { 0o644 });
            archive.append_data(&mut header, &file.path, &*file.blob.bytes)?;
        }
        archive.into_inner()?.finish()
    };
    write().map_err(|error| Problem::new(format!("cannot pack the files: {error}")).hint("check their paths"))
}

pub fn unpack(bytes: &[u8]) -> Result<Vec<SourceFile>> {
    let read = || {
        let mut archive = tar::Archive::new(GzDecoder::new(bytes).take(MAX_UNPACKED_BYTES));
        let mut files = Vec::new();
        for entry in archive.entries()? {
            let mut entry = entry?;
            let mut content = Vec::new();
            let path = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
            if !entry.header().entry_type().is_file() {
                continue;
            } else if path.split('/').any(|name| matches!(name, "" | "..")) {
                return Err(io::Error::other("a path leaves its folder"));
            }
            entry.read_to_end(&mut content)?;
            files.push(SourceFile {
                path,
                blob: Blob { is_executable: entry.header().mode()? & 0o100 != 0, ..Blob::new(&content) },
            });
        }
        Ok(files)
    };
    read().map_err(|error| Problem::new(format!("cannot unpack the files: {error}")).hint("sync it from Git again"))
}

fn digest(archive: &[u8], variables: &VariableFiles) -> String {
    let mut hasher = Hasher::default();
    hasher.part(archive);
    for (name, content) in variables {
        hasher.part(name).part(content);
    }
    hasher.finish().short(32)
}

/// Packs files and variables into Secrets that are called `NAME-0`, `NAME-1` and so on, and have no namespace yet.
pub fn to_secrets(
    name: &str,
    files: &[SourceFile],
    variables: &BTreeMap<String, String>,
) -> Result<(PackedModule, Vec<Value>)> {
    let archive = pack(files)?;
    let part = |(number, part): (usize, &[u8])| {
        let mut secret = object::secret("", &format!("{name}-{number}"), [(ARCHIVE_KEY, part)]);
        secret.remove("/metadata/namespace");
        secret
    };
    let mut secrets: Vec<Value> = archive.chunks(MAX_ARCHIVE_PART_BYTES).enumerate().map(part).collect();
    if !variables.is_empty()
        && let Some(first) = secrets.first_mut()
    {
        first["stringData"] = serde_json::json!(variables);
    }
    let variables = variables.iter().map(|(name, text)| (name.clone(), text.clone().into_bytes())).collect();
    Ok((
        PackedModule {
            secrets: secrets.iter().map(|secret| secret.name().to_owned()).collect(),
            digest: digest(&archive, &variables),
        },
        secrets,
    ))
}

/// Returns the archive and the files of variables, or `None` if the Secrets hold another version of the files.
pub fn from_secrets(packed: &PackedModule, secrets: &[Value]) -> Option<(Vec<u8>, VariableFiles)> {
    let mut archive = Vec::new();
    let mut variables = BTreeMap::new();
    for mut data in secrets.iter().map(Object::secret_data) {
        archive.extend(data.remove(ARCHIVE_KEY)?);
        variables.extend(data);
    }
    (digest(&archive, &variables) == packed.digest).then_some((archive, variables))
}
