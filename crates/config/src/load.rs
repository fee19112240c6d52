//! Loads a project: reads the shipyard and the settings of the project and its stages, and makes a placement for each
//! service that a stage pins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::folders::{services_folder, stage_file, stage_folder, stages_folder};
use super::placement;
use super::settings_file::Settings;
use super::stage::{self, check_prometheus};
use super::view::{View, child};
use super::{Placement, Previews, Project, ProjectFile, Shipyard, Stage, dependencies, infrastructure, names};
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::wording::nearest;
use towpath_core::yaml::{File, Node};
use towpath_git::{CONFIG_FOLDER, Snapshot};

/// Loads a project. It fails only if nothing about the project can be trusted; smaller problems are kept with their
/// stage or placement.
pub fn load(snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
    without_errors(load_for_checking(snapshot)?)
}

pub(super) fn without_errors(project: Project) -> Result<Project, Vec<Problem>> {
    if project.warnings.iter().any(Problem::is_error) { Err(project.warnings) } else { Ok(project) }
}

/// Works as `load` does, but goes on past fatal problems where it can, to find the others too. The fatal ones are then
/// among the project's `warnings`.
pub fn load_for_checking(snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
    load_with(snapshot, placement::pinned)
}

/// Loads a project, with `place` making the placement of each service that has a folder in a stage.
pub(super) fn load_with(
    snapshot: Snapshot,
    mut place: impl FnMut(&Snapshot, &Stage, &str) -> Option<Placement>,
) -> Result<Project, Vec<Problem>> {
    let view = View::new(&snapshot, None);
    let mut warnings = Vec::new();
    let shipyard = read_shipyard(&view, &mut warnings);
    let settings = view.settings::<ProjectFile>(CONFIG_FOLDER, "project").unwrap_or_else(|problems| {
        warnings.extend(problems);
        Settings::absent(format!("{CONFIG_FOLDER}/project.yaml"))
    });
    let Some((shipyard, named_at)) = shipyard else { return Err(warnings) };
    let name = project_name(&shipyard, named_at, &settings).unwrap_or_else(|problem| {
        warnings.push(problem);
        "unnamed".to_owned()
    });
    warnings.extend(check_project_settings(&settings));
    warnings.extend(misspelt_stages_folder(&view)?);

    let services: BTreeSet<String> = view.subfolders(&services_folder())?.into_iter().collect();
    let mut stray_stages: BTreeSet<String> = view.subfolders(&stages_folder())?.into_iter().collect();
    let mut stages = Vec::new();
    let mut placements = BTreeMap::new();
    for declared in &shipyard.spec.stages {
        stray_stages.remove(&declared.name);
        let mut stage = stage::read(&snapshot, &name, &declared.name);
        stage.prometheus = stage.prometheus.or_else(|| settings.value.prometheus.clone());
        assign_cap_values_owner(&mut stage, &stages, &mut warnings);

        let mut in_stage = Vec::new();
        for service in service_folders_of(&view, &stage, &services) {
            match place(&snapshot, &stage, &service) {
                Some(placement) => in_stage.push(placement),
                None => warnings.extend(warn_of_empty_pin(&view, &stage, &service)),
            }
        }
        in_stage.push(placement::of_stage(&snapshot, &stage));
        if let Some(selector) = &stage.claim {
            in_stage.push(infrastructure::of_claim(&stage, selector.clone()));
        }
        placements.extend(in_stage.into_iter().map(|placement| (placement.id.clone(), placement)));
        stages.push(stage);
    }
    if let Some(pools) = infrastructure::of_pools(&view) {
        placements.insert(pools.id.clone(), pools);
    }
    dependencies::check(&mut placements, &stages, &services);
    super::targets::depend_on_stages(&mut placements);

    for stray in &stray_stages {
        warnings.push(stage::warn_of_unknown(stray, &stages).in_file(&stage_folder(stray)));
    }
    if services.is_empty() && placements.keys().all(|id| id.is_stage() && !id.stage.is_empty()) {
        let hint = format!("add one under {CONFIG_FOLDER}/services/, and give it a version in a stage");
        warnings.push(Problem::warning("the project has no services").in_file(CONFIG_FOLDER).hint(hint));
    }
    let previews = Previews::read(&settings, &stages, &services, &mut warnings);
    warnings.extend(check_notifications(&settings, &stages));
    warnings.extend(placements.values().flat_map(|placement| placement.warnings.iter().cloned()));
    let placements = placements.into_iter().map(|(id, placement)| (id, Arc::new(placement))).collect();
    Ok(Project {
        name,
        health_rules: settings.value.health.into(),
        executors: settings.value.executors,
        notifications: settings.value.notifications,
        preview_of: None,
        previews,
        shipyard,
        stages,
        stray_stages,
        services,
        placements,
        warnings,
        snapshot,
    })
}

fn check_project_settings(settings: &Settings<ProjectFile>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (index, rule) in settings.value.health.iter().enumerate() {
        if !rule.field.starts_with('/') {
            let problem = Problem::new("`field` is not a JSON pointer").hint("write it like /status/phase");
            problems.push(problem.at(settings.locate_item("health", index)));
        }
    }
    if let Some(problem) = check_prometheus(settings.value.prometheus.as_ref()) {
        problems.push(problem.at(settings.locate(&["prometheus"])));
    }
    problems
}

