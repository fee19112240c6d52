//! The `init` command, which writes a starter `.keptn` folder from the templates beside this file.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::json;

use super::args::Global;
use super::{Exit, Outcome, output};
use towpath_config::{self as config, ProjectFile, ServiceFile, Shipyard, StageFile, StagedServiceFile};
use towpath_core::problem::Problem;
use towpath_git::CONFIG_FOLDER;

const TEMPLATES: [(&str, &str); 6] = [
    ("shipyard.yaml", include_str!("shipyard.yaml")),
    ("project.yaml", include_str!("project.yaml")),
    ("services/hello/metadata.yaml", include_str!("service.yaml")),
    ("services/hello/manifests/hello.yaml", include_str!("hello.yaml")),
    ("stages/dev/stage.yaml", include_str!("stage.yaml")),
    ("stages/dev/hello/metadata.yaml", include_str!("staged-service.yaml")),
];

/// Write a small .keptn folder that syncs as it is
#[derive(Args)]
#[command(after_help = "Example:\n  towpath init --project shop")]
pub struct Init {
    /// The folder to put .keptn in
    #[arg(value_name = "REPO", default_value = ".")]
    folder: PathBuf,
    /// The project's name [default: the folder's]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    project: Option<String>,
}

/// This limit on a project's name leaves room for a stage's name in a namespace.
const MAX_NAME_LENGTH: usize = 40;

fn parse_name(name: &str) -> Result<String, String> {
    let is_valid = !name.is_empty() && name.len() <= MAX_NAME_LENGTH && config::to_label(name) == name;
    if !is_valid {
        return Err(format!("use up to {MAX_NAME_LENGTH} lower-case letters, digits and inner hyphens"));
    }
    Ok(name.to_owned())
}

impl Init {
    pub fn run(self, global: &Global) -> Outcome {
        if self.folder.to_string_lossy().contains("://") {
            return Err(Problem::new("init writes to a folder, not to a URL")
                .hint("clone the repository, and run it there")
                .into());
        }
        let root = self.folder.join(CONFIG_FOLDER);
        if root.symlink_metadata().is_ok() {
            return Err(Problem::new(format!("{} exists already", root.display()))
                .hint("edit it, or name another folder")
                .into());
        }
        let failed = |error| {
            Problem::new(format!("cannot write {}: {error}", root.display()))
                .hint("name a folder that you may write to")
        };
        fs::create_dir_all(&self.folder).map_err(failed)?;
        let project = self.project.unwrap_or_else(|| name_after(&self.folder));
        let templates = TEMPLATES.map(|(path, text)| (path.to_owned(), text.replace("PROJECT", &project)));
        let files: Vec<(String, String)> = templates.into_iter().chain(schemas()).collect();
        for (path, text) in &files {
            let path = root.join(path);
            if let Some(parent) = path.parent() {
                fs::create_dir_all(parent).map_err(failed)?;
            }
            fs::write(&path, text).map_err(failed)?;
        }
        if global.is_json() {
            let paths: Vec<_> = files.iter().map(|(path, _)| root.join(path)).collect();
            output::json(&json!({"project": project, "files": paths}));
        } else {
            let place = if self.folder == Path::new(".") { "" } else { ", in that folder" };
            output::line(format!(
                "Wrote {}: project {project}, with the service hello in the stage dev.",
                root.display()
            ));
            output::line(format!(
                "Next{place}: `towpath plan` shows what it makes, and `towpath sync --wait` makes it."
            ));
        }
        Ok(Exit::Success)
    }
}

fn name_after(folder: &Path) -> String {
    let name = folder
        .canonicalize()
        .ok()
        .and_then(|path| Some(config::to_label(&path.file_name()?.to_string_lossy())))
        .unwrap_or_default();
    let name = config::to_label(&name[..name.len().min(MAX_NAME_LENGTH)]);
    if name.is_empty() { "my-project".to_owned() } else { name }
}

/// Returns the path and text of each JSON schema. They go into the repository, so that editors find them with no
/// network and at the version in use.
fn schemas() -> [(String, String); 7] {
    fn of<T: JsonSchema>(name: &str) -> (String, String) {
        let schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<T>();
        (format!("schemas/{name}.json"), format!("{:#}\n", schema.as_value()))
    }
    [
        of::<Shipyard>("shipyard"),
        of::<ProjectFile>("project"),
        of::<ServiceFile>("service"),
        of::<towpath_config::WorkflowFile>("workflow"),
        of::<towpath_server::ServerFile>("server"),
        of::<StageFile>("stage"),
        of::<StagedServiceFile>("staged-service"),
    ]
}
