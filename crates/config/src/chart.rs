//! Gathers a Helm chart with its dependencies, and the layered values.

use serde_json::{Value, json};

use super::helmignore::HelmIgnore;
use super::settings::HelmSettings;
use super::settings_file::Settings;
use super::values::merge;
use super::view::{View, child, is_document, join};
use super::{ServiceFile, SourceFile, Version};
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::wording::list;
use towpath_core::yaml::{Duplicates, Node};

const MAX_DEPENDENCY_DEPTH: usize = 8;
const MAX_FILES: usize = 50_000;

#[derive(Clone, Default)]
pub struct Chart {
    pub release: String,
    /// This is the path in the repository of the chart, or of the setting that names it.
    pub origin: String,
    /// A remote chart has this in place of `files`.
    pub remote: Option<RemoteChart>,
    /// The paths start at the chart's root. Local dependencies are copied under `charts/`.
    pub files: Vec<SourceFile>,
    /// These are the remote dependencies, each with the `charts/` folder that it goes in.
    pub dependencies: Vec<(String, RemoteChart)>,
    pub values: Value,
    /// Keptn gave every chart these values under the key `keptn`.
    pub keptn_values: Value,
    /// The values came from these files.
    pub values_files: Vec<String>,
}

#[derive(Clone)]
pub struct RemoteChart {
    pub repository: String,
    pub name: String,
    pub version: String,
    pub named_at: Location,
}

impl RemoteChart {
    pub fn new(repository: &str, name: &str, version: &str, named_at: Location) -> Result<Self> {
        let has_known_scheme =
            ["https://", "http://", "oci://", "@", "alias:"].iter().any(|start| repository.starts_with(start));
        let is_valid_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
            && !name.contains("..");
        if !has_known_scheme {
            let problem = Problem::new("a chart repository is an https://, http:// or oci:// URL");
            return Err(problem.hint("write it like oci://example.com/charts").at(named_at));
        }
        if !is_valid_name {
            let problem = Problem::new(format!("`{name}` is not a chart's name"));
            return Err(problem.hint("write it as its Chart.yaml does").at(named_at));
        }
        let repository = repository.trim_end_matches('/').to_owned();
        Ok(Self { repository, name: name.to_owned(), version: version.to_owned(), named_at })
    }

    pub fn is_exact(&self) -> bool {
        Version::semver(&self.version).is_some()
    }
}

impl std::fmt::Display for RemoteChart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} from {}", self.name, self.version, self.repository)
    }
}

