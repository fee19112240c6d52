//! Finds the shipyard and each stage's files, in branches or in `.keptn-stages`.

use std::collections::{BTreeMap, BTreeSet};

use super::keptn::{Indicators, Keptn, Stage};
use super::leftovers::{self, Leftover};
use super::shipyard;
use super::tree::{Tree, point_to_source};
use towpath_config as config;
use towpath_core::problem::{Problem, Result};
use towpath_git::{Ancestry, CONFIG_FOLDER, Edits, Origin, Snapshot};

const STAGES_FOLDER: &str = ".keptn-stages";

pub fn project(origin: &Origin, base: &Snapshot, name: Option<String>) -> Result<Keptn, Vec<Problem>> {
    let head = base.head.as_ref().ok_or_else(|| {
        Problem::new(format!("{origin} is not a Git repository with a commit, so it cannot hold versions"))
            .hint("name a clone of the project's upstream repository, or its URL")
    })?;
    let branch = base.branch_name().map_or_else(|| format!("{:.10}", head.id), str::to_owned);
    let whole = Tree { branch: branch.clone(), prefix: String::new(), files: base.leaves(None, "")? };
    let mut root = whole.clone();
    let mut warnings = Vec::new();
    let shipyard = root.take_yaml("shipyard")?.ok_or_else(|| {
        Problem::new("the shipyard is missing or empty")
            .in_file(&root.place("shipyard.yaml"))
            .hint("check out the default branch of Keptn's repository, or name it with --rev")
    })?;
    let name = project_name(&mut root, name, &mut warnings)?;
    let shipyard = shipyard::upgrade(shipyard, &name, &mut warnings)?;
    let shipyard = shipyard::keep_triggers_as_alternatives(shipyard)?;
    let mut keptn = Keptn {
        name,
        branch,
        shipyard,
        stages: Vec::new(),
        indicator_files: Vec::new(),
        leftovers: Vec::new(),
        warnings,
    };

    let mut folders = root.take_folder(STAGES_FOLDER);
    let has_folders = !folders.files.is_empty();
    let indicators = keptn.take_indicators(&mut root, &Indicators::new())?;
    keptn.leftovers.extend(leftovers::of(&root));
    for (name, strategy) in strategies(base, &keptn)? {
        let (tree, commit) =
            if has_folders { (stage_folder(&mut folders, &name)?, None) } else { stage_branch(origin, base, &name)? };
        let stage = Stage { name, commit, strategy, indicators: indicators.clone(), services: BTreeMap::new() };
        keptn.add_stage(stage, tree, &whole)?;
    }
    let strays: BTreeSet<&str> = folders.files.keys().filter_map(|path| path.split_inclusive('/').next()).collect();
    keptn.leftovers.extend(strays.iter().map(|path| Leftover::new(&folders, path, leftovers::STRAY_STAGE)));
    Ok(keptn)
}

/// Returns the name from `--project`, or else from Keptn's metadata. The shipyard's name is free text, so it says
/// nothing about the namespaces.
fn project_name(root: &mut Tree, chosen: Option<String>, warnings: &mut Vec<Problem>) -> Result<String> {
    let place = root.place("metadata.yaml");
    let metadata = root.take_yaml("metadata")?;
    let named = |key: &str| Some(metadata.as_ref()?.root.get(key)?.as_typed()?.trim().to_owned());
    let own = ["projectName", "projectname"].into_iter().filter_map(named).find(|name| !name.is_empty());
    let hint = "pass the name that it has in Keptn with --project";
    let name = chosen.or(own.clone());
    let name = name.ok_or_else(|| Problem::new("nothing names the project").in_file(&place).hint(hint))?;
    config::check_label(&name, "project name").map_err(|problem| problem.in_file(&place))?;
    if let Some(own) = own
        && own != name
    {
        let message = format!("Keptn's project is {own}, so as {name} it gets new namespaces, and adopts nothing");
        warnings.push(Problem::warning(message).hint("leave --project out to take over what runs"));
    }
    Ok(name)
}

/// Each stage, with how it deploys.
fn strategies(base: &Snapshot, keptn: &Keptn) -> Result<Vec<(String, String)>, Vec<Problem>> {
    let edits = Edits::adding(keptn.project_files());
    let sources = BTreeMap::from([(format!("{CONFIG_FOLDER}/shipyard.yaml"), keptn.shipyard.path.clone())]);
    let project = config::load(base.edited(&edits)?).map_err(|problems| {
        problems
            .into_iter()
            .filter(Problem::is_error)
            .map(|problem| point_to_source(problem, &sources))
            .collect::<Vec<_>>()
    })?;
    let stages = project.shipyard.spec.stages.iter();
    Ok(stages.map(|stage| (stage.name.clone(), shipyard::strategy(&stage.sequences).to_owned())).collect())
}

fn stage_folder(folders: &mut Tree, stage: &str) -> Result<Tree> {
    let tree = folders.take_folder(stage);
    let missing = Problem::new(format!("the stage {stage} has no folder")).in_file(&folders.place(stage));
    if tree.files.is_empty() {
        Err(missing.hint("restore it, or take the stage out of the shipyard"))
    } else {
        Ok(tree)
    }
}

fn stage_branch(origin: &Origin, base: &Snapshot, stage: &str) -> Result<(Tree, Option<String>)> {
    if base.branch_name() == Some(stage) {
        return Err(Problem::new(format!(
            "{stage} is a stage's branch, and {CONFIG_FOLDER} belongs on the default one"
        ))
        .hint("check that out, or name it with --rev"));
    }
    let read = |name: String| origin.at(&name).snapshot();
    let tracking = if origin.folder().is_some() { read(format!("refs/remotes/origin/{stage}")).ok() } else { None };
    let id = |snapshot: &Snapshot| snapshot.head_id().unwrap_or("").to_owned();
    let snapshot = match (read(format!("refs/heads/{stage}")), tracking) {
        // Keptn pushes each deployment, so what runs is what the remote has.
        (Ok(own), Some(remote)) if own.descent(&id(&own), &id(&remote)) != Ancestry::Descends => {
            return Err(Problem::new(format!("the branch {stage} lacks commits that origin/{stage} has"))
                .hint(format!("bring it up to date with `git fetch origin {stage}:{stage}`, or import from the URL")));
        }
        (Ok(snapshot), _) | (Err(_), Some(snapshot)) => snapshot,
        (Err(problem), None) => {
            return Err(problem.about(format!("stage {stage}")).hint(
                "fetch the stage's branch (a shallow or single-branch clone lacks it), or take it out of the shipyard",
            ));
        }
    };
    let files = snapshot.leaves(None, "").map_err(|problem| problem.about(format!("branch {stage}")))?;
    Ok((Tree { branch: stage.to_owned(), prefix: String::new(), files }, Some(id(&snapshot))))
}
