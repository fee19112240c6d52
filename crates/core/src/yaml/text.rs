//! Decodes a file however an editor saved it, and turns positions in it into locations for error messages.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use super::{Duplicates, Node, parse};
use crate::problem::{Location, Problem, Result, Severity};
use crate::redact::MASK;

/// Converts a file to UTF-8 with no byte order mark and with Unix line ends. The error is the line of the first bad
/// byte.
pub fn normalise(bytes: &[u8]) -> Result<Cow<'_, str>, u32> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = rest.as_chunks::<2>() else { return Err(1_u32) };
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).map(Cow::Owned).map_err(|_| 1)
    };
    let mut text =
        match bytes {
            [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
            [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
            _ => Cow::Borrowed(str::from_utf8(bytes).map_err(|error| {
                bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count() as u32 + 1
            })?),
        };
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    if text.contains('\u{feff}') {
        // Files joined with `cat` carry a mark at the start of each.
        text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n").into();
    }
    Ok(text)
}

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub path: Arc<str>,
    text: Arc<str>,
}

impl File {
    pub fn new(path: &str, bytes: &[u8]) -> Result<Self> {
        let text = normalise(bytes).map_err(|line| {
            Problem::new("the file is not UTF-8 text")
                .at(Location { line: Some(line), ..Location::file(path) })
                .hint("save it as UTF-8")
        })?;
        Ok(Self { path: path.into(), text: text.into() })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Parses the file, and returns its documents that are not empty.
    pub fn documents(&self, duplicates: Duplicates) -> Result<Vec<Node>> {
        let mut parsed = parse::documents(&self.text, duplicates);
        if parsed.as_ref().is_err_and(|error| error.is_syntax)
            && let Some(text) = self.json_as_yaml()
        {
            parsed = parse::documents(&text, duplicates);
        }
        parsed.map_err(|error| Problem::new(error.message).at(self.place(error.line, error.column)).hint(error.hint))
    }

    /// kubectl also takes JSON that is not YAML, such as one object after another.
    fn json_as_yaml(&self) -> Option<String> {
        if !self.text.trim_start().starts_with('{') {
            return None;
        }
        let values = serde_json::Deserializer::from_str(&self.text).into_iter::<Value>();
        values.map(|value| Some(format!("---\n{}", super::to_string(&value.ok()?)))).collect()
    }

    /// Returns the file's only document, or `None` if the file holds nothing.
    pub fn document(&self) -> Result<Option<Node>> {
        let mut documents = self.documents(Duplicates::Refuse)?.into_iter();
        match (documents.next(), documents.next()) {
            (_, Some(second)) => Err(Problem::new("this file takes one document, and here is a second")
                .at(self.locate(&second))
                .hint("remove the `---` and merge the two")),
            (first, None) => Ok(first),
        }
    }

    /// Like `document`, but a duplicate key is only a warning. Keptn lets the last of two equal keys win, and real
    /// files in its formats rely on that.
    pub fn lenient_document(&self, warnings: &mut Vec<Problem>) -> Result<Option<Node>> {
        self.document().or_else(|problem| match self.documents(Duplicates::LastWins).as_deref() {
            Ok([root]) => {
                warnings
                    .push(Problem { severity: Severity::Warning, ..problem }.hint("only the last counts; merge them"));
                Ok(Some(root.clone()))
            }
            _ => Err(problem),
        })
    }

    pub fn locate(&self, node: &Node) -> Location {
        self.place(node.line, node.column)
    }

    /// Returns the location of a whole line, with no column.
    pub fn line(&self, line: u32) -> Location {
        Location { column: None, ..self.place(line, 1) }
    }

    pub fn place(&self, line: u32, column: u32) -> Location {
        let line = line.clamp(1, self.text.lines().count().max(1) as u32);
        let text = self.text.lines().nth(line as usize - 1).unwrap_or("");
        let shown = if self.may_hold_secrets() { mask_value(text) } else { text.to_owned() };
        let shown = shown.split(' ').map(crate::redact::url).collect::<Vec<_>>().join(" ");
        let source = shown.chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect();
        Location { file: self.path.to_string(), line: Some(line), column: Some(column), source: Some(source) }
    }

    fn may_hold_secrets(&self) -> bool {
        let name = self.path.rsplit('/').next().unwrap_or("");
        let words = self.text.split(|c: char| !c.is_ascii_alphabetic());
        name.starts_with("values")
            || name.starts_with("defaults.")
            || words.into_iter().any(|word| matches!(word, "Secret" | "stringData" | "secretGenerator"))
    }
}

/// Masks all of a line but its indentation and key. A line with no plain key may be the inside of a secret.
fn mask_value(line: &str) -> String {
    let body = line.trim_start_matches([' ', '\t', '-']);
    let indent = &line[..line.len() - body.len()];
    let is_key = |key: &str| key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./\"'".contains(c));
    let (key, value) = body.split_once(": ").or_else(|| Some((body.strip_suffix(':')?, ""))).unwrap_or(("?", ""));
    match key {
        _ if body.is_empty() => line.to_owned(),
        _ if !is_key(key) => format!("{indent}{MASK}"),
        "apiVersion" | "kind" if indent.is_empty() && !value.contains(':') => line.to_owned(),
        _ if value.trim().is_empty() => line.to_owned(),
        _ => format!("{indent}{key}: {MASK}"),
    }
}