impl Chart {
    pub(super) fn hash_settings<'h>(&self, hasher: &'h mut Hasher) -> &'h mut Hasher {
        for remote in self.remotes() {
            hasher.part(&remote.repository).part(&remote.name).part(&remote.version);
        }
        hasher.part(&self.release).json(&self.values).json(&self.keptn_values)
    }

    /// Returns the values with Keptn's added. Only a chart that reads Keptn's values gets them, since a chart's schema
    /// may forbid other keys.
    pub fn values_with_keptns(&self) -> Value {
        let mut values = json!({"keptn": self.keptn_values});
        merge(&mut values, self.values.clone());
        values
    }

    pub fn remotes(&self) -> impl Iterator<Item = &RemoteChart> {
        self.remote.iter().chain(self.dependencies.iter().map(|(_, remote)| remote))
    }

    /// Returns the remote chart that a service's `helm` setting names.
    pub(super) fn named_by(settings: &Settings<ServiceFile>) -> Result<Self> {
        let place = settings.locate(&["helm"]);
        let HelmSettings { repository: Some(repository), chart: Some(name), version: Some(version), .. } =
            &settings.value.helm
        else {
            return Err(Problem::new("a remote chart needs `repository`, `chart` and `version`")
                .at(place)
                .hint("add what is missing"));
        };
        let remote = RemoteChart::new(repository, name, version, place.clone())?;
        if !remote.is_exact() {
            return Err(Problem::new(format!("`{version}` is a range, so Git would not say what runs"))
                .at(settings.locate(&["helm", "version"]))
                .hint("write an exact version, such as 2.0.1"));
        }
        Ok(Self { origin: place.file, remote: Some(remote), ..Self::default() })
    }

    pub(super) fn local(view: &View, source: &str) -> Result<Self> {
        let origin = match folders_with_a_chart(view, source)?.as_slice() {
            [one] => one.clone(),
            [] => {
                return Err(Problem::new("there is no Chart.yaml here or in a subfolder")
                    .in_file(source)
                    .hint("add the chart"));
            }
            several => {
                let problem = Problem::new(format!("there are several charts: {}", list(several, 5)));
                return Err(problem.in_file(source).hint("keep one for each service"));
            }
        };
        let mut chart = Self { origin: origin.clone(), ..Self::default() };
        chart.add(view, &origin, "", 0)?;
        Ok(chart)
    }

    /// Reads the files of the chart or local dependency in `folder`, which goes to `inside` within this chart.
    ///
    /// A file that cannot be read, such as a Git LFS pointer, is left out if a `.helmignore` excludes it. Excluded
    /// files that can be read stay, because they are part of the digest of every chart that is already deployed.
    fn read_folder(&self, view: &View, folder: &str, inside: &str) -> Result<Vec<SourceFile>> {
        let own_rules = HelmIgnore::read(view, folder);
        let root_rules = HelmIgnore::read(view, &self.origin);
        let is_excluded = |path: &str| {
            let name = path[folder.len()..].trim_start_matches('/');
            own_rules.excludes(name) || root_rules.excludes(&child(inside, name))
        };
        view.files_skipping_unreadable(
            folder,
            &|name, _| !name.starts_with("._") && !name.starts_with(".#"),
            &is_excluded,
        )
    }

    /// Adds the chart in `folder` at the path `inside` within this chart, and then its dependencies.
    fn add(&mut self, view: &View, folder: &str, inside: &str, depth: usize) -> Result<()> {
        let missing = || Problem::new(format!("there is no chart in {folder}")).hint("mend the path");
        let manifest = view.yaml_file(folder, "Chart")?.ok_or_else(missing)?;
        if depth > MAX_DEPENDENCY_DEPTH || self.files.len() > MAX_FILES {
            let limit = format!("{MAX_DEPENDENCY_DEPTH} levels of dependencies or {MAX_FILES} files");
            return Err(Problem::new(format!("the chart is over the limit of {limit}"))
                .hint("look for a chart that depends on itself"));
        }
        // This refuses a values.yaml beside a values.yml, which would get the same name below.
        view.yaml_file(folder, "values")?;
        let first = self.files.len();
        for file in self.read_folder(view, folder, inside)? {
            let file = prepare_for_helm(file, folder);
            self.files.push(file.below(inside));
        }
        let charts = child(inside, "charts");
        let vendored: Vec<String> =
            self.files[first..].iter().filter_map(|file| Some(file.path.strip_prefix(&charts)?.to_owned())).collect();

        let listing = view.yaml_file(folder, "requirements")?.unwrap_or(manifest).text()?;
        let lock = view.file(&child(folder, "Chart.lock"))?.or(view.file(&child(folder, "requirements.lock"))?);
        let lock = lock.map(|lock| lock.text()?.document()).transpose()?.flatten().map(|lock| lock.to_json());
        let root = listing.documents(Duplicates::LastWins)?;
        let mut added = Vec::new();
        for dependency in root.iter().flat_map(|root| root.list("dependencies")) {
            let field = |key| dependency.get(key).and_then(Node::as_typed).unwrap_or("");
            let name = field("name");
            let repository = field("repository");
            let key = (name, repository, field("version"));
            if repository.is_empty() || added.contains(&key) || vendored.iter().any(|path| is_copy_of(path, name)) {
                continue;
            }
            added.push(key);
            let place = listing.locate(dependency);
            if let Some(path) = repository.strip_prefix("file://") {
                let inside = format!("{charts}/dependency-{}", added.len());
                join(folder, path)
                    .and_then(|path| self.add(view, &path, &inside, depth + 1))
                    .map_err(|problem| problem.or_at(|| place))?;
            } else {
                let version = locked_version(lock.as_ref(), name, field("version"));
                self.dependencies.push((charts.clone(), RemoteChart::new(repository, name, &version, place)?));
            }
        }
        Ok(())
    }
}

pub fn folders_with_a_chart(view: &View, source: &str) -> Result<Vec<String>> {
    if view.yaml_file(source, "Chart")?.is_some() {
        return Ok(vec![source.to_owned()]);
    }
    let subfolders = view.subfolders(source)?.into_iter().map(|name| child(source, &name));
    Ok(subfolders.filter(|folder| !matches!(view.yaml_file(folder, "Chart"), Ok(None))).collect())
}

