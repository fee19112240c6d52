//! Reads a definition into the model, checks it, and fills in what it leaves out.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::model::{ConfigFile, Document, Port, Volume};
use super::templates::Templates;
use super::{Command, Container, Definition, Kind, Probe, ProbeType, Secret, VolumeType, clashes};
use crate::check_label;
use crate::names::{is_label, is_secret_name};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::wording::suggest;
use towpath_core::yaml::{File, Node, UnknownKeys};
use towpath_start::workflow::{CommandLine, placeholders, with_secrets};

const NEWEST_FORMAT: semver::Version = semver::Version::new(0, 9, 0);
/// A StatefulSet's Pods add to its name, and still have to fit a label.
const MAX_NAME_LENGTH: usize = 52;
const MAX_ROLES: usize = 100;
const MAX_DEPENDENCIES: usize = 100;
const MAX_PROBLEMS: usize = 50;

pub struct Checker<'a> {
    file: &'a File,
    templates: &'a Templates<'a>,
    secrets: &'a BTreeMap<String, Secret>,
    problems: Vec<Problem>,
}

impl<'a> Checker<'a> {
    pub fn new(file: &'a File, templates: &'a Templates<'a>, secrets: &'a BTreeMap<String, Secret>) -> Self {
        Self { file, templates, secrets, problems: Vec::new() }
    }

    fn report(&mut self, node: &Node, message: impl Into<String>, hint: impl Into<String>) {
        self.report_if_failed(node, Err(Problem::new(message).hint(hint)));
    }

    fn report_if_failed(&mut self, node: &Node, checked: Result<()>) {
        if let Err(problem) = checked
            && self.problems.len() < MAX_PROBLEMS
        {
            self.problems.push(problem.at(self.file.locate(node)));
        }
    }

    pub fn read(mut self, root: &Node) -> Result<Definition, Vec<Problem>> {
        self.check_secret_placement(root, false);
        let Some(document) = self.file.read::<Document>(root, UnknownKeys::Refuse, &mut self.problems) else {
            return Err(self.problems);
        };
        let is_known = |version: &str| semver::Version::parse(version).is_ok_and(|version| version <= NEWEST_FORMAT);
        if let Some(version) = document.dsl_version.filter(|version| !is_known(version)) {
            let message = format!("`{version}` is not a version of the format that Towpath reads");
            self.report(root.closest(&["dsl_version"]), message, format!("write {NEWEST_FORMAT}, or leave it out"));
        }
        let node = root.closest(&["service"]);
        let own = self.templates.own;
        let mut definition = Definition {
            files: document.files,
            secrets: document.secrets,
            secret_parameters: self.secrets.clone(),
            namespace: own.namespace.clone(),
            service: own.service.clone(),
            source: Some((self.file.clone(), node.line)),
            ..document.service
        };
        for (key, file) in &definition.files {
            let mut commands = definition.containers.iter().flat_map(Container::commands);
            self.check_config_file(
                file,
                commands.any(|command| command.files.contains(key)),
                root.closest(&["files", key]),
            );
        }
        self.check_secret_mounts(&mut definition, root);
        self.check_workload(&mut definition, node);
        self.check_ports(&mut definition, node);
        let mut containers = std::mem::take(&mut definition.containers);
        let mut names = BTreeSet::new();
        for (container, node) in containers.iter_mut().zip(node.list("containers")) {
            self.check_container(container, &definition, node, &mut names);
        }
        let files = clashes::files(&containers, &definition, root);
        for (node, problem) in clashes::volumes(&containers, node).into_iter().chain(files) {
            self.report_if_failed(node, Err(problem));
        }
        if containers.is_empty() || names.len() > MAX_ROLES {
            let hint = format!("give it from 1 to {MAX_ROLES}");
            self.report(node, format!("it has {} containers and `single` commands", names.len()), hint);
        }
        if self.problems.is_empty() { Ok(Definition { containers, ..definition }) } else { Err(self.problems) }
    }

