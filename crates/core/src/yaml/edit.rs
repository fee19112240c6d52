//! Changes values in a file, and leaves its comments, order and line ends as they are.
//!
//! Each change is read back and compared with what was meant, so a layout that is not understood is an error.

use std::ops::Range;

use serde_json::{Value, json};

use super::outline::{Outline, Shape, dash_before, line_end, line_start};
use super::{Duplicates, File, Node, to_string};
use crate::problem::{Problem, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Key(String),
    Index(usize),
}

impl From<&str> for Step {
    fn from(key: &str) -> Self {
        Self::Key(key.to_owned())
    }
}

impl From<usize> for Step {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

pub struct Editor {
    path: String,
    text: String,
    has_byte_order_mark: bool,
    has_carriage_returns: bool,
    documents: Vec<Value>,
    /// Changes go to the document with this index.
    current: usize,
}

/// A splice is a range of the file, and the text to put in its place.
type Splice = (Range<usize>, String);

impl Editor {
    pub fn new(path: &str, bytes: &[u8]) -> Result<Self> {
        let file = File::new(path, bytes)?;
        let mut text = file.text().to_owned();
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        Ok(Self {
            documents: values_of(path, &text)?,
            path: path.to_owned(),
            text,
            has_byte_order_mark: bytes.starts_with("\u{feff}".as_bytes()),
            has_carriage_returns: bytes.contains(&b'\r'),
            current: 0,
        })
    }

    /// Returns the documents that are not empty.
    pub fn documents(&self) -> &[Value] {
        &self.documents
    }

    pub fn choose_document(&mut self, index: usize) {
        self.current = index;
    }

    pub fn get(&self, path: &[Step]) -> Option<&Value> {
        path.iter().try_fold(self.documents.get(self.current)?, |value, step| match step {
            Step::Key(key) => value.get(key),
            Step::Index(index) => value.get(index),
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let text = if self.has_carriage_returns { self.text.replace('\n', "\r\n") } else { self.text.clone() };
        format!("{}{text}", if self.has_byte_order_mark { "\u{feff}" } else { "" }).into_bytes()
    }

    /// Sets the value at `path`, and creates any missing maps above it.
    pub fn set(&mut self, path: &[Step], value: &Value) -> Result<()> {
        if self.get(path) == Some(value) {
            return Ok(());
        }
        let splice = |text: &str, root: Option<&Outline>| match root {
            Some(root) => set_in(text, root, None, path, value),
            None => Some((after_last_document_marker(text), to_string(&nested(path, value)?))),
        };
        self.change(path, splice, |root| {
            *value_at_mut(root, path)? = value.clone();
            Some(())
        })
    }

    pub fn remove(&mut self, path: &[Step]) -> Result<()> {
        let Some((last, parent_path)) = path.split_last() else { return Ok(()) };
        if self.get(path).is_none() {
            return Ok(());
        }
        // Removing the only child of a nested collection would leave a null, so the collection is written as empty.
        if !parent_path.is_empty() {
            match self.get(parent_path) {
                Some(Value::Object(map)) if map.len() == 1 => return self.set(parent_path, &json!({})),
                Some(Value::Array(items)) if items.len() == 1 => return self.set(parent_path, &json!([])),
                _ => {}
            }
        }
        let splice =
            |text: &str, root: Option<&Outline>| Some((removal(text, find(root?, parent_path)?, last)?, String::new()));
        self.change(path, splice, |root| match (value_at_mut(root, parent_path)?, last) {
            (Value::Object(map), Step::Key(key)) => map.remove(key).map(drop),
            (Value::Array(items), Step::Index(index)) if *index < items.len() => {
                items.remove(*index);
                Some(())
            }
            _ => None,
        })
    }

    /// Puts `value` into the list at `path`, after the item at `index`.
    pub fn insert_after(&mut self, path: &[Step], index: usize, value: &Value) -> Result<()> {
        let splice = |text: &str, root: Option<&Outline>| {
            let list = find(root?, path)?;
            let Shape::List(items) = &list.shape else { return None };
            let end = items.get(index)?.span.end;
            if list.is_flow(text) {
                return Some((end..end, format!(", {value}")));
            }
            let second = items.get(1).and_then(|second| dash_before(text, second.span.start));
            let is_spaced = second.is_some_and(|dash| text[..line_start(text, dash)].ends_with("\n\n"));
            let item = indented(&to_string(&json!([value])), column(text, list.span.start));
            Some((line_end(text, end)..line_end(text, end), format!("{}{item}", if is_spaced { "\n" } else { "" })))
        };
        self.change(path, splice, |root| {
            value_at_mut(root, path)?.as_array_mut()?.insert(index + 1, value.clone());
            Some(())
        })
    }

    /// Edits the text with `splice` and the parsed document with `change_value`. It keeps the edit only if the new text
    /// parses to the new document.
    fn change(
        &mut self,
        path: &[Step],
        splice: impl FnOnce(&str, Option<&Outline>) -> Option<Splice>,
        change_value: impl FnOnce(&mut Value) -> Option<()>,
    ) -> Result<()> {
        if self.documents.iter().any(|document| document["sops"]["mac"].is_string()) {
            return Err(Problem::new(format!("cannot change `{}`, since SOPS has encrypted the file", dotted(path)))
                .in_file(&self.path)
                .hint("change it with `sops edit`, or move that key to a file that is not encrypted"));
        }
        let changed = || {
            let (range, new) = splice(&self.text, Outline::documents(&self.text)?.get(self.current))?;
            let text = [self.text.get(..range.start)?, &new, self.text.get(range.end..)?].concat();
            let mut documents = self.documents.clone();
            documents.resize(documents.len().max(1), Value::Null);
            change_value(documents.get_mut(self.current)?)?;
            let found = values_of(&self.path, &text).ok()?;
            (found == documents || (found.is_empty() && documents == [json!({})])).then_some((text, found))
        };
        let (text, documents) = changed().ok_or_else(|| {
            Problem::new(format!("cannot change `{}` without changing something else", dotted(path)))
                .in_file(&self.path)
                .hint("check that the path fits the file, and write that part out without anchors or aliases")
        })?;
        self.text = text;
        self.documents = documents;
        Ok(())
    }
}

fn values_of(path: &str, text: &str) -> Result<Vec<Value>> {
    Ok(File::new(path, text.as_bytes())?.documents(Duplicates::LastWins)?.iter().map(Node::to_json).collect())
}

pub fn dotted(path: &[Step]) -> String {
    let steps = path.iter().map(|step| match step {
        Step::Key(key) => format!(".{key}"),
        Step::Index(index) => format!("[{index}]"),
    });
    steps.collect::<String>().trim_start_matches('.').to_owned()
}

fn value_at_mut<'a>(root: &'a mut Value, path: &[Step]) -> Option<&'a mut Value> {
    path.iter().try_fold(root, |value, step| match step {
        Step::Key(key) => (value.is_null() || value.is_object()).then(|| &mut value[key.as_str()]),
        Step::Index(index) => value.get_mut(index),
    })
}

fn nested(path: &[Step], value: &Value) -> Option<Value> {
    path.iter().rev().try_fold(value.clone(), |inner, step| match step {
        Step::Key(key) => Some(json!({key: inner})),
        Step::Index(_) => None,
    })
}

/// Returns where to put content in a file that has only comments.
fn after_last_document_marker(text: &str) -> Range<usize> {
    let end = text.strip_suffix("...\n").filter(|rest| rest.is_empty() || rest.ends_with('\n')).unwrap_or(text).len();
    end..end
}

/// Returns a node's child, with its key if it has one.
fn child<'a>(node: &'a Outline, step: &Step) -> Option<(Option<&'a Outline>, &'a Outline)> {
    match (&node.shape, step) {
        (Shape::Map(entries), Step::Key(name)) => {
            entries.iter().rfind(|(key, _)| key.is_key(name)).map(|(key, value)| (Some(key), value))
        }
        (Shape::List(items), Step::Index(index)) => Some((None, items.get(*index)?)),
        _ => None,
    }
}

