//! Finds what comes from decrypted values, whatever a template did to them: it differs in a render with stand-ins.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::replacements::{STAND_IN, UNKNOWN_KIND};
use crate::{Declared, Rendered, generated};
use towpath_core::object::{Object, ObjectId, each_string};
use towpath_core::problem::Problem;
use towpath_core::redact::{MASKED_FIELDS, masked_fields};

/// More fields than this would make the annotation too large, so whole sections are masked instead.
const MAX_FIELDS: usize = 200;

/// Annotates each object with the fields that differ in `shadow`, the render with stand-ins. The annotation lets a
/// plan mask those fields even after the value has left Git.
pub fn mark(real: &mut Rendered, shadow: Option<&Rendered>) {
    let in_order: Vec<&Declared> = shadow.into_iter().flat_map(Rendered::all).collect();
    let by_id: HashMap<ObjectId, &Declared> = in_order.iter().map(|object| (object.value.id(), *object)).collect();
    let is_aligned = in_order.len() == real.all().count();
    for (index, object) in real.all_mut().enumerate() {
        // Kustomize names what it generates by a hash of the content.
        let neighbour = in_order.get(index).filter(|other| is_aligned && other.value["kind"] == object.value["kind"]);
        let mut fields = object.generated.clone();
        let counterpart = by_id.get(&object.value.id()).or(neighbour);
        if let Some(other) = counterpart {
            generated::differences(&object.value, &other.value, String::new(), &mut fields);
        }
        let is_vague = |field: &String| matches!(field.as_str(), "" | "/metadata");
        if counterpart.is_none() || fields.len() > MAX_FIELDS || fields.iter().any(is_vague) {
            fields = sections(&object.value);
        }
        let is_secret = object.value.group_kind().is_secret();
        fields.retain(|field| match field.split('/').collect::<Vec<_>>()[..] {
            [_, "data" | "stringData", ..] => !is_secret,
            [_, "apiVersion" | "kind"] | [_, "metadata", "name" | "namespace"] => false,
            _ => true,
        });
        if !fields.is_empty() {
            let fields: BTreeSet<String> = fields.into_iter().chain(masked_fields(&object.value)).collect();
            object.value.set_metadata("annotations", MASKED_FIELDS, &json!(fields).to_string());
        }
    }
}

fn sections(object: &Value) -> Vec<String> {
    let own = object.entries("").map(|(key, _)| key).filter(|key| *key != "metadata");
    let own = own.map(|key| format!("/{}", towpath_core::object::escape_segment(key)));
    let metadata = ["/metadata/annotations", "/metadata/labels"].into_iter().filter(|at| !object.at(at).is_null());
    own.chain(metadata.map(str::to_owned)).collect()
}

/// Hides each message that might quote a secret. A message that the render with stand-ins also gave holds none. Any
/// other could hold one in a form that cannot be masked.
pub fn safe_problems(real: Vec<Problem>, shadow: &[Problem]) -> Vec<Problem> {
    let safe = |mut problem: Problem| {
        if let Some(location) = &mut problem.location {
            location.source = None;
            location.column = None;
        }
        if shadow.iter().any(|other| other.message == problem.message && other.hint == problem.hint) {
            return problem;
        }
        let message = "it does not render with its decrypted values, and the reason is not shown, as it may quote them";
        let hint = match shadow.first() {
            Some(other) => format!("with stand-ins for them: {}", other.message),
            None => "it renders with stand-ins for them, so check them with `sops edit`".to_owned(),
        };
        Problem { message: message.to_owned(), ..problem }.hint(hint)
    };
    let mut problems: Vec<Problem> = real.into_iter().map(safe).collect();
    problems.dedup();
    problems
}

/// Adds a label that no cluster takes, so that nobody who pipes `render` to kubectl replaces a password by its
/// stand-in.
pub fn prevent_apply(rendered: &mut Rendered) {
    let holds_one = |text: &str| {
        text.split(STAND_IN)
            .skip(1)
            .any(|rest| rest.get(..7).is_some_and(|hash| hash.bytes().all(|c| c.is_ascii_hexdigit())))
    };
    for object in rendered.all_mut().map(|object| &mut object.value).filter(|object| object["kind"] != UNKNOWN_KIND) {
        let mut is_stand_in = object.secret_data().values().any(|bytes| holds_one(&String::from_utf8_lossy(bytes)));
        each_string(object, &mut |text| is_stand_in |= holds_one(text));
        if is_stand_in {
            object.set_metadata("labels", "towpath.dev/undecrypted", "do not apply");
        }
    }
}
