//! A service's chart in one stage, whether Keptn kept it as a folder or packed.

use std::collections::BTreeSet;
use std::io::{self, Read};

use serde_json::{Value, json};

use super::tree::{Document, Tree};
use towpath_config::{SourceFile, is_document};
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{self, Duplicates, Node};
use towpath_git::{Blob, Entry, Files};

/// Helm's limit on a chart, and Towpath's on a file and on folders, with room for those above the chart.
const MAX_UNPACKED_BYTES: u64 = 100 << 20;
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_FOLDER_DEPTH: usize = 50;

pub struct Chart {
    pub place: String,
    /// Every file of the chart except its values file.
    pub files: Files,
    pub values_file: Option<Blob>,
    pub values: Value,
}

impl Chart {
    /// Takes the service's chart out of its folder: the one of its name, or else the only one that Keptn did not make.
    pub fn take(folder: &mut Tree, service: &str) -> Result<Option<Self>> {
        let named = |path: &String| {
            let rest = path.strip_prefix("helm/")?;
            let name = [".tgz", "/Chart.yaml", "/Chart.yml"].iter().find_map(|ending| rest.strip_suffix(ending))?;
            if name.contains('/') { None } else { Some(name.to_owned()) }
        };
        let mut names: BTreeSet<String> = folder.files.keys().filter_map(named).collect();
        names.retain(|name| name == service || !name.ends_with("-generated"));
        let tree = match names.first() {
            _ if names.contains(service) => take_named(folder, service)?,
            Some(only) if names.len() == 1 => take_named(folder, only)?,
            None if folder.has_yaml("helm/Chart") => Some(folder.take_folder("helm")),
            _ => None,
        };
        tree.map(Self::of).transpose()
    }

    fn of(mut tree: Tree) -> Result<Self> {
        let values = tree.take_yaml("values")?;
        if let Some(Document { file, .. }) = values.as_ref().filter(|values| !values.value.is_object()) {
            let problem = Problem::new("values must be a map").hint("write `key: value`, with a space after the colon");
            return Err(problem.in_file(&file.path));
        }
        Ok(Self {
            place: tree.place("").trim_end_matches('/').to_owned(),
            files: tree.files,
            values_file: values.as_ref().map(|values| values.file.blob.clone()),
            values: values.map_or_else(|| json!({}), |values| values.value),
        })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.files.values().any(|entry| matches!(entry, Entry::File(blob) if blob.contains(text)))
    }

    /// The files that make it another chart than `other`, values aside.
    pub fn differences<'a>(&'a self, other: &'a Self) -> Vec<&'a str> {
        let paths: BTreeSet<&String> = self.files.keys().chain(other.files.keys()).collect();
        let differs = |path: &&String| match (self.files.get(*path), other.files.get(*path)) {
            (Some(Entry::File(one)), Some(Entry::File(other))) => !read_alike(path, one, other),
            (one, other) => one != other,
        };
        paths.into_iter().filter(differs).map(String::as_str).collect()
    }
}

fn read_alike(path: &str, one: &Blob, other: &Blob) -> bool {
    let is_text = is_document(path) || path.split('/').any(|name| name == "templates");
    let parsed = |blob: &Blob| Document::of(SourceFile { path: path.to_owned(), blob: blob.clone() }).ok().flatten();
    one.digest == other.digest
        || (is_text && yaml::normalise(&one.bytes).is_ok_and(|text| Ok(text) == yaml::normalise(&other.bytes)))
        // Keptn wrote this file anew whenever it stored a chart.
        || (path == "Chart.yaml" && parsed(one).is_some_and(|one| Some(one) == parsed(other)))
}

/// The objects of the chart that Keptn made for a service, which are plain YAML. `None` if there is no such chart.
pub fn generated_objects(folder: &Tree, service: &str) -> Option<Vec<Value>> {
    let tree = take_named(&mut folder.clone(), &format!("{service}-generated")).ok()??;
    let documents = |(path, entry): (&String, &Entry)| match entry {
        Entry::File(blob) => yaml::File::new(path, &blob.bytes).ok()?.documents(Duplicates::LastWins).ok(),
        _ => None,
    };
    Some(tree.files.iter().filter_map(documents).flatten().map(|node| Node::to_json(&node)).collect())
}

/// The folder counts before the archive, since Keptn unpacked what it was given and changed only that.
fn take_named(folder: &mut Tree, name: &str) -> Result<Option<Tree>> {
    let path = format!("helm/{name}");
    let packed = format!("helm/{name}.tgz");
    if folder.has_yaml(&format!("{path}/Chart")) {
        return Ok(Some(folder.take_folder(&path)));
    }
    let Some(archive) = folder.take_file(&packed)? else { return Ok(None) };
    let files = unpack(&archive.blob.bytes).map_err(|error| {
        Problem::new(format!("cannot unpack the chart: {error}"))
            .in_file(&archive.path)
            .hint("replace it with one from `helm package`, or with the chart's folder")
    })?;
    Ok(Some(Tree { files, ..folder.take_folder(&packed) }))
}

fn unpack(bytes: &[u8]) -> io::Result<Files> {
    let mut archive = tar::Archive::new(flate2::read::MultiGzDecoder::new(bytes).take(MAX_UNPACKED_BYTES));
    let mut files = Files::new();
    let mut total = 0_u64;
    for entry in archive.entries()? {
        let mut entry = entry?;
        total = total.saturating_add(entry.size());
        if total > MAX_UNPACKED_BYTES || entry.size() > MAX_FILE_BYTES {
            return Err(io::Error::other("it is over the limit of 100 MiB, or of 16 MiB for one file"));
        }
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let names: Vec<&str> = path.split(['/', '\\']).filter(|name| !matches!(*name, "" | ".")).collect();
        let kind = entry.header().entry_type();
        if names.contains(&"..") || names.len() > MAX_FOLDER_DEPTH || kind.is_symlink() || kind.is_hard_link() {
            return Err(io::Error::other(format!("{path:.200} is a link, leads outside, or nests too deep")));
        }
        let is_litter = names.iter().any(|name| name.eq_ignore_ascii_case(".git") || name.starts_with("._"));
        if kind.is_file() && names.len() > 1 && !is_litter {
            let mut content = Vec::new();
            entry.read_to_end(&mut content)?;
            files.insert(names[1..].join("/"), Entry::file(content));
        }
    }
    match files.keys().find(|path| path.match_indices('/').any(|(end, _)| files.contains_key(&path[..end]))) {
        Some(path) => Err(io::Error::other(format!("{path:.200} is below a file"))),
        None if !files.contains_key("Chart.yaml") => Err(io::Error::other("it holds no folder with a Chart.yaml")),
        None => Ok(files),
    }
}