/// A cluster has one ConfigMap `cap-values`. It goes to the first stage on that cluster that sets `capValues`.
fn assign_cap_values_owner(stage: &mut Stage, earlier_stages: &[Stage], warnings: &mut Vec<Problem>) {
    if stage.cap_values.is_empty() {
        return;
    }
    let owner = earlier_stages.iter().find(|other| other.owns_cap_values_config_map && other.cluster == stage.cluster);
    let Some(owner) = owner else {
        stage.owns_cap_values_config_map = true;
        return;
    };
    if owner.cap_values != stage.cap_values {
        let problem = Problem::warning(format!("this cluster's ConfigMap cap-values is stage {}'s", owner.name));
        let hint = "have the scripts read this stage's own from CAP_DOMAIN and the like";
        warnings.push(problem.in_file(&stage_file(&stage.name)).hint(hint));
    }
}

/// Lists the folders of a stage that may hold a service's pin.
fn service_folders_of(view: &View, stage: &Stage, services: &BTreeSet<String>) -> Vec<String> {
    let mut folders = view.subfolders(&stage_folder(&stage.name)).unwrap_or_default();
    folders.retain(|folder| services.contains(folder) || !names::STAGE_FOLDERS.contains(&folder.as_str()));
    folders
}

/// Returns what the project was called at an earlier commit, if its name can be read there.
pub fn project_name_at(snapshot: &Snapshot, commit: &str) -> Option<String> {
    let mut view = View::new(snapshot, Some(commit));
    view.take_from_commit(CONFIG_FOLDER);
    let (shipyard, named_at) = read_shipyard(&view, &mut Vec::new())?;
    let settings = view.settings::<ProjectFile>(CONFIG_FOLDER, "project").ok()?;
    project_name(&shipyard, named_at, &settings).ok()
}

fn warn_of_empty_pin(view: &View, stage: &Stage, service: &str) -> Option<Problem> {
    let file = view.yaml_file(&child(&stage_folder(&stage.name), service), "metadata").ok()??;
    if !file.blob.bytes.is_empty() {
        return None;
    }
    let problem = Problem::warning("this file is empty, so the service is not in the stage");
    Some(problem.in_file(&file.path).hint("give it a `version`, or delete it"))
}

fn check_notifications(settings: &Settings<ProjectFile>, stages: &[Stage]) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (index, notification) in settings.value.notifications.iter().enumerate() {
        if !names::is_secret_name(&notification.secret) {
            // The line is not shown, since it may well hold the URL.
            let place = Location { source: None, ..settings.locate_item("notifications", index) };
            let problem = Problem::new("`secret` is not the name of a Secret").at(place);
            return vec![problem.hint("put the URL into a Secret in towpath-system, and name that here")];
        }
        for name in notification.stages.iter().flatten() {
            if !stages.iter().any(|stage| stage.name == *name) {
                problems.push(stage::warn_of_unknown(name, stages).at(settings.locate_item("notifications", index)));
            }
        }
    }
    problems
}

/// Without a `stages` folder every service is removed, so a misspelt name must not count as an absent folder.
fn misspelt_stages_folder(view: &View) -> Result<Option<Problem>> {
    let folders = view.subfolders(CONFIG_FOLDER)?;
    if folders.iter().any(|name| name == "stages") {
        return Ok(None);
    }
    let Some(name) = nearest("stages", folders.iter().map(String::as_str)) else { return Ok(None) };
    let problem = Problem::new("nothing reads this folder, and there is no `stages`").hint("rename it to stages");
    Ok(Some(problem.in_file(&format!("{CONFIG_FOLDER}/{name}"))))
}

/// Returns the shipyard, and the place where it names the project.
fn read_shipyard(view: &View, problems: &mut Vec<Problem>) -> Option<(Shipyard, Location)> {
    let (file, root) = match parse_shipyard_file(view, problems) {
        Ok(parsed) => parsed,
        Err(problem) => {
            problems.push(problem);
            return None;
        }
    };
    let shipyard = Shipyard::read(&file, &root, problems)?;
    Some((shipyard, file.locate(root.closest(&["metadata", "name"]))))
}

fn parse_shipyard_file(view: &View, problems: &mut Vec<Problem>) -> Result<(File, Node)> {
    if view.folder(CONFIG_FOLDER)?.is_none() {
        let hint = "go to, or name, the folder that holds it (for a URL, the root); `towpath init` starts a new one";
        return Err(Problem::new(format!("there is no {CONFIG_FOLDER} folder here")).hint(hint));
    }
    let shipyard_is = |state: &str| {
        Problem::new(format!("the shipyard is {state}"))
            .in_file(&format!("{CONFIG_FOLDER}/shipyard.yaml"))
            .hint("it lists the stages; `towpath init` in an empty folder writes an example")
    };
    let file = view.yaml_file(CONFIG_FOLDER, "shipyard")?.ok_or_else(|| shipyard_is("missing"))?.text()?;
    let root = file.lenient_document(problems)?.ok_or_else(|| shipyard_is("empty"))?;
    Ok((file, root))
}

fn project_name(shipyard: &Shipyard, named_at: Location, settings: &Settings<ProjectFile>) -> Result<String> {
    if let Some(name) = &settings.value.name {
        names::check_label(name, "project name").map_err(|problem| problem.at(settings.locate(&["name"])))?;
        return Ok(name.clone());
    }
    let name = names::project_from_shipyard(&shipyard.metadata.name);
    if name.is_empty() {
        let hint = "set `metadata.name` here, or `name` in project.yaml";
        return Err(Problem::new("the project has no name").at(named_at).hint(hint));
    }
    Ok(name)
}
