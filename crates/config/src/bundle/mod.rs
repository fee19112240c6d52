//! A bundle of script targets, with the downstream folders that are laid over it.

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

/// Its files are named from the root of the first folder, which is the bundle itself or a chart that holds it.
#[derive(Clone, Default)]
pub struct TargetBundle {
    /// Each with its own `path` as the user knows it.
    pub files: BTreeMap<String, SourceFile>,
    /// The folder of `spec_ver`.
    root: String,
    /// The folder of the chart that it is inside of.
    chart: Option<String>,
    origin: String,
    /// A chart that lies beside it.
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

/// A downstream folder may lack `spec_ver`, and is then known by its targets.
fn root_of(files: &[SourceFile]) -> String {
    let marks =
        files.iter().filter(|file| file.path.rsplit('/').next() == Some("spec_ver")).map(|file| parent(&file.path));
    let is_script =
        |file: &&SourceFile| file.path.rsplit('/').nth(1).is_some_and(|folder| REQUIRED_TARGETS.contains(&folder));
    let by_targets = files
        .iter()
        .filter(is_script)
        .map(|file| parent(parent(&file.path)))
        .filter(|folder| !folder.ends_with("one-offs"));
    let by_others = files
        .iter()
        .flat_map(|file| SHARED_FOLDERS.map(|name| Some(file.path.split_once(&format!("/{name}/"))?.0)))
        .flatten();
    marks
        .min_by_key(|folder| folder.len())
        .or_else(|| {
            by_targets.chain(by_others.filter(|_| !files.iter().any(is_at_root))).min_by_key(|folder| folder.len())
        })
        .unwrap_or("")
        .to_owned()
}

impl TargetBundle {
    /// Lays files, named from the folder or archive `origin`, over those that it has.
    pub fn add(&mut self, origin: &str, files: Vec<SourceFile>) {
        let (root, is_first) = (root_of(&files), self.files.is_empty());
        if is_first {
            let charts = files
                .iter()
                .filter_map(|file| file.path.strip_suffix("Chart.yaml"))
                .map(|folder| folder.trim_end_matches('/'));
            self.chart =
                charts.filter(|folder| is_within(&root, folder)).max_by_key(|folder| folder.len()).map(str::to_owned);
            (self.root, self.origin) = (root.clone(), child(origin, &root).trim_end_matches('/').to_owned());
        }
        for file in files {
            let name = if is_first {
                Some(file.path.clone())
            } else {
                relative(&file.path, &root).map(|name| child(&self.root, name))
            };
            self.files.extend(name.map(|name| (name, SourceFile { path: child(origin, &file.path), ..file })));
        }
    }

    /// The files below a folder, each with its name within it.
    fn below<'a>(&'a self, folder: &str) -> impl Iterator<Item = (&'a str, &'a SourceFile)> + use<'a> {
        let folder = folder.trim_end_matches('/').to_owned();
        self.files.iter().filter_map(move |(name, file)| Some((relative(name, &folder)?, file)))
    }

    fn own(&self, name: &str) -> Option<&SourceFile> {
        self.files.get(&child(&self.root, name))
    }

    /// The chart that it is inside of or beside, named from the chart's root.
    pub fn chart_files(&self) -> Vec<SourceFile> {
        if self.chart.is_none() {
            return self.beside.clone();
        }
        self.chart
            .iter()
            .flat_map(|folder| self.below(folder))
            .map(|(name, file)| SourceFile { path: name.to_owned(), ..file.clone() })
            .collect()
    }

    /// The specification names a bundle's folder after its chart.
    pub fn folder_name(&self) -> &str {
        self.origin.rsplit('/').find(|name| !["targets", "."].contains(name)).unwrap_or("chart")
    }
}

/// A file's lines with their numbers, less the blank ones and the comments.
fn lines(file: &SourceFile) -> Vec<(u32, String)> {
    let text = towpath_core::yaml::normalise(&file.blob.bytes).unwrap_or_default();
    let trimmed = text.lines().map(|line| line.split(" #").next().unwrap_or("").trim().to_owned());
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).collect()
}
