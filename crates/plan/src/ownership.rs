//! Decides which service owns an object. An object has at most one owner on its cluster.

use serde_json::{Value, json};

use super::fields::Owner;
use super::{OtherDeclarer, Planner};
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};

pub enum Ownership {
    /// The object already belongs to this service, or belongs to nobody.
    OwnOrUnowned,
    /// This service takes the object over from the given service.
    MovesFrom(ServiceId),
    /// This service declares the object, but another rightly owns it.
    BelongsToOther,
}

/// Whether the object is a stage's Namespace with nothing but a name. The stage only needs such a Namespace to exist.
pub fn is_bare_namespace(service: &ServiceId, object: &Value) -> bool {
    service.is_stage()
        && *object == json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": object.name()}})
}

impl Planner<'_> {
    pub(super) fn other_declarers(&self, id: &ObjectId) -> &[OtherDeclarer] {
        self.input.service_context.other_declarers.get(id).map_or(&[], Vec::as_slice)
    }

    /// Whether the branch head has the object in `receiver` and no longer in `giver`, whatever versions are pinned.
    pub(super) fn moves_at_head(&self, id: &ObjectId, giver: &ServiceId, receiver: &ServiceId) -> bool {
        if giver.stage != receiver.stage {
            return false;
        }
        let declarers = self.input.at_head.get(id);
        declarers.is_some_and(|declarers| declarers.contains(&receiver.service) && !declarers.contains(&giver.service))
    }

    pub(super) fn ownership(&self, object: &Value, owner: Option<Owner>) -> Result<Ownership> {
        let id = object.id();
        let me = self.input.id;
        let project = &self.live.summarizer.project;
        let only_needs_namespace = is_bare_namespace(me, object);
        let owner = match owner {
            Some(owner) if owner.project == *project => Some(owner.service),
            // A cluster has only one `cap-values`. Other projects' scripts get their values as variables.
            Some(_)
                if only_needs_namespace
                    || (me.is_stage() && id == ObjectId::new("v1", "ConfigMap", "kube-system", "cap-values")) =>
            {
                return Ok(Ownership::BelongsToOther);
            }
            Some(Owner { project: other, service }) => {
                let place = if id.namespace.is_empty() { String::new() } else { format!("-n {} ", id.namespace) };
                let release =
                    format!("kubectl {place}label {} {} {PROJECT_LABEL}-", id.kind.to_string().to_lowercase(), id.name);
                return Err(Problem::new(format!(
                    "{me} of project {project} declares {id}, which {service} of project {other} owns"
                ))
                .hint(format!("rename one of them, or if that project no longer manages it, run `{release}`")));
            }
            None => None,
        };
        for declarer in self.other_declarers(&id) {
            let other = &declarer.service;
            // Between two stages that only need a Namespace to exist, its owner keeps it, or else the first by name.
            let is_theirs = owner.as_ref() == Some(other) || (owner.as_ref() != Some(me) && other < me);
            if (only_needs_namespace && (!declarer.only_needs_namespace || is_theirs))
                || self.moves_at_head(&id, me, other)
            {
                return Ok(Ownership::BelongsToOther);
            }
            if !declarer.only_needs_namespace && owner.as_ref() != Some(me) && !self.moves_at_head(&id, other, me) {
                let relation = if owner.as_ref() == Some(other) { "owns" } else { "declares too" };
                return Err(Problem::new(format!("{me} declares {id}, which {other} {relation}"))
                    .hint("keep it in one of them"));
            }
        }
        match owner.filter(|owner| owner != me) {
            Some(giver) if self.input.service_context.suspended.iter().any(|scope| scope.covers(&giver)) => {
                Err(Problem::new(format!("{me} would take {id} from {giver}, which is suspended"))
                    .hint("resume that first"))
            }
            giver => Ok(giver.map_or(Ownership::OwnOrUnowned, Ownership::MovesFrom)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stages_namespace_with_nothing_but_a_name_is_bare() {
        let bare = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "dev"}});
        let labelled =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "dev", "labels": {"a": "b"}}});
        let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "dev"}});
        let cases = [("", &bare, true), ("web", &bare, false), ("", &labelled, false), ("", &config_map, false)];
        for (service, object, expected) in cases {
            assert_eq!(is_bare_namespace(&ServiceId::new("dev", service), object), expected, "{service}: {object}");
        }
    }
}
