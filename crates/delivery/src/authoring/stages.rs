//! Changes the shipyard, and makes and removes the stages' folders to match, in one commit.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{rewire, values};
use towpath_config::{
    self as config, DELIVERY, Project, SourceFile, View, check_label, first_problem, service_folder, stage_folder,
};
use towpath_core::problem::{Problem, Result, Severity};
use towpath_core::wording::{list, nearest, suggest};
use towpath_core::yaml::Editor;
use towpath_git::{Author, CONFIG_FOLDER, Draft, Edits, Entry, Files, Origin, Snapshot, below};

const EMPTY_PIN_FILE: &str = "# Delivery writes the version that this stage runs here.\n";

pub enum Place {
    After(String),
    Beside(String),
}

pub enum StageChange {
    Add { name: String, place: Place, like: Option<String>, cluster: Option<String> },
    Remove(String),
    Shipyard(Vec<u8>),
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Updated {
    /// Absent if nothing changed, or in a folder that is no repository.
    pub commit: Option<String>,
    pub changed: bool,
    pub added: Vec<String>,
    pub removed: Vec<String>,
    /// All stages afterwards.
    pub stages: Vec<String>,
    /// Those where a new tag is deployed first.
    pub first_stages: Vec<String>,
    pub warnings: Vec<Problem>,
}

impl StageChange {
    /// Commits the change. If `origin` is a URL, this also pushes the commit.
    pub fn commit(&self, origin: &Origin, author: &Author) -> Result<Updated> {
        let written = origin.write(author, |base| self.draft(base))?;
        let commit = if written.has_changed { written.head } else { None };
        Ok(Updated { commit, changed: written.has_changed, ..written.verdict })
    }

    /// Returns the commit that the change would make on `base`, and a report of it.
    pub fn draft(&self, base: &Snapshot) -> Result<(Draft, Updated)> {
        // The file on disk may be the new shipyard already. A broken one may be replaced, but not edited.
        let committed = match self {
            Self::Shipyard(_) => base.as_committed().ok().and_then(|committed| config::load(committed).ok()),
            Self::Add { .. } | Self::Remove(_) => None,
        };
        let before = committed.map_or_else(|| config::load(base.clone()), Ok).map_err(first_problem);
        let file = View::new(base, None).yaml_file(CONFIG_FOLDER, "shipyard")?;
        let path = file.as_ref().map_or_else(|| format!("{CONFIG_FOLDER}/shipyard.yaml"), |file| file.path.clone());
        let mut edits = Edits::default();
        edits.put(&path, Entry::file(self.shipyard(before.as_ref(), &path, file)?));
        let after = config::load(base.edited(&edits)?).map_err(first_problem)?;

        let names = |project: &Project| project.stages.iter().map(|stage| stage.name.clone()).collect::<Vec<_>>();
        let stages = names(&after);
        let old = before.as_ref().map_or_else(|_| stages.clone(), names);
        let added: Vec<String> = stages.iter().filter(|name| !old.contains(name)).cloned().collect();
        let removed: Vec<String> = old.iter().filter(|name| !stages.contains(name)).cloned().collect();
        refuse_typos(before.as_ref().ok(), &after, &added, &removed)?;
        let mut warnings: Vec<Problem> = before.iter().flat_map(|before| deletion_warnings(before, &removed)).collect();
        for name in &added {
            edits.extend(self.new_folders(&after, name, &mut warnings)?);
        }
        for folder in removed.iter().flat_map(|name| folders_of(&after, name)) {
            edits.extend(removal(base, &folder)?);
        }
        let result = config::load(base.edited(&edits)?).map_err(first_problem)?;
        if let Some(problem) =
            result.stages.iter().filter(|stage| added.contains(&stage.name)).flat_map(|stage| &stage.problems).next()
        {
            return Err(problem.clone());
        }
        let is_about_shipyard = |warning: &&Problem| warning.location.as_ref().is_some_and(|place| place.file == path);
        warnings.extend(result.warnings.iter().filter(is_about_shipyard).cloned());
        if let Self::Add { name, place: Place::Beside(parallel_stage), .. } = self {
            warnings.extend(missing_approval(&result, name, parallel_stage));
        }
        let message = commit_message(&added, &removed);
        let first_stages = result.shipyard.first_stages(DELIVERY).into_iter().map(str::to_owned).collect();
        Ok((
            Draft { edits, message, ..Draft::default() },
            Updated { added, removed, stages, first_stages, warnings, ..Updated::default() },
        ))
    }

