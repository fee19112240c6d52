//! Tells delivery whether a pin has taken effect.

use super::Reconcile;
use crate::sync::Outcome;
use towpath_crds::SyncState;
use towpath_crds::events::{Event, Progress, ServiceProgress};
use towpath_plan::Health;
use towpath_render::is_candidate;

impl Reconcile {
    pub(super) async fn announce_progress(&self) {
        let Some(placement) = &self.placement else { return };
        let candidate = placement.inputs.as_ref().ok().and_then(|inputs| inputs.candidate.as_ref());
        // A broken live version must not keep its own remedy from being judged.
        let health = match (&self.live, candidate.filter(|candidate| candidate.version != placement.version)) {
            (Ok(live), Some(_)) if !self.result.health.is_good() => {
                let mut copies = self.result.record.status.applied();
                copies.retain(|entry| is_candidate(&entry.name));
                live.health(copies, true).await.unwrap_or_default()
            }
            _ => self.result.health.clone(),
        };
        (self.context.listener)(Event::Stepped(Box::new(ServiceProgress {
            service: placement.id.clone(),
            version: placement.version.name.clone(),
            commit: placement.version.commit.clone(),
            candidate: candidate.map(|candidate| (candidate.version.name.clone(), candidate.is_serving)),
            progress: self.progress(health),
            inputs: placement.digest(),
            sync: self.result.record.status.sync,
            health: self.result.record.status.health,
            message: self.result.record.status.message.clone(),
        })));
    }

    fn progress(&self, health: Health) -> Progress {
        let status = &self.result.record.status;
        let wanted = self.declaration.as_ref().ok().and_then(|declaration| declaration.wanted.as_ref());
        let is_applied = wanted.is_some_and(|wanted| wanted.render_key == status.render_key);
        match &self.result.outcome {
            Outcome::Failed(problems)
                if status.sync == SyncState::Failed && !problems.iter().any(|problem| problem.is_transient) =>
            {
                Progress::Failed(status.message.clone())
            }
            Outcome::Failed(_) => Progress::Waiting(status.message.clone()),
            _ if !is_applied => Progress::Waiting(status.message.clone()),
            _ if health.is_good() => Progress::Ready,
            _ if health.is_final && health.hold.is_none() => Progress::Failed(health.message),
            _ => Progress::Waiting(health.message),
        }
    }
}
