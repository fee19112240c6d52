//! What a plan may do while an API that the service's chart asks about is registered but unavailable.
//!
//! Helm then renders the chart as if the API did not exist, so the render cannot be trusted. Nothing is pruned, and
//! only objects that render as they did before are applied.

use super::Planner;
use towpath_core::object::Object;
use towpath_core::problem::Problem;

impl Planner<'_> {
    /// The first API group whose outage may have changed the render.
    pub(super) fn unavailable_api(&self) -> Option<&String> {
        self.input.wanted?.1.unavailable_groups.first()
    }

    /// Why changes have to wait, if they do.
    pub(super) fn unavailable_api_problem(&self) -> Option<Problem> {
        let (_, rendered) = self.input.wanted?;
        // A first install has nothing to lose, unless it is a rename. It is rendered again when the API answers.
        let status = &self.input.record.status;
        if status.inputs.is_empty() && status.replaces.is_empty() {
            return None;
        }
        // The change may be the fix for the API's own server.
        let provides = |group: &str| {
            let mut objects = rendered.objects.iter().map(|object| &object.value);
            objects.any(|object| object.text("/kind") == "APIService" && object.text("/spec/group") == group)
        };
        let group = rendered.unavailable_groups.iter().find(|group| !provides(group))?;
        let problem =
            Problem::new(format!("the chart asks about the API {group}, which is registered but unavailable"));
        Some(
            problem
                .hint("fix that API's server, or delete its APIService; `kubectl get apiservices` says more")
                .transient(),
        )
    }
}
