//! Reads bundles from disk, and lays out the folders that their scripts run in. All of it blocks.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::cli::output;
use towpath_config::packing;
use towpath_config::{SourceFile, TargetBundle, starts_like_a_script};
use towpath_core::problem::{Problem, Result};
use towpath_git::{Blob, CONFIG_FOLDER};
use towpath_io::files::read_at_most;

/// Marks a chart as one that this command has put there, and may replace.
const SUPPLIED: &str = "chart/.supplied";
const MAX_DEPTH: usize = 32;
const MAX_FILES: usize = 20_000;
const MAX_BYTES: u64 = 128 << 20;

/// Reads every file below `root`, with paths relative to it. It follows links, as a script would.
pub fn read_folder(root: &Path) -> io::Result<Vec<SourceFile>> {
    let mut files = Vec::new();
    let mut pending = vec![(PathBuf::new(), 0)];
    let mut remaining_bytes = MAX_BYTES;
    let mut seen = 0;
    let too_large = || {
        io::Error::other(format!(
            "it is over the limit of {MAX_FILES} files, {} MiB or {MAX_DEPTH} levels",
            MAX_BYTES >> 20
        ))
    };
    while let Some((folder, depth)) = pending.pop() {
        for entry in fs::read_dir(root.join(&folder))? {
            let name = folder.join(entry?.file_name());
            let Ok(found) = fs::metadata(root.join(&name)) else { continue };
            seen += 1;
            if found.len() > remaining_bytes || depth > MAX_DEPTH || seen > MAX_FILES {
                return Err(too_large());
            }
            remaining_bytes -= found.len();
            if found.is_dir() && !name.ends_with(".git") {
                pending.push((name, depth + 1));
            } else if found.is_file() {
                let blob = Blob {
                    is_executable: found.permissions().mode() & 0o111 != 0,
                    ..Blob::new(&fs::read(root.join(&name))?)
                };
                files.push(SourceFile { path: name.to_string_lossy().into_owned(), blob });
            }
        }
    }
    Ok(files)
}

fn read_archive(path: &Path) -> Result<Vec<SourceFile>> {
    let bytes = read_at_most(path, MAX_BYTES).map_err(|error| Problem::new(error.to_string()))?;
    let mut files = packing::unpack(&bytes)?;
    // `helm package` drops the run bits.
    for file in &mut files {
        file.blob.is_executable |= starts_like_a_script(&file.blob.bytes);
    }
    Ok(files)
}

pub fn read_bundle(places: &[PathBuf]) -> Result<TargetBundle> {
    let mut bundle = TargetBundle::default();
    for place in places {
        let files = if place.is_file() {
            read_archive(place)
        } else {
            read_folder(place).map_err(|error| Problem::new(error.to_string()))
        };
        let unreadable = |problem: Problem| {
            problem
                .about(format_args!("cannot read {}", place.display()))
                .hint("name a bundle's folder, or a chart's .tgz")
        };
        // The bundle's folder gives the chart its name, and `.` would not say it.
        let named = if place.file_name().is_some() {
            place.clone()
        } else {
            fs::canonicalize(place).unwrap_or_else(|_| place.clone())
        };
        bundle.add(named.to_string_lossy().trim_end_matches('/'), files.map_err(unreadable)?);
    }
    // In a config repository, a service's chart is in `helm/`, beside its `targets/`.
    let beside = places.first().into_iter().flat_map(|place| [place.join("helm"), place.join("../helm")]);
    if let Some(chart) =
        beside.into_iter().find(|chart| chart.join("Chart.yaml").is_file() && chart.join("../targets").is_dir())
    {
        bundle.beside = read_folder(&chart).map_err(|error| {
            Problem::new(format!("cannot read {}: {error}", chart.display())).hint("check its mode")
        })?;
    }
    Ok(bundle)
}

