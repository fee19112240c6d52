//! Names the branches of promotions, and closes the pull requests whose tasks have ended without a merge.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::watch;

use crate::history::{History, Run, RunFilter};
use crate::review::markdown::text::code;
use towpath_config::to_label;
use towpath_core::problem::Result;
use towpath_forge::{OpenPulls, Pull, PullState};

/// Returns the name of a task's branch. It ends in the run's id, by which the run is found again.
pub fn branch(project: &str, run: &Run, task: usize) -> String {
    format!(
        "towpath/{project}/{}-{task}-{}",
        to_label(&format!("{}-{}-{}", run.stage, run.service, run.version)),
        run.id
    )
}

/// Keeps closing the pull requests that no task waits for. `in_use` has the branch of each running task, once known.
pub async fn close_abandoned(
    pulls: Arc<OpenPulls>,
    history: History,
    project: String,
    mut in_use: watch::Receiver<Option<BTreeSet<String>>>,
) {
    let mut listing = pulls.watch();
    let prefix = format!("towpath/{project}/");
    let mut closed = BTreeSet::new();
    loop {
        tokio::select! {
            Ok(()) = listing.changed() => {}
            Ok(()) = in_use.changed() => {}
            else => return,
        }
        let open = listing.borrow_and_update().clone().unwrap_or_default();
        closed.retain(|number| open.contains_key(number));
        for pull in open.values().filter(|pull| !pull.is_from_fork && pull.head_branch.starts_with(&prefix)) {
            if closed.contains(&pull.number)
                || in_use.borrow().as_ref().is_none_or(|branches| branches.contains(&pull.head_branch))
            {
                continue;
            }
            match close(&pulls, &history, pull).await {
                Ok(()) => {
                    closed.insert(pull.number);
                }
                Err(problem) => tracing::warn!(pull_request = pull.number, "{problem}"),
            }
        }
    }
}

async fn close(pulls: &OpenPulls, history: &History, pull: &Pull) -> Result<()> {
    let id = pull.head_branch.rsplit('-').next().map(str::to_owned);
    // A pull request that no run on record has opened may be a person's.
    let Some(run) = history.runs(&RunFilter { id, ..RunFilter::default() }, None, 1).await?.pop() else {
        return Ok(());
    };
    // The listing may be from before the merge.
    if pulls.forge.pull(pull.number).await?.is_none_or(|now| now.state != PullState::Open) {
        return Ok(());
    }
    pulls.forge.close_pull(pull.number).await?;
    pulls.forge.try_to_delete_branch(&pull.head_branch).await;
    let why = if run.is_open() || run.message.is_empty() { "the pin has moved without it" } else { &run.message };
    pulls.forge.add_comment(pull.number, &format!("Towpath has closed this: {}.", code(why))).await?;
    pulls.hint();
    Ok(())
}
