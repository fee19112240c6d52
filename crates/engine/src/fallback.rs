//! Which commit a server reconciles while its repository cannot be fetched, or its head does not load.
//!
//! That is the commit that the cluster records as the last one applied. It is never an older one that this server
//! happens to have, since another replica may have gone further.

use super::Source;
use towpath_config::first_problem;
use towpath_core::problem::Result;
use towpath_git::{Ancestry, Commit};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, ProjectState};

/// A folder's edits are in no commit, so a folder has nothing to fall back to.
async fn last_applied(source: &Source, home: &Cluster, project: &str) -> Result<Option<String>> {
    if source.origin.url().is_none() {
        return Ok(None);
    }
    let applied: Option<Commit> = ProjectState::read(home, project).await?.fact(ProjectState::APPLIED);
    Ok(applied.map(|commit| commit.id))
}

/// For a server that has read no project since it started. It fails only if the cluster does.
pub async fn start_from_last_applied(source: &Source, home: &Cluster) -> Result<()> {
    let origin = source.origin.clone();
    let remembered = blocking(move || origin.remembered_project()).await?;
    let Some(project) = source.name.clone().or(remembered) else { return Ok(()) };
    let Some(applied) = last_applied(source, home, &project).await? else { return Ok(()) };
    if let Err(problem) = fall_back(source, &project, &applied).await {
        tracing::warn!("{problem}");
    }
    Ok(())
}

/// Fails if this server would undo the last applied commit with one that it read earlier.
pub async fn catch_up_with_last_applied(source: &Source, home: &Cluster, project: &str) -> Result<()> {
    let Some(applied) = last_applied(source, home, project).await? else { return Ok(()) };
    if has_reached(source, &applied).await? {
        return Ok(());
    }
    // A head that was fetched just now counts even if it is older. Someone has rewound the branch, which the plan judges.
    let is_fresh = source.refresh().await.problems.is_empty();
    if is_fresh || has_reached(source, &applied).await? {
        return Ok(());
    }
    fall_back(source, project, &applied).await
}

async fn has_reached(source: &Source, applied: &str) -> Result<bool> {
    let project = source.newest_project()?;
    let applied = applied.to_owned();
    blocking(move || {
        let snapshot = &project.snapshot;
        snapshot.head_id().is_some_and(|head| snapshot.descent(head, &applied) == Ancestry::Descends)
    })
    .await
}

async fn fall_back(source: &Source, project: &str, applied: &str) -> Result<()> {
    source.fall_back_to(applied, project).await.map_err(|problems| {
        first_problem(problems).about(format!("cannot go on from commit {applied:.10}, the last one applied"))
    })?;
    tracing::warn!("the newest commit cannot be fetched or does not load, so commit {applied:.10} stays in force");
    Ok(())
}
