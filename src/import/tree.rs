//! The files of Keptn's project level, or of one stage. What is carried is taken out, so the rest can be listed.

use std::collections::BTreeMap;

use serde_json::Value;

use towpath_config::SourceFile;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::Node;
use towpath_git::{Entry, Files, is_within};

#[derive(Clone)]
pub struct Tree {
    pub branch: String,
    /// The way to it from the branch's root, ending in `/` unless empty.
    pub prefix: String,
    pub files: Files,
}

/// A YAML file that holds something. Its path is a place, as `Tree::place` gives it.
#[derive(Clone)]
pub struct Document {
    pub file: SourceFile,
    pub root: Node,
    pub value: Value,
}

/// Two documents are equal if their values are, whatever their formatting and comments.
impl PartialEq for Document {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Document {
    pub fn of(file: SourceFile) -> Result<Option<Self>> {
        let root = file.text()?.lenient_document(&mut Vec::new())?;
        Ok(root.map(|root| Self { value: root.to_json(), root, file }))
    }
}

impl Tree {
    /// `BRANCH:PATH`, as `git show` takes it.
    pub fn place(&self, path: &str) -> String {
        format!("{}:{}{path}", self.branch, self.prefix)
    }

    pub fn has_yaml(&self, stem: &str) -> bool {
        ["yaml", "yml"].iter().any(|ending| self.files.contains_key(&format!("{stem}.{ending}")))
    }

    pub fn take_file(&mut self, path: &str) -> Result<Option<SourceFile>> {
        let problem = match self.files.remove(path) {
            None => return Ok(None),
            Some(Entry::File(blob)) => return Ok(Some(SourceFile { path: self.place(path), blob })),
            Some(Entry::Unreadable(problem)) => Problem::clone(&problem),
            Some(_) => Problem::new("it is a link").hint("put the file itself here"),
        };
        Err(problem.in_file(&self.place(path)))
    }

    /// `STEM.yaml`, or else `STEM.yml`.
    pub fn take_yaml(&mut self, stem: &str) -> Result<Option<Document>> {
        let file = match self.take_file(&format!("{stem}.yaml"))? {
            None => self.take_file(&format!("{stem}.yml"))?,
            found => found,
        };
        file.map_or(Ok(None), Document::of)
    }

    pub fn take_folder(&mut self, folder: &str) -> Self {
        let start = format!("{folder}/");
        let taken = self.files.extract_if(.., |path, _| path.starts_with(&start));
        let files = taken.map(|(path, entry)| (path[start.len()..].to_owned(), entry)).collect();
        Self { branch: self.branch.clone(), prefix: format!("{}{start}", self.prefix), files }
    }
}

/// Points a problem with a file of `.keptn` at where that came from. `sources` has files and folders.
pub fn point_to_source(mut problem: Problem, sources: &BTreeMap<String, String>) -> Problem {
    if let Some(location) = &mut problem.location {
        let found = sources.iter().rev().find(|(path, _)| is_within(&location.file, path));
        if let Some((path, source)) = found {
            location.file = format!("{source}{}", &location.file[path.len()..]);
        }
    }
    problem
}
