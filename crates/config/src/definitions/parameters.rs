//! Merges the parameters that the service definitions of a stage share, and tells which of them are secret.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::altered_values::AlteredValue;
use super::own_parameters::{leaves, override_with, text};
use super::unreadable_head::UnreadableHead;
use super::{Component, Definition};
use crate::values::merge;
use crate::{SourceFile, encrypted, references, to_label};
use towpath_core::object::{Object, each_string};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{nearest, suggest};
use towpath_start::address::{Addresses, Ingress};
use towpath_start::workflow::{insert, key};

pub type Path = Vec<String>;

const GENERATED: &str = "${generated}";

/// The parameters and macros that the services of a stage get from each other.
#[derive(Clone, Default)]
pub struct SharedParameters {
    values: Value,
    marked_secret: BTreeSet<Path>,
    unreadable_heads: Vec<UnreadableHead>,
    altered_values: Vec<AlteredValue>,
    /// This maps each generated secret to the service that stores it, and to that service's namespace.
    generators: BTreeMap<Path, (String, String)>,
    namespaces: BTreeMap<String, String>,
    encrypted: Vec<SourceFile>,
    pub exports: BTreeMap<String, SourceFile>,
}

impl SharedParameters {
    /// Merges the parameters of these services. The service whose defaults define a parameter decides its value.
    pub fn among(
        components: &[&Component],
        also_secret: &BTreeSet<Path>,
        unreadable_heads: &[UnreadableHead],
        known: &BTreeMap<String, Definition>,
    ) -> Self {
        let mut shared = Self {
            values: json!({}),
            marked_secret: also_secret.clone(),
            unreadable_heads: unreadable_heads.to_vec(),
            ..Self::default()
        };
        // Every service reads the same common layers, so any one of them gives those.
        if let Some(first) = components.first() {
            override_with(&mut shared.values, &first.parameters.common);
        }
        let stated = components.iter().map(|component| (component, &component.parameters.stated));
        for (component, values) in stated.chain(components.iter().map(|one| (one, &one.parameters.owned))) {
            merge(&mut shared.values, values.clone());
            for (path, _) in leaves(values).into_iter().filter(|(_, value)| *value == GENERATED) {
                shared.generators.insert(path, (component.service.clone(), component.namespace.clone()));
            }
        }
        for component in components {
            shared.marked_secret.extend(component.parameters.marked_secret.iter().cloned());
            shared.encrypted.extend(component.parameters.encrypted.iter().cloned());
            shared.altered_values.extend(component.parameters.altered_values.iter().cloned());
            shared.exports.extend(component.exports.clone());
        }
        shared.locate(components, known);
        shared
    }

    /// Records the namespace of each name, for `address()`. Names are guessed only for a service that has no `known`
    /// definition.
    pub fn locate(&mut self, components: &[&Component], known: &BTreeMap<String, Definition>) {
        let read: BTreeSet<&String> = known.values().map(|definition| &definition.service).collect();
        self.namespaces.clear();
        for component in components {
            if !read.contains(&component.service) {
                for name in component.likely_names() {
                    self.namespaces.insert(name.to_owned(), component.namespace.clone());
                }
            }
            self.namespaces.insert(component.service.clone(), component.namespace.clone());
        }
        self.namespaces.extend(known.iter().map(|(name, definition)| (name.clone(), definition.namespace.clone())));
    }
}

#[derive(Clone, Serialize)]
pub struct Secret {
    pub path: Path,
    pub value: Value,
    /// For a generated secret, this is the name of the service that stores it, as a DNS label.
    pub keeper: Option<String>,
}

impl Secret {
    pub fn is_filled_later(&self) -> bool {
        is_filled_later(&self.value)
    }
}

/// A boolean or an empty value gives nothing away, and a definition has to be able to test it.
fn is_worth_hiding(value: &Value) -> bool {
    text(value).is_some() || !value.items("").is_empty()
}

/// Returns whether the value holds an output of a dependency, or something that SOPS has encrypted.
fn is_filled_later(value: &Value) -> bool {
    let mut found = false;
    each_string(value, &mut |text| found |= references(text).next().is_some() || encrypted::is_ciphertext(text));
    found
}

/// The parameters as one service sees them.
pub struct Parameters<'a> {
    pub own: &'a Component,
    pub shared: &'a SharedParameters,
}

