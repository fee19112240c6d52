//! Parameters: what each service says, what a stage's definitions share, and which of them are secret.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::misread::Misread;
use super::unread_head::UnreadHead;
use super::{Component, Definition};
use crate::values::{encrypted_among, layered_with, merge};
use crate::{SourceFile, View, encrypted, references, to_label};
use towpath_core::object::{Object, each_string};
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::{nearest, suggest};
use towpath_start::address::{Addresses, Ingress};
use towpath_start::workflow::{insert, key};

pub type Path = Vec<String>;

const GENERATED: &str = "${generated}";
const SECTIONS: [&str; 2] = ["configs", "secret_configs"];

/// What one service's defaults and layers say.
#[derive(Default, PartialEq)]
pub struct OwnParameters {
    all: Value,
    /// Of `all`, those that its defaults define.
    owned: Value,
    /// Those of `owned`, and the ones that its own folders set.
    stated: Value,
    /// From the layers that every service of the stage reads.
    common: Value,
    pub(super) marked_secret: BTreeSet<Path>,
    misread: Vec<Misread>,
    pub files: Vec<String>,
    encrypted: Vec<SourceFile>,
}

impl OwnParameters {
    pub fn read(view: &View, defaults: Option<SourceFile>, layers: &[String; 5]) -> Result<Self, Vec<Problem>> {
        let mut own = Self { common: json!({}), ..Self::default() };
        own.encrypted.extend(defaults.clone().filter(encrypted::holds_ciphertext));
        let sections = defaults.map(|file| read_defaults(&file, &mut own.misread)).transpose()?.unwrap_or_default();
        let defaults = own.with_secrets(sections.get("configs").cloned(), sections.get("secret_configs").cloned());
        let (mut shape, mut overrides) = (defaults.clone(), json!({}));
        let [base, _, _, stage, _] = layers;
        for layer in layers {
            let (mut values, files) = layered_with(view, std::slice::from_ref(layer), |file, documents| {
                own.misread.extend(Misread::all_in(file, documents, &["secret_configs"]));
            })?;
            let secrets = values.remove("/secret_configs");
            let values = own.with_secrets(Some(values), secrets);
            merge(if layer == base || layer == stage { &mut own.common } else { &mut shape }, values.clone());
            merge(&mut overrides, values);
            own.files.extend(files);
        }
        own.encrypted.extend(encrypted_among(view, &own.files));
        own.all = defaults.clone();
        override_with(&mut own.all, &overrides);
        (own.owned, own.stated) = (restricted(&own.all, &defaults), restricted(&own.all, &shape));
        Ok(own)
    }

    fn with_secrets(&mut self, plain: Option<Value>, secrets: Option<Value>) -> Value {
        let [mut plain, secrets] = [plain, secrets].map(|part| part.filter(Value::is_object).unwrap_or(json!({})));
        self.marked_secret.extend(leaves(&secrets).into_iter().map(|(path, _)| path));
        merge(&mut plain, secrets);
        plain
    }

    /// As the strongest layer, for a preview.
    pub fn override_with(&mut self, values: &Value) {
        [&mut self.all, &mut self.stated].into_iter().for_each(|part| override_with(part, values));
        self.owned = restricted(&self.all, &self.owned);
    }

    /// The parameters that its defaults define.
    pub(super) fn defined(&self) -> BTreeSet<Path> {
        leaves(&self.owned).into_iter().map(|(path, _)| path).collect()
    }

    /// A parameter that Towpath itself reads, and that no other service has a say in.
    pub fn setting(&self, name: &str) -> Option<String> {
        text(&self.all[name])
    }

    /// A bare number counts only from the service's own folders: elsewhere it is likely meant for charts.
    pub fn replicas(&self, definition: &str) -> Option<&Value> {
        let bare = self.stated.get("replicas").filter(|replicas| !replicas.is_object());
        self.all["replicas"].get(definition).or(bare).filter(|replicas| !replicas.is_null())
    }
}

