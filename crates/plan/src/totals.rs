//! A plan in numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::ServicePlan;
use towpath_core::object::ServiceId;
use towpath_core::wording::count;
use towpath_crds::events::Verb;
use towpath_terraform::Action;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    objects: BTreeMap<Verb, usize>,
    resources: BTreeMap<Action, usize>,
    pub holds: usize,
    /// This includes the stages' own objects and the pools, so that a script which tests it misses no failure.
    failed_services: usize,
    #[serde(skip)]
    failures: Vec<String>,
    /// How many services get a new version that changes no object.
    #[serde(skip)]
    versions: usize,
    #[serde(skip)]
    pub has_changes: bool,
}

impl Totals {
    pub fn of<'a>(services: impl IntoIterator<Item = &'a ServicePlan>) -> Self {
        let mut totals = Self::default();
        let mut holds = BTreeSet::new();
        let mut failed = Vec::new();
        for service in services {
            holds.extend(service.holds.iter().map(|hold| (&hold.id, &hold.reason)));
            if service.has_errors() {
                failed.push(ServiceId::new(&service.stage, &service.service));
                continue;
            }
            for (verb, _) in service.visible() {
                *totals.objects.entry(verb).or_default() += 1;
            }
            for change in &service.resources {
                *totals.resources.entry(change.action).or_default() += 1;
            }
            let is_new = service.live_version != service.version && !service.version.is_empty();
            totals.versions += usize::from(is_new && service.visible().next().is_none());
            totals.has_changes |= service.has_changes();
        }
        Self { holds: holds.len(), failed_services: failed.len(), failures: count_failures(&failed), ..totals }
    }
}

/// `2 services failed`, and the like for what a user would not call a service.
pub fn count_failures<'a>(failed: impl IntoIterator<Item = &'a ServiceId>) -> Vec<String> {
    let (pools, staged): (Vec<_>, Vec<_>) = failed.into_iter().partition(|id| id.stage.is_empty());
    let stages = staged.iter().filter(|id| id.is_stage()).count();
    let services = staged.len() - stages;
    let mut parts = Vec::new();
    if services > 0 {
        parts.push(format!("{} failed", count(services, "service")));
    }
    if stages > 0 {
        parts.push(format!("the objects of {} failed", count(stages, "stage")));
    }
    if !pools.is_empty() {
        parts.push("the pools failed".to_owned());
    }
    parts
}

/// Writes a summary such as `2 to update, 1 hold`. It writes nothing for a plan without changes.
impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<String> = self.objects.iter().map(|(verb, number)| format!("{number} to {verb}")).collect();
        for (action, number) in &self.resources {
            parts.push(format!("{} to {action}", count(*number, "resource")));
        }
        if self.versions > 0 {
            parts.push(format!("{} with the same objects", count(self.versions, "new version")));
        }
        if self.holds > 0 {
            parts.push(count(self.holds, "hold"));
        }
        parts.extend(self.failures.iter().cloned());
        if parts.is_empty() && self.has_changes {
            parts.push("only records change".to_owned());
        }
        f.write_str(&parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use towpath_core::problem::Problem;

    #[test]
    fn a_stages_own_objects_and_the_pools_are_not_called_services() {
        let failed = |(stage, service): (&str, &str)| ServicePlan {
            problems: vec![Problem::new("it is broken")],
            ..ServicePlan::of(&ServiceId::new(stage, service))
        };
        let plans = [("dev", "web"), ("dev", ""), ("", "")].map(failed);
        let totals = Totals::of(&plans);
        assert_eq!(totals.to_string(), "1 service failed, the objects of 1 stage failed, the pools failed");
        assert_eq!(serde_json::json!(totals)["failedServices"], 3);
    }
}
