//! Handles what happens outside the scheduler: commits, connections, watch events, people's decisions and timers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::time::Instant;

use super::results::Finished;
use super::{Scheduler, Timer};
use crate::head_declarations::HeadDeclarations;
use crate::targets::Target;
use crate::unit::{Unit, UnitId};
use crate::{Revision, Selection, replacements};
use towpath_config::{ClusterRef, Placement, Project};
use towpath_core::object::{SERVICE_LABEL, STAGE_LABEL, ServiceId};
use towpath_core::problem::Result;
use towpath_kube::{Cluster, ProjectState};
use towpath_plan::{CacheEvent, ClusterCache, Summarizer};

const MAX_SELECTED_SERVICES: usize = 50;
/// How long a server waits for all services on a cluster to be declared before it reconciles any of them.
const RENDER_WAIT_TIMEOUT: Duration = Duration::from_secs(3);

pub enum Message {
    Revision(Revision),
    ProjectState(ProjectState),
    Reached(ClusterRef, Result<Arc<Cluster>>),
    CacheEvent(ClusterRef, CacheEvent),
    /// Someone has deleted the record with this UID.
    RecordDeleted(String),
}

impl Scheduler {
    pub(super) fn handle_message(&mut self, message: Message) {
        match message {
            Message::Revision(revision) => self.adopt(revision),
            Message::ProjectState(project_state) => {
                self.project_state = project_state;
                self.read_project_state();
            }
            Message::Reached(name, cluster) => self.reach(&name, cluster),
            Message::CacheEvent(_, CacheEvent::Changed(service)) => {
                let ids: Vec<UnitId> = self.units_of(&service).map(|(id, _)| id.clone()).collect();
                self.dirty.extend(ids);
            }
            Message::CacheEvent(name, CacheEvent::Interrupted) => {
                if let Some(target) = self.targets.get(&name) {
                    target.probe();
                }
            }
            Message::RecordDeleted(uid) => {
                if let Some((id, _)) = self.units.iter().find(|(_, unit)| unit.record.uid == uid) {
                    self.dirty.insert(id.clone());
                    self.deleted_records.insert(uid);
                }
            }
        }
    }

    fn adopt(&mut self, revision: Revision) {
        let project = revision.project.clone();
        let have_rules_changed = project.health_rules != self.revision.project.health_rules;
        self.head_declarations = Arc::new(HeadDeclarations::new(project.clone(), Some(&self.head_declarations)));
        self.revision = revision;
        self.index = None;
        self.restart_render_wait();

        for id in project.placements.keys() {
            self.units.entry(UnitId::current(id)).or_insert_with(|| Unit::new(Unit::blank_record(&project.name, id)));
        }
        let mut changed = Vec::new();
        let mut added = Vec::new();
        for (id, unit) in &mut self.units {
            let placement = if id.departed.is_none() { project.placements.get(&id.service).cloned() } else { None };
            let cluster = cluster_for(&project, id, unit, placement.as_deref());
            let is_same_placement = match (&placement, &unit.placement) {
                (Some(now), Some(before)) => {
                    unit.declaration.is_some() && cluster == unit.cluster && now.is_same_as(before)
                }
                _ => false,
            };
            if !is_same_placement && let Some(target) = self.targets.get_mut(&unit.cluster) {
                target.drop_unit(id);
            }
            let is_unknown = unit.record.spec.version.is_empty() && unit.record.status.inputs.is_empty();
            if placement.is_some() && unit.placement.is_none() && is_unknown {
                added.push(id.clone());
            }
            unit.placement = placement;
            unit.cluster = cluster;
            if !is_same_placement {
                unit.reset_retries();
                unit.has_repeated_lookups = false;
                changed.push(id.clone());
            } else if !unit.is_fully_synced() || self.revision.is_rewound() {
                unit.needs_declaring = true;
                self.dirty.insert(id.clone());
            }
        }
        replacements::note(&project, &mut self.units, &added);
        let dependencies = project
            .placements
            .values()
            .filter(|placement| self.is_in_scope(&placement.id))
            .flat_map(|placement| placement.dependencies());
        self.depended_on = dependencies.cloned().collect();
        self.open_targets();
        for id in &changed {
            self.invalidate_declaration(id);
        }
        if have_rules_changed {
            let reached: Vec<_> = self
                .targets
                .iter()
                .filter_map(|(name, target)| Some((name.clone(), target.reached()?.cluster.clone())))
                .collect();
            for (name, cluster) in reached {
                self.reach(&name, Ok(cluster));
            }
        }
    }

