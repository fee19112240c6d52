//! Follows the repository: polls a URL, or watches a folder.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use notify::event::ModifyKind;
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use tokio_util::task::AbortOnDropHandle;

use towpath_config::{self as config, Project, Reloader};
use towpath_core::backoff::Backoff;
use towpath_core::problem::Problem;
use towpath_git::Origin;
use towpath_io::threads::{blocking, lock};

/// A folder is read only after this much quiet, since a save or a checkout is many writes.
const QUIET: Duration = Duration::from_millis(100);
const MAX_DEBOUNCE_DELAY: Duration = Duration::from_secs(5);
const MAX_DISTURBED_READS: u32 = 30;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Latest {
    /// The last project that loaded. It stays in force while the repository is broken or unreachable.
    pub project: Option<Arc<Project>>,
    pub problems: Vec<Problem>,
}

/// A repository that is followed for as long as any clone of this exists.
#[derive(Clone)]
pub struct Source {
    pub origin: Origin,
    /// The project's name, if the operator gave one. Otherwise the name comes from the repository.
    pub name: Option<String>,
    pub latest: watch::Receiver<Latest>,
    publisher: watch::Sender<Latest>,
    requests: mpsc::UnboundedSender<oneshot::Sender<()>>,
    hints: Arc<Notify>,
    _task: Arc<AbortOnDropHandle<()>>,
}

impl Source {
    /// With a `name`, a repository that calls its project otherwise does not load.
    pub fn follow(origin: Origin, name: Option<String>, interval: Duration) -> Self {
        let (sender, latest) = watch::channel(Latest::default());
        let (requests, receiver) = mpsc::unbounded_channel();
        let hints = Arc::new(Notify::new());
        let task = AbortOnDropHandle::new(tokio::spawn(follow(
            origin.clone(),
            name.clone(),
            interval,
            sender.clone(),
            receiver,
            hints.clone(),
        )));
        Self { origin, name, latest, publisher: sender, requests, hints, _task: Arc::new(task) }
    }

    pub fn project(&self) -> Option<Arc<Project>> {
        self.latest.borrow().project.clone()
    }

    /// Returns the newest state of the project that loaded.
    pub fn newest_project(&self) -> Result<Arc<Project>, Problem> {
        let unread = || Problem::new("the repository is not read yet").hint("if this lasts, see the server's log");
        self.project().ok_or_else(|| unread().transient())
    }

    /// Puts that commit of the project `name` in force, until the repository's head can be fetched and loads.
    pub(super) async fn fall_back_to(&self, commit: &str, name: &str) -> Result<(), Vec<Problem>> {
        let origin = self.origin.clone();
        let commit = commit.to_owned();
        let project = blocking(move || {
            // A new cache lacks the commit if the followed branch no longer has it.
            let snapshot = match origin.cached_snapshot(&commit) {
                Ok(snapshot) => snapshot,
                Err(uncached) => origin.at(&commit).snapshot().map_err(|_| uncached)?,
            };
            config::load(snapshot)
        })
        .await??;
        if let Some(problem) = misnamed(&project, Some(name)) {
            return Err(problem.into());
        }
        self.publisher.send_if_modified(|latest| {
            let has_recovered = latest.project.is_some() && latest.problems.is_empty();
            if !has_recovered {
                latest.project = Some(Arc::new(project));
            }
            !has_recovered
        });
        Ok(())
    }

    /// Asks for the repository to be read soon. Any number of hints during one read cause one more read.
    pub fn hint(&self) {
        self.hints.notify_one();
    }

    /// Reads the repository now. Requests that come together share one read.
    pub async fn refresh(&self) -> Latest {
        let (sender, done) = oneshot::channel();
        let _ = self.requests.send(sender);
        let _ = done.await;
        self.latest.borrow().clone()
    }
}

pub async fn load(origin: &Origin) -> Result<Arc<Project>, Vec<Problem>> {
    let origin = origin.clone();
    blocking(move || config::load(origin.snapshot()?).map(Arc::new)).await?
}

pub async fn load_for_checking(origin: &Origin) -> Result<Arc<Project>, Vec<Problem>> {
    let origin = origin.clone();
    blocking(move || config::load_for_checking(origin.snapshot()?).map(Arc::new)).await?
}