/// Makes the file's path relative to the chart's `folder`, and normalises the file if Helm reads it as text.
fn prepare_for_helm(file: SourceFile, folder: &str) -> SourceFile {
    let name = match file.path[folder.len()..].trim_start_matches('/') {
        // Helm would silently ignore these two names.
        "Chart.yml" => "Chart.yaml".to_owned(),
        "values.yml" => "values.yaml".to_owned(),
        name => name.to_owned(),
    };
    let file = match name.rsplit('/').next() {
        Some("Chart.yaml" | "values.yaml") => file.into_one_document(),
        _ if is_read_as_text(&name) => file.normalised(),
        _ => file,
    };
    SourceFile { path: name, blob: file.blob }
}

/// Any other file of a chart is data that templates may embed byte for byte.
fn is_read_as_text(name: &str) -> bool {
    is_document(name) || name.split('/').any(|part| matches!(part, "templates" | ".helmignore"))
}

/// Returns whether `path`, below `charts`, is the unpacked or packed chart `name`.
fn is_copy_of(path: &str, name: &str) -> bool {
    let Some(rest) = path.strip_prefix('/').and_then(|path| path.strip_prefix(name)) else { return false };
    let version = rest.strip_prefix('-').and_then(|rest| rest.strip_suffix(".tgz"));
    rest == "/Chart.yaml"
        || version.is_some_and(|version| version.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit()))
}

/// Narrows a range to the version in the lock file. An exact version stands, so that a stale lock cannot hide an edit.
fn locked_version(lock: Option<&Value>, name: &str, wanted: &str) -> String {
    let is_exact = semver::Version::parse(wanted.trim_start_matches('v')).is_ok();
    if is_exact {
        return wanted.to_owned();
    }
    let Some(lock) = lock else { return wanted.to_owned() };
    let range = semver::VersionReq::parse(wanted).ok();
    let is_in_range = |version: &&str| match (&range, semver::Version::parse(version.trim_start_matches('v'))) {
        (Some(range), Ok(version)) => range.matches(&version),
        _ => true,
    };
    let entries = lock.items("/dependencies").iter().filter(|entry| entry.text("/name") == name);
    entries.map(|entry| entry.text("/version")).find(is_in_range).unwrap_or(wanted).to_owned()
}

/// Returns the `name` in a chart's `Chart.yaml`.
pub fn chart_name(chart: &[SourceFile]) -> Option<String> {
    let root =
        chart.iter().find(|file| file.path == "Chart.yaml")?.text().ok()?.lenient_document(&mut Vec::new()).ok()??;
    root.get("name")?.as_typed().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::snapshot_of;

    const POINTER: &str = "version https://git-lfs.github.com/spec/v1\n\
        oid sha256:4d7a214614ab2935c943f9e0ff69d22eadbb8f32b1258daaa5e2ca24d17e2393\nsize 12345\n";

    fn paths_in_chart(files: &[(&str, &str)]) -> Result<Vec<String>> {
        let snapshot = snapshot_of(files);
        let chart = Chart::local(&View::new(&snapshot, None), "web")?;
        Ok(chart.files.into_iter().map(|file| file.path).collect())
    }

    #[test]
    fn an_lfs_pointer_is_left_out_only_if_helmignore_excludes_it() {
        let with_rules = |rules| {
            paths_in_chart(&[
                ("web/Chart.yaml", "name: web"),
                ("web/.helmignore", rules),
                ("web/docs/logo.png", POINTER),
                ("web/docs/notes.md", "An excluded file that can be read still counts towards the digest."),
            ])
        };
        assert_eq!(with_rules("docs/").unwrap(), [".helmignore", "Chart.yaml", "docs/notes.md"]);
        assert!(with_rules("*.md").unwrap_err().message.contains("Git LFS pointer"));
    }

    #[test]
    fn a_local_dependency_goes_by_its_own_helmignore_and_by_its_parents() {
        for rules_file in ["web/.helmignore", "lib/.helmignore"] {
            let paths = paths_in_chart(&[
                ("web/Chart.yaml", "dependencies: [{name: lib, repository: 'file://../lib'}]"),
                ("lib/Chart.yaml", "name: lib"),
                ("lib/logo.png", POINTER),
                (rules_file, "*.png"),
            ]);
            assert!(paths.unwrap().contains(&"charts/dependency-1/Chart.yaml".to_owned()), "{rules_file}");
        }
    }
}
