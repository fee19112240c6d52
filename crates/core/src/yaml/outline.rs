//! Where each node of a file starts and ends, which editing in place needs and reading does not.

use std::ops::Range;

use serde_saphyr::granit_parser::{Event, Parser, Span, StrInput};

pub struct Outline {
    /// The span counts bytes. It is empty for a value that is left out.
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
    /// Outlines the documents that are not empty. The text must be known to parse within the limits.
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

    /// Returns whether the node is written in flow style, which means in brackets or braces.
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
            let is_map_value = is_map && children.len() % 2 == 1;
            if is_map_value
                && child.span.is_empty()
                && let Some(key) = children.last()
            {
                let after_colon = key.span.end + self.text[key.span.end..].find(':')? + 1;
                child.span = after_colon..after_colon;
            }
            children.push(child);
        };
        let opening_bracket = if is_map { '{' } else { '[' };
        let span = if self.text.get(range.start..)?.starts_with(opening_bracket) {
            range.start..closing.start + 1
        } else if is_map {
            children.first()?.span.start..children.last()?.span.end
        } else {
            dash_before(self.text, children.first()?.span.start)?..children.last()?.span.end
        };
        // Callers slice the text by this span, so it must be a valid range of it.
        self.text.get(span.clone())?;
        if !is_map {
            return Some(Outline { span, shape: Shape::List(children) });
        }
        let mut children = children.into_iter();
        let mut entries = Vec::new();
        while let Some(key) = children.next()
            && let Some(value) = children.next()
        {
            entries.push((key, value));
        }
        Some(Outline { span, shape: Shape::Map(entries) })
    }
}

/// Returns the offset of the `-` that opens the list item at offset `item`.
pub fn dash_before(text: &str, item: usize) -> Option<usize> {
    let opens_a_line = |dash: &usize| text[line_start(text, *dash)..*dash].chars().all(|c| c == ' ' || c == '-');
    text[..item].rmatch_indices('-').map(|(dash, _)| dash).find(opens_a_line)
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

/// Returns the offset just past the newline that ends the line at `at`.
pub fn line_end(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |newline| at + newline + 1)
}
