//! Where each node of a file starts and ends, which editing in place needs and reading does not.

use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser, Span, StrInput};

pub struct Outline {
    /// In bytes. It is empty for a value that is left out.
    pub span: Range<usize>,
    pub shape: Shape,
}

pub enum Shape {
    /// An alias has no text.
    Scalar(Option<String>),
    Map(Vec<(Outline, Outline)>),
    List(Vec<Outline>),
}

impl Outline {
    /// The documents that are not empty, of a text that is known to parse within the limits.
    pub fn documents(text: &str) -> Option<Vec<Self>> {
        let mut reader = Reader { text, parser: super::parse::parser(text) };
        let mut documents = Vec::new();
        while let Some((event, span)) = reader.parser.next_event().transpose().ok()? {
            if event.is_node() {
                documents.push(reader.node(&event, span)?);
            }
        }
        documents.retain(|document| !matches!(document.shape, Shape::Scalar(_)));
        Some(documents)
    }

    pub fn is_key(&self, name: &str) -> bool {
        matches!(&self.shape, Shape::Scalar(Some(text)) if text == name)
    }

    /// Whether it is written in brackets or braces.
    pub fn is_flow(&self, text: &str) -> bool {
        match self.shape {
            Shape::Scalar(_) => false,
            Shape::Map(_) => text[self.span.clone()].starts_with('{'),
            Shape::List(_) => text[self.span.clone()].starts_with('['),
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
}

impl Reader<'_> {
    fn node(&mut self, event: &Event, span: Span) -> Option<Outline> {
        let range = span.byte_range()?;
        let is_map = match event {
            Event::MappingStart { .. } => true,
            Event::SequenceStart { .. } => false,
            _ => {
                let value = event.scalar().map(|(value, _)| value.to_owned());
                let written = self.text.get(range.clone())?.trim_end();
                let is_left_out = matches!(value.as_deref(), Some("" | "~")) && !written.starts_with(['"', '\'', '~']);
                let end = range.start + if is_left_out { 0 } else { written.len() };
                return Some(Outline { span: range.start..end, shape: Shape::Scalar(value) });
            }
        };
        let mut children: Vec<Outline> = Vec::new();
        let closing = loop {
            let (event, span) = self.parser.next_event()?.ok()?;
            if !event.is_node() {
                break span.byte_range()?;
            }
            let mut child = self.node(&event, span)?;
            if let Some(key) = children.last().filter(|_| is_map && children.len() % 2 == 1 && child.span.is_empty()) {
                let after_colon = key.span.end + self.text[key.span.end..].find(':')? + 1;
                child.span = after_colon..after_colon;
            }
            children.push(child);
        };
        let span = match self.text.get(range.start..)?.starts_with(if is_map { '{' } else { '[' }) {
            true => range.start..closing.start + 1,
            false if is_map => children.first()?.span.start..children.last()?.span.end,
            false => dash_before(self.text, children.first()?.span.start)?..children.last()?.span.end,
        };
        self.text.get(span.clone())?;
        let mut children = children.into_iter();
        let shape = match is_map {
            true => Shape::Map(std::iter::from_fn(|| children.next().zip(children.next())).collect()),
            false => Shape::List(children.collect()),
        };
        Some(Outline { span, shape })
    }
}

/// The `-` that opens the list item at `item`.
pub fn dash_before(text: &str, item: usize) -> Option<usize> {
    let opens_a_line = |dash: &usize| text[line_start(text, *dash)..*dash].chars().all(|c| c == ' ' || c == '-');
    text[..item].rmatch_indices('-').map(|(dash, _)| dash).find(opens_a_line)
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

/// Just past the newline.
pub fn line_end(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |newline| at + newline + 1)
}
