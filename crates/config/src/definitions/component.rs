//! Gathers one service's `service/` folder, at one version.

use std::collections::BTreeMap;

use super::own_parameters::OwnParameters;
use crate::folders::layers;
use crate::view::{child, parent};
use crate::{SourceFile, Version, View};
use towpath_core::object::ServiceId;
use towpath_core::problem::{Problem, Result};

/// The files and parameters of one service that is made of service definitions.
pub struct Component {
    pub service: String,
    pub namespace: String,
    /// An image that names no tag gets this one.
    pub tag: String,
    pub is_at_head: bool,
    pub origin: String,
    pub definitions: Vec<SourceFile>,
    /// The templates are keyed by their paths within `files/`.
    pub templates: BTreeMap<String, SourceFile>,
    /// The service offers these macro files to the other services of its stage.
    pub exports: BTreeMap<String, SourceFile>,
    /// These macro files come from the service's layers, and win over exported ones.
    pub macros: BTreeMap<String, SourceFile>,
    pub parameters: OwnParameters,
    pub files: Vec<SourceFile>,
}

impl Component {
    pub fn gather(
        view: &View,
        id: &ServiceId,
        version: &Version,
        namespace: &str,
        path: &str,
    ) -> Result<Self, Vec<Problem>> {
        let inner = child(path, "service");
        let origin = if view.folder(&inner)?.is_some() { inner } else { path.to_owned() };
        let folder = child(&origin, "files");
        let layers = layers(id);
        let templates = view.files_within(&folder)?.into_iter();
        let templates: BTreeMap<_, _> = templates.map(|file| (file.path.clone(), file.below(&folder))).collect();
        let mut export_folders = Vec::new();
        if origin.rsplit('/').next() == Some("service") {
            export_folders.push(child(parent(&origin), "exports"));
        }
        export_folders.push(child(&origin, "exports"));
        let exports = macro_files(view, export_folders.into_iter())?;
        let macros = macro_files(view, layers.iter().map(|layer| child(layer, "macros")))?;
        let definitions = yaml_files(view, &origin)?;
        let named = templates.values().chain(exports.values()).chain(macros.values());
        Ok(Self {
            service: id.service.clone(),
            namespace: namespace.to_owned(),
            tag: if version.name == Version::HEAD { "latest".to_owned() } else { version.name.replace('+', "_") },
            is_at_head: version.commit.is_none(),
            parameters: OwnParameters::read(view, view.yaml_file(&folder, "defaults")?, &layers)?,
            files: definitions.iter().chain(named).cloned().map(SourceFile::normalised).collect(),
            origin,
            definitions,
            templates,
            exports,
            macros,
        })
    }

    /// Guesses the names of the definitions from their files' names, for `address()` to use while they cannot be read.
    pub fn likely_names(&self) -> impl Iterator<Item = &str> {
        self.definitions.iter().map(|file| stem(&file.path))
    }
}

fn stem(path: &str) -> &str {
    path.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or(path)
}

fn yaml_files(view: &View, folder: &str) -> Result<Vec<SourceFile>> {
    let is_yaml = |name: &str| [".yaml", ".yml"].iter().any(|ending| name.to_lowercase().ends_with(ending));
    view.files(folder, &|name, is_file| is_file && !name.starts_with('.') && is_yaml(name))
}

/// Returns the macro files in these folders by the names that templates use. A file in a later folder wins.
fn macro_files(view: &View, folders: impl Iterator<Item = String>) -> Result<BTreeMap<String, SourceFile>> {
    let mut found = BTreeMap::new();
    for folder in folders {
        let files = view.files(&folder, &|name, is_file| is_file && !name.starts_with('.') && name.ends_with(".j2"))?;
        found.extend(files.into_iter().map(|file| (stem(&file.path).replace('-', "_"), file)));
    }
    Ok(found)
}

/// Returns whether the folder of a `source.path`, or its `service/`, has a service definition.
pub fn holds_definitions(view: &View, path: &str) -> Result<bool> {
    let files = [yaml_files(view, path)?, yaml_files(view, &child(path, "service"))?].concat();
    Ok(files.into_iter().map(SourceFile::normalised).any(|file| {
        let text = String::from_utf8_lossy(&file.blob.bytes);
        let has = |key: &str| text.lines().any(|line| line.starts_with(key));
        has("service:") && !has("apiVersion:") && (text.contains("daemon:") || has("dsl_version:"))
    }))
}
