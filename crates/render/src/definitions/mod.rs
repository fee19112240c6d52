//! Builds Kubernetes objects from service definitions, which describe containers, commands and config files.
//!
//! `roles.rs` works out what each container runs. The other files build one group of objects each from that.

mod access;
mod network;
mod pod;
mod roles;
mod workloads;

use std::collections::BTreeMap;

use roles::PreparedDefinition;
use serde::Serialize;
use serde_json::{Value, json};

use super::declared::Provenance;
use super::{Declared, Environment};
use towpath_config::definitions::{Definition, DefinitionService, Linked, VolumeType};
use towpath_core::digest::random_hex;
use towpath_core::object::{Object, encoded, escape_segment};
use towpath_core::problem::{Problem, Result};
use towpath_start::workflow::{File, PARAMETERS_KEY, Parameters, WANTED_PODS_KEY, key, state_name, wanted_key};

/// What the API server lets a ConfigMap or a Secret hold.
const MAX_DATA_BYTES: usize = 1 << 20;

/// A config file as its container will get it, but for its secrets.
#[derive(Clone, Serialize)]
pub struct ConfigFile {
    pub definition: String,
    /// The container or the `single` command.
    pub role: String,
    pub path: String,
    pub mode: String,
    pub user: Option<String>,
    pub content: String,
}

pub struct DefinitionRenderer<'a> {
    pub service: &'a DefinitionService,
    pub environment: &'a Environment,
    pub runner_image: &'a str,
    /// A candidate has no Jobs to wait for: they run at its release.
    pub is_candidate: bool,
}