fn read_defaults(source: &SourceFile, misread: &mut Vec<Misread>) -> Result<Value> {
    let file = source.text()?;
    let Some(root) = file.lenient_document(&mut Vec::new())? else { return Ok(Value::Null) };
    let is_other = |name: &str| matches!(name, "versions" | "sources" | "url" | "sops");
    let misfit = |node| {
        Problem::new("expected a map")
            .at(file.locate(node))
            .hint("write the parameters as `key: value` under `configs:`")
    };
    root.is_map().then_some(()).ok_or_else(|| misfit(&root))?;
    for (key, value) in root.entries() {
        let name = key.as_typed().unwrap_or("");
        if !SECTIONS.contains(&name) && !is_other(name) {
            let hint = nearest(name, SECTIONS)
                .map_or("parameters go under `configs:`".to_owned(), |near| format!("did you mean `{near}`?"));
            return Err(Problem::new(format!("unknown key `{name}`")).at(file.locate(key)).hint(hint));
        } else if !is_other(name) && !value.is_map() && !value.to_json().is_null() {
            return Err(misfit(value));
        }
    }
    misread.extend(Misread::all_in(&file, std::slice::from_ref(&root), &SECTIONS));
    let mut sections = root.to_json();
    encrypted::strip_metadata(&mut sections);
    Ok(sections)
}

/// As Helm does: a `null` removes.
fn override_with(values: &mut Value, stronger: &Value) {
    let Value::Object(stronger) = stronger else { return *values = stronger.clone() };
    if !values.is_object() {
        *values = json!({});
    }
    for (key, value) in stronger {
        match (value, values.as_object_mut()) {
            (Value::Null, Some(values)) => _ = values.remove(key),
            _ => override_with(&mut values[key], value),
        }
    }
}

/// The part of `values` that `shape` has keys for.
fn restricted(values: &Value, shape: &Value) -> Value {
    match (values, shape) {
        (Value::Object(values), Value::Object(shape)) => {
            let part = |value: &Value, shape: &Value| match shape.as_object().is_some_and(Map::is_empty) {
                true => value.clone(),
                false => restricted(value, shape),
            };
            shape.iter().filter_map(|(key, shape)| Some((key.clone(), part(values.get(key)?, shape)))).collect()
        }
        _ => values.clone(),
    }
}

