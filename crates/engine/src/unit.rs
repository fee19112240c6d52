//! A unit is what the scheduler schedules: one service, in one stage, on one cluster. This file holds its state.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::drift_backoff::DriftBackoff;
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
    /// A service that has moved has a second unit for the objects that it left behind. This is their cluster's UID.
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
    /// This is `None` for a service that is being removed.
    pub wanted: Option<Desired>,
    pub ids: Arc<BTreeSet<ObjectId>>,
    /// The rendered objects are kept only while there is work left, so that an idle server holds none in memory.
    pub rendered: Option<Arc<Rendered>>,
    /// The Namespaces and custom resource definitions that the service has yet to apply.
    pub prerequisites: BTreeSet<Prerequisite>,
    /// The Namespace that a stage only asks to exist.
    pub bare_namespace: Option<ObjectId>,
    /// The objects that the service's autoscalers scale. Only a render tells these, which is enough because an
    /// autoscaler that has been applied can be found in the cluster.
    pub scale_targets: Vec<ObjectId>,
    pub rewind: Option<Rewind>,
    /// A dependency whose outputs were replaced by placeholders. While there is one, nothing may be applied.
    pub lacks_outputs_of: Option<ServiceId>,
}

/// Marks a branch head that is known not to descend from the commit that was applied.
#[derive(Clone)]
pub struct Rewind {
    /// If the version goes back, this names the old and the new inputs. It becomes part of a hold's subject.
    pub downgrade: Option<String>,
}

impl Declaration {
    /// Whether Git no longer declares this entry of the service's inventory.
    pub fn drops(&self, entry: &InventoryEntry) -> bool {
        !self.ids.contains(&entry.id())
    }

    pub fn set_rendered(&mut self, rendered: Arc<Rendered>) {
        self.ids = Arc::new(rendered.ids().collect());
        self.scale_targets = rendered.objects.iter().filter_map(|object| scale_target(&object.value)).collect();
        self.rendered = Some(rendered);
    }
}

/// The task that is working on a unit. A unit has at most one at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    Declaring,
    Reconciling,
}

/// All that the scheduler knows of one service in one stage on one cluster. It has at most one task at a time.
pub struct Unit {
    /// The service's settings in its stage. This is `None` if Git no longer has the service here.
    pub placement: Option<Arc<Placement>>,
    pub cluster: ClusterRef,
    pub record: Record,
    /// Whether `record` is ahead of what is stored.
    pub is_unsaved: bool,
    /// This is `None` until the service has been declared for the first time.
    pub declaration: Option<Result<Declaration, Vec<Problem>>>,
    pub needs_declaring: bool,
    /// Whether the chart has repeated its Helm `lookup`s since everything that the service waits for came to exist.
    pub has_repeated_lookups: bool,
    pub activity: Activity,
    /// Whether something changed while a task was running, so that the unit must be reconciled again afterwards.
    pub is_overtaken: bool,

    // These four fields describe the last reconcile.
    pub outcome: Option<Outcome>,
    pub health: Health,
    pub service_context: ServiceContext,
    pub plan: Option<ServicePlan>,

    /// This is false from a failure until its retry is due. Meanwhile a failed hook is not run again.
    pub may_retry: bool,
    /// The number of consecutive failures.
    pub failures: u32,
    pub retries: Backoff,
    /// The delays between reconciles while the service waits for something that no watch reports.
    pub polls: Backoff,
    pub is_poll_scheduled: bool,
    /// The delays between reconciles while the service waits for someone to delete objects that no watch follows.
    pub rechecks: Backoff,
    pub next_recheck: Option<Instant>,
    pub drift_backoff: DriftBackoff,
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
            has_repeated_lookups: false,
            activity: Activity::Idle,
            is_overtaken: false,
            outcome: None,
            health: Health::default(),
            service_context: ServiceContext::default(),
            plan: None,
            may_retry: true,
            failures: 0,
            retries: Backoff::new(Duration::from_millis(250), Duration::from_secs(300)),
            polls: Backoff::new(Duration::from_millis(500), Duration::from_secs(30)),
            is_poll_scheduled: false,
            rechecks: Backoff::new(Duration::from_secs(2), Duration::from_secs(300)),
            next_recheck: None,
            drift_backoff: DriftBackoff::default(),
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

    pub fn is_busy(&self) -> bool {
        self.activity != Activity::Idle
    }

    /// Ends the wait after a failure, and makes the next failure count as the first.
    pub fn reset_retries(&mut self) {
        self.may_retry = true;
        self.failures = 0;
        self.retries.reset();
    }

    /// Returns the declaration, unless it has not been made yet or has failed.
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

    /// Lists the inventory's entries that Git no longer declares. A service that fails to render drops nothing.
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
        let is_declared = !self.needs_declaring && self.activity != Activity::Declaring;
        is_declared && !self.has_unapplied_inputs() && !self.record.status.render_key.is_empty()
    }

    /// Whether the service is in sync, and nothing about it depends on what other services do next.
    pub fn is_fully_synced(&self) -> bool {
        self.outcome == Some(Outcome::Synced(None))
            && self.record.status.sync == SyncState::Synced
            && self.service_context.other_declarers.is_empty()
            && self.record.status.has_only_its_own()
    }

    /// Whether the service has done all that Git asks, and only keeps Secrets for volume claims.
    pub fn only_keeps_secrets(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Synced(Some(_)))) && self.dropped().all(InventoryEntry::is_kept_for_claims)
    }

    /// Whether the service keeps a Secret for volume claims, or a Namespace for what others have put there.
    pub fn waits_for_others_objects(&self) -> bool {
        let is_held = self.outcome == Some(Outcome::Held);
        self.dropped().any(|entry| entry.is_kept_for_claims() || (is_held && entry.id().kind.is_namespace()))
    }

    /// Whether a service that has left Git, and is not suspended, will still delete something.
    ///
    /// Held deletes do not count, since a hold blocks only its own change. The last reconcile tells what is held only
    /// if the holds and the confirmations are still those that it saw.
    pub fn has_more_to_remove(&self, holds: &SharedHolds, confirmed: &BTreeSet<String>) -> bool {
        let seen = &self.service_context;
        let awaits_a_render = seen.has_pending_renders || !seen.possible_receivers.is_empty();
        let has_stopped = match self.outcome {
            Some(Outcome::Synced(_)) => self.record.status.sync != SyncState::Suspended,
            Some(Outcome::Held) => seen.holds == *holds && *seen.confirmed == *confirmed,
            _ => false,
        };
        self.is_busy() || self.needs_declaring || awaits_a_render || !has_stopped
    }

    /// Whether the service's objects are on another cluster than the one with this UID.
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
