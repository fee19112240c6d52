//! What a render reads in the place of encrypted files and values: the plain text, or stand-ins for it.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::encrypted_file::EncryptedFile;
use towpath_config::{SourceFile, encrypted, to_label};
use towpath_core::digest::Digest;
use towpath_core::object::{Object, each_string};
use towpath_crds::API_VERSION;
use towpath_git::Blob;

/// A stand-in is this prefix and seven digits of a hash, which makes both a valid name and valid Base64.
pub const STAND_IN: &str = "encrypted";
/// The kind that stands in for an object whose own kind or name cannot be read.
pub const UNKNOWN_KIND: &str = "Undecrypted";

pub struct Plaintext {
    pub bytes: Vec<u8>,
    /// Each document corresponds to the encrypted document at the same index.
    pub documents: Vec<Value>,
}

#[derive(Clone, Default)]
pub struct Replacements {
    /// The replacement for each encrypted file, by that file's digest.
    files: HashMap<Digest, Blob>,
    /// The replacement for each encrypted value, by its ciphertext, which is what merged values hold.
    values: HashMap<String, Value>,
    texts: BTreeSet<String>,
}

impl Replacements {
    pub fn file(&self, file: &SourceFile) -> SourceFile {
        let blob = self.files.get(&file.blob.digest).unwrap_or(&file.blob).clone();
        SourceFile { path: file.path.clone(), blob }
    }

    pub fn files(&self, files: &[SourceFile]) -> Vec<SourceFile> {
        files.iter().map(|file| self.file(file)).collect()
    }

    pub fn replaces(&self, file: &SourceFile) -> bool {
        self.files.contains_key(&file.blob.digest)
    }

    pub fn value(&self, ciphertext: &str) -> Option<&Value> {
        self.values.get(ciphertext)
    }

    /// Whether a value got into the object without being replaced.
    pub(super) fn has_ciphertext_in(&self, object: &Value) -> bool {
        let text = object.to_string();
        let mut ciphertexts =
            text.match_indices(encrypted::OPENING).filter_map(|(at, _)| text[at..].split_inclusive(']').next());
        ciphertexts.any(|ciphertext| self.values.contains_key(ciphertext))
    }

    /// The secret values as text, with each line of those that have several.
    pub fn texts(&self) -> Vec<String> {
        self.texts.iter().cloned().collect()
    }

    pub(super) fn add_plain(&mut self, digest: Digest, sealed: &EncryptedFile, plain: &Plaintext) {
        self.files.insert(digest, Blob::new(&plain.bytes));
        for (sealed, plain) in sealed.documents.iter().zip(&plain.documents) {
            self.add_values(sealed, plain);
            replace(&mut with_identity(sealed, plain), plain, &mut |_, value| {
                let text = value.to_text();
                if !value.is_boolean() {
                    self.texts.extend(text.lines().chain([&*text]).map(str::to_owned));
                }
                Value::Null
            });
        }
    }

    fn add_values(&mut self, sealed: &Value, plain: &Value) {
        replace(&mut sealed.clone(), plain, &mut |ciphertext, value| {
            self.values.insert(ciphertext.to_owned(), value.clone());
            Value::Null
        });
    }

    /// Replaces the file's encrypted values with stand-ins. If the plain text is known, kinds, names and booleans keep
    /// their real values, so that the same objects are rendered.
    pub(super) fn add_stand_ins(
        &mut self,
        digest: Digest,
        sealed: &EncryptedFile,
        plain: Option<&Plaintext>,
        is_patch: bool,
    ) {
        let mut documents = Vec::new();
        for (index, original) in sealed.documents.iter().enumerate() {
            let plain = plain.and_then(|plain| plain.documents.get(index)).unwrap_or(&Value::Null);
            self.add_values(original, plain);
            let mut document = with_identity(original, plain);
            let mut is_unknown = false;
            if is_object(original) {
                for pointer in ["/apiVersion", "/kind", "/metadata/name", "/target"] {
                    each_string(document.at(pointer), &mut |text| is_unknown |= encrypted::is_ciphertext(text));
                }
            }
            replace(&mut document, plain, &mut |ciphertext, value| {
                let stand_in = stand_in(ciphertext, value);
                self.values.insert(ciphertext.to_owned(), stand_in.clone());
                stand_in
            });
            if is_unknown {
                let file = to_label(sealed.path.rsplit('/').next().unwrap_or(""));
                let name = format!("{file}-{}", Digest::of(format!("{} {index}", sealed.path)).short(6));
                let metadata = json!({"name": name});
                document =
                    json!({"apiVersion": API_VERSION, "kind": UNKNOWN_KIND, "metadata": metadata, "of": document});
            }
            // A patch whose target is still encrypted cannot be applied.
            if !(is_unknown && is_patch) {
                documents.push(document);
            }
        }
        self.files.insert(digest, Blob::new(sealed.format.text(&documents).as_bytes()));
    }
}

/// Whether it is a Kubernetes object, or a patch for one.
fn is_object(document: &Value) -> bool {
    let has = |keys: [&str; 2]| keys.iter().all(|key| !document[key].is_null());
    has(["kind", "metadata"]) || has(["apiVersion", "kind"]) || has(["target", "patch"])
}

/// Returns the encrypted document with the fields that identify it taken from `plain`. SOPS encrypts even a manifest's
/// kind and name unless told otherwise, and a plan needs those.
fn with_identity(sealed: &Value, plain: &Value) -> Value {
    let mut document = sealed.clone();
    if !is_object(sealed) {
        return document;
    }
    let is_directive =
        |key: &&String| ["towpath.dev/", "argocd.argoproj.io/", "helm.sh/"].iter().any(|start| key.starts_with(start));
    let directives = plain.entries("/metadata/annotations").map(|(key, _)| key).filter(is_directive);
    let directives =
        directives.map(|key| format!("/metadata/annotations/{}", towpath_core::object::escape_segment(key)));
    let own = ["/apiVersion", "/kind", "/type", "/target"].map(str::to_owned);
    let metadata = ["name", "generateName", "namespace", "labels"].map(|key| format!("/metadata/{key}"));
    for pointer in own.into_iter().chain(metadata).chain(directives) {
        if let Some(place) = document.pointer_mut(&pointer)
            && let Some(value) = plain.pointer(&pointer)
        {
            *place = value.clone();
        }
    }
    if let Some(Value::Array(items)) = document.get_mut("items") {
        for (item, plain) in items.iter_mut().zip(plain.items("/items")) {
            *item = with_identity(item, plain);
        }
    }
    document
}

/// Replaces each ciphertext with the result of `by`, which gets the ciphertext and what `plain` has in its place.
fn replace(sealed: &mut Value, plain: &Value, by: &mut impl FnMut(&str, &Value) -> Value) {
    match sealed {
        Value::String(text) if encrypted::is_ciphertext(text) => *sealed = by(text, plain),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                replace(item, &plain[index], by);
            }
        }
        Value::Object(map) => {
            for (key, item) in map {
                replace(item, &plain[key], by);
            }
        }
        _ => {}
    }
}

/// Returns a different value of the same type. A boolean is kept, since the opposite would render other objects.
fn stand_in(ciphertext: &str, plain: &Value) -> Value {
    match ciphertext.rsplit_once(",type:").map_or("", |(_, kind)| kind) {
        "bool]" => plain.as_bool().unwrap_or(false).into(),
        "int]" | "float]" => if *plain == 1 { 2 } else { 1 }.into(),
        _ => format!("{STAND_IN}{:.7}", Digest::of(ciphertext).short(8)).into(),
    }
}
