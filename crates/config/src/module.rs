//! Gathers a Terraform module, with the modules that it refers to by relative paths.

mod code_variables;
mod file_paths;
mod hcl;
mod variables_files;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::SourceFile;
use super::view::{View, join, parent};
use towpath_core::object::Object;
use towpath_core::problem::{Location, Problem, Result};

const MAX_FOLDERS: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Module {
    /// This is the root module's folder. Like the files' paths, it starts at the repository's root.
    pub path: String,
    pub files: Vec<SourceFile>,
}

pub(super) fn is_code(name: &str) -> bool {
    [".tf", ".tofu", ".tf.json", ".tofu.json"].iter().any(|ending| name.ends_with(ending))
}

/// Returns whether the name is one that Terraform, Git or an editor leaves in a module's folder.
fn is_left_by_tool(name: &str) -> bool {
    matches!(name, ".terraform" | ".git" | ".DS_Store")
        || name.contains(".tfstate")
        || name.starts_with("._")
        || name.starts_with(".#")
}

impl Module {
    pub fn gather(view: &View, path: &str) -> Result<Self> {
        let mut files = BTreeMap::new();
        let mut seen = BTreeSet::new();
        let mut bytes = 0;
        let mut pending = vec![(path.to_owned(), Location::file(path))];
        while let Some((folder, named_at)) = pending.pop() {
            if !seen.insert(folder.clone()) {
                continue;
            }
            let found = view.files(&folder, &|name, _| !is_left_by_tool(name))?;
            let code: Vec<&SourceFile> =
                found.iter().filter(|file| parent(&file.path) == folder && is_code(&file.path)).collect();
            if code.is_empty() {
                return Err(no_code_in(view, &folder).at(named_at));
            }
            for file in code {
                for (line, source) in relative_sources(file) {
                    let place = Location { line: Some(line), ..Location::file(&file.path) };
                    let called = join(&folder, &source).map_err(|problem| problem.at(place.clone()))?;
                    pending.push((called, place));
                }
            }
            for file in found {
                let file = if is_code(&file.path) { file.normalised() } else { file };
                if !files.contains_key(&file.path) {
                    bytes += file.blob.bytes.len();
                }
                files.insert(file.path.clone(), file);
            }
            if seen.len() > MAX_FOLDERS || bytes > MAX_BYTES {
                let problem = Problem::new(format!(
                    "the module is over the limit of {MAX_FOLDERS} folders or {} MiB",
                    MAX_BYTES >> 20
                ));
                return Err(problem.in_file(path).hint("give it a folder of its own"));
            }
        }
        Ok(Self { path: path.to_owned(), files: files.into_values().collect() })
    }

    /// Returns the folders of the root module and of the modules that it uses.
    pub fn folders(&self) -> BTreeSet<String> {
        self.files.iter().filter(|file| is_code(&file.path)).map(|file| parent(&file.path).to_owned()).collect()
    }

    fn code(&self) -> impl Iterator<Item = &SourceFile> {
        self.files.iter().filter(|file| parent(&file.path) == self.path && is_code(&file.path))
    }

    /// Returns the `.tfvars` files that Terraform reads automatically, weakest first.
    pub fn variables_files(&self) -> impl Iterator<Item = &SourceFile> {
        let named = |is_wanted: fn(&str) -> bool| {
            self.files.iter().filter(move |file| {
                let name = file.path.rsplit('/').next().unwrap_or("");
                parent(&file.path) == self.path && is_wanted(name.strip_suffix(".json").unwrap_or(name))
            })
        };
        named(|name| name == "terraform.tfvars").chain(named(|name| name.ends_with(".auto.tfvars")))
    }

    /// Returns the names of the root module's outputs.
    pub fn outputs(&self) -> Vec<String> {
        let name = |line: &str| {
            Some(line.trim_start().strip_prefix("output ")?.split_once('{')?.0.trim().trim_matches('"').to_owned())
        };
        let names = |file| match as_json(file) {
            Some(json) => json.entries("/output").map(|(name, _)| name.clone()).collect(),
            None => without_comments(file).lines().filter_map(name).collect::<Vec<_>>(),
        };
        self.code().flat_map(names).collect()
    }

    /// Returns whether the root module configures where its state is stored.
    pub fn has_backend(&self) -> bool {
        self.code().any(|file| match as_json(file) {
            Some(json) => json_has_backend(&json),
            None => hcl_has_backend(&without_comments(file)),
        })
    }
}

/// Explains why a module's folder has no code. Adding files to the branch cannot repair a version that lacks them.
fn no_code_in(view: &View, folder: &str) -> Problem {
    let is_pinned = view.commit_for(folder).is_some();
    if is_pinned && matches!(view.folder(folder), Ok(None)) {
        return Problem::new(format!("this version does not have the folder {folder}"))
            .hint("push the folder, then publish and pin a new version");
    }
    let place = if folder.is_empty() { "the repository's root" } else { folder };
    Problem::new(format!("there is no .tf file in {place}")).hint("mend the module's path, or add one")
}

