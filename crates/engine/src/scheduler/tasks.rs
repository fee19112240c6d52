//! Starts the task that each dirty service needs.

use std::sync::Arc;

use tokio::time::Instant;

use super::results::Finished;
use super::{Mode, Scheduler};
use crate::declare::Declare;
use crate::index::Index;
use crate::reconcile::{Reconcile, ReconcileMode, ReconcileResult};
use crate::service_context::ServiceContextBuilder;
use crate::unit::{Activity, Unit, UnitId};
use towpath_config::ClusterRef;
use towpath_core::object::ServiceId;
use towpath_core::problem::Result;
use towpath_plan::{ClusterCache, Replacement, ServiceContext};
use towpath_render::Scopes;

/// This limit is for each cluster. More reconciles would only queue for its connections, holding their plans meanwhile.
const MAX_CONCURRENT_RECONCILES: usize = 32;
const CONTEXT_CHECKS_PER_RECONCILE: usize = 8;

impl Scheduler {
    pub(super) fn start_tasks(&mut self) {
        self.redeclare_after_new_kinds();
        self.start_dirty();
        // A new declaration drops the index. If that service is out of scope, no reconcile follows to rebuild it.
        if self.tasks.is_empty() && self.targets.values().any(|target| !target.unfinished.is_empty()) {
            self.refresh_index();
        }
        if self.index.is_some() {
            self.mark_changed_contexts_dirty();
            self.start_dirty();
        }
    }

    /// Marks the units whose `ServiceContext` has changed since their last reconcile.
    ///
    /// Behind a queue they would wait anyway. So while a cluster has a queue, its units are checked only so often
    /// that the cost for each reconcile does not grow with their number.
    fn mark_changed_contexts_dirty(&mut self) {
        let mut unfinished = Vec::new();
        for target in self.targets.values_mut() {
            if target.queue.is_empty()
                || target.reconciles_since_check * CONTEXT_CHECKS_PER_RECONCILE >= target.unfinished.len()
            {
                target.reconciles_since_check = 0;
                unfinished.extend(target.unfinished.iter().cloned());
            }
        }
        unfinished.retain(|id| {
            let unit = self.units.get(id).filter(|unit| !unit.is_busy() && !self.parked.contains(id));
            unit.is_some_and(|unit| self.service_context(id, unit) != unit.service_context)
        });
        self.dirty.extend(unfinished);
    }

    fn start_dirty(&mut self) {
        loop {
            while let Some(id) = self.dirty.pop_first() {
                if let Some((cluster, _)) = self.prepare_reconcile(&id)
                    && let Some(target) = self.targets.get_mut(&cluster)
                {
                    target.queue.push(id);
                }
            }
            let Some(id) = self.next_queued() else { return };
            if let Some((cluster, live)) = self.prepare_reconcile(&id) {
                self.start_reconcile(id, cluster, live);
            }
        }
    }

    fn next_queued(&mut self) -> Option<UnitId> {
        self.targets
            .values_mut()
            .filter(|target| target.busy < MAX_CONCURRENT_RECONCILES)
            .find_map(|target| target.queue.pop())
    }

    /// New kinds can change what a chart renders, and where an object belongs.
    fn redeclare_after_new_kinds(&mut self) {
        let mut changed = Vec::new();
        for (name, target) in &mut self.targets {
            if let Some(live) =
                target.reached().cloned().filter(|live| !Arc::ptr_eq(&live.cluster.discovery(), &target.discovery))
            {
                live.drop_unserved_kinds();
                target.discovery = live.cluster.discovery();
                changed.push(name.clone());
            }
        }
        if self.mode == Mode::Plan {
            return;
        }
        for cluster in &changed {
            for id in self.units_on(cluster) {
                if let Some(unit) = self.units.get_mut(&id) {
                    unit.needs_declaring = true;
                }
                self.dirty.insert(id);
            }
        }
    }

