//! The scheduler's state for one service in one stage.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::fights::Fights;
use crate::sync::Outcome;
use towpath_config::{ClusterRef, Placement};
use towpath_core::backoff::Backoff;
use towpath_core::object::{ObjectId, ServiceId};
use towpath_core::problem::Problem;
use towpath_crds::{InventoryEntry, StagedServiceSpec, Status, SyncState};
use towpath_kube::Record;
use towpath_plan::{Desired, Health, Prerequisite, ServiceContext, ServicePlan, SharedHolds, scale_target};
use towpath_render::Rendered;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnitId {
    pub service: ServiceId,
    /// The cluster, for what the service left behind there when it moved.
    pub departed: Option<String>,
}

impl UnitId {
    pub fn current(service: &ServiceId) -> Self {
        Self { service: service.clone(), departed: None }
    }

    pub fn of(record: &Record) -> Self {
        Self { service: record.spec.id(), departed: record.spec.departed.then(|| record.spec.cluster.uid.clone()) }
    }
}

/// What Git says that a service consists of.
#[derive(Clone, Default)]
pub struct Declaration {
    /// `None` for a service that is being removed.
    pub wanted: Option<Desired>,
    pub ids: Arc<BTreeSet<ObjectId>>,
    /// Kept only while there is work left, so that a server at rest holds no objects.
    pub rendered: Option<Arc<Rendered>>,
    /// The Namespaces and definitions that it has yet to apply.
    pub prerequisites: BTreeSet<Prerequisite>,
    /// The Namespace that a stage only asks to exist.
    pub bare_namespace: Option<ObjectId>,
    /// What its autoscalers scale. Known only from a render; one that is applied can be found live.
    pub scale_targets: Vec<ObjectId>,
    pub rewind: Option<Rewind>,
    /// The dependency whose outputs it has only stand-ins for. With any, nothing of it may be applied.
    pub lacks_outputs_of: Option<ServiceId>,
}

/// The head is known not to descend from the one that was applied.
#[derive(Clone)]
pub struct Rewind {
    /// From which inputs to which, if the version goes back.
    pub downgrade: Option<String>,
}

impl Declaration {
    pub fn drops(&self, entry: &InventoryEntry) -> bool {
        !self.ids.contains(&entry.id())
    }

    pub fn set_rendered(&mut self, rendered: Arc<Rendered>) {
        self.ids = Arc::new(rendered.ids().collect());
        self.scale_targets = rendered.objects.iter().filter_map(|object| scale_target(&object.value)).collect();
        self.rendered = Some(rendered);
    }
}

pub struct Unit {
    /// `None` for a service that Git no longer has here.
    pub placement: Option<Arc<Placement>>,
    pub cluster: ClusterRef,
    pub record: Record,
    /// Whether `record` is ahead of what is stored.
    pub is_unsaved: bool,
    /// `None` until the first is made.
    pub declaration: Option<Result<Declaration, Vec<Problem>>>,
    pub needs_declaring: bool,
    pub is_being_declared: bool,
    /// Whether its chart has done its `lookup`s since all that it waits for came to be.
    pub has_looked_up_in_turn: bool,
    /// Whether a task is working on it. It has at most one.
    pub is_busy: bool,
    /// Whether something changed while it was busy.
    pub is_overtaken: bool,

    /// These are as of the last step.
    pub outcome: Option<Outcome>,
    pub health: Health,
    pub service_context: ServiceContext,
    pub plan: Option<ServicePlan>,

    pub may_retry: bool,
    pub failures: u32,
    pub retries: Backoff,
    pub polls: Backoff,
    pub is_look_planned: bool,
    /// For one that waits until someone deletes objects which no watch follows.
    pub rechecks: Backoff,
    pub next_recheck: Option<Instant>,
    pub fights: Fights,
}

