//! The contract between Towpath and `towpath-start`: what to do in one container, and the folders, keys and labels
//! through which the two communicate.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::address::Addresses;

/// This folder holds the program, and the files that it writes for the startup probe and for a restart.
pub const PROGRAM_FOLDER: &str = "/.towpath/bin";
/// This folder holds the keys of the service's ConfigMaps and Secrets, as files.
pub const CONFIG_FOLDER: &str = "/.towpath/config";
pub const PARAMETERS_KEY: &str = "parameters.json";
/// This label is on the Pods of a definition's workload.
pub const SERVICE_LABEL: &str = "start.towpath.dev/service";
/// This annotation changes with anything that the commands of a Pod or a Job read.
pub const REVISION: &str = "start.towpath.dev/revision";
/// This label is on the Pods of a `single` command's Job.
pub const COMMAND_LABEL: &str = "start.towpath.dev/command";
/// This key of the state ConfigMap holds the revision that the workload's Pods should have.
pub const WANTED_PODS_KEY: &str = "wanted-pods";
pub const LOG_PREFIX: &str = "towpath-start: ";
pub const WAITING: &str = "waiting for ";

/// The environment variables that tell what only a Pod knows.
pub mod variable {
    pub const NODE_NAME: &str = "TOWPATH_NODE_NAME";
    pub const POD_NAME: &str = "TOWPATH_POD_NAME";
    pub const POD_ADDRESS: &str = "TOWPATH_POD_ADDRESS";
    pub const CPU_LIMIT: &str = "TOWPATH_CPU_LIMIT";
    pub const MEMORY_LIMIT: &str = "TOWPATH_MEMORY_LIMIT";
    pub const REVISION: &str = "TOWPATH_REVISION";
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Workflow {
    /// This is the name of the container, or of the `single` command.
    pub name: String,
    pub service: String,
    pub namespace: String,
    pub revision: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<File>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub macros: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<SecretParameter>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dependencies: Vec<Dependency>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pre: Vec<Command>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub daemon: Option<Command>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Command>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub post: Vec<Command>,
    /// The post commands wait until the daemon listens here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct File {
    pub template: String,
    pub path: String,
    /// This is the mode of the file, in octal.
    pub perm: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretParameter {
    pub path: Vec<String>,
    pub key: String,
    /// The secret is not text but a number or a list, and is stored as JSON.
    pub is_json: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub name: String,
    pub command: CommandLine,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dependencies: Vec<Dependency>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a command, as text or as a list of words")]
pub enum CommandLine {
    /// A script for the image's `/bin/sh`.
    Script(String),
    /// A program and its arguments, which need no shell.
    Words(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Dependency {
    pub namespace: String,
    pub service: String,
    /// If neither this nor `job` is set, the dependency is on all of the service's containers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_local: bool,
    /// Only Pods of the wanted revision count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_current: bool,
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.job, &self.container) {
            (Some(job), _) => write!(f, "command {}/{job}", self.service)?,
            (_, Some(container)) => write!(f, "container {}/{container}", self.service)?,
            _ => write!(f, "service {}", self.service)?,
        }
        if self.is_local { f.write_str(" on this node") } else { Ok(()) }
    }
}

/// What a definition's templates read, without the secrets.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Parameters {
    pub values: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Addresses>,
    /// For a Pod on the node's network, these are the private and the public interface.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interfaces: Option<[String; 2]>,
}

impl Parameters {
    /// Merges `other` into these parameters, since the roles of a definition share one copy.
    pub fn add(&mut self, other: &Self) {
        merge(&mut self.values, &other.values);
        self.addresses = self.addresses.take().or_else(|| other.addresses.clone());
        self.interfaces = self.interfaces.take().or_else(|| other.interfaces.clone());
    }
}

fn merge(values: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (name, value) in more {
        match (values.get_mut(name), value) {
            (Some(Value::Object(inner)), Value::Object(more)) => merge(inner, more),
            _ => {
                values.insert(name.clone(), value.clone());
            }
        }
    }
}

/// Returns the text that stands for a secret in a command until the container fills it in.
pub fn placeholder(key: &str) -> String {
    format!("(({key}))")
}

/// Returns the keys of the secrets that a text has placeholders for.
pub fn placeholders(text: &str) -> Vec<String> {
    let mut keys = Vec::new();
    let _ = with_secrets(text, |key| {
        keys.push(key.to_owned());
        Ok::<_, ()>(String::new())
    });
    keys
}

pub fn with_secrets<E>(mut text: &str, mut value_of: impl FnMut(&str) -> Result<String, E>) -> Result<String, E> {
    let mut filled = String::new();
    while let Some(start) = text.find("((secret.")
        && let Some((key, rest)) = text[start + 2..].split_once("))")
    {
        filled = filled + &text[..start] + &value_of(key)?;
        text = rest;
    }
    Ok(filled + text)
}

/// Returns the key in a ConfigMap or a Secret for a `workflow`, `template`, `macro` or `secret` of this name.
/// A byte that such a key cannot hold is written in hexadecimal after an underscore.
pub fn key(kind: &str, name: &str) -> String {
    let mut key = format!("{kind}.");
    for byte in name.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
            key.push(byte.into());
        } else {
            // Writing to a `String` cannot fail.
            let _ = write!(key, "_{byte:02x}");
        }
    }
    key
}

/// Names the ConfigMap that says which revision of each `single` command is wanted, and which has succeeded. That
/// ConfigMap outlasts the Jobs.
pub fn state_name(service: &str) -> String {
    format!("{service}-state")
}

pub fn wanted_key(job: &str) -> String {
    key("wanted", job)
}

pub fn done_key(job: &str) -> String {
    key("done", job)
}

/// Sets the value at `path`, and creates the maps that lead to it.
pub fn insert(values: &mut Map<String, Value>, path: &[String], value: Value) {
    match path {
        [] => {}
        [last] => {
            values.insert(last.clone(), value);
        }
        [first, rest @ ..] => {
            if let Value::Object(inner) = values.entry(first).or_insert_with(|| Map::new().into()) {
                insert(inner, rest, value);
            }
        }
    }
}
