//! Decides whose an object is. It has one owner on its cluster.

use serde_json::{Value, json};

use super::fields::Owner;
use super::{OtherDeclarer, Planner};
use towpath_core::object::{Object, ObjectId, PROJECT_LABEL, ServiceId};
use towpath_core::problem::{Problem, Result};

pub enum Ownership {
    /// Ours already, or nobody's.
    Free,
    /// It moves here from that service.
    From(ServiceId),
    /// Declared here, but rightly someone else's.
    Cede,
}

/// All that a stage asks of its Namespace is that it exists.
pub fn is_bare_namespace(service: &ServiceId, object: &Value) -> bool {
    service.is_stage()
        && *object == json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": object.name()}})
}

impl Planner<'_> {
    pub(super) fn rivals(&self, id: &ObjectId) -> &[OtherDeclarer] {
        self.subject.service_context.rivals.get(id).map_or(&[], Vec::as_slice)
    }

    /// Whether the branch head has the object in `receiver` and no longer in `giver`, whatever versions are pinned.
    pub(super) fn head_moves(&self, id: &ObjectId, giver: &ServiceId, receiver: &ServiceId) -> bool {
        let declarers = self.subject.at_head.get(id).filter(|_| giver.stage == receiver.stage);
        declarers.is_some_and(|declarers| declarers.contains(&receiver.service) && !declarers.contains(&giver.service))
    }

    pub(super) fn ownership(&self, object: &Value, owner: Option<Owner>) -> Result<Ownership> {
        let (id, me, project) = (object.id(), self.subject.id, &self.live.summarizer.project);
        let gives_way = is_bare_namespace(me, object);
        let owner = match owner {
            Some(owner) if owner.project == *project => Some(owner.service),
            // A cluster has only one `cap-values`. Other projects' scripts get their values as variables.
            Some(_)
                if gives_way
                    || (me.is_stage() && id == ObjectId::new("v1", "ConfigMap", "kube-system", "cap-values")) =>
            {
                return Ok(Ownership::Cede);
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
        for rival in self.rivals(&id) {
            let other = &rival.service;
            let is_theirs = owner.as_ref() == Some(other) || (owner.as_ref() != Some(me) && other < me);
            if (gives_way && (!rival.gives_way || is_theirs)) || self.head_moves(&id, me, other) {
                return Ok(Ownership::Cede);
            }
            if !rival.gives_way && owner.as_ref() != Some(me) && !self.head_moves(&id, other, me) {
                let relation = if owner.as_ref() == Some(other) { "owns" } else { "declares too" };
                return Err(Problem::new(format!("{me} declares {id}, which {other} {relation}"))
                    .hint("keep it in one of them"));
            }
        }
        match owner.filter(|owner| owner != me) {
            Some(giver) if self.subject.service_context.suspended.iter().any(|scope| scope.covers(&giver)) => {
                Err(Problem::new(format!("{me} would take {id} from {giver}, which is suspended"))
                    .hint("resume that first"))
            }
            giver => Ok(giver.map_or(Ownership::Free, Ownership::From)),
        }
    }
}
