//! The only writer of pins. Changes that arrive together share a commit.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::stopped;
use towpath_config::{Pin, Project, View, stage_folder, stages_folder};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::count;
use towpath_engine::Source;
use towpath_git::{Author, CONFIG_FOLDER, Draft, Snapshot};
use towpath_io::threads::blocking;
use towpath_kube::Cluster;

/// A commit waits for more changes until none has come for this long, and at most for `MAX_BATCH_DELAY`.
const BATCH_QUIET_PERIOD: Duration = Duration::from_millis(40);
const MAX_BATCH_DELAY: Duration = Duration::from_secs(1);

pub struct PinChange {
    pub id: ServiceId,
    /// The project that the change was decided from. The change is outdated if the pin, the stage's settings or the
    /// shipyard have changed since.
    pub project: Arc<Project>,
    pub expected: Pin,
    pub wanted: Pin,
    pub subject: String,
    pub why: String,
    pub task: String,
}

#[derive(Clone)]
pub enum WriteOutcome {
    /// As of this head, the pin is as wanted.
    Landed { head: Option<String>, has_committed: bool },
    /// Nothing was written. The task must read the repository and decide again.
    Outdated,
}

/// What a draft does with one change.
#[derive(Clone, Copy)]
enum DraftOutcome {
    Drafted,
    AlreadyInPlace,
    Outdated,
}

type QueuedChange = (PinChange, oneshot::Sender<Result<WriteOutcome>>);

pub struct PinWriter {
    queue: mpsc::UnboundedSender<QueuedChange>,
    _task: AbortOnDropHandle<()>,
}

/// Returns the line of a commit message by which a task's commit is found again.
pub fn trailer(task: &str) -> String {
    format!("Towpath-Task: {task}")
}

impl PinWriter {
    pub fn start(source: Source, home: Arc<Cluster>) -> Self {
        let (queue, receiver) = mpsc::unbounded_channel();
        Self { queue, _task: AbortOnDropHandle::new(tokio::spawn(keep_writing(source, home, receiver))) }
    }

    /// Commits a change. When this returns, the source has been read again.
    pub async fn write(&self, wanted: PinChange) -> Result<WriteOutcome> {
        let (sender, answer) = oneshot::channel();
        let _ = self.queue.send((wanted, sender));
        answer.await.map_err(|_| stopped("the writer has stopped"))?
    }
}

async fn keep_writing(source: Source, home: Arc<Cluster>, mut queue: mpsc::UnboundedReceiver<QueuedChange>) {
    while let Some(first) = queue.recv().await {
        let mut batch = vec![first];
        let latest = Instant::now() + MAX_BATCH_DELAY;
        while let Ok(Some(next)) = timeout_at(latest.min(Instant::now() + BATCH_QUIET_PERIOD), queue.recv()).await {
            batch.push(next);
        }
        let origin = source.origin.clone();
        let home = home.clone();
        let write = blocking(move || {
            let written = origin
                .write(&Author::named("Towpath"), |base| home.check_lease_is_held().map(|()| draft(base, &batch)));
            let landing = |index: usize| {
                let written = written.as_ref().map_err(Problem::clone)?;
                Ok(match written.verdict[index].clone()? {
                    DraftOutcome::Drafted => WriteOutcome::Landed { head: written.head.clone(), has_committed: true },
                    DraftOutcome::AlreadyInPlace => {
                        WriteOutcome::Landed { head: written.head.clone(), has_committed: false }
                    }
                    DraftOutcome::Outdated => WriteOutcome::Outdated,
                })
            };
            batch.into_iter().enumerate().map(|(index, (_, sender))| (sender, landing(index))).collect::<Vec<_>>()
        });
        let answers = write.await.unwrap_or_default();
        source.refresh().await;
        for (sender, outcome) in answers {
            let _ = sender.send(outcome);
        }
    }
}

/// Drafts the commit for a batch, and says what became of each change.
fn draft<'a>(base: &Snapshot, batch: &'a [QueuedChange]) -> (Draft, Vec<Result<DraftOutcome>>) {
    let mut draft = Draft::default();
    let mut drafted = Vec::new();
    let mut services = HashSet::new();
    let mut add = |(change, requester): &'a QueuedChange| {
        let pin = Pin::read(base, &change.id);
        // If nobody waits for the change, its task was aborted or has timed out.
        if requester.is_closed() || !services.insert(change.id.clone()) || !has_same_rules(base, change) {
            return Ok(DraftOutcome::Outdated);
        }
        let pin = pin?;
        if pin == change.wanted {
            return Ok(DraftOutcome::AlreadyInPlace);
        }
        if pin != change.expected {
            return Ok(DraftOutcome::Outdated);
        }
        change.add_to(&mut draft, base)?;
        drafted.push(change);
        Ok(DraftOutcome::Drafted)
    };
    let mut outcomes = Vec::new();
    for queued in batch {
        outcomes.push(add(queued));
    }
    draft.made_from.push(stages_folder());
    draft.message = message(&drafted);
    (draft, outcomes)
}

impl PinChange {
    pub fn add_to(&self, draft: &mut Draft, base: &Snapshot) -> Result<()> {
        let edits = self.wanted.edits(base, &self.id)?;
        // Edits that cannot be made must fail this change alone, and not its whole batch.
        base.edited(&edits)?;
        draft.edits.extend(edits);
        let versions = self.wanted.version.iter().chain(&self.wanted.candidate);
        draft.keep.extend(versions.filter_map(|version| base.commit(version.commit.as_ref()?)));
        Ok(())
    }
}

/// Builds the commit message for some changes, with one trailer for each task.
pub fn message(moves: &[&PinChange]) -> String {
    let trailers: String = moves.iter().map(|made| format!("{}\n", trailer(&made.task))).collect();
    match moves {
        [made] => format!("{}\n\n{}\n\n{trailers}", one_line(&made.subject), one_line(&made.why)),
        all => {
            let lines: String =
                all.iter().map(|made| format!("- {} ({})\n", one_line(&made.subject), one_line(&made.why))).collect();
            format!("Move {}\n\n{lines}\n{trailers}", count(all.len(), "pin"))
        }
    }
}

/// Whether the shipyard and the stage's settings are still those that the change was decided from.
fn has_same_rules(base: &Snapshot, wanted: &PinChange) -> bool {
    [(CONFIG_FOLDER.to_owned(), "shipyard"), (stage_folder(&wanted.id.stage), "stage")].iter().all(|(folder, name)| {
        let digest =
            |snapshot| View::new(snapshot, None).yaml_file(folder, name).ok().flatten().map(|file| file.blob.digest);
        digest(base) == digest(&wanted.project.snapshot)
    })
}

/// Removes line breaks, so that a reason cannot pose as a trailer.
fn one_line(text: &str) -> String {
    text.chars().take(500).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