    fn restart_render_wait(&mut self) {
        self.render_wait_deadline = Instant::now() + RENDER_WAIT_TIMEOUT;
        self.timers.insert((self.render_wait_deadline, Timer::RenderWaitEnds));
    }

    /// Has the unit declared again. Until that is done, nothing on its cluster is pruned.
    pub(super) fn invalidate_declaration(&mut self, id: &UnitId) {
        let Some(unit) = self.units.get_mut(id) else { return };
        unit.needs_declaring = true;
        if let Some(target) = self.targets.get_mut(&unit.cluster) {
            target.undeclared.insert(id.clone());
        }
        self.dirty.insert(id.clone());
    }

    pub(super) fn open_targets(&mut self) {
        let concerned = self.units.iter().filter(|(id, _)| self.is_reconciled(&id.service));
        let needed: BTreeSet<ClusterRef> = concerned.map(|(_, unit)| unit.cluster.clone()).collect();
        self.targets.retain(|name, target| needed.contains(name) || target.busy > 0);
        for name in needed {
            if !self.targets.contains_key(&name) {
                self.targets.insert(name.clone(), self.open_target(name));
            }
        }
    }

    fn open_target(&self, name: ClusterRef) -> Target {
        let sender = self.sender.clone();
        let reported = name.clone();
        Target::open(self.context.clone(), name, move |cluster| {
            _ = sender.send(Message::Reached(reported.clone(), cluster))
        })
    }

    /// Has the services that read a Terraform service's outputs declared again, because those may have changed. For a
    /// cluster claim, it also reconnects to the claimed cluster.
    pub(super) fn redeclare_consumers_of(&mut self, id: &ServiceId) {
        if id.is_claim()
            && let Some(stage) = self.revision.project.stage(&id.stage)
        {
            let fresh = self.open_target(stage.cluster.clone());
            if let Some(target) = self.targets.get_mut(&stage.cluster) {
                target.reconnect(fresh);
            }
        }
        let reads_it = |unit: &Unit| {
            let inputs = unit.placement.iter().flat_map(|placement| &placement.inputs);
            inputs.flat_map(|inputs| inputs.output_sources()).any(|(_, source)| source == id)
        };
        let readers: Vec<UnitId> =
            self.units.iter().filter(|(_, unit)| reads_it(unit)).map(|(id, _)| id.clone()).collect();
        for reader in &readers {
            self.invalidate_declaration(reader);
        }
    }

    /// Handles the result of connecting to a cluster. If it is new, every unit on that cluster is declared again.
    fn reach(&mut self, name: &ClusterRef, cluster: Result<Arc<Cluster>>) {
        let Some(target) = self.targets.get_mut(name) else { return };
        let rules = self.revision.project.health_rules.clone();
        let is_known = match (&target.live, &cluster) {
            (Some(Ok(live)), Ok(cluster)) => Arc::ptr_eq(&live.cluster, cluster) && live.summarizer.rules == rules,
            (Some(Err(before)), Err(now)) => before == now,
            _ => false,
        };
        if is_known {
            return;
        }
        target.discovery = cluster.as_ref().map(|cluster| cluster.discovery()).unwrap_or_default();
        let summarizer = Summarizer { project: self.revision.project.name.clone(), key: self.key.clone(), rules };
        target.live = Some(cluster.map(|cluster| {
            let begun = self.prefetched_cache.take_if(|live| Arc::ptr_eq(&live.cluster, &cluster));
            let live = begun.unwrap_or_else(|| {
                Arc::new(narrowed(ClusterCache::new(cluster, summarizer), &self.revision, &self.focus))
            });
            let sender = self.sender.clone();
            let name = name.clone();
            live.report_to(move |notice| _ = sender.send(Message::CacheEvent(name.clone(), notice)));
            if self.is_watching {
                live.start_watching();
            }
            live
        }));
        self.index = None;
        self.restart_render_wait();
        for id in self.units_on(name) {
            self.invalidate_declaration(&id);
        }
        self.unpark();
        self.list_ahead(name);
    }

    /// Starts listing the inventories' kinds, so that the cache fills while the services are being declared.
    fn list_ahead(&mut self, name: &ClusterRef) {
        let Some(live) = self.targets.get(name).and_then(Target::reached).cloned() else { return };
        let units = self.units.iter().filter(|(id, unit)| unit.cluster == *name && self.is_in_scope(&id.service));
        let lists = live.list_ahead(units.flat_map(|(_, unit)| unit.inventory()));
        self.tasks.spawn(async move {
            lists.join_all().await;
            Finished::Background
        });
    }

