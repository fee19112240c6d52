//! Splits Terraform's files into their attributes and blocks. It evaluates nothing, and refuses no input.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::SourceFile;
use towpath_core::object::Object;

/// An attribute or a block.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    /// This is an attribute's name, or a block's type and labels.
    pub head: Vec<String>,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    /// An attribute's expression or what is between a block's braces, without comments.
    Text(String),
    Json(Value),
}

impl Body {
    pub fn of_file(file: &SourceFile) -> Self {
        let bytes = file.clone().normalised().blob.bytes;
        if file.path.ends_with(".json") {
            return Self::Json(serde_json::from_slice(&bytes).unwrap_or_default());
        }
        Self::Text(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the attributes and blocks that are directly in this body.
    pub fn items(&self) -> Vec<Item> {
        match self {
            Self::Text(text) => statements(text).iter().filter_map(|statement| item(statement)).collect(),
            Self::Json(json) => {
                // JSON writes several blocks of one type as a list.
                let objects = json.items("").iter().chain([json]);
                let entries = objects.flat_map(|object| object.entries(""));
                entries.map(|(key, value)| Item { head: vec![key.clone()], body: Self::Json(value.clone()) }).collect()
            }
        }
    }

    /// Returns the blocks of a whole file. In JSON, each label is a level of nesting.
    pub fn blocks(&self) -> Vec<Item> {
        let mut blocks = Vec::new();
        let mut pending = self.items();
        while let Some(block) = pending.pop() {
            let labels = match block.head.first().map(String::as_str) {
                Some("resource" | "data" | "ephemeral") => 2,
                Some("module" | "provider" | "variable" | "output" | "check") => 1,
                _ => 0,
            };
            if block.head.len() > labels || matches!(block.body, Self::Text(_)) {
                blocks.push(block);
                continue;
            }
            for inner in block.body.items() {
                pending.push(Item { head: [block.head.clone(), inner.head].concat(), body: inner.body });
            }
        }
        blocks
    }

    pub fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Json(json) => json.to_text(),
        }
    }

    /// Returns what the body may refer to, as `var.size`, `local.name`, `module.network`, `TYPE.NAME` or
    /// `data.TYPE.NAME`.
    pub fn references(&self) -> BTreeSet<String> {
        let text = self.text().replace("[\\\"", ".").replace("[\"", ".");
        let paths = text.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
        let reference = |path: &str| {
            let names: Vec<&str> = path.trim_start_matches(['-', '.']).split('.').collect();
            let length = if matches!(names.first(), Some(&("data" | "ephemeral"))) { 3 } else { 2 };
            Some(names.get(..length)?.join("."))
        };
        paths.filter_map(reference).collect()
    }
}

fn item(statement: &str) -> Option<Item> {
    let at = statement.find(['=', '{'])?;
    let (head, rest) = statement.split_at(at);
    let body = match rest.strip_prefix('=') {
        Some(expression) => expression,
        None => rest.trim().trim_start_matches('{').strip_suffix('}')?,
    };
    let head = head.split(|c: char| c.is_whitespace() || c == '"').filter(|word| !word.is_empty());
    Some(Item { head: head.map(str::to_owned).collect(), body: Body::Text(body.trim().to_owned()) })
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Brackets,
    Quotes,
}

/// Cuts the text at each line break that is outside all brackets, strings and heredocs, and drops the comments.
fn statements(text: &str) -> Vec<String> {
    let mut statements = Vec::new();
    let mut current = String::new();
    let mut open: Vec<Within> = Vec::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut length = next.len_utf8();
        if open.last() == Some(&Within::Quotes) {
            if rest.starts_with("$${") || rest.starts_with("%%{") {
                length = 3;
            } else if rest.starts_with("${") || rest.starts_with("%{") {
                length = 2;
                open.push(Within::Brackets);
            } else if next == '\\' {
                length += rest[1..].chars().next().map_or(0, char::len_utf8);
            } else if next == '"' {
                open.pop();
            }
        } else if let Some(comment) = comment_length(rest) {
            rest = &rest[comment..];
            current.push(' ');
            continue;
        } else if let Some(heredoc) = heredoc_length(rest) {
            length = heredoc;
        } else {
            match next {
                '"' => open.push(Within::Quotes),
                '{' | '[' | '(' => open.push(Within::Brackets),
                '}' | ']' | ')' => {
                    open.pop();
                }
                '\n' if open.is_empty() => statements.push(std::mem::take(&mut current)),
                _ => {}
            }
        }
        current.push_str(&rest[..length]);
        rest = &rest[length..];
    }
    statements.push(current);
    statements
}

fn comment_length(text: &str) -> Option<usize> {
    if text.starts_with('#') || text.starts_with("//") {
        return Some(text.find('\n').unwrap_or(text.len()));
    }
    let inside = text.strip_prefix("/*")?;
    Some(inside.find("*/").map_or(text.len(), |end| end + 4))
}

/// If `text` starts with a heredoc, returns its length up to the end of the word that closes it.
fn heredoc_length(text: &str) -> Option<usize> {
    let opening = text.strip_prefix("<<")?;
    let opening = opening.strip_prefix('-').unwrap_or(opening);
    let end = opening.find(|c: char| !c.is_alphanumeric() && !"_-".contains(c))?;
    let (word, rest) = opening.split_at(end);
    let lines = rest.strip_prefix('\n')?;
    let mut length = text.len() - lines.len();
    for line in lines.split_inclusive('\n') {
        if line.trim() == word {
            return Some(length + line.trim_end().len());
        }
        length += line.len();
    }
    Some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heads(items: &[Item]) -> Vec<String> {
        items.iter().map(|item| item.head.join(" ")).collect()
    }

    #[test]
    fn braces_in_strings_comments_and_heredocs_end_no_block() {
        let text = r#"
            # provider "commented" {
            resource "a" "b" {
              one = "} $${ \" ${join("}", [var.first])}" /* } */
              two = <<-END
                } ${local.second}
              END
            }
            provider aws { region = data.c.d.e["f"] } // var.unused
        "#;
        let blocks = Body::Text(text.to_owned()).items();
        assert_eq!(heads(&blocks), ["resource a b", "provider aws"]);
        assert_eq!(heads(&blocks[0].body.items()), ["one", "two"]);
        assert_eq!(blocks[0].body.references(), ["local.second", "var.first"].map(String::from).into());
        assert_eq!(blocks[1].body.references(), ["data.c.d".to_owned()].into());
    }

    #[test]
    fn text_that_is_cut_anywhere_is_read_without_a_panic() {
        let text = "é \"é\" {\n a = \"\\é${\"é\"}\" /* é */\n b = <<É\n é\n É\n}\n";
        for (cut, _) in text.char_indices() {
            assert!(Body::Text(text[..cut].to_owned()).blocks().len() <= 1);
        }
    }
}
