//! Finds out from a chart's text which API groups it asks about through `.Capabilities.APIVersions`.

use std::collections::BTreeSet;

const LIST: &str = "APIVersions";

#[derive(Default)]
pub struct ApiChecks {
    /// The groups in calls such as `APIVersions.Has "policy/v1"`.
    literal: BTreeSet<String>,
    /// Some call's argument is computed, so any group that the chart or its values mention may be meant.
    has_computed_argument: bool,
    /// The chart uses the list as a whole.
    reads_whole_list: bool,
    /// Every word with a dot in it.
    mentioned: BTreeSet<String>,
}

impl ApiChecks {
    /// Takes in the text between one `{{` and its `}}`.
    pub fn read_action(&mut self, action: &str) {
        for (at, _) in action.match_indices(LIST) {
            let rest = &action[at + LIST.len()..];
            if action[..at].ends_with(char::is_alphanumeric) || rest.starts_with(char::is_alphanumeric) {
                continue;
            }
            let Some(argument) = rest.strip_prefix(".Has") else {
                self.reads_whole_list = true;
                continue;
            };
            let literal = argument.trim_start().strip_prefix('"');
            if let Some(group) = literal.and_then(|text| text.split(['/', '"']).next()) {
                self.literal.insert(group.to_owned());
            } else {
                self.has_computed_argument = true;
            }
        }
    }

    pub fn read_words(&mut self, text: &str) {
        for word in text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '.' || c == '-')) {
            let may_be_a_group = word.contains('.') && !word.starts_with('.');
            if may_be_a_group && !self.mentioned.contains(word) {
                self.mentioned.insert(word.to_owned());
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.literal.is_empty() && self.are_all_literal()
    }

    pub fn are_all_literal(&self) -> bool {
        !self.has_computed_argument && !self.reads_whole_list
    }

    /// The groups that the chart asks about by name.
    pub fn named_groups(&self) -> impl Iterator<Item = &String> {
        let computed = if self.are_all_literal() { None } else { Some(&self.mentioned) };
        self.literal.iter().chain(computed.into_iter().flatten())
    }

    /// Whether the render may change when this API, such as `policy/v1` or `policy/v1/Eviction`, comes or goes.
    pub fn depend_on(&self, api: &str) -> bool {
        let group = api.split('/').next().unwrap_or(api);
        // A group without a dot is one of Kubernetes' own, which change only with its version.
        !group.contains('.')
            || self.reads_whole_list
            || self.literal.contains(group)
            || (self.has_computed_argument && self.mentioned.contains(group))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_depends_on_the_groups_that_it_may_ask_about() {
        let apis = ["asked.io/v1", "mentioned.io/v1/Kind", "other.io/v1"];
        let cases = [
            ("if .Capabilities.APIVersions.Has \"asked.io/v1/Kind\"", [true, false, false]),
            ("if $.Capabilities.APIVersions.Has (printf \"%s/v1\" .group)", [false, true, false]),
            ("range .Capabilities.APIVersions", [true, true, true]),
            ("$providedAPIVersions := .Values.list", [false, false, false]),
        ];
        for (action, expected) in cases {
            let mut checks = ApiChecks::default();
            checks.read_words("group: mentioned.io");
            checks.read_action(action);
            assert_eq!(apis.map(|api| checks.depend_on(api)), expected, "{action}");
        }
    }
}