impl Parameters<'_> {
    pub fn get(&self, name: &str) -> Option<Value> {
        let layers = [&self.shared.values, &self.own.parameters.stated].map(|values| values.get(name).cloned());
        let merged = layers.into_iter().flatten().reduce(|mut weaker, stronger| {
            merge(&mut weaker, stronger);
            weaker
        });
        match name {
            "namespace" => Some(self.own.namespace.as_str().into()),
            "cluster_domain" => merged.or(Some("cluster.local".into())),
            _ => merged,
        }
    }

    /// Returns the service's own encrypted files, and those of other services from which these secrets come.
    pub fn encrypted_files(&self, secrets: &Value) -> Vec<SourceFile> {
        let is_read = |file: &&SourceFile| {
            let text = towpath_core::yaml::normalise(&file.blob.bytes).unwrap_or_default();
            let mut is_read = false;
            each_string(secrets, &mut |secret| is_read |= encrypted::is_ciphertext(secret) && text.contains(secret));
            is_read
        };
        let own = &self.own.parameters.encrypted;
        own.iter()
            .chain(self.shared.encrypted.iter().filter(|file| !own.contains(file)).filter(is_read))
            .cloned()
            .collect()
    }

    /// Returns what these paths lead to: the plain values, and the secrets by their keys.
    pub fn select(&self, paths: &BTreeSet<Path>) -> Result<(Map<String, Value>, BTreeMap<String, Secret>)> {
        let mut selected = json!({});
        let mut roots = BTreeMap::new();
        for (name, keys) in paths.iter().filter_map(|path| path.split_first()) {
            let root = roots.entry(name).or_insert_with(|| self.get(name));
            if let Some(root) = root {
                merge(&mut selected[name], only_path(root, keys));
            }
        }
        let mut values = Map::new();
        let mut secrets = BTreeMap::new();
        for (path, value) in leaves(&selected) {
            if self.is_marked(&path)
                && let Some(altered_values) =
                    self.shared.altered_values.iter().find(|one| one.path == path && one.value == *value)
            {
                return Err(altered_values.problem());
            }
            if self.is_secret(&path, value) {
                let keeper = if value == GENERATED { Some(self.generator_of(&path)?) } else { None };
                secrets.insert(key("secret", &path.join(".")), Secret { path, value: value.clone(), keeper });
            } else {
                if is_worth_hiding(value) {
                    for head in &self.shared.unreadable_heads {
                        head.refuse_if_possibly_secret(&path)?;
                    }
                }
                insert(&mut values, &path, value.clone());
            }
        }
        Ok((values, secrets))
    }

    fn is_marked(&self, path: &[String]) -> bool {
        (1..=path.len()).any(|length| self.shared.marked_secret.contains(&path[..length]))
    }

    fn is_secret(&self, path: &[String], value: &Value) -> bool {
        (self.is_marked(path) && is_worth_hiding(value)) || value == GENERATED || is_filled_later(value)
    }

    fn generator_of(&self, path: &Path) -> Result<String> {
        let name = path.join(".");
        match self.shared.generators.get(path) {
            _ if self.own_generated().any(|own| own == *path) => Ok(to_label(&self.own.service)),
            Some((service, namespace)) if *namespace == self.own.namespace => Ok(to_label(service)),
            Some((service, namespace)) => {
                Err(Problem::new(format!("`{name}` is generated for {service} in namespace {namespace}"))
                    .hint("a Pod can read it only there: move one of the services, or give it a value"))
            }
            None => Err(Problem::new(format!("`{name}` is to be generated, but no service keeps it"))
                .hint("put it under `secret_configs` in one service's files/defaults.yaml")),
        }
    }

    /// Lists the generated secrets that this service defines. Two services that define the same one do not share it,
    /// since a new service must not change what another already has.
    fn own_generated(&self) -> impl Iterator<Item = Path> {
        leaves(&self.own.parameters.owned).into_iter().filter(|(_, value)| *value == GENERATED).map(|(path, _)| path)
    }

    pub fn generated(&self) -> BTreeSet<String> {
        let kept = self.shared.generators.iter().filter(|(_, (service, _))| *service == self.own.service);
        let paths = kept.map(|(path, _)| path.clone()).chain(self.own_generated());
        paths.map(|path| key("secret", &path.join("."))).collect()
    }

    pub fn aliases(&self) -> BTreeMap<String, String> {
        let services = self.get("services").unwrap_or_default();
        services.entries("").filter_map(|(alias, to)| Some((alias.clone(), text(&to["service_def"])?))).collect()
    }

    /// Returns the settings for Ingresses, or `None` if they are turned off.
    pub fn ingress(&self) -> Option<Ingress> {
        let ingress = self.get("ingress").unwrap_or_default();
        (ingress["enabled"] != false).then(|| Ingress {
            domain: text(&ingress["domain"]),
            port: text(&ingress["port"]),
            class: text(&ingress["class"]),
        })
    }

    pub fn text(&self, name: &str) -> Option<String> {
        text(&self.get(name)?)
    }

    pub fn addresses(&self) -> Addresses {
        let elsewhere = self.shared.namespaces.iter().filter(|(_, namespace)| **namespace != self.own.namespace);
        let has_tls = |(name, shared): &(&String, &Value)| {
            self.own.parameters.stated[name]["tls"].get("enabled").unwrap_or(&shared["tls"]["enabled"]) == true
        };
        Addresses {
            namespace: self.own.namespace.clone(),
            cluster_domain: self.text("cluster_domain").unwrap_or_default(),
            aliases: self.aliases(),
            namespaces: elsewhere.map(|(name, namespace)| (name.clone(), namespace.clone())).collect(),
            with_tls: self.shared.values.entries("").filter(has_tls).map(|(name, _)| name.clone()).collect(),
            external_address: self.text("k8s_external_ip"),
            ingress: self.ingress(),
        }
    }

    /// Returns a hint for a dotted name that leads to no parameter.
    pub fn suggest(&self, dotted: &str) -> String {
        let define = "define it under `configs` in files/defaults.yaml, or in a values.yaml";
        let mut values = &self.shared.values;
        for name in dotted.split('.') {
            let known = || values.entries("").map(|(key, _)| key.as_str());
            match values.get(name) {
                Some(inner) => values = inner,
                None if nearest(name, known()).is_some() => {
                    return format!("{} If not, {define}", suggest(name, known(), ""));
                }
                None => break,
            }
        }
        define.to_owned()
    }
}

/// Keeps only the part of `value` that `keys` lead through. If a key is missing, its map stays, so that a template can
/// test for the key.
fn only_path(value: &Value, keys: &[String]) -> Value {
    match (value, keys.split_first()) {
        (Value::Object(map), Some((key, rest))) => {
            map.get(key).map(|inner| (key.clone(), only_path(inner, rest))).into_iter().collect()
        }
        _ => value.clone(),
    }
}
