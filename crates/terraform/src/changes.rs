//! Reads Terraform's JSON plan into changes that people may see.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use towpath_core::digest::Hasher;
use towpath_core::object::{Object, each_string};
use towpath_core::redact::Redactor;
use towpath_core::wording::list;
use towpath_crds::Hold;

const MAX_VALUE_LENGTH: usize = 200;
const MAX_DETAILS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Replace,
    Destroy,
    /// The resource is removed from the state, but not destroyed.
    Forget,
    Import,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResourceChange {
    pub address: String,
    pub action: Action,
    /// A line for each attribute that changes, sensitive values hidden.
    pub details: Vec<String>,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // These words are part of a hold's id, so they must not change.
        f.pad(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Replace => "replace",
            Self::Destroy => "destroy",
            Self::Forget => "forget",
            Self::Import => "import",
        })
    }
}

impl fmt::Display for ResourceChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.action, self.address)
    }
}

impl ResourceChange {
    pub fn destroys(&self) -> bool {
        matches!(self.action, Action::Replace | Action::Destroy)
    }
}

/// Makes the redactor mask the plan's sensitive values, since a provider may copy one into an unmarked attribute.
pub fn teach(plan: &Value, redactor: &mut Redactor) {
    fn marked(value: &Value, marks: &Value, redactor: &mut Redactor) {
        match marks {
            Value::Bool(true) => each_string(value, &mut |text| redactor.learn_lines(text)),
            Value::Object(marks) => {
                for (key, marks) in marks {
                    marked(&value[key], marks, redactor);
                }
            }
            Value::Array(marks) => {
                for (index, marks) in marks.iter().enumerate() {
                    marked(&value[index], marks, redactor);
                }
            }
            _ => {}
        }
    }
    for (name, variable) in plan.entries("/configuration/root_module/variables") {
        marked(&plan["variables"][name]["value"], &variable["sensitive"], redactor);
    }
    let changes = plan.items("/resource_changes").iter().map(|resource| &resource["change"]);
    for change in changes.chain(plan.entries("/output_changes").map(|(_, change)| change)) {
        marked(&change["before"], &change["before_sensitive"], redactor);
        marked(&change["after"], &change["after_sensitive"], redactor);
    }
}

/// Returns the plan's changes, and a hold if any of them needs confirming.
/// `subject` names the state and the module, so that a hold's id stands for this plan alone.
pub fn read(
    plan: &Value,
    redactor: &Redactor,
    subject: &str,
    is_restored: bool,
) -> (Vec<ResourceChange>, Option<Hold>) {
    let mut changes = Vec::new();
    let mut hasher = Hasher::default();
    hasher.part(subject);
    for resource in plan.items("/resource_changes") {
        let change = &resource["change"];
        let Some(action) = action_of(change) else { continue };
        let mut details = Vec::new();
        if matches!(action, Action::Create | Action::Update | Action::Replace) {
            let sides =
                ["before", "after", "before_sensitive", "after_sensitive", "after_unknown"].map(|side| &change[side]);
            compare("", sides, redactor, &mut details);
        }
        let address = redactor.text(resource.text("/address"));
        hasher.part(&address).part(action.to_string()).json(&change["before"]["id"]);
        for line in &details {
            hasher.part(line);
        }
        if details.len() > MAX_DETAILS {
            details.splice(MAX_DETAILS.., [format!("… and {} more", details.len() - MAX_DETAILS)]);
        }
        changes.push(ResourceChange { address, action, details });
    }
    let held: Vec<&ResourceChange> = changes.iter().filter(|change| is_restored || change.destroys()).collect();
    if held.is_empty() {
        return (changes, None);
    }
    let caveat = if is_restored { ", from a restored state that may lack what was done since its backup" } else { "" };
    let reason = format!("would {}{caveat}", list(&held, 4));
    (changes, Some(Hold { id: hasher.finish().short(10), reason, steps: Vec::new() }))
}

/// Returns `None` for a resource that stays as it is.
fn action_of(change: &Value) -> Option<Action> {
    let has = |action: &str| change.items("/actions").contains(&action.into());
    if has("create") && has("delete") {
        Some(Action::Replace)
    } else if has("create") {
        Some(Action::Create)
    } else if has("delete") {
        Some(Action::Destroy)
    } else if has("update") {
        Some(Action::Update)
    } else if has("forget") {
        Some(Action::Forget)
    } else if change["importing"].is_object() {
        Some(Action::Import)
    } else {
        None
    }
}

/// The value before and after, the marks of what is sensitive in each, and the marks of what is not known yet.
type Sides<'a> = [&'a Value; 5];

/// Adds a line for each attribute under `path` that the plan changes.
fn compare(path: &str, sides: Sides, redactor: &Redactor, lines: &mut Vec<String>) {
    let [before, after, hides_before, hides_after, is_unknown] = sides;
    let is_hidden = *hides_before == true || *hides_after == true;
    let is_whole = is_hidden || *is_unknown == true;
    let are = |is: fn(&Value) -> bool| {
        !is_whole && (is(before) || is(after)) && [before, after].iter().all(|side| is(side) || side.is_null())
    };
    if are(Value::is_object) {
        let keys: BTreeSet<&String> =
            [before, after, is_unknown].into_iter().flat_map(|side| side.entries("")).map(|(key, _)| key).collect();
        for key in keys {
            compare(format!("{path}.{key}").trim_start_matches('.'), sides.map(|side| &side[key]), redactor, lines);
        }
        return;
    }
    if are(Value::is_array) {
        for index in 0..before.items("").len().max(after.items("").len()) {
            compare(&format!("{path}[{index}]"), sides.map(|side| &side[index]), redactor, lines);
        }
        return;
    }
    let shown = |value: &Value, marks: &Value| {
        if is_hidden || marks.to_string().contains("true") {
            return "(sensitive)".to_owned();
        }
        let text = redactor.text(&value.to_string());
        if text.chars().count() > MAX_VALUE_LENGTH { format!("{text:.MAX_VALUE_LENGTH$}…") } else { text }
    };
    let path = redactor.text(path);
    if *is_unknown == true {
        if !before.is_null() {
            lines.push(format!("~ {path}: {} -> (known after apply)", shown(before, hides_before)));
        }
        return;
    }
    if before == after {
        return;
    }
    if before.is_null() {
        lines.push(format!("+ {path}: {}", shown(after, hides_after)));
    } else if after.is_null() {
        lines.push(format!("- {path}: {}", shown(before, hides_before)));
    } else {
        lines.push(format!("~ {path}: {} -> {}", shown(before, hides_before), shown(after, hides_after)));
    }
}