    /// A secret's placeholder is allowed only in the fields where it gets filled in.
    fn check_secret_placement(&mut self, node: &Node, is_filled_in: bool) {
        if !is_filled_in {
            for key in placeholders(node.as_typed().unwrap_or("")) {
                let name = self.secrets.get(&key).map_or(key, |secret| secret.path.join("."));
                let hint = "use it in a command, in `env` or in one of the files";
                self.report(node, format!("`{name}` is secret, and here anyone could read it"), hint);
            }
        }
        for item in node.items() {
            self.check_secret_placement(item, is_filled_in);
        }
        for (key, value) in node.entries() {
            match key.as_typed() {
                Some("files") if value.is_map() => {
                    let fields = value.entries().iter().flat_map(|(_, file)| file.entries());
                    for (key, field) in fields {
                        self.check_secret_placement(field, key.as_typed() == Some("path"));
                    }
                }
                Some("lifecycle" | "tolerations" | "annotations" | "nodeSelector") => self.check_has_no_secrets(value),
                key => self
                    .check_secret_placement(value, is_filled_in || matches!(key, Some("command" | "value" | "data"))),
            }
        }
    }

    fn check_has_no_secrets(&mut self, node: &Node) {
        let text = towpath_core::yaml::Content::Text(node.to_json().to_string());
        self.check_secret_placement(&Node { line: node.line, column: node.column, content: text }, false);
    }

    fn check_config_file(&mut self, file: &ConfigFile, is_used: bool, node: &Node) {
        self.check_absolute(&file.path, node.closest(&["path"]));
        let known = &self.templates.own.templates;
        if is_used && !known.contains_key(&file.content) {
            let hint = suggest(&file.content, known.keys().map(String::as_str), "files there");
            self.report(node.closest(&["content"]), format!("files/ has no `{}`", file.content), hint);
        }
        let is_mode =
            |mode: &&String| matches!(mode.len(), 3 | 4) && mode.bytes().all(|digit| matches!(digit, b'0'..=b'7'));
        if let Some(mode) = file.perm.as_ref().filter(|mode| !is_mode(mode)) {
            let hint = "write three or four octal digits, such as \"0600\"";
            self.report(node.closest(&["perm"]), format!("`{mode}` is not a mode"), hint);
        }
    }

    fn check_absolute(&mut self, path: &str, node: &Node) {
        if !path.starts_with('/') {
            self.report(node, format!("`{path}` is not an absolute path"), "start it with a slash");
        }
    }

    fn check_secret_mounts(&mut self, definition: &mut Definition, root: &Node) {
        for (key, mount) in &mut definition.secrets {
            let node = root.closest(&["secrets", key]);
            self.check_absolute(&mount.path, node.closest(&["path"]));
            if !is_secret_name(&mount.secret.secret_name) {
                let hint = "use lower-case letters, digits, hyphens and dots";
                self.report(node.closest(&["secret", "secretName"]), "this is not the name of a Secret", hint);
            }
            for value in mount.data.iter_mut().flat_map(|data| data.values_mut()) {
                let given = |key: &str| self.secrets.get(key).filter(|secret| secret.keeper.is_none());
                let text = |key: &str| given(key).map(|secret| secret.value.to_text()).ok_or_else(|| key.to_owned());
                match with_secrets(value, text) {
                    Ok(filled) => *value = filled,
                    Err(key) => self.report(
                        node.closest(&["data"]),
                        format!("a generated secret cannot be copied here: `{key}`"),
                        "put it into a file",
                    ),
                }
            }
        }
    }

    fn check_workload(&mut self, definition: &mut Definition, node: &Node) {
        let name = &definition.name;
        let is_valid = name.len() <= MAX_NAME_LENGTH && name.starts_with(|first: char| first.is_ascii_lowercase());
        if !is_valid || !is_label(name) {
            let hint =
                format!("set `name` to up to {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, a letter first");
            self.report(node.closest(&["name"]), format!("`{name}` is not a valid name for a definition"), hint);
        }
        if definition.daemonset {
            definition.kind = Kind::DaemonSet;
        }
        if definition.kind != Kind::Deployment && definition.strategy == Some(super::Strategy::Recreate) {
            self.report(node.closest(&["strategy"]), "only a Deployment can be recreated", "leave `strategy` out");
        }
        if let Some(replicas) = self.templates.own.parameters.replicas(name) {
            definition.replicas = replicas.as_u64().and_then(|replicas| replicas.try_into().ok());
            if definition.replicas.is_none() {
                self.report(node, "the parameter `replicas` is not a whole number", "mend it in values.yaml");
            }
        }
    }

