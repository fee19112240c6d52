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

const LONGEST_VALUE: usize = 200;
const MAX_DETAILS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Replace,
    Destroy,
    /// It leaves the state, and stays in the world.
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
        f.pad(&format!("{self:?}").to_lowercase())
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

/// A provider may copy a sensitive value into an attribute that it does not mark.
pub fn teach(plan: &Value, redactor: &mut Redactor) {
    fn marked(value: &Value, marks: &Value, redactor: &mut Redactor) {
        match marks {
            Value::Bool(true) => each_string(value, &mut |text| redactor.learn_lines(text)),
            Value::Object(marks) => marks.iter().for_each(|(key, marks)| marked(&value[key], marks, redactor)),
            Value::Array(marks) => {
                marks.iter().enumerate().for_each(|(index, marks)| marked(&value[index], marks, redactor))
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

/// `subject` names the state and the module, so that a hold's id stands for this plan alone.
pub fn read(
    plan: &Value,
    redactor: &Redactor,
    subject: &str,
    is_restored: bool,
) -> (Vec<ResourceChange>, Option<Hold>) {
    let (mut changes, mut hasher) = (Vec::new(), Hasher::default());
    hasher.part(subject);
    for resource in plan.items("/resource_changes") {
        let change = &resource["change"];
        let has = |action: &str| change.items("/actions").contains(&action.into());
        let action = match (has("create"), has("delete")) {
            (true, true) => Action::Replace,
            (true, _) => Action::Create,
            (_, true) => Action::Destroy,
            _ if has("update") => Action::Update,
            _ if has("forget") => Action::Forget,
            _ if change["importing"].is_object() => Action::Import,
            _ => continue,
        };
        let mut details = Vec::new();
        if matches!(action, Action::Create | Action::Update | Action::Replace) {
            let sides =
                ["before", "after", "before_sensitive", "after_sensitive", "after_unknown"].map(|side| &change[side]);
            compare("", sides, redactor, &mut details);
        }
        let address = redactor.text(resource.text("/address"));
        details
            .iter()
            .fold(hasher.part(&address).part(action.to_string()).json(&change["before"]["id"]), |hasher, line| {
                hasher.part(line)
            });
        if details.len() > MAX_DETAILS {
            details.splice(MAX_DETAILS.., [format!("… and {} more", details.len() - MAX_DETAILS)]);
        }
        changes.push(ResourceChange { address, action, details });
    }
    let held: Vec<&ResourceChange> = changes.iter().filter(|change| is_restored || change.destroys()).collect();
    let doubt = if is_restored { ", from a restored state that may lack what was done since its backup" } else { "" };
    let hold = (!held.is_empty()).then(|| Hold {
        id: hasher.finish().short(10),
        reason: format!("would {}{doubt}", list(&held, 4)),
        steps: Vec::new(),
    });
    (changes, hold)
}

/// The value before and after, the marks of what is sensitive in each, and the marks of what is not known yet.
type Sides<'a> = [&'a Value; 5];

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
        return keys.into_iter().for_each(|key| {
            compare(format!("{path}.{key}").trim_start_matches('.'), sides.map(|side| &side[key]), redactor, lines)
        });
    } else if are(Value::is_array) {
        let length = before.items("").len().max(after.items("").len());
        return (0..length)
            .for_each(|index| compare(&format!("{path}[{index}]"), sides.map(|side| &side[index]), redactor, lines));
    }
    let shown = |value: &Value, marks: &Value| match is_hidden || marks.to_string().contains("true") {
        true => "(sensitive)".to_owned(),
        false => {
            let text = redactor.text(&value.to_string());
            if text.chars().count() > LONGEST_VALUE { format!("{text:.LONGEST_VALUE$}…") } else { text }
        }
    };
    let path = redactor.text(path);
    match (before.is_null(), *is_unknown == true) {
        (true, true) => {}
        (false, true) => lines.push(format!("~ {path}: {} -> (known after apply)", shown(before, hides_before))),
        _ if before == after => {}
        (true, _) => lines.push(format!("+ {path}: {}", shown(after, hides_after))),
        _ if after.is_null() => lines.push(format!("- {path}: {}", shown(before, hides_before))),
        _ => lines.push(format!("~ {path}: {} -> {}", shown(before, hides_before), shown(after, hides_after))),
    }
}
