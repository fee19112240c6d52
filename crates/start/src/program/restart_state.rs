//! Saves what a container needs for a restart in a folder of its Pod. By the time of a restart, the mounted ConfigMaps
//! may be those of a later version.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::{files, log};
use crate::workflow::{Dependency, PARAMETERS_KEY, Workflow, key, variable};

/// Returns the folder to read the config from. That is the mounted one while it has the Pod's own revision, and
/// afterwards the saved copy.
pub fn config(name: &str, mounted: &Path, state_folder: &Path) -> PathBuf {
    let saved = state_folder.join(key("kept", name));
    if let Some(workflow) = workflow_of_own_revision(name, mounted) {
        if workflow.daemon.is_some()
            && let Err(error) = copy(&workflow, mounted, &saved)
        {
            log(format_args!("cannot keep its config for a restart in {}: {error}", saved.display()));
        }
    } else if workflow_of_own_revision(name, &saved).is_some() {
        log("the mounted config is of another revision, so it starts with the one that it had");
        return saved;
    }
    mounted.to_owned()
}

fn workflow_of_own_revision(name: &str, folder: &Path) -> Option<Workflow> {
    let revision = std::env::var(variable::REVISION).ok()?;
    files::read_json::<Workflow>(folder, &key("workflow", name)).ok().filter(|found| found.revision == revision)
}

fn copy(workflow: &Workflow, mounted: &Path, saved: &Path) -> io::Result<()> {
    let _ = fs::remove_dir_all(saved);
    fs::create_dir(saved)?;
    // Secrets are only linked and not copied, since this folder is on the node's disk.
    for secret in &workflow.secrets {
        symlink(std::path::absolute(mounted.join(&secret.key))?, saved.join(&secret.key))?;
    }
    let templates = workflow.templates.iter().map(|name| key("template", name));
    let macros = workflow.macros.iter().map(|name| key("macro", name));
    // The workflow is copied last, so that its revision shows that the copy is complete and all of one version.
    for name in templates.chain(macros).chain([PARAMETERS_KEY.to_owned(), key("workflow", &workflow.name)]) {
        fs::write(saved.join(&name), fs::read(mounted.join(&name))?)?;
    }
    Ok(())
}

/// Returns the file that records a met dependency. Only a `single` command stays met; a service has to be ready at each
/// start.
fn met_marker(dependency: &Dependency, state_folder: &Path) -> Option<PathBuf> {
    let Dependency { namespace, service, job, .. } = dependency;
    job.as_ref().map(|job| state_folder.join(key("met", &format!("{namespace}.{service}.{job}"))))
}

pub fn was_met(dependency: &Dependency, state_folder: &Path) -> bool {
    met_marker(dependency, state_folder).is_some_and(|marker| marker.exists())
}

pub fn record_met(dependency: &Dependency, state_folder: &Path) {
    // A failure to write is ignored, since without the marker a restart only checks the dependency again.
    if let Some(marker) = met_marker(dependency, state_folder) {
        let _ = fs::write(marker, "");
    }
}
