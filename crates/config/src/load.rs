//! Reads the project's and the stages' files, and places each service.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::folders::{services_folder, stage_file, stage_folder, stages_folder};
use super::placement;
use super::stage::{self, check_prometheus};
use super::view::{Settings, View, child};
use super::{Placement, Previews, Project, ProjectFile, Shipyard, Stage, dependencies, infrastructure, names};
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::wording::nearest;
use towpath_git::{CONFIG_FOLDER, Snapshot};

/// Fails only where nothing about the project can be trusted. Smaller problems are kept with their placements.
pub fn load(snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
    without_errors(load_for_checking(snapshot)?)
}

pub(super) fn without_errors(project: Project) -> Result<Project, Vec<Problem>> {
    if project.warnings.iter().any(Problem::is_error) { Err(project.warnings) } else { Ok(project) }
}

/// Goes on past such problems where it can, to find the others too. They are then among the project's `warnings`.
pub fn load_for_checking(snapshot: Snapshot) -> Result<Project, Vec<Problem>> {
    load_with(snapshot, placement::pinned)
}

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
    let name = project_name(&shipyard, named_at, &settings).map_err(|problem| warnings.push(problem));
    let name = name.unwrap_or_else(|()| "unnamed".to_owned());
    for (index, _) in settings.value.health.iter().enumerate().filter(|(_, rule)| !rule.field.starts_with('/')) {
        let problem = Problem::new("`field` is not a JSON pointer").hint("write it like /status/phase");
        warnings.push(problem.at(settings.locate_item("health", index)));
    }
    warnings.extend(
        check_prometheus(settings.value.prometheus.as_ref())
            .map(|problem| problem.at(settings.locate(&["prometheus"]))),
    );
    warnings.extend(misspelt_stages_folder(&view)?);

    let services: BTreeSet<String> = view.subfolders(&services_folder())?.into_iter().collect();
    let mut stray_stages: BTreeSet<String> = view.subfolders(&stages_folder())?.into_iter().collect();
    let (mut stages, mut placements) = (Vec::<Stage>::new(), BTreeMap::new());
    for declared in &shipyard.spec.stages {
        stray_stages.remove(&declared.name);
        let mut stage = stage::read(&snapshot, &name, &declared.name);
        stage.prometheus = stage.prometheus.or_else(|| settings.value.prometheus.clone());
        let keeper = stages.iter().find(|other| other.keeps_cap_values && other.cluster == stage.cluster);
        stage.keeps_cap_values = keeper.is_none() && !stage.cap_values.is_empty();
        if let Some(keeper) =
            keeper.filter(|keeper| !stage.cap_values.is_empty() && keeper.cap_values != stage.cap_values)
        {
            let problem = Problem::warning(format!("this cluster's ConfigMap cap-values is stage {}'s", keeper.name));
            let hint = "have the scripts read this stage's own from CAP_DOMAIN and the like";
            warnings.push(problem.in_file(&stage_file(&stage.name)).hint(hint));
        }
        let mut folders = view.subfolders(&stage_folder(&stage.name)).unwrap_or_default();
        folders.retain(|folder| services.contains(folder) || !names::STAGE_FOLDERS.contains(&folder.as_str()));
        let mut pinned = Vec::new();
        for service in &folders {
            match place(&snapshot, &stage, service) {
                Some(placement) => pinned.push(placement),
                None => warnings.extend(empty_pin(&view, &stage, service)),
            }
        }
        let claim = stage.claim.clone().map(|selector| infrastructure::of_claim(&stage, selector));
        let all = pinned.into_iter().chain([placement::of_stage(&snapshot, &stage)]).chain(claim);
        placements.extend(all.map(|placement| (placement.id.clone(), placement)));
        stages.push(stage);
    }
    placements.extend(infrastructure::of_pools(&view).map(|pools| (pools.id.clone(), pools)));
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

/// What the project was called at an earlier commit, if it loaded then.
pub fn project_name_at(snapshot: &Snapshot, commit: &str) -> Option<String> {
    let mut view = View::new(snapshot, Some(commit));
    view.take_from_commit(CONFIG_FOLDER);
    let (shipyard, named_at) = read_shipyard(&view, &mut Vec::new())?;
    let settings = view.settings::<ProjectFile>(CONFIG_FOLDER, "project").ok()?;
    project_name(&shipyard, named_at, &settings).ok()
}

fn empty_pin(view: &View, stage: &Stage, service: &str) -> Option<Problem> {
    let file = view.yaml_file(&child(&stage_folder(&stage.name), service), "metadata").ok()??;
    let problem = Problem::warning("this file is empty, so the service is not in the stage");
    file.blob.bytes.is_empty().then(|| problem.in_file(&file.path).hint("give it a `version`, or delete it"))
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
        for name in notification.stages.iter().flatten().filter(|name| stages.iter().all(|stage| stage.name != **name))
        {
            problems.push(stage::warn_of_unknown(name, stages).at(settings.locate_item("notifications", index)));
        }
    }
    problems
}

/// With no `stages` folder every service is removed, so a near miss is not an absence.
fn misspelt_stages_folder(view: &View) -> Result<Option<Problem>> {
    let folders = view.subfolders(CONFIG_FOLDER)?;
    let near =
        nearest("stages", folders.iter().map(String::as_str)).filter(|_| !folders.iter().any(|name| name == "stages"));
    let problem = Problem::new("nothing reads this folder, and there is no `stages`").hint("rename it to stages");
    Ok(near.map(|name| problem.in_file(&format!("{CONFIG_FOLDER}/{name}"))))
}

fn read_shipyard(view: &View, problems: &mut Vec<Problem>) -> Option<(Shipyard, Location)> {
    let mut document = || {
        if view.folder(CONFIG_FOLDER)?.is_none() {
            return Err(Problem::new(format!("there is no {CONFIG_FOLDER} folder here")).hint(
                "go to, or name, the folder that holds it (for a URL, the root); `towpath init` starts a new one",
            ));
        }
        let missing = |what: &str| {
            Problem::new(format!("the shipyard is {what}"))
                .in_file(&format!("{CONFIG_FOLDER}/shipyard.yaml"))
                .hint("it lists the stages; `towpath init` in an empty folder writes an example")
        };
        let file = view.yaml_file(CONFIG_FOLDER, "shipyard")?.ok_or_else(|| missing("missing"))?.text()?;

        let root = file.lenient_document(problems)?;
        Ok((root.ok_or_else(|| missing("empty"))?, file))
    };
    let (root, file) = document().map_err(|problem| problems.push(problem)).ok()?;
    Some((Shipyard::read(&file, &root, problems)?, file.locate(root.closest(&["metadata", "name"]))))
}

fn project_name(shipyard: &Shipyard, named_at: Location, settings: &Settings<ProjectFile>) -> Result<String> {
    if let Some(name) = &settings.value.name {
        names::check_label(name, "project name").map_err(|problem| problem.at(settings.locate(&["name"])))?;
        return Ok(name.clone());
    }
    let unnamed = || {
        Problem::new("the project has no name").at(named_at).hint("set `metadata.name` here, or `name` in project.yaml")
    };
    Some(names::project_from_shipyard(&shipyard.metadata.name)).filter(|name| !name.is_empty()).ok_or_else(unnamed)
}
