//! Downloads remote charts by Helm, with Helm's own credentials, and keeps them.

use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::Renderer;
use super::scratch::ScratchDir;
use towpath_config::RemoteChart;
use towpath_core::digest::Hasher;
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::redact::{self, Redactor};
use towpath_git::Blob;
use towpath_io::process::Program;
use towpath_io::threads::blocking;

const PULL_TIMEOUT: Duration = Duration::from_secs(120);

impl Renderer {
    pub(super) async fn packed_chart(&self, chart: &RemoteChart) -> Result<Blob> {
        let name =
            Hasher::default().part(redact::url(&chart.repository)).part(&chart.name).part(&chart.version).finish();
        let path = self.cache.join(format!("{}.tgz", name.short(32)));
        // One download at a time for each chart, since every stage asks for it at once.
        let download_lock = self.downloads.lock().await.entry(name).or_default().clone();
        let _guard = download_lock.lock().await;
        if let Ok(bytes) = tokio::fs::read(&path).await {
            return Ok(Blob::new(&bytes));
        }
        let scratch = ScratchDir::with(Vec::new()).await?;
        let pulled =
            pull(chart, scratch.path()).await.map_err(|problem| explain(chart, &scratch.tidy(&problem.message)));
        let from = scratch.path().to_owned();
        let cache = self.cache.clone();
        let kept = match pulled {
            Ok(()) => blocking(move || store_in_cache(&from, &path)).await?.map_err(|error| {
                Problem::new(format!("cannot keep a chart in {}: {error}", cache.display()))
                    .hint("set TOWPATH_CACHE_DIR to a folder that you may write to")
            }),
            Err(problem) => Err(problem),
        };
        scratch.remove().await;
        kept
    }
}

async fn pull(chart: &RemoteChart, into: &Path) -> Result<()> {
    let helm = || Program::new("helm", PULL_TIMEOUT).in_folder(into).env("HELM_REPOSITORY_CACHE", into.join("indexes"));
    let source = if chart.repository.starts_with("oci://") {
        vec![format!("{}/{}", chart.repository, chart.name)]
    } else if let Some(name) = configured_name(&chart.repository).await {
        // Helm uses a repository's credentials only when the repository is named.
        helm().args(["repo", "update", "--", &name]).run().await?;
        vec![format!("{name}/{}", chart.name)]
    } else {
        vec![format!("--repo={}", chart.repository), chart.name.clone()]
    };
    helm().args(["pull", &format!("--version={}", chart.version)]).args(source).run().await.map(drop)
}

/// The name that `helm repo add` gave this repository.
async fn configured_name(repository: &str) -> Option<String> {
    if let Some(name) = repository.strip_prefix('@').or(repository.strip_prefix("alias:")) {
        return Some(name.to_owned());
    }
    let listed = Program::new("helm", PULL_TIMEOUT).args(["repo", "list", "--output=json"]).run().await.ok()?;
    let listed: Value = serde_json::from_slice(&listed).ok()?;
    listed
        .items("")
        .iter()
        .find(|entry| entry.text("/url").trim_end_matches('/') == repository)
        .map(|entry| entry.text("/name").to_owned())
}

/// Copies the archive that Helm downloaded into the folder `from` to its path in the cache.
fn store_in_cache(from: &Path, to: &Path) -> io::Result<Blob> {
    let mut downloads = fs::read_dir(from)?.filter_map(|entry| Some(entry.ok()?.path()));
    let archive = downloads.find(|path| path.extension().is_some_and(|ending| ending == "tgz"));
    let bytes = fs::read(archive.ok_or_else(|| io::Error::other("Helm wrote no archive"))?)?;
    let folder = to.parent().unwrap_or(to);
    fs::create_dir_all(folder)?;
    // Renamed into place, so that no reader sees half a chart.
    let partial = tempfile::NamedTempFile::new_in(folder)?;
    fs::write(&partial, &bytes)?;
    partial.persist(to)?;
    Ok(Blob::new(&bytes))
}

fn explain(chart: &RemoteChart, message: &str) -> Problem {
    let shown = redact::url(&chart.repository);
    let mut redactor = Redactor::default();
    let credentials = chart.repository.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
    if let Some((user_and_password, _)) = credentials {
        for part in user_and_password.split(':') {
            redactor.learn(part);
        }
    }
    let login = if chart.repository.starts_with("oci://") { "helm registry login" } else { "helm repo add" };
    Problem::new(format!("cannot download {} {} from {shown}: {}", chart.name, chart.version, redactor.text(message)))
        .at(chart.named_at.clone())
        .hint(format!("check the URL, the name and the version, and give Helm any credentials with `{login}`"))
}