    fn shipyard(&self, project: Result<&Project, &Problem>, path: &str, file: Option<SourceFile>) -> Result<Vec<u8>> {
        let open = || {
            Ok::<_, Problem>((
                project.map_err(Problem::clone)?,
                Editor::new(path, file.as_ref().map_or(&[], |file| &file.blob.bytes))?,
            ))
        };
        match self {
            Self::Shipyard(text) => Ok(text.clone()),
            Self::Add { name, place: place @ (Place::After(neighbour) | Place::Beside(neighbour)), like, .. } => {
                let (project, mut editor) = open()?;
                check_label(name, "stage name")?;
                for stage in like.iter().chain([neighbour]) {
                    project.known_stage(stage)?;
                }
                if project.stage(name).is_some() {
                    return Err(
                        Problem::new(format!("the shipyard has a stage `{name}` already")).hint("choose another name")
                    );
                }
                rewire::add(&mut editor, name, place, like.as_deref()).map(|()| editor.bytes())
            }
            Self::Remove(name) => {
                let (project, mut editor) = open()?;
                project.known_stage(name)?;
                if project.stages.len() == 1 {
                    return Err(Problem::new(format!("{name} is the only stage")).hint("add another first"));
                }
                rewire::remove(&mut editor, name).map(|()| editor.bytes())
            }
        }
    }

