//! Makes the commit and the tags, in an order that a second run can finish.
//!
//! A chart that is not the head's is tagged first, on a commit beside the branch. So the tags that can be missing after
//! the import's own commit all name that commit, and need nothing more from Keptn's branches, which may move on.

use super::Report;
use super::keptn::Keptn;
use super::layout::{IMPORTED, Layout};
use towpath_config::{self as config, Pin, first_problem, service_folder};
use towpath_core::problem::{Problem, Result};
use towpath_delivery::authoring::NO_DELIVERY;
use towpath_git::{Author, CONFIG_FOLDER, Draft, Origin, Snapshot};

const TRAILER: &str = "Towpath-Import: keptn";

/// Returns the message of an imported version's tag. The stages already run it, so a server must not deliver it.
fn annotation() -> String {
    format!("As Keptn left it\n\n{NO_DELIVERY}\n")
}

/// A tag from an earlier attempt is used again, but only if it holds what was proved.
pub fn check(base: &Snapshot, layout: &Layout) -> Result<()> {
    for version in &layout.versions {
        let tag = version.tag();
        let folder = service_folder(&version.service);
        let Some(commit) = base.tagged_commit(&tag)? else { continue };
        if base.leaves(Some(&commit), &folder)? != base.edited(&layout.pinned(Some(version)))?.leaves(None, &folder)? {
            return Err(Problem::new(format!("the tag {tag} exists already, and holds other files"))
                .hint("if an earlier import left it, delete it and run this again"));
        }
    }
    Ok(())
}

pub fn commit(origin: &Origin, base: &Snapshot, keptn: &Keptn, layout: &Layout) -> Result<String> {
    if base.branch_name().is_none() {
        return Err(Problem::new(format!(
            "{origin} is not read at a branch of its own, so there is none to commit to"
        ))
        .hint("check out the default branch, or name it with --rev"));
    }
    let author = Author::of_user();
    for version in layout.versions.iter().filter(|version| !version.is_at_head()) {
        if base.tag(&version.tag())?.is_none() {
            let message = format!("Keep the chart of {}\n", version.tag());
            let commit = base.commit_without_branch(&layout.pinned(Some(version)), &message, &author)?;
            origin.tag(&version.tag(), &commit, &annotation(), &author)?;
        }
    }
    let read = keptn.stages.iter().filter_map(|stage| Some(format!("{}: {}\n", stage.name, stage.commit.as_ref()?)));
    let message = format!(
        "Import {} from Keptn\n\nEach stage renders as it did from Keptn's files.\n{}\n{TRAILER}\n",
        keptn.name,
        read.collect::<String>()
    );
    let written = origin.write(&author, |now| {
        if now.head == base.head {
            Ok((Draft { edits: layout.pinned(None), message: message.clone(), ..Draft::default() }, ()))
        } else {
            Err(Problem::new(format!("{} has moved since it was read", keptn.branch))
                .hint("stop Keptn from writing to the repository, and run this again"))
        }
    })?;
    written.head.ok_or_else(|| {
        Problem::new(format!("{origin} is no longer a Git repository")).hint("restore it, and run this again")
    })
}

/// Makes those of the tags that `base` lacks.
pub fn tag(origin: &Origin, base: &Snapshot, commit: &str, tags: impl IntoIterator<Item = String>) -> Result<()> {
    let author = Author::of_user();
    for tag in tags {
        if base.tag(&tag)?.is_none() {
            origin.tag(&tag, commit, &annotation(), &author).map_err(|problem| {
                let hint = problem.hint.clone().unwrap_or_else(|| "mend that".to_owned());
                let problem = problem.about(format!("the commit is made, but not the tag {tag}"));
                problem.hint(format!("{hint}; then run this again to finish"))
            })?;
        }
    }
    Ok(())
}

/// For a repository that has a `.keptn`: makes the tags that an import still owes, and otherwise refuses.
pub fn resume(origin: &Origin, base: &Snapshot, is_dry_run: bool) -> Result<Report> {
    let exists = || {
        Problem::new(format!("{origin} has a {CONFIG_FOLDER} already"))
            .hint(format!("to import anew, remove it in a commit, and delete any tags SERVICE-{IMPORTED}*"))
    };
    let commit = base.commit_with_line(TRAILER, "")?.ok_or_else(exists)?;
    let project = config::load(base.clone()).map_err(first_problem)?;
    let mut tags = Vec::new();
    for id in project.placements.keys().filter(|id| !id.is_stage()) {
        let tag = format!("{}-{IMPORTED}", id.service);
        if Pin::read(base, id)?.runs(IMPORTED) && base.tag(&tag)?.is_none() && !tags.contains(&tag) {
            tags.push(tag);
        }
    }
    if tags.is_empty() {
        return Err(exists());
    } else if !is_dry_run {
        tag(origin, base, &commit, tags.clone())?;
    }
    let branch = base.branch_name().unwrap_or("HEAD").to_owned();
    let commit = Some(commit);
    Ok(Report { project: project.name, branch, dry_run: is_dry_run, resumed: true, commit, tags, ..Report::default() })
}