fn misnamed(project: &Project, expected: Option<&str>) -> Option<Problem> {
    let name = expected.filter(|name| *name != project.name)?;
    let problem = Problem::new(format!("the repository's project is {}, and this server expects {name}", project.name));
    Some(problem.hint(format!("set `name: {name}` in project.yaml")))
}

/// Loads the project again. Returns `None` if the repository is known to be unchanged.
fn reload(origin: &Origin, known: Option<&Project>, loader: &mut Reloader) -> Result<Option<Project>, Vec<Problem>> {
    let Some(known) = known else { return loader.load(origin.snapshot()?).map(Some) };
    match origin.snapshot_after(&known.snapshot)?.map(|snapshot| loader.load(snapshot)).transpose()? {
        // Under another name, everything would be deployed a second time beside what runs.
        Some(project) if project.name != known.name => {
            Err(Problem::new(format!("the repository now names its project {}, not {}", project.name, known.name))
                .hint("undo that, or restart the server and confirm its hold to serve it as a new project")
                .into())
        }
        project => Ok(project),
    }
}

/// Never returns.
async fn follow(
    origin: Origin,
    name: Option<String>,
    interval: Duration,
    latest: watch::Sender<Latest>,
    mut requests: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    hints: Arc<Notify>,
) {
    let mut waiting = Vec::new();
    let loader = Arc::new(Mutex::new(Reloader::default()));
    let mut folder = origin.folder().map(|_| FolderWatch::default());
    let mut backoff = Backoff::new(Duration::from_secs(1).min(interval), MAX_RETRY_DELAY.min(interval * 16));
    loop {
        waiting.extend(std::iter::from_fn(|| requests.try_recv().ok()));
        let origin = origin.clone();
        let previous = latest.borrow().project.clone();
        let known = previous.clone();
        let loader = loader.clone();
        let read = blocking(move || {
            let read = reload(&origin, known.as_deref(), &mut lock(&loader));
            if let Ok(Some(project)) = &read
                && origin.url().is_some()
                && let Err(problem) = origin.remember_project(&project.name)
            {
                tracing::warn!("{problem}");
            }
            let on_disk = match &read {
                Ok(Some(project)) if origin.folder().is_some() => {
                    Some((project.snapshot.places(), project.snapshot.is_being_rewritten()))
                }
                _ => None,
            };
            (on_disk, read)
        });
        let (on_disk, read) = read.await.unwrap_or_else(|problem| (None, Err(problem.into())));
        if let Some(folder) = &mut folder
            && let Some((places, is_being_rewritten)) = on_disk
            && !folder.was_still(places, is_being_rewritten).await
        {
            if folder.disturbed > MAX_DISTURBED_READS {
                let problem = Problem::new("the folder keeps changing, or Git's index.lock was left in it")
                    .hint("it is read once that ends");
                latest.send_if_modified(|latest| {
                    std::mem::replace(&mut latest.problems, vec![problem.clone()]) != [problem]
                });
                waiting.clear();
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            continue;
        }
        let (project, problems) = match read {
            Ok(Some(project)) if let Some(problem) = misnamed(&project, name.as_deref()) => (None, problem.into()),
            Ok(project) => (project.filter(|now| !previous.is_some_and(|before| now.is_same_as(&before))), Vec::new()),
            Err(problems) => (None, problems.into_iter().filter(Problem::is_error).collect()),
        };
        if problems.is_empty() {
            backoff.reset();
        }
        let delay = if problems.is_empty() { interval } else { backoff.next_delay() };
        latest.send_if_modified(|latest| {
            let is_news = project.is_some() || problems != latest.problems;
            *latest = Latest { project: project.map(Arc::new).or(latest.project.take()), problems };
            is_news
        });
        waiting.clear();
        let pause = async {
            match &folder {
                Some(folder) => folder.next_change(delay).await,
                None => tokio::time::sleep(delay).await,
            }
        };
        tokio::select! {
            () = pause => {}
            () = hints.notified() => {}
            Some(request) = requests.recv() => waiting.push(request),
        }
    }
}

#[derive(Default)]
struct FolderWatch {
    changed: Arc<Notify>,
    watcher: Option<(Vec<PathBuf>, RecommendedWatcher)>,
    /// Set when a watched folder, or one on the way to it, was made, moved or removed.
    needs_renewal: Arc<AtomicBool>,
    /// The number of consecutive reads during which the folder changed.
    disturbed: u32,
}

impl FolderWatch {
    async fn next_change(&self, at_most: Duration) {
        if timeout(at_most, self.changed.notified()).await.is_ok() {
            self.await_quiet().await;
        }
    }

    /// Waits until the folder stops changing. Returns false if there was a change to wait out.
    async fn await_quiet(&self) -> bool {
        let started = Instant::now();
        let mut was_quiet = true;
        while timeout(QUIET, self.changed.notified()).await.is_ok() && started.elapsed() < MAX_DEBOUNCE_DELAY {
            was_quiet = false;
        }
        was_quiet
    }

    /// Whether the folder was left alone while it was read. Half of a checkout would look like a deletion.
    async fn was_still(&mut self, places: Vec<PathBuf>, is_being_rewritten: bool) -> bool {
        self.watch(places).await;
        let was_still = self.await_quiet().await && !is_being_rewritten;
        self.disturbed = if was_still { 0 } else { self.disturbed + 1 };
        was_still
    }

    async fn watch(&mut self, places: Vec<PathBuf>) {
        let needs_renewal = self.needs_renewal.swap(false, Ordering::Relaxed);
        if !needs_renewal && self.watcher.as_ref().is_some_and(|(watched, _)| *watched == places) {
            return;
        }
        let changed = self.changed.clone();
        let needs_renewal = self.needs_renewal.clone();
        let start = move || {
            let watched = places.clone();
            let on_event = move |event: notify::Result<notify::Event>| {
                let Some(event) = event.ok().filter(|event| !event.kind.is_access()) else { return };
                let touches = |test: fn(&Path, &Path) -> bool| {
                    event.paths.iter().any(|path| watched.iter().any(|place| test(path, place)))
                };
                let is_structural = touches(|path, place| place.starts_with(path))
                    && !matches!(event.kind, EventKind::Modify(ModifyKind::Data(_) | ModifyKind::Metadata(_)));
                needs_renewal.fetch_or(is_structural, Ordering::Relaxed);
                if is_structural || event.need_rescan() || touches(|path, place| path.starts_with(place)) {
                    changed.notify_one();
                }
            };
            let mut watcher = notify::recommended_watcher(on_event)?;
            // Editors and Git replace a file rather than write to it, which only its folder sees.
            for parent in places.iter().filter_map(|place| place.ancestors().skip(1).find(|parent| parent.is_dir())) {
                watcher.watch(parent, RecursiveMode::NonRecursive)?;
            }
            for folder in places.iter().filter(|place| place.is_dir()) {
                watcher.watch(folder, RecursiveMode::Recursive)?;
            }
            notify::Result::Ok((places, watcher))
        };
        match blocking(start).await {
            Ok(Ok(watcher)) => {
                self.watcher = Some(watcher);
                // What changed before the watch began would otherwise wait for the interval.
                self.changed.notify_one();
            }
            Ok(Err(error)) => tracing::warn!("cannot watch the folder, so it is only read on the interval: {error}"),
            Err(problem) => tracing::warn!("{problem}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_git::{Author, Draft, Edits, Entry, Snapshot};

    #[tokio::test]
    async fn falling_back_to_a_commit_of_another_project_fails() {
        let folder = tempfile::tempdir().unwrap();
        let repository = git2::Repository::init_bare(folder.path().join("git")).unwrap();
        let nobody = git2::Signature::now("a", "a@example.com").unwrap();
        let tree = repository.treebuilder(None).unwrap().write().unwrap();
        repository.commit(Some("HEAD"), &nobody, &nobody, "", &repository.find_tree(tree).unwrap(), &[]).unwrap();
        let shipyard = "apiVersion: spec.keptn.sh/0.2.3\nmetadata: {name: shop}\nspec: {stages: [{name: dev}]}";
        let mut edits = Edits::default();
        edits.put(".keptn/shipyard.yaml", Entry::file(shipyard));
        let draft = |_: &Snapshot| Ok((Draft { edits: edits.clone(), ..Draft::default() }, ()));
        let origin = Origin::new(repository.path().to_str().unwrap(), None, folder.path());
        let commit = origin.write(&Author::named("a"), draft).unwrap().head.unwrap();

        let source = Source::follow(origin, Some("store".to_owned()), Duration::from_secs(60));
        let problems = source.fall_back_to(&commit, "store").await.unwrap_err();
        assert!(problems[0].message.contains("expects store") && source.project().is_none(), "{problems:?}");
    }
}
