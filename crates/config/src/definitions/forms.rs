//! Rewrites the single-container forms, and every shorthand, into the form with `containers`.

use towpath_core::wording::nearest;
use towpath_core::yaml::{Content, Node};

type Entries = Vec<(Node, Node)>;

const OF_SERVICE: [&str; 17] = [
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
const OF_CONTAINER: [&str; 12] = [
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
    let Some(service) = under(&mut root, "service") else { return root };
    if service.get("containers").is_none() {
        gather_container(service);
    }
    for container in under(service, "containers").into_iter().flat_map(items) {
        for name in ["readiness", "liveness"] {
            under(container, "probes").and_then(|probes| under(probes, name)).into_iter().for_each(spell_out);
        }
        under(container, "daemon").into_iter().for_each(spell_out);
        for phase in ["pre", "post"] {
            under(container, phase).into_iter().flat_map(items).for_each(spell_out);
        }
        if let Some(env) = under(container, "env").filter(|env| env.is_map()) {
            let item = |(name, value): &(Node, Node)| map(name, vec![entry("name", name), entry("value", value)]);
            env.content = Content::List(env.entries().iter().map(item).collect());
        }
    }
    root
}

/// Sorts the keys of `service` and of its `container` to where they belong. A misspelt key goes with the nearest.
fn gather_container(service: &mut Node) {
    let mut own: Entries = service.get("name").map(|name| entry("name", name)).into_iter().collect();
    let inner = service.get("container").map(|container| container.entries().to_vec()).unwrap_or_default();
    let Content::Map(entries) = &mut service.content else { return };
    // Any other `container` stays, to be reported.
    let is_merged = |value: &Node| matches!(value.content, Content::Map(_) | Content::Null);
    entries.retain(|(key, value)| key.as_typed() != Some("container") || !is_merged(value));
    entries.extend(inner);
    own.extend(entries.extract_if(.., |(key, _)| {
        let known = nearest(key.as_typed().unwrap_or(""), OF_SERVICE.into_iter().chain(OF_CONTAINER));
        known.is_some_and(|known| OF_CONTAINER.contains(&known))
    }));
    let place = own.first().map_or(Node { line: 1, column: 1, content: Content::Null }, |(key, _)| key.clone());
    let containers = Node { content: Content::List(vec![map(&place, own)]), ..place };
    entries.push(entry("containers", &containers));
}

/// A bare command becomes `command: …`, and its words stay as they are typed.
fn spell_out(node: &mut Node) {
    if !node.is_map() && !matches!(node.content, Content::Null) {
        *node = map(node, vec![entry("command", node)]);
    }
    let as_text = |word: &mut Node| {
        if let Some(text) = word.as_typed() {
            word.content = Content::Text(text.to_owned());
        }
    };
    if let Some(command) = under(node, "command") {
        as_text(command);
        items(command).for_each(as_text);
    }
}

fn under<'a>(node: &'a mut Node, key: &str) -> Option<&'a mut Node> {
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
