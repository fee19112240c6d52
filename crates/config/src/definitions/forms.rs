//! Rewrites the single-container forms, and every shorthand, into the form with `containers`.

use towpath_core::wording::nearest;
use towpath_core::yaml::{Content, Node};

type Entries = Vec<(Node, Node)>;

const SERVICE_KEYS: [&str; 17] = [
    "name",
    "kind",
    "daemonset",
    "replicas",
    "ports",
    "headless",
    "hostNetwork",
    "host-net",
    "hostPID",
    "strategy",
    "antiAffinity",
    "annotations",
    "nodeSelector",
    "node-selector",
    "tolerations",
    "container",
    "containers",
];
const CONTAINER_KEYS: [&str; 12] = [
    "image",
    "imagePullPolicy",
    "privileged",
    "cpu",
    "ram",
    "probes",
    "volumes",
    "env",
    "lifecycle",
    "pre",
    "daemon",
    "post",
];

pub fn unified(mut root: Node) -> Node {
    let Some(service) = child_mut(&mut root, "service") else { return root };
    if service.get("containers").is_none() {
        gather_container(service);
    }
    for container in child_mut(service, "containers").into_iter().flat_map(items) {
        for name in ["readiness", "liveness"] {
            if let Some(probe) = child_mut(container, "probes").and_then(|probes| child_mut(probes, name)) {
                expand_command(probe);
            }
        }
        if let Some(daemon) = child_mut(container, "daemon") {
            expand_command(daemon);
        }
        for phase in ["pre", "post"] {
            for command in child_mut(container, phase).into_iter().flat_map(items) {
                expand_command(command);
            }
        }
        if let Some(env) = child_mut(container, "env").filter(|env| env.is_map()) {
            let item = |(name, value): &(Node, Node)| map(name, vec![entry("name", name), entry("value", value)]);
            env.content = Content::List(env.entries().iter().map(item).collect());
        }
    }
    root
}

/// Moves the container's keys out of `service` and its `container`, into a list `containers` with one item. A misspelt
/// key goes where the nearest known key would.
fn gather_container(service: &mut Node) {
    let mut own: Entries = service.get("name").map(|name| entry("name", name)).into_iter().collect();
    let inner = service.get("container").map(|container| container.entries().to_vec()).unwrap_or_default();
    let Content::Map(entries) = &mut service.content else { return };
    // Any other `container` stays, to be reported.
    let is_merged = |value: &Node| matches!(value.content, Content::Map(_) | Content::Null);
    entries.retain(|(key, value)| key.as_typed() != Some("container") || !is_merged(value));
    entries.extend(inner);
    own.extend(entries.extract_if(.., |(key, _)| {
        let known = nearest(key.as_typed().unwrap_or(""), SERVICE_KEYS.into_iter().chain(CONTAINER_KEYS));
        known.is_some_and(|known| CONTAINER_KEYS.contains(&known))
    }));
    let place = own.first().map_or(Node { line: 1, column: 1, content: Content::Null }, |(key, _)| key.clone());
    let containers = Node { content: Content::List(vec![map(&place, own)]), ..place };
    entries.push(entry("containers", &containers));
}

/// A bare command becomes `command: …`, and its words stay as they are typed.
fn expand_command(node: &mut Node) {
    if !node.is_map() && !matches!(node.content, Content::Null) {
        *node = map(node, vec![entry("command", node)]);
    }
    let as_text = |word: &mut Node| {
        if let Some(text) = word.as_typed() {
            word.content = Content::Text(text.to_owned());
        }
    };
    if let Some(command) = child_mut(node, "command") {
        as_text(command);
        for word in items(command) {
            as_text(word);
        }
    }
}

fn child_mut<'a>(node: &'a mut Node, key: &str) -> Option<&'a mut Node> {
    let Content::Map(entries) = &mut node.content else { return None };
    entries.iter_mut().find(|(name, _)| name.as_typed() == Some(key)).map(|(_, value)| value)
}

fn items(node: &mut Node) -> std::slice::IterMut<'_, Node> {
    if let Content::List(items) = &mut node.content { items.iter_mut() } else { Default::default() }
}

fn map(place: &Node, entries: Entries) -> Node {
    Node { line: place.line, column: place.column, content: Content::Map(entries) }
}

fn entry(key: &str, value: &Node) -> (Node, Node) {
    (Node { line: value.line, column: value.column, content: Content::Text(key.to_owned()) }, value.clone())
}