fn find<'a>(root: &'a Outline, path: &[Step]) -> Option<&'a Outline> {
    path.iter().try_fold(root, |node, step| Some(child(node, step)?.1))
}

fn column(text: &str, at: usize) -> usize {
    text[line_start(text, at)..at].chars().count()
}

fn indented(lines: &str, spaces: usize) -> String {
    lines.lines().map(|line| format!("{:spaces$}{line}\n", "")).collect()
}

/// Returns the splice that sets `path` below `node`. `parent_and_key` is the collection that holds `node`, and its key
/// there.
fn set_in(
    text: &str,
    node: &Outline,
    parent_and_key: Option<(&Outline, Option<&Outline>)>,
    path: &[Step],
    value: &Value,
) -> Option<Splice> {
    if let Some(((key, below), rest)) = path.split_first().and_then(|(step, rest)| Some((child(node, step)?, rest))) {
        return set_in(text, below, Some((node, key)), rest, value);
    }
    let value = nested(path, value)?;
    match &node.shape {
        Shape::Map(entries) if !path.is_empty() && node.is_flow(text) => {
            let entry = value.to_string();
            let end = entries.last().map_or(node.span.start + 1, |(_, last)| last.span.end);
            Some((end..end, format!("{}{}", if entries.is_empty() { "" } else { ", " }, &entry[1..entry.len() - 1])))
        }
        Shape::Map(_) if !path.is_empty() => {
            let end = line_end(text, node.span.end);
            Some((end..end, indented(&to_string(&value), column(text, node.span.start))))
        }
        _ => replacement(text, node, parent_and_key?, &value),
    }
}