/// Refuses to run if `./CHART_NAME` holds the bundle's source. Scripts write into that folder, and `clobber` deletes it.
pub fn refuse_building_in_a_source(places: &[PathBuf], chart_name: &str) -> Result<()> {
    let Ok(own) = fs::canonicalize(chart_name) else { return Ok(()) };
    let is_source = own.join("Chart.yaml").exists() || own.join("spec_ver").exists();
    let is_within = |place: &PathBuf| {
        fs::canonicalize(place).is_ok_and(|place| place.starts_with(&own) && !place.starts_with(own.join("chart")))
    };
    let problem = Problem::new(format!(
        "the targets work in ./{chart_name}, and `clobber` deletes that, but it holds their source"
    ));
    if is_source || places.iter().any(is_within) {
        Err(problem.hint("run this in another folder, such as an empty one"))
    } else {
        Ok(())
    }
}

/// Whether it is a bundle or a chart, and no config repository.
pub fn holds_a_bundle(place: &Path) -> bool {
    let has = |name: &str| place.join(name).exists();
    let is_archive = place.is_file() && place.extension().is_some_and(|ending| ending == "tgz" || ending == "gz");
    is_archive || (!has(CONFIG_FOLDER) && ["spec_ver", "install", "targets", "Chart.yaml"].into_iter().any(has))
}

fn write<'a>(folder: &Path, files: impl IntoIterator<Item = (&'a String, &'a SourceFile)>) -> io::Result<()> {
    for (name, file) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(&path, &file.blob.bytes)?;
        fs::set_permissions(path, fs::Permissions::from_mode(if file.blob.is_executable { 0o755 } else { 0o644 }))?;
    }
    Ok(())
}

/// A copy of the overlaid bundle, so that a script finds all of `include/` beside it, and the folder to work in.
pub struct Workspace {
    pub bundle: PathBuf,
    pub work: PathBuf,
    _temporary: tempfile::TempDir,
}

impl Workspace {
    pub fn prepare(
        bundle: &TargetBundle,
        chart_name: &str,
        values: &[String],
        needs_chart: bool,
        is_temporary: bool,
    ) -> Result<Self> {
        let chosen = bundle.example_values(values)?;
        let prepare = || {
            let temporary = tempfile::Builder::new().prefix("towpath-").tempdir()?;
            let work = if is_temporary { temporary.path().join("work") } else { std::env::current_dir()? };
            let copy = temporary.path().join("bundle");
            let own = work.join(chart_name);
            write(&copy, &bundle.files)?;
            fs::create_dir_all(work.join("artifacts"))?;
            let chart = bundle.chart_files();
            let mark = own.join(SUPPLIED);
            if needs_chart && !chart.is_empty() && (mark.exists() || !own.join("chart").exists()) {
                fs::remove_dir_all(own.join("chart"))
                    .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
                write(&own.join("chart"), chart.iter().map(|file| (&file.path, file)))?;
                fs::write(mark, "")?;
            } else if needs_chart && !chart.is_empty() {
                output::problem(
                    &Problem::warning(format!(
                        "{chart_name}/chart is there already, and is used in place of the bundle's"
                    ))
                    .hint("remove it to use that one"),
                );
            }
            let exclusive: Vec<_> = bundle.examples().into_iter().filter(|(kind, ..)| *kind == "overlapped").collect();
            if exclusive.iter().any(|(_, name, _)| chosen.iter().any(|file| file.path == format!("{name}.yaml"))) {
                // An earlier choice goes, unless someone has edited it.
                for (_, name, example) in exclusive {
                    let path = own.join(format!("values/{name}.yaml"));
                    if fs::read(&path).is_ok_and(|bytes| *bytes == *example.blob.bytes) {
                        fs::remove_file(path)?;
                    }
                }
            }
            write(&own.join("values"), chosen.iter().map(|file| (&file.path, file)))?;
            io::Result::Ok(Self { bundle: copy, work, _temporary: temporary })
        };
        prepare().map_err(|error| {
            Problem::new(format!("cannot prepare the folders: {error}"))
                .hint("run it in a folder that you may write to")
        })
    }
}

impl Drop for Workspace {
    /// Removes `artifacts/`, unless a script has put something there.
    fn drop(&mut self) {
        let _ = fs::remove_dir(self.work.join("artifacts"));
    }
}