    /// Returns the unit's cluster if the unit can be reconciled now. Otherwise it parks the unit, or starts whatever
    /// the unit needs first.
    fn prepare_reconcile(&mut self, id: &UnitId) -> Option<(ClusterRef, Result<Arc<ClusterCache>>)> {
        let unit = self.units.get_mut(id)?;
        if unit.is_busy() {
            unit.is_overtaken = true;
            return None;
        }
        if self.deleted_records.remove(&unit.record.uid) {
            self.forget(id);
            return None;
        }
        let cluster = unit.cluster.clone();
        let waits_for_renders = self.mode != Mode::Serve || Instant::now() < self.render_wait_deadline;
        match self.targets.get(&cluster)?.live.clone() {
            None => self.park(id),
            Some(Ok(live)) if unit.needs_declaring => self.start_declaring(id.clone(), live),
            Some(_) if !self.is_reconciled(&id.service) => {}
            Some(Ok(live)) if waits_for_renders && self.has_undeclared_units(&live.cluster.uid) => self.park(id),
            Some(live) => return Some((cluster, live)),
        }
        None
    }

    fn park(&mut self, id: &UnitId) {
        self.parked.insert(id.clone());
    }

    /// Handles a deleted record: whatever Git still declares is taken up afresh, and the other objects are abandoned.
    fn forget(&mut self, id: &UnitId) {
        self.index = None;
        let Some(old) = self.remove_unit(id).filter(|unit| unit.placement.is_some()) else { return };
        let record = Unit::blank_record(&self.revision.project.name, &id.service);
        self.units.insert(id.clone(), Unit { placement: old.placement, cluster: old.cluster, ..Unit::new(record) });
        self.invalidate_declaration(id);
    }

    pub(super) fn remove_unit(&mut self, id: &UnitId) -> Option<Unit> {
        let unit = self.units.remove(id)?;
        if let Some(target) = self.targets.get_mut(&unit.cluster) {
            target.drop_unit(id);
        }
        self.unpark();
        Some(unit)
    }

    fn start_declaring(&mut self, id: UnitId, live: Arc<ClusterCache>) {
        let Some(unit) = self.units.get_mut(&id) else { return };
        unit.activity = Activity::Declaring;
        unit.needs_declaring = false;
        let declare = Declare {
            context: self.context.clone(),
            revision: self.revision.clone(),
            live,
            placement: unit.placement.clone(),
            record: unit.record.clone(),
            previous: unit.declared().cloned(),
            is_plan_only: self.mode == Mode::Plan,
        };
        self.tasks.spawn(async move { Finished::Declared(id, Box::new(declare.run().await)) });
    }

    fn has_undeclared_units(&self, cluster: &str) -> bool {
        self.targets.values().any(|target| {
            !target.undeclared.is_empty() && target.reached().is_some_and(|live| live.cluster.uid == cluster)
        })
    }

    fn start_reconcile(&mut self, id: UnitId, cluster: ClusterRef, live: Result<Arc<ClusterCache>>) {
        self.refresh_index();
        let Some(unit) = self.units.get(&id) else { return };
        let service_context = self.service_context(&id, unit);
        // Reconciling a service before those that it needs would only record a wait that is over in a moment.
        let provides_prerequisites = unit.declared().is_some_and(|declared| !declared.prerequisites.is_empty());
        let goes_first = match &service_context.replacement {
            Some(Replacement::Untried(new_service)) => Some(new_service),
            _ if self.mode == Mode::Plan || provides_prerequisites => None,
            _ => service_context.pending_prerequisites.values().next(),
        };
        if let Some(other) = goes_first {
            self.parked_behind.entry(other.clone()).or_default().push(id.clone());
            self.parked.insert(id);
            return;
        }
        if self.mode != Mode::Plan
            && service_context.wait_reason.is_none()
            && self.discard_render_with_early_lookups(&id)
        {
            self.dirty.insert(id);
            return;
        }
        let Some(unit) = self.units.get(&id) else { return };
        let reconcile = Reconcile {
            context: self.context.clone(),
            revision: self.revision.clone(),
            head_declarations: self.head_declarations.clone(),
            latest_project_state: self.latest_project_state.clone(),
            started: Instant::now(),
            mode: self.reconcile_mode(&id.service),
            cluster: cluster.clone(),
            live,
            placement: unit.placement.clone(),
            declaration: unit.declaration.clone().unwrap_or(Err(Vec::new())),
            service_context: service_context.clone(),
            suspension: self.suspension(&id.service).cloned(),
            backed_off: unit.drift_backoff.backed_off(Instant::now()),
            drift_explanations: unit.drift_backoff.explanations(),
            may_retry: unit.may_retry,
            is_first: unit.outcome.is_none(),
            is_examined: self.focus.examined.contains(&id.service),
            result: ReconcileResult::starting_from(unit.record.clone(), unit.is_unsaved),
        };
        if let Some(unit) = self.units.get_mut(&id) {
            unit.activity = Activity::Reconciling;
            unit.service_context = service_context;
        }
        if let Some(target) = self.targets.get_mut(&cluster) {
            target.busy += 1;
        }
        self.tasks.spawn(async move { Finished::Reconciled(id, cluster, Box::new(reconcile.run().await)) });
    }