fn replacement(
    text: &str,
    node: &Outline,
    (parent, key): (&Outline, Option<&Outline>),
    value: &Value,
) -> Option<Splice> {
    let old = &text[node.span.clone()];
    let new = to_string(value);
    let space = if old.is_empty() { " " } else { "" };
    let is_scalar = !value.is_object() && !value.is_array();
    if parent.is_flow(text) || (value.is_string() && old.starts_with('"')) {
        return Some((node.span.clone(), format!("{space}{value}")));
    }
    let is_beside_key = key.is_none_or(|key| !text[key.span.end..node.span.end].contains('\n'));
    if is_scalar && new.lines().count() == 1 && is_beside_key {
        return Some((node.span.clone(), format!("{space}{}", new.trim_end())));
    }
    let (start, entry) = match key.map(|key| (key, &key.shape)) {
        Some((key, Shape::Scalar(Some(name)))) => (key.span.start, to_string(&json!({name: value}))),
        _ => (node.span.start, new),
    };
    Some((start..node.span.end, indented(&entry, column(text, start)).trim().to_owned()))
}

fn removal(text: &str, parent: &Outline, step: &Step) -> Option<Range<usize>> {
    let (spans, index): (Vec<Range<usize>>, usize) = match (&parent.shape, step) {
        (Shape::Map(entries), Step::Key(name)) => (
            entries.iter().map(|(key, value)| key.span.start..value.span.end).collect(),
            entries.iter().position(|(key, _)| key.is_key(name))?,
        ),
        (Shape::List(items), Step::Index(index)) => (items.iter().map(|item| item.span.clone()).collect(), *index),
        _ => return None,
    };
    let Range { mut start, end } = spans.get(index)?.clone();
    if matches!(parent.shape, Shape::List(_)) && !parent.is_flow(text) {
        start = dash_before(text, start)?;
    }
    let shares_its_line = !text[line_start(text, start)..start].trim().is_empty();
    Some(match (index.checked_sub(1).and_then(|before| spans.get(before)), spans.get(index + 1)) {
        (Some(before), _) if parent.is_flow(text) => before.end..end,
        (None, next) if parent.is_flow(text) || shares_its_line => start..next.map_or(end, |next| next.start),
        // The blank line that set an item apart goes with it.
        (Some(_), _) if matches!(step, Step::Index(_)) && text[..line_start(text, start)].ends_with("\n\n") => {
            line_start(text, start) - 1..line_end(text, end)
        }
        _ => line_start(text, start)..line_end(text, end),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, change: impl FnOnce(&mut Editor) -> Result<()>) -> String {
        let mut editor = Editor::new("file.yaml", text.as_bytes()).unwrap();
        change(&mut editor).unwrap();
        String::from_utf8(editor.bytes()).unwrap()
    }

    fn keys(dotted: &str) -> Vec<Step> {
        dotted.split('.').map(|key| key.parse::<usize>().map_or_else(|_| key.into(), Step::from)).collect()
    }

    #[test]
    fn setting_a_value_leaves_the_rest_as_it_was() {
        let cases = [
            ("# é\na: 1 # one\nb: 2", "a", "# é\na: \"1.10\" # one\nb: 2\n"),
            ("\u{feff}a:\r\n  b: x\r\n# end\r\n", "a.c", "\u{feff}a:\r\n  b: x\r\n  c: \"1.10\"\r\n# end\r\n"),
            ("a: # none\nb: 2\n", "a", "a: \"1.10\" # none\nb: 2\n"),
            ("a:\nb: 2\n", "a.c", "a:\n  c: \"1.10\"\nb: 2\n"),
            ("a: {b: 1} # flow\n", "a.c", "a: {b: 1, \"c\":\"1.10\"} # flow\n"),
            ("# only this\n", "a", "# only this\na: \"1.10\"\n"),
            ("---\n---\n- n: 1\n  m: |\n    x\n\n- 2\n", "0.m", "---\n---\n- n: 1\n  m: \"1.10\"\n\n- 2\n"),
        ];
        for (before, path, after) in cases {
            assert_eq!(edited(before, |editor| editor.set(&keys(path), &json!("1.10"))), after);
        }
    }

    #[test]
    fn removing_undoes_inserting() {
        for text in ["s:\n  - name: a # first\n    x: [1]\n\n  - name: b\nz: 1\n", "s:\n- a\n# end\n", "s: [a, b]\n"] {
            let item = json!({"name": "new", "list": [{"event": "e"}]});
            let grown = edited(text, |editor| editor.insert_after(&keys("s"), 0, &item));
            assert!(grown.contains("new"));
            assert_eq!(edited(&grown, |editor| editor.remove(&keys("s.1"))), text);
        }
        assert_eq!(edited("- a: 1\n  b: 2\n", |editor| editor.remove(&keys("0.a"))), "- b: 2\n");
        assert_eq!(edited("# kept\na: 1\n", |editor| editor.remove(&keys("a"))), "# kept\n");
    }

    #[test]
    fn a_change_that_would_spread_through_an_alias_is_refused() {
        let mut editor = Editor::new("file.yaml", b"a: &shared {x: 1}\nb: *shared\n").unwrap();
        assert!(editor.set(&keys("a.x"), &json!(2)).unwrap_err().message.contains("`a.x`"));
    }
}
