//! An object as the repository declares it, and reading such objects from YAML.

use serde_json::Value;

use super::{on_blocking_thread, validate};
use towpath_config::SourceFile;
use towpath_core::object::Object;
use towpath_core::problem::{Location, Problem, Result};
use towpath_core::yaml::{Content, Duplicates, File, Node};

const MAX_PROBLEMS: usize = 50;

/// A Kubernetes object as Git declares it, with the place that it came from.
#[derive(Clone)]
pub struct Declared {
    pub value: Value,
    pub origin: Provenance,
    /// Pointers to the values that a chart makes anew in each render.
    pub generated: Vec<String>,
    /// Pointers to the generated values that depend on the time, and on nothing random.
    pub from_clock: Vec<String>,
}

#[derive(Clone)]
pub enum Provenance {
    /// The object is written at this line of a manifest.
    Line(File, u32),
    /// A program made it from this file or folder.
    Path(String),
}

impl Declared {
    pub fn new(value: Value, origin: Provenance) -> Self {
        Self { value, origin, generated: Vec::new(), from_clock: Vec::new() }
    }

    pub fn random_values(&self) -> impl Iterator<Item = &String> {
        self.generated.iter().filter(|pointer| !self.from_clock.contains(pointer))
    }

    pub fn has_random_values(&self) -> bool {
        self.random_values().next().is_some()
    }

    /// Whether a generated value gets a new value whenever Git changes the service, as it does at a Helm upgrade.
    /// A time does. So does an annotation on a Pod template, which is there to restart the Pods.
    pub fn is_renewed_at_each_change(&self, pointer: &String) -> bool {
        self.from_clock.contains(pointer) || pointer.contains("/template/metadata/annotations/")
    }

    pub fn location(&self) -> Location {
        self.origin.location()
    }

    pub fn wave(&self) -> i64 {
        wave_of(&self.value)
    }

    /// Returns the JSON pointers that the object's `towpath.dev/ignore` annotation lists.
    pub fn ignored(&self) -> impl Iterator<Item = &str> {
        pointers(self.value.annotation("towpath.dev/ignore").unwrap_or(""))
    }
}

impl Provenance {
    pub fn location(&self) -> Location {
        match self {
            Self::Line(file, line) => file.line(*line),
            Self::Path(path) => Location::file(path),
        }
    }
}

pub const WAVES: [&str; 2] = ["towpath.dev/wave", "argocd.argoproj.io/sync-wave"];

pub fn wave_of(object: &Value) -> i64 {
    WAVES.iter().find_map(|key| object.annotation(key)?.trim().parse().ok()).unwrap_or(0)
}

/// Splits a list of JSON pointers that is separated by commas or white space, or is written as a JSON list.
pub fn pointers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",[]\"'".contains(c)).filter(|pointer| !pointer.is_empty())
}

pub async fn read_files(files: Vec<SourceFile>) -> Result<Vec<Declared>, Vec<Problem>> {
    on_blocking_thread(move || {
        let mut objects = Vec::new();
        let mut problems = Vec::new();
        for source in files {
            let read = source.text().map_err(Vec::from).and_then(|file| {
                let documents = file.documents(Duplicates::Refuse)?;
                from_documents(&documents, |node| Provenance::Line(file.clone(), node.line))
            });
            match read {
                Ok(found) => objects.extend(found),
                Err(found) => problems.extend(found),
            }
        }
        if problems.is_empty() { Ok(objects) } else { Err(problems) }
    })
    .await
}

/// Reads what a program printed. `origin` tells which file a line of that came from.
pub fn from_output(output: &[u8], origin: impl Fn(u32) -> String) -> Result<Vec<Declared>, Vec<Problem>> {
    let documents = File::new("", output).and_then(|file| file.documents(Duplicates::LastWins)).map_err(|problem| {
        let line = problem.location.as_ref().and_then(|location| location.line);
        problem.about("in what it renders").at(Location::file(origin(line.unwrap_or(1))))
    })?;
    from_documents(&documents, |node| Provenance::Path(origin(node.line)))
}

fn from_documents(documents: &[Node], origin: impl Fn(&Node) -> Provenance) -> Result<Vec<Declared>, Vec<Problem>> {
    let mut objects = Vec::new();
    let mut problems = Vec::new();
    // Each pending node comes with the `List` that holds it, if there is one.
    let mut pending: Vec<(&Node, Option<&Node>)> = documents.iter().rev().map(|node| (node, None)).collect();
    while let Some((node, list)) = pending.pop() {
        let kind = node.get("kind").and_then(Node::as_typed).unwrap_or("");
        let items = node.get("items").filter(|items| matches!(items.content, Content::List(_) | Content::Null));
        if kind == "List" || (kind.ends_with("List") && items.is_some()) {
            pending.extend(node.list("items").iter().rev().map(|item| (item, Some(node))));
            continue;
        }
        let mut value = node.to_json();
        if let Some(list) = list
            && node.is_map()
            && node.get("kind").is_none()
        {
            // The items of a typed list, as the API server prints them, leave these to the list.
            let field = |key| list.get(key).and_then(Node::as_typed).unwrap_or("");
            value.set("/apiVersion", field("apiVersion").into());
            value.set("/kind", field("kind").trim_end_matches("List").into());
        }
        match validate::accept(&mut value) {
            Ok(()) => objects.push(Declared::new(value, origin(node))),
            Err((path, problem)) if problems.len() < MAX_PROBLEMS => {
                problems.push(problem.at(origin(node.closest(&path)).location()))
            }
            Err(_) => {}
        }
    }
    if problems.is_empty() { Ok(objects) } else { Err(problems) }
}
