//! Tells whether an object's `replicas` are an autoscaler's to set.

use serde_json::Value;

use super::{Planner, holds};
use towpath_core::object::{GroupKind, Object, ObjectId};
use towpath_core::problem::Result;
use towpath_kube::{Query, Resource};

fn is_autoscaler(kind: &GroupKind) -> bool {
    kind.pair() == ("autoscaling", "HorizontalPodAutoscaler")
}

/// Returns the object that a HorizontalPodAutoscaler scales, or `None` for any other kind of object.
pub fn scale_target(object: &Value) -> Option<ObjectId> {
    let target = object.at("/spec/scaleTargetRef");
    if !target.is_object() || !is_autoscaler(&object.group_kind()) {
        return None;
    }
    let api_version = if target.api_version().is_empty() { "apps/v1" } else { target.api_version() };
    Some(ObjectId::new(api_version, target.text("/kind"), object.namespace(), target.text("/name")))
}

impl Planner<'_> {
    /// Whether the service has dropped this autoscaler, and no other service takes it over.
    fn is_on_its_way_out(&self, id: &ObjectId) -> bool {
        is_autoscaler(&id.kind)
            && self.inventory.contains_key(id)
            && !self.declared.contains(id)
            && self.other_declarers(id).is_empty()
            && self.receiver_at_head(id).is_none()
            && !self.input.service_context.possible_receivers.contains_key(id)
            && !self.input.service_context.has_pending_renders
    }

    /// An object that is itself unchanged gets its `replicas` back when the service drops an autoscaler.
    pub(super) fn may_regain_replicas(&self, object: &Value) -> bool {
        !object.at("/spec/replicas").is_null() && self.inventory.keys().any(|id| self.is_on_its_way_out(id))
    }

    pub(super) async fn is_autoscaled(&self, id: &ObjectId, live: &Value) -> Result<bool> {
        if live.at("/spec/replicas").is_null() {
            return Ok(false);
        } else if self.input.service_context.autoscaled.contains(id) {
            return Ok(true);
        }
        let found = self.live.cluster.list(&Resource::autoscalers(), &Query::within(&id.namespace)).await;
        let found = found.map_err(|error| error.while_trying(format_args!("look for an autoscaler of {id}")))?;
        let stays = |object: &Value| !self.is_on_its_way_out(&object.id()) || holds::is_marked_to_stay(object);
        Ok(found.iter().any(|object| scale_target(object).as_ref() == Some(id) && stays(object)))
    }
}
