//! A plan in numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::ServicePlan;
use crate::events::Verb;
use crate::terraform::Action;
use crate::wording::count;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    objects: BTreeMap<Verb, usize>,
    resources: BTreeMap<Action, usize>,
    pub holds: usize,
    failed_services: usize,
    /// How many services get a new version that changes no object.
    #[serde(skip)]
    versions: usize,
    #[serde(skip)]
    pub has_changes: bool,
}

impl Totals {
    pub fn of<'a>(services: impl IntoIterator<Item = &'a ServicePlan>) -> Self {
        let (mut totals, mut holds) = (Self::default(), BTreeSet::new());
        for service in services {
            holds.extend(service.holds.iter().map(|hold| (&hold.id, &hold.reason)));
            if service.has_errors() {
                totals.failed_services += 1;
                continue;
            }
            service.visible().for_each(|(verb, _)| *totals.objects.entry(verb).or_default() += 1);
            service.resources.iter().for_each(|change| *totals.resources.entry(change.action).or_default() += 1);
            let is_new = service.live_version != service.version && !service.version.is_empty();
            totals.versions += usize::from(is_new && service.visible().next().is_none());
            totals.has_changes |= service.has_changes();
        }
        Self { holds: holds.len(), ..totals }
    }
}

/// `2 to update, 1 hold`, or nothing.
impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts: Vec<String> = self.objects.iter().map(|(verb, number)| format!("{number} to {verb}")).collect();
        parts.extend(
            self.resources.iter().map(|(action, number)| format!("{} to {action}", count(*number, "resource"))),
        );
        parts.extend(
            (self.versions > 0).then(|| format!("{} with the same objects", count(self.versions, "new version"))),
        );
        parts.extend((self.holds > 0).then(|| count(self.holds, "hold")));
        parts.extend((self.failed_services > 0).then(|| format!("{} failed", count(self.failed_services, "service"))));
        parts.extend((parts.is_empty() && self.has_changes).then(|| "only records change".to_owned()));
        f.write_str(&parts.join(", "))
    }
}