    /// From here on, a first sync follows the cluster as any other does.
    pub(super) fn start_watching(&mut self) {
        if self.is_watching {
            return;
        }
        self.is_watching = true;
        for live in self.targets.values().filter_map(Target::reached) {
            live.start_watching();
        }
        self.dirty.extend(self.units.iter().filter(|(_, unit)| unit.health.needs_polling).map(|(id, _)| id.clone()));
    }

    pub(super) fn units_on(&self, cluster: &ClusterRef) -> Vec<UnitId> {
        self.units.iter().filter(|(_, unit)| unit.cluster == *cluster).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn unpark(&mut self) {
        self.dirty.append(&mut self.parked);
        self.parked_behind.clear();
    }

    pub(super) fn read_project_state(&mut self) {
        let now = Utc::now();
        let suspensions = self.project_state.suspensions(now);
        if let Some(end) = suspensions.iter().filter_map(|suspension| suspension.until).min() {
            // The wall clock may jump, so a distant end is approached in steps.
            let delay = (end - now).to_std().unwrap_or_default().min(Duration::from_secs(60));
            self.timers.retain(|(_, timer)| *timer != Timer::SuspensionEnds);
            self.timers.insert((Instant::now() + delay, Timer::SuspensionEnds));
        }
        if suspensions != self.suspensions {
            self.suspensions = suspensions;
            self.dirty.extend(self.units.keys().cloned());
        }
        self.confirmed =
            Arc::new(self.project_state.confirmations().flat_map(|(_, confirmation)| confirmation.steps).collect());
        // The confirmation lapses once the project is in sync, and the hold must not come back then.
        if let Some(hold) = &self.project_rename
            && hold.steps.iter().all(|step| self.confirmed.contains(step))
        {
            self.project_rename = None;
        }
    }

    pub(super) fn fire_due_timers(&mut self) {
        let now = Instant::now();
        while self.timers.first().is_some_and(|(time, _)| *time <= now) {
            let Some((_, timer)) = self.timers.pop_first() else { break };
            match timer {
                Timer::Retry(id, failures) => {
                    if let Some(unit) = self.units.get_mut(&id).filter(|unit| unit.failures == failures) {
                        unit.may_retry = true;
                        unit.needs_declaring |= unit.declared().is_none();
                        self.dirty.insert(id);
                    }
                }
                Timer::Requeue(id) => {
                    if let Some(unit) = self.units.get_mut(&id) {
                        unit.is_poll_scheduled = false;
                        unit.needs_declaring |= unit.lacks_outputs();
                    }
                    self.dirty.insert(id);
                }
                Timer::RenderWaitEnds => self.unpark(),
                Timer::SuspensionEnds => self.read_project_state(),
            }
        }
    }
}

/// Returns the cluster that a unit is meant for. A service whose settings do not load stays where it is or, if it is
/// nowhere yet, counts as being on its stage's cluster.
fn cluster_for(project: &Project, id: &UnitId, unit: &Unit, placement: Option<&Placement>) -> ClusterRef {
    if let Some(placement) = placement {
        if let Some(cluster) = project.cluster_of(placement) {
            return cluster;
        }
        if let Some(stage) = project.stage(&id.service.stage)
            && stage.problems.is_empty()
            && unit.inventory().is_empty()
        {
            return stage.cluster.clone();
        }
    }
    ClusterRef::of_secret(unit.record.spec.cluster.kubeconfig_secret.as_deref())
}

/// Limits a cache by label, so that the cost of a preview environment, or of a plan for a few services, does not grow
/// with the project.
fn narrowed(live: ClusterCache, revision: &Revision, focus: &Selection) -> ClusterCache {
    match (&revision.project.preview_of, &focus.only) {
        (Some(preview), _) => live.narrowed(STAGE_LABEL, &[&preview.stage]),
        (_, Some(only)) if only.len() <= MAX_SELECTED_SERVICES => {
            // The empty name of a stage's own objects sorts first, and the server reads it only last.
            let names: BTreeSet<&str> = only.iter().map(|id| id.service.as_str()).collect();
            live.narrowed(SERVICE_LABEL, &names.into_iter().rev().collect::<Vec<_>>())
        }
        _ => live,
    }
}