    /// Returns the edits that create a new stage's folders. Files that they hold already stay.
    fn new_folders(&self, project: &Project, name: &str, warnings: &mut Vec<Problem>) -> Result<Edits> {
        let snapshot = &project.snapshot;
        let folder = stage_folder(name);
        let within = |from: &str, to: &str| snapshot.files_to_commit(from).map(|files| below(to, files));
        let mut files = Files::new();
        let (like, cluster) = match self {
            Self::Add { like, cluster, .. } => (like.as_ref(), cluster.as_ref()),
            Self::Remove(_) | Self::Shipyard(_) => (None, None),
        };
        if let Some(like) = like {
            for (from, to) in folders_of(project, like).zip(folders_of(project, name)) {
                files.extend(within(&from, &to)?);
            }
            adapt_copy(&mut files, project, like, name, cluster.is_some(), warnings)?;
        }
        files.extend(within(&folder, &folder)?);
        if let Some(secret) = cluster {
            let (path, mut editor) = values::open(&files, &folder, "stage")?;
            editor.set(&["cluster".into()], &json!({"kubeconfigSecret": secret}))?;
            files.insert(path, Entry::file(editor.bytes()));
        }
        for service in &project.services {
            files
                .entry(values::open(&files, &format!("{folder}/{service}"), "metadata")?.0)
                .or_insert_with(|| Entry::file(EMPTY_PIN_FILE));
        }
        Ok(Edits::adding(files))
    }
}

/// Returns the edits that delete a folder's files, both those on disk and those that only the head's commit still has.
fn removal(base: &Snapshot, folder: &str) -> Result<Edits> {
    let mut files = base.leaves(None, folder)?;
    if let Some(head) = &base.head {
        files.extend(base.leaves(Some(&head.id), folder)?);
    }
    Ok(Edits::between(&below(folder, files), &Files::new()))
}

fn commit_message(added: &[String], removed: &[String]) -> String {
    let added = added.iter().map(|name| format!("add stage {name}"));
    let changes: Vec<String> = added.chain(removed.iter().map(|name| format!("remove stage {name}"))).collect();
    let mut subject = if changes.is_empty() { "update the shipyard".to_owned() } else { changes.join(", ") };
    subject[..1].make_ascii_uppercase();
    subject + "\n"
}

fn missing_approval(project: &Project, name: &str, parallel_stage: &str) -> Option<Problem> {
    let approves =
        |stage: &str| project.shipyard.sequences().any(|(of, sequence)| of == stage && sequence.has_task("approval"));
    (approves(parallel_stage) && !approves(name)).then(|| {
        Problem::warning(format!("{name} has no approval, though {parallel_stage} beside it has"))
            .hint("add one to the shipyard if it needs one")
    })
}

fn deletion_warnings(before: &Project, removed: &[String]) -> Vec<Problem> {
    let of_stage = |stage: &String| {
        let ids = before.placements.keys().filter(|id| id.stage == *stage && !id.is_stage());
        let services: Vec<&str> =
            ids.map(|id| if id.is_claim() { "its claimed cluster itself" } else { &id.service }).collect();
        let warning = Problem::warning(format!("what runs in {stage} will be deleted: {}", list(&services, 8)))
            .hint("to keep it, have the stage in the shipyard when the next sync reads it");
        (!services.is_empty()).then_some(warning)
    };
    removed.iter().filter_map(of_stage).collect()
}

/// Returns the stage's own folder, and each service's folder of overrides for the stage.
fn folders_of<'a>(project: &'a Project, stage: &'a str) -> impl Iterator<Item = String> + 'a {
    std::iter::once(stage_folder(stage))
        .chain(project.services.iter().map(move |service| format!("{}/stages/{stage}", service_folder(service))))
}

/// Removes from a copied stage's files the settings that belong to the original stage alone.
fn adapt_copy(
    files: &mut Files,
    project: &Project,
    like: &str,
    name: &str,
    has_own_cluster: bool,
    warnings: &mut Vec<Problem>,
) -> Result<()> {
    let folder = stage_folder(name);
    // On one cluster, two stages in one namespace would fight over every object.
    let shared: &[&str] = if has_own_cluster { &[] } else { &["namespace"] };
    let history = ["previous", "candidate", "resolvedCandidate", "serving"];
    let pins = project.services.iter().map(|service| (format!("{folder}/{service}"), "metadata", &history[..]));
    for (folder, stem, keys) in pins.chain([(folder.clone(), "stage", &[][..])]) {
        let (path, mut editor) = values::open(files, &folder, stem)?;
        for key in keys.iter().chain(shared) {
            editor.remove(&[(*key).into()])?;
        }
        let remaining = editor.bytes();
        if files.remove(&path).is_some() && !remaining.is_empty() {
            files.insert(path, Entry::file(remaining));
        }
    }
    if let Some(secret) = project.stage(like).and_then(|stage| stage.cluster.secret())
        && !has_own_cluster
    {
        let problem = Problem::warning(format!("{name} has the `cluster` setting of {like}, which runs on {secret}"));
        warnings.push(problem.hint("name another with --cluster, or edit its stage.yaml"));
    }
    let services: BTreeSet<&str> =
        files.keys().filter_map(|path| path.strip_prefix(&service_folder(""))?.split('/').next()).collect();
    for service in services {
        let problem = Problem::warning(format!(
            "{service} has overrides for {like} inside its versions, which {name} gets only with the next version"
        ));
        warnings.push(problem.hint(format!("publish one with `towpath publish {service} VERSION`")));
    }
    Ok(())
}

/// Refuses a shipyard that looks misspelt. This must be checked here, because removing a stage's folder lifts the hold
/// that would catch a misspelt name.
fn refuse_typos(before: Option<&Project>, after: &Project, added: &[String], removed: &[String]) -> Result<()> {
    if let Some(before) = before.filter(|before| before.name != after.name) {
        return Err(Problem::new(format!(
            "this shipyard would rename the project from {} to {}",
            before.name, after.name
        ))
        .hint(format!("keep `metadata.name`, or set `name: {}` in project.yaml first", before.name)));
    }
    let was_triggered = |stage: &&str| {
        before.is_some_and(|before| {
            before.stage(stage).is_some() && !before.shipyard.first_stages(DELIVERY).contains(stage)
        })
    };
    // Each misspelling of a key gets the hint that the key itself would.
    let hint = Some(suggest("triggeredOn", ["triggeredOn"], "keys"));
    let unknown_key = after.warnings.iter().find(|warning| warning.hint == hint);
    if let Some(stage) = after.shipyard.first_stages(DELIVERY).into_iter().find(was_triggered)
        && let Some(key) = unknown_key
    {
        return Err(Problem {
            severity: Severity::Error,
            ..key.clone().about(format!("every new tag would go straight to {stage}"))
        });
    }
    let alike = |old: &String| {
        nearest(old, added.iter().map(String::as_str))
            .or(added.iter().map(String::as_str).find(|new| old.starts_with(new)))
    };
    match removed.iter().find_map(|old| Some((old, alike(old)?))) {
        Some((old, new)) => {
            Err(Problem::new(format!("this shipyard removes stage {old} and adds {new}, which looks like a typo"))
                .hint(format!("if it is meant, add {new} in one update and remove {old} in the next")))
        }
        None => Ok(()),
    }
}
