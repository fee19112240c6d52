//! Notices that a repository has given its project a new name.
//!
//! Under another name, everything would be deployed a second time, and nothing would manage the first copy any more.

use std::sync::Arc;

use serde_json::{Value, json};

use towpath_config::{Project, project_name_at};
use towpath_core::problem::Result;
use towpath_core::wording::count;
use towpath_crds::Hold;
use towpath_git::{Ancestry, Commit};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Lease, ProjectState, Record, Records};
use towpath_plan::holds;

struct Rename {
    old_name: String,
    hold: Hold,
}

fn objects_in(records: &[Record]) -> usize {
    records.iter().map(|record| record.status.inventory.len()).sum()
}

/// The hold on a project that has applied nothing, if its repository runs on this cluster under another name.
/// It writes nothing.
pub async fn hold(home: &Cluster, project: &Arc<Project>, records: &[Record]) -> Result<Option<Hold>> {
    Ok(find(home, project, records).await?.map(|rename| rename.hold))
}

/// Finds that hold for the holder of the project's Lease, and notes the new name in the old project's project state.
/// It also cleans up after a rename that has been undone.
pub async fn track(
    home: &Cluster,
    project: &Arc<Project>,
    project_state: &ProjectState,
    records: &[Record],
) -> Result<Option<Hold>> {
    if let Some(new_name) = project_state.fact::<String>(ProjectState::RENAMED_TO) {
        clean_up(home, &new_name).await?;
        ProjectState::write(home, &project.name, vec![(ProjectState::RENAMED_TO.to_owned(), Value::Null)]).await?;
    }
    let Some(Rename { old_name, hold }) = find(home, project, records).await? else { return Ok(None) };
    if let Some(earlier_name) = ProjectState::read(home, &old_name).await?.fact::<String>(ProjectState::RENAMED_TO)
        && earlier_name != project.name
    {
        clean_up(home, &earlier_name).await?;
    }
    ProjectState::write(home, &old_name, vec![(ProjectState::RENAMED_TO.to_owned(), json!(project.name))]).await?;
    Ok(Some(hold))
}

async fn find(home: &Cluster, project: &Arc<Project>, records: &[Record]) -> Result<Option<Rename>> {
    if project.preview_of.is_some() || objects_in(records) > 0 {
        return Ok(None);
    }
    let mut project_states = ProjectState::read_all(home).await?;
    project_states.remove(&project.name);
    let loaded = project.clone();
    let earlier_names = blocking(move || {
        let location = json!(loaded.snapshot.location());
        project_states.retain(|name, project_state| is_same_repository(&loaded, &location, name, project_state));
        project_states.into_keys()
    });
    for old_name in earlier_names.await? {
        let objects = objects_in(&Records(home).list(Some(&old_name)).await?);
        if objects > 0 {
            let reason = format!(
                "this repository runs here as project {old_name}, and now names its project {}; that deploys a second copy, and abandons the {} of the first unless you put the old name back",
                project.name,
                count(objects, "object")
            );
            let hold = holds::single("project rename", format!("{old_name} to {}", project.name), reason);
            return Ok(Some(Rename { old_name, hold }));
        }
    }
    Ok(None)
}

/// Whether the project called `name`, whose project state this is, was applied from the same folder of the same repository.
fn is_same_repository(project: &Project, location: &Value, name: &str, project_state: &ProjectState) -> bool {
    let snapshot = &project.snapshot;
    let is_same_place = project_state.has(ProjectState::REPOSITORY, location);
    let Some((head, applied)) = snapshot.head_id().zip(project_state.fact::<Commit>(ProjectState::APPLIED)) else {
        return is_same_place;
    };
    match snapshot.descent(head, &applied.id) {
        // One repository may hold several projects, each in a folder of its own.
        Ancestry::Descends => is_same_place || project_name_at(snapshot, &applied.id).as_deref() == Some(name),
        // Another repository has been put at that place, unless a forced push has kept some of the history.
        Ancestry::Lacks => is_same_place && applied.ancestors.iter().any(|id| snapshot.commit(id).is_some()),
        Ancestry::Precedes | Ancestry::Diverges | Ancestry::Unknown => is_same_place,
    }
}

/// Deletes the records of a project that the repository no longer names, if they only carried the hold.
async fn clean_up(home: &Cluster, project: &str) -> Result<()> {
    if Lease::is_served(home, project).await? {
        return Ok(());
    }
    let records = Records(home).list(Some(project)).await?;
    if objects_in(&records) > 0 {
        tracing::warn!(
            "this repository has also been deployed as project {project}; if nothing syncs that any more, delete its objects and run `towpath forget --project {project}` for each stage"
        );
        return Ok(());
    }
    for record in &records {
        Records(home).delete(record).await?;
    }
    // Its project state may hold a confirmation, which must not let the same rename through on another day.
    let project_state = ProjectState::read(home, project).await?;
    let confirmations =
        project_state.confirmations().map(|(hold, _)| (ProjectState::confirmation_key(hold), Value::Null));
    ProjectState::write(home, project, confirmations.collect()).await
}
