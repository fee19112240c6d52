//! Keeps each preview stage for its term, and then removes it. It needs no forge for that.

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

/// The wall clock may jump, so a distant end is approached in steps.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Slot {
    term: PreviewTerm,
    /// `None` after a restart, until the pull request has been seen. The stage stays as it is meanwhile.
    project: Option<Arc<Project>>,
    is_wanted: bool,
    /// Whether anything of it may exist, so that it counts against the maximum.
    is_up: bool,
}

impl Slot {
    fn time_left(&self) -> Option<Duration> {
        (self.term.expires - Utc::now()).to_std().ok().filter(|_| self.is_wanted)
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
    standings: Arc<ProgressTracker>,
    /// Only for its name.
    first: Arc<Project>,
    slots: Arc<Mutex<BTreeMap<u64, watch::Sender<Slot>>>>,
    keepers: Mutex<JoinSet<()>>,
}

impl Previews {
    /// Takes up those that the project state has.
    pub async fn resume(context: Context, standings: Arc<ProgressTracker>, first: Arc<Project>) -> Result<Self> {
        let project_state = ProjectState::read(&context.home, &first.name).await?;
        let previews = Self { context, standings, first, slots: Arc::default(), keepers: Mutex::default() };
        for term in project_state.previews() {
            previews.start(&mut lock(&previews.slots), Slot { term, project: None, is_wanted: true, is_up: true });
        }
        Ok(previews)
    }

    pub fn numbers(&self) -> Vec<u64> {
        lock(&self.slots).keys().copied().collect()
    }

    pub fn phase(&self, number: u64) -> Phase {
        match lock(&self.slots).get(&number).map(|slot| slot.borrow().clone()) {
            Some(slot) if slot.time_left().is_some() => Phase::Running(slot.term, slot.project),
            Some(slot) if slot.is_wanted && !slot.is_up => Phase::Expired,
            Some(_) => Phase::Removing,
            None => Phase::Absent,
        }
    }

    /// False if there are too many. A new commit starts a new term.
    pub fn want(&self, number: u64, head: &str, project: Arc<Project>, settings: &config::Previews) -> bool {
        let mut slots = lock(&self.slots);
        let known = slots.get(&number).map(|slot| slot.borrow().clone());
        let slot = match known {
            Some(slot) if slot.is_wanted && slot.term.head == head => Slot { project: Some(project), ..slot },
            known
                if known.as_ref().is_none_or(|slot| !slot.is_up)
                    && slots.values().filter(|slot| slot.borrow().is_up).count() >= settings.maximum =>
            {
                return false;
            }
            _ => {
                let term = PreviewTerm {
                    pull_request: number,
                    head: head.to_owned(),
                    expires: Utc::now() + settings.lifetime,
                };
                Slot { term, project: Some(project), is_wanted: true, is_up: true }
            }
        };
        match slots.get(&number) {
            Some(sender) => _ = sender.send_replace(slot),
            None => self.start(&mut slots, slot),
        }
        true
    }

    pub fn release(&self, number: u64) {
        lock(&self.slots)
            .get(&number)
            .into_iter()
            .for_each(|slot| _ = slot.send_if_modified(|slot| std::mem::take(&mut slot.is_wanted)));
    }

    fn start(&self, slots: &mut BTreeMap<u64, watch::Sender<Slot>>, slot: Slot) {
        let number = slot.term.pull_request;
        let keeper = Keeper {
            context: self.context.clone(),
            standings: self.standings.clone(),
            ended: Arc::new(self.first.without_preview(number)),
            slots: self.slots.clone(),
            slot: slots.entry(number).or_insert(watch::Sender::new(slot)).clone(),
            number,
        };
        let mut keepers = lock(&self.keepers);
        while keepers.try_join_next().is_some() {}
        keepers.spawn(keeper.run());
    }
}

struct Keeper {
    context: Context,
    standings: Arc<ProgressTracker>,
    ended: Arc<Project>,
    slots: Arc<Mutex<BTreeMap<u64, watch::Sender<Slot>>>>,
    slot: watch::Sender<Slot>,
    number: u64,
}

impl Keeper {
    async fn run(self) {
        let (mut changes, mut backoff) =
            (self.slot.subscribe(), Backoff::new(Duration::from_millis(500), Duration::from_secs(30)));
        loop {
            let slot = changes.borrow_and_update().clone();
            let done = match slot.time_left() {
                Some(_) => self.keep(&mut changes).await,
                None if slot.is_up => tokio::select! {
                    removed = self.remove() => removed,
                    _ = changes.wait_for(|slot| slot.time_left().is_some()) => Ok(()),
                },
                // The term stays on record, so that the same commit gets no second one.
                None if slot.is_wanted => changes.changed().await.or(Ok(())),
                None => match self.record(Value::Null).await {
                    Ok(()) if self.leave() => return,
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

    async fn record(&self, fact: Value) -> Result<()> {
        ProjectState::write(
            &self.context.home,
            &self.ended.name,
            vec![(ProjectState::preview_key(&preview_stage(self.number)), fact)],
        )
        .await
    }

    /// Until its term ends, or it is no longer wanted. The term is on record before anything is applied.
    async fn keep(&self, changes: &mut watch::Receiver<Slot>) -> Result<()> {
        let projects = watch::Sender::new(self.ended.clone());
        let mut applied = projects.subscribe();
        let reconcile = async {
            let _ = applied.changed().await;
            engine::previews::keep(&self.context, applied).await
        };
        let follow = async {
            let mut recorded = None;
            loop {
                let slot = changes.borrow_and_update().clone();
                let Some(left) = slot.time_left() else { return Ok(()) };
                if recorded.as_ref() != Some(&slot.term) {
                    self.record(json!(slot.term)).await?;
                    recorded = Some(slot.term);
                }
                if let Some(project) = slot.project.filter(|project| !Arc::ptr_eq(project, &projects.borrow())) {
                    projects.send_replace(project);
                }
                let _ = tokio::time::timeout(left.min(LONGEST_SLEEP), changes.changed()).await;
            }
        };
        tokio::select! { ended = reconcile => ended, ended = follow => ended }
    }

    async fn remove(&self) -> Result<()> {
        let stage = preview_stage(self.number);
        engine::previews::remove(&self.context, self.ended.clone()).await?;
        self.standings.forget_stage(&stage);
        tracing::info!(stage, "the preview is gone");
        let _turn = lock(&self.slots);
        self.slot.send_modify(|slot| slot.is_up = slot.time_left().is_some());
        Ok(())
    }

    /// False if it is wanted again.
    fn leave(&self) -> bool {
        let mut slots = lock(&self.slots);
        !self.slot.borrow().is_wanted && slots.remove(&self.number).is_some()
    }
}
