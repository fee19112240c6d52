//! Builds documents from the parser's events, within limits.

use std::collections::HashMap;

use base64::Engine;
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, Span, StrInput, Tag};

use super::{Content, Node, scalar};

const MAX_DEPTH: usize = 100;
/// Anchors and aliases may copy this many bytes of memory in one file.
const MAX_COPIED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Duplicates {
    Refuse,
    /// This suits Helm's output, because published charts repeat keys and Helm installs them.
    LastWins,
}

pub struct Error {
    pub line: u32,
    pub column: u32,
    pub message: String,
    pub hint: &'static str,
    pub is_syntax: bool,
}

impl Error {
    fn too_deep(line: u32, column: u32) -> Self {
        Self::at(line, column, format!("nested deeper than the limit of {MAX_DEPTH} levels"), "flatten the structure")
    }

    fn at(line: u32, column: u32, message: impl Into<String>, hint: &'static str) -> Self {
        Self { line, column, message: message.into(), hint, is_syntax: false }
    }
}

pub fn parser(text: &str) -> Parser<'_, StrInput<'_>> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    Parser::new_from_str_with_options(text, options)
}

/// Parses a text, and returns its documents that are not empty.
pub fn documents(text: &str, duplicates: Duplicates) -> Result<Vec<Node>, Error> {
    let mut builder = Builder { parser: parser(text), anchors: HashMap::new(), copied_bytes: 0, duplicates };
    let mut documents = Vec::new();
    while let Some((event, span)) = builder.next()? {
        if event.is_node() {
            documents.push(builder.node(event, span, 0)?);
        }
    }
    documents.retain(|document| !matches!(document.content, Content::Null));
    Ok(documents)
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    copied_bytes: usize,
    duplicates: Duplicates,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<Option<(Event<'a>, Span)>, Error> {
        self.parser.next_event().transpose().map_err(|error| {
            let line = error.marker().line() as u32;
            let column = error.marker().col() as u32 + 1;
            if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
                return Error::too_deep(line, column);
            }
            let hint = "indent with spaces, and quote a value that holds `: `, `#` or a leading symbol";
            Error { is_syntax: true, ..Error::at(line, column, format!("invalid YAML: {}", error.kind()), hint) }
        })
    }

    /// Returns the next item of the open list or map, or `None` at its end.
    fn next_child(&mut self) -> Result<Option<(Event<'a>, Span)>, Error> {
        Ok(self.next()?.filter(|(event, _)| event.is_node()))
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node, Error> {
        let line = span.start.line() as u32;
        let column = span.start.col() as u32 + 1;
        let fail = |message: String, hint| Error::at(line, column, message, hint);

        let over_budget = || {
            let message = format!("aliases expand to more than the limit of {} MiB", MAX_COPIED_BYTES >> 20);
            fail(message, "use fewer aliases inside anchors")
        };
        if depth > MAX_DEPTH {
            return Err(Error::too_deep(line, column));
        }
        let anchor = event.anchor_id().filter(|id| *id != 0);
        let content = match event {
            Event::Scalar { value, style, tag, .. } => {
                resolve(&value, style, tag.as_deref()).map_err(|message| fail(message.into(), "put it in quotes"))?
            }
            Event::SequenceStart { .. } => self.list(depth)?,
            Event::MappingStart { .. } => self.map(depth)?,
            Event::Alias { anchor_id, .. } => {
                let cycle = || fail("an alias refers to the value that holds it".into(), "remove the alias");
                let target = self.anchors.get(&anchor_id).ok_or_else(cycle)?;
                let (bytes, height) = measure(target);
                self.copied_bytes += bytes;
                if self.copied_bytes > MAX_COPIED_BYTES {
                    return Err(over_budget());
                } else if depth + height > MAX_DEPTH {
                    return Err(Error::too_deep(line, column));
                }
                target.content.clone()
            }
            _ => Content::Null,
        };
        let node = Node { line, column, content };
        if let Some(anchor) = anchor {
            self.copied_bytes += measure(&node).0;
            if self.copied_bytes > MAX_COPIED_BYTES {
                return Err(over_budget());
            }
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Content, Error> {
        let mut items = Vec::new();
        while let Some((event, span)) = self.next_child()? {
            items.push(self.node(event, span, depth + 1)?);
        }
        Ok(Content::List(items))
    }

    fn map(&mut self, depth: usize) -> Result<Content, Error> {
        let mut map = MapBuilder::default();
        while let Some((event, span)) = self.next_child()? {
            let is_merge_key = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = self.node(event, span, depth + 1)?;
            if key.as_typed().is_none() {
                let hint = "quote it; `{{ … }}` templates work only in a chart's templates";
                return Err(Error::at(key.line, key.column, "a key must be text or a number", hint));
            }
            let Some((event, span)) = self.next_child()? else { break };
            let value = self.node(event, span, depth + 1)?;
            if is_merge_key { map.merge(value)? } else { map.insert(key, value, self.duplicates)? }
        }
        Ok(Content::Map(map.entries))
    }
}

#[derive(Default)]
struct MapBuilder {
    entries: Vec<(Node, Node)>,
    /// For each key, this holds its index in `entries`, and the line where it is written out unless it was only merged
    /// in.
    keys: HashMap<String, (usize, Option<u32>)>,
}

impl MapBuilder {
    fn insert(&mut self, key: Node, value: Node, duplicates: Duplicates) -> Result<(), Error> {
        let Node { line, column, .. } = key;
        let name = key.to_key();
        let written = self.put(name.clone(), key, value).replace(line);
        match written {
            Some(first) if duplicates == Duplicates::Refuse => {
                let message = format!("duplicate key `{name}`, first on line {first}");
                Err(Error::at(line, column, message, "remove one, or put `---` between two objects"))
            }
            _ => Ok(()),
        }
    }

    /// As in kubectl, a merge overrides the keys above it, and the first of several merged maps wins.
    fn merge(&mut self, value: Node) -> Result<(), Error> {
        let Node { line, column, .. } = value;
        let sources = if let Content::List(items) = value.content { items } else { vec![value] };
        for source in sources.into_iter().rev() {
            let Content::Map(entries) = source.content else {
                return Err(Error::at(
                    line,
                    column,
                    "`<<` takes a map or a list of maps",
                    "point it at a map's anchor",
                ));
            };
            for (key, value) in entries {
                self.put(key.to_key(), key, value);
            }
        }
        Ok(())
    }

    /// Adds or replaces an entry, and returns the slot for the line where its key is written out.
    fn put(&mut self, name: String, key: Node, value: Node) -> &mut Option<u32> {
        let (index, written) = self.keys.entry(name).or_insert((self.entries.len(), None));
        match self.entries.get_mut(*index) {
            Some(entry) => *entry = (key, value),
            None => self.entries.push((key, value)),
        }
        written
    }
}

fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Content, &'static str> {
    let resolved = || scalar::resolve(text).ok_or("Kubernetes objects cannot hold an infinity or NaN");
    let Some(tag) = tag else {
        return if matches!(style, ScalarStyle::Plain { .. }) {
            resolved()
        } else {
            Ok(Content::Text(text.to_owned()))
        };
    };
    match tag.suffix_in_namespace("tag:yaml.org,2002:").as_deref() {
        Some("binary") => {
            let packed: String = text.split_whitespace().collect();
            let bytes = base64::engine::general_purpose::STANDARD.decode(packed).map_err(|_| "invalid `!!binary`")?;
            Ok(Content::Text(String::from_utf8_lossy(&bytes).into_owned()))
        }
        Some(name @ ("int" | "float" | "bool" | "null")) => match (name, resolved()?) {
            ("int" | "float", content @ Content::Number(..))
            | ("bool", content @ Content::Bool(..))
            | ("null", content @ Content::Null) => Ok(content),
            _ => Err("the value does not fit its tag"),
        },
        _ => Ok(Content::Text(text.to_owned())),
    }
}

/// Returns the bytes of memory that a copy of the node takes, and the number of levels below the node.
fn measure(node: &Node) -> (usize, usize) {
    let children = node.items().iter().chain(node.entries().iter().flat_map(|(key, value)| [key, value]));
    let mut bytes = size_of::<Node>() + node.as_typed().map_or(0, str::len);
    let mut height = 0;
    for child in children {
        let (child_bytes, child_height) = measure(child);
        bytes += child_bytes;
        height = height.max(child_height + 1);
    }
    (bytes, height)
}