    fn check_ports(&mut self, definition: &mut Definition, service: &Node) {
        for (written, node) in std::mem::take(&mut definition.written_ports).iter().zip(service.list("ports")) {
            match self.port(written) {
                Ok(port) => definition.ports.push(port),
                Err(problem) => self.report_if_failed(node, Err(problem)),
            }
        }
        if definition.ports.iter().any(|port| port.ingress.is_some()) {
            definition.ingress = self.templates.parameters.ingress();
        }
    }

    /// Reads a port, which is a number, a map, or the name of a parameter that is one of those.
    fn port(&self, written: &Value) -> Result<Port> {
        let parameters = &self.templates.parameters;
        let value = match written.as_str().filter(|text| text.parse::<u64>().is_err()) {
            Some(name) => {
                let (first, keys) = name.split_once('.').map_or((name, None), |(first, keys)| (first, Some(keys)));
                let pointer = keys.map(|keys| format!("/{}", keys.replace('.', "/"))).unwrap_or_default();
                let found = parameters.get(first).and_then(|root| root.pointer(&pointer).cloned());
                found.ok_or_else(|| {
                    Problem::new(format!("undefined parameter `{name}`")).hint(parameters.suggest(name))
                })?
            }
            None => written.clone(),
        };
        let known = ["cont", "node", "ingress", "protocol"];
        if let Some((key, _)) = value.entries("").find(|(key, _)| !known.contains(&key.as_str())) {
            return Err(Problem::new(format!("unknown key `{key}` in a port")).hint(suggest(key, known, "keys here")));
        }
        let number = |value: &Value| {
            let number = value.as_u64().or_else(|| value.as_str()?.parse().ok());
            number.and_then(|number| u16::try_from(number).ok()).filter(|number| *number > 0).ok_or_else(|| {
                Problem::new("a port is a number from 1 to 65535")
                    .hint("write it like 8080, or like {cont: 8080, node: 30080}")
            })
        };
        if !matches!(value["ingress"], Value::Null | Value::Bool(false) | Value::String(_)) {
            let problem = Problem::new("a port's `ingress` is the first part of a host name");
            return Err(problem.hint("write it like {cont: 8080, ingress: www}"));
        }
        let protocol = value["protocol"].as_str().unwrap_or("TCP").to_uppercase();
        let protocol = ["TCP", "UDP", "SCTP"].into_iter().find(|known| *known == protocol);
        Ok(Port {
            container: number(if value.is_object() { &value["cont"] } else { &value })?,
            node: Some(&value["node"]).filter(|node| !node.is_null()).map(number).transpose()?,
            ingress: value["ingress"].as_str().map(str::to_owned),
            protocol: protocol.ok_or_else(|| Problem::new("unknown `protocol`").hint("write TCP, UDP or SCTP"))?,
        })
    }

    fn check_container(
        &mut self,
        container: &mut Container,
        definition: &Definition,
        node: &Node,
        names: &mut BTreeSet<String>,
    ) {
        if container.name != definition.name {
            self.report_if_failed(node.closest(&["name"]), check_label(&container.name, "name for a container"));
        }
        self.reserve_name(&container.name, node.closest(&["name"]), names);
        container.image = self.image(if container.image.is_empty() { &container.name } else { &container.image });
        for (name, probe) in [("readiness", &container.probes.readiness), ("liveness", &container.probes.liveness)] {
            if let Some(probe) = probe {
                self.check_probe(probe, node.closest(&["probes", name]));
            }
        }
        for (volume, node) in container.volumes.iter().zip(node.list("volumes")) {
            self.check_volume(volume, definition.kind, node);
        }
        if container.daemon.is_single() {
            self.report(node.closest(&["daemon", "type"]), "a daemon cannot be `single`", "leave `type` out");
        }
        container.daemon.name.clone_from(&container.name);
        let nodes = node.list("pre").iter().chain(node.get("daemon")).chain(node.list("post"));
        for (number, (command, node)) in container.commands_mut().zip(nodes).enumerate() {
            self.check_command(command, definition, node);
            if command.is_single() {
                if command.name.is_empty() {
                    self.report(node, "a `single` command needs a name", "add `name:`");
                } else {
                    self.reserve_name(&command.name, node.closest(&["name"]), names);
                }
            } else if command.name.is_empty() {
                command.name = format!("command {}", number + 1);
            }
        }
    }

