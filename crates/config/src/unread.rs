//! Finds what looks like config but has no effect, which is nearly always a misspelt or misplaced name.

use std::collections::BTreeSet;

use super::folders::{SOURCE_FOLDERS, service_folder, stage_folder, staged_folder, yaml_stem};
use super::stage::warn_of_unknown;
use super::view::{View, is_document};
use super::{Placement, Project, names};
use towpath_core::object::ServiceId;
use towpath_core::problem::Problem;
use towpath_core::wording::{nearest, suggest};
use towpath_git::{CONFIG_FOLDER, is_within};

/// Delivery reads files and folders of these names, so a repository may have them.
const DELIVERY_NAMES: [&str; 7] =
    ["slo", "remediation", "prometheus", "macros", "workflows", "cluster-classes", "schemas"];

const KNOWN_NAMES: [&str; 11] = [
    "values.yaml",
    "kustomization.yaml",
    "metadata.yaml",
    "stage.yaml",
    "project.yaml",
    "slo.yaml",
    "manifests",
    "patches",
    "services",
    "stages",
    "base",
];

/// Warns of each file that nothing reads. `at_head` is every service as it would be in every stage, so that an override
/// for a service that is not pinned yet counts as read.
pub fn unread_files(project: &Project, at_head: &[Placement]) -> Vec<Problem> {
    let view = View::new(&project.snapshot, None);
    let mut read = BTreeSet::new();
    let mut skipped = Vec::new();
    let mut any_failed = false;
    for placement in project.placements.values().map(|placement| &**placement).chain(at_head) {
        let Ok(inputs) = &placement.inputs else {
            // What it would read is unknown, and its error says enough.
            let id = &placement.id;
            if id.is_stage() {
                skipped.push(format!("{}/manifests", stage_folder(&id.stage)));
            } else {
                skipped.extend([service_folder(&id.service), staged_folder(id)]);
            }
            any_failed = true;
            continue;
        };
        read.extend(inputs.files().map(|file| file.path.as_str()));
        read.extend(inputs.source.values().into_iter().flat_map(|(_, files)| files).map(String::as_str));
    }
    let mut problems = Vec::new();
    for service in &project.services {
        let Ok(settings) = view.service_settings(service) else { continue };
        skipped.extend(settings.value.source_folder().ok().flatten());
        for (index, stage) in settings.value.stages.iter().flatten().enumerate() {
            if project.stage(stage).is_none() {
                problems.push(warn_of_unknown(stage, &project.stages).at(settings.locate_item("stages", index)));
            }
        }
    }
    let skipped: BTreeSet<String> = skipped.into_iter().collect();
    let is_skipped =
        |path: &str| path.match_indices('/').any(|(end, _)| skipped.contains(&path[..end])) || skipped.contains("");
    let files = view.readable_files(CONFIG_FOLDER);
    // A file that a link leads to is read under the link's name.
    let linked =
        read.iter().filter(|path| is_within(path, CONFIG_FOLDER)).filter_map(|path| view.resolve(path).ok().flatten());
    let linked: BTreeSet<String> = linked.map(|(real, _)| real).collect();
    for file in &files {
        if read.contains(file.path.as_str()) || linked.contains(&file.path) || is_skipped(&file.path) {
            continue;
        }
        let names: Vec<&str> = file.path.split('/').skip(1).collect();
        if looks_like_config(&names)
            && let Some(hint) = why_unread(project, &names, any_failed)
        {
            problems.push(Problem::warning("nothing reads this file").in_file(&file.path).hint(hint));
        }
    }
    problems.extend(versionless_folders(project, &view));
    problems
}

fn looks_like_config(path: &[&str]) -> bool {
    let Some((name, folders)) = path.split_last() else { return false };
    let is_note_or_backup = [".md", ".txt", ".bak", ".orig", "~"].iter().any(|ending| name.ends_with(ending));
    let is_where_objects_go = folders.iter().any(|folder| matches!(*folder, "manifests" | "patches"));
    let is_near_a_known_name = KNOWN_NAMES.iter().any(|known| name.split('.').next() == known.strip_suffix(".yaml"));
    is_document(name.strip_suffix(".txt").unwrap_or(name))
        || (!is_note_or_backup && (is_where_objects_go || is_near_a_known_name))
}

