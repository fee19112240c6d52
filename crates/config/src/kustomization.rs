//! Gathers the files that a kustomization refers to. Kustomize gets only those, so it cannot read anything else.

use std::collections::{BTreeMap, BTreeSet};

use super::SourceFile;
use super::view::{View, child, is_document, join};
use towpath_core::digest::Hasher;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::Node;
use towpath_git::Entry;

pub struct Kustomization {
    /// Kustomize builds this folder.
    pub root: String,
    pub files: Vec<SourceFile>,
    /// Kustomize may fetch these remote bases and files.
    pub remotes: Vec<String>,
}

pub fn file_in(view: &View, folder: &str) -> Result<Option<SourceFile>> {
    match view.yaml_file(folder, "kustomization")? {
        Some(file) => Ok(Some(file)),
        None => view.file(&child(folder, "Kustomization")),
    }
}

/// Builds on the strongest of `layers` that has a kustomization, which must lead to all the weaker ones.
pub fn gather(view: &View, source: &str, layers: &[String]) -> Result<Kustomization> {
    let mut overlays = Vec::new();
    for folder in std::iter::once(source).chain(layers.iter().map(String::as_str)) {
        match file_in(view, folder)? {
            Some(file) => overlays.push((folder, file.path)),
            None if folder == source => {
                return Err(Problem::new("there is no kustomization.yaml here").in_file(source).hint("add one"));
            }
            None => {}
        }
    }
    let (root, root_file) = overlays.pop().unwrap_or((source, String::new()));
    let mut collector = Collector {
        view,
        files: BTreeMap::new(),
        visited: BTreeSet::new(),
        pending: vec![root.to_owned()],
        remotes: Vec::new(),
        has_plugins: false,
    };
    while let Some(folder) = collector.pending.pop() {
        if collector.visited.insert(folder.clone()) {
            collector.visit(&folder)?;
        }
    }
    if let Some((skipped, _)) = overlays.iter().rev().find(|(folder, _)| !collector.visited.contains(*folder)) {
        return Err(Problem::new(format!("this kustomization skips the weaker one in {skipped}"))
            .in_file(&root_file)
            .hint(format!("list `{}` under `resources`", relative(root, skipped))));
    }
    if collector.has_plugins {
        // A plugin's settings can name a URL in too many ways, so any change beside them counts as a new one.
        let mut hasher = Hasher::default();
        for file in collector.files.values() {
            hasher.part(&file.path).part(file.blob.digest);
        }
        collector.remotes.push(format!("whatever the plugins of {root} read (as of {})", hasher.finish().short(32)));
    }
    Ok(Kustomization {
        root: root.to_owned(),
        files: collector.files.into_values().collect(),
        remotes: collector.remotes,
    })
}

struct Collector<'a> {
    view: &'a View<'a>,
    files: BTreeMap<String, SourceFile>,
    visited: BTreeSet<String>,
    pending: Vec<String>,
    remotes: Vec<String>,
    has_plugins: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ReferenceKind {
    /// A file of YAML or settings, or a folder with a kustomization.
    Text,
    /// A generator's file, whose bytes go into an object as they are, unless it is YAML or JSON.
    Data,
    /// The settings of a built-in plugin, which may name any file beside the kustomization.
    Plugin,
}

