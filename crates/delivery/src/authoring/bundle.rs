//! Finds one service's files in a folder, a ZIP or another repository.

use super::MAX_ZIP_BYTES;
use towpath_config::{SOURCE_FOLDERS, service_folder, yaml_stem};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::list;
use towpath_git::{CONFIG_FOLDER, Entry, Files, Origin, Snapshot, below};
use towpath_io::files::read_at_most;

#[derive(Clone)]
pub struct Bundle {
    /// The files, by their paths within the service's folder.
    pub(super) files: Files,
    /// The paths of the other files that came along, which are never published.
    pub(super) ignored: Vec<String>,
}

impl Bundle {
    /// Reads a service's files from `place`, which is a folder, a ZIP file or a Git URL.
    pub fn read(place: &str, service: &str, config: &Origin) -> Result<Self> {
        let unreadable = |error| {
            Problem::new(format!("cannot read {place}: {error}")).hint("name a folder, a ZIP file or a Git URL")
        };
        if std::fs::metadata(place).is_ok_and(|found| !found.is_dir()) {
            let bytes = read_at_most(place.as_ref(), MAX_ZIP_BYTES as u64).map_err(unreadable)?;
            return Self::of_zip(&bytes, service).map_err(|problem| problem.about(place));
        }
        if !place.contains(':') {
            std::fs::metadata(place).map_err(unreadable)?;
        }
        let cache = tempfile::tempdir().map_err(unreadable)?;
        let source = config.source(place, cache.path());
        Self::of_snapshot(&source.snapshot()?, service).map_err(|problem| problem.about(&source))
    }

    /// Whether the head has just these files for the service.
    pub fn is_at_head(&self, snapshot: &Snapshot, service: &str) -> bool {
        snapshot.leaves(None, &service_folder(service)).is_ok_and(|files| files == self.files)
    }

    fn of_snapshot(snapshot: &Snapshot, service: &str) -> Result<Self> {
        let has = |path: &str| snapshot.find(None, path).ok().flatten().is_some();

        match [CONFIG_FOLDER, "services"].into_iter().find(|folder| has(folder)) {
            Some(folder) => Self::from_files(below(folder, snapshot.files_to_commit(folder)?), service),
            None if SOURCE_FOLDERS.into_iter().chain(["metadata.yaml", "metadata.yml"]).any(has) => {
                Self::from_files(snapshot.files_to_commit("")?, service)
            }
            None => Err(service_not_found(service)),
        }
    }

    /// Takes `.keptn/services/SERVICE`, `services/SERVICE` or the root, each also inside one wrapping folder.
    pub(super) fn from_files(all: Files, service: &str) -> Result<Self> {
        let first = all.keys().next().and_then(|path| path.split_inclusive('/').next()).unwrap_or("");
        let is_wrapped = first.ends_with('/') && all.keys().all(|path| path.starts_with(first));
        let has = |prefix: &str| all.keys().any(|path| path.starts_with(prefix));
        let is_a_service = |root: &str| {
            SOURCE_FOLDERS.iter().any(|source| has(&format!("{root}{source}/"))) || has(&format!("{root}metadata.y"))
        };
        let find_service_in = |root: &str| {
            let candidates = [format!("{root}{}/", service_folder(service)), format!("{root}services/{service}/")];
            match candidates.into_iter().find(|folder| has(folder)) {
                Some(folder) => Some(folder),
                None if is_a_service(root) && !has(&format!("{root}{CONFIG_FOLDER}/")) => Some(root.to_owned()),
                None => None,
            }
        };
        let mut own = find_service_in("");
        if own.is_none() && is_wrapped {
            own = find_service_in(first);
        }
        let own = own.ok_or_else(|| service_not_found(service))?;
        let config = own.strip_suffix(&format!("services/{service}/")).unwrap_or(&own);
        let mut bundle = Self { files: Files::new(), ignored: Vec::new() };
        for (path, entry) in &all {
            match (path.strip_prefix(&own), entry) {
                // The root may hold a whole application, of which only the service's files are wanted.
                (Some(name), _) if config == own && !belongs_to_a_service(name) => bundle.ignored.push(name.to_owned()),
                // A link could lead to another service's files, which the sender may not read.
                (Some(_), Entry::Link(_)) => {
                    return Err(Problem::new("it is a link").in_file(path).hint("put a copy in its place"));
                }
                (Some(_), Entry::Unreadable(problem)) => return Err(Problem::clone(problem).in_file(path)),
                (Some(name), _) => {
                    bundle.files.insert(name.to_owned(), entry.clone());
                }
                (None, _) => bundle.ignored.extend(path.strip_prefix(config).map(str::to_owned)),
            }
        }
        Ok(bundle)
    }

    pub fn warning(&self) -> Option<Problem> {
        if self.ignored.is_empty() {
            return None;
        }
        let message = format!("only the service's own folder is published, and not {}", list(&self.ignored, 4));
        Some(
            Problem::warning(message)
                .hint("overrides that travel with a version go in stages/STAGE/ inside that folder"),
        )
    }
}

fn belongs_to_a_service(path: &str) -> bool {
    let name = path.split('/').next().unwrap_or("");
    let name = yaml_stem(name).unwrap_or(name);
    let others =
        ["metadata", "values", "slo", "remediation", "kustomization", "prometheus", "patches", "stages", "workflows"];
    SOURCE_FOLDERS.contains(&name) || others.contains(&name)
}

fn service_not_found(service: &str) -> Problem {
    Problem::new(format!("it holds no {}", service_folder(service))).hint("put the service's files there")
}
