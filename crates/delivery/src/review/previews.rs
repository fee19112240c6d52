//! Reconciles each preview stage until it expires or is released, and then removes it. This works without a forge.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;

use towpath_config::{self as config, Project, preview_stage};
use towpath_core::backoff::Backoff;
use towpath_core::problem::Result;
use towpath_engine::{self as engine, Context, ProgressTracker};
use towpath_io::threads::lock;
use towpath_kube::{PreviewTerm, ProjectState};

/// The wall clock may jump, so a long wait for a preview's expiry is made in steps of this length.
const MAX_SLEEP: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct PreviewState {
    term: PreviewTerm,
    /// The project to apply. It is `None` after a restart, until the pull request has been seen. The stage stays as it
    /// is meanwhile.
    project: Option<Arc<Project>>,
    is_requested: bool,
    /// Whether any of the preview's objects may exist. If so, it counts against the project's maximum.
    may_exist: bool,
}

impl PreviewState {
    fn time_left(&self) -> Option<Duration> {
        if !self.is_requested {
            return None;
        }
        (self.term.expires - Utc::now()).to_std().ok()
    }
}

pub enum Phase {
    Running(PreviewTerm, Option<Arc<Project>>),
    Removing,
    Expired,
    Absent,
}

pub struct Previews {
    context: Context,
    progress_tracker: Arc<ProgressTracker>,
    /// The project as the server first loaded it. Only its name matters here.
    first: Arc<Project>,
    previews: Arc<Mutex<BTreeMap<u64, watch::Sender<PreviewState>>>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Previews {
    /// Resumes the previews that the project state records.
    pub async fn resume(context: Context, progress_tracker: Arc<ProgressTracker>, first: Arc<Project>) -> Result<Self> {
        let project_state = ProjectState::read(&context.home, &first.name).await?;
        let previews = Self { context, progress_tracker, first, previews: Arc::default(), tasks: Mutex::default() };
        for term in project_state.previews() {
            previews.start(
                &mut lock(&previews.previews),
                PreviewState { term, project: None, is_requested: true, may_exist: true },
            );
        }
        Ok(previews)
    }

    pub fn numbers(&self) -> Vec<u64> {
        lock(&self.previews).keys().copied().collect()
    }

    pub fn phase(&self, number: u64) -> Phase {
        match lock(&self.previews).get(&number).map(|preview| preview.borrow().clone()) {
            Some(preview) if preview.time_left().is_some() => Phase::Running(preview.term, preview.project),
            Some(preview) if preview.is_requested && !preview.may_exist => Phase::Expired,
            Some(_) => Phase::Removing,
            None => Phase::Absent,
        }
    }

    /// Starts or updates a pull request's preview. A new commit starts a new lifetime. Returns false if the project has
    /// its maximum of previews already.
    pub fn request(&self, number: u64, head: &str, project: Arc<Project>, settings: &config::Previews) -> bool {
        let mut previews = lock(&self.previews);
        let known = previews.get(&number).map(|preview| preview.borrow().clone());
        let preview = match known {
            Some(preview) if preview.is_requested && preview.term.head == head => {
                PreviewState { project: Some(project), ..preview }
            }
            known => {
                let has_place = known.is_some_and(|preview| preview.may_exist);
                if !has_place
                    && previews.values().filter(|preview| preview.borrow().may_exist).count() >= settings.maximum
                {
                    return false;
                }
                let term = PreviewTerm {
                    pull_request: number,
                    head: head.to_owned(),
                    expires: Utc::now() + settings.lifetime,
                };
                PreviewState { term, project: Some(project), is_requested: true, may_exist: true }
            }
        };
        match previews.get(&number) {
            Some(sender) => {
                sender.send_replace(preview);
            }
            None => self.start(&mut previews, preview),
        }
        true
    }

    pub fn release(&self, number: u64) {
        if let Some(sender) = lock(&self.previews).get(&number) {
            sender.send_if_modified(|preview| std::mem::take(&mut preview.is_requested));
        }
    }

    fn start(&self, previews: &mut BTreeMap<u64, watch::Sender<PreviewState>>, preview: PreviewState) {
        let number = preview.term.pull_request;
        let task = PreviewTask {
            context: self.context.clone(),
            progress_tracker: self.progress_tracker.clone(),
            ended: Arc::new(self.first.without_preview(number)),
            previews: self.previews.clone(),
            preview: previews.entry(number).or_insert(watch::Sender::new(preview)).clone(),
            number,
        };
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task.run());
    }
}

