//! One encrypted file: its format, and the form in which `sops` may see it.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use towpath_config::{SourceFile, encrypted};
use towpath_core::object::Object;
use towpath_core::problem::{Problem, Result};
use towpath_core::yaml::{self, Duplicates, File, Node};

/// What SOPS needs of its metadata beside the keys.
const SETTINGS: [&str; 11] = [
    "lastmodified",
    "mac",
    "mac_only_encrypted",
    "shamir_threshold",
    "unencrypted_suffix",
    "encrypted_suffix",
    "unencrypted_regex",
    "encrypted_regex",
    "unencrypted_comment_regex",
    "encrypted_comment_regex",
    "version",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Yaml,
    Json,
    Dotenv,
    /// Any other file, which SOPS wraps in JSON.
    Binary,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Yaml => "yaml",
            Self::Json => "json",
            Self::Dotenv => "dotenv",
            Self::Binary => "binary",
        }
    }

    /// A dotenv file counts as one map, and a binary one as one text.
    pub fn documents(self, bytes: &[u8]) -> Result<Vec<Value>> {
        let text = String::from_utf8_lossy(bytes);
        Ok(match self {
            Self::Binary => vec![json!({"data": text})],
            Self::Dotenv => vec![variables(&text).map(|(key, value)| (key, value.replace("\\n", "\n"))).collect()],
            _ => File::new("", bytes)?.documents(Duplicates::Refuse)?.iter().map(Node::to_json).collect(),
        })
    }

    pub fn text(self, documents: &[Value]) -> String {
        let one = |document: &Value| match self {
            Self::Yaml => format!("---\n{}", yaml::to_string(document)),
            Self::Json => format!("{document:#}\n"),
            Self::Binary => document.text("/data").to_owned(),
            Self::Dotenv => {
                let line = |(key, value): (&String, &Value)| format!("{key}={}\n", value.text("").replace('\n', "\\n"));
                document.entries("").map(line).collect()
            }
        };
        documents.iter().map(one).collect()
    }
}

fn variables(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='))
}

pub struct EncryptedFile {
    pub path: String,
    pub format: Format,
    pub text: String,
    /// Without SOPS's metadata.
    pub documents: Vec<Value>,
    metadata: Value,
    /// The top-level keys of the first document, in the order that the MAC covers.
    order: Vec<String>,
}

impl EncryptedFile {
    /// Parses a SOPS file. Returns `None` for a file that only mentions or embeds ciphertext.
    pub fn read(source: &SourceFile) -> Result<Option<Self>> {
        let path = source.path.clone();
        let file = source.text()?;
        let text = String::from_utf8_lossy(&source.clone().normalised().blob.bytes).into_owned();
        let is_document = towpath_config::is_document(&path);
        if !is_document && text.lines().any(|line| line.starts_with("sops_mac=")) {
            let own: Value = variables(&text).filter(|(key, _)| !key.starts_with("sops_")).collect();
            return Ok(Some(Self {
                path,
                format: Format::Dotenv,
                text,
                documents: vec![own],
                metadata: Value::Null,
                order: Vec::new(),
            }));
        }
        if text.lines().any(|line| line == "[sops]") {
            return Err(Problem::new("Towpath does not decrypt SOPS's INI format")
                .in_file(&path)
                .hint("encrypt it with `--input-type binary --output-type binary`"));
        }
        let nodes = match file.documents(Duplicates::Refuse) {
            Err(problem) if text.lines().any(|line| line == "sops:") => return Err(problem),
            nodes => nodes.unwrap_or_default(),
        };
        let mut documents: Vec<Value> = nodes.iter().map(Node::to_json).collect();
        if documents.iter().any(|document| document["kind"] == "SopsSecret") {
            return Ok(None);
        }
        let Some(metadata) = documents.first().filter(|first| encrypted::is_encrypted(first)) else {
            return nodes.iter().find_map(first_ciphertext).map_or(Ok(None), |node| {
                Err(Problem::new("this value is encrypted, but the file's first document has no `sops` section")
                    .at(file.locate(node))
                    .hint("restore the file, and change it only with `sops edit`"))
            });
        };
        let metadata = metadata["sops"].clone();
        let keys = nodes.first().into_iter().flat_map(Node::entries).filter_map(|(key, _)| key.as_typed());
        let order: Vec<String> = keys.map(str::to_owned).collect();
        let format = if !text.trim_start().starts_with('{') {
            Format::Yaml
        } else if !is_document && order == ["data", "sops"] {
            Format::Binary
        } else {
            Format::Json
        };
        for document in &mut documents {
            encrypted::strip_metadata(document);
        }
        Ok(Some(Self { path, format, text, documents, metadata, order }))
    }

    /// Returns the file with metadata that names its age keys and no other keys. The metadata is written anew, and not
    /// filtered, so that text which SOPS parses differently from Towpath cannot bring a key service back. A YAML file
    /// gets the metadata as an extra first document.
    pub fn with_only_age_keys(&self) -> Result<String> {
        let age = |holder: &Value| -> Value {
            let key = |key: &Value| json!({"recipient": key.text("/recipient"), "enc": key.text("/enc")});
            holder.items("/age").iter().map(key).collect()
        };
        let is_setting = |(key, _): &(&String, &Value)| SETTINGS.contains(&key.as_str());
        let settings = self.metadata.entries("").filter(is_setting).map(|(key, value)| (key, value.clone()));
        let mut metadata: Value = settings.collect();
        match self.metadata.items("/key_groups") {
            [] => metadata["age"] = age(&self.metadata),
            groups => metadata["key_groups"] = groups.iter().map(|group| json!({"age": age(group)})).collect(),
        }
        Ok(match self.format {
            Format::Yaml => {
                let has_marker = self.text.lines().find(|line| !line.trim().is_empty()) == Some("---");
                let marker = if has_marker { "" } else { "---\n" };
                format!("{}{marker}{}", yaml::to_string(&json!({"sops": metadata})), self.text)
            }
            Format::Dotenv => {
                self.text.lines().filter(|line| is_for_age_alone(line)).map(|line| format!("{line}\n")).collect()
            }
            Format::Json | Format::Binary => {
                let raw: BTreeMap<String, &RawValue> = serde_json::from_str(&self.text).map_err(|error| {
                    Problem::new(format!("line {} is not JSON", error.line())).in_file(&self.path).hint("restore it")
                })?;
                let own = self.order.iter().filter(|key| key.to_uppercase() != "SOPS");
                let own: String = own.filter_map(|key| Some(format!("{}:{},", json!(key), raw.get(key)?))).collect();
                format!("{{{own}\"sops\":{metadata}}}")
            }
        })
    }
}

fn first_ciphertext(node: &Node) -> Option<&Node> {
    let mut children = node.items().iter().chain(node.entries().iter().map(|(_, value)| value));
    if node.as_typed().is_some_and(encrypted::is_ciphertext) { Some(node) } else { children.find_map(first_ciphertext) }
}

/// A dotenv file has its metadata flattened, as in `sops_age__list_0__map_enc`.
fn is_for_age_alone(line: &str) -> bool {
    let key = line.split('=').next().unwrap_or("");
    let shape: String = key.chars().filter(|c| !c.is_ascii_digit()).collect();
    let Some(name) = shape.strip_prefix("sops_") else { return !key.trim().to_uppercase().starts_with("SOPS_") };
    let in_group = name.strip_prefix("key_groups__list___map_").unwrap_or(name);
    SETTINGS.contains(&name) || matches!(in_group, "age__list___map_enc" | "age__list___map_recipient")
}
