//! Finds the parameters whose value YAML changes while reading it, such as `0123` or `!word`. A secret is always
//! masked, so nobody would notice such a change in one.

use serde_json::Value;

use super::parameters::Path;
use towpath_core::problem::Problem;
use towpath_core::yaml::{Content, File, Node};

#[derive(Clone, PartialEq)]
pub struct AlteredValue {
    pub path: Path,
    /// This is the value as YAML read it.
    pub value: Value,
    file: File,
    line: u32,
}

impl AlteredValue {
    /// Finds the altered values of a file. The parameters under one of `sections` count as if they were at the top
    /// level.
    pub fn all_in(file: &File, documents: &[Node], sections: &[&str]) -> Vec<Self> {
        let lines: Vec<&str> = file.text().lines().collect();
        let mut found = Vec::new();
        let mut pending: Vec<(Path, &Node)> = documents.iter().map(|root| (Path::new(), root)).collect();
        while let Some((above, map)) = pending.pop() {
            for (key, value) in map.entries() {
                let name = key.as_typed().unwrap_or("");
                let mut path = above.clone();
                if !above.is_empty() || !sections.contains(&name) {
                    path.push(name.to_owned());
                }
                if value.is_map() {
                    pending.push((path, value));
                } else if has_changed_number(value) || has_tag(key, &lines) {
                    found.push(Self { path, value: value.to_json(), file: file.clone(), line: key.line });
                }
            }
        }
        found
    }

    pub fn problem(&self) -> Problem {
        let name = self.path.join(".");
        Problem::new(format!("`{name}` is secret, and YAML reads its value as a number or a tag, which changes it"))
            .at(self.file.line(self.line))
            .hint("put the value in quotes")
    }
}

fn has_changed_number(node: &Node) -> bool {
    match &node.content {
        Content::Number(typed, number) => *typed != number.to_string(),
        _ => node.items().iter().chain(node.entries().iter().map(|(_, value)| value)).any(has_changed_number),
    }
}

/// Returns whether the key's value starts with a tag. The parser drops a tag that it does not know, so only the text
/// shows it. YAML's own tags, such as `!!str`, are taken to be intended.
fn has_tag(key: &Node, lines: &[&str]) -> bool {
    let line = lines.get((key.line as usize).saturating_sub(1)).copied().unwrap_or("");
    let start = line.char_indices().nth((key.column as usize).saturating_sub(1)).map_or(line.len(), |(at, _)| at);
    let value = line[start..].split_once(": ").map_or("", |(_, value)| value.trim_start());
    value.starts_with('!') && !["!!str ", "!!binary ", "!!int ", "!!float "].iter().any(|tag| value.starts_with(tag))
}