/// The task that applies and removes one preview.
struct PreviewTask {
    context: Context,
    progress_tracker: Arc<ProgressTracker>,
    /// The project with an empty preview stage. Reconciling it removes the preview.
    ended: Arc<Project>,
    previews: Arc<Mutex<BTreeMap<u64, watch::Sender<PreviewState>>>>,
    preview: watch::Sender<PreviewState>,
    number: u64,
}

impl PreviewTask {
    async fn run(self) {
        let mut changes = self.preview.subscribe();
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        loop {
            let preview = changes.borrow_and_update().clone();
            let done = match preview.time_left() {
                Some(_) => self.keep(&mut changes).await,
                None if preview.may_exist => tokio::select! {
                    removed = self.remove() => removed,
                    _ = changes.wait_for(|preview| preview.time_left().is_some()) => Ok(()),
                },
                // The expired term stays recorded, so that the same commit does not get a second preview.
                None if preview.is_requested => changes.changed().await.or(Ok(())),
                None => match self.record(Value::Null).await {
                    Ok(()) if self.unregister() => return,
                    recorded => recorded,
                },
            };
            match done {
                Ok(()) => backoff.reset(),
                Err(problem) => {
                    tracing::warn!(stage = preview_stage(self.number), "{problem}");
                    tokio::time::sleep(backoff.next_delay()).await;
                }
            }
        }
    }

    /// Writes the preview's term to the project state. A null deletes it.
    async fn record(&self, term: Value) -> Result<()> {
        let key = ProjectState::preview_key(&preview_stage(self.number));
        ProjectState::write(&self.context.home, &self.ended.name, vec![(key, term)]).await
    }

    /// Reconciles the preview until it expires or is released. Its term is recorded before anything is applied.
    async fn keep(&self, changes: &mut watch::Receiver<PreviewState>) -> Result<()> {
        let projects = watch::Sender::new(self.ended.clone());
        let mut applied = projects.subscribe();
        let reconcile = async {
            let _ = applied.changed().await;
            engine::previews::keep(&self.context, applied).await
        };
        let follow = async {
            let mut recorded = None;
            loop {
                let preview = changes.borrow_and_update().clone();
                let Some(left) = preview.time_left() else { return Ok(()) };
                if recorded.as_ref() != Some(&preview.term) {
                    self.record(json!(preview.term)).await?;
                    recorded = Some(preview.term);
                }
                if let Some(project) = preview.project.filter(|project| !Arc::ptr_eq(project, &projects.borrow())) {
                    projects.send_replace(project);
                }
                let _ = tokio::time::timeout(left.min(MAX_SLEEP), changes.changed()).await;
            }
        };
        tokio::select! { ended = reconcile => ended, ended = follow => ended }
    }

    async fn remove(&self) -> Result<()> {
        let stage = preview_stage(self.number);
        engine::previews::remove(&self.context, self.ended.clone()).await?;
        self.progress_tracker.forget_stage(&stage);
        tracing::info!(stage, "the preview is gone");
        let _guard = lock(&self.previews);
        self.preview.send_modify(|preview| preview.may_exist = preview.time_left().is_some());
        Ok(())
    }

    /// Removes the preview from the list. Returns false, and leaves it there, if it has been requested again.
    fn unregister(&self) -> bool {
        let mut previews = lock(&self.previews);
        !self.preview.borrow().is_requested && previews.remove(&self.number).is_some()
    }
}
