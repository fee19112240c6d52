//! Reads a document into a Rust type: text stays as typed, and every unknown key is reported.

use std::cell::RefCell;
use std::fmt::Display;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::{Content, File, Node};
use crate::problem::{Problem, Severity};
use crate::wording::suggest;

const MAX_UNKNOWN_KEYS_REPORTED: usize = 50;

#[derive(Clone, Copy)]
pub enum UnknownKeys {
    Refuse,
    Warn,
}

impl File {
    /// Deserializes `node`, or returns `None` if it does not fit the type. Unknown keys add to `problems` but still
    /// give a value.
    pub fn read<T: DeserializeOwned>(
        &self,
        node: &Node,
        unknown: UnknownKeys,
        problems: &mut Vec<Problem>,
    ) -> Option<T> {
        let unknown_keys = RefCell::new(Vec::new());
        let result = T::deserialize(NodeDeserializer { node, unknown_keys: &unknown_keys });
        // Only the first keys are reported, because each location costs a pass over the file.
        for (key, known) in unknown_keys.into_inner().into_iter().take(MAX_UNKNOWN_KEYS_REPORTED) {
            let name = key.as_typed().unwrap_or("");
            let severity = if matches!(unknown, UnknownKeys::Warn) { Severity::Warning } else { Severity::Error };
            let problem = Problem { severity, ..Problem::new(format!("unknown key `{name}`")) };
            problems.push(problem.at(self.locate(key)).hint(suggest(name, known.iter().copied(), "keys here")));
        }
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let (line, column) = error.position.unwrap_or((node.line, node.column));
        let hint =
            error.hint.unwrap_or_else(|| "compare it with the manual, or the file's schema in schemas/".to_owned());
        problems.push(Problem::new(error.message).at(self.place(line, column)).hint(hint));
        None
    }
}

#[derive(Debug)]
struct DeserializeError {
    message: String,
    hint: Option<String>,
    position: Option<(u32, u32)>,
}

impl DeserializeError {
    fn or_at(self, node: &Node) -> Self {
        Self { position: self.position.or(Some((node.line, node.column))), ..self }
    }
}

impl Display for DeserializeError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for DeserializeError {}

impl de::Error for DeserializeError {
    fn custom<T: Display>(message: T) -> Self {
        Self { message: message.to_string(), hint: None, position: None }
    }

    fn missing_field(field: &'static str) -> Self {
        Self { hint: Some(format!("add `{field}:`")), ..Self::custom(format!("`{field}` is missing")) }
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        let hint = Some(suggest(variant, expected.iter().copied(), "choices"));
        Self { hint, ..Self::custom(format!("`{variant}` is not a choice here")) }
    }
}

/// Collects each unknown key, together with the keys that are allowed in its place.
type UnknownKeyLog<'a> = RefCell<Vec<(&'a Node, &'static [&'static str])>>;

#[derive(Clone, Copy)]
struct NodeDeserializer<'a, 's> {
    node: &'a Node,
    unknown_keys: &'s UnknownKeyLog<'a>,
}

impl<'a> NodeDeserializer<'a, '_> {
    fn expected(&self, what: &str, example: &str) -> DeserializeError {
        let found = match self.node.content {
            Content::Null => "nothing",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
            _ => "a single value",
        };
        let message = format!("expected {what}, found {found}");
        DeserializeError { message, hint: Some(format!("write {example}")), position: None }.or_at(self.node)
    }

    fn read<'de, S: DeserializeSeed<'de>>(&self, node: &'a Node, seed: S) -> Result<S::Value, DeserializeError> {
        seed.deserialize(NodeDeserializer { node, unknown_keys: self.unknown_keys }).map_err(|error| error.or_at(node))
    }

    fn visit_entries<'de, V: Visitor<'de>>(
        self,
        known: Option<&'static [&'static str]>,
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        if !matches!(self.node.content, Content::Map(_) | Content::Null) {
            return Err(self.expected("a map", "`key: value` lines, with a space after the colon"));
        }
        let mut entries = Vec::new();
        for entry @ (key, value) in self.node.entries() {
            match known {
                Some(known) if !known.contains(&key.as_typed().unwrap_or("")) => {
                    self.unknown_keys.borrow_mut().push((key, known));
                }
                // A field with nothing after its colon counts as left out.
                Some(_) if matches!(value.content, Content::Null) => {}
                _ => entries.push(entry),
            }
        }
        visitor.visit_map(EntryAccess { deserializer: self, entries: entries.into_iter(), value: self.node })
    }
}

impl<'de> de::Deserializer<'de> for NodeDeserializer<'_, '_> {
    type Error = DeserializeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        self.node.to_json().deserialize_any(visitor).map_err(de::Error::custom)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        visitor.visit_str(self.node.as_typed().ok_or_else(|| self.expected("text", "one value after the colon"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        if matches!(self.node.content, Content::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        match &self.node.content {
            Content::List(items) => visitor.visit_seq(ListAccess { deserializer: self, items: items.iter() }),
            _ => Err(self.expected("a list", "`[a, b]`, or a line that starts with `- ` for each item")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        self.visit_entries(None, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        self.visit_entries(Some(fields), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
        let name = self.node.as_typed().ok_or_else(|| self.expected("a word", &variants.join(" or ")))?;
        visitor.visit_enum(name.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct ignored_any
    }
}

struct ListAccess<'a, 's> {
    deserializer: NodeDeserializer<'a, 's>,
    items: std::slice::Iter<'a, Node>,
}

impl<'de> de::SeqAccess<'de> for ListAccess<'_, '_> {
    type Error = DeserializeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, DeserializeError> {
        self.items.next().map(|item| self.deserializer.read(item, seed)).transpose()
    }
}

struct EntryAccess<'a, 's> {
    deserializer: NodeDeserializer<'a, 's>,
    entries: std::vec::IntoIter<&'a (Node, Node)>,
    value: &'a Node,
}

impl<'de> de::MapAccess<'de> for EntryAccess<'_, '_> {
    type Error = DeserializeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, DeserializeError> {
        let Some((key, value)) = self.entries.next() else { return Ok(None) };
        self.value = value;
        self.deserializer.read(key, seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, DeserializeError> {
        self.deserializer.read(self.value, seed)
    }
}