fn as_json(file: &SourceFile) -> Option<Value> {
    file.path.ends_with(".json").then(|| serde_json::from_slice(&file.blob.bytes).unwrap_or_default())
}

/// Lines keep their numbers.
fn json_has_backend(json: &Value) -> bool {
    ["backend", "cloud"].iter().any(|key| {
        json["terraform"].get(key).is_some() || json.items("/terraform").iter().any(|block| block.get(key).is_some())
    })
}

fn hcl_has_backend(text: &str) -> bool {
    const TOP_LEVEL_BLOCKS: [&str; 8] =
        ["terraform", "resource", "data", "module", "provider", "variable", "locals", "output"];
    let mut is_in_terraform_block = false;
    for line in text.lines() {
        let word = line.trim_start().split([' ', '\t', '{', '"']).next().unwrap_or("");
        if TOP_LEVEL_BLOCKS.contains(&word) && line.contains('{') && !line.contains('=') {
            is_in_terraform_block = word == "terraform";
        }
        if is_in_terraform_block && matches!(word, "backend" | "cloud") && !is_attribute(line) {
            return true;
        }
    }
    false
}

/// Tells `name = {` from the start of a block, `name {`.
fn is_attribute(line: &str) -> bool {
    line.split('{').next().is_some_and(|head| head.contains('='))
}

/// Returns the file's text with its comment lines emptied, so that the other lines keep their numbers.
fn without_comments(file: &SourceFile) -> String {
    let text = String::from_utf8_lossy(&file.clone().normalised().blob.bytes).into_owned();
    let mut kept = String::new();
    let mut is_in_comment = false;
    for line in text.lines() {
        let start = line.trim_start();
        if start.starts_with("/*") {
            is_in_comment = true;
        }
        if !is_in_comment && !start.starts_with('#') && !start.starts_with("//") {
            kept.push_str(line);
        }
        if line.contains("*/") {
            is_in_comment = false;
        }
        kept.push('\n');
    }
    kept
}

/// Returns the line and the path of each relative module that a file calls. The `source` of anything else, such as a
/// file to upload, does not count.
fn relative_sources(file: &SourceFile) -> Vec<(u32, String)> {
    let mut sources = Vec::new();
    if let Some(json) = as_json(file) {
        sources.extend(json.entries("/module").map(|(_, module)| (1, module.text("/source").to_owned())));
    }
    let mut is_in_module = false;
    for (number, line) in (1..).zip(without_comments(file).lines()) {
        let after_keyword = line.trim_start().strip_prefix("module");
        if after_keyword.is_some_and(|rest| rest.starts_with([' ', '"']) && !is_attribute(rest)) {
            is_in_module = true;
        }
        if !is_in_module {
            continue;
        }
        let value =
            line.split('{').find_map(|part| part.trim_start().strip_prefix("source")?.trim_start().strip_prefix('='));
        if let Some(source) = value.and_then(|value| value.trim_start().strip_prefix('"')?.split('"').next()) {
            sources.push((number, source.to_owned()));
            is_in_module = false;
        }
    }
    sources.retain(|(_, source)| source.starts_with("./") || source.starts_with("../"));
    sources
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;
    use crate::testing::snapshot_of;
    use towpath_git::Origin;

    const ROOT_MODULE: &str = "module \"m\" {\n  source = \"../modules/m\"\n}\n";

    #[test]
    fn a_version_that_lacks_a_relative_module_asks_for_a_new_version() {
        let folder = tempfile::tempdir().unwrap();
        let git = |arguments: &str| {
            let settings = "-c user.name=a -c user.email=a@example.com -c commit.gpgsign=false";
            let arguments = settings.split(' ').chain(arguments.split(' '));
            let output = Command::new("git").args(arguments).current_dir(folder.path()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            String::from_utf8(output.stdout).unwrap().trim().to_owned()
        };
        let write = |parent: &str, text: &str| {
            fs::create_dir_all(folder.path().join(parent)).unwrap();
            fs::write(folder.path().join(parent).join("main.tf"), text).unwrap();
        };
        git("init");
        write(".keptn", ROOT_MODULE);
        git("add .");
        git("commit -m first");
        let version = git("rev-parse HEAD");
        write("modules/m", "");

        let snapshot = Origin::new(folder.path().to_str().unwrap(), None, folder.path()).snapshot().unwrap();
        assert!(Module::gather(&View::new(&snapshot, None), ".keptn").is_ok());
        let mut at_version = View::new(&snapshot, Some(&version));
        at_version.take_from_commit("");
        let problem = Module::gather(&at_version, ".keptn").err().unwrap();
        assert_eq!(problem.message, "this version does not have the folder modules/m");
        assert_eq!(problem.hint.as_deref(), Some("push the folder, then publish and pin a new version"));
    }

    #[test]
    fn a_head_that_lacks_a_relative_module_asks_for_its_code() {
        let snapshot = snapshot_of(&[("root/main.tf", ROOT_MODULE)]);
        let problem = Module::gather(&View::new(&snapshot, None), "root").err().unwrap();
        assert_eq!(problem.message, "there is no .tf file in modules/m");
    }
}
