//! YAML as kubectl reads it, with source positions, and written so that kubectl reads the same values back.

mod edit;
mod emit;
mod outline;
mod parse;
mod scalar;
mod text;
mod typed;

use serde_json::{Number, Value};

pub use edit::{Editor, Step, dotted};
pub use emit::to_string;
pub use parse::Duplicates;
pub use text::{File, normalise};
pub use typed::UnknownKeys;

#[derive(Clone, Debug)]
pub struct Node {
    pub line: u32,
    pub column: u32,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Null,
    Text(String),
    /// A boolean or a number keeps its text as typed, so that `1.10` can stay a version.
    Bool(String, bool),
    Number(String, Number),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    /// Returns a scalar's text as it was typed, or `None` for a null, a list or a map.
    pub fn as_typed(&self) -> Option<&str> {
        match &self.content {
            Content::Text(text) | Content::Bool(text, _) | Content::Number(text, _) => Some(text),
            _ => None,
        }
    }

    pub fn entries(&self) -> &[(Node, Node)] {
        if let Content::Map(entries) = &self.content { entries } else { &[] }
    }

    pub fn items(&self) -> &[Node] {
        if let Content::List(items) = &self.content { items } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|(name, _)| name.as_typed() == Some(key)).map(|(_, value)| value)
    }

    /// Returns the items of the list under `key`.
    pub fn list(&self, key: &str) -> &[Node] {
        self.get(key).map_or(&[], Node::items)
    }

    /// Returns the node at a path of keys, or else the deepest node on the way there, for an error to point at.
    pub fn closest(&self, path: &[&str]) -> &Node {
        match path.split_first().and_then(|(key, rest)| Some((self.get(key)?, rest))) {
            Some((child, rest)) => child.closest(rest),
            None => self,
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Null => Value::Null,
            Content::Text(text) => Value::String(text.clone()),
            Content::Bool(_, value) => Value::Bool(*value),
            Content::Number(_, value) => Value::Number(value.clone()),
            Content::List(items) => items.iter().map(Node::to_json).collect(),
            Content::Map(entries) => entries.iter().map(|(key, value)| (key.to_key(), value.to_json())).collect(),
        }
    }

    /// kubectl resolves a key like any scalar and then prints it, so `on` becomes `true`.
    fn to_key(&self) -> String {
        match self.to_json() {
            Value::String(text) => text,
            other => other.to_string(),
        }
    }
}

#[cfg(test)]
mod tests;