impl DefinitionRenderer<'_> {
    pub fn objects(&self, files: &mut Vec<ConfigFile>) -> Result<Vec<Declared>> {
        let mut objects = Vec::new();
        for linked in &self.service.definitions {
            let source = linked.definition.source.clone();
            let origin = source
                .map_or(Provenance::Path(self.service.origin.clone()), |(file, line)| Provenance::Line(file, line));
            let made = self.of_definition(linked, files).map_err(|problem| problem.or_at(|| origin.location()))?;
            objects.extend(made.into_iter().map(|object| Declared::new(without_blanks(object), origin.clone())));
        }
        // Definitions may mount the same Secret, and each says what is in it.
        let mut secrets = Vec::new();
        objects.retain(|object| {
            let is_repeated = secrets.contains(&object.value);
            if object.value.group_kind().is_secret() {
                secrets.push(object.value.clone());
            }
            !is_repeated
        });
        objects.extend(self.generated_secrets()?);
        Ok(objects)
    }

    fn of_definition(&self, linked: &Linked, files: &mut Vec<ConfigFile>) -> Result<Vec<Value>> {
        let definition = &linked.definition;
        let prepared = PreparedDefinition::new(linked, self)?;
        let start_image = self.service.start_image.as_deref().unwrap_or(self.runner_image);
        let own_files = config_files(&prepared);
        let mut objects = config_maps(&prepared, &own_files);
        objects.extend(self.secrets(&prepared)?);
        for object in &objects {
            if object.entries("/data").map(|(key, value)| key.len() + value.text("").len()).sum::<usize>()
                > MAX_DATA_BYTES
            {
                let problem = Problem::new(format!("{} would be over the limit of 1 MiB", object.id()));
                return Err(problem.hint("put what is large into the image"));
            }
        }
        objects.extend(access::objects(&prepared));
        objects.extend(network::objects(definition));
        objects.extend(workloads::objects(&prepared, start_image));
        files.extend(own_files);
        Ok(objects)
    }

    fn secrets(&self, prepared: &PreparedDefinition) -> Result<Vec<Value>> {
        let mut secrets = Vec::new();
        if !prepared.secrets.is_empty() {
            let name = secrets_name(prepared.definition);
            secrets.push(object("v1", "Secret", &name, json!({"data": encoded(&prepared.secrets)})));
        }
        for mount in prepared.definition.secrets.values().filter(|mount| mount.data.is_some() || mount.r#type.is_some())
        {
            let data = self.environment.fill(&json!(mount.data))?.0;
            let data = encoded(data.entries("").map(|(key, value)| (key, value.to_text())));
            let body = json!({"type": mount.r#type.as_deref().unwrap_or("Opaque"), "data": data});
            secrets.push(object("v1", "Secret", &mount.secret.secret_name, body));
        }
        Ok(secrets)
    }

    /// Builds the Secret of generated passwords. Each render makes new values, and a plan keeps those that are live.
    fn generated_secrets(&self) -> Result<Option<Declared>> {
        let keys = &self.service.generated;
        if keys.is_empty() {
            return Ok(None);
        }
        let data = keys.iter().map(|key| Ok((key, random_hex(16)?))).collect::<Result<Vec<_>>>()?;
        let mut secret = object("v1", "Secret", &generated_name(&self.service.name), json!({"data": encoded(data)}));
        // Claims and folders on nodes outlast the service, and their data is of no use without its password.
        let containers = self.service.definitions.iter().flat_map(|linked| &linked.definition.containers);
        if containers.flat_map(|container| &container.volumes).any(|volume| volume.r#type != VolumeType::EmptyDir) {
            secret.set_metadata("annotations", "towpath.dev/prune", "never");
        }
        Ok(Some(Declared {
            generated: keys.iter().map(|key| format!("/data/{}", escape_segment(key))).collect(),
            ..Declared::new(secret, Provenance::Path(self.service.origin.clone()))
        }))
    }
}

fn config_files(prepared: &PreparedDefinition) -> Vec<ConfigFile> {
    let files = prepared.all().flat_map(|unit| unit.role.files.iter().map(move |file| (unit, file)));
    let file = |(unit, (file, content)): (&roles::ContainerSpec, &(File, String))| ConfigFile {
        definition: prepared.definition.name.clone(),
        role: unit.workflow.name.clone(),
        path: file.path.clone(),
        mode: file.perm.clone(),
        user: file.user.clone(),
        content: content.clone(),
    };
    files.map(file).collect()
}

/// The endings of the names of the ConfigMaps that Pods mount.
const MOUNTED: [&str; 3] = ["workflow", "templates", "parameters"];

fn config_maps(prepared: &PreparedDefinition, files: &[ConfigFile]) -> Vec<Value> {
    let [mut workflows, mut templates, mut shared, mut shown, mut state] = <[BTreeMap<String, String>; 5]>::default();
    let mut parameters = Parameters::default();
    let pretty = |value: Value| format!("{value:#}\n");
    for unit in prepared.all() {
        let workflow = &unit.workflow;
        let role = unit.role;
        workflows.insert(key("workflow", &workflow.name), pretty(json!(workflow)));
        templates.extend(role.library.templates.iter().map(|(name, text)| (key("template", name), text.to_string())));
        shared.extend(role.library.macros.iter().map(|(name, text)| (key("macro", name), text.to_string())));
        parameters.add(&role.parameters);
        if workflow.job.is_some() {
            state.insert(wanted_key(&workflow.name), workflow.revision.clone());
        }
        if workflow.dependencies.iter().any(|dependency| dependency.is_current) {
            state.insert(WANTED_PODS_KEY.to_owned(), prepared.pod_revision.clone());
        }
    }
    shared.insert(PARAMETERS_KEY.to_owned(), pretty(json!(parameters)));
    // No Pod reads these. They are what lets a plan, which has only the live objects, show how a file changes.
    for (index, file) in files.iter().enumerate() {
        if !files[..index].iter().any(|other| (&other.path, &other.content) == (&file.path, &file.content)) {
            let name = key(&file.role, &file.path.trim_start_matches('/').replace('/', "_"));
            shown.insert(name.chars().take(253).collect(), file.content.clone());
        }
    }
    let name = &prepared.definition.name;
    let mounted = MOUNTED.map(|ending| format!("{name}-{ending}")).into_iter().zip([workflows, templates, shared]);
    let others = [(format!("{name}-rendered"), shown), (state_name(name), state)];
    let all = mounted.chain(others.into_iter().filter(|(_, data)| !data.is_empty()));
    all.map(|(name, data)| object("v1", "ConfigMap", &name, json!({"data": data}))).collect()
}

fn secrets_name(definition: &Definition) -> String {
    format!("{}-secrets", definition.name)
}

fn generated_name(keeper: &str) -> String {
    format!("{keeper}-generated")
}

fn object(api_version: &str, kind: &str, name: &str, mut body: Value) -> Value {
    for (pointer, value) in [("/apiVersion", api_version), ("/kind", kind), ("/metadata/name", name)] {
        body.set(pointer, value.into());
    }
    body
}

/// Removes nulls and empty lists and maps, so that the builders can write every field. `emptyDir: {}` is kept.
fn without_blanks(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        Value::Object(map) => {
            let entries = map.into_iter().map(|(key, value)| (key, without_blanks(value)));
            let is_blank = |value: &Value| value.is_null() || *value == json!([]) || *value == json!({});
            entries.filter(|(key, value)| !is_blank(value) || (value.is_object() && key.ends_with("Dir"))).collect()
        }
        other => other,
    }
}
