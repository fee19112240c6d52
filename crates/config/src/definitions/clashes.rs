//! Finds the parts of a definition of which one would silently replace another.

use std::collections::{BTreeMap, BTreeSet};

use super::{Command, Container, Definition, VolumeType};
use towpath_core::problem::Problem;
use towpath_core::yaml::Node;

/// A Pod has one volume of each name, whichever of its containers names it.
pub fn volumes<'n>(containers: &[Container], service: &'n Node) -> Vec<(&'n Node, Problem)> {
    let mut sources = BTreeMap::new();
    let mut found = Vec::new();
    for (container, node) in containers.iter().zip(service.list("containers")) {
        for (volume, node) in container.volumes.iter().zip(node.list("volumes")) {
            let name = volume.name.as_str();
            let on_node = (volume.r#type == VolumeType::Host).then(|| volume.path.trim_end_matches('/'));
            let source = (volume.r#type, on_node, &volume.size, &volume.storage_class);
            let (first, line) = *sources.entry(name).or_insert((source, node.line));
            if matches!(name, "towpath-program" | "towpath-config") {
                found.push((node, Problem::new(format!("Towpath has a volume called `{name}`")).hint("rename yours")));
            } else if first != source {
                let problem = Problem::new(format!("the volume `{name}` has another source on line {line}"));
                found.push((node, problem.hint("rename one, or make them alike and set `mount-path`")));
            }
        }
    }
    found
}

/// Each container and each `single` command has a file system of its own, so only its own files can clash.
pub fn files<'n>(containers: &[Container], definition: &Definition, root: &'n Node) -> Vec<(&'n Node, Problem)> {
    let mut clashing = BTreeSet::new();
    for container in containers {
        let own: Vec<&Command> = container.own_commands().collect();
        for commands in container.singles().map(|single| vec![single]).chain([own]) {
            let mut keys: BTreeMap<&String, &String> = BTreeMap::new();
            let named = commands.into_iter().flat_map(|command| &command.files);
            for (key, file) in named.filter_map(|key| definition.files.get_key_value(key)) {
                let first = *keys.entry(&file.path).or_insert(key);
                if first != key {
                    clashing.insert((first, key));
                }
            }
        }
    }
    let report = |(first, key): (&String, &String)| {
        let problem = Problem::new(format!("the files `{first}` and `{key}` have the same path in one container"));
        (root.closest(&["files", key.as_str(), "path"]), problem.hint("change one path, or list only one of them"))
    };
    clashing.into_iter().map(report).collect()
}
