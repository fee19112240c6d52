//! What a container keeps in its Pod for a restart, by when the ConfigMaps may be those of a later version.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{files, log};
use crate::workflow::{Dependency, PARAMETERS_KEY, Workflow, key, variable};

/// The folder to start from: what is mounted while that is the Pod's own revision, and afterwards the copy of it.
pub fn config(name: &str, mounted: &Path, notes: &Path) -> PathBuf {
    let kept = notes.join(key("kept", name));
    if let Some(workflow) = own_workflow(name, mounted) {
        if workflow.daemon.is_some()
            && let Err(error) = copy(&workflow, mounted, &kept)
        {
            log(format_args!("cannot keep its config for a restart in {}: {error}", kept.display()));
        }
    } else if own_workflow(name, &kept).is_some() {
        log("the mounted config is of another revision, so it starts with the one that it had");
        return kept;
    }
    mounted.to_owned()
}

fn own_workflow(name: &str, folder: &Path) -> Option<Workflow> {
    let revision = std::env::var(variable::REVISION).ok()?;
    files::read_json::<Workflow>(folder, &key("workflow", name)).ok().filter(|found| found.revision == revision)
}

fn copy(workflow: &Workflow, mounted: &Path, kept: &Path) -> io::Result<()> {
    let _ = fs::remove_dir_all(kept);
    fs::create_dir(kept)?;
    // Only links, since this folder is on the node's disk.
    for secret in &workflow.secrets {
        symlink(std::path::absolute(mounted.join(&secret.key))?, kept.join(&secret.key))?;
    }
    let templates = workflow.templates.iter().map(|name| key("template", name));
    let macros = workflow.macros.iter().map(|name| key("macro", name));
    // The workflow goes last, so that its revision vouches for a copy that is whole and not of two versions.
    for name in templates.chain(macros).chain([PARAMETERS_KEY.to_owned(), key("workflow", &workflow.name)]) {
        fs::write(kept.join(&name), fs::read(mounted.join(&name))?)?;
    }
    Ok(())
}

/// Only a `single` command stays met: a service has to be ready at each start.
fn note_of(dependency: &Dependency, notes: &Path) -> Option<PathBuf> {
    let Dependency { namespace, service, job, .. } = dependency;
    job.as_ref().map(|job| notes.join(key("met", &format!("{namespace}.{service}.{job}"))))
}

pub fn was_met(dependency: &Dependency, notes: &Path) -> bool {
    note_of(dependency, notes).is_some_and(|note| note.exists())
}

pub fn note_met(dependency: &Dependency, notes: &Path) {
    // Without the note, a restart only asks again.
    if let Some(note) = note_of(dependency, notes) {
        let _ = fs::write(note, "");
    }
}
