//! Notices that a repository has given its project a new name.
//!
//! Under another name, everything would be deployed a second time, and nothing would manage the first copy any more.

use std::sync::Arc;

use serde_json::{Value, json};

use towpath_config::{Project, project_name_at};
use towpath_core::problem::Result;
use towpath_core::wording::count;
use towpath_crds::Hold;
use towpath_git::{Commit, Descent};
use towpath_io::threads::blocking;
use towpath_kube::{Cluster, Lease, Ledger, Record, Records};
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

/// Finds that hold for the holder of the project's Lease, and notes the new name in the old project's ledger.
/// It also cleans up after a rename that has been undone.
pub async fn track(
    home: &Cluster,
    project: &Arc<Project>,
    ledger: &Ledger,
    records: &[Record],
) -> Result<Option<Hold>> {
    if let Some(new_name) = ledger.fact::<String>(Ledger::RENAMED_TO) {
        clean_up(home, &new_name).await?;
        Ledger::write(home, &project.name, vec![(Ledger::RENAMED_TO.to_owned(), Value::Null)]).await?;
    }
    let Some(Rename { old_name, hold }) = find(home, project, records).await? else { return Ok(None) };
    if let Some(earlier_name) = Ledger::read(home, &old_name).await?.fact::<String>(Ledger::RENAMED_TO)
        && earlier_name != project.name
    {
        clean_up(home, &earlier_name).await?;
    }
    Ledger::write(home, &old_name, vec![(Ledger::RENAMED_TO.to_owned(), json!(project.name))]).await?;
    Ok(Some(hold))
}

async fn find(home: &Cluster, project: &Arc<Project>, records: &[Record]) -> Result<Option<Rename>> {
    if project.preview_of.is_some() || objects_in(records) > 0 {
        return Ok(None);
    }
    let mut ledgers = Ledger::read_all(home).await?;
    ledgers.remove(&project.name);
    let loaded = project.clone();
    let earlier_names = blocking(move || {
        let location = json!(loaded.snapshot.location());
        ledgers.retain(|name, ledger| is_same_repository(&loaded, &location, name, ledger));
        ledgers.into_keys()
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

/// Whether the project called `name`, whose ledger this is, was applied from the same folder of the same repository.
fn is_same_repository(project: &Project, location: &Value, name: &str, ledger: &Ledger) -> bool {
    let snapshot = &project.snapshot;
    let is_same_place = ledger.has(Ledger::REPOSITORY, location);
    let Some((head, applied)) = snapshot.head_id().zip(ledger.fact::<Commit>(Ledger::APPLIED)) else {
        return is_same_place;
    };
    match snapshot.descent(head, &applied.id) {
        // One repository may hold several projects, each in a folder of its own.
        Descent::Descends => is_same_place || project_name_at(snapshot, &applied.id).as_deref() == Some(name),
        // Another repository has been put at that place, unless a forced push has kept some of the history.
        Descent::Lacks => is_same_place && applied.ancestors.iter().any(|id| snapshot.commit(id).is_some()),
        Descent::Precedes | Descent::Diverges | Descent::Unknown => is_same_place,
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
    // Its ledger may hold a confirmation, which must not let the same rename through on another day.
    let ledger = Ledger::read(home, project).await?;
    let confirmations = ledger.confirmations().map(|(hold, _)| (Ledger::confirmation_key(hold), Value::Null));
    Ledger::write(home, project, confirmations.collect()).await
}