impl Collector<'_> {
    fn visit(&mut self, folder: &str) -> Result<()> {
        let missing =
            || Problem::new("a kustomization refers to this folder, which has none").hint("add one, or list its files");
        let source = file_in(self.view, folder)?.ok_or_else(|| missing().in_file(folder))?.into_one_document();
        let file = source.text()?;
        self.files.insert(source.path.clone(), source);
        let Some(root) = file.document()? else { return Ok(()) };
        if let Some(charts) = root.get("helmCharts").or(root.get("helmChartInflationGenerator")) {
            let problem = Problem::new("a kustomization cannot inflate Helm charts here").at(file.locate(charts));
            return Err(problem.hint("make the chart a service of its own, and change it with patches/"));
        }
        for (node, kind) in references(&root) {
            let reference = node.as_typed().unwrap_or("");
            self.follow(folder, reference, kind).map_err(|problem| problem.or_at(|| file.locate(node)))?;
        }
        Ok(())
    }

    fn follow(&mut self, folder: &str, reference: &str, kind: ReferenceKind) -> Result<()> {
        if kind == ReferenceKind::Plugin {
            self.has_plugins = true;
            for file in self.view.files(folder, &|name, _| !name.starts_with('.'))? {
                self.files.entry(file.path.clone()).or_insert(file);
            }
        }
        let is_inline = reference.contains('\n') || reference.trim_start().starts_with('{');
        let reference = if kind == ReferenceKind::Data {
            reference.split_once('=').map_or(reference, |(_, path)| path)
        } else {
            reference
        };
        // Kustomize takes more for a URL than `is_remote` does, even where a file has that name.
        let first_line = reference.lines().find(|line| !line.trim().is_empty()).unwrap_or("");
        if is_remote(reference.trim_start())
            || first_line.contains("://")
            || (!is_inline && reference.contains([':', '@']))
        {
            self.remotes.push(reference.to_owned());
        }
        // Kustomize reads what it cannot parse as a URL from disk, so nothing here may climb.
        if reference.split(['/', '?', '\n']).any(|name| name == "..") && (is_inline || is_remote(reference)) {
            join(folder, reference)?;
        }
        if (is_inline && !reference.starts_with('/')) || is_remote(reference) {
            return Ok(());
        }
        if reference.contains("://") {
            return Err(
                Problem::new("only https://, http:// and ssh:// bases can be fetched").hint("use a relative path")
            );
        }
        let path = join(folder, reference)?;
        match self.view.resolve(&path)? {
            Some((_, Entry::File(blob))) => {
                let file = SourceFile { path: path.clone(), blob };
                self.files.insert(
                    path,
                    if kind == ReferenceKind::Data && !is_document(reference) { file } else { file.normalised() },
                );
            }
            Some(_) if self.visited.len() + self.pending.len() < 10_000 => self.pending.push(path),
            Some(_) => {
                return Err(
                    Problem::new("it leads to more than 10000 kustomizations").hint("look for a link that loops")
                );
            }
            None => return Err(Problem::new(format!("{path} does not exist")).hint("mend the path, or add the file")),
        }
        Ok(())
    }
}

fn is_remote(reference: &str) -> bool {
    let reference = reference.strip_prefix("git::").unwrap_or(reference);
    ["https://", "http://", "ssh://", "git@", "github.com/"].iter().any(|start| reference.starts_with(start))
}

fn references(root: &Node) -> Vec<(&Node, ReferenceKind)> {
    let mut found = Vec::new();
    // Kustomize matches its keys without regard to case.
    for (key, value) in root.entries() {
        let inner = |name: &'static str| {
            let entries = value.items().iter().chain([value]).flat_map(Node::entries);
            entries
                .filter(move |(key, _)| key.as_typed().is_some_and(|key| key.eq_ignore_ascii_case(name)))
                .map(|(_, value)| value)
        };
        match key.as_typed().unwrap_or("").to_lowercase().as_str() {
            "resources" | "bases" | "components" | "crds" | "configurations" | "patchesstrategicmerge" => {
                found.extend(value.items().iter().map(|item| (item, ReferenceKind::Text)));
            }
            "generators" | "transformers" | "validators" => {
                found.extend(value.items().iter().map(|item| (item, ReferenceKind::Plugin)))
            }
            "patches" | "patchesjson6902" | "replacements" | "openapi" => {
                found.extend(inner("path").map(|path| (path, ReferenceKind::Text)));
            }
            "configmapgenerator" | "secretgenerator" => {
                found.extend(
                    inner("envs").flat_map(Node::items).chain(inner("env")).map(|file| (file, ReferenceKind::Text)),
                );
                found.extend(inner("files").flat_map(Node::items).map(|file| (file, ReferenceKind::Data)));
            }
            _ => {}
        }
    }
    found.retain(|(node, _)| node.as_typed().is_some());
    found
}

fn relative(from: &str, to: &str) -> String {
    let shared = from.split('/').zip(to.split('/')).take_while(|(a, b)| a == b).count();
    let up = from.split('/').skip(shared).map(|_| "..");
    up.chain(to.split('/').skip(shared)).collect::<Vec<_>>().join("/")
}
