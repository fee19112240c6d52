//! Notices that a repository has given its project a new name.
//!
//! Under another name, everything would be deployed a second time, and nothing would manage the first copy any more.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Lease, Ledger, Record, Records};
use crate::config::{Project, project_name_at};
use crate::git::{Commit, Descent};
use crate::plan::holds;
use crate::problem::Result;
use crate::resources::Hold;
use crate::threads::blocking;
use crate::wording::count;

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

/// The same for the holder of the project's Lease, who also cleans up after a rename that has been undone.
pub async fn track(
    home: &Cluster,
    project: &Arc<Project>,
    ledger: &Ledger,
    records: &[Record],
) -> Result<Option<Hold>> {
    if let Some(new_name) = ledger.fact::<String>(Ledger::RENAMED_TO)
        && !Lease::is_served(home, &new_name).await?
    {
        delete_if_never_applied(home, &new_name).await?;
        Ledger::write(home, &project.name, vec![(Ledger::RENAMED_TO.to_owned(), Value::Null)]).await?;
    }
    let Some(Rename { old_name, hold }) = find(home, project, records).await? else { return Ok(None) };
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
    let namesakes = blocking(move || {
        let location = json!(loaded.snapshot.location());
        ledgers.retain(|name, ledger| ledger.has(Ledger::REPOSITORY, &location) || was_called(&loaded, name, ledger));
        ledgers.into_keys()
    });
    for old_name in namesakes.await? {
        let objects = objects_in(&Records(home).list(Some(&old_name)).await?);
        if objects > 0 {
            let reason = format!(
                "this repository runs here as project {old_name}, and now names its project {}; that deploys a second copy, and abandons the {} of the first",
                project.name,
                count(objects, "object")
            );
            let hold = holds::single("project rename", format!("{old_name} to {}", project.name), reason);
            return Ok(Some(Rename { old_name, hold }));
        }
    }
    Ok(None)
}

/// Whether the head descends from the other project's last commit, and this folder had that project's name there.
/// One repository may hold several projects, each in a folder of its own.
fn was_called(project: &Project, name: &str, ledger: &Ledger) -> bool {
    let snapshot = &project.snapshot;
    let Some((head, applied)) = snapshot.head_id().zip(ledger.fact::<Commit>(Ledger::APPLIED)) else { return false };
    snapshot.descent(head, &applied.id) == Descent::Descends
        && project_name_at(snapshot, &applied.id).as_deref() == Some(name)
}

/// Such a project's records only carried the hold.
async fn delete_if_never_applied(home: &Cluster, project: &str) -> Result<()> {
    let records = Records(home).list(Some(project)).await?;
    if objects_in(&records) > 0 {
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
