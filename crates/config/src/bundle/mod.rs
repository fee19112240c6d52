//! A bundle of script targets: a folder with one subfolder of scripts for each target, such as `install`. Further
//! folders, called downstream folders, are laid over it and replace its files.

mod check;
mod examples;
mod images;
mod scripts;

use std::collections::BTreeMap;

pub use images::full_image_name;
pub use scripts::starts_like_a_script;

use super::SourceFile;
use super::view::{child, parent};
use towpath_git::is_within;

pub const REQUIRED_TARGETS: [&str; 7] = ["chart", "configure", "install", "wait", "upgrade", "uninstall", "clobber"];
const SHARED_FOLDERS: [&str; 3] = ["one-offs", "include", "example-values"];

/// A bundle with its downstream folders laid over it.
#[derive(Clone, Default)]
pub struct TargetBundle {
    /// The keys are paths from the root of the first folder, which is the bundle itself or a chart that holds it. Each
    /// file's own `path` is the one that the user knows.
    pub files: BTreeMap<String, SourceFile>,
    /// This is the folder that holds `spec_ver`.
    root: String,
    /// This is the folder of the chart that the bundle is inside of.
    chart: Option<String>,
    origin: String,
    /// These are the files of a chart that lies beside the bundle.
    pub beside: Vec<SourceFile>,
}

fn relative<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    is_within(path, folder).then(|| path[folder.len()..].trim_start_matches('/'))
}

fn is_at_root(file: &SourceFile) -> bool {
    file.path
        .split_once('/')
        .is_some_and(|(folder, _)| REQUIRED_TARGETS.contains(&folder) || SHARED_FOLDERS.contains(&folder))
}

/// Finds the bundle's root among these files. A downstream folder may lack `spec_ver`, and its root is then
/// recognised by the folders that a bundle has.
fn root_of(files: &[SourceFile]) -> String {
    let version_files = files.iter().filter(|file| file.path.rsplit('/').next() == Some("spec_ver"));
    if let Some(root) = version_files.map(|file| parent(&file.path)).min_by_key(|folder| folder.len()) {
        return root.to_owned();
    }

    let mut candidates = Vec::new();
    for file in files {
        let is_in_target = file.path.rsplit('/').nth(1).is_some_and(|folder| REQUIRED_TARGETS.contains(&folder));
        let above_target = parent(parent(&file.path));
        if is_in_target && !above_target.ends_with("one-offs") {
            candidates.push(above_target);
        }
    }
    if !files.iter().any(is_at_root) {
        for file in files {
            for name in SHARED_FOLDERS {
                if let Some((above, _)) = file.path.split_once(&format!("/{name}/")) {
                    candidates.push(above);
                }
            }
        }
    }
    candidates.into_iter().min_by_key(|folder| folder.len()).unwrap_or("").to_owned()
}

impl TargetBundle {
    /// Lays files over those that the bundle has. Their paths start at the folder or archive `origin`.
    pub fn add(&mut self, origin: &str, files: Vec<SourceFile>) {
        let root = root_of(&files);
        let is_first = self.files.is_empty();
        if is_first {
            let charts = files
                .iter()
                .filter_map(|file| file.path.strip_suffix("Chart.yaml"))
                .map(|folder| folder.trim_end_matches('/'));
            self.chart =
                charts.filter(|folder| is_within(&root, folder)).max_by_key(|folder| folder.len()).map(str::to_owned);
            self.root.clone_from(&root);
            self.origin = child(origin, &root).trim_end_matches('/').to_owned();
        }
        for file in files {
            let name = if is_first {
                Some(file.path.clone())
            } else {
                relative(&file.path, &root).map(|name| child(&self.root, name))
            };
            if let Some(name) = name {
                self.files.insert(name, SourceFile { path: child(origin, &file.path), ..file });
            }
        }
    }

    /// Lists the files below a folder, each after its path within that folder.
    fn below<'a>(&'a self, folder: &str) -> impl Iterator<Item = (&'a str, &'a SourceFile)> + use<'a> {
        let folder = folder.trim_end_matches('/').to_owned();
        self.files.iter().filter_map(move |(name, file)| Some((relative(name, &folder)?, file)))
    }

    fn own(&self, name: &str) -> Option<&SourceFile> {
        self.files.get(&child(&self.root, name))
    }

    /// Returns the files of the chart that the bundle is inside of or beside, with paths from the chart's root.
    pub fn chart_files(&self) -> Vec<SourceFile> {
        let Some(folder) = &self.chart else { return self.beside.clone() };
        self.below(folder).map(|(name, file)| SourceFile { path: name.to_owned(), ..file.clone() }).collect()
    }

    /// Returns the name of the bundle's folder, which by the specification is the name of its chart.
    pub fn folder_name(&self) -> &str {
        self.origin.rsplit('/').find(|name| !["targets", "."].contains(name)).unwrap_or("chart")
    }
}

/// Returns a file's lines with their numbers, without blank lines and comments.
fn lines(file: &SourceFile) -> Vec<(u32, String)> {
    let text = towpath_core::yaml::normalise(&file.blob.bytes).unwrap_or_default();
    let trimmed = text.lines().map(|line| line.split(" #").next().unwrap_or("").trim().to_owned());
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).collect()
}