    fn reserve_name(&mut self, name: &str, node: &Node, names: &mut BTreeSet<String>) {
        if !names.insert(name.to_owned()) {
            self.report(node, format!("another container or `single` command here is called `{name}`"), "rename one");
        } else if name.len() > 100
            || !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        {
            self.report(node, format!("`{name:.100}` is not a valid name"), "use letters, digits, `-`, `_` and `.`");
        }
    }

    /// Completes an image's name. One with a tag or a digest stays as it is. Any other gets the version's tag, and a
    /// name with no `/` also gets the registry.
    fn image(&self, image: &str) -> String {
        if image.rsplit('/').next().is_some_and(|last| last.contains([':', '@'])) {
            return image.to_owned();
        }
        let own = self.templates.own;
        match own.parameters.setting("registry") {
            Some(registry) if !image.contains('/') => format!("{}/{image}:{}", registry.trim_end_matches('/'), own.tag),
            _ => format!("{image}:{}", own.tag),
        }
    }

    fn check_probe(&mut self, probe: &Probe, node: &Node) {
        let is_scheme = |scheme: &str| ["http", "https"].contains(&&*scheme.to_lowercase());
        match probe.r#type {
            ProbeType::Exec if probe.command.is_none() => {
                self.report(node, "an `exec` probe needs a command", "add `command:`, or set `type: httpGet`")
            }
            ProbeType::HttpGet if probe.port.is_none_or(|port| port == 0) => {
                self.report(node, "an `httpGet` probe needs a port", "add `port:`")
            }
            _ if !probe.scheme.as_deref().is_none_or(is_scheme) => {
                self.report(node.closest(&["scheme"]), "unknown `scheme`", "write http or https")
            }
            _ => {}
        }
    }

    fn check_volume(&mut self, volume: &Volume, kind: Kind, node: &Node) {
        self.report_if_failed(node.closest(&["name"]), check_label(&volume.name, "name for a volume"));
        self.check_absolute(&volume.path, node.closest(&["path"]));
        if let Some(path) = &volume.mount_path {
            self.check_absolute(path, node.closest(&["mount-path"]));
        }
        if volume.r#type == VolumeType::Persistent && (kind != Kind::StatefulSet || volume.size.is_none()) {
            let hint = "set `kind: StatefulSet`, and give the volume a `size` such as 1Gi";
            self.report(node, "a `persistent` volume needs a StatefulSet and a size", hint);
        }
    }

    fn check_command(&mut self, command: &mut Command, definition: &Definition, node: &Node) {
        command.line = node.line;
        command.dependency_lines = node.list("dependencies").iter().map(|item| item.line).collect();
        command.image = command.image.as_deref().map(|image| self.image(image));
        if command.dependencies.len() > MAX_DEPENDENCIES {
            let message = format!("it has more than the limit of {MAX_DEPENDENCIES} dependencies");
            self.report(node, message, "leave out those that the others wait for");
        }
        let is_empty = match &command.command {
            CommandLine::Script(script) => script.trim().is_empty(),
            CommandLine::Words(words) => words.is_empty(),
        };
        if is_empty {
            self.report(node.closest(&["command"]), "this command is empty", "write what it runs");
        }
        for key in ["image", "retries"].into_iter().filter(|key| node.get(key).is_some() && !command.is_single()) {
            let message = format!("only a `single` command takes `{key}`");
            self.report(node.closest(&[key]), message, "add `type: single`, or leave it out");
        }
        let files: Vec<&str> = definition.files.keys().map(String::as_str).collect();
        let secrets: Vec<&str> = definition.secrets.keys().map(String::as_str).collect();
        for (section, what, known) in [("files", "file", files), ("secrets", "secret", secrets)] {
            for item in node.list(section) {
                let Some(key) = item.as_typed().filter(|key| !known.contains(key)) else { continue };
                let hint = suggest(key, known.iter().copied(), &format!("keys under `{section}`"));
                self.report(item, format!("unknown {what} key `{key}`"), hint);
            }
        }
    }
}