/// All that is not a map with keys.
fn leaves(values: &Value) -> Vec<(Path, &Value)> {
    let of_entry = |(key, value): (&String, _)| match leaves(value) {
        inner if inner.is_empty() => vec![(vec![key.clone()], value)],
        inner => inner.into_iter().map(|(path, leaf)| ([vec![key.clone()], path].concat(), leaf)).collect(),
    };
    values.entries("").flat_map(of_entry).collect()
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// What the definitions of a stage have from each other.
#[derive(Clone, Default)]
pub struct Shared {
    values: Value,
    marked_secret: BTreeSet<Path>,
    unread_heads: Vec<UnreadHead>,
    misread: Vec<Misread>,
    /// For each generated secret, the service that keeps it, and that one's namespace.
    keepers: BTreeMap<Path, (String, String)>,
    namespaces: BTreeMap<String, String>,
    encrypted: Vec<SourceFile>,
    pub exports: BTreeMap<String, SourceFile>,
}

impl Shared {
    /// The service whose defaults define a parameter has the last word on it.
    pub fn among(
        components: &[&Component],
        also_secret: &BTreeSet<Path>,
        unread_heads: &[UnreadHead],
        known: &BTreeMap<String, Definition>,
    ) -> Self {
        let mut shared = Self {
            values: json!({}),
            marked_secret: also_secret.clone(),
            unread_heads: unread_heads.to_vec(),
            ..Self::default()
        };
        components.first().iter().for_each(|any| override_with(&mut shared.values, &any.parameters.common));
        let stated = components.iter().map(|component| (component, &component.parameters.stated));
        for (component, values) in stated.chain(components.iter().map(|one| (one, &one.parameters.owned))) {
            merge(&mut shared.values, values.clone());
            for (path, _) in leaves(values).into_iter().filter(|(_, value)| *value == GENERATED) {
                shared.keepers.insert(path, (component.service.clone(), component.namespace.clone()));
            }
        }
        for component in components {
            shared.marked_secret.extend(component.parameters.marked_secret.iter().cloned());
            shared.encrypted.extend(component.parameters.encrypted.iter().cloned());
            shared.misread.extend(component.parameters.misread.iter().cloned());
            shared.exports.extend(component.exports.clone());
        }
        shared.locate(components, known);
        shared
    }

    /// Tells `address()` where each name is. Only those of a service with no `known` definition are guessed.
    pub fn locate(&mut self, components: &[&Component], known: &BTreeMap<String, Definition>) {
        let read: BTreeSet<&String> = known.values().map(|definition| &definition.service).collect();
        self.namespaces.clear();
        for component in components {
            let guessed = component.likely_names().filter(|_| !read.contains(&component.service));
            let names = guessed.chain([component.service.as_str()]);
            self.namespaces.extend(names.map(|name| (name.to_owned(), component.namespace.clone())));
        }
        self.namespaces.extend(known.iter().map(|(name, definition)| (name.clone(), definition.namespace.clone())));
    }
}

#[derive(Clone, Serialize)]
pub struct Secret {
    pub path: Path,
    pub value: Value,
    /// If it is generated, the service that keeps it, as a label.
    pub keeper: Option<String>,
}

impl Secret {
    pub fn is_filled_later(&self) -> bool {
        is_filled_later(&self.value)
    }
}

/// A switch or an empty value gives nothing away, and a definition has to be able to test it.
fn says_something(value: &Value) -> bool {
    text(value).is_some() || !value.items("").is_empty()
}

/// An output of a dependency, or a value that SOPS has encrypted.
fn is_filled_later(value: &Value) -> bool {
    let mut found = false;
    each_string(value, &mut |text| found |= references(text).next().is_some() || encrypted::is_ciphertext(text));
    found
}

/// The parameters as one service sees them.
pub struct Parameters<'a> {
    pub own: &'a Component,
    pub shared: &'a Shared,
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

    /// Its own, and those of other services from which these secrets come.
    pub fn encrypted_files(&self, secrets: &Value) -> Vec<SourceFile> {
        let is_read = |file: &&SourceFile| {
            let (text, mut is_read) = (towpath_core::yaml::normalise(&file.blob.bytes).unwrap_or_default(), false);
            each_string(secrets, &mut |secret| is_read |= encrypted::is_ciphertext(secret) && text.contains(secret));
            is_read
        };
        let own = &self.own.parameters.encrypted;
        own.iter()
            .chain(self.shared.encrypted.iter().filter(|file| !own.contains(file)).filter(is_read))
            .cloned()
            .collect()
    }

    /// What these paths lead to: the plain values, and the secrets by their keys.
    pub fn select(&self, paths: &BTreeSet<Path>) -> Result<(Map<String, Value>, BTreeMap<String, Secret>)> {
        let mut selected = json!({});
        let mut roots = BTreeMap::new();
        for (name, keys) in paths.iter().filter_map(|path| path.split_first()) {
            let root = roots.entry(name).or_insert_with(|| self.get(name));
            root.iter().for_each(|root| merge(&mut selected[name], along(root, keys)));
        }
        let (mut values, mut secrets) = (Map::new(), BTreeMap::new());
        for (path, value) in leaves(&selected) {
            if self.is_marked(&path)
                && let Some(misread) = self.shared.misread.iter().find(|one| one.path == path && one.value == *value)
            {
                return Err(misread.problem());
            }
            if self.is_secret(&path, value) {
                let keeper = (value == GENERATED).then(|| self.keeper_of(&path)).transpose()?;
                secrets.insert(key("secret", &path.join(".")), Secret { path, value: value.clone(), keeper });
            } else {
                if says_something(value) {
                    self.shared.unread_heads.iter().try_for_each(|head| head.refuse_doubtful(&path))?;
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
        (self.is_marked(path) && says_something(value)) || value == GENERATED || is_filled_later(value)
    }

    fn keeper_of(&self, path: &Path) -> Result<String> {
        let name = path.join(".");
        match self.shared.keepers.get(path) {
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

    /// Two services that each define the same one do not share it: a newcomer must not change what another has.
    fn own_generated(&self) -> impl Iterator<Item = Path> {
        leaves(&self.own.parameters.owned).into_iter().filter(|(_, value)| *value == GENERATED).map(|(path, _)| path)
    }

    pub fn generated(&self) -> BTreeSet<String> {
        let kept = self.shared.keepers.iter().filter(|(_, (service, _))| *service == self.own.service);
        let paths = kept.map(|(path, _)| path.clone()).chain(self.own_generated());
        paths.map(|path| key("secret", &path.join("."))).collect()
    }

    pub fn aliases(&self) -> BTreeMap<String, String> {
        let services = self.get("services").unwrap_or_default();
        services.entries("").filter_map(|(alias, to)| Some((alias.clone(), text(&to["service_def"])?))).collect()
    }

    /// `None` where they are turned off.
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

    /// A hint for a dotted name that leads nowhere.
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

/// Only what is on the way. A key that is missing leaves its map, so that a template can test for it.
fn along(value: &Value, keys: &[String]) -> Value {
    match (value, keys.split_first()) {
        (Value::Object(map), Some((key, rest))) => {
            map.get(key).map(|inner| (key.clone(), along(inner, rest))).into_iter().collect()
        }
        _ => value.clone(),
    }
}