impl Unit {
    pub fn new(record: Record) -> Self {
        Self {
            placement: None,
            cluster: ClusterRef::of_secret(record.spec.cluster.kubeconfig_secret.as_deref()),
            record,
            is_unsaved: false,
            declaration: None,
            needs_declaring: true,
            is_being_declared: false,
            has_looked_up_in_turn: false,
            is_busy: false,
            is_overtaken: false,
            outcome: None,
            health: Health::default(),
            service_context: ServiceContext::default(),
            plan: None,
            may_retry: true,
            failures: 0,
            retries: Backoff::new(Duration::from_millis(250), Duration::from_secs(300)),
            polls: Backoff::new(Duration::from_millis(500), Duration::from_secs(30)),
            is_look_planned: false,
            rechecks: Backoff::new(Duration::from_secs(2), Duration::from_secs(300)),
            next_recheck: None,
            fights: Fights::default(),
        }
    }

    pub fn blank_record(project: &str, id: &ServiceId) -> Record {
        let spec = StagedServiceSpec {
            project: project.to_owned(),
            stage: id.stage.clone(),
            service: id.service.clone(),
            ..Default::default()
        };
        Record::new(spec, Status::default())
    }

    pub fn declared(&self) -> Option<&Declaration> {
        self.declaration.as_ref()?.as_ref().ok()
    }

    pub fn lacks_outputs(&self) -> bool {
        self.declared().is_some_and(|declared| declared.lacks_outputs_of.is_some())
    }

    /// Terraform's work is part of applying a service, so a sync always waits for it.
    pub fn is_infrastructure(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.is_infrastructure == Some(true))
    }

    pub fn inventory(&self) -> &[InventoryEntry] {
        &self.record.status.inventory
    }

    /// What it has and no longer declares.
    pub fn dropped(&self) -> impl Iterator<Item = &InventoryEntry> {
        self.declared().into_iter().flat_map(|declared| self.inventory().iter().filter(|entry| declared.drops(entry)))
    }

    /// Whether Git asks for files or values that have not been applied in full.
    pub fn has_unapplied_inputs(&self) -> bool {
        self.declared()
            .and_then(|declared| declared.wanted.as_ref())
            .is_none_or(|wanted| wanted.inputs != self.record.status.inputs)
    }

    pub fn runs_what_git_asks(&self) -> bool {
        let is_declared = !self.needs_declaring && !self.is_being_declared;
        is_declared && !self.has_unapplied_inputs() && !self.record.status.render_key.is_empty()
    }

    /// Whether it is in sync, and nothing about it turns on other services.
    pub fn is_at_rest(&self) -> bool {
        self.outcome == Some(Outcome::Synced(None))
            && self.record.status.sync == SyncState::Synced
            && self.service_context.rivals.is_empty()
            && self.record.status.has_only_its_own()
    }

    /// Whether it has done all that Git asks, and only keeps Secrets for volume claims.
    pub fn only_keeps_secrets(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Synced(Some(_)))) && self.dropped().all(InventoryEntry::is_kept_for_claims)
    }

    /// Whether it keeps a Secret for volume claims, or a Namespace for what others have put there.
    pub fn waits_for_others_objects(&self) -> bool {
        let is_held = self.outcome == Some(Outcome::Held);
        self.dropped().any(|entry| entry.is_kept_for_claims() || (is_held && entry.id().kind.is_namespace()))
    }

    /// For one that Git no longer has and that is not suspended. What is held does not count, since a hold blocks only
    /// its own step; but its last step tells that only if the holds and confirmations are still those that it saw.
    pub fn has_more_to_remove(&self, holds: &SharedHolds, confirmed: &BTreeSet<String>) -> bool {
        let seen = &self.service_context;
        let awaits_a_render = seen.is_unsettled || !seen.doubts.is_empty();
        let has_stopped = match self.outcome {
            Some(Outcome::Synced(_)) => self.record.status.sync != SyncState::Suspended,
            Some(Outcome::Held) => seen.holds == *holds && *seen.confirmed == *confirmed,
            _ => false,
        };
        self.is_busy || self.needs_declaring || awaits_a_render || !has_stopped
    }

    /// Whether its objects are on another cluster than the one with this UID.
    pub fn is_away_from(&self, cluster: &str) -> bool {
        !self.inventory().is_empty() && self.record.spec.cluster.uid != cluster
    }
}

/// Whether the record's objects went with a claimed cluster that another has replaced.
pub fn has_lost_its_cluster(record: &Record, name: &ClusterRef, uid: &str) -> bool {
    name.is_claimed()
        && name.secret() == record.spec.cluster.kubeconfig_secret.as_deref()
        && record.spec.cluster.uid != uid
}
