//! Reads a document into a Rust type: text stays as typed, and every unknown key is reported.

use std::cell::RefCell;
use std::fmt::Display;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::{Content, File, Node};
use crate::problem::{Problem, Severity};
use crate::wording::suggest;

#[derive(Clone, Copy)]
pub enum UnknownKeys {
    Refuse,
    Warn,
}

impl File {
    /// `None` if the document does not fit the type. Unknown keys add to `problems` but still give a value.
    pub fn read<T: DeserializeOwned>(
        &self,
        node: &Node,
        unknown: UnknownKeys,
        problems: &mut Vec<Problem>,
    ) -> Option<T> {
        let strays = RefCell::new(Vec::new());
        let result = T::deserialize(Reader { node, strays: &strays });
        // Each location costs a pass over the file.
        for (key, known) in strays.into_inner().into_iter().take(50) {
            let name = key.as_typed().unwrap_or("");
            let severity = if matches!(unknown, UnknownKeys::Warn) { Severity::Warning } else { Severity::Error };
            let problem = Problem { severity, ..Problem::new(format!("unknown key `{name}`")) };
            problems.push(problem.at(self.locate(key)).hint(suggest(name, known.iter().copied(), "keys here")));
        }
        let mismatch = |error: Mismatch| {
            let (line, column) = error.place.unwrap_or((node.line, node.column));
            let hint =
                error.hint.unwrap_or_else(|| "compare it with the manual, or the file's schema in schemas/".to_owned());
            problems.push(Problem::new(error.message).at(self.place(line, column)).hint(hint));
        };
        result.map_err(mismatch).ok()
    }
}

#[derive(Debug)]
struct Mismatch {
    message: String,
    hint: Option<String>,
    place: Option<(u32, u32)>,
}

impl Mismatch {
    fn near(self, node: &Node) -> Self {
        Self { place: self.place.or(Some((node.line, node.column))), ..self }
    }
}

impl Display for Mismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Mismatch {}

impl de::Error for Mismatch {
    fn custom<T: Display>(message: T) -> Self {
        Self { message: message.to_string(), hint: None, place: None }
    }

    fn missing_field(field: &'static str) -> Self {
        Self { hint: Some(format!("add `{field}:`")), ..Self::custom(format!("`{field}` is missing")) }
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        let hint = Some(suggest(variant, expected.iter().copied(), "choices"));
        Self { hint, ..Self::custom(format!("`{variant}` is not a choice here")) }
    }
}

type Strays<'a> = RefCell<Vec<(&'a Node, &'static [&'static str])>>;

#[derive(Clone, Copy)]
struct Reader<'a, 's> {
    node: &'a Node,
    strays: &'s Strays<'a>,
}

impl<'a> Reader<'a, '_> {
    fn expected(&self, what: &str, example: &str) -> Mismatch {
        let found = match self.node.content {
            Content::Null => "nothing",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
            _ => "a single value",
        };
        let message = format!("expected {what}, found {found}");
        Mismatch { message, hint: Some(format!("write {example}")), place: None }.near(self.node)
    }

    fn read<'de, S: DeserializeSeed<'de>>(&self, node: &'a Node, seed: S) -> Result<S::Value, Mismatch> {
        seed.deserialize(Reader { node, strays: self.strays }).map_err(|error| error.near(node))
    }

    fn visit_entries<'de, V: Visitor<'de>>(
        self,
        known: Option<&'static [&'static str]>,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        if !matches!(self.node.content, Content::Map(_) | Content::Null) {
            return Err(self.expected("a map", "`key: value` lines, with a space after the colon"));
        }
        let mut entries = Vec::new();
        for entry @ (key, value) in self.node.entries() {
            match known {
                Some(known) if !known.contains(&key.as_typed().unwrap_or("")) => {
                    self.strays.borrow_mut().push((key, known));
                }
                // A field with nothing after its colon counts as left out.
                Some(_) if matches!(value.content, Content::Null) => {}
                _ => entries.push(entry),
            }
        }
        visitor.visit_map(Entries { reader: self, entries: entries.into_iter(), value: self.node })
    }
}

impl<'de> de::Deserializer<'de> for Reader<'_, '_> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.node.to_json().deserialize_any(visitor).map_err(de::Error::custom)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_str(self.node.as_typed().ok_or_else(|| self.expected("text", "one value after the colon"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if matches!(self.node.content, Content::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match &self.node.content {
            Content::List(items) => visitor.visit_seq(Items { reader: self, items: items.iter() }),
            _ => Err(self.expected("a list", "`[a, b]`, or a line that starts with `- ` for each item")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.visit_entries(None, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.visit_entries(Some(fields), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let name = self.node.as_typed().ok_or_else(|| self.expected("a word", &variants.join(" or ")))?;
        visitor.visit_enum(name.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct ignored_any
    }
}

struct Items<'a, 's> {
    reader: Reader<'a, 's>,
    items: std::slice::Iter<'a, Node>,
}

impl<'de> de::SeqAccess<'de> for Items<'_, '_> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        self.items.next().map(|item| self.reader.read(item, seed)).transpose()
    }
}

struct Entries<'a, 's> {
    reader: Reader<'a, 's>,
    entries: std::vec::IntoIter<&'a (Node, Node)>,
    value: &'a Node,
}

impl<'de> de::MapAccess<'de> for Entries<'_, '_> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = value;
        self.reader.read(key, seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        self.reader.read(self.value, seed)
    }
}
