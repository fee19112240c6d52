//! Checks the Terraform modules that a version uses from outside the service's folder.
//!
//! A version includes those modules as its tag has them, but publishing commits only the service's own files. An edit
//! to such a module must therefore be on the branch first.

use std::collections::BTreeSet;

use super::content::Content;
use towpath_config::{Module, Project, Source, View};
use towpath_core::problem::Result;
use towpath_git::{Edits, Snapshot, below, is_within};

/// Returns the folders of the modules that the service uses at the project's head, other than those in `content`.
pub(super) fn shared_folders(project: &Project, service: &str, content: &Content) -> BTreeSet<String> {
    let mut placements = project.stages.iter().filter_map(|stage| project.at_head(stage, service));
    let Some(inputs) = placements.find_map(|placement| placement.inputs.ok()) else { return BTreeSet::new() };
    let Source::Terraform(terraform) = &inputs.source else { return BTreeSet::new() };
    let mut folders = terraform.module.folders();
    folders.retain(|folder| !is_published(folder, content));
    folders
}

/// Returns the files in `folders` that differ between what the publisher sees and `commit` of `branch`.
pub(super) fn changed_files(
    folders: &BTreeSet<String>,
    content: &Content,
    publisher: &Snapshot,
    branch: &Snapshot,
    commit: &str,
) -> Result<Vec<String>> {
    let mut changed = BTreeSet::new();
    for folder in folders {
        let committed = below(folder, branch.leaves(Some(commit), folder)?);
        let seen = below(folder, publisher.files_to_commit(folder)?);
        let differences = Edits::between(&committed, &seen);
        if differences.is_empty() {
            continue;
        }
        // What a local run of Terraform or an editor has left in the folder is no part of the module.
        let mut module_files = files_of_module(&View::new(publisher, None), folder);
        module_files.extend(files_of_module(&View::new(branch, Some(commit)), folder));
        for (path, _) in differences.iter() {
            if module_files.contains(path) && !is_published(path, content) {
                changed.insert(path.to_owned());
            }
        }
    }
    Ok(changed.into_iter().collect())
}

fn files_of_module(view: &View, folder: &str) -> BTreeSet<String> {
    let files = Module::gather(view, folder).map(|module| module.files).unwrap_or_default();
    files.into_iter().map(|file| file.path).collect()
}

fn is_published(path: &str, content: &Content) -> bool {
    content.folders.iter().any(|folder| is_within(path, folder))
}