fn stem(name: &str) -> &str {
    yaml_stem(name).unwrap_or(name)
}

/// Returns a hint for a file that no render reads, or `None` if something else uses the file.
fn why_unread(project: &Project, path: &[&str], any_failed: bool) -> Option<String> {
    let (settings, name, is_shared): (&[&str], &str, bool) = match path {
        ["services", _, "stages", stage, _, ..] if project.stage(stage).is_none() => {
            let Problem { message, hint, .. } = warn_of_unknown(stage, &project.stages);
            return Some(format!("{message}: {}", hint.unwrap_or_default()));
        }
        ["services", _, "stages", _, "targets", ..] | ["stages", _, _, "targets", ..] => return None,
        ["services", _, "stages", _, name, ..] => (&[], name, false),
        [.., "manifests" | "patches", name] if !is_document(name) => {
            return Some("end its name in .yaml".to_owned());
        }
        ["services", _, source, _, ..] if SOURCE_FOLDERS.contains(source) => return None,
        ["services", _, name, ..] => (&["metadata"], name, false),
        ["stages", stage, _, ..] if project.stray_stages.contains(*stage) => return None,
        ["stages", _, service, name, ..] if !names::STAGE_FOLDERS.contains(service) => {
            if !project.services.contains(*service) && stem(name) != "metadata" {
                let services = project.services.iter().map(String::as_str).chain(names::STAGE_FOLDERS);
                return Some(format!("there is no service `{service}`: {}", suggest(service, services, "choices")));
            }
            (&["metadata"], name, false)
        }
        ["stages", _, name, ..] => (&["stage"], name, true),
        ["base", name, ..] => (&[], name, true),
        [name, ..] => (&["shipyard", "project"], name, false),
        [] => return None,
    };
    match stem(name) {
        stem if settings.contains(&stem) || DELIVERY_NAMES.contains(&stem) => None,
        "values" | "patches" if is_shared && any_failed => None,
        _ if KNOWN_NAMES.contains(&format!("{name}.yaml").as_str()) => Some("end its name in .yaml".to_owned()),
        "values" => Some(
            "only a chart, a Terraform module, definitions or script targets take values, from base/ and the folders of services and stages"
                .to_owned(),
        ),
        "kustomization" => {
            Some("only a service with a kustomize/ source takes an overlay; patches/ works for any".to_owned())
        }
        _ => Some(match nearest(name, KNOWN_NAMES).filter(|known| *known != name) {
            Some(known) => format!("did you mean `{known}`?"),
            None => "objects go in a manifests/ folder, and changes to them in patches/".to_owned(),
        }),
    }
}

fn versionless_folders(project: &Project, view: &View) -> Vec<Problem> {
    let mut problems = Vec::new();
    for stage in &project.stages {
        let folder = stage_folder(&stage.name);
        for service in
            view.subfolders(&folder).unwrap_or_default().iter().filter(|name| project.services.contains(*name))
        {
            let folder = format!("{folder}/{service}");
            let is_placed = project.placements.contains_key(&ServiceId::new(&stage.name, service));
            if !is_placed && matches!(view.yaml_file(&folder, "metadata"), Ok(None)) {
                let problem = Problem::warning(format!(
                    "nothing reads this folder, since {service} is not in stage {}",
                    stage.name
                ));
                problems.push(problem.in_file(&folder).hint("add a metadata.yaml with `version:`"));
            }
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{SHIPYARD, snapshot_of};

    #[test]
    fn a_stage_whose_settings_are_broken_gets_no_warning_about_its_manifests() {
        let project = crate::load(snapshot_of(&[
            SHIPYARD,
            (".keptn/stages/dev/stage.yaml", "clsuter: {}"),
            (".keptn/stages/dev/manifests/policy.yaml", "kind: NetworkPolicy"),
            (".keptn/stages/dev/stray.yaml", "kind: NetworkPolicy"),
        ]))
        .unwrap();

        let unread = unread_files(&project, &[]);
        let files: Vec<String> = unread.into_iter().map(|problem| problem.location.unwrap().file).collect();
        assert_eq!(files, [".keptn/stages/dev/stray.yaml"]);
    }
}