    fn reconcile_mode(&self, service: &ServiceId) -> ReconcileMode {
        if !self.is_in_scope(service) {
            ReconcileMode::Observe
        } else if self.mode == Mode::Plan {
            ReconcileMode::Plan
        } else {
            ReconcileMode::Sync
        }
    }

    /// A chart is first rendered before its dependencies exist, and before the namespace that gives a tenant its
    /// rights. What its `lookup`s found then may be wrong. Returns whether the unit has to be declared again.
    fn discard_render_with_early_lookups(&mut self, id: &UnitId) -> bool {
        let Some(unit) = self.units.get_mut(id) else { return false };
        let may_have_waited = self.context.home.tenant().is_some()
            || unit.placement.as_ref().is_some_and(|placement| !placement.depends_on.is_empty());
        if unit.has_repeated_lookups || !may_have_waited {
            return false;
        }
        let Some(Ok(declared)) = &mut unit.declaration else { return false };
        if !declared.rendered.as_ref().is_some_and(|rendered| rendered.looks_up) {
            return false;
        }
        declared.rendered = None;
        unit.has_repeated_lookups = true;
        unit.needs_declaring = true;
        true
    }

    fn refresh_index(&mut self) {
        if self.index.is_some() {
            return;
        }
        self.correct_scopes();
        self.index = Some(Index::new(&self.revision.project, &self.units, |unit| self.cluster_uid(unit)));
    }

    /// Until a custom resource definition is applied, only the render that has it tells whether its kind is
    /// namespaced. This corrects the renders of other services that guessed wrong.
    fn correct_scopes(&mut self) {
        for (name, target) in &self.targets {
            let mut scopes = Scopes::new(Some(target.discovery.clone()));
            let providers = self
                .units
                .values()
                .filter(|unit| unit.cluster == *name)
                .filter_map(Unit::declared)
                .filter(|declared| !declared.prerequisites.is_empty());
            scopes
                .learn(providers.flat_map(|declared| declared.rendered.iter().flat_map(|rendered| &rendered.objects)));
            if !scopes.has_custom_kinds() {
                continue;
            }
            for unit in self.units.values_mut().filter(|unit| unit.cluster == *name) {
                if let Some(Ok(declared)) = &mut unit.declaration
                    && let Some(desired) = &declared.wanted
                    && let Some(mut rendered) = declared.rendered.clone()
                    && rendered.all().any(|object| scopes.is_misplaced(&object.value))
                {
                    Arc::make_mut(&mut rendered).rescope(&scopes, &desired.namespace);
                    declared.set_rendered(rendered);
                }
            }
        }
    }

    fn service_context(&self, id: &UnitId, unit: &Unit) -> ServiceContext {
        let Some(index) = &self.index else { return ServiceContext::default() };
        let Some(target) = self.targets.get(&unit.cluster) else { return ServiceContext::default() };
        let Some(cluster) = self.cluster_uid(unit) else { return ServiceContext::default() };
        let builder = ServiceContextBuilder {
            project: &self.revision.project,
            units: &self.units,
            index,
            cluster,
            discovery: &target.discovery,
            is_here: &|other| self.cluster_uid(other) == Some(cluster),
            is_passive: &|service| !self.is_in_scope(service) || self.suspension(service).is_some(),
            suspensions: &self.suspensions,
            has_pending_renders: self.has_undeclared_units(cluster),
            is_plan_only: self.mode == Mode::Plan,
            confirmed: &self.confirmed,
            project_rename: self.project_rename.as_ref(),
        };
        builder.build(id, unit)
    }
}
