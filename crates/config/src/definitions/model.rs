//! The one model that every form of a definition becomes. `check.rs` fills in the fields that are not read from the
//! file.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::Secret;
use towpath_core::problem::Location;
use towpath_core::yaml::File;
use towpath_start::address::Ingress;
use towpath_start::workflow::{CommandLine, Dependency};

type Texts = BTreeMap<String, String>;

#[derive(Deserialize)]
pub struct Document {
    pub dsl_version: Option<String>,
    pub service: Definition,
    #[serde(default)]
    pub files: BTreeMap<String, ConfigFile>,
    #[serde(default)]
    pub secrets: BTreeMap<String, SecretMount>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Definition {
    pub name: String,
    pub kind: Kind,
    #[serde(deserialize_with = "switch")]
    pub daemonset: bool,
    pub replicas: Option<u32>,
    #[serde(rename = "ports", skip_serializing)]
    pub written_ports: Vec<Value>,
    #[serde(deserialize_with = "switch")]
    pub headless: bool,
    #[serde(alias = "host-net", deserialize_with = "switch")]
    pub host_network: bool,
    #[serde(rename = "hostPID", deserialize_with = "switch")]
    pub host_pid: bool,
    pub strategy: Option<Strategy>,
    pub anti_affinity: Option<Affinity>,
    pub annotations: Annotations,
    #[serde(alias = "node-selector")]
    pub node_selector: Texts,
    pub tolerations: Vec<Value>,
    pub containers: Vec<Container>,

    #[serde(skip_deserializing, rename = "resolvedPorts")]
    pub ports: Vec<Port>,
    #[serde(skip_deserializing)]
    pub ingress: Option<Ingress>,
    #[serde(skip_deserializing)]
    pub files: BTreeMap<String, ConfigFile>,
    #[serde(skip_deserializing)]
    pub secrets: BTreeMap<String, SecretMount>,
    /// The definition has placeholders for these secret parameters, which are listed by their keys.
    #[serde(skip)]
    pub secret_parameters: BTreeMap<String, Secret>,
    #[serde(skip_deserializing)]
    pub namespace: String,
    /// This is the service in whose folder the definition is.
    #[serde(skip)]
    pub service: String,
    #[serde(skip)]
    pub source: Option<(File, u32)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum Kind {
    #[default]
    Deployment,
    DaemonSet,
    StatefulSet,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub enum Strategy {
    RollingUpdate,
    Recreate,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Affinity {
    Local,
    Global,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Annotations {
    pub pod: Texts,
    pub service: Texts,
}

#[derive(Clone, Serialize)]
pub struct Port {
    pub container: u16,
    pub node: Option<u16>,
    pub ingress: Option<String>,
    pub protocol: &'static str,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    #[serde(default)]
    pub image: String,
    pub image_pull_policy: Option<PullPolicy>,
    #[serde(default, deserialize_with = "switch")]
    pub privileged: bool,
    #[serde(default, deserialize_with = "amount")]
    pub cpu: Option<u32>,
    #[serde(default, deserialize_with = "amount")]
    pub ram: Option<u32>,
    #[serde(default)]
    pub probes: Probes,
    #[serde(default)]
    pub volumes: Vec<Volume>,
    #[serde(default)]
    pub env: Vec<Variable>,
    pub lifecycle: Option<Value>,
    #[serde(default)]
    pub pre: Vec<Command>,
    pub daemon: Command,
    #[serde(default)]
    pub post: Vec<Command>,
}

#[derive(Deserialize, Serialize)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Probes {
    pub readiness: Option<Probe>,
    pub liveness: Option<Probe>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    #[serde(default)]
    pub r#type: ProbeType,
    pub command: Option<CommandLine>,
    pub port: Option<u16>,
    pub path: Option<String>,
    pub scheme: Option<String>,
    pub initial_delay: Option<u32>,
    pub timeout: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum ProbeType {
    #[default]
    Exec,
    HttpGet,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub path: String,
    #[serde(default)]
    pub r#type: VolumeType,
    #[serde(rename = "mount-path")]
    pub mount_path: Option<String>,
    #[serde(default, deserialize_with = "switch")]
    pub read_only: bool,
    pub size: Option<String>,
    pub storage_class: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum VolumeType {
    #[default]
    Host,
    EmptyDir,
    Persistent,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: Option<String>,
    pub value_from: Option<Value>,
}

#[derive(Deserialize, Serialize)]
pub struct Command {
    #[serde(default)]
    pub name: String,
    pub command: CommandLine,
    #[serde(default)]
    pub r#type: CommandType,
    pub user: Option<String>,
    pub image: Option<String>,
    pub retries: Option<u32>,
    #[serde(default)]
    pub dependencies: Vec<String>,
    #[serde(default)]
    pub files: Vec<String>,
    #[serde(default)]
    pub secrets: Vec<String>,

    #[serde(skip_deserializing)]
    pub waits_for: Vec<Dependency>,
    #[serde(skip)]
    pub line: u32,
    #[serde(skip)]
    pub dependency_lines: Vec<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CommandType {
    #[default]
    #[serde(alias = "local")]
    Always,
    Single,
}

#[derive(Deserialize, Serialize)]
pub struct ConfigFile {
    pub path: String,
    pub content: String,
    pub perm: Option<String>,
    pub user: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct SecretMount {
    pub path: String,
    pub secret: SecretSource,
    pub r#type: Option<String>,
    pub data: Option<Texts>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SecretSource {
    pub secret_name: String,
    pub default_mode: Option<u32>,
    pub items: Option<Vec<Value>>,
}

/// The June 2016 form of definitions writes such values in quotes.
fn switch<'de, D: Deserializer<'de>>(reader: D) -> Result<bool, D::Error> {
    match &*String::deserialize(reader)?.to_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(D::Error::custom("expected true or false")),
    }
}

fn amount<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<u32>, D::Error> {
    let misfit = |_| D::Error::custom("expected a whole number with no unit: `cpu` is in millicores, and `ram` in MiB");
    String::deserialize(reader)?.parse().map(Some).map_err(misfit)
}

impl Definition {
    pub fn place(&self, line: u32) -> Location {
        self.source.as_ref().map_or_else(|| Location::file(&self.name), |(file, _)| file.line(line))
    }

    /// Lists the names of the containers and `single` commands, each with `true` if it is a command's name.
    pub fn members(&self) -> impl Iterator<Item = (&str, bool)> {
        self.containers.iter().flat_map(|container| {
            container.singles().map(|single| (single.name.as_str(), true)).chain([(container.name.as_str(), false)])
        })
    }
}

impl Container {
    pub fn commands(&self) -> impl Iterator<Item = &Command> {
        self.pre.iter().chain([&self.daemon]).chain(&self.post)
    }

    pub fn commands_mut(&mut self) -> impl Iterator<Item = &mut Command> {
        self.pre.iter_mut().chain([&mut self.daemon]).chain(&mut self.post)
    }

    pub fn singles(&self) -> impl Iterator<Item = &Command> {
        self.commands().filter(|command| command.is_single())
    }

    /// Lists the commands that run in the container itself, the daemon among them.
    pub fn own_commands(&self) -> impl Iterator<Item = &Command> {
        self.commands().filter(|command| !command.is_single())
    }
}

impl Command {
    pub fn is_single(&self) -> bool {
        self.r#type == CommandType::Single
    }
}
